"""Runs grouped by data set, and pooled over seeds and folds."""

import json
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from chirpmark.core.arrays import Array
from chirpmark.core.timing import compute_shared_unit_s
from chirpmark.report.intervals import Estimate, estimate_score
from chirpmark.report.naming import name_settings
from chirpmark.runs.identity import get_identity_settings
from chirpmark.runs.run_directory import RunRecord

_SELECTION_METRIC = "val/balanced_accuracy"
_DATASET_KEYS = ("name", "simulated", "split", "enrolled")
_MAX_FEATURED_GROUPS = 8


@dataclass(eq=False)
class RunGroup:
    """The runs of one setting on one data set. They differ only in their seed or fold."""

    name: str
    runs: list[RunRecord]

    @property
    def record(self) -> dict[str, Any]:
        """The record of the first run."""
        return self.runs[0].record

    @cached_property
    def settings(self) -> dict[str, Any]:
        return get_identity_settings(self.record)

    @cached_property
    def seeds(self) -> list[int]:
        return sorted({run.seed for run in self.runs})

    @cached_property
    def folds(self) -> list[int]:
        return sorted({run.fold for run in self.runs})

    @cached_property
    def devices(self) -> list[str]:
        """The enrolled devices of any run. A session may lack a device."""
        return list(dict.fromkeys(name for run in self.runs for name in run.record["devices"]))

    @cached_property
    def confusion_matrices(self) -> Array:
        """Burst counts of shape (run, true device, predicted device), indexed like `devices`."""
        indices = {device: index for index, device in enumerate(self.devices)}
        matrices = np.zeros((len(self.runs), len(indices), len(indices)), np.int64)
        for matrix, run in zip(matrices, self.runs, strict=True):
            rows = [indices[device] for device in run.record["devices"]]
            matrix[np.ix_(rows, rows)] = run.record["confusion"]
        return matrices

    @property
    def hardest_device(self) -> str:
        """The device with the lowest recall, or none if every burst was classified correctly."""
        matrix = self.confusion_matrices.sum(axis=0)
        error_rates = 1 - (matrix.diagonal() / matrix.sum(axis=1).clip(1))
        error_rates[matrix.sum(axis=1) == 0] = 0
        return self.devices[error_rates.argmax()] if error_rates.any() else ""

    @property
    def mean_metrics(self) -> dict[str, float]:
        values = defaultdict(list)
        for run in self.runs:
            for metric, value in run.metrics.items():
                values[metric].append(value)
        return {metric: float(np.mean(own)) for metric, own in values.items()}

    def get_mean(self, metric: str) -> float | None:
        values = [run.metrics[metric] for run in self.runs if metric in run.metrics]
        return float(np.mean(values)) if values else None

    def estimate_score(self, score: str) -> Estimate:
        """Return the mean test `accuracy` or `balanced_accuracy`, with its confidence interval."""
        scores = np.array([run.metrics[f"test/{score}"] for run in self.runs])
        seeds, folds = np.transpose([(run.seed, run.fold) for run in self.runs])
        # Folds test different bursts, whereas seeds test the same ones again.
        sizes = self.confusion_matrices[np.unique(folds, return_index=True)[1]].sum(axis=(0, 2))
        sizes = sizes[sizes > 0]
        # A mean of K recalls has the variance of one proportion over K^2 / sum(1 / n_k) trials.
        trial_count = sizes.sum() if score == "accuracy" else len(sizes) ** 2 / np.sum(1 / sizes)
        seed_means = [scores[seeds == seed].mean() for seed in self.seeds]
        fold_means = [scores[folds == fold].mean() for fold in self.folds]
        return estimate_score(float(scores.mean()), trial_count, seed_means, fold_means)


@dataclass
class DatasetResults:
    """The groups that were run on one data set, with one kind of split.

    `unit_s` is the unit of their normalized stage times.
    """

    groups: list[RunGroup]
    unit_s: float

    @property
    def data(self) -> dict[str, Any]:
        return dict(self.groups[0].record["data"])

    @property
    def title(self) -> str:
        data = self.data
        details = [f"{data['split']} split" if data["split"] else "test of a saved model"]
        details += ["with enrollment"] * data["enrolled"]
        if data["unknown"] and all(
            g.record["data"]["unknown"] == data["unknown"] for g in self.groups
        ):
            details.append(f"unknown devices {', '.join(data['unknown'])}")
        return f"{data['name']} ({'; '.join(details)})"

    @cached_property
    def comparable_sets(self) -> list[list[RunGroup]]:
        """The groups, partitioned by their bursts, which a `dataset` setting can change."""
        by_data = defaultdict(list)
        for group in self.groups:
            settings = {
                key: value
                for key, value in group.settings.items()
                if key.startswith("data") and not ("path" in key or "radio" in key)
            }
            by_data[json.dumps(settings, sort_keys=True)].append(group)
        return list(by_data.values())

    @cached_property
    def best_groups(self) -> list[RunGroup]:
        """The best group on validation of each comparable set."""
        return [best for groups in self.comparable_sets if (best := select_best_group(groups))]

    @property
    def has_tied_best(self) -> bool:
        """Whether only the order of the runs separates the first two `featured_groups`."""
        keys = list(map(_get_selection_key, self.featured_groups))
        return keys.count(keys[0]) > 1

    @cached_property
    def featured_groups(self) -> list[RunGroup]:
        """The groups that get figures of their own, from the best on validation downward."""
        return sorted(self.groups, key=_get_selection_key, reverse=True)[:_MAX_FEATURED_GROUPS]


def group_runs(runs: Sequence[RunRecord]) -> list[DatasetResults]:
    """Pool the runs that differ only in their seed or fold, and group those by data set."""
    unit_s = compute_shared_unit_s([run.metrics for run in runs])
    by_dataset = defaultdict(list)
    for run in runs:
        by_dataset[tuple(run.record["data"][key] for key in _DATASET_KEYS)].append(run)
    return [DatasetResults(_pool_runs(own), unit_s) for own in by_dataset.values()]


def select_best_group(groups: Iterable[RunGroup]) -> RunGroup | None:
    """Select by validation balanced accuracy, then by validation loss."""
    validated = [group for group in groups if group.get_mean(_SELECTION_METRIC) is not None]
    return max(validated, key=_get_selection_key, default=None)


def summarize_best_group(runs: Sequence[RunRecord]) -> tuple[str, dict[str, float]] | None:
    """Return the name and metrics of the best setting on validation, or None if none has a score.

    A seed or a fold is never selected: the metrics are means over them.
    """
    best = select_best_group(group for results in group_runs(runs) for group in results.groups)
    return (best.name, best.mean_metrics) if best else None


def _get_selection_key(group: RunGroup) -> tuple[float, float]:
    losses = [
        min((epoch.get("val_loss", 0.0) for epoch in run.record.get("history", [])), default=0)
        for run in group.runs
    ]
    return group.get_mean(_SELECTION_METRIC) or 0.0, -float(np.mean(losses))


def _pool_runs(runs: Sequence[RunRecord]) -> list[RunGroup]:
    """A repeat of a seed and fold replaces the earlier run only if their results are equal."""
    pools: dict[tuple[str, int], dict[tuple[int, int], RunRecord]] = defaultdict(dict)
    for run in runs:
        identity = json.dumps(get_identity_settings(run.record), sort_keys=True)
        for repeat in range(len(runs)):
            pool = pools[identity, repeat]
            if _get_test_metrics(pool.get((run.seed, run.fold), run)) == _get_test_metrics(run):
                pool[run.seed, run.fold] = run
                break
    members = [[pool[key] for key in sorted(pool)] for pool in pools.values()]
    names = name_settings([pool[0].record for pool in members])
    return [RunGroup(name, pool) for name, pool in zip(names, members, strict=True)]


def _get_test_metrics(run: RunRecord) -> tuple[Any, ...]:
    keys = "test/accuracy", "test/false_alarms", "test/misses", "test/true_accept_rate"
    return run.record["confusion"], *map(run.metrics.get, keys)

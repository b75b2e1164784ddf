"""The report's tables, as plain text, and its CSV rows."""

from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from chirpmark.core.arrays import group_rows_by_label
from chirpmark.core.timing import get_stage_seconds
from chirpmark.report.paper_grid import (
    SELECTOR_LABELS,
    Grid,
    select_table_points,
    uses_paper_experiment,
)
from chirpmark.report.results import DatasetResults, RunGroup
from chirpmark.report.significance import Comparison, format_p_value
from chirpmark.runs import summary

_STAGE_ORDER = ("align", "vmd", "spectrogram", "features", "selection")
_DECISIONS = {"accepted": "accept", "inconclusive": "inconclusive", "rejected": "reject"}

type Comparisons = Mapping[RunGroup, tuple[RunGroup, Comparison]]


@dataclass(frozen=True)
class Table:
    """Rows that map column titles to plain text. `best_rows` index the best on validation."""

    title: str
    caption: str
    rows: list[dict[str, str]]
    best_rows: list[int] = field(default_factory=list)

    @property
    def columns(self) -> list[str]:
        """The titles of the columns that have a value in any row."""
        titles = dict.fromkeys(title for row in self.rows for title in row)
        return [title for title in titles if any(row.get(title) for row in self.rows)]


def build_summary_table(results: DatasetResults) -> Table:
    scores = {"F-score": "test/f_score", "validation": "val/balanced_accuracy"}
    scores |= {f"at {snr}": key for snr, key in summary.NOISE_METRICS.items()}
    scores |= {f"{name} baseline": key for name, key in summary.CONFOUND_BASELINES.items()}
    rows = [
        {"setting": group.name, "seeds": str(len(group.seeds)), "folds": _format_folds(group)}
        | {"balanced accuracy": str(group.estimate_score("balanced_accuracy"))}
        | _format_means(group, scores, ".3f")
        | _format_cost(group)
        | {"hardest device": group.hardest_device}
        for group in results.groups
    ]
    caption = (
        "Means over seeds and folds, on the test set except for the validation column. Brackets "
        "are 95% confidence intervals, which assume independent bursts and do not predict another "
        "day or environment. A baseline classifies by received power or CFO alone."
    )
    if best_rows := _find_best_rows(results, results.groups):
        caption += " Bold is the best on validation among settings with the same bursts."
    return Table("Accuracy", caption, rows, best_rows)


def build_comparison_table(comparisons: Comparisons) -> Table:
    has_one_reference = len({reference for reference, _ in comparisons.values()}) == 1
    rows = [
        {
            "setting": group.name,
            "reference": "" if has_one_reference else reference.name,
            "difference": "{:+.3f} [{:+.3f}, {:+.3f}]".format(*comparison.difference),
            "p": format_p_value(comparison.p_value),
            "adjusted p": format_p_value(comparison.adjusted_p_value),
            "significant": "yes" if comparison.adjusted_p_value < 0.05 else "no",
        }
        for group, (reference, comparison) in comparisons.items()
    ]
    baseline = next(iter(comparisons.values()))[0].name if has_one_reference else "the reference"
    caption = (
        f"The difference is the test balanced accuracy minus that of: {baseline}. "
        "The paired t-test samples devices, not bursts, and adds the variance of seeds and folds. "
        "Significant means p < 0.05 after Holm's adjustment. With few devices, only a difference "
        "that all of them share is significant."
    )
    return Table("Paired tests", caption, rows)


def build_open_set_table(results: DatasetResults) -> Table:
    rates = {f"enrolled, {name}": key for name, key in summary.ENROLLED_RATES.items()}
    rates |= {f"unknown, {name}": key for name, key in summary.UNKNOWN_RATES.items()}
    rows = [
        {"setting": group.name}
        | _format_means(group, rates, ".1%")
        | _format_means(group, {"AUC": "test/auc", "EER": "test/eer"}, ".3f")
        for group in results.groups
    ]
    caption = "Fractions of the test bursts of enrolled devices, and of unknown devices."
    if not any(row["AUC"] for row in rows):
        caption = (
            "Fractions of the test bursts of enrolled devices. To measure false acceptance, with "
            "ROC and DET curves, leave devices out of training: dataset.unknown=[LABEL,LABEL]."
        )
    return Table("Open-set decisions", caption, rows, _find_best_rows(results, results.groups))


def build_paper_table(results: DatasetResults, grid: Grid) -> Table:
    points, rows = select_table_points(grid), []
    stages = _order_stages(list(grid.values()))
    for point in points:
        group, signal = grid[point], "residual" if point.mode_count else "original"
        row = {"input": f"{SELECTOR_LABELS[point.selector]}, {signal}", "window": str(point.ws)}
        row["modes"] = str(point.mode_count or "")
        row["accuracy"] = str(group.estimate_score("accuracy"))
        row |= _format_means(group, {"F-score": "test/f_score"}, ".3f")
        row |= _format_means(group, {s: f"time/{s}_s" for s in stages}, ".1f", results.unit_s)
        rows.append(row | _format_cost(group))
    caption = (
        "Test scores, with the number of modes chosen on validation. From align to total, each "
        f"stage's time in units of {results.unit_s:.3g} s, the fastest stage of any run."
    )
    if not uses_paper_experiment(grid):
        caption += " These runs did not use experiment=paper, the paper's split and schedule."
    best_rows = _find_best_rows(results, [grid[point] for point in points])
    return Table("The paper's Table 2", caption, rows, best_rows)


def build_device_table(group: RunGroup, device_rows: list[dict[str, Any]]) -> Table:
    def format_cell(column: str, value: Any) -> str:
        if value is None or isinstance(value, str):
            return value or ""
        return format(
            value, {"bursts": ".0f", "recall": ".3f", "precision": ".3f"}.get(column, ".1%")
        )

    rows = [{key: format_cell(key, value) for key, value in row.items()} for row in device_rows]
    caption = "Test bursts per seed. Recall and precision ignore the open-set decision."
    return Table(f"Devices: {group.name}", caption, rows)


def compute_device_rows(group: RunGroup) -> list[dict[str, Any]]:
    """Return the scores and decision rates of each tested device, enrolled or unknown."""
    by_run = [run.read_predictions() for run in group.runs]
    labels, predicted, decisions = (
        np.concatenate([columns[name] for columns in by_run])
        for name in ("label", "device", "decision")
    )
    enrolled, rows = set(group.devices), []
    predicted_counts = Counter(predicted[np.isin(labels, group.devices)].tolist())
    for label, indices in group_rows_by_label(labels).items():
        counts = Counter(predicted[indices].tolist())
        correct_count, is_enrolled = counts.pop(label, 0), label in enrolled
        row = {"device": label, "role": "" if is_enrolled else "unknown"}
        scores = {
            "bursts": len(indices) / len(group.seeds),
            "recall": correct_count / len(indices) if is_enrolled else None,
            "precision": correct_count / total if (total := predicted_counts[label]) else None,
        }
        rates = {k: float(np.mean(decisions[indices] == value)) for k, value in _DECISIONS.items()}
        mistaken_for = max(counts, key=counts.__getitem__, default="")
        rows.append(row | scores | rates | {"mistaken for": mistaken_for})
    return rows


def build_csv_rows(results: DatasetResults, comparisons: Comparisons) -> list[dict[str, Any]]:
    """Return one row for each group, with the means over its seeds and folds."""
    rows = []
    for group in results.groups:
        config, metrics = group.record["config"], group.mean_metrics
        row = {"data": results.title, "simulated": results.data["simulated"], "setting": group.name}
        row |= {kind: summary.get_component_name(config, kind) for kind in summary.NAME_KINDS}
        row |= {"nm": config["preproc"].get("nm"), "ws": config["spec"].get("ws")}
        row |= {"seeds": len(group.seeds), "best_on_validation": group in results.best_groups}
        for score in "accuracy", "balanced_accuracy":
            keys = (f"test/{score}{suffix}" for suffix in ("", "_low", "_high"))
            row |= zip(keys, group.estimate_score(score), strict=True)
        row |= metrics
        for stage in _order_stages([group]):
            row[f"time_norm/{stage}"] = metrics[f"time/{stage}_s"] / results.unit_s
        row |= {"hardest_device": group.hardest_device, "folds": len(group.folds)}
        row["runs"] = "; ".join(str(run.directory) for run in group.runs)
        if group in comparisons:
            reference, (difference, p_value, adjusted_p_value) = comparisons[group]
            row |= {"reference": reference.name, "difference": difference.mean}
            row |= {"p_value": p_value, "adjusted_p_value": adjusted_p_value}
        rows.append(row)
    return rows


def _order_stages(groups: list[RunGroup]) -> list[str]:
    timed = {name for group in groups for name in get_stage_seconds(group.mean_metrics)}
    order = [*_STAGE_ORDER, *sorted(timed - {*_STAGE_ORDER, "model"}), "model"]
    return [*(stage for stage in order if stage in timed), "total"]


def _find_best_rows(results: DatasetResults, groups: list[RunGroup]) -> list[int]:
    """A group is highlighted only if it had a competitor."""
    contested = {group for own in results.comparable_sets if len(own) > 1 for group in own}
    return [i for i, group in enumerate(groups) if group in contested & {*results.best_groups}]


def _format_folds(group: RunGroup) -> str:
    """Return the number of folds, with their total if some are missing."""
    if group.record["data"]["split"] not in ("kfold", "session"):
        return ""
    count, total = len(group.folds), group.record["data"].get("folds")
    return f"{count} of {total}" if total and total != count else str(count)


def _format_cost(group: RunGroup) -> dict[str, str]:
    epochs = group.get_mean("train/epochs")
    seconds = _format_means(group, {"seconds": "time/total_s"}, ".1f")
    return seconds | {"epochs": f"{epochs:.0f}" if epochs else ""}


def _format_means(
    group: RunGroup, metrics: Mapping[str, str], spec: str, unit: float = 1
) -> dict[str, str]:
    means = {title: group.get_mean(metric) for title, metric in metrics.items()}
    return {
        title: "" if mean is None else format(mean / unit, spec) for title, mean in means.items()
    }

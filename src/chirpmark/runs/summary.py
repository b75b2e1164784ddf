"""Console summaries of a run and of a sweep."""

import io
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from rich.console import Console
from rich.table import Column, Table

from chirpmark.core.timing import get_stage_seconds
from chirpmark.runs.run_directory import RunRecord

NAME_KINDS, NAME_KEYS = ("preproc", "spec", "selector", "model"), ("nm", "cfo", "ws")
NOISE_METRICS = {f"{snr_db} dB": f"test/accuracy_{snr_db}db" for snr_db in (30, 20, 10)}
ENROLLED_RATES = {
    "accepted": "test/true_accept_rate",
    "accepted with a wrong label": "test/misidentification_rate",
    "inconclusive": "test/inconclusive_rate",
    "rejected": "test/false_alarms",
}
UNKNOWN_RATES = {"accepted": "test/misses", "rejected": "test/true_reject_rate"}
CONFOUND_BASELINES = {"power": "shortcut/power", "CFO": "shortcut/cfo"}
# `model=lda` selects the class `identity`, which leaves the classification to the gallery.
_OPTION_NAMES = {"identity": "lda"}
_SWEEP_COLUMNS = {
    "val/balanced_accuracy": ("val balanced", ".4f"),
    "test/balanced_accuracy": ("test balanced", ".4f"),
    "test/f_score": ("F-score", ".4f"),
    "test/true_accept_rate": ("accepted", ".1%"),
    "train/epochs": ("epochs", "d"),
    "time/total_s": ("seconds", ".1f"),
}


def get_component_name(config: Mapping[str, Any], kind: str) -> str:
    """Return the name by which a user selects the component `kind` of `config`."""
    name = str(config[kind]["name"])
    return _OPTION_NAMES.get(name, name)


def format_method_name(config: Mapping[str, Any]) -> str:
    """Return a name such as `vmd nm=4, stft ws=256, lbp, attention_cnn`."""
    components = []
    for kind in NAME_KINDS:
        if (name := get_component_name(config, kind)) != "none":
            options = (f"{k}={config[kind][k]}".lower() for k in NAME_KEYS if k in config[kind])
            components.append(" ".join([name, *options]))
    return ", ".join(components)


def format_run_summary(run: RunRecord) -> str:
    metrics, scores = run.metrics, ("accuracy", "balanced_accuracy", "f_score")
    rows = [
        [split, *(f"{metrics[f'{split}/{s}']:.4f}" for s in scores), metrics[f"{split}/bursts"]]
        for split in ("val", "test")
        if f"{split}/bursts" in metrics
    ]

    def format_metrics(keys: Mapping[str, str], spec: str) -> list[str]:
        return [f"{name} {metrics[key]:{spec}}" for name, key in keys.items() if key in metrics]

    unknown_rates = format_metrics(UNKNOWN_RATES, ".1%")
    if len(unknown_rates) == len(UNKNOWN_RATES):
        remainder = max(0.0, 1 - sum(metrics[key] for key in UNKNOWN_RATES.values()))
        unknown_rates.insert(1, f"inconclusive {remainder:.1%}")
    details = {
        "Enrolled devices": format_metrics(ENROLLED_RATES, ".1%"),
        "Unknown devices": unknown_rates
        + format_metrics({"AUC": "test/auc", "EER": "test/eer"}, ".3f"),
        "Accuracy in noise": [
            f"{metrics[key]:.3f} at {snr}" for snr, key in NOISE_METRICS.items() if key in metrics
        ],
        "Confound baselines": format_metrics(CONFOUND_BASELINES, ".2f"),
        "Seconds": [f"{name} {value:.3g}" for name, value in get_stage_seconds(metrics).items()],
    }
    lines = [f"{run.record['name']} on {run.record['data']['name']}"]
    lines.append(_format_table(["accuracy", "balanced", "F-score", "bursts"], rows))
    lines += [f"{title}: {', '.join(items)}" for title, items in details.items() if items]
    return "\n".join(lines)


def format_sweep_summary(runs: Sequence[RunRecord]) -> str:
    columns = {k: v for k, v in _SWEEP_COLUMNS.items() if any(k in run.metrics for run in runs)}
    rows = [
        [run.record["name"]]
        + [
            format(run.metrics[k], spec) if k in run.metrics else ""
            for k, (_, spec) in columns.items()
        ]
        for run in runs
    ]
    datasets = ", ".join(dict.fromkeys(run.record["data"]["name"] for run in runs))
    return f"On {datasets}\n{_format_table([title for title, _ in columns.values()], rows)}"


def _format_table(headers: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    """Render rows that start with a name as plain text. `headers` label the other columns."""
    columns = (Column(header, justify="right") for header in headers)
    table = Table("", *columns, box=None, padding=(0, 0, 0, 2))
    for row in rows:
        table.add_row(*map(str, row))
    # Run names are user input, and must not be parsed as markup.
    text = io.StringIO()
    Console(file=text, width=1000, color_system=None, markup=False, emoji=False).print(table)
    return text.getvalue().rstrip()

"""Figures that compare the accuracy of several settings."""

from collections.abc import Sequence
from textwrap import fill, shorten
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from chirpmark.report.figures.style import get_line_style, set_title
from chirpmark.report.paper_grid import SELECTOR_LABELS, Grid
from chirpmark.report.results import DatasetResults, RunGroup
from chirpmark.report.sweep_axes import SweepAxis

_MAX_OVERVIEW_ROWS, _MAX_TICKS = 60, 12
_ROBUSTNESS_AXES = {
    "snr_db": "SNR of the added noise (dB)",
    "delay_spread_ns": "delay spread of the added multipath (ns)",
    "packets": "packets combined",
}


def plot_accuracy_overview(datasets: Sequence[DatasetResults]) -> Figure | None:
    """Plot each setting's test and validation score, if there are 2 to 60 settings."""
    groups = [group for results in datasets for group in results.groups]
    if not 1 < len(groups) <= _MAX_OVERVIEW_ROWS:
        return None
    labels = [fill(shorten(group.name, 160), 80) for group in groups]
    row_inches = 0.1 + 0.15 * max(label.count("\n") + 1 for label in labels)
    figure = Figure((9.5, 1.0 + 0.18 * len(datasets) + len(groups) * row_inches))
    axes, handles = figure.subplots(), []
    for index, results in enumerate(datasets):
        mean, errors = _estimate_scores(results.groups, "balanced_accuracy")
        y, label = list(map(groups.index, results.groups)), shorten(f"test on {results.title}", 130)
        style: dict[str, Any] = get_line_style(index) | {"ls": "", "ms": 4, "capsize": 2, "lw": 1}
        handles.append(axes.errorbar(mean, y, xerr=errors, label=label, **style))
    validation = np.array([group.get_mean("val/balanced_accuracy") for group in groups], float)
    marks = axes.plot(validation, range(len(groups)), "x", c="dimgray", ms=5, label="validation")
    axes.set_yticks(range(len(groups)), labels)
    axes.set(xlabel="balanced accuracy, with 95% interval", ylim=(len(groups) - 0.5, -0.5))
    axes.grid(alpha=0.3)
    figure.legend(handles=[*handles, *marks], loc="outside lower right")
    return figure


def plot_sweep_axis(axis: SweepAxis, title: str) -> Figure:
    """Plot test accuracy against a swept setting, or against the training size."""
    figure = Figure((6.4, 3.4 + 0.18 * (len(axis.lines) > 1) * len(axis.lines)))
    axes = figure.subplots()
    lines = {
        label: [(_get_training_size(g) if axis.is_training_size else v, g) for v, g in points]
        for label, points in axis.lines.items()
    }
    values = [value for points in lines.values() for value, _ in points]
    if is_numeric := all(type(value) in (int, float) for value in values):
        # Logarithmic positions on a linear axis keep the tick labels plain.
        is_log = min(values) > 0 and max(values) >= 8 * min(values)
        positions = {str(v): float(np.log(v) if is_log else v) for v in sorted(values)}
        tick_labels = [f"{float(value):.4g}" for value in positions]
    else:
        positions = {name: float(i) for i, name in enumerate(dict.fromkeys(map(str, values)))}
        tick_labels = [fill(shorten(name, 60, placeholder=name[-24:]), 24) for name in positions]
    span = np.ptp(list(positions.values()))
    for index, (label, points) in enumerate(lines.items()):
        points = sorted(points, key=lambda point: positions[str(point[0])])
        x = np.array([positions[str(value)] for value, _ in points])
        groups = [group for _, group in points]
        is_line = label is not None and len(set(x)) == len(x)
        line_style = ("-" if is_numeric else ":") if is_line else ""
        options = {"label": shorten(label or "default", 90), "ls": line_style}
        _plot_series(axes, x + span * _get_offset(index, len(lines)), groups, index, **options)
    ticks: dict[float, str] = {}
    for position, tick_label in zip(positions.values(), tick_labels, strict=True):
        if not (is_numeric and ticks and position - max(ticks) < span / _MAX_TICKS):
            ticks[position] = tick_label
    if sum(map(len, ticks.values())) > 70:
        axes.set_xticks(list(ticks), list(ticks.values()), rotation=30, ha="right")
    else:
        axes.set_xticks(list(ticks), list(ticks.values()))
    x_label = "training bursts per device" if axis.is_training_size else axis.key
    axes.set(xlabel=x_label, ylabel="test balanced accuracy")
    set_title(figure, title)
    if len(lines) > 1:
        figure.legend(loc="outside lower center")
    return figure


def plot_accuracy_by_mode_count(grid: Grid, title: str) -> Figure | None:
    mode_counts = sorted({point.mode_count for point in grid})
    if len(mode_counts) < 2:
        return None
    figure = Figure((6.4, 3.6))
    axes = figure.subplots()
    lines = sorted({(point.selector, point.ws) for point in grid})
    for index, (selector, ws) in enumerate(lines):
        points = [point for point in grid if (point.selector, point.ws) == (selector, ws)]
        # The original signal is plotted at x=1.
        x = np.array([p.mode_count or 1 for p in points]) + 4 * _get_offset(index, len(lines))
        label = f"{SELECTOR_LABELS[selector]}, window {ws}"
        _plot_series(axes, x, [grid[point] for point in points], index, "accuracy", label=label)
    axes.set_xticks([n or 1 for n in mode_counts], [str(n or "original") for n in mode_counts])
    axes.set(xlabel="VMD modes removed", ylabel="test accuracy")
    set_title(figure, title)
    figure.legend(loc="outside lower center", ncols=2)
    return figure


def plot_robustness(groups: Sequence[RunGroup], title: str) -> Figure:
    measured = {name for group in groups for run in group.runs for name in run.record["robustness"]}
    names = [name for name in _ROBUSTNESS_AXES if name in measured]
    figure = Figure((9 if len(names) > 1 else 6.4, 3.1 + 0.18 * len(groups)))
    panels = figure.subplots(1, len(names), sharey=True, squeeze=False)[0]
    for axes, name in zip(panels, names, strict=True):
        for index, group in enumerate(groups):
            points = [p for run in group.runs for p in run.record["robustness"].get(name, [])]
            levels = np.unique([point["level"] for point in points])
            means = [np.mean([p["accuracy"] for p in points if p["level"] == x]) for x in levels]
            label = shorten(group.name, int(14 * figure.get_figwidth()))
            axes.plot(levels, means, ms=3.5, lw=1, label=label, **get_line_style(index))
        axes.set(xlabel=_ROBUSTNESS_AXES[name], ylim=(0, 1.03))
        axes.xaxis.set_major_locator(MaxNLocator(5, integer=True))
        axes.grid(alpha=0.3)
    panels[0].set_ylabel("balanced accuracy")
    set_title(figure, title)
    figure.legend(handles=panels[-1].lines, loc="outside lower center")
    return figure


def _plot_series(
    axes: Axes,
    x: Any,
    groups: Sequence[RunGroup],
    index: int,
    score: str = "balanced_accuracy",
    **options: Any,
) -> None:
    mean, errors = _estimate_scores(groups, score)
    axes.errorbar(x, mean, errors, ms=4, capsize=2, lw=1, **get_line_style(index) | options)
    axes.grid(True, axis="y", alpha=0.3)


def _estimate_scores(groups: Sequence[RunGroup], score: str) -> tuple[Any, Any]:
    """Return the means, and the lengths of their error bars below and above."""
    mean, low, high = np.transpose([group.estimate_score(score) for group in groups])
    return mean, np.abs([mean - low, high - mean])


def _get_offset(index: int, series_count: int) -> float:
    """Return a shift, as a fraction of the x range, that separates the series' error bars."""
    return min(0.01, 0.06 / series_count) * (index - (series_count - 1) / 2)


def _get_training_size(group: RunGroup) -> int:
    return round((group.get_mean("train/bursts") or 0) / len(group.devices))

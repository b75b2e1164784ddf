"""ROC and DET curves of the open-set decision."""

from collections.abc import Sequence
from dataclasses import dataclass
from textwrap import shorten
from typing import Any

import numpy as np
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from scipy.special import ndtri

from chirpmark.core.arrays import Array
from chirpmark.report.figures.style import set_title
from chirpmark.report.results import RunGroup

# The decisions of the bursts within each threshold.
_THRESHOLDS = {"accept": ["accept"], "reject": ["accept", "inconclusive"]}
_MARKERS: dict[str, dict[str, Any]] = {
    "accept": {"ls": "", "marker": "o", "ms": 6},
    "reject": {"ls": "", "marker": "s", "ms": 9, "mfc": "none", "mew": 1.5},
}
_DET_TICKS = (0.001, 0.01, 0.05, 0.2, 0.5, 0.8, 0.95, 0.99)


@dataclass(frozen=True)
class RocCurve:
    """Acceptance rates of unknown and of enrolled devices' bursts, as a threshold rises.

    `operating_points` has that pair of rates for the thresholds `accept` and `reject`.
    """

    false_accept_rates: Array
    true_accept_rates: Array
    operating_points: dict[str, Array]


def compute_roc_curve(group: RunGroup) -> RocCurve | None:
    """Average the runs' curves vertically, since each run's distances have their own scale."""
    curves, points = [], []
    for run in group.runs:
        if "test/auc" in run.metrics:
            from sklearn.metrics import roc_curve

            predictions = run.read_predictions()
            is_enrolled = np.isin(predictions["label"], run.record["devices"])
            curves.append(roc_curve(is_enrolled, -np.nan_to_num(predictions["distance"]))[:2])
            is_within = np.array(
                [np.isin(predictions["decision"], d) for d in _THRESHOLDS.values()]
            )
            points.append([is_within[:, ~is_enrolled].mean(1), is_within[:, is_enrolled].mean(1)])
    if not curves:
        return None
    grid = np.unique(np.concatenate([x for x, _ in curves]))
    rates = np.mean([y[np.searchsorted(x, grid, side="right") - 1] for x, y in curves], axis=0)
    return RocCurve(grid, rates, dict(zip(_THRESHOLDS, np.mean(points, axis=0).T, strict=True)))


def plot_roc_and_det(groups: Sequence[RunGroup], title: str) -> Figure | None:
    curves = {group.name: curve for group in groups if (curve := compute_roc_curve(group))}
    if not curves:
        return None
    figure = Figure((9, 4.5 + 0.18 * len(curves)))
    roc, det = figure.subplots(1, 2, gridspec_kw={"wspace": 0.08})
    handles = []
    for index, (name, curve) in enumerate(curves.items()):
        # The curve starts at the origin.
        x, y = np.r_[0, curve.false_accept_rates], np.r_[0, curve.true_accept_rates]
        # Later curves and markers are thinner, so that equal ones all stay visible.
        scale = 1 + 0.3 * (len(curves) - 1 - index)
        style = {"color": f"C{index}", "lw": 1.2 * scale, "label": shorten(name, 120)}
        handles += roc.step(x, y, where="post", **style)
        det.step(_to_probit(x), _to_probit(1 - y), where="post", **style)
        for threshold, (x, y) in curve.operating_points.items():
            marker: dict[str, Any] = _MARKERS[threshold] | {"color": f"C{index}", "zorder": 3}
            marker["ms"] *= scale
            roc.plot(x, y, **marker)
            det.plot(*_to_probit([x, 1 - y]), **marker)
    for threshold, marker in _MARKERS.items():
        handles.append(Line2D([], [], color="dimgray", label=f"{threshold} threshold", **marker))
    roc.set(title="ROC", ylabel="true acceptance rate (enrolled devices)")
    det.set(title="DET", ylabel="false rejection rate (enrolled devices)")
    for axis in roc.xaxis, roc.yaxis:
        axis.set_major_formatter("{x:.0%}")
    for axis in det.xaxis, det.yaxis:
        axis.set_ticks(ndtri(_DET_TICKS), [f"{100 * rate:g}%" for rate in _DET_TICKS])
    for axes in roc, det:
        axes.set_xlabel("false acceptance rate (unknown devices)")
        axes.grid(alpha=0.3)
    set_title(figure, title)
    figure.legend(handles=handles, loc="outside lower center")
    return figure


def _to_probit(rates: Array | list[float]) -> Array:
    return np.asarray(ndtri(np.clip(rates, _DET_TICKS[0], _DET_TICKS[-1])))

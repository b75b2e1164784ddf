"""Linear discriminant analysis of phase features, with modeled nuisances and warm-up drift."""

import numpy as np
from scipy.linalg import eigh

from chirpmark.core.arrays import Array

AXIS_COUNT = 16

_UNSEEN_DEVICE_SPREAD_RAD = (
    0.04  # Of the PLL step response, among devices outside the training set.
)
_HALF_WEIGHT_RATIO = 0.3  # An axis with this between-class to within-class ratio has weight 1/2.
_OUTLIER_RATIO = 6.0  # Of a burst's squared distance from its device's median, to the median one.


def fit_metric(
    devices: list[Array], covariate_count: int, *, nuisances: Array, priors: Array, noise: float
) -> dict[str, Array]:
    """Solve `between_class_scatter v = ratio * within_class_scatter v` for the leading axes.

    Each device's linear trend, its warm-up, counts as between-class scatter. The axes are scaled
    so that noise and the channel give a burst a variance of at most 1 on each.

    Parameters
    ----------
    devices : list of float64, shape (burst, feature + covariate)
        Each device's bursts, in time order.
    covariate_count : int
        The number of trailing columns whose effect is regressed out.
    nuisances, priors : float64, shape (direction, feature)
        Variations to suppress, at their expected size, and unit variations to preserve.
    noise : float
        Variance added to every feature, beyond that of the training bursts.

    Returns
    -------
    dict
        `axes` of shape (feature + covariate, AXIS_COUNT), and `noise_gains` and `weights` of shape
        (AXIS_COUNT,) for `compute_precisions`.
    """
    width = devices[0].shape[1] - covariate_count
    means, trends, scatter, burst_count = [], [], np.zeros(2 * devices[0].shape[1:]), 0
    for bursts in devices:
        squares = np.sum((bursts[:, :width] - np.median(bursts[:, :width], axis=0)) ** 2, axis=1)
        inliers = bursts[squares <= _OUTLIER_RATIO * np.median(squares)]
        ramp = np.linspace(-1, 1, len(inliers))
        ramp = (ramp - ramp.mean()) / (ramp.std() or 1)
        means.append(inliers.mean(axis=0))
        trends.append(ramp @ inliers / len(inliers))
        scatter += _compute_gram(inliers - means[-1] - np.outer(ramp, trends[-1]))
        burst_count += len(inliers)
    scatter /= burst_count

    ridge = 1e-3 * np.eye(covariate_count)
    slopes = np.linalg.solve(scatter[width:, width:] + ridge, scatter[width:, :width])
    regression = np.vstack([np.eye(width), -slopes])
    residual_scatter = regression.T @ scatter @ regression
    drift_scatter = _compute_gram(np.array(trends) @ regression) / len(devices)
    mean_scatter = _compute_gram((means - np.mean(means, axis=0)) @ regression) / len(devices)

    # Shrinkage: with few bursts, the smallest sample eigenvalues are biased low.
    floor = (noise + np.trace(residual_scatter) / burst_count) * np.eye(width)
    within_class = residual_scatter + floor + _compute_gram(nuisances)
    between_class = mean_scatter + drift_scatter + _compute_gram(_UNSEEN_DEVICE_SPREAD_RAD * priors)
    ratios, axes = eigh(
        between_class, within_class, subset_by_index=[width - AXIS_COUNT, width - 1]
    )
    weights = ratios.clip(1e-9) / (ratios + _HALF_WEIGHT_RATIO)
    axes *= np.sqrt(weights)
    # Rotate the axes so that white noise is uncorrelated between them.
    noise_gains, rotation = np.linalg.eigh(_compute_gram(axes))
    axes = regression @ axes @ rotation
    return {"axes": axes, "noise_gains": noise_gains, "weights": weights @ rotation**2}


def compute_precisions(metric: dict[str, Array], extra_noise: Array) -> Array:
    """Return (burst, axis) weights that keep the mean distance constant under `extra_noise`."""
    extra = np.outer(extra_noise, metric["noise_gains"])
    scatter = np.sum((metric["weights"] + extra) / (1 + extra), axis=1, keepdims=True)
    return np.asarray(np.minimum(metric["weights"].sum() / scatter, 1) / (1 + extra))


def _compute_gram(rows: Array) -> Array:
    return rows.T @ rows

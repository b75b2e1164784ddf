"""The Gaussian gallery: class means and one pooled, shrunk covariance."""

from dataclasses import dataclass

import numpy as np

from chirpmark.core.arrays import Array, subsample_evenly
from chirpmark.core.registry import register
from chirpmark.core.validation import require_int, require_number
from chirpmark.galleries.base import Gallery, Match, load_embeddings, split_rows

_MAX_FULL_RANK_DIMENSION = 1024  # Above it, the covariance is low-rank plus isotropic.
_RANK = 128
_MAX_SAMPLE_VALUES = 1 << 25
_MAX_DISCRIMINANT_AXES = 32
_DISCRIMINANT_WEIGHT = 0.1
_INPUT_AXIS_LENGTH = 10**0.5  # Makes that weight 1.
# Among few devices, one axis less can hide a device that the whole gallery would have separated.
_MIN_REFIT_RATIO = 0.55
_MAX_INPUT_FEATURES = 768
_VARIANCE_FLOOR = 0.01  # Of a feature in the F-ratio, relative to the mean of all features.


@register("gallery", "gaussian")
@dataclass
class GaussianGallery(Gallery):
    """Linear discriminant analysis. A score is a log-likelihood, up to a constant.

    With `e` the whitened difference from a device's mean of `n` bursts, `D` the dimension, and `P`
    the projection on the `K` discriminant axes, the distance to that device is::

        sqrt((|e|^2 / D + w |P e|^2 / K) / (1 + 1 / n))

    The second term keeps thousands of noise dimensions from masking an unknown device. Its weight
    `w` is 0.1 for embeddings, and 1 for a model's inputs, which are mostly noise.

    Parameters
    ----------
    shrinkage : float, optional
        Weight of the isotropic target in the covariance, in [1e-6, 1]. By default, the oracle
        approximating shrinkage (OAS) of Chen, Wiesel, Eldar and Hero (2010).
    max_features : int, optional
        Use only this many features: those with the highest ratio of between-class to within-class
        variance. By default, all embeddings or 768 inputs. Up to 1,024 features get a full
        covariance, and more get one of rank 128.
    """

    # Whitening amplifies whatever the training recording kept constant.
    channel_shift_margin = 3.5

    shrinkage: float | None = None
    max_features: int | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.shrinkage is not None:
            require_number("gallery.shrinkage", self.shrinkage, 1e-6, 1)
        if self.max_features is not None:
            require_int("gallery.max_features", self.max_features, 1, 1 << 24)

    def estimate_unknown_distances(self, embeddings: Array, indices: Array) -> Array:
        # An unknown device's direction is not among the discriminant axes, so they are refitted.
        subset = self.select_devices(indices)
        distances, means = subset.match_embeddings(embeddings)[1], subset.state["means"]
        subset.state |= self._fit_discriminant_axes(means - means.mean(axis=0))
        subset.state |= _project_means(means, subset.state)
        return np.asarray(
            np.maximum(subset.match_embeddings(embeddings)[1], _MIN_REFIT_RATIO * distances)
        )

    def _fit_state(self, embeddings: Array, device_rows: list[Array]) -> dict[str, Array]:
        count = self.max_features or (_MAX_INPUT_FEATURES if self.features == "inputs" else None)
        if embeddings.shape[1] <= (count or np.inf):
            return self._fit_gaussians(embeddings, device_rows)
        columns = np.sort(np.argsort(-_compute_f_ratios(embeddings, device_rows))[:count])
        return self._fit_gaussians(embeddings[:, columns], device_rows) | {"columns": columns}

    def _fit_gaussians(self, embeddings: Array, device_rows: list[Array]) -> dict[str, Array]:
        dimension = embeddings.shape[1]
        means = np.array([_compute_mean(embeddings, rows) for rows in device_rows], np.float32)
        counts = np.array([len(rows) for rows in device_rows])
        class_indices = np.empty(len(embeddings), np.intp)
        class_indices[np.concatenate(device_rows)] = np.repeat(np.arange(len(counts)), counts)
        limit = _MAX_SAMPLE_VALUES // dimension
        limit = limit if dimension <= _MAX_FULL_RANK_DIMENSION else min(limit, 2048)
        sample = subsample_evenly(np.arange(len(embeddings)), max(2, limit))
        residuals = load_embeddings(embeddings, sample)
        for rows in split_rows(np.arange(len(sample)), dimension):
            residuals[rows] -= means[class_indices[sample[rows]]]
        axes, variances, remainder = _estimate_covariance(residuals)

        eigenvalues = np.append(variances, np.full(dimension - len(variances), remainder))
        weight = self.shrinkage or _compute_oas_shrinkage(eigenvalues, len(sample))
        # With zero within-class variance, the between-class variance sets the scale.
        target = max(eigenvalues.mean(), 1e-8 * float(means.var(axis=0).mean())) or 1.0
        gains = ((1 - weight) * np.append(variances, remainder) + weight * target) ** -0.5
        state = {
            "centre": means.mean(axis=0),
            "axes": np.ascontiguousarray(axes, np.float32),
            "gains": gains.astype(np.float32),
            "counts": counts,
        }
        state["means"] = _whiten_points(means, state)
        state |= self._fit_discriminant_axes(state["means"])
        return state | _project_means(state["means"], state)

    def _fit_discriminant_axes(self, means: Array) -> dict[str, Array]:
        """Return the state entry of the axes that span `means`, which are centered."""
        if len(means) < 2:
            return {}
        sampled_means = subsample_evenly(means, 16 * _MAX_DISCRIMINANT_AXES)
        axes = np.linalg.svd(sampled_means, full_matrices=False).Vh
        length = _INPUT_AXIS_LENGTH if self.features == "inputs" else 1.0
        return {"telling": length * axes[: min(len(means) - 1, _MAX_DISCRIMINANT_AXES)]}

    def _enroll_device(self, embeddings: Array, index: int) -> dict[str, Array]:
        new_count = int(index == len(self.devices))
        means = np.pad(self.state["means"], ((0, new_count), (0, 0)))
        counts = np.pad(self.state["counts"], (0, new_count))
        mean = _compute_mean(embeddings, np.arange(len(embeddings))).astype(np.float32)
        counts[index] += len(embeddings)
        weight = len(embeddings) / counts[index]
        means[index] += weight * (_whiten_points(mean[None], self.state)[0] - means[index])
        return {"means": means, "counts": counts} | _project_means(means, self.state)

    def _select_state(self, indices: Array) -> dict[str, Array]:
        keys = {"means", "counts", "telling_means"} & self.state.keys()
        return {key: self.state[key][indices] for key in keys}

    def _match_chunk(self, embeddings: Array) -> Match:
        points = _whiten_points(embeddings, self.state)
        squares = _compute_squared_distances(points, self.state["means"])
        mean_squares = squares / points.shape[1]
        if (axes := self.state.get("telling")) is not None:
            projected = _compute_squared_distances(points @ axes.T, self.state["telling_means"])
            mean_squares += _DISCRIMINANT_WEIGHT / len(axes) * projected
        inflation = 1 + 1 / self.state["counts"]  # The variance of each estimated mean.
        return -squares / inflation / 2, np.sqrt(np.min(mean_squares / inflation, axis=1))


def _project_means(means: Array, state: dict[str, Array]) -> dict[str, Array]:
    """Precompute the means on the discriminant axes, which would dominate a burst's match."""
    return {"telling_means": means @ state["telling"].T} if "telling" in state else {}


def _compute_mean(embeddings: Array, rows: Array) -> Array:
    chunks = (load_embeddings(embeddings, chunk) for chunk in split_rows(rows, embeddings.shape[1]))
    return np.asarray(sum(chunk.sum(axis=0, dtype=float) for chunk in chunks) / len(rows))


def _compute_f_ratios(embeddings: Array, device_rows: list[Array]) -> Array:
    """Return each feature's between-class variance over its within-class variance."""
    means, within_class = [], np.zeros(embeddings.shape[1])
    for rows in device_rows:
        means.append(_compute_mean(embeddings, rows).astype(np.float32))
        for chunk in split_rows(rows, embeddings.shape[1]):
            within_class += np.square(load_embeddings(embeddings, chunk) - means[-1]).sum(axis=0)
    floor = _VARIANCE_FLOOR * within_class.mean() + 1e-30
    return np.asarray(np.var(means, axis=0) / (within_class + floor) * len(embeddings))


def _compute_squared_norms(points: Array) -> Array:
    return np.asarray(np.einsum("ij,ij->i", points, points), np.float64)


def _compute_squared_distances(points: Array, means: Array) -> Array:
    point_norms, mean_norms = _compute_squared_norms(points), _compute_squared_norms(means)
    return np.asarray(point_norms[:, None] - 2 * (points @ means.T) + mean_norms).clip(0)


def _estimate_covariance(residuals: Array) -> tuple[Array, Array, float]:
    """Return the principal axes as rows, their variances, and the variance of other directions."""
    count, dimension = residuals.shape
    if dimension <= _MAX_FULL_RANK_DIMENSION:
        chunks = (residuals[rows].astype(float) for rows in split_rows(np.arange(count), dimension))
        variances, axes = np.linalg.eigh(sum(chunk.T @ chunk for chunk in chunks) / count)
        return axes.T, variances.clip(0), 0.0
    # Variances measured on the bursts that gave the axes would be biased upward.
    fitted, held_out = residuals[::2], residuals[1::2] if count > 1 else residuals
    eigenvalues, eigenvectors = np.linalg.eigh((fitted @ fitted.T).astype(float))
    top = np.flatnonzero(eigenvalues > 1e-5 * eigenvalues[-1])[-_RANK:]
    axes = (eigenvectors[:, top] / np.sqrt(eigenvalues[top])).T.astype(np.float32) @ fitted
    variances = np.mean(np.square(held_out @ axes.T), axis=0, dtype=float)
    remainder = (_compute_squared_norms(held_out).mean() - variances.sum()) / (dimension - len(top))
    return axes, variances, max(float(remainder), 0.0)


def _compute_oas_shrinkage(eigenvalues: Array, count: int) -> float:
    """OAS from eigenvalues, since scikit-learn's `oas` needs the full covariance matrix."""
    square_sum, squared_trace = np.sum(eigenvalues**2), eigenvalues.sum() ** 2
    divisor = (count + 1) * (square_sum - squared_trace / len(eigenvalues))
    return float(np.clip((square_sum + squared_trace) / divisor, 1e-6, 1)) if divisor > 0 else 1.0


def _whiten_points(points: Array, state: dict[str, Array]) -> Array:
    axes, gains = state["axes"], state["gains"]
    points = points[:, state.get("columns", slice(None))] - state["centre"]
    projected = points @ axes.T
    if len(axes) == points.shape[1]:
        return np.asarray(projected * gains[:-1])
    return np.asarray(points * gains[-1] + (projected * (gains[:-1] - gains[-1])) @ axes)

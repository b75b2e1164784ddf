"""The phase fingerprint's gallery, with a model of warm-up and CFO drift."""

import math
from dataclasses import dataclass

import numpy as np
from scipy.spatial import KDTree

from chirpmark.core.arrays import Array, subsample_evenly
from chirpmark.core.errors import ChirpmarkError
from chirpmark.core.registry import register
from chirpmark.core.validation import require_number
from chirpmark.galleries.base import Gallery, Match, load_embeddings

# The error follows a multivariate Student's t distribution.
_EFFECTIVE_DIMENSION, _DEGREES_OF_FREEDOM = 10.0, 8.0
_COST_SCALE = _EFFECTIVE_DIMENSION + _DEGREES_OF_FREEDOM

# Warm-up moves a device along a drift direction, which is similar for similar devices.
_DIRECTION_SCALE = 4.0
# The trend around the warm state and around the mean, the own direction, and two neighbors'.
_DIRECTION_COSTS = np.array([0.0, 0.0, 0.0, 0.0, 2.0])
_MAX_WARM_UP_RATIO = (
    2 / 3
)  # Of the drift in the last third of a recording to that in the one before.
_COVARIANCE_SCALES = ((1.0, 0.0), (4.0, 2.0))  # Scale of the drift covariance, and its prior cost.
_MIN_DONOR_DRIFT = 0.3  # The least squared drift that neighbors borrow, relative to the mean.
_BETWEEN_CLASS_WEIGHT = 0.01  # The fraction of between-class variance in the drift covariance.
_BURST_VARIANCE = 0.3  # On each axis, within the training recording.

# CFO usually repeats to tens of hertz. Warm-up and a receiver error of 1 ppm have about the same
# cost, and only kilohertz exclude a device.
_NEAR_HZ, _DRIFT_HZ, _FAR_HZ = 40.0, 400.0, 2000.0
_CFO_DISTANCE_WEIGHT, _CFO_SCORE_WEIGHT = 10.0, 20.0

_MAX_BURSTS_PER_DEVICE = 10_000


@register("gallery", "phase")
@dataclass
class PhaseGallery(Gallery):
    """Each device's mean and warm-up trend, with errors weighted by each burst's precision.

    An embedding is a point, whose last value is the CFO in Hz, followed by the precision of each
    value. The squared distance is twice the negative log-likelihood under the best of several
    drift hypotheses, each a Student's t distribution elongated along one drift direction.

    Parameters
    ----------
    drift : float, default=1.25
        Margin for channel shift: `-2 drift log(false_alarm)` is added to the squared threshold.
    drift_hz : float, default=1000
        The change of CFO whose cost is also added, if the embeddings include the CFO.
    """

    models_channel_shift = is_batch_invariant = True

    # Its distance includes the cost of warm-up, which the validation bursts hardly show.
    acceptance_spreads: float = 6.5
    drift: float = 1.25
    drift_hz: float = 1000.0

    def __post_init__(self) -> None:
        super().__post_init__()
        require_number("gallery.drift", self.drift, 0, 100)
        require_number("gallery.drift_hz", self.drift_hz, 0, 1e6)

    @property
    def uses_cfo(self) -> bool:
        return bool(self.state["weights"][:, -1].any())

    def compute_acceptance_limits(self, genuine: Array) -> Array:
        limits = self.convert_to_distances(super().compute_acceptance_limits(genuine))
        # The validation bursts of one recording cannot show the change of CFO between recordings.
        cost = _compute_cfo_cost(np.array(_NEAR_HZ * self.uses_cfo), _CFO_DISTANCE_WEIGHT)
        return self.convert_to_squared_errors(np.sqrt(limits**2 + cost))

    def convert_to_squared_errors(self, distances: Array) -> Array:
        return np.asarray(np.expm1((distances**2 / _COST_SCALE).clip(max=100)))

    def convert_to_distances(self, squared_errors: Array) -> Array:
        return np.asarray(np.sqrt(_COST_SCALE * np.log1p(squared_errors)))

    def add_margin(self, quantiles: Array, false_alarm: float, scale: Array | float = 1.0) -> Array:
        thresholds = super().add_margin(quantiles, false_alarm, scale)
        if not self.elsewhere:
            return thresholds
        margin = self.drift * -2 * math.log(false_alarm) * np.square(scale)
        if self.uses_cfo:
            margin += _compute_cfo_cost(np.array(self.drift_hz), _CFO_DISTANCE_WEIGHT)
        return np.asarray(np.sqrt(thresholds**2 + margin))

    def _fit_state(self, embeddings: Array, device_rows: list[Array]) -> dict[str, Array]:
        devices = [_compute_device_statistics(embeddings, rows) for rows in device_rows]
        state = {key: np.array([device[key] for device in devices]) for key in devices[0]}
        centered = (state["means"] - state["means"].mean(axis=0))[:, :-1]
        between_class = _BETWEEN_CLASS_WEIGHT * centered.T @ centered
        state["aside"] = (state["trends"].T @ state["trends"] + between_class) / len(devices)
        return state | {"tracks": _compute_drift_directions(state)}

    def _enroll_device(self, embeddings: Array, index: int) -> dict[str, Array]:
        added = _compute_device_statistics(embeddings, np.arange(len(embeddings)))
        if index == len(self.devices):
            state = {key: np.concatenate([self.state[key], [added[key]]]) for key in added}
            return state | {"tracks": _compute_drift_directions(self.state | state)}
        state = {key: self.state[key].copy() for key in ("means", "weights", "counts")}
        state["counts"][index] += added["counts"]
        state["weights"][index] += added["weights"]
        fraction = added["weights"] / state["weights"][index].clip(1e-30)
        state["means"][index] += fraction * (added["means"] - state["means"][index])
        return state

    def _select_state(self, indices: Array) -> dict[str, Array]:
        keys = "means", "weights", "trends", "warm_offsets", "counts"
        state = {key: self.state[key][indices] for key in keys}
        return state | {"tracks": _compute_drift_directions(self.state | state)}

    def _match_chunk(self, embeddings: Array) -> Match:
        points, precisions = np.hsplit(embeddings.astype(float), 2)
        errors = points[:, None] - self.state["means"]
        cost = self._compute_fingerprint_cost(errors[..., :-1], np.sqrt(precisions[:, :-1]))
        cfo_error_hz = errors[..., -1] * precisions[:, -1:]
        squared_distances = cost + _compute_cfo_cost(cfo_error_hz, _CFO_DISTANCE_WEIGHT)
        # With more devices, a drifted CFO is more likely to match another device by chance.
        cost += _compute_cfo_cost(cfo_error_hz, _CFO_SCORE_WEIGHT * len(self.devices) ** -0.7)
        return -cost / 2, np.sqrt(squared_distances.min(axis=1))

    def _compute_fingerprint_cost(self, errors: Array, gains: Array) -> Array:
        """Twice the negative log-likelihood of (burst, device, axis) errors, as (burst, device)."""
        variances, axes = np.linalg.eigh(gains[:, :, None] * self.state["aside"] * gains[:, None])
        whitening = gains[:, :, None] * axes
        trends, tracks = self.state["trends"], self.state["tracks"]
        directions = np.vstack([[trends, trends], _DIRECTION_SCALE * tracks])
        offsets = np.zeros_like(directions)
        offsets[0] = self.state["warm_offsets"]
        errors = (errors - offsets[:, None]) @ whitening
        directions = directions[:, None] @ whitening
        direction_costs = _DIRECTION_COSTS[: len(directions), None, None]
        inflation = 1 + 1 / self.state["counts"]  # The variance of each estimated mean.
        costs = []
        for scale, scale_cost in _COVARIANCE_SCALES:
            weights = 1 / (1 + scale**2 * variances[:, :, None].clip(0))
            elongation = 1 + (directions**2 @ weights)[..., 0]
            explained = (errors * directions @ weights)[..., 0] ** 2 / elongation
            squares = ((errors**2 @ weights)[..., 0] - explained).clip(0) / inflation
            log_determinant = np.log(elongation) - np.log(weights).sum(axis=1)
            cost = _COST_SCALE * np.log1p(squares / _DEGREES_OF_FREEDOM) + log_determinant
            costs.extend(cost + direction_costs + scale_cost)
        return np.asarray(np.min(costs, axis=0))


def _compute_drift_directions(state: dict[str, Array]) -> Array:
    """Return (direction, device, axis): each device's drift, then its two nearest donors'.

    A device that was recorded warm has no trend of its own. A trend's length mostly reflects the
    starting temperature, so it is shrunk toward the RMS length.
    """
    points, trends = state["means"][:, :-1], state["trends"]
    # Wiener-filter each trend, with the drift covariance as its prior.
    variances, axes = np.linalg.eigh(state["aside"])
    prior = np.outer(np.sum(trends**2, axis=1), variances.clip(0) / (variances.sum() + 1e-30))
    trends = trends @ axes * prior / (prior + _BURST_VARIANCE / state["counts"][:, None]) @ axes.T

    squares = np.sum(trends**2, axis=1)
    directions = trends * np.sqrt((1 + squares.mean() / squares.clip(1e-30)) / 2)[:, None]
    donors = np.flatnonzero(squares >= _MIN_DONOR_DRIFT * squares.mean())
    nearest = KDTree(points[donors]).query(points, [1, 2][: len(donors)])[1]
    return np.vstack([[directions], directions[donors[nearest.T]]])


def _compute_cfo_cost(error_hz: Array, weight: float) -> Array:
    near, drifted = np.log1p((error_hz / _NEAR_HZ) ** 2), np.log1p((error_hz / _DRIFT_HZ) ** 2)
    return np.asarray(weight * (near - drifted) + (error_hz / _FAR_HZ) ** 2)


def _compute_device_statistics(embeddings: Array, rows: Array) -> dict[str, Array]:
    """Return a device's weighted mean, total weights, linear trend (RMS), warm state and count."""
    loaded = load_embeddings(embeddings, subsample_evenly(rows, _MAX_BURSTS_PER_DEVICE))
    points, precisions = np.array_split(loaded.astype(float), 2, axis=1)
    if points.shape != precisions.shape or precisions.min() < 0 or precisions.max() > 1:
        raise ChirpmarkError(
            "model.gallery.name=phase requires preproc=phase with preproc.precision=true. "
            "For other features, set model.gallery.name=gaussian."
        )
    weights = precisions.sum(axis=0)
    mean = np.sum(points * precisions, axis=0) / weights.clip(1e-30)
    errors, ramp = (points - mean)[:, :-1], np.linspace(-1, 1, len(points))
    trend = ramp @ errors / math.sqrt(len(ramp) * (ramp @ ramp))
    # Shrink by the squared trend that noise alone would give.
    noise_power = np.sum(errors**2) / max(len(ramp) - 1, 1) / len(ramp)
    trend *= max(0, 1 - 2 * noise_power / (trend @ trend + 1e-30))
    statistics = {"means": mean, "weights": weights, "trends": trend, "counts": np.array(len(ramp))}
    return statistics | {"warm_offsets": _extrapolate_warm_up(errors, trend)}


def _extrapolate_warm_up(errors: Array, trend: Array) -> Array:
    """Return the asymptote of an exponential drift along `trend`, by Aitken's delta-squared."""
    positions = errors @ trend / (trend @ trend + 1e-30)
    first, second, third = (part.sum() / max(len(part), 1) for part in np.array_split(positions, 3))
    ratio = np.clip((third - second) / max(second - first, 1e-9), 0, _MAX_WARM_UP_RATIO)
    return np.asarray(trend * np.clip(third + (third - second) * ratio / (1 - ratio), 0, 4))

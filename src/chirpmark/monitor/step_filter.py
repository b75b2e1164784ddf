"""A Kalman filter for one transmitter's PLL step response.

A packet's features are `x = mean + c + e + n`, where `mean` follows a random walk, `c` is a change
of the channel, `e` is the scatter that is learned for this address (phase noise, aliasing,
multipath), and `n` is the packet's own noise. Another transmitter adds an offset of covariance `B`.
With `S` the covariance of the innovation `v = x - mean`, the log-likelihood ratio between the two
is, up to a constant, half of `v' (inv(S) - inv(S + B)) v`.
"""

import math
from dataclasses import dataclass
from functools import lru_cache

import numpy as np

from chirpmark.core.arrays import Array
from chirpmark.dsp.phase import wraps
from chirpmark.monitor.measurement import Measurement

DIMENSION = 22

# Devices differ by Gaussian processes in phase: (RMS in radians, decay and correlation in chips).
# With the amplitude ratio and the phase noise, they fix the basis of stored profiles.
_DEVICE_KERNELS = ((0.04, 7.0, 3.0), (0.025, 2.5, 0.7))
_NEAR_FRACTION = 0.3  # Of B, so that the test is most powerful for similar devices.
_DEVICE_AMPLITUDE_RATIO = 0.5  # A receiver's filter turns part of a phase error into amplitude.
# The variance of the drift is a fraction of B. One part grows with the square root of the elapsed
# time at a learned rate, and the other linearly, so that a stale profile is eventually reacquired.
_MAX_DRIFT_PER_SQRT_S, _MIN_DRIFT_PER_SQRT_S = 1.5e-3, 1e-5
_DRIFT_RATE_GAIN = 0.6
_DRIFT_PER_S, _MAX_DRIFT = 0.1 / 86_400, 0.5

# The initial scatter. It has the weight of _PRIOR_PACKETS packets.
_PHASE_NOISE_RAD, _PHASE_NOISE_CHIPS = 0.005, 6.0
_ALIASING_GAIN = 5.0
_WHITE_SCATTER = 2e-5
_PRIOR_PACKETS = 3
_MIN_SCATTER_GAIN = 0.02

_CHANNEL_FRACTION = 0.15  # Of the modeled multipath, that may always appear without warning.
_NOISE_FLOOR = 1e-5
# By rate, the least mean squared Mahalanobis distance of other transmitters, trace(inv(S) B).
_MIN_RESOLUTION = {1: 3.0, 2: 10.0}


@dataclass(frozen=True)
class StepComparison:
    """A packet's step response against a profile.

    Attributes
    ----------
    statistic, expectation : float
        The quadratic form of the likelihood ratio, and its mean for a genuine packet.
    z_score : float
        `statistic` as a standard normal deviate.
    is_weak : bool
        Whether other transmitters would often pass the test at this packet's noise.
    """

    statistic: float
    expectation: float
    z_score: float
    is_weak: bool


@dataclass
class StepFilter:
    """The state of the filter. Arrays are float32.

    Attributes
    ----------
    rate : int
        Samples per chip of the measurements.
    time_s : float
        Of the last update.
    update_count : int
    mean : shape (DIMENSION,)
    covariance, scatter, channel : shape (DIMENSION, DIMENSION)
        The covariances of `mean`, `e` and `c`.
    drift_per_sqrt_s : float
    """

    rate: int
    time_s: float
    update_count: int
    mean: Array
    covariance: Array
    scatter: Array
    channel: Array
    drift_per_sqrt_s: float = _MAX_DRIFT_PER_SQRT_S

    @classmethod
    def from_measurement(cls, measurement: Measurement, time_s: float) -> StepFilter:
        """Start a filter at an address's first packet."""
        response = measurement.response
        basis, _, phase_noise = _build_priors(response.rate)
        channel, aliasing = (
            (rows @ basis).T @ (rows @ basis)
            for rows in wraps.compute_wrap_nuisances(response.window[0], measurement.bandwidth_hz)
        )
        scatter = channel + _ALIASING_GAIN**2 * aliasing + phase_noise
        scatter += _WHITE_SCATTER * np.eye(DIMENSION)
        covariance = scatter + response.noise[0] * np.eye(DIMENSION)
        arrays = response.features[0] @ basis, covariance, scatter, _CHANNEL_FRACTION**2 * channel
        return cls(response.rate, time_s, 1, *(array.astype(np.float32) for array in arrays))

    def compare_response(self, response: wraps.WrapResponse, elapsed_s: float) -> StepComparison:
        """Test `response`, measured `elapsed_s` after the last update."""
        devices = _build_priors(self.rate)[1]
        innovation, static, drift = self._predict_innovation(response, elapsed_s)
        total = static + drift
        static_inverse, inverse, other_inverse = np.linalg.inv(
            [static, total, total + _NEAR_FRACTION * devices]
        )
        form = inverse - other_inverse
        product = form @ total
        statistic, expectation = float(innovation @ form @ innovation), float(np.trace(product))
        # Satterthwaite's chi-square approximation, then Wilson and Hilferty's normal one.
        variance = 2 / 9 * float(np.sum(product * product.T)) / expectation**2
        z_score = (math.cbrt(statistic / expectation) - 1 + variance) / math.sqrt(variance)
        is_weak = bool(np.sum(static_inverse * devices) < _MIN_RESOLUTION[self.rate])
        return StepComparison(max(statistic, 0.0), expectation, z_score, is_weak)

    def update_state(self, response: wraps.WrapResponse, elapsed_s: float, time_s: float) -> None:
        """Apply the Kalman update to `mean`, and an online EM step to `scatter`."""
        innovation, static, drift = self._predict_innovation(response, elapsed_s)
        inverse, predicted = np.linalg.inv(static + drift), self.covariance + drift
        weighted = inverse @ innovation
        step = max(1 / (_PRIOR_PACKETS + self.update_count), _MIN_SCATTER_GAIN)
        change = self.scatter @ (np.outer(weighted, weighted) - inverse) @ self.scatter
        self.scatter = _symmetrize_matrix(self.scatter + step * change)
        # The likelihood's gradient with respect to the logarithm of the drift rate.
        gradient = weighted @ drift @ weighted - np.sum(inverse * drift)
        rate = self.drift_per_sqrt_s * math.exp(_DRIFT_RATE_GAIN * min(max(gradient, -2), 2))
        self.drift_per_sqrt_s = min(max(rate, _MIN_DRIFT_PER_SQRT_S), _MAX_DRIFT_PER_SQRT_S)
        self.mean = (self.mean + predicted @ weighted).astype(np.float32)
        self.covariance = _symmetrize_matrix(predicted - predicted @ inverse @ predicted)
        self.time_s, self.update_count = time_s, self.update_count + 1

    def _predict_innovation(
        self, response: wraps.WrapResponse, elapsed_s: float
    ) -> tuple[Array, Array, Array]:
        """Return the innovation, and its covariance as a constant part and a part from drift."""
        basis, devices, _ = _build_priors(self.rate)
        noise = (response.noise[0] + _NOISE_FLOOR) * np.eye(DIMENSION)
        fraction = self.drift_per_sqrt_s * math.sqrt(elapsed_s) + _DRIFT_PER_S * elapsed_s
        drift = min(fraction, _MAX_DRIFT) * devices
        static = noise + self.covariance + self.scatter + self.channel
        return response.features[0] @ basis - self.mean, static, drift


def _symmetrize_matrix(matrix: Array) -> Array:
    return np.asarray((matrix + matrix.T) / 2, np.float32)


@lru_cache(maxsize=2)
def _build_priors(rate: int) -> tuple[Array, Array, Array]:
    """Return the (feature, DIMENSION) basis, and on it the covariances B and of phase noise."""
    lags = wraps.get_lags_chips(rate)
    distances, identity = np.abs(lags[:, None] - lags), np.eye(len(lags))
    phase, amplitude = (
        wraps.project_changes(phasor * identity, np.ones(len(lags))) for phasor in (1j, 1)
    )
    kernel = np.zeros_like(distances)
    for rms_rad, decay_chips, correlation_chips in _DEVICE_KERNELS:
        envelope = rms_rad * ((lags + 1) / 2).clip(0, 1) * np.exp(-(lags - 2).clip(0) / decay_chips)
        kernel += np.outer(envelope, envelope) * np.exp(-((distances / correlation_chips) ** 2) / 2)
    devices = (
        phase.T @ kernel @ phase + _DEVICE_AMPLITUDE_RATIO**2 * amplitude.T @ kernel @ amplitude
    )
    phase_noise = _PHASE_NOISE_RAD**2 * phase.T @ np.exp(-distances / _PHASE_NOISE_CHIPS) @ phase

    basis = wraps.select_canonical_basis(np.linalg.eigh(devices + phase_noise)[1][:, -DIMENSION:])
    return basis, basis.T @ devices @ basis, basis.T @ phase_noise @ basis

"""Acceptance and rejection thresholds as functions of SNR.

Each calibration burst has two distances: `g` from the whole gallery, and `i` from the gallery
without its own device. An unknown device may lie closer than any enrolled one does, so it is
modeled at a random fraction `u` of the way from a genuine burst to that impostor::

    d^2 = g^2 + u (i^2 - g^2),    P(u <= x) = x^2.75

That is a uniform distribution in a ball of five to six dimensions.

The acceptance threshold is the `false_accept` quantile of `d`, limited by the spread of `g`. The
rejection threshold is the `1 - false_alarm` quantile of `g` under channel shift, with a margin for
warm-up. Both move outward when there are few devices or bursts to estimate them from.
"""

import math
from dataclasses import dataclass

import numpy as np

from chirpmark.core.arrays import Array
from chirpmark.core.validation import require_number
from chirpmark.galleries.base import Gallery, compute_tail_quantile
from chirpmark.galleries.calibration import Calibration

_NODE_SPACING_DB = 2.0
_SNR_HEADROOM_DB = 6.0  # How far above the strongest calibration bursts a curve is extrapolated.
_MIN_WINDOW_BURSTS = 150
_SLOPE_RIDGE_DB2 = 0.5
_IMPOSTOR_EXPONENT = 2.75
_MIN_ACCEPT_RATE = 1 / 3
_LEARNED_ACCEPT_SCALE = 1.625  # 35% of the genuine bursts at a false acceptance rate of 1%.
_NOISE_TOLERANCE, _MIN_NOISE_FACTOR = 1.5, 0.5
_HALF_CONFIDENCE_BURSTS = 10
_NEIGHBOR_QUANTILE = 0.9
_WARM_UP_MARGIN = 1.1
_SMALL_SAMPLE_MARGIN = 1.2  # Divided by the square root of a device's burst count.
_BISECTION_STEPS = 24


@dataclass(frozen=True)
class Thresholds:
    """Thresholds on the distance, tabulated over SNR.

    Attributes
    ----------
    snr_db : ndarray, shape (node,)
        Ascending. Its ends are the calibrated SNR range.
    accept, reject : ndarray, shape (device, node)
        For each predicted device.
    genuine : ndarray, shape (node,)
        The median distance of an enrolled device.
    mismatch : ndarray, shape (node,)
        Above it, the median distance of many bursts is more like an impostor's than a genuine one.
    """

    snr_db: Array
    accept: Array
    reject: Array
    genuine: Array
    mismatch: Array

    def interpolate_curve(self, curve: Array, snr_db: Array | float) -> Array:
        """Return one of the curves at `snr_db`."""
        return np.asarray(np.interp(snr_db, self.snr_db, curve))


def compute_thresholds(
    gallery: Gallery,
    calibration: Calibration,
    false_alarm: float,
    false_accept: float,
    *,
    has_learned_features: bool = False,
) -> Thresholds:
    """Return the thresholds for a false rejection rate and a false acceptance rate.

    `has_learned_features` means that the gallery matches a trained network's embeddings.
    """
    require_number("false_accept", false_accept, 1e-9, 1 - 1e-9)
    require_number("false_alarm", false_alarm, 1e-9, 1 - 1e-9)
    low_db, high_db = np.quantile(calibration.snr_db, [0.01, 0.99])
    high_db += _SNR_HEADROOM_DB
    nodes_db = np.linspace(low_db, high_db, 1 + round((high_db - low_db) / _NODE_SPACING_DB))
    genuine = _sample_at_snr(nodes_db, calibration.snr_db, calibration.genuine)
    impostor = _sample_at_snr(nodes_db, calibration.snr_db, calibration.impostor)
    samples = [genuine]
    if len(calibration.shifted):
        samples.append(_sample_at_snr(nodes_db, calibration.shifted_snr_db, calibration.shifted))

    counts, device_count = calibration.burst_counts[:, None], calibration.device_count.item()
    genuine_errors = gallery.convert_to_squared_errors(genuine)
    limits = gallery.compute_acceptance_limits(genuine_errors)
    if has_learned_features:
        # Training pushes the enrolled devices apart, and maps unknown ones close to them.
        accept_rate = min(_LEARNED_ACCEPT_SCALE * math.cbrt(false_accept), 1)
        limits = np.minimum(limits, np.quantile(genuine_errors, accept_rate, axis=1))
    # Every device enrolled since calibration is one more for an unknown device to resemble.
    false_accept *= min(1, device_count / len(counts))
    squared_accept = compute_acceptance_thresholds(
        genuine_errors,
        gallery.convert_to_squared_errors(impostor),
        false_accept,
        limits=limits,
        confidence=(1 - 1 / device_count) * counts / (counts + _HALF_CONFIDENCE_BURSTS),
    )
    # The features were fitted to separate these very devices, so `impostor` is optimistic. That
    # matters most where added noise spreads the genuine bursts.
    medians = np.median(genuine, axis=1)
    median_errors = gallery.convert_to_squared_errors(medians)
    clean_error = gallery.convert_to_squared_errors(np.median(gallery.state["calibration"]))
    noise_factors = (_NOISE_TOLERANCE * clean_error / median_errors).clip(_MIN_NOISE_FACTOR, 1)
    excess = squared_accept - median_errors
    squared_accept = (median_errors + noise_factors * excess) * (
        (excess > 0) | (noise_factors == 1)
    )
    tail = np.max([compute_tail_quantile(sample, false_alarm) for sample in samples], axis=0)
    tail = tail.clip(compute_tail_quantile(gallery.state["calibration"], false_alarm))
    if len(calibration.shifted):
        # A real change of location, unlike a simulated one, moves a device as far as its neighbor.
        neighbor_distances = np.quantile(impostor, _NEIGHBOR_QUANTILE, axis=1)
        tail = np.maximum(tail * gallery.channel_shift_margin, neighbor_distances)
    scale = (1 + _SMALL_SAMPLE_MARGIN / np.sqrt(counts)) * _WARM_UP_MARGIN**gallery.elsewhere
    reject = gallery.add_margin(tail, false_alarm, scale)
    accept = (
        gallery.convert_to_distances(squared_accept.clip(0))
        * calibration.acceptance_scales[:, None]
    )

    errors = gallery.convert_to_squared_errors(np.array([medians, np.median(impostor, axis=1)]))
    midpoints = gallery.convert_to_distances(np.sqrt(errors.prod(axis=0)))
    mismatch = np.max([midpoints, *(np.quantile(s, 0.95, axis=1) for s in samples)], axis=0)
    return Thresholds(nodes_db, np.minimum(accept, reject), reject, medians, mismatch)


def compute_acceptance_thresholds(
    genuine: Array,
    impostor: Array,
    false_accept: float,
    *,
    limits: Array,
    confidence: Array,
) -> Array:
    """Return the `false_accept` quantile of the modeled unknown devices' squared errors.

    Parameters
    ----------
    genuine, impostor : ndarray, shape (node, burst)
        Squared errors.
    false_accept : float
    limits : ndarray, shape (node,)
        The highest thresholds.
    confidence : ndarray, shape (device, 1)
        At most 1. Multiplies a threshold's excess over the median of `genuine`.

    Returns
    -------
    ndarray, shape (device, node)
        0 where under a third of the genuine bursts would be accepted: the devices then overlap,
        and too many of the accepted bursts would be errors.
    """
    gaps = (impostor - genuine).clip(1e-30)
    lower, median = np.quantile(genuine, [_MIN_ACCEPT_RATE, 0.5], axis=1)
    low, high = np.zeros_like(median), limits
    for _ in range(_BISECTION_STEPS):
        middle = (low + high) / 2
        fractions = ((middle[:, None] - genuine) / gaps).clip(0, 1)
        is_safe = np.mean(fractions**_IMPOSTOR_EXPONENT, axis=1) <= false_accept
        low, high = np.where(is_safe, middle, low), np.where(is_safe, high, middle)
    return np.asarray(np.minimum(low, median + confidence * (low - median)) * (low >= lower))


def _sample_at_snr(nodes_db: Array, snr_db: Array, distances: Array) -> Array:
    """Return (node, burst) distances of the bursts nearest to each SNR, detrended to that SNR.

    The trend is a ridge regression of log distance on SNR, within each node's window.
    """
    offsets_db = snr_db - nodes_db[:, None]
    window_size = max(_MIN_WINDOW_BURSTS, len(snr_db) // 8)
    rows = np.argsort(np.abs(offsets_db), axis=1, kind="stable")[:, :window_size]
    offsets_db = np.take_along_axis(offsets_db, rows, axis=1)
    logs = np.log(distances.clip(1e-12))[rows]
    centered_db = offsets_db - offsets_db.mean(axis=1, keepdims=True)
    variances = np.mean(centered_db**2, axis=1, keepdims=True) + _SLOPE_RIDGE_DB2
    slopes = np.mean(centered_db * logs, axis=1, keepdims=True) / variances
    return np.asarray(np.exp(logs - slopes * offsets_db))

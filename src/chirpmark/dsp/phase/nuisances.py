"""Models of what changes a PLL step response: the channel, the receiver and the device."""

import math

import numpy as np

from chirpmark.core.arrays import Array

COMPRESSION = 0.025
"""The expected cubic nonlinearity of the receiver, relative to its gain."""

_DELAY_SPREAD_S = 300e-9
_FILTER_EDGE_WIDTHS = (0.015, 0.04)  # Cycles per chip.
_SETTLING_TIMES_CHIPS = np.array([0.7, 1.5, 3.0, 6.0])


def compute_multipath_responses(frequency: Array, bandwidth_hz: float) -> Array:
    """Return the first four Taylor terms of an indoor echo, at `frequency` in cycles per chip."""
    spread_rad = 2 * np.pi * _DELAY_SPREAD_S * bandwidth_hz
    return np.array([(spread_rad * frequency) ** k / math.factorial(k) for k in range(1, 5)])


def compute_filter_edge_responses(frequency: Array) -> Array:
    """Return the changes of gain when CFO moves a chirp along the edges of a receiver's filter."""
    distance = np.maximum(0.5 - np.abs(frequency), 0)
    return np.array(
        [0.05 * np.sign(frequency) * np.exp(-distance / w) for w in _FILTER_EDGE_WIDTHS]
    )


def compute_generic_step_responses(elapsed_chips: Array) -> Array:
    """Return (settling time, sample) phase errors of critically damped PLLs, with a peak of 1."""
    ratio = elapsed_chips.clip(0) / _SETTLING_TIMES_CHIPS[:, None]
    return np.asarray(ratio * np.exp(1 - ratio))

"""The ideal LoRa chirp spread spectrum waveform."""

import numpy as np
from numpy.typing import NDArray

from chirpmark.core.arrays import Array
from chirpmark.core.types import Radio


def compute_ideal_phase_cycles(time_chips: Array, symbols: Array, sf: int) -> NDArray[np.float64]:
    """Evaluate the phase of a sequence of modulated up-chirps.

    With N = 2^sf, the phase of symbol s at t chips after its start is
    ``t * ((t / 2 + s) / N - 1/2) - max(t + s - N, 0)`` cycles. The last term is the frequency wrap
    at the upper band edge. The phase is an integer number of cycles at each symbol boundary.

    Parameters
    ----------
    time_chips : float ndarray
        Time from the start of the first symbol. The first and last symbols repeat outside the
        sequence.
    symbols : int ndarray, shape (symbol,)
        Cyclic shifts in chips, in [0, N).
    sf : int
        Spreading factor.

    Returns
    -------
    float64 ndarray with the shape of `time_chips`
    """
    chips = 1 << sf
    index = np.floor(time_chips / chips)
    offset_chips = time_chips - index * chips
    symbol = symbols[np.clip(index, 0, len(symbols) - 1).astype(np.intp)]
    wrap_cycles = np.maximum(offset_chips + symbol - chips, 0.0)
    return np.asarray(offset_chips * ((offset_chips / 2 + symbol) / chips - 0.5) - wrap_cycles)


def synthesize_ideal_burst(radio: Radio, delay_samples: float = 0.0) -> NDArray[np.complex128]:
    """Return the unit-amplitude waveform of `radio.symbols`, delayed by `delay_samples`."""
    time_chips = (np.arange(radio.burst_samples) - delay_samples) / radio.samples_per_chip
    phase_cycles = compute_ideal_phase_cycles(time_chips, np.array(radio.symbols), radio.sf)
    return np.exp(2j * np.pi * phase_cycles)


def compute_ideal_frequency(time_chips: Array, symbols: Array, sf: int) -> NDArray[np.float64]:
    """Return the derivative of `compute_ideal_phase_cycles`: cycles per chip, in [-1/2, 1/2)."""
    chips = 1 << sf
    index = np.clip(time_chips // chips, 0, len(symbols) - 1).astype(np.intp)
    return np.asarray((time_chips + symbols[index]) % chips / chips - 0.5)


def compute_chirp_segments(radio: Radio) -> NDArray[np.float64]:
    """Split the waveform of `radio` into linear chirp segments, at its frequency steps.

    Returns
    -------
    float64 ndarray, shape (segment + 1, 4)
        Start time in chips, initial phase in cycles, initial frequency in cycles per chip, and the
        frequency step at the start. The segments extend past both ends of the burst. The last row
        is the end of the last segment.
    """
    symbols = np.array(radio.symbols)
    edges = np.arange(-1, len(symbols) + 2) * radio.chips
    starts = np.union1d(edges, edges[1:] - np.pad(symbols, 1, mode="edge")).astype(np.float64)
    frequency = compute_ideal_frequency(starts, symbols, radio.sf)
    step = frequency - compute_ideal_frequency(starts - 1, symbols, radio.sf) - 1 / radio.chips
    is_boundary = step != 0
    is_boundary[[0, -1]] = True
    phase = compute_ideal_phase_cycles(starts, symbols, radio.sf)
    return np.column_stack([starts, phase, frequency, step])[is_boundary]

"""Demodulation of stored bursts: a few symbols that start at sample 0, with no preamble before."""

from dataclasses import dataclass
from functools import lru_cache

import numpy as np
from scipy import fft

from chirpmark.core.arrays import Array, compute_chunk_size, split_chunks
from chirpmark.core.types import Radio
from chirpmark.dsp.channel import compute_phasor
from chirpmark.dsp.chirps import compute_ideal_phase_cycles
from chirpmark.lora.coding import FIRST_BLOCK_SYMBOLS, PhyHeader
from chirpmark.lora.frame import Frame, decode_stored_frame

_DELAYS_CHIPS = np.array([0.0, -0.25, 0.25, 0.5])
_INTEGER_DELAYS_CHIPS = np.array([0, -1, 1, -2, 2])
_STEPS_PER_BIN = 4
# The largest error in bins of the carrier frequency that the spectrum's edges give.
_MAX_CENTER_ERROR = 12
# A hard decision's log-likelihood ratio. One symbol of the first block may be wrong.
_HARD_DECISION_NATS = 5.0


@dataclass(frozen=True)
class BurstSymbols:
    """The result of `demodulate_bursts`.

    Attributes
    ----------
    symbols : int ndarray, shape (burst, symbol)
        Cyclic shifts in chips, as in `Radio.symbols`.
    is_valid : bool ndarray, shape (burst,)
        Whether most of the burst's symbols stand out from the noise.
    frames : list of Frame or None
        For each burst that starts with a valid PHY header, its frame, which is usually truncated.
    """

    symbols: Array
    is_valid: Array
    frames: list[Frame | None]


def demodulate_bursts(
    bursts: Array, radio: Radio, implicit_header: PhyHeader | None = None
) -> BurstSymbols:
    """Demodulate bursts whose symbols, carrier frequency offset (CFO) and delay are unknown.

    Dechirping measures only symbol + CFO - delay, so all of a burst's symbols share an ambiguous
    offset. Equal symbols are taken to be a preamble. Otherwise the offset is the smallest that
    gives a valid PHY header. Failing that, the delay follows from the phase continuity between
    symbols, and the CFO from the times of the frequency wraps; below 1.5 samples per chip, it must
    be under half a bin. `estimate_alignment` gives the CFO and delay once the symbols are known.

    Parameters
    ----------
    bursts : complex ndarray, shape (burst, sample)
        Each row is a whole number of symbols long.
    radio : Radio
        Its symbols are ignored.
    implicit_header : PhyHeader, optional
    """
    chunks = split_chunks(bursts, compute_chunk_size(8 * bursts[:1].nbytes))
    results = [_find_tones(chunk, radio) for chunk in chunks]
    symbols, is_valid = (np.concatenate(parts) for parts in zip(*results, strict=True))
    frames: list[Frame | None] = [None] * len(symbols)
    for index in np.flatnonzero(is_valid):
        tones = symbols[index]
        if np.bincount(tones).max() > 0.8 * len(tones):
            symbols[index] = 0
        elif frame := _find_frame(tuple(tones), radio.sf, radio.bandwidth_hz, implicit_header):
            frames[index] = frame
            offset = np.bincount((tones[: len(frame.symbols)] - frame.symbols) % radio.chips)
            symbols[index] = (tones - offset.argmax()) % radio.chips
            symbols[index, : len(frame.symbols)] = frame.symbols
    return BurstSymbols(symbols, is_valid, frames)


def _find_tones(bursts: Array, radio: Radio) -> tuple[Array, Array]:
    """Return the uncorrected symbols, and whether most of each burst's peaks exceed the noise."""
    chips, rows = radio.chips, np.arange(len(bursts))
    count = max(round(bursts.shape[1] / radio.samples_per_chip / chips), 1)
    spectra = fft.fft(np.nan_to_num(bursts.astype(np.complex64), posinf=0, neginf=0))
    centers = _find_band_centers(spectra, count * chips)
    band = _select_band(spectra, centers, count * chips)
    down_chirp = compute_phasor(
        -compute_ideal_phase_cycles(np.arange(chips), np.zeros(1), radio.sf)
    )

    # Axes: delay, burst, symbol, bin, fraction of a bin.
    advances = compute_phasor(np.outer(_DELAYS_CHIPS, fft.fftfreq(count * chips)))
    dechirped = fft.ifft(band * advances[:, None]).reshape(-1, chips) * down_chirp
    zoomed = np.roll(fft.fft(dechirped, _STEPS_PER_BIN * chips), _STEPS_PER_BIN // 2, axis=1)
    zoomed = zoomed.reshape(len(advances), len(bursts), count, chips, _STEPS_PER_BIN)
    magnitudes = np.ascontiguousarray(np.abs(zoomed).transpose(1, 0, 4, 2, 3))
    scores = magnitudes.max(axis=4).sum(axis=3).reshape(len(bursts), -1)
    delay_indices, fraction_indices = np.divmod(scores.argmax(axis=1), _STEPS_PER_BIN)
    selected = zoomed[delay_indices, rows, :, :, fraction_indices]
    power = np.abs(selected) ** 2
    tones = power.argmax(axis=2)
    is_valid = np.median(power.max(axis=2) - (np.log(chips) + 4) * power.mean(axis=2), axis=1) > 0

    peaks = np.take_along_axis(selected, tones[..., None], axis=2)[..., 0]
    offsets = _measure_integer_delay(peaks, tones / chips)
    if radio.samples_per_chip >= 1.5:
        wide_band = _select_band(spectra, centers, 2 * count * chips)
        half_chips = np.outer(2 * _DELAYS_CHIPS[delay_indices], fft.fftfreq(wide_band.shape[1]))
        samples = fft.ifft(wide_band * compute_phasor(half_chips)).reshape(len(bursts), count, -1)
        fractions = fraction_indices / _STEPS_PER_BIN - 0.5
        offsets -= _measure_wrap_delay(samples, tones, fractions, radio.sf)
    return (tones + offsets[:, None]) % chips, is_valid


def _measure_integer_delay(peaks: Array, tone_cycles: Array) -> Array:
    """Return the remaining delay in chips, which rotates each peak in proportion to its tone."""
    rotations = compute_phasor(_INTEGER_DELAYS_CHIPS[:, None, None] * tone_cycles)
    coherence = np.abs(fft.fft(peaks * rotations, 8 * peaks.shape[1])).max(axis=2)
    # Similar symbols fit any delay, so prefer none.
    coherence[0] *= 1.05
    return np.asarray(_INTEGER_DELAYS_CHIPS[coherence.argmax(axis=0)])


def _find_band_centers(spectra: Array, width: int) -> Array:
    """Return the center of the `width` consecutive bins that have the most power."""
    if spectra.shape[1] < 1.1 * width:
        return np.zeros(len(spectra), np.intp)
    power = np.pad(np.abs(spectra) ** 2, ((0, 0), (width // 2, width // 2)), mode="wrap")
    cumulative = np.cumsum(power, axis=1, dtype=np.float64)
    return np.asarray((cumulative[:, width:] - cumulative[:, :-width]).argmax(axis=1))


def _select_band(spectra: Array, centers: Array, width: int) -> Array:
    """Return the `width` bins around `centers` in FFT order, padded with zeros."""
    offsets = fft.ifftshift(np.arange(width) - width // 2)
    band = np.take_along_axis(spectra, (centers[:, None] + offsets) % spectra.shape[1], axis=1)
    return np.asarray(band * (np.abs(offsets) <= spectra.shape[1] // 2))


def _measure_wrap_delay(samples: Array, tones: Array, fractions: Array, sf: int) -> Array:
    """Return how many chips after 2^sf - tone the wraps occur, which is the residual CFO in bins.

    `samples` has shape (burst, symbol, 2^(sf + 1)). After division by a waveform that wraps at the
    wrong time, the samples halfway between chips change sign between the two wraps.
    """
    chips = 1 << sf
    time_chips = np.arange(2 * chips) / 2
    cycles = time_chips * ((time_chips / 2 + (tones + fractions[:, None])[..., None]) / chips - 0.5)
    wrap_cycles = np.maximum(time_chips + tones[..., None] - chips, 0)
    residuals = samples * compute_phasor(wrap_cycles - cycles)
    peaks = residuals[..., ::2].sum(axis=2, keepdims=True)
    lags = np.arange(-_MAX_CENTER_ERROR, _MAX_CENTER_ERROR)
    nearby = np.take_along_axis(residuals[..., 1::2], (lags - tones[..., None]) % chips, axis=2)
    is_before_wrap = (nearby * peaks.conj()).real.sum(axis=1) * np.where(lags < 0, 1, -1)
    return np.asarray(lags[is_before_wrap.cumsum(axis=1).argmax(axis=1)] + 1)


@lru_cache(maxsize=256)
def _find_frame(
    tones: tuple[int, ...], sf: int, bandwidth_hz: float, implicit_header: PhyHeader | None
) -> Frame | None:
    """Return the frame at the smallest common offset of `tones`, up to a quarter of the band."""
    chips = 1 << sf
    if len(tones) < FIRST_BLOCK_SYMBOLS:
        return None
    residues = np.bincount(np.array(tones[:FIRST_BLOCK_SYMBOLS]) % 4, minlength=4)
    for offset in sorted(range(-chips // 4, chips // 4 + 1), key=abs):
        # From SF7, the symbols of the first block are 1 modulo 4.
        if sf >= 7 and residues[(offset + 1) % 4] < FIRST_BLOCK_SYMBOLS - 1:
            continue
        metrics = np.full((len(tones), chips), -_HARD_DECISION_NATS, np.float32)
        metrics[np.arange(len(tones)), (np.array(tones) - offset) % chips] = _HARD_DECISION_NATS
        if frame := decode_stored_frame(metrics, bandwidth_hz, implicit_header):
            return frame
    return None

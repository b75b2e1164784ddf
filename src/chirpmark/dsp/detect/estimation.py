"""Conversion of tone tracks to packets: synchronization, validation, flags and burst extraction."""

import numpy as np

from chirpmark.core.arrays import Array
from chirpmark.core.types import SAMPLES_PER_CHIP
from chirpmark.dsp.detect.downconversion import design_lowpass
from chirpmark.dsp.detect.packet import Packet
from chirpmark.dsp.detect.preamble import MIN_UPCHIRPS, Preamble
from chirpmark.dsp.detect.sample_buffer import SampleBuffer, estimate_dc_offset
from chirpmark.dsp.detect.scan import ToneTrack
from chirpmark.dsp.detect.synchronization import (
    AmbiguityRidge,
    CandidateSegment,
    SfdEstimate,
    SymbolGrid,
)

_MAX_CLIPPED_FRACTION = 1e-3
_MIN_GAP_SAMPLES = 16


def estimate_packet(
    track: ToneTrack, buffer: SampleBuffer, n_symbols: int, clip_level: float | None
) -> Packet | None:
    """Return the packet behind `track`, or None if it is a false alarm.

    Only [track.begin, track.end) is read, so the result is independent of the chunking.
    """
    hypothesis, position = track.hypothesis, max(0, int(track.begin))
    samples = buffer.get_samples(position, track.end)
    segment = CandidateSegment(track, samples, position, estimate_dc_offset(samples))
    ridge = AmbiguityRidge.from_segment(segment)
    grid, sfd = _synchronize_grid(segment, ridge)
    if len(grid.peaks) < MIN_UPCHIRPS - 1:
        return None
    preamble = Preamble(segment.track, grid, sfd, buffer.end if buffer.end < track.end else np.inf)
    defect = preamble.classify_defect(ridge)
    if defect == "false":
        return None

    start, n_upchirps = preamble.start_sample, len(preamble.rows)
    burst_end = min(start + min(n_symbols, n_upchirps) * hypothesis.symbol_samples, track.end)
    end = start + n_upchirps * hypothesis.symbol_samples
    # Without noise, a transmitter's power ramp may begin with zeros.
    steady_begin = max(start + hypothesis.symbol_samples / 8, position)
    steady = buffer.get_samples(steady_begin, min(end, track.end))
    if not defect and (buffer.has_invalid_samples(start, end) or _has_zero_gap(steady)):
        defect = "dropped"
    clipped = _is_clipped(buffer.get_samples(max(start, position), burst_end), clip_level)
    flags = {
        "inverted": hypothesis.inverted,
        "clipped": clipped,
        # Clipping and discontinuities raise the residual power just as interference does.
        "overlapped": not clipped and not defect and preamble.is_interfered[:n_symbols].any(),
        "short": not defect and n_upchirps < n_symbols,
        "cut": defect == "cut",
        "dropped": defect == "dropped",
    }
    has_burst = n_symbols and not defect and not flags["short"]
    return Packet(
        start_sample=start,
        sf=hypothesis.sf,
        bandwidth_hz=hypothesis.bandwidth_hz,
        offset_hz=preamble.offset_hz,
        snr_db=float(10 * np.log10(preamble.snr)),
        n_upchirps=n_upchirps,
        flags=tuple(name for name, is_set in flags.items() if is_set),
        samples=_extract_burst(segment, preamble, n_symbols) if has_burst else None,
        sfd_sample=preamble.sfd_sample,
        dc_offset=segment.dc,
    )


def _synchronize_grid(
    segment: CandidateSegment, ridge: AmbiguityRidge
) -> tuple[SymbolGrid, SfdEstimate | None]:
    """Return the symbol grid that is aligned with the chirps, and its SFD."""
    hypothesis, chips = segment.track.hypothesis, segment.track.hypothesis.chips
    shifts, radius_bins = [ridge.shift_chips], chips // 4
    if hypothesis.is_critically_sampled:
        # Try carriers within a quarter of the bandwidth of 0 Hz, and their aliases.
        tone = segment.track.tone_hz / hypothesis.bandwidth_hz * (-1 if hypothesis.inverted else 1)
        alias = hypothesis.chip_samples
        carriers = np.add.outer([0, -alias, alias], np.arange(-2, 3) / 8)
        shifts = [round(shift * chips) for shift in (carriers - tone).flat if abs(shift) < 0.65]
        radius_bins = chips // 6
    candidates = []
    for shift in shifts:
        grid = SymbolGrid(segment, ridge, shift)
        sfd = grid.find_sfd(radius_bins)
        if sfd and abs(sfd.offset_bins) > 1:
            grid = SymbolGrid(segment, ridge, shift + round(sfd.offset_bins))
            sfd = grid.find_sfd(4)
        candidates.append((grid, sfd))
    return max(candidates, key=lambda candidate: candidate[1].level if candidate[1] else 0.0)


def _is_clipped(samples: Array, clip_level: float | None) -> bool:
    if clip_level is None:
        return False
    clipped_count = np.count_nonzero(np.abs(samples.view(np.float32)) >= 0.99 * clip_level)
    return bool(clipped_count > _MAX_CLIPPED_FRACTION * 2 * len(samples))


def _has_zero_gap(samples: Array) -> bool:
    """Detect zero-filled sample loss. The zeros of a coarsely quantized signal are isolated."""
    zeros = np.flatnonzero(samples.view(np.uint64) == 0)
    if len(zeros) < _MIN_GAP_SAMPLES:
        return False
    return len(zeros) >= _MIN_GAP_SAMPLES * (1 + int(np.count_nonzero(np.diff(zeros) > 1)))


def _extract_burst(segment: CandidateSegment, preamble: Preamble, n_symbols: int) -> Array:
    hypothesis = segment.track.hypothesis
    step = hypothesis.chip_samples / SAMPLES_PER_CHIP
    # Near one sample per chip, the signal reaches the cutoff and needs a narrower transition band.
    table = design_lowpass(max(step, 1.0), 94 if hypothesis.chip_samples < 1.5 else 30, 9.0)
    count = n_symbols * hypothesis.chips * SAMPLES_PER_CHIP
    return segment.extract_baseband(preamble.offset_hz, preamble.start_sample, step, count, table)

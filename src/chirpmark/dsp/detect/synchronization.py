"""Time and frequency synchronization to the preamble behind a tone track.

Frequencies are in bins of a one-symbol FFT and times are in chips, so a chirp rises by one bin per
chip. With a CFO of e and a delay of d, a dechirped up-chirp peaks at e - d and a dechirped
down-chirp of the start-of-frame delimiter (SFD) at e + d.
"""

from dataclasses import dataclass
from statistics import median

import numpy as np
from numpy.typing import NDArray

from chirpmark.core.arrays import Array
from chirpmark.dsp.detect.downconversion import design_lowpass, downconvert_and_resample
from chirpmark.dsp.detect.line_search import WINDOW_COUNT
from chirpmark.dsp.detect.scan import MARGIN_SYMBOLS, ToneTrack
from chirpmark.dsp.detect.tones import (
    OVERSAMPLING,
    ZOOM,
    compute_fft,
    compute_power,
    find_peak,
    fit_tone_line,
    generate_tone,
    generate_upchirp,
    sum_blocks,
    track_peaks,
)

SYNC_SYMBOLS = 2

_BLOCKS = 32
# In bandwidths. They allow for the carrier's uncertainty; an adjacent channel begins at 1.1.
_RIDGE_CUTOFF = 1.1
_GRID_CUTOFF = 0.85


@dataclass(frozen=True)
class CandidateSegment:
    """The raw samples around a track. `samples[0]` is sample `position` of the stream."""

    track: ToneTrack
    samples: NDArray[np.complex64]
    position: int
    dc: complex

    def extract_baseband(
        self, hz: float, start: float, step: float, count: int, table: Array
    ) -> Array:
        """Mix down by `hz` and resample from stream index `start`; conjugate if inverted."""
        hypothesis = self.track.hypothesis
        baseband = downconvert_and_resample(
            self.samples,
            dc=self.dc,
            cycles_per_sample=hz / hypothesis.sample_rate_hz,
            start=start - self.position,
            step=step,
            count=count,
            table=table,
        )
        return baseband.conj() if hypothesis.inverted else baseband

    def extract_symbols(
        self, first_window: float, count: int, center_bins: float, cutoff: float
    ) -> Array:
        """Return `count` symbols, shape (symbol, sample), low-pass filtered at `cutoff` bandwidths.

        The frequency `center_bins` from the track's tone is at 0 Hz.
        """
        track, hypothesis = self.track, self.track.hypothesis
        start = track.origin + first_window * hypothesis.symbol_samples
        step = hypothesis.chip_samples / OVERSAMPLING
        # Near one sample per chip the filter passes the images, which restores an aliased chirp.
        table = design_lowpass(hypothesis.chip_samples / (2 * cutoff), 12, 5.0)
        size = count * hypothesis.chips * OVERSAMPLING
        return self.extract_baseband(
            track.convert_bins(center_bins), start, step, size, table
        ).reshape(count, -1)


@dataclass(frozen=True)
class AmbiguityRidge:
    """The matched filter's output along the chirp's delay-Doppler ridge: a coarse carrier estimate.

    `amplitudes[i]` is for a symbol that starts i - chips / 2 chips after a scanner window does.
    """

    tone_bins: float
    amplitudes: Array

    @staticmethod
    def from_segment(segment: CandidateSegment) -> AmbiguityRidge:
        track, chips = segment.track, segment.track.hypothesis.chips
        span = segment.extract_symbols(
            track.best - WINDOW_COUNT + 0.5, WINDOW_COUNT + 1, 0.0, _RIDGE_CUTOFF
        )
        rows = np.hstack([span[:-1], span[1:]]) * generate_upchirp(chips, 2).conj()
        rows = sum_blocks(rows, 2 * chips)
        spectra = compute_fft(sum_blocks(rows, 2 * _BLOCKS), ZOOM * _BLOCKS)
        spectrum = compute_power(spectra).sum(axis=0)
        tone_bins = find_peak(spectrum, 0, ZOOM)[0] / ZOOM
        sums = np.zeros((len(rows), 2 * chips + 1), np.complex64)
        np.cumsum(rows * generate_tone(-tone_bins / chips, 2 * chips), axis=1, out=sums[:, 1:])
        powers = compute_power(sums[:, chips:] - sums[:, :-chips])
        return AmbiguityRidge(tone_bins, np.sqrt(powers.sum(axis=0)))

    @property
    def shift_chips(self) -> int:
        return int(self.amplitudes.argmax()) - len(self.amplitudes) // 2

    def compute_loss_chips(self, shift_chips: float) -> float:
        """Return how many chips of each chirp lie outside a symbol that starts at `shift_chips`."""
        chips = len(self.amplitudes) - 1
        amplitude = self.amplitudes[min(max(round(shift_chips) + chips // 2, 0), chips)]
        return float(chips * (1 - amplitude / self.amplitudes.max()))


class SymbolGrid:
    """A segment split into symbols that start `shift_chips` after the scanner's windows.

    Attributes
    ----------
    rows, dechirped : complex64, shape (symbol, chips * OVERSAMPLING)
        Row 0 is the second symbol after `track.begin`.
    center_bins : float
        The grid's carrier relative to the track's tone. It follows `shift_chips` along the ridge.
    peaks : dict of int to (float, float)
        Frequency in bins and amplitude of each row that contains an up-chirp, `first` to `last`.
    level : float
        Median amplitude of the up-chirps.
    """

    def __init__(self, segment: CandidateSegment, ridge: AmbiguityRidge, shift_chips: int) -> None:
        track = segment.track
        self.chips = track.hypothesis.chips
        self.center_bins, self.shift_chips = ridge.tone_bins + shift_chips, shift_chips
        first, stop = track.first - MARGIN_SYMBOLS + 1, track.last + MARGIN_SYMBOLS
        self.rows = segment.extract_symbols(
            first + shift_chips / self.chips, stop - first, self.center_bins, _GRID_CUTOFF
        )
        self.dechirped = self.rows * generate_upchirp(self.chips).conj()
        self._blocks = sum_blocks(self.dechirped, _BLOCKS)
        spectra = np.abs(compute_fft(self._blocks, ZOOM * _BLOCKS))
        anchor = track.best - WINDOW_COUNT + 1 - first
        peaks, self._line = track_peaks(spectra, anchor, anchor + WINDOW_COUNT, self.chips)
        self.peaks = {int(row): (tone_bins, level) for row, tone_bins, level in peaks.tolist()}
        self.first, self.last = min(self.peaks, default=anchor), max(self.peaks, default=anchor)
        self.level = median(peaks[:, 2].tolist() or [np.inf])

    def predict_tone_bins(self, row: float) -> float:
        """Return the up-chirp tone's frequency at `row`. It drifts with the chip clock error."""
        return self._line[0] + self._line[1] * row

    def measure_amplitude(self, row: int, begin: float = 0.0) -> float:
        """Return the up-chirp's amplitude in `row`, from the fraction `begin` of the symbol on."""
        blocks = self._blocks[row, int(begin * _BLOCKS) :]
        tone = generate_tone(-self.predict_tone_bins(row) / _BLOCKS, len(blocks))
        return float(abs(blocks @ tone))

    def find_sfd(self, radius_bins: int) -> SfdEstimate | None:
        """Find two consecutive down-chirps. Sync symbols of value 0 may be among `peaks`."""
        low = max(self.last, self.first + SYNC_SYMBOLS + 1)
        rows = self.rows[low : self.last + SYNC_SYMBOLS + 5] * generate_upchirp(self.chips)
        if len(rows) < 2:
            return None
        spectra = np.abs(compute_fft(sum_blocks(rows, self.chips), 2 * self.chips))
        center = round(-2 * self.predict_tone_bins(low))
        offsets = np.arange(-2 * radius_bins, 2 * radius_bins + 1)
        nearby = spectra[:, center + offsets]
        # In a collision, prefer the SFD at the expected frequency and row.
        scores = nearby[:-1] * nearby[1:] / (1 + np.abs(offsets) * (4 / self.chips))
        scores[self.last + SYNC_SYMBOLS + 2 - low :] *= 0.6
        row, column = divmod(int(scores.argmax()), len(offsets))
        coarse_bins, size = (center + int(offsets[column])) / 2, rows.shape[1]
        blocks = sum_blocks(rows[row : row + 2] * generate_tone(-coarse_bins / size, size), _BLOCKS)
        fine = np.abs(compute_fft(blocks, ZOOM * _BLOCKS))
        position, _ = find_peak(np.hypot(*fine), 0, ZOOM // 2)
        levels = fine[:, round(position)].tolist()
        if sum(levels) < 1.1 * self.level or not 0.3 * self.level < min(levels) < 2 * self.level:
            return None
        first = low + row
        # At low spreading factors, a payload's up-chirps have a high peak as down-chirps too.
        if sum(levels) < 1.7 * self.level:
            upchirp_spectra = np.abs(compute_fft(self.dechirped[first : first + 2], 2 * size))
            if upchirp_spectra.max(axis=1).sum() > sum(levels):
                return None
        offset_bins = (coarse_bins + position / ZOOM + self.predict_tone_bins(first + 0.5)) / 2
        return SfdEstimate(first, offset_bins, sum(levels))

    def fit_drift(self, rows: list[int], error_bins: float) -> None:
        """Refit the tone's line to the peaks of `rows`, whose standard error is `error_bins`."""
        points = np.array([(row, self.peaks[row][0]) for row in rows])
        self._line = fit_tone_line(points, error_bins, self.chips)


@dataclass(frozen=True)
class SfdEstimate:
    """The SFD's first row, the CFO relative to the grid's carrier, and its summed amplitude."""

    row: int
    offset_bins: float
    level: float

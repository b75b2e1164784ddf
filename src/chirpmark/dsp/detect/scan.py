"""The wideband search, from samples to tracks of candidate preambles."""

from collections import defaultdict
from dataclasses import dataclass, field

import numpy as np

from chirpmark.core.arrays import Array
from chirpmark.core.types import SAMPLES_PER_CHIP
from chirpmark.dsp.detect.line_search import WINDOW_COUNT, LineSearch
from chirpmark.dsp.detect.sample_buffer import SampleBuffer
from chirpmark.dsp.detect.settings import SearchHypothesis
from chirpmark.dsp.detect.spectrogram import CELL_MEAN, CfarSpectrogram
from chirpmark.dsp.detect.verification import verify_triggers
from chirpmark.dsp.simd.vectors import LANES

MARGIN_SYMBOLS = 7
"""Symbols before a track's first window and after its last that synchronization may read."""

_MAX_GAP_SYMBOLS = 5
_SAME_TONE_BINS = 2.0
_MAX_TRACK_SAMPLES = 1 << 23
# Octaves of chirp slope that share one spectrogram.
_SLOPE_OCTAVES = 3.5
_HOP_FRACTION = 0.8
# Noise triggers per symbol, over all hypotheses. It sets the cost of verification.
_TOTAL_FALSE_ALARM_RATE = 0.8
_MAX_FALSE_ALARM_RATE = 0.05
# The fixed cost of one verification, as an equivalent symbol length.
_VERIFICATION_OVERHEAD_SAMPLES = 1200
_FRAME_SIZES = LANES * np.array([m << shift for shift in range(20) for m in (1, 3, 5)])


@dataclass
class ToneTrack:
    """A dechirped tone in windows `first` to `last`, each one symbol long.

    Attributes
    ----------
    origin : float
        The sample at which window 0 starts. The windows are coarsely aligned with the chirps.
    best : int
        The last of the `WINDOW_COUNT` windows in which the tone had its maximum `strength`.
    tone_hz, latest_hz : float
        The chirp's frequency at the center of a window: around `best`, and around `last`.
    min_begin : float
        A lower bound on `begin`, which moves back when a stronger trigger realigns the windows.
    """

    hypothesis: SearchHypothesis
    origin: float
    first: int
    last: int
    best: int
    tone_hz: float
    latest_hz: float
    strength: float
    min_begin: float = field(init=False)

    def __post_init__(self) -> None:
        self.min_begin = self.begin - self.hypothesis.symbol_samples

    @property
    def begin(self) -> float:
        """The first sample that synchronization may read."""
        return self.origin + (self.first - MARGIN_SYMBOLS) * self.hypothesis.symbol_samples

    @property
    def end(self) -> float:
        return self.origin + (self.last + 1 + MARGIN_SYMBOLS) * self.hypothesis.symbol_samples

    def convert_bins(self, bins: float) -> float:
        """Return the frequency in Hz that is `bins` from the tone, in the chirps' direction."""
        bin_hz = self.hypothesis.bandwidth_hz / self.hypothesis.chips
        return self.tone_hz + bins * (-bin_hz if self.hypothesis.inverted else bin_hz)

    def add_trigger(self, start: float, tone_hz: float, strength: float) -> bool:
        """Add a trigger whose last window begins at `start`, if it continues this track."""
        hypothesis = self.hypothesis
        position = (start - self.origin) / hypothesis.symbol_samples
        window = round(position)
        if window - self.last > _MAX_GAP_SYMBOLS:
            return False
        sweep_hz = hypothesis.slope * hypothesis.symbol_samples * hypothesis.sample_rate_hz
        aligned_hz = tone_hz - (position - window) * sweep_hz
        error_bins = (
            hypothesis.wrap_frequency(aligned_hz - self.latest_hz) / sweep_hz * hypothesis.chips
        )
        if abs(error_bins) > _SAME_TONE_BINS:
            return False
        symbol_size = max(hypothesis.symbol_samples, SAMPLES_PER_CHIP * hypothesis.chips)
        max_windows = min(max(int(_MAX_TRACK_SAMPLES / symbol_size), 24), 1024)
        self.last, self.latest_hz = max(self.last, window), aligned_hz
        self.first = max(self.first, window - max_windows)
        if strength > self.strength or self.best < self.first + WINDOW_COUNT - 1:
            self.origin = start - window * hypothesis.symbol_samples
            self.best, self.strength = window, strength
            self.tone_hz = self.latest_hz = tone_hz
        if self.begin < self.min_begin:
            self.first += 1
        self.min_begin = max(self.min_begin, self.begin - hypothesis.symbol_samples)
        return True


class Scanner:
    """Searches one spectrogram for hypotheses of similar slope, independently of the chunking."""

    def __init__(self, hypotheses: list[SearchHypothesis], false_alarm_rate: float) -> None:
        self._hypotheses = hypotheses
        self._chirps = np.array([(h.symbol_samples, h.slope) for h in hypotheses])
        self._tracks: dict[int, list[ToneTrack]] = defaultdict(list)
        self._tracks_begin = np.inf
        # The best frame is near 1 / sqrt(slope). Low spreading factors need more frames per symbol.
        ideal_sizes = [(0.65 + 0.07 * h.sf) / abs(h.slope) ** 0.5 for h in hypotheses]
        ideal_size = np.sqrt(min(ideal_sizes) * max(ideal_sizes))
        size = int(_FRAME_SIZES[np.abs(np.log(_FRAME_SIZES / ideal_size)).argmin()])
        self._spectrogram = CfarSpectrogram(size, hop := round(_HOP_FRACTION * size))
        rates = false_alarm_rate / (1 + _VERIFICATION_OVERHEAD_SAMPLES / self._chirps[:, 0])
        self._search = LineSearch(hypotheses, size, hop, rates)

    @property
    def begin(self) -> float:
        """The first sample that a present or future track may read."""
        lead_samples = (WINDOW_COUNT + MARGIN_SYMBOLS + 2) * float(self._chirps[:, 0].max())
        return min(self._position - lead_samples, self._tracks_begin)

    @property
    def _position(self) -> int:
        return self._spectrogram.frame_count * self._spectrogram.hop

    def scan_samples(self, buffer: SampleBuffer) -> list[ToneTrack]:
        """Process the new samples, and return the tracks whose samples have all arrived."""
        if self._spectrogram.count_pending_frames(buffer):
            self._scan_cells(self._spectrogram.compute_cells(buffer), buffer)
        return self._pop_tracks(buffer.end)

    def flush_tracks(self, buffer: SampleBuffer) -> list[ToneTrack]:
        """End the stream with one symbol of noise-level cells, and return the remaining tracks."""
        size, hop = self._spectrogram.size, self._spectrogram.hop
        shape = int(self._chirps[:, 0].max() / hop) + 2, size + LANES
        self._scan_cells(np.full(shape, round(CELL_MEAN), np.uint8), buffer)
        return self._pop_tracks(np.inf)

    def _scan_cells(self, cells: Array, buffer: SampleBuffer) -> None:
        triggers = self._search.find_triggers(cells)
        iq = buffer.get_samples(buffer.begin, buffer.end).view(np.float32)
        size = self._spectrogram.size
        strengths = verify_triggers(iq, buffer.begin, triggers, self._chirps, size)
        verified = np.column_stack([triggers, strengths])[strengths > 0]
        for index, end, carrier, strength in verified.tolist():
            hypothesis, tracks = self._hypotheses[int(index)], self._tracks[int(index)]
            start = end - hypothesis.symbol_samples
            tone_hz = hypothesis.wrap_frequency(carrier * hypothesis.sample_rate_hz)
            if not any(track.add_trigger(start, tone_hz, strength) for track in reversed(tracks)):
                first = 1 - WINDOW_COUNT
                tracks.append(ToneTrack(hypothesis, start, first, 0, 0, tone_hz, tone_hz, strength))

    def _pop_tracks(self, end: float) -> list[ToneTrack]:
        complete, self._tracks_begin = [], np.inf
        for tracks in filter(None, self._tracks.values()):
            complete += [track for track in tracks if track.end <= end]
            tracks[:] = [track for track in tracks if track.end > end]
            self._tracks_begin = min([self._tracks_begin, *(track.min_begin for track in tracks)])
        return complete

    def may_precede(self, start_sample: float) -> bool:
        """Return whether a preamble that is yet to be reported may start before `start_sample`.

        One that has not triggered yet is still being received, so a chirp of its slope is visible.
        """
        if self._tracks_begin <= start_sample:
            return True
        elapsed_symbols = (self._position - start_sample) / self._chirps[:, 0]
        untriggered = np.flatnonzero(elapsed_symbols < WINDOW_COUNT + 2)
        return len(untriggered) > 0 and self._search.detects_chirp(untriggered, start_sample)


def create_scanners(hypotheses: list[SearchHypothesis]) -> list[Scanner]:
    """Group `hypotheses` by chirp slope, steepest first, with one scanner per group."""
    octaves = np.log2([abs(hypothesis.slope) for hypothesis in hypotheses])
    groups = (np.rint(octaves - octaves.min()) + 0.5) // _SLOPE_OCTAVES
    rate = min(_TOTAL_FALSE_ALARM_RATE / len(hypotheses), _MAX_FALSE_ALARM_RATE)
    return [
        Scanner([hypotheses[index] for index in np.flatnonzero(groups == group)], rate)
        for group in np.unique(groups)[::-1]
    ]

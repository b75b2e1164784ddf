"""Estimation of a preamble's start, CFO and SNR, and its validation."""

from itertools import pairwise
from statistics import fmean, median

import numpy as np

from chirpmark.dsp.detect import quality
from chirpmark.dsp.detect.scan import ToneTrack
from chirpmark.dsp.detect.synchronization import (
    SYNC_SYMBOLS,
    AmbiguityRidge,
    SfdEstimate,
    SymbolGrid,
)

MIN_UPCHIRPS = 4
# Recordings that were sliced by a power trigger lack the first samples of the power ramp.
_MAX_MISSING_CHIPS = 2.0

# Thresholds on the peak SNR: a dechirped symbol's power over the noise power of one bin.
_MIN_PEAK_SNR = 6.0
_MIN_TOTAL_PEAK_SNR = 55.0
_HIGH_PEAK_SNR = 90.0

_MIN_SFD_AMPLITUDE_RATIO = 0.62
_MAX_DOWNCHIRP_POWER_RATIO = 0.4

_OVERLAP_SIGNAL_RATIO = 10 ** (-15 / 10)
_OVERLAP_NOISE_RATIO = 2.2


class Preamble:
    """The up-chirps of a `SymbolGrid`, in the units of the recording.

    Attributes
    ----------
    rows : range
        The grid's rows that belong to the preamble.
    start_sample, offset_hz : float
        As in `Packet`.
    snr : float
        In-band SNR, as a power ratio.
    is_interfered : bool, shape (len(rows),)
        Whether each row contains another signal.
    """

    def __init__(
        self, track: ToneTrack, grid: SymbolGrid, sfd: SfdEstimate | None, end_sample: float
    ) -> None:
        self._hypothesis = hypothesis = track.hypothesis
        self._grid, self._sfd = grid, sfd
        symbol_samples, chip_samples = hypothesis.symbol_samples, hypothesis.chip_samples
        origin = track.begin + symbol_samples + grid.shift_chips * chip_samples
        # The recording's limits, as fractional row indices.
        self._begin, self._end = -origin / symbol_samples, (end_sample - origin) / symbol_samples

        first = grid.first
        # A turn-on transient distorts only the start of the first chirp, so test its second half.
        if first > 0 and grid.measure_amplitude(first - 1, 0.5) > 0.35 * grid.level:
            first -= 1
        self.rows = range(first, sfd.row - SYNC_SYMBOLS if sfd else grid.last + 1)
        self._steady_rows = [row for row in self.rows[1:] if row in grid.peaks] or list(grid.peaks)
        residuals = quality.measure_residual_power(grid, self.rows)
        self._residual = median(residuals.tolist())
        lead = grid.rows[max(0, int(np.ceil(self._begin))) : first]
        noise_rows = lead if len(lead) else grid.rows[first : grid.last]
        floor = quality.estimate_noise_floor(grid, noise_rows)
        self._signal = fmean(grid.peaks[row][1] for row in self._steady_rows) ** 2
        self._noise = max(min(floor, self._residual), 1e-10 * self._signal)
        self.snr = self._signal / self._noise
        self._peak_snr = self.snr * grid.chips
        # The Cramer-Rao bound on one chirp's frequency, plus a margin for oscillator drift.
        self._error_bins = 0.39 / np.sqrt(self._peak_snr) + 0.003
        limits = np.full(len(residuals), _OVERLAP_SIGNAL_RATIO * self._signal)
        limits[0] *= 8  # The first chirp contains the turn-on transient.
        self.is_interfered = residuals > limits + _OVERLAP_NOISE_RATIO * self._noise

        offset_bins = sfd.offset_bins - grid.predict_tone_bins(sfd.row + 0.5) / 2 if sfd else 0.0
        grid.fit_drift(self._steady_rows, self._error_bins)
        if sfd:
            offset_bins += grid.predict_tone_bins(sfd.row + 0.5) / 2
        self._shift_chips = grid.shift_chips + offset_bins
        delay_chips = offset_bins - grid.predict_tone_bins(first - 0.5)
        self.start_sample = float(origin + (first * grid.chips + delay_chips) * chip_samples)
        self.sfd_sample = None
        if sfd:
            sfd_chips = sfd.row * grid.chips + offset_bins - grid.predict_tone_bins(sfd.row - 0.5)
            self.sfd_sample = float(origin + sfd_chips * chip_samples)
        offset_hz = track.convert_bins(grid.center_bins + offset_bins)
        self.offset_hz = float(hypothesis.wrap_frequency(offset_hz))

    def classify_defect(self, ridge: AmbiguityRidge) -> str:
        """Return "cut", "dropped", "false" (a false alarm), or "" for an intact preamble."""
        peak_count, chips = sum(row in self._grid.peaks for row in self.rows), self._grid.chips
        # A chirp of the same slope and twice the bandwidth appears in alternate rows.
        if peak_count < max(MIN_UPCHIRPS - 1, 0.7 * len(self.rows)):
            return "false"
        # Any strong signal has peaks above the noise, so the threshold is on the SINR.
        peak_sinr = self._signal * chips / max(self._residual, self._noise)
        if peak_sinr < max(_MIN_PEAK_SNR, _MIN_TOTAL_PEAK_SNR / peak_count):
            return "false"
        if peak_sinr < 2 * chips and self._is_spurious():
            return "false"
        if self._sfd is None:
            return self._classify_without_sfd()
        if self._is_start_truncated():
            return "cut"
        if self._has_timing_discontinuity(ridge):
            return "dropped"
        return "" if peak_count >= MIN_UPCHIRPS else "false"

    def _is_spurious(self) -> bool:
        """Return whether peaks of low SINR are caused by another kind of signal."""
        # After a few equal symbols of a weak payload, noise can imitate the SFD.
        if self._sfd and self._sfd.level < 2 * _MIN_SFD_AMPLITUDE_RATIO * np.sqrt(self._signal):
            return True
        # FSK with the symbol's period correlates equally with up-chirps and down-chirps.
        downchirp_power = quality.measure_downchirp_power(self._grid, self._steady_rows)
        return downchirp_power > _MAX_DOWNCHIRP_POWER_RATIO * self._signal

    def _classify_without_sfd(self) -> str:
        first, last = self.rows[0], self.rows[-1]
        # Equal symbols within a payload are preceded by other symbols.
        is_preceded = any(self._find_chirp_bin(first - lag) is not None for lag in (2, 3))
        if first < 2 or is_preceded or self.is_interfered.sum() > 1:
            return "false"
        if self._end < last + SYNC_SYMBOLS + 3.1:
            return "cut" if len(self._grid.peaks) >= MIN_UPCHIRPS else "false"
        is_followed = None not in (self._find_chirp_bin(last + 2), self._find_chirp_bin(last + 3))
        is_reliable = self._peak_snr > _HIGH_PEAK_SNR and self._begin < first - 1
        return "dropped" if is_followed and is_reliable else "false"

    def _measure_relative_power(self, row: int) -> float:
        """Return the power above the noise in `row`, relative to the preamble's power."""
        if not 0 <= row < len(self._grid.rows):
            return 0.0
        return (quality.measure_channel_power(self._grid, row) - self._noise) / self._signal

    def _find_chirp_bin(self, row: int) -> float | None:
        """Return the bin of a chirp in `row` with about the preamble's power, if there is one."""
        if not 0.5 < self._measure_relative_power(row) < 1.6:
            return None
        # An unmodulated carrier has the same power, but no peak.
        amplitude, tone_bins = quality.find_strongest_chirp(self._grid, row)
        amplitude /= self._grid.level * (2 if self._hypothesis.is_critically_sampled else 1)
        return tone_bins if amplitude > 0.25 + 4 / np.sqrt(self._peak_snr) else None

    def _has_tone_step(self) -> bool:
        """Detect one outlier among the tone's steps. Many large steps indicate oscillator noise."""
        tones = (self._grid.peaks[row][0] for row in self._steady_rows[1:])
        steps = [later - earlier for earlier, later in pairwise(tones)]
        if len(steps) < 3:
            return False
        typical = median(steps)
        deviations = [abs(step - typical) for step in steps]
        return bool(max(deviations) > 0.15 + max(8 * self._error_bins, 4 * median(deviations)))

    def _has_shifted_prefix(self) -> bool:
        """Return whether the preceding rows contain this preamble's start at another timing."""
        first, chips = self.rows[0], self._grid.chips
        near, middle = (self._find_chirp_bin(first - lag) for lag in (1, 2))
        if near is None and middle is None:
            return False
        far = [self._find_chirp_bin(first - lag) for lag in (3, 4)]
        # Another packet's last symbol also has one tone in two rows, but other tones precede it.
        if middle is not None and far[0] is not None:
            tones = (tone for tone in far if tone is not None)
            if all(abs((middle - tone + 3) % chips - 3) < 3 for tone in tones):
                return True
        # Unequal tones that extend farther back are the end of another packet.
        return self._measure_relative_power(first - 4) < 0.25

    def _is_start_truncated(self) -> bool:
        first, grid = self.rows[0], self._grid
        if first == 0 or self.start_sample < -_MAX_MISSING_CHIPS * self._hypothesis.chip_samples:
            return True
        fraction = first - self._begin
        if not 0 < fraction < 1:
            return False
        ratio = grid.measure_amplitude(first - 1, 1 - fraction) / grid.level
        return ratio > max(0.5 * fraction, 3 * np.sqrt(fraction / self._peak_snr), 2 / grid.chips)

    def _has_timing_discontinuity(self, ridge: AmbiguityRidge) -> bool:
        """Detect lost samples, which shift all later symbols in time."""
        if self._peak_snr < _HIGH_PEAK_SNR:
            return False
        # Interference also displaces peaks, but a discontinuity corrupts only the rows after it.
        is_interfered = self.is_interfered.sum() > 1
        if is_interfered and self.rows[-1] in self._grid.peaks:
            return False
        # A loss between the up-chirps and the SFD biases the CFO, which the ridge contradicts.
        is_biased = ridge.compute_loss_chips(self._shift_chips) > 2.5 + 5 / self.snr
        if is_biased and not self._hypothesis.is_critically_sampled:
            return True
        if is_interfered:
            return False
        has_missing_row = len(self._steady_rows) < len(self.rows) - 1
        return has_missing_row or self._has_shifted_prefix() or self._has_tone_step()

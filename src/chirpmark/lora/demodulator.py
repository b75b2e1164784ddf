"""Fine synchronization to a detected preamble, and demodulation of the symbols after it."""

from dataclasses import dataclass
from functools import cache

import numpy as np

from chirpmark.core.arrays import Array
from chirpmark.dsp.channel import compute_phasor
from chirpmark.dsp.chirps import compute_ideal_phase_cycles
from chirpmark.dsp.detect.downconversion import design_lowpass, downconvert_and_resample
from chirpmark.dsp.detect.tones import compute_fft, compute_power
from chirpmark.lora import tracking
from chirpmark.lora.baseband import PacketBaseband
from chirpmark.lora.fft import build_bit_reversal_table, build_twiddle_table
from chirpmark.lora.preamble import SYNC_SYMBOLS
from chirpmark.lora.tracking import CFO, DELAY, DOWN_CHIRP, MODULATED, POSITION, UP_CHIRP

MAX_CLOCK_ERROR = 120e-6
"""The largest relative difference between the transmitter's and the receiver's clocks."""

_CLOCK_ERROR_STD = 40e-6
_CFO_DRIFT_STD_HZ_PER_S = 60.0
# The acquisition's frequency grid, and the error that it allows the detector.
_STEPS_PER_BIN = 8
_GRID_BINS = 6
_SEARCH_BINS = 2
# Summing a dechirped symbol in this many blocks keeps the bins of that grid.
_BLOCK_COUNT = 64


@dataclass(frozen=True)
class LinearTrack:
    """A packet's delay and CFO at `center_chips`, and their changes per chip."""

    center_chips: float
    delay_chips: float
    delay_slope: float
    cfo_bins: float
    cfo_slope: float

    def locate_chip(self, nominal_chips: float) -> float:
        """Return the actual position of a nominal one."""
        drift_chips = self.delay_slope * (nominal_chips - self.center_chips)
        return nominal_chips + self.delay_chips + drift_chips

    def get_cfo_bins(self, nominal_chips: float) -> float:
        return self.cfo_bins + self.cfo_slope * (nominal_chips - self.center_chips)


class Demodulator:
    """Demodulates one packet. Positions are in nominal chips from the start of `baseband`.

    Parameters
    ----------
    baseband : PacketBaseband
        Must already extend three symbols past `sfd_chips`.
    sfd_chips : float
        The detector's estimate of the first down-chirp's position. It may be off by one symbol.
    upchirp_count : int
        Up-chirps before the sync symbols to synchronize on.

    Attributes
    ----------
    sfd_chips : float
        The corrected position.
    sync_metrics : float32 ndarray, shape (2, 2^sf)
        The metrics of the sync symbols.
    """

    def __init__(self, baseband: PacketBaseband, sfd_chips: float, upchirp_count: int) -> None:
        self._baseband, self._chips = baseband, 1 << baseband.packet.sf
        self._filter = design_lowpass(float(baseband.oversampling), 15, 3.0)
        self._tracks: list[Array] = []

        symbol_s = self._chips / baseband.packet.bandwidth_hz
        cfo_drift_std = np.clip(_CFO_DRIFT_STD_HZ_PER_S * symbol_s**2, 0.002, 0.1)
        self._process_noise = np.array([0.001, 0.0, 0.003, cfo_drift_std / 10]) ** 2
        # Up-chirps leave CFO + delay undetermined, until the down-chirps measure it.
        self._covariance = np.diag([0.1, _CLOCK_ERROR_STD * self._chips, 0.1, cfo_drift_std]) ** 2
        self._covariance[np.ix_([DELAY, CFO], [DELAY, CFO])] += 4.0

        self.sfd_chips, self._state = self._acquire_preamble(sfd_chips, upchirp_count)
        kinds = [UP_CHIRP] * upchirp_count + [MODULATED] * SYNC_SYMBOLS + [DOWN_CHIRP] * 2
        self.sync_metrics = self._run_filter(self._state[POSITION], np.array(kinds))[-4:-2]

    def demodulate_symbols(self, start_chips: float, count: int) -> Array:
        """Return the metrics of the next `count` symbols: float32, shape (symbol, 2^sf).

        A metric is the log-likelihood ratio of a cyclic shift against noise alone, in nats.
        """
        return self._run_filter(start_chips, np.full(count, MODULATED))

    def fit_track(self) -> LinearTrack:
        """Fit straight lines to the filter's estimates, with more weight on the later ones."""
        # The estimates from before the down-chirps confound delay and CFO.
        states = np.concatenate([self._tracks[0][-1:], *self._tracks[1:]])
        weights = np.arange(1.0, len(states) + 1)
        mean = weights @ states / weights.sum()
        moments = (weights * (states[:, POSITION] - mean[POSITION])) @ (states - mean)
        delay_slope, cfo_slope = (moments[[DELAY, CFO]] / moments[POSITION]).tolist()
        delay, cfo, center = mean[[DELAY, CFO, POSITION]].tolist()
        return LinearTrack(center + self._chips / 2, delay, delay_slope, cfo, cfo_slope)

    def align_symbols(
        self, track: LinearTrack, start_chips: float, count: int, oversampling: int
    ) -> Array:
        """Return `count` symbols without delay, clock error or CFO: shape (symbol, sample)."""
        baseband, length = self._baseband, count * self._chips
        samples = downconvert_and_resample(
            baseband.samples,
            dc=0j,
            cycles_per_sample=track.get_cfo_bins(start_chips) / self._chips / baseband.oversampling,
            start=track.locate_chip(start_chips) * baseband.oversampling,
            step=(1 + track.delay_slope) * baseband.oversampling / oversampling,
            count=length * oversampling,
            table=design_lowpass(1.0, 14, 8.0),
        )
        time_chips = np.arange(len(samples), dtype=np.float32) / oversampling
        samples *= compute_phasor(-track.cfo_slope / self._chips / 2 * time_chips**2)
        return samples.reshape(count, self._chips * oversampling)

    def _get_dechirp_arguments(self) -> tuple[Array, int, Array, Array]:
        baseband = self._baseband
        chirp = _build_base_chirp(baseband.packet.sf)
        return baseband.samples, baseband.oversampling, self._filter, chirp

    def _run_filter(self, start_chips: float, kinds: Array) -> Array:
        metrics = np.empty((len(kinds), self._chips), np.float32)
        self._tracks.append(np.empty((len(kinds), len(self._state))))
        tracking.demodulate_symbols(
            *self._get_dechirp_arguments(),
            start_chips + self._chips * np.arange(len(kinds), dtype=np.float64),
            kinds,
            build_twiddle_table(self._chips),
            build_bit_reversal_table(self._chips),
            self._process_noise,
            self._state,
            self._covariance,
            metrics,
            self._tracks[-1],
        )
        return metrics

    def _acquire_preamble(self, sfd_chips: float, upchirp_count: int) -> tuple[float, Array]:
        """Return the SFD's position and the initial state, by a noncoherent grid search."""
        # In symbols from the SFD: the up-chirps, then four candidates for the two down-chirps.
        offsets = np.array([*range(-SYNC_SYMBOLS - upchirp_count, -SYNC_SYMBOLS), -1, 0, 1, 2])
        kinds = np.where(offsets < -SYNC_SYMBOLS, UP_CHIRP, DOWN_CHIRP)
        sums = np.empty((len(offsets), min(self._chips, _BLOCK_COUNT)), np.complex64)
        positions = sfd_chips + self._chips * offsets.astype(np.float64)
        tracking.dechirp_symbols(*self._get_dechirp_arguments(), positions, kinds, sums)
        # A matrix product would wake BLAS's threads, which then spin on the detector's cores.
        center = _GRID_BINS * _STEPS_PER_BIN
        spectra = compute_fft(sums, _STEPS_PER_BIN * sums.shape[1])
        power = compute_power(spectra[:, np.arange(-center, center + 1)])
        up_power, down_power = power[:upchirp_count], power[upchirp_count:]

        steps = np.arange(-_SEARCH_BINS * _STEPS_PER_BIN, _SEARCH_BINS * _STEPS_PER_BIN + 1)
        limit = round(4 * _STEPS_PER_BIN * MAX_CLOCK_ERROR * self._chips)
        slopes = np.arange(-limit, limit + 1) / 4
        lags = np.arange(upchirp_count) - (upchirp_count - 1) / 2
        columns = center + steps[:, None] + np.rint(slopes[:, None, None] * lags).astype(np.intp)
        up_scores = up_power[np.arange(upchirp_count), columns].mean(axis=2)
        slope_index, up_index = np.unravel_index(up_scores.argmax(), up_scores.shape)
        pairs = (down_power[:-1] + down_power[1:])[:, center + steps]
        # The detector has seen the sync symbols too, so its choice of pair is preferred.
        pairs[1] *= 1.3
        pair_index, down_index = np.unravel_index(pairs.argmax(), pairs.shape)

        # The up-chirps' tone is CFO - delay, and the down-chirps' is CFO + delay.
        shift, drift = int(pair_index) - 1, -slopes[slope_index] / _STEPS_PER_BIN
        down_bins = steps[down_index] / _STEPS_PER_BIN
        up_bins = steps[up_index] / _STEPS_PER_BIN - drift * (shift + 0.5 - offsets[0] + lags[0])
        delay = (down_bins - up_bins) / 2 + drift * (offsets[0] - 0.5)
        energy = max(float(up_scores.max()), 1e-36)
        position = positions[0] + shift * self._chips
        state = np.array([delay, drift, (down_bins + up_bins) / 2, 0.0, energy, position])
        return sfd_chips + shift * self._chips, state


@cache
def _build_base_chirp(sf: int) -> Array:
    """Return the unmodulated up-chirp at one sample per chip: (real and imaginary, chip)."""
    phase_rad = 2 * np.pi * compute_ideal_phase_cycles(np.arange(1 << sf), np.zeros(1), sf)
    return np.array([np.cos(phase_rad), np.sin(phase_rad)], np.float32)

"""A max-hold spectrogram of a recording, in constant memory."""

from dataclasses import replace

import numpy as np

from chirpmark.core.arrays import Array
from chirpmark.io.recordings import Recording

BIN_COUNT = 256
_WINDOW = (np.hanning(BIN_COUNT) * 2 / BIN_COUNT).astype(np.float32)
_MAX_AVERAGED_FRAMES = 16  # Enough to keep the noise floor's fluctuation within a few dB.
_MAX_ROWS = 2048
_BURST_THRESHOLD_DB = 10.0


class Waterfall:
    """Each row is the maximum of the averaged spectra in `row_samples`, so short packets show.

    A short recording, as specified by `n_samples`, gets less averaging, so that chirps resolve.
    """

    def __init__(self, n_samples: int | None = None) -> None:
        frame_count = 1 + (n_samples or 0) // (BIN_COUNT * _MAX_ROWS)
        if n_samples is None or frame_count > _MAX_AVERAGED_FRAMES:
            frame_count = _MAX_AVERAGED_FRAMES
        self.row_samples = self._block_samples = BIN_COUNT * frame_count
        self._rows = np.zeros((_MAX_ROWS, BIN_COUNT), np.float32)
        self._sample_count = 0
        self._remainder = np.empty(0, np.complex64)

    def wrap_recording(self, recording: Recording) -> Recording:
        """Return a recording whose samples are added to this waterfall as they are read."""
        return replace(recording, iter_chunks=lambda: map(self.add_chunk, recording.iter_chunks()))

    def add_chunk(self, chunk: Array) -> Array:
        from scipy import fft

        samples = np.concatenate([self._remainder, chunk])
        end = len(samples) - len(samples) % self._block_samples
        self._remainder = samples[end:].copy()
        frames = samples[:end].reshape(-1, self._block_samples // BIN_COUNT, BIN_COUNT)
        with np.errstate(over="ignore", invalid="ignore"):
            spectra = fft.fft(frames * _WINDOW, overwrite_x=True)
            powers = np.nan_to_num((spectra.real**2 + spectra.imag**2).mean(axis=1), posinf=0.0)
        for power in powers:
            if self._sample_count == _MAX_ROWS * self.row_samples:
                self._rows[: _MAX_ROWS // 2] = np.maximum(self._rows[::2], self._rows[1::2])
                self._rows[_MAX_ROWS // 2 :] = 0
                self.row_samples *= 2
            row = self._rows[self._sample_count // self.row_samples]
            np.maximum(row, power, out=row)
            self._sample_count += self._block_samples
        return chunk

    @property
    def power_db(self) -> Array:
        """Shape (time, frequency), with ascending frequency. 0 dB is a full-scale tone."""
        rows = self._rows[: -(-self._sample_count // self.row_samples)]
        return np.asarray(10 * np.log10(np.maximum(np.fft.fftshift(rows, axes=1), 1e-20)))

    def has_wideband_signal(self) -> bool:
        """Whether the median spectrum has a hump that is wider than a tone or a DC spike."""
        if not len(power_db := self.power_db):
            return False
        spectrum_db = np.median(power_db, axis=0)
        return bool(np.sum(spectrum_db > np.median(spectrum_db) + _BURST_THRESHOLD_DB) > 8)

    def find_strongest_burst(self) -> tuple[int, float] | None:
        """Return the start sample and height in dB of the largest excess over a bin's floor."""
        if not len(power_db := self.power_db):
            return None
        excess_db = (power_db - np.percentile(power_db, 20, axis=0)).max(axis=1)
        row = int(excess_db.argmax())
        if excess_db[row] < _BURST_THRESHOLD_DB:
            return None
        idle_rows = np.flatnonzero(excess_db[:row] < max(_BURST_THRESHOLD_DB, excess_db[row] - 20))
        return int(idle_rows.max(initial=0)) * self.row_samples, float(excess_db[row])

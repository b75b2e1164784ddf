"""Record types shared by all packages."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Literal

import numpy as np

from chirpmark.core import limits
from chirpmark.core.arrays import Array, compute_chunk_size
from chirpmark.core.bandwidths import resolve_bandwidth_hz
from chirpmark.core.errors import ChirpmarkError
from chirpmark.core.validation import require_int, require_number

SAMPLES_PER_CHIP = 8
"""The rate of extracted bursts and of the paper's path."""

_AUTO_SYMBOL_COUNT = 8


@dataclass(frozen=True)
class Radio:
    """The LoRa settings, sample rate and symbols of a burst.

    Parameters
    ----------
    sf : int, default=7
        Spreading factor, 5 to 12.
    bandwidth_hz : float, default=125e3
        Chirp bandwidth.
    sample_rate_hz : float, default=1e6
        Complex samples per second, at least `bandwidth_hz`.
    symbols : sequence of int or "auto", default=(0,) * 8
        The cyclic shift of each up-chirp, in chips. A preamble has zeros. "auto" means eight
        symbols that are demodulated from each burst.
    """

    sf: int = 7
    bandwidth_hz: float = 125e3
    sample_rate_hz: float = 1e6
    symbols: tuple[int, ...] | Literal["auto"] = (0,) * 8

    def __post_init__(self) -> None:
        require_int("radio.sf", self.sf, 5, 12)
        require_number("radio.bandwidth_hz", self.bandwidth_hz, 1e3, 2e6)
        require_number(
            "radio.sample_rate_hz",
            self.sample_rate_hz,
            self.bandwidth_hz,
            limits.MAX_SAMPLE_RATE_HZ,
        )
        # Plain types, so that equal radios compare, hash and serialize alike.
        set_field = partial(object.__setattr__, self)
        if isinstance(self.symbols, list | tuple):
            require_int("The number of radio.symbols", len(self.symbols), 1, limits.MAX_SYMBOLS)
            for symbol in self.symbols:
                require_int("Each of radio.symbols", symbol, 0, self.chips - 1)
            set_field("symbols", tuple(map(int, self.symbols)))
        elif not (isinstance(self.symbols, str) and self.is_auto):
            raise ChirpmarkError(f"radio.symbols must be a list or 'auto'; got {self.symbols!r}.")
        set_field("sf", int(self.sf))
        # A rate that is a multiple of a data sheet's rounded bandwidth follows the exact value.
        bandwidth_hz, ratio = resolve_bandwidth_hz(self.bandwidth_hz), self.samples_per_chip
        rate_hz = bandwidth_hz * ratio if ratio % 1 == 0 else self.sample_rate_hz
        set_field("sample_rate_hz", float(rate_hz))
        set_field("bandwidth_hz", bandwidth_hz)
        require_int("A burst's length in samples", self.burst_samples, 1, limits.MAX_BURST_SAMPLES)

    @property
    def is_auto(self) -> bool:
        """Whether each burst's symbols are demodulated."""
        return self.symbols == "auto"

    @property
    def symbol_count(self) -> int:
        return _AUTO_SYMBOL_COUNT if self.is_auto else len(self.symbols)

    @property
    def chips(self) -> int:
        """Chips in a symbol."""
        return 1 << self.sf

    @property
    def samples_per_chip(self) -> float:
        return self.sample_rate_hz / self.bandwidth_hz

    @property
    def burst_samples(self) -> int:
        return round(self.symbol_count * self.chips * self.samples_per_chip)

    def at_samples_per_chip(self, samples_per_chip: float) -> Radio:
        return replace(self, sample_rate_hz=self.bandwidth_hz * samples_per_chip)

    def __str__(self) -> str:
        content = (
            f"symbols {self.symbols if self.is_auto else list(self.symbols)}"
            if any(self.symbols)
            else f"{len(self.symbols)} up-chirps"
        )
        return f"SF{self.sf}, {self.bandwidth_hz / 1e3:g} kHz, {content}"


@dataclass(frozen=True)
class Batch:
    """Bursts or stage outputs, with metadata columns.

    Parameters
    ----------
    data : ndarray, shape (burst, ...)
        May be memory-mapped.
    radio : Radio
    columns : dict of str to ndarray of shape (burst, ...)
        - `source`, `label`: the burst's file and position, and its device.
        - `removed_hz`: carrier frequency offset (CFO) already removed from the samples.
        - `cfo_hz` (including `removed_hz`), `delay_samples`, `phase_rad`, `power_db`, `snr_db`,
          `sir_db`, `is_overlapped`, and with "auto" `symbols`: estimated by the align stage.
        - `packet_features`: the phase features of the whole packet, where one was decoded.
        - `reason`: a burst with a non-empty reason is rejected, and skips the later stages.
    """

    data: Array
    radio: Radio
    columns: dict[str, Array] = field(default_factory=dict)

    def __len__(self) -> int:
        return len(self.data)

    def __getitem__(self, rows: slice | Array) -> Batch:
        columns = {name: column[rows] for name, column in self.columns.items()}
        return Batch(np.asarray(self.data[rows]), self.radio, columns)

    def with_data(self, data: Array, radio: Radio | None = None) -> Batch:
        """Return a batch with new `data`, and the same columns."""
        return Batch(data, radio or self.radio, self.columns)

    def with_columns(self, **columns: Array) -> Batch:
        """Return a batch with `columns` added or replaced."""
        return Batch(self.data, self.radio, self.columns | columns)

    def chunks(self) -> Iterator[Batch]:
        """Yield consecutive slices of a few megabytes each."""
        step = compute_chunk_size(self.data[:1].nbytes)
        for start in range(0, len(self), step):
            yield self[start : start + step]

    @staticmethod
    def join(batches: Sequence[Batch]) -> Batch:
        """Concatenate batches that have the same radio and column names."""
        first = batches[0]
        columns = {
            name: np.concatenate([batch.columns[name] for batch in batches])
            for name in first.columns
        }
        return Batch(np.concatenate([batch.data for batch in batches]), first.radio, columns)

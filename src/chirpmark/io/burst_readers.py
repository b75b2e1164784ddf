"""Reading stored bursts as batches."""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import fields
from functools import lru_cache
from io import FileIO
from pathlib import Path
from typing import Any

import numpy as np

from chirpmark.core.arrays import Array, compute_chunk_size, split_chunks
from chirpmark.core.errors import ChirpmarkError
from chirpmark.core.types import Batch, Radio
from chirpmark.core.validation import require_choice
from chirpmark.io.burst_file import BurstTable
from chirpmark.io.format_check import has_wraparound
from chirpmark.io.samples import Layout
from chirpmark.io.shen_file import ShenFile

_TRAILING_SYMBOLS = 2  # At least the sync word follows a packet's up-chirps.


def parse_radio_config(settings: Mapping[str, Any]) -> Radio:
    """Create the radio that `dataset.radio` specifies. Missing keys take the paper's values."""
    for key in settings:
        require_choice("A key of dataset.radio", key, *(field.name for field in fields(Radio)))
    return Radio(**{key: value for key, value in settings.items() if value is not None})


@lru_cache(maxsize=64)  # Called for each of thousands of small files.
def override_radio(
    radio: Radio,
    sf: int | None = None,
    bandwidth_hz: float | None = None,
    sample_rate_hz: float | None = None,
    symbols: tuple[int, ...] | None = None,
) -> Radio:
    """Return `radio` with the specified fields replaced. By default, samples per chip are kept."""
    sf, bandwidth_hz = sf or radio.sf, bandwidth_hz or radio.bandwidth_hz
    sample_rate_hz = sample_rate_hz or radio.sample_rate_hz * (bandwidth_hz / radio.bandwidth_hz)
    if not symbols and not radio.is_auto:
        symbols = tuple(int(symbol) % (1 << sf) for symbol in radio.symbols)
    return Radio(sf, bandwidth_hz, sample_rate_hz, symbols or radio.symbols)


def format_setting_counts(settings: Iterable[tuple[int, float]]) -> str:
    """Format the number of occurrences of each (spreading factor, bandwidth) pair."""
    counts = Counter(settings).most_common()
    return ", ".join(f"{n:,} of SF{sf} at {hz / 1e3:g} kHz" for (sf, hz), n in counts) or "none"


def exceeds_burst_length(layout: Layout, radio: Radio) -> bool:
    """Whether a file is too long to be one burst of `radio`, at the file's rate if it has one."""
    rate_hz = layout.sample_rate_hz or radio.sample_rate_hz
    symbol_count = layout.n_samples / rate_hz * radio.bandwidth_hz / radio.chips
    return symbol_count >= radio.symbol_count + _TRAILING_SYMBOLS


def get_length_mismatch(n_samples: int, radio: Radio) -> str | None:
    if n_samples == radio.burst_samples:
        return None
    return (
        f"burst length is {n_samples:,} samples; expected {radio.burst_samples:,} for {radio} "
        f"at {radio.sample_rate_hz:.12g} samples/s"
    )


def require_length(path: Path, n_samples: int, radio: Radio) -> None:
    if mismatch := get_length_mismatch(n_samples, radio):
        raise ChirpmarkError(
            f"{path}: {mismatch}. Remove the file if it is corrupt, or set dataset.radio.sf, "
            "bandwidth_hz, sample_rate_hz and symbols to match its bursts."
        )


def format_row_source(name: str, row: int) -> str:
    return f"{name}#{row}"


def format_packet_source(name: str, start_sample: float) -> str:
    return f"{name}@{round(start_sample)}"


def create_burst_batch(
    bursts: Array, radio: Radio, sources: list[str], removed_hz: Any = 0.0
) -> Batch:
    columns = {"source": np.array(sources), "removed_hz": np.full(len(bursts), removed_hz, float)}
    return Batch(bursts, radio, columns)


def iter_single_bursts(
    layout: Layout, paths: Sequence[str], sources: list[str], radio: Radio
) -> Iterator[Batch]:
    """Read a run of files from `classify_inputs`, each one burst. `layout` is the first file's."""
    format, chunk_size = layout.format, compute_chunk_size(8 * radio.burst_samples)
    assert format is not None
    for start in range(0, len(paths), chunk_size):
        chunk = paths[start : start + chunk_size]
        if len(paths) == 1:
            samples = np.concatenate(list(layout.iter_chunks()))
        else:
            raw = np.empty((len(chunk), radio.burst_samples * format.sample_bytes), np.uint8)
            for path, row in zip(chunk, raw, strict=True):
                with FileIO(path) as file:
                    if file.readinto(row) != len(row):
                        raise ChirpmarkError(f"{path} was truncated while it was being read.")
            samples = format.decode_samples(raw.ravel())
        if format.clip_level and has_wraparound(samples):
            other = "cs" if format.dtype.kind == "u" else "cu"
            raise ChirpmarkError(
                f"The samples of {chunk[0]} wrap around at full scale as {format.name}. "
                f"Set `format={other}{format.name[2:]}`."
            )
        bursts = samples.reshape(len(chunk), -1)
        yield create_burst_batch(bursts, radio, sources[start : start + chunk_size])


def iter_array_bursts(array: Array, name: str, radio: Radio) -> Iterator[tuple[Array, Batch]]:
    """Yield chunks of row indices of a (burst, sample) array, each with its batch."""
    for rows in split_chunks(np.arange(len(array)), compute_chunk_size(8 * radio.burst_samples)):
        with np.errstate(over="ignore", invalid="ignore"):
            bursts = np.array(array[rows[0] : rows[-1] + 1], np.complex64, order="C")
        yield rows, create_burst_batch(bursts, radio, [format_row_source(name, i) for i in rows])


def iter_extracted_bursts(
    bursts: BurstTable, rows: Array, radio: Radio, format_source: Callable[[int], str]
) -> Iterator[tuple[Array, Batch]]:
    """Yield chunks of `rows`, each with its batch, truncated to the up-chirps of `radio`."""
    for chunk in split_chunks(rows, compute_chunk_size(8 * radio.burst_samples)):
        data, sources = bursts.read_samples(chunk, radio.burst_samples), map(format_source, chunk)
        yield chunk, create_burst_batch(data, radio, list(sources), bursts.table["cfo_hz"][chunk])


def coalesce_batches(batches: Iterable[Batch]) -> Iterator[Batch]:
    """Join consecutive small batches of the same radio, to amortize the stages' call overhead."""
    pending: list[Batch] = []
    row_count = 0
    for batch in batches:
        is_full = row_count + len(batch) > compute_chunk_size(batch.data[0].nbytes)
        if pending and (is_full or batch.radio != pending[0].radio):
            yield Batch.join(pending) if pending[1:] else pending[0]
            pending, row_count = [], 0
        pending.append(batch)
        row_count += len(batch)
    if pending:
        yield Batch.join(pending) if pending[1:] else pending[0]


def create_shen_batch(file: ShenFile, name: str, rows: Array, bursts: Array, radio: Radio) -> Batch:
    """Create a batch of Shen's bursts, from which the offset in the `CFO` column is removed."""
    cfo_hz = np.zeros(len(rows)) if file.cfo_hz is None else file.cfo_hz[rows]
    sources = [format_row_source(name, row) for row in rows]
    return create_burst_batch(bursts, radio, sources, np.where(np.isfinite(cfo_hz), cfo_hz, 0.0))

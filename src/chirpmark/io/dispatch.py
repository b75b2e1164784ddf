"""Classification of an input as a recording or as stored bursts."""

import os
import stat
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from enum import Enum, auto
from itertools import groupby
from pathlib import Path

from chirpmark.core.types import Radio
from chirpmark.io import filenames, npy
from chirpmark.io.burst_file import is_burst_file
from chirpmark.io.burst_readers import exceeds_burst_length, override_radio
from chirpmark.io.read_options import ReadOptions
from chirpmark.io.recordings import read_layout
from chirpmark.io.samples import Layout


class InputKind(Enum):
    RECORDING = auto()
    """A pipe, or a file that is long enough to contain a packet."""
    SINGLE_BURST = auto()
    """A file with exactly the length of one burst."""
    SHORT_FILE = auto()
    """Neither: a burst of other settings, or a recording of shorter packets."""
    BURST_ARRAY = auto()
    """A `.npy` array of shape (burst, sample)."""
    BURST_FILE = auto()
    SHEN_FILE = auto()


@dataclass(frozen=True)
class ClassifiedInput:
    """`layout` is set for a file of consecutive samples: the first three kinds, except a pipe."""

    kind: InputKind
    layout: Layout | None = None


def classify_input(path: str | Path, options: ReadOptions, radio: Radio) -> ClassifiedInput:
    """Decide whether `path` is a recording or stored bursts, without reading its samples.

    `radio` specifies the expected burst. `options` and the file's own sample rate override it.
    """
    if filenames.is_pipe(path):
        return ClassifiedInput(InputKind.RECORDING)
    file = path if isinstance(path, Path) else Path(path)
    if filenames.is_hdf5(file):
        return ClassifiedInput(InputKind.BURST_FILE if is_burst_file(file) else InputKind.SHEN_FILE)
    if file.suffix.lower() == ".npy" and npy.has_burst_axis(npy.open_array(file)):
        return ClassifiedInput(InputKind.BURST_ARRAY)
    layout = read_layout(file, options)
    radio = override_radio(radio, options.sf, options.bandwidth_hz)
    if exceeds_burst_length(layout, radio):
        return ClassifiedInput(InputKind.RECORDING, layout)
    samples_per_chip = (layout.sample_rate_hz or radio.sample_rate_hz) / radio.bandwidth_hz
    is_burst = layout.n_samples == round(radio.symbol_count * radio.chips * samples_per_chip)
    return ClassifiedInput(InputKind.SINGLE_BURST if is_burst else InputKind.SHORT_FILE, layout)


def classify_inputs(
    paths: Sequence[str], options: ReadOptions, radio: Radio
) -> Iterator[tuple[slice, ClassifiedInput]]:
    """Apply `classify_input` to `paths`, and yield each result with the slice that it covers.

    Consecutive headerless files of one burst, with the same size and format, are classified once.
    Every other slice has one path.
    """
    start = 0
    for _, group in groupby(paths, _get_raw_signature):
        stop = start + sum(1 for _ in group)
        while start < stop:
            classified = classify_input(paths[start], options, radio)
            end = stop if classified.kind is InputKind.SINGLE_BURST else start + 1
            yield slice(start, end), classified
            start = end


def _get_raw_signature(path: str) -> object:
    """Return all that determines a headerless file's layout, or else an object equal to nothing."""
    stem, dot, suffix = path.rpartition(".")
    if not dot or os.sep in suffix or f".{suffix.lower()}" in filenames.CONTAINER_SUFFIXES:
        return object()
    if os.access(f"{stem}.sigmf-meta", os.F_OK) or os.access(f"{stem}.SIGMF-META", os.F_OK):
        return object()
    try:
        status = os.stat(path)  # noqa: PTH116
    except OSError:
        return object()
    name_metadata = filenames.parse_file_name(path.rpartition(os.sep)[2])
    return (status.st_size, name_metadata) if stat.S_ISREG(status.st_mode) else object()

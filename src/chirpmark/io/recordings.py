"""Opening a recording of any supported format as a stream of samples."""

import time
from bisect import bisect_right
from collections.abc import Callable, Iterator
from contextlib import closing
from dataclasses import dataclass, replace
from math import isnan
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from chirpmark.core import limits
from chirpmark.core.errors import ChirpmarkError
from chirpmark.core.text import normalize_unicode
from chirpmark.core.validation import require_number
from chirpmark.io import filenames
from chirpmark.io.filenames import format_source_name
from chirpmark.io.matlab import read_matlab_layout
from chirpmark.io.npy import read_npy_layout
from chirpmark.io.pipe import is_pipe, open_pipe
from chirpmark.io.read_options import MAX_FREQUENCY_HZ, ReadOptions
from chirpmark.io.samples import COMMON_FORMATS, Capture, Layout, require_format
from chirpmark.io.sdriq import read_sdriq_layout
from chirpmark.io.sigmf_file import has_sigmf_meta, read_sigmf_layout
from chirpmark.io.wav import read_wav_layout

_CONTAINER_READERS = {".npy": read_npy_layout, ".mat": read_matlab_layout}
_CONTAINER_READERS |= {
    ".sdriq": read_sdriq_layout,
    ".wav": read_wav_layout,
    ".rf64": read_wav_layout,
}


@dataclass(frozen=True)
class Recording:
    """A stream of baseband samples.

    Attributes
    ----------
    iter_chunks : callable
        Yields complex64 arrays in order. Integer formats are scaled to a full scale of 1.
    n_samples : int or None
        None for a live pipe, which can be read only once.
    clip_level : float or None
        The magnitude of I or Q at which an integer format saturates.
    center_hz : float or None
        None if it is unknown, or if it differs between `captures`.
    get_arrival_s : callable
        For a pipe, returns the Unix time at which the end of the latest chunk arrived.
    is_next_chunk_ready : callable
        Returns whether reading on would not wait for the source.
    """

    name: str
    sample_rate_hz: float
    iter_chunks: Callable[[], Iterator[NDArray[np.complex64]]]
    center_hz: float | None = None
    n_samples: int | None = None
    clip_level: float | None = None
    sample_format: str = "cf32"
    warnings: tuple[str, ...] = ()
    captures: tuple[Capture, ...] = ()
    get_arrival_s: Callable[[], float] = time.time
    is_next_chunk_ready: Callable[[], bool] = lambda: True

    def find_capture(self, sample: float) -> Capture:
        """Return the center frequency and the time reference that apply at index `sample`."""
        index = bisect_right(self.captures, sample, key=lambda capture: capture.start_sample)
        capture = self.captures[max(0, index - 1)] if self.captures else Capture()
        return capture if self.center_hz is None else replace(capture, center_hz=self.center_hz)


def open_recording(path: str | Path, options: ReadOptions) -> Recording:
    """Open a file, or "-" for standard input, without reading any samples."""
    layout = read_layout(path, options)
    format, is_live = layout.format, is_pipe(path)
    assert format is not None
    if layout.sample_rate_hz is None:
        raise ChirpmarkError(
            f"Missing sample rate for {format_source_name(path)}: neither its header nor its name "
            "specifies one. Set it, such as `sample_rate_hz=2.4e6`."
        )

    bytes_per_s = layout.sample_rate_hz * format.sample_bytes
    arrival_s, is_ready = time.time(), not is_live

    def iter_live_chunks() -> Iterator[NDArray[np.complex64]]:
        nonlocal arrival_s, is_ready
        with closing(open_pipe(str(path))) as pipe:
            for chunk in format.decode_blocks(pipe.iter_blocks(bytes_per_s)):
                arrival_s, is_ready = pipe.arrival_s, pipe.has_backlog
                yield chunk

    return Recording(
        name=normalize_unicode(str(path)),
        sample_rate_hz=layout.sample_rate_hz,
        iter_chunks=iter_live_chunks if is_live else layout.iter_chunks,
        center_hz=layout.center_hz,
        n_samples=None if is_live else layout.n_samples,
        clip_level=format.clip_level,
        sample_format=format.name,
        warnings=layout.warnings,
        captures=layout.captures,
        get_arrival_s=lambda: arrival_s,
        is_next_chunk_ready=lambda: is_ready,
    )


def read_layout(path: str | Path, options: ReadOptions) -> Layout:
    """Return the file's layout, whose format is never None.

    An option overrides the file's own metadata, and each conflict is listed in `warnings`.
    """
    declared = _read_declared_layout(path)
    format = declared.format
    if options.format and not declared.decode_container:
        format = require_format(options.format)
    if format is None:
        cause = " ".join(declared.warnings) or "Neither its header nor its name specifies one."
        raise ChirpmarkError(
            f"Missing sample format for {format_source_name(path)}. {cause} "
            f"If it contains interleaved I and Q, set `format` to {COMMON_FORMATS}."
        )
    rate_hz = options.sample_rate_hz or declared.sample_rate_hz
    is_retuned = declared.center_hz is None and any(c.center_hz for c in declared.captures)
    center_hz = declared.center_hz if options.center_hz is None or is_retuned else options.center_hz
    if rate_hz is not None:
        require_number(f"The sample rate of {path}", rate_hz, 1e3, limits.MAX_SAMPLE_RATE_HZ)
    if center_hz is not None:
        require_number(f"The center of {path}", center_hz, -MAX_FREQUENCY_HZ, MAX_FREQUENCY_HZ)

    warnings = list(declared.warnings)
    if is_retuned:
        warnings.append(
            "The center frequency changes, so each packet is measured from its capture's own"
            + ("." if options.center_hz is None else ", and `center_hz` is ignored.")
        )
    if declared.format and declared.format != format:
        warnings.append(f"`format={format.name}` overrides the file's {declared.format.name}.")
    for name, declared_hz, used_hz in (
        ("sample_rate_hz", declared.sample_rate_hz, rate_hz),
        ("center_hz", declared.center_hz, center_hz),
    ):
        if declared_hz not in (None, used_hz):
            warnings.append(f"`{name}={used_hz:.12g}` overrides the file's {declared_hz:.12g} Hz.")
    if any(size % format.sample_bytes for _, size in declared.spans):
        warnings.append("The last sample is truncated, and is ignored.")
    return replace(
        declared, format=format, sample_rate_hz=rate_hz, center_hz=center_hz, warnings=(*warnings,)
    )


def _read_declared_layout(source: str | Path) -> Layout:
    path = source if isinstance(source, Path) else Path(source)
    if is_pipe(source):
        return Layout(path, (), *filenames.parse_file_name(path.name))
    suffix = path.suffix.lower()
    if not path.is_file():
        filenames.require_path(path)
        raise ChirpmarkError(f"{path} is a directory, not a recording. Specify the files in it.")
    if filenames.is_hdf5(path):
        raise ChirpmarkError(
            f"{path} is an HDF5 file, not a recording. Train on it with dataset=bursts or "
            "dataset=shen, or pass it to identify."
        )
    if suffix in filenames.ARCHIVE_SUFFIXES:
        raise ChirpmarkError(f"{path} is an archive or is compressed. Unpack it first.")
    if suffix in filenames.SIGMF_SUFFIXES or has_sigmf_meta(path):
        layout = read_sigmf_layout(path)
    elif suffix in _CONTAINER_READERS:
        layout = _CONTAINER_READERS[suffix](path)
    else:
        layout = Layout(path, ((0, path.stat().st_size),), *filenames.parse_file_name(path.name))
    return _add_name_metadata(layout)


def _add_name_metadata(layout: Layout) -> Layout:
    """Take the center frequency and the start time from the file's name, if its header has none."""
    captures, name = layout.captures or (Capture(),), layout.path.name
    if layout.center_hz is None and not any(capture.center_hz for capture in captures):
        layout = replace(layout, center_hz=filenames.parse_file_name(name)[2])
    if isnan(captures[0].time_s) and not isnan(time_s := filenames.parse_start_time_s(name)):
        layout = replace(layout, captures=(replace(captures[0], time_s=time_s), *captures[1:]))
    return layout

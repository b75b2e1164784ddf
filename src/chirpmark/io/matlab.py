"""MATLAB's `.mat` files that contain one complex vector."""

import math
import warnings
import zlib
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from chirpmark.core.arrays import Array, split_chunks
from chirpmark.core.errors import ChirpmarkError
from chirpmark.io.hdf5 import Hdf5Reader, get_local_dataset
from chirpmark.io.samples import CHUNK_SAMPLES, Layout, require_format

MAX_LOADED_ELEMENTS = 1 << 27
"""Before version 7.3, a file cannot be streamed, so its numeric variables are loaded whole."""

_NUMERIC_CLASSES = {"double", "single", "int8", "int16", "int32", "int64", "uint32", "uint64"}
_SAMPLE_RATE_NAMES = ("fs", "samplerate", "samprate", "samplingrate", "basebandsamplerate")
_CENTER_NAMES = ("fc", "centerfrequency", "centerfreq", "inputcenter")

type _Variables = tuple[dict[str, tuple[int, ...]], dict[str, float]]
"""The shapes of the complex arrays, and the values of the real scalars."""


def read_matlab_layout(path: Path) -> Layout:
    """Find the complex vector, and scalars such as `Fs` and `Fc` that describe it."""
    with path.open("rb") as file:
        is_hdf5 = file.read(10) == b"MATLAB 7.3"
    shapes, scalars = _list_hdf5_variables(path) if is_hdf5 else _list_variables(path)
    if len(shapes) != 1 or math.prod(shape := next(iter(shapes.values()))) != max(shape):
        raise ChirpmarkError(
            f"{path} contains the complex arrays {shapes!r:.200}. Expected exactly one complex "
            "vector, outside any struct or cell: x = complex(I(:), Q(:)); save('x.mat', 'x')."
        )
    scalars = {name.lower().replace("_", ""): value for name, value in scalars.items()}
    rate_hz, center_hz = (
        next((scalars[name] for name in names if name in scalars), None)
        for names in (_SAMPLE_RATE_NAMES, _CENTER_NAMES)
    )
    iter_chunks = _iter_hdf5_chunks if is_hdf5 else _iter_chunks
    return Layout(
        path,
        ((0, 8 * max(shape)),),
        require_format("cf32"),
        rate_hz,
        center_hz,
        decode_container=partial(iter_chunks, path, *shapes),
    )


def _call_scipy(path: Path, function: Callable[..., Any], **arguments: Any) -> Any:
    from scipy.io.matlab import MatReadError

    errors = (MatReadError, zlib.error, ValueError, TypeError, IndexError, OSError, OverflowError)
    with path.open("rb") as file, warnings.catch_warnings(action="ignore"):
        try:
            return function(file, **arguments)
        except errors as error:
            raise ChirpmarkError(
                f"{path} is corrupt, truncated or not a binary MAT-file ({error}). "
                "In Octave, write it with save -v7."
            ) from None


def _list_variables(path: Path) -> _Variables:
    from scipy.io import loadmat, whosmat

    listing = _call_scipy(path, whosmat)
    sizes = {name: math.prod(shape) for name, shape, kind in listing if kind in _NUMERIC_CLASSES}
    if sum(sizes.values()) > MAX_LOADED_ELEMENTS:
        raise ChirpmarkError(
            f"{path} contains {sum(sizes.values()):,} numbers, and the limit is "
            f"{MAX_LOADED_ELEMENTS:,}. Save it with -v7.3, which is streamed."
        )
    loaded = _call_scipy(path, loadmat, variable_names=list(sizes))
    arrays = {name: np.asarray(loaded.get(name)) for name in sizes}
    shapes = {name: a.shape for name, a in arrays.items() if a.dtype.kind == "c" and a.size > 1}
    return shapes, {name: float(a.item()) for name, a in arrays.items() if _is_real_scalar(a)}


def _iter_chunks(path: Path, name: str) -> Iterator[Array]:
    from scipy.io import loadmat

    samples = _call_scipy(path, loadmat, variable_names=[name])[name].ravel()
    for chunk in split_chunks(samples, CHUNK_SAMPLES):
        yield _combine_components(chunk.real, chunk.imag)


def _list_hdf5_variables(path: Path) -> _Variables:
    import h5py

    def list_variables(file: Any) -> _Variables:
        names = [name for name in file if isinstance(file.get(name, getlink=True), h5py.HardLink)]
        names = [name for name in names if isinstance(file[name], h5py.Dataset)]
        scalars = [name for name in names if _is_real_scalar(file[name])]
        vectors = [n for n in names if file[n].dtype.names == ("real", "imag") and file[n].size > 1]
        arrays = {name: get_local_dataset(path, file, name) for name in scalars + vectors}
        shapes = {name: arrays[name].shape[::-1] for name in vectors}
        return shapes, {name: float(arrays[name][()].item()) for name in scalars}

    with Hdf5Reader(path) as reader:
        return reader.read(list_variables)


def _iter_hdf5_chunks(path: Path, name: str) -> Iterator[Array]:
    def read_chunk(start: int, file: Any) -> Array:
        selection = (slice(start, start + CHUNK_SAMPLES) if n > 1 else 0 for n in file[name].shape)
        values = file[name][*selection]
        return _combine_components(values["real"], values["imag"])

    with Hdf5Reader(path) as reader:
        for start in range(0, reader.read(lambda file: file[name].size), CHUNK_SAMPLES):
            yield reader.read(partial(read_chunk, start))


def _is_real_scalar(array: Any) -> bool:
    return bool(array.size == 1 and array.dtype.kind in "fiu")


def _combine_components(real: Array, imag: Array) -> Array:
    samples = np.empty(len(real), np.complex64)
    with np.errstate(over="ignore", invalid="ignore"):
        samples.real, samples.imag = real, imag
    return samples

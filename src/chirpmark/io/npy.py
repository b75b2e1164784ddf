"""NumPy's `.npy` format: a recording, one burst, or an array of shape (burst, sample)."""

import warnings
from pathlib import Path
from tokenize import TokenError

import numpy as np

from chirpmark.core.errors import ChirpmarkError
from chirpmark.io.samples import Layout, require_format


def open_array(path: Path) -> np.memmap:
    """Memory-map the complex array in `path`."""
    try:
        with warnings.catch_warnings(action="ignore"):
            array = np.lib.format.open_memmap(path, mode="r")
    except (ValueError, OverflowError, SyntaxError, TypeError, TokenError) as error:
        raise ChirpmarkError(
            f"{path} is truncated or is not a numeric .npy file ({error}). "
            "Save complex samples with numpy.save."
        ) from None
    if array.dtype.kind != "c" or array.itemsize > 16 or array.ndim not in (1, 2):
        raise ChirpmarkError(
            f"{path} contains {array.dtype} of shape {array.shape}. Expected complex samples "
            "(I + 1j * Q) of shape (samples,) or (bursts, samples)."
        )
    return array


def has_burst_axis(array: np.memmap) -> bool:
    """Whether the shape is (burst, sample), as opposed to one row or column of samples."""
    return array.ndim == 2 and 1 not in array.shape


def read_npy_layout(path: Path) -> Layout:
    array = open_array(path)
    if has_burst_axis(array):
        raise ChirpmarkError(
            f"{path} contains {len(array)} bursts, not a recording. Train on it with "
            "dataset=folder, or pass it to identify."
        )
    byte_order = "_be" if array.dtype.str[0] == ">" else "_le"
    format = require_format(f"cf{4 * array.itemsize}{byte_order}")
    return Layout(path, ((array.offset, array.nbytes),), format)

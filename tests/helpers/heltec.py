"""The real Heltec bursts, read without the package's own readers."""

from functools import cache

import numpy as np

from chirpmark.core.types import Batch, Radio

RADIO = Radio(7, 250e3, 250e3, (41, 9, 125, 13, 109, 97, 93, 41))


@cache
def read_heltec(directory):
    files = sorted(directory.glob("*/*.cfile"))
    bursts = np.array([np.fromfile(file, np.complex64) for file in files])
    return Batch(bursts, RADIO, {"label": np.array([file.parent.name for file in files])})

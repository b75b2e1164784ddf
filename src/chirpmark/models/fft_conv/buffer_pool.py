"""A pool of reusable array buffers: page faults on new memory cost more than the kernels."""

import weakref
from collections import defaultdict
from math import prod

import numpy as np
from numpy.typing import DTypeLike

_CACHE_LINE_BYTES = 64
_MAX_POOLED_BYTES = 1 << 27
_free_buffers: defaultdict[int, list[memoryview]] = defaultdict(list)


def allocate(*shape: int, dtype: DTypeLike = np.float32) -> np.ndarray:
    """Return an uninitialized array, aligned to a cache line."""
    count = prod(shape)
    size_bytes = count * np.dtype(dtype).itemsize
    capacity = 1 << (size_bytes - 1).bit_length()
    try:
        memory = _free_buffers[capacity].pop()
    except IndexError:
        raw = np.empty(capacity + _CACHE_LINE_BYTES, np.uint8)
        memory = raw[-raw.ctypes.data % _CACHE_LINE_BYTES :].data
    # Every view of this array has it as its base, so it outlives them all.
    flat = np.frombuffer(memory, dtype, count)
    if capacity <= _MAX_POOLED_BYTES:
        weakref.finalize(flat, _free_buffers[capacity].append, memory)
    return flat.reshape(shape)

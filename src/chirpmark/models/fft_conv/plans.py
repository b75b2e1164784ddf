"""The overlap-save spans of one image axis, and the index tables of each span's FFTs."""

from dataclasses import dataclass
from functools import lru_cache
from itertools import combinations
from math import ceil, gcd

import numpy as np

from chirpmark.models.fft_conv.butterflies import RADICES

# Coprime factors need no twiddle factors between the two stages (Good and Thomas).
_FACTORS = {a * b: (b, a) for a, b in combinations(RADICES, 2) if gcd(a, b) == 1}


@dataclass(frozen=True)
class Window:
    """`count` pixels from `start`, and the plans of their FFT and of its inverse.

    Plans for the vertical axis count pixels from the image's edge; the others from `start`.
    """

    start: int
    count: int
    forward: np.ndarray
    inverse: np.ndarray


@dataclass(frozen=True)
class Axis:
    """Overlap-save along one axis: for each span, the pixels read and the pixels written."""

    length: int
    spans: tuple[tuple[Window, Window], ...]
    taps: Window
    reversed_taps: Window


@lru_cache(maxsize=64)
def plan_axis(side: int, size: int, *, vertical: bool) -> Axis:
    """Plan `same` convolution by a filter of even `size`, with more padding after than before."""
    half_size = size // 2

    def get_span_length(n: int) -> int:
        # A whole side needs only one margin: circular convolution shares it between both ends.
        return side if n >= side + half_size else n - size

    def estimate_cost(n: int) -> float:
        butterfly_cost = sum(radix if radix % 2 else radix / 2 for radix in _FACTORS[n])
        return ceil(side / get_span_length(n)) * n * (40 + butterfly_cost)

    n = min((n for n in _FACTORS if n > size), key=estimate_cost)

    def plan_window(start: int, stop: int) -> Window:
        pixels = np.arange(max(start, 0), min(stop, side))
        return _build_window(n, int(pixels[0]), pixels % n, absolute=vertical)

    step = get_span_length(n)
    spans = tuple(
        (plan_window(start - half_size, start + step + half_size), plan_window(start, start + step))
        for start in range(0, side, step)
    )
    lags = half_size - 1 - np.arange(size)
    return Axis(n, spans, _build_window(n, 0, lags % n), _build_window(n, 0, -lags % n))


def _build_window(n: int, start: int, slots: np.ndarray, *, absolute: bool = False) -> Window:
    """`slots` is each pixel's index among the n FFT inputs. The other inputs are zero."""
    pixels = np.full(n, -1)
    pixels[slots] = np.arange(len(slots)) + (start if absolute else 0)
    bins = np.arange(n)
    # Up to scale, the inverse DFT is the forward DFT with reversed output indices.
    return Window(start, len(slots), _build_plan(pixels, bins), _build_plan(bins, pixels[-bins]))


def _build_plan(sources: np.ndarray, targets: np.ndarray) -> np.ndarray:
    """Return five rows: the input and output indices of each stage, and the two radices."""
    n = len(sources)
    first, second = _FACTORS[n]
    index = np.arange(n)
    plan = np.zeros((5, n), np.intp)
    plan[0] = sources[(index % first * second + index // first * first) % n]
    plan[1] = index
    plan[2] = index % second * first + index // second
    plan[3, index % first * second + index % second] = targets
    plan[4, :2] = first, second
    return plan

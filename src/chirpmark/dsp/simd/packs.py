"""Complex vectors and their short DFTs, for code generated at compile time.

A pack is a vector of real parts followed by one of imaginary parts. A vector is as wide as this
CPU's registers, so that a short DFT's points fit in them.
"""

from dataclasses import dataclass
from functools import partial
from math import cos, sin, tau
from typing import Any

from llvmlite import ir

from chirpmark.dsp.jit import get_cpu_features
from chirpmark.dsp.simd.intrinsics import INDEX, emit_splat

PACK_LANES = 16 if "+avx512f" in get_cpu_features() else 8
PACK = ir.ArrayType(ir.VectorType(ir.FloatType(), PACK_LANES), 2)


@dataclass(frozen=True)
class Pack:
    """A complex LLVM vector. Arithmetic on it emits instructions."""

    builder: Any
    real: Any
    imag: Any

    @classmethod
    def emit_load(cls, builder: Any, pointer: Any) -> Pack:
        parts = _get_part_pointers(builder, pointer)
        return cls(builder, *(builder.load(part, align=4) for part in parts))

    def emit_store(self, pointer: Any) -> None:
        real_pointer, imag_pointer = _get_part_pointers(self.builder, pointer)
        self.builder.store(self.real, real_pointer, align=4)
        self.builder.store(self.imag, imag_pointer, align=4)

    def __add__(self, other: Pack) -> Pack:
        return self._emit_operation(self.builder.fadd, other.real, other.imag)

    def __sub__(self, other: Pack) -> Pack:
        return self._emit_operation(self.builder.fsub, other.real, other.imag)

    def __mul__(self, factor: Any) -> Pack:
        """Multiply by a real scalar: a Python float or an LLVM value."""
        scalar = ir.FloatType()(factor) if isinstance(factor, float) else factor
        vector = emit_splat(self.builder, scalar, PACK_LANES)
        return self._emit_operation(self.builder.fmul, vector, vector)

    def multiply_by_i(self) -> Pack:
        return Pack(self.builder, self.builder.fneg(self.imag), self.real)

    def _emit_operation(self, operation: Any, real: Any, imag: Any) -> Pack:
        emit = partial(operation, flags=["contract"])
        return Pack(self.builder, emit(self.real, real), emit(self.imag, imag))


def _get_part_pointers(builder: Any, pointer: Any) -> list[Any]:
    return [builder.gep(pointer, [INDEX(0), INDEX(part)]) for part in range(2)]


def emit_dft(x: list[Pack]) -> list[Pack]:
    """Emit the DFT of `x` as straight-line code."""
    n = len(x)
    if n == 1:
        return x
    if n % 2 == 0:
        even, odd = emit_dft(x[::2]), emit_dft(x[1::2])
        for k in range(1, n // 2):
            rotated, angle = odd[k].multiply_by_i(), tau * k / n
            odd[k] = rotated * -1.0 if 4 * k == n else odd[k] * cos(angle) - rotated * sin(angle)
        pairs = list(zip(even, odd, strict=True))
        return [a + b for a, b in pairs] + [a - b for a, b in pairs]
    # An odd length: bins k and -k have equal cosine sums and opposite sine sums.
    half = range(1, n // 2 + 1)
    sums = [x[t] + x[-t] for t in half]
    differences = [(x[t] - x[-t]).multiply_by_i() for t in half]
    bins = [sum(sums, x[0])] * n
    for k in half:
        cosines = sum((sums[t - 1] * cos(tau * k * t / n) for t in half), x[0])
        first, *others = (differences[t - 1] * sin(tau * k * t / n) for t in half)
        sines = sum(others, first)
        bins[k], bins[-k] = cosines - sines, cosines + sines
    return bins

"""VMD's two inner loops, as LLVM vector instructions.

The loops are so short that Numba's versions spend half their time on loop overhead and horizontal
sums. Arrays must be C-contiguous, and bounds are not checked.
"""

from functools import partial, reduce
from itertools import product
from typing import Any

from llvmlite import ir
from numba import types

from chirpmark.dsp.jit import cgutils, get_cpu_features, intrinsic, unpack_array
from chirpmark.dsp.simd.intrinsics import INDEX, emit_shuffle, emit_splat

NODES = 16
"""The number of nodes in a panel."""

# A state is an array (panel, row, node) with these rows. The modes' gains come last, and SLACK is
# 1 + HALF_MULTIPLIER - their sum.
POSITION, POWER, SLACK, HALF_MULTIPLIER, GAINS = range(5)

_REGISTER_BITS = 512 if "+avx512f" in get_cpu_features() else 256
"""LLVM splits each vector where registers are narrower still."""


class _VectorBuilder:
    """Emits arithmetic on register-wide vectors of `dtype`."""

    def __init__(self, context: Any, builder: Any, dtype: Any) -> None:
        self.context, self.builder, self.dtype = context, builder, dtype
        self.width = _REGISTER_BITS // dtype.bitwidth
        self.type = ir.VectorType(context.get_value_type(dtype), self.width)
        self.add, self.subtract, self.multiply, self.divide = (
            partial(emit, flags=["contract"])
            for emit in (builder.fadd, builder.fsub, builder.fmul, builder.fdiv)
        )

    def get_pointer(self, array_type: Any, array: Any, first: Any) -> Any:
        """Return a pointer to an array's flat element `first`."""
        array = unpack_array(self.context, self.builder, array_type, array)
        return self.builder.gep(array.data, [first])

    def _get_vector_pointer(self, data: Any, index: int) -> Any:
        element = cgutils.gep_inbounds(self.builder, data, index)
        return self.builder.bitcast(element, self.type.as_pointer())

    def load(self, data: Any, index: int) -> Any:
        return self.builder.load(self._get_vector_pointer(data, index), align=4)

    def store(self, data: Any, index: int, value: Any) -> None:
        self.builder.store(value, self._get_vector_pointer(data, index), align=4)

    def splat(self, double: Any) -> Any:
        value = self.context.cast(self.builder, double, types.float64, self.dtype)
        return emit_splat(self.builder, value, self.width)

    def sum_lanes(self, value: Any) -> Any:
        """Return the sum of the lanes, as float64."""
        for bit in reversed(range(self.width.bit_length() - 1)):
            lanes = (lane ^ 1 << bit for lane in range(self.width))
            value = self.add(value, emit_shuffle(self.builder, value, value, lanes))
        value = self.builder.extract_element(value, INDEX(0))
        return self.context.cast(self.builder, value, self.dtype, types.float64)


@intrinsic(prefer_literal=True)
def multiply_matrix(
    _: Any, source: Any, first: Any, matrix: Any, rows: Any, out: Any, offset: Any
) -> Any:
    """out[offset:][:NODES] = source[first:][:rows] @ matrix, in float64. `rows` is a literal."""
    if not isinstance(rows, types.IntegerLiteral):
        return None

    def codegen(context: Any, builder: Any, _: Any, args: Any) -> Any:
        v = _VectorBuilder(context, builder, types.float64)
        values, target = v.get_pointer(source, *args[:2]), v.get_pointer(out, *args[4:])
        weights = v.get_pointer(matrix, args[2], args[1].type(0))
        columns = range(0, NODES, v.width)
        # Separate accumulators for even and odd rows halve the dependency chain.
        sums: dict[tuple[int, int], Any] = {}
        for row in range(rows.literal_value):
            value = v.splat(builder.load(cgutils.gep_inbounds(builder, values, row)))
            for column in columns:
                term = v.multiply(value, v.load(weights, row * NODES + column))
                key = row % 2, column
                sums[key] = v.add(sums[key], term) if key in sums else term
        for column in columns:
            v.store(target, column, v.add(sums[0, column], sums[1, column]))
        return context.get_dummy_value()

    return types.void(source, types.intp, matrix, rows, out, types.intp), codegen


@intrinsic
def update_mode(
    _: Any, state: Any, first: Any, end: Any, k: Any, center: Any, rate: Any, track: Any
) -> Any:
    """Update mode `k` on panels `first` to `end`, then the multiplier with step size `rate`.

    Returns the mode's energy, its first moment about `center` and, if `track`, the energy of its
    change.
    """
    index, real = types.intp, types.float64
    signature = types.UniTuple(real, 3)(state, index, index, index, real, real, types.boolean)

    def codegen(context: Any, builder: Any, _: Any, args: Any) -> Any:
        array, first, end, k, center, rate, track = args
        v = _VectorBuilder(context, builder, state.dtype)
        rows = builder.extract_value(unpack_array(context, builder, state, array).shape, 1)
        results = [cgutils.alloca_once_value(builder, rate.type(0)) for _ in range(3)]
        step = builder.fcmp_ordered(">", rate, rate.type(0))
        equal, zeros = partial(builder.icmp_unsigned, "=="), v.type(None)
        # Each case has its own loop: with branches inside, one loop spills registers.
        for is_stepping, is_tracking in product([False, True], repeat=2):
            conditions = equal(step, step.type(is_stepping)), equal(track, track.type(is_tracking))
            with builder.if_then(builder.and_(*conditions)):
                sums = [cgutils.alloca_once_value(builder, zeros) for _ in range(2 + is_tracking)]
                centers, rates = v.splat(center), v.splat(rate) if is_stepping else None
                with cgutils.for_range(builder, end, start=first) as loop:
                    offset = reduce(builder.mul, [loop.index, rows, k.type(NODES)])
                    panel = v.get_pointer(state, array, offset)
                    mode = builder.gep(panel, [builder.mul(k, k.type(NODES))])
                    for node in range(0, NODES, v.width):
                        terms = _emit_update(v, panel, mode, node, centers, rates)
                        for total, term in zip(sums, terms, strict=False):
                            builder.store(v.add(builder.load(total), term), total)
                for total, result in zip(sums, results, strict=False):
                    builder.store(v.sum_lanes(builder.load(total)), result)
        return context.make_tuple(builder, signature.return_type, list(map(builder.load, results)))

    return signature, codegen


def _emit_update(
    v: _VectorBuilder, panel: Any, mode: Any, node: int, center: Any, rate: Any
) -> list[Any]:
    """Emit the update of one vector of nodes. Returns their terms of energy, moment and change."""
    position, power, slack = (v.load(panel, row * NODES + node) for row in (POSITION, POWER, SLACK))
    previous = v.load(mode, GAINS * NODES + node)
    offset = v.subtract(position, center)
    gain = v.divide(v.add(slack, previous), v.add(v.multiply(offset, offset), v.type(1.0)))
    v.store(mode, GAINS * NODES + node, gain)
    # The rejected part is computed as a product, to avoid cancellation near the center.
    weighted_offset = v.multiply(gain, offset)
    slack = v.multiply(weighted_offset, offset)
    if rate is not None:
        half_multiplier = v.load(panel, HALF_MULTIPLIER * NODES + node)
        step = v.multiply(rate, v.subtract(slack, half_multiplier))
        v.store(panel, HALF_MULTIPLIER * NODES + node, v.add(half_multiplier, step))
        slack = v.add(slack, step)
    v.store(panel, SLACK * NODES + node, slack)
    weighted, change = v.multiply(gain, power), v.subtract(gain, previous)
    change_energy = v.multiply(v.multiply(change, power), change)
    return [v.multiply(weighted, gain), v.multiply(weighted, weighted_offset), change_energy]

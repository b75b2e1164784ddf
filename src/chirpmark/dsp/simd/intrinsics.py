"""Helpers for the functions that emit LLVM instructions when a kernel is compiled."""

from collections.abc import Callable, Iterable
from typing import Any

from llvmlite import ir
from numba import types

from chirpmark.dsp import jit

INDEX = ir.IntType(32)


def define_intrinsic(result: Any, *declared_types: Any) -> Callable[[Callable[..., Any]], Any]:
    """Make `emit(builder, *values)` callable from kernels. An array arrives as a pointer."""

    def wrap_emitter(emit: Callable[..., Any]) -> Any:
        def emit_call(context: Any, builder: Any, signature: Any, packed: Any) -> Any:
            values = jit.cgutils.unpack_tuple(builder, packed[0])
            arguments = [
                jit.unpack_array(context, builder, actual, value).data
                if declared is types.Array
                else context.cast(builder, value, actual, declared)
                for declared, actual, value in zip(
                    declared_types, *signature.args, values, strict=True
                )
            ]
            value = emit(builder, *arguments)
            return context.get_dummy_value() if result is types.void else value

        def resolve_type(_: Any, *actual: Any) -> Any:
            return result(types.StarArgTuple.from_types(actual)), emit_call

        resolve_type.__name__ = emit.__name__
        return jit.intrinsic(resolve_type)

    return wrap_emitter


def emit_shuffle(builder: Any, first: Any, second: Any, lanes: Iterable[int]) -> Any:
    """Emit the vector of `lanes` of the concatenation of `first` and `second`."""
    indices = list(lanes)
    return builder.shuffle_vector(first, second, ir.VectorType(INDEX, len(indices))(indices))


def emit_splat(builder: Any, scalar: Any, lane_count: int) -> Any:
    """Emit a vector with `scalar` in every lane."""
    vector = builder.insert_element(ir.VectorType(scalar.type, lane_count)(None), scalar, INDEX(0))
    return emit_shuffle(builder, vector, vector, [0] * lane_count)


def emit_vector_pointer(builder: Any, data: Any, index: Any, lane_count: int) -> Any:
    """Emit a pointer to the vector that starts at element `index` of the array `data`."""
    vector = ir.VectorType(data.type.pointee, lane_count)
    return builder.bitcast(builder.gep(data, [index]), vector.as_pointer())

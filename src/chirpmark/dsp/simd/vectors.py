"""A Numba type for vectors of floats or integers, which LLVM maps to the registers of any CPU.

LLVM's own vectorizer spends most of a short loop in its prologue and epilogue, and does not keep
vectors in registers across a loop.

Arrays are C-contiguous and indexed flat, and bounds are not checked. In an operation, each operand
is converted to the type of the first vector, and a scalar is broadcast. Integers compare unsigned.
"""

import operator
from collections.abc import Callable
from functools import partial
from typing import Any

from llvmlite import ir
from numba import types
from numba.extending import models, overload, register_model

from chirpmark.dsp.jit import intrinsic, unpack_array
from chirpmark.dsp.simd.intrinsics import INDEX, emit_shuffle, emit_splat, emit_vector_pointer

LANES = 16
"""The length of the vectors from `load` and `splat`."""


class _VectorType(types.Type):
    def __init__(self, dtype: Any, lane_count: int) -> None:
        self.dtype, self.lane_count = dtype, lane_count
        super().__init__(f"chirpmark.vector({dtype}, {lane_count})")


@register_model(_VectorType)
class _VectorModel(models.PrimitiveModel):
    def __init__(self, manager: Any, vector_type: Any) -> None:
        element = manager.lookup(vector_type.dtype).get_value_type()
        super().__init__(manager, vector_type, ir.VectorType(element, vector_type.lane_count))


def _emit_conversion(context: Any, builder: Any, value: Any, source: Any, target: Any) -> Any:
    """Emit the conversion of a scalar or a vector to the vector type `target`."""
    if not isinstance(source, _VectorType):
        scalar = context.cast(builder, value, source, target.dtype)
        return emit_splat(builder, scalar, target.lane_count)
    if source == target:
        return value
    if source.dtype == types.float32:
        convert = builder.fptosi if target.dtype.signed else builder.fptoui
    else:
        convert = builder.sitofp if target.dtype == types.float32 else builder.zext
    return convert(value, context.get_value_type(target))


def _emit_pointer(
    context: Any, builder: Any, array_type: Any, values: Any, stride: int, lane_count: int
) -> Any:
    data = unpack_array(context, builder, array_type, values[0]).data
    index = builder.mul(values[1], values[1].type(stride))
    return emit_vector_pointer(builder, data, index, lane_count)


def define_load(lane_count: int, *, stride: int = 1, dtype: Any = None) -> Any:
    """Make `load(array, index)`: the elements from `index * stride` on, optionally as `dtype`."""

    def type_load(_: Any, array: Any, index: Any) -> Any:
        stored = _VectorType(array.dtype, lane_count)
        result = _VectorType(dtype or array.dtype, lane_count)

        def emit_load(context: Any, builder: Any, signature: Any, values: Any) -> Any:
            pointer = _emit_pointer(context, builder, array, values, stride, lane_count)
            value = builder.load(pointer, align=1)
            return _emit_conversion(context, builder, value, stored, result)

        return result(array, types.intp), emit_load

    return intrinsic(type_load)


def define_store(*, stride: int = 1) -> Any:
    """Make `store(array, index, vector)`, which truncates floats to an integer array's type."""

    def type_store(_: Any, array: Any, index: Any, vector: Any) -> Any:
        def emit_store(context: Any, builder: Any, signature: Any, values: Any) -> Any:
            stored = _VectorType(array.dtype, vector.lane_count)
            value = _emit_conversion(context, builder, values[2], vector, stored)
            pointer = _emit_pointer(context, builder, array, values, stride, vector.lane_count)
            builder.store(value, pointer, align=1)
            return context.get_dummy_value()

        return types.void(array, types.intp, vector), emit_store

    return intrinsic(type_store)


def define_splat(lane_count: int, *, dtype: Any = None) -> Any:
    """Make `splat(scalar)`: a vector with `scalar`, optionally as `dtype`, in every lane."""

    def type_splat(_: Any, scalar: Any) -> Any:
        result = _VectorType(dtype or scalar, lane_count)

        def emit_broadcast(context: Any, builder: Any, signature: Any, values: Any) -> Any:
            return _emit_conversion(context, builder, values[0], scalar, result)

        return result(scalar), emit_broadcast

    return intrinsic(type_splat)


def _define_operation(emit: Callable[..., Any]) -> Any:
    """Make `emit(builder, *vectors)` callable from kernels."""

    def type_operation(_: Any, *operands: Any) -> Any:
        result = next(kind for kind in operands if isinstance(kind, _VectorType))

        def emit_operation(context: Any, builder: Any, signature: Any, packed: Any) -> Any:
            convert = partial(_emit_conversion, context, builder)
            vectors = (
                convert(builder.extract_value(packed[0], i), kind, result)
                for i, kind in enumerate(signature.args[0])
            )
            return emit(builder, *vectors)

        return result(
            types.StarArgTuple.from_types(list(map(types.unliteral, operands)))
        ), emit_operation

    return intrinsic(type_operation)


def _define_reduction(emit: Callable[..., Any]) -> Any:
    """Make a function that reduces a vector to a scalar with `emit(builder, a, b)`."""

    def type_reduction(_: Any, vector: Any) -> Any:
        def emit_reduction(context: Any, builder: Any, signature: Any, values: Any) -> Any:
            value, half = values[0], vector.lane_count
            while half := half // 2:
                lanes = (half + lane % half for lane in range(vector.lane_count))
                value = emit(builder, value, emit_shuffle(builder, value, value, lanes))
            return builder.extract_element(value, INDEX(0))

        return vector.dtype(vector), emit_reduction

    return intrinsic(type_reduction)


def _emit_arithmetic(name: str, builder: Any, a: Any, b: Any) -> Any:
    if isinstance(a.type.element, ir.IntType):
        return getattr(builder, name)(a, b)
    return getattr(builder, f"f{name}")(a, b, flags=["contract"])


def _emit_select(comparison: str, builder: Any, a: Any, b: Any, then: Any, otherwise: Any) -> Any:
    is_integer = isinstance(a.type.element, ir.IntType)
    compare = builder.icmp_unsigned if is_integer else builder.fcmp_ordered
    return builder.select(compare(comparison, a, b), then, otherwise)


def _emit_maximum(builder: Any, a: Any, b: Any) -> Any:
    return _emit_select("<", builder, b, a, a, b)


def _overload_operator(name: str, instruction: str) -> None:
    operation = _define_operation(partial(_emit_arithmetic, instruction))

    def select_implementation(a: Any, b: Any) -> Any:
        has_vector = isinstance(a, _VectorType) or isinstance(b, _VectorType)
        return (lambda a, b: operation(a, b)) if has_vector else None

    for function in name, f"i{name}":
        overload(getattr(operator, function), strict=False)(select_implementation)


for _name, _instruction in {"add": "add", "sub": "sub", "mul": "mul", "truediv": "div"}.items():
    _overload_operator(_name, _instruction)

load, store, splat = define_load(LANES), define_store(), define_splat(LANES)
minimum = _define_operation(lambda builder, a, b: _emit_select("<", builder, a, b, a, b))
maximum = _define_operation(_emit_maximum)
select_less = _define_operation(partial(_emit_select, "<"))
"""select_less(a, b, x, y): return x in the lanes where a < b, and y elsewhere."""
select_equal = _define_operation(partial(_emit_select, "=="))
sum_lanes = _define_reduction(partial(_emit_arithmetic, "add"))
max_lanes = _define_reduction(_emit_maximum)

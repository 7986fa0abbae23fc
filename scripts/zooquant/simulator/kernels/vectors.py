"""A SIMD vector type for numba, so that kernels are plain Python with explicit width.

A vector has NumPy's operators and its methods `astype`, `clip` and `round`. It may be wider than a
register: LLVM splits it. A scalar operand takes the vector's element type.
"""

import operator
from collections.abc import Callable
from functools import partial
from typing import Any

from llvmlite import ir
from numba.core import cgutils, types
from numba.extending import (
    intrinsic,
    lower_builtin,
    models,
    overload_attribute,
    overload_method,
    register_model,
    type_callable,
)

from zooquant.simulator.fixedpoint import multiply_high_int32, multiply_upper_int32

I8, I16, I32, I64 = map(ir.IntType, (8, 16, 32, 64))


class Vector(types.Type):
    def __init__(self, element: Any, lanes: int) -> None:
        self.element, self.lanes = element, lanes
        super().__init__(f"Vector({element}, {lanes})")

    @property
    def is_float(self) -> bool:
        return isinstance(self.element, types.Float)


@register_model(Vector)
class _VectorModel(models.PrimitiveModel):
    def __init__(self, manager: Any, kind: Vector) -> None:
        super().__init__(manager, kind, ir.VectorType(manager.lookup(kind.element).get_value_type(), kind.lanes))


def emit_shuffle(builder: Any, first: Any, lanes: Any, second: Any = None) -> Any:
    return builder.shuffle_vector(first, second or first, ir.Constant(ir.VectorType(I32, len(lanes)), list(lanes)))


def emit_concatenation(builder: Any, parts: list[Any]) -> Any:
    while len(parts) > 1:
        parts = [
            emit_shuffle(builder, a, range(2 * a.type.count), b) for a, b in zip(parts[::2], parts[1::2], strict=True)
        ]
    return parts[0]


def emit_broadcast(builder: Any, scalar: Any, lanes: int) -> Any:
    return emit_shuffle(
        builder, builder.insert_element(ir.VectorType(scalar.type, 1)(None), scalar, I32(0)), [0] * lanes
    )


def _as_vector(context: Any, builder: Any, value: Any, value_type: Any, kind: Vector) -> Any:
    return (
        value
        if value_type == kind
        else emit_broadcast(builder, context.cast(builder, value, value_type, kind.element), kind.lanes)
    )


def emit_call(builder: Any, name: str, result: Any, *arguments: Any) -> Any:
    signature = ir.FunctionType(result, [argument.type for argument in arguments])
    return builder.call(cgutils.get_or_insert_function(builder.module, signature, name), arguments)


def get_intrinsic_suffix(vector: Any) -> str:
    return f"v{vector.type.count}{vector.type.element.intrinsic_name}"


def _compute_address(context: Any, builder: Any, kind: Any, array: Any, index: Any, pointee: Any) -> Any:
    return builder.bitcast(
        builder.gep(context.make_array(kind)(context, builder, array).data, [index]), pointee.as_pointer()
    )


@intrinsic(prefer_literal=True)
def load(_: Any, array: Any, index: Any, lanes: Any) -> Any:
    """`lanes` elements from `index` elements after the array's start, unchecked."""
    kind = Vector(array.dtype, lanes.literal_value)

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        return builder.load(
            _compute_address(context, builder, array, values[0], values[1], context.get_value_type(kind)), align=1
        )

    return kind(array, types.intp, lanes), emit


@intrinsic(prefer_literal=True)
def load_broadcast(_: Any, array: Any, index: Any, lanes: Any) -> Any:
    """One element in every lane."""

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        address = _compute_address(context, builder, array, values[0], values[1], context.get_value_type(array.dtype))
        return emit_broadcast(builder, builder.load(address), lanes.literal_value)

    return Vector(array.dtype, lanes.literal_value)(array, types.intp, lanes), emit


@intrinsic
def allocate_on_stack(_: Any, like: Any, count: Any) -> Any:
    """An uninitialized array with the element type of `like`. It is aligned, and LLVM knows that nothing aliases it."""
    kind = types.Array(like.dtype, 1, "C")

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        array, size = context.make_array(kind)(context, builder), I64(like.dtype.bitwidth // 8)
        data = builder.alloca(context.get_data_type(like.dtype), values[1])
        data.align = 64
        context.populate_array(array, data=data, shape=[values[1]], strides=[size], itemsize=size, meminfo=None)
        return array._getvalue()

    return kind(like, types.intp), emit


def _get_word_vector_type(array: Any, lanes: Any) -> Vector:
    return Vector(array.dtype if array.dtype == types.float32 else types.int32, lanes.literal_value)


@intrinsic(prefer_literal=True)
def load_word(_: Any, array: Any, index: Any, lanes: Any) -> Any:
    """The 32 bits at an element, in every lane."""
    kind = _get_word_vector_type(array, lanes)

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        address = _compute_address(context, builder, array, values[0], values[1], context.get_value_type(kind.element))
        return emit_broadcast(builder, builder.load(address, align=1), kind.lanes)

    return kind(array, types.intp, lanes), emit


def get_zip_order(lanes: int, terms: int) -> list[int]:
    """The element index in each lane after `load_zipped`. Interleaving is fastest within 128-bit blocks."""
    return sorted(range(lanes), key=lambda lane: lane // 4 % terms)


@intrinsic(prefer_literal=True)
def load_zipped(_: Any, array: Any, index: Any, offsets: Any, lanes: Any) -> Any:
    """For each of `lanes` elements, a 32-bit word that interleaves the values at the first `offsets` from `index`."""
    kind, terms = _get_word_vector_type(array, lanes), 32 // array.dtype.bitwidth

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        part = context.get_value_type(Vector(array.dtype, kind.lanes))
        starts = (builder.add(values[1], builder.extract_value(values[2], term)) for term in range(terms))
        parts = [
            builder.load(_compute_address(context, builder, array, values[0], offset, part), align=1)
            for offset in starts
        ]
        order = [term * kind.lanes + lane for lane in get_zip_order(kind.lanes, terms) for term in range(terms)]
        return builder.bitcast(
            emit_shuffle(builder, emit_concatenation(builder, parts), order), context.get_value_type(kind)
        )

    return kind(array, types.intp, offsets, lanes), emit


@intrinsic(prefer_literal=True)
def unzip(_: Any, vector: Any, terms: Any) -> Any:
    """Undo the lane permutation of `get_zip_order`."""
    order = list(map(get_zip_order(vector.lanes, terms.literal_value).index, range(vector.lanes)))
    return vector(vector, terms), lambda context, builder, signature, values: emit_shuffle(builder, values[0], order)


@intrinsic
def store(_: Any, array: Any, index: Any, vector: Any, count: Any) -> Any:
    """Convert to the array's type, and write the first `count` lanes."""

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> None:
        data = _convert(context, builder, values[2], vector, Vector(array.dtype, vector.lanes))
        address, count = _compute_address(context, builder, array, values[0], values[1], data.type), values[3]
        with builder.if_else(builder.icmp_signed(">=", count, count.type(vector.lanes)), likely=True) as (whole, part):
            with whole:
                builder.store(data, address, align=1)
            with part, cgutils.for_range(builder, count) as loop:
                # Compiles much faster than a masked store. LLVM does not unroll or vectorize a loop of atomic stores.
                element = builder.extract_element(data, loop.index)
                pointer = builder.gep(builder.bitcast(address, element.type.as_pointer()), [loop.index])
                builder.store_atomic(element, pointer, "monotonic", array.dtype.bitwidth // 8)

    return types.void(array, types.intp, vector, types.intp), emit


def _convert(context: Any, builder: Any, value: Any, source: Vector, destination: Vector) -> Any:
    result, widens = context.get_value_type(destination), destination.element.bitwidth > source.element.bitwidth
    if value.type == result:
        return value
    if source.is_float and destination.is_float:
        return (builder.fpext if widens else builder.fptrunc)(value, result)
    if source.is_float:
        integers = builder.fptosi(value, ir.VectorType(ir.IntType(max(32, destination.element.bitwidth)), source.lanes))
        return integers if integers.type == result else builder.trunc(integers, result)
    if destination.is_float:
        return (builder.sitofp if source.element.signed else builder.uitofp)(value, result)
    return ((builder.sext if source.element.signed else builder.zext) if widens else builder.trunc)(value, result)


@intrinsic
def _astype(_: Any, x: Any, dtype: Any) -> Any:
    kind = Vector(dtype.dtype, x.lanes)
    return kind(x, dtype), lambda context, builder, signature, values: _convert(context, builder, values[0], x, kind)


def _define_bitcast(element: Any) -> Any:
    """A function that reinterprets a vector's bits as lanes of `element`."""

    @intrinsic
    def bitcast(_: Any, x: Any) -> Any:
        kind = Vector(element, x.lanes * x.element.bitwidth // element.bitwidth)
        return kind(x), lambda context, builder, _, values: builder.bitcast(values[0], context.get_value_type(kind))

    return bitcast


bitcast_to_int8, bitcast_to_int16 = _define_bitcast(types.int8), _define_bitcast(types.int16)
bitcast_to_int32, bitcast_to_float32 = _define_bitcast(types.int32), _define_bitcast(types.float32)


def _define_lanewise(function: Any, count: int, emit: Callable[..., Any]) -> None:
    """Define `function` of `count` operands, at least one a vector, as `emit(builder, kind, *operands)`."""

    def infer_type(*operands: Any) -> Vector | None:
        vector_types = {operand for operand in operands if isinstance(operand, Vector)}
        return vector_types.pop() if len(vector_types) == 1 else None

    def lower(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        kind = signature.return_type
        operands = [_as_vector(context, builder, *pair, kind) for pair in zip(values, signature.args, strict=True)]
        return emit(builder, kind, *operands)

    typers = {1: lambda a: infer_type(a), 2: lambda a, b: infer_type(a, b), 3: lambda a, b, c: infer_type(a, b, c)}
    type_callable(function)(lambda context: typers[count])
    lower_builtin(function, Vector, *[types.Any] * (count - 1))(lower)
    if count == 2:
        lower_builtin(function, types.Number, Vector)(lower)


def _define_arithmetic(function: Any, integer: str | None, real: str | None) -> None:
    _define_lanewise(
        function, 2, lambda builder, kind, a, b: getattr(builder, (real if kind.is_float else integer) or "")(a, b)
    )


def _make_select_emitter(order: str) -> Callable[..., Any]:
    def emit(builder: Any, kind: Vector, a: Any, b: Any) -> Any:
        compare = (
            builder.fcmp_ordered
            if kind.is_float
            else builder.icmp_signed
            if kind.element.signed
            else builder.icmp_unsigned
        )
        return builder.select(compare(order, a, b), a, b)

    return emit


def _emit_multiply_high(shift: int, builder: Any, kind: Vector, a: Any, b: Any, offset: Any) -> Any:
    """Multiplies the even and the odd lanes as halves of 64-bit lanes, so no shuffle crosses a register."""
    pairs = ir.VectorType(I64, kind.lanes // 2)

    def splat(value: int) -> Any:
        return ir.Constant(pairs, [value] * pairs.count)

    def multiply(parity: int) -> Any:
        # LLVM selects its 32-bit by 32-bit multiplication only for this pair of shifts.
        halves = (emit_shuffle(builder, v, [lane | parity for lane in range(kind.lanes)]) for v in (a, b))
        x, y = (builder.ashr(builder.shl(builder.bitcast(v, pairs), splat(32)), splat(32)) for v in halves)
        return builder.add(builder.mul(x, y), builder.lshr(builder.bitcast(offset, pairs), splat(32)))

    even, odd = builder.lshr(multiply(0), splat(shift)), builder.shl(multiply(1), splat(32 - shift))
    lanes = [lane + lane % 2 * kind.lanes for lane in range(kind.lanes)]
    return emit_shuffle(builder, builder.bitcast(even, a.type), lanes, builder.bitcast(odd, a.type))


def select_max(a: Any, b: Any) -> Any:
    """Like the next four functions, valid in kernels only. If `a` is NaN, the result is `b`."""


def select_min(a: Any, b: Any) -> Any: ...


def fused_multiply_add(a: Any, b: Any, c: Any) -> Any: ...


def broadcast_like(vector: Any, scalar: Any) -> Any: ...


def _round_half_even(a: Any) -> Any: ...


_define_arithmetic(operator.add, "add", "fadd")
_define_arithmetic(operator.sub, "sub", "fsub")
_define_arithmetic(operator.mul, "mul", "fmul")
_define_arithmetic(operator.truediv, None, "fdiv")
_define_arithmetic(operator.and_, "and_", None)
_define_arithmetic(operator.or_, "or_", None)
_define_arithmetic(operator.lshift, "shl", None)
_define_arithmetic(operator.rshift, "ashr", None)
_define_lanewise(multiply_high_int32, 3, partial(_emit_multiply_high, 31))
_define_lanewise(multiply_upper_int32, 3, partial(_emit_multiply_high, 32))
_define_lanewise(broadcast_like, 2, lambda builder, _, vector, scalar: scalar)
_define_lanewise(select_max, 2, _make_select_emitter(">"))
_define_lanewise(select_min, 2, _make_select_emitter("<"))
_define_lanewise(
    fused_multiply_add,
    3,
    lambda builder, _, a, b, c: emit_call(builder, f"llvm.fma.{get_intrinsic_suffix(a)}", a.type, a, b, c),
)
_define_lanewise(
    _round_half_even, 1, lambda builder, _, a: emit_call(builder, f"llvm.rint.{get_intrinsic_suffix(a)}", a.type, a)
)
overload_attribute(Vector, "dtype")(lambda x: (lambda element: lambda x: element)(x.element))
overload_method(Vector, "astype")(lambda x, dtype: lambda x, dtype: _astype(x, dtype))
overload_method(Vector, "clip")(lambda x, low, high: lambda x, low, high: select_min(select_max(x, low), high))
overload_method(Vector, "round")(lambda x: lambda x: _round_half_even(x))

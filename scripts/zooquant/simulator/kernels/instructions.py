"""Vector instructions that combine lanes: dot products, horizontal reductions and table lookups."""

from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba.core import types
from numba.extending import intrinsic

from zooquant.simulator.kernels.jit import BYTE_DOT, LANES, SHUFFLED_BYTES
from zooquant.simulator.kernels.vectors import (
    I8,
    I16,
    I32,
    Vector,
    emit_broadcast,
    emit_call,
    emit_concatenation,
    emit_shuffle,
    get_intrinsic_suffix,
)


@intrinsic(prefer_literal=True)
def dot(_: Any, sums: Any, first: Any, second: Any, terms: Any) -> Any:
    """Add to each 32-bit lane the dot product of the values packed in the same lane of the others.

    With 1 term they are float32; with 2, int16; with 4, BYTE_DOT in `first` and int8 in `second`. Nothing saturates.
    """

    def emit_register(builder: Any, total: Any, a: Any, b: Any) -> Any:
        if terms.literal_value == 1:
            return emit_call(builder, f"llvm.fmuladd.{get_intrinsic_suffix(a)}", a.type, a, b, total)
        if terms.literal_value == 4 and BYTE_DOT == "uint8":
            return emit_call(builder, f"llvm.x86.avx512.vpdpbusd.{32 * LANES}", total.type, total, a, b)
        if terms.literal_value == 4:
            a, b = (builder.bitcast(x, ir.VectorType(I8, 16)) for x in (a, b))
            return emit_call(builder, "llvm.aarch64.neon.sdot.v4i32.v16i8", total.type, total, a, b)
        # LLVM turns this into the processor's own pairwise multiply-add.
        a, b = (
            builder.sext(builder.bitcast(x, ir.VectorType(I16, 2 * LANES)), ir.VectorType(I32, 2 * LANES))
            for x in (a, b)
        )
        products = builder.mul(a, b)
        return builder.add(
            total, builder.add(*(emit_shuffle(builder, products, range(odd, 2 * LANES, 2)) for odd in (0, 1)))
        )

    return sums(sums, first, second, terms), lambda _, builder, __, values: _map_registers(
        emit_register, builder, values[:3]
    )


@intrinsic
def multiply_byte_pairs(_: Any, unsigned: Any, signed: Any) -> Any:
    """For words of four bytes, the sum of each two adjacent products in int16, saturating. It needs AVX2."""

    def emit_register(builder: Any, *words: Any) -> Any:
        operands = (builder.bitcast(x, ir.VectorType(I8, 32)) for x in words)
        return emit_call(builder, "llvm.x86.avx2.pmadd.ub.sw", ir.VectorType(I16, 16), *operands)

    kind = Vector(types.int16, 2 * signed.lanes)
    return kind(unsigned, signed), lambda _, builder, __, values: _map_registers(emit_register, builder, values)


def _map_registers(emit_register: Callable[..., Any], builder: Any, vectors: Any) -> Any:
    """Apply `emit_register` to each LANES lanes of `vectors`, and concatenate the results."""
    registers = (range(offset, offset + LANES) for offset in range(0, vectors[0].type.count, LANES))
    parts = [emit_register(builder, *(emit_shuffle(builder, x, lanes) for x in vectors)) for lanes in registers]
    return emit_concatenation(builder, parts)


@intrinsic(prefer_literal=True)
def fold_sum(_: Any, vector: Any, lanes: Any) -> Any:
    """Add the upper half of an integer vector to the lower, until `lanes` remain."""

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        x = values[0]
        while (half := x.type.count // 2) >= lanes.literal_value:
            x = builder.add(emit_shuffle(builder, x, range(half)), emit_shuffle(builder, x, range(half, 2 * half)))
        return x

    return Vector(vector.element, lanes.literal_value)(vector, lanes), emit


@intrinsic
def has_negative(_: Any, vector: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        signs = builder.bitcast(builder.icmp_signed("<", values[0], values[0].type(None)), ir.IntType(vector.lanes))
        return builder.icmp_unsigned("!=", signs, signs.type(0))

    return types.boolean(vector), emit


@intrinsic
def look_up_bytes(_: Any, table: Any, indices: Any) -> Any:
    """Look up a register of bytes in a 256-entry table, SHUFFLED_BYTES entries at a time."""

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        def from_part(start: int) -> Any:
            if SHUFFLED_BYTES == 128:
                first, second = (
                    emit_shuffle(builder, values[0], range(offset, offset + 64)) for offset in (start, start + 64)
                )
                return emit_call(builder, "llvm.x86.avx512.vpermi2var.qi.512", first.type, first, values[1], second)
            part = emit_shuffle(builder, values[0], [start + lane % 16 for lane in range(indices.lanes)])
            instruction = "llvm.x86.avx2.pshuf.b" if LANES == 8 else "llvm.x86.avx512.pshuf.b.512"
            return emit_call(builder, instruction, part.type, part, builder.and_(values[1], broadcast_byte(15)))

        def from_span(start: int, size: int) -> Any:
            if size == SHUFFLED_BYTES:
                return from_part(start)
            in_upper = builder.icmp_signed("<", builder.mul(values[1], broadcast_byte(256 // size)), broadcast_byte(0))
            return builder.select(in_upper, from_span(start + size // 2, size // 2), from_span(start, size // 2))

        def broadcast_byte(byte: int) -> Any:
            return emit_broadcast(builder, I8(byte), indices.lanes)

        return from_span(0, 256)

    return indices(table, indices), emit

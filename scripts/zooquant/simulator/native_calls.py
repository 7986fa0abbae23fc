"""Merges consecutive kernel calls with fixed arguments into one, so that no argument is unboxed again.

numba compiles a kernel to a C function of two result pointers and of its arguments' fields. If all of these are 64-bit
words, one function type can call any kernel, since a C function ignores surplus arguments.
"""

from collections.abc import Callable, Iterable, Iterator
from itertools import accumulate, chain, groupby
from typing import Any

import numba
import numpy as np
from llvmlite import ir
from numba.core import cgutils, types
from numba.core.dispatcher import Dispatcher
from numba.extending import intrinsic

from zooquant.data.signature import Array
from zooquant.simulator.kernels.jit import kernel
from zooquant.simulator.tracing import Call, TraceError, flatten

MAX_WORDS = 112  # of arguments, enough for the GEMM kernel; every call passes this many


def merge_native_calls(calls: Iterable[Call]) -> Iterator[Call]:
    """The caller must keep `calls` alive, because the result holds only the addresses of their arrays."""
    encoded = [(call, _encode_call(*call)) for call in calls]
    for is_native, group in groupby(encoded, lambda pair: bool(pair[1])):
        if not is_native:
            yield from (call for call, _ in group)
            continue
        records = [record for _, record in group]
        words = np.array([*chain(*records), *[0] * MAX_WORDS], np.int64)
        yield _run_calls, (words, np.array([0, *accumulate(map(len, records[:-1]))], np.int64))


def _encode_call(function: Callable[..., Any], arguments: tuple[Any, ...]) -> list[int]:
    """The function's address and its arguments' fields; empty if it must be called from Python."""
    if function is np.copyto and (blocks := _view_as_bytes(*arguments[:2])):
        function, arguments = _copy_bytes, blocks
    if not isinstance(function, Dispatcher):
        return []
    words: list[int] = []
    for x in flatten(arguments):
        if isinstance(x, np.ndarray):  # the first two fields are for reference counting
            words += [0, 0, x.size, x.itemsize, x.ctypes.data, *x.shape, *x.strides]
        elif numba.typeof(x) == types.int64:
            words.append(int(x))
        else:
            return []
    signature = tuple(map(numba.typeof, arguments))
    if signature not in function.overloads:
        function.compile(signature)
    compiled = function.overloads[signature]
    address = compiled.library.get_pointer_to_function(compiled.fndesc.llvm_func_name)
    return [address, *words] if address and len(words) <= MAX_WORDS else []


def _view_as_bytes(destination: Array, source: Array) -> tuple[Array, ...]:
    """Empty unless both arrays are contiguous in the same order, of one type, and disjoint."""
    order = np.argsort(destination.strides)[::-1]
    pair = destination.transpose(order), source.transpose(order)
    is_block = source.dtype == destination.dtype and all(x.flags.c_contiguous for x in pair)
    return tuple(x.reshape(-1).view(np.uint8) for x in pair) if is_block and not np.may_share_memory(*pair) else ()


@kernel
def _copy_bytes(destination: Array, source: Array) -> None:
    for index in range(len(source)):
        destination[index] = source[index]


@intrinsic
def _call_record(_: Any, words: Any, start: Any) -> Any:
    """Calls the address at `words[start]` with the following words. Returns numba's status code."""

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        record = builder.gep(context.make_array(words)(context, builder, values[0]).data, [values[1]])
        address, *fields = (builder.load(builder.gep(record, [cgutils.intp_t(i)])) for i in range(1 + MAX_WORDS))
        arguments = [*(cgutils.alloca_once(builder, cgutils.voidptr_t) for _ in range(2)), *fields]
        function_type = ir.FunctionType(cgutils.int32_t, [x.type for x in arguments])
        return builder.call(builder.inttoptr(address, function_type.as_pointer()), arguments)

    return types.int32(words, types.intp), emit


@kernel
def _run_calls(words: Array, starts: Array) -> None:
    for start in starts:
        if _call_record(words, start) not in (0, -2):  # -2 is for a function that returns None
            raise TraceError("a kernel raised an exception")

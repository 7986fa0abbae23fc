"""Records the compiled kernel calls and array copies of a function, so that they can be repeated on the same buffers.

The function receives `TracedArray`s, whose values Python cannot read. So nothing that it does can depend on the data
without being recorded: it raises instead, and the tape then records the whole function as one opaque call.
"""

import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from functools import partial, partialmethod
from typing import Any, NoReturn

import numpy as np
from numpy.lib.mixins import NDArrayOperatorsMixin

from zooquant.data.signature import Array

type Call = tuple[Callable[..., Any], tuple[Any, ...]]

ALIGNMENT = 64  # bytes of a cache line
VIEW_FUNCTIONS = {np.broadcast_to, np.expand_dims, np.moveaxis, np.split}


class TraceError(Exception):
    """An operation cannot be recorded, or a recording does not apply to the current data."""


class Tape:
    """A list of calls with fixed arguments. Each call also runs when it is recorded."""

    def __init__(self) -> None:
        self.calls: list[Call] = []
        self._untraced_arguments: list[Array] = []
        self.blocks: list[Array] = []
        self._free_blocks: list[Array] = []

    def wrap(self, array: Array) -> Any:
        return TracedArray(self, array)

    def allocate(self, template: Array) -> Any:
        """An array with the layout of the dense `template`. Its memory is reused once no traced view of it is left."""
        fitting = [
            (len(block), -index) for index, block in enumerate(self._free_blocks) if len(block) >= template.nbytes
        ]
        if fitting:
            block = self._free_blocks.pop(-min(fitting)[1])
        else:
            block = np.empty(template.nbytes + ALIGNMENT, np.uint8)
            block = block[-block.ctypes.data % ALIGNMENT :][: template.nbytes]
            self.blocks.append(block)
        array = self.wrap(np.ndarray(template.shape, template.dtype, block, 0, template.strides))
        weakref.finalize(array, self._free_blocks.append, block)
        return array

    def trace(self, function: Callable[..., Any], *arguments: Any) -> Any:
        """Records `function`, which must keep no state. It returns an array or a sequence of arrays."""
        start = len(self.calls)

        def trace_once() -> tuple[Any, list[Array]]:
            del self.calls[start:]
            self._untraced_arguments = []
            return function(*arguments), self._untraced_arguments

        with suppress(Exception):  # any error that tracing did not cause recurs in the opaque call
            # A kernel's untraced argument is a constant only if both runs pass the same memory. Any other may be an
            # output that was allocated without `like`, which Python could have read.
            first, (results, second) = trace_once()[1], trace_once()
            are_constant = [x.ctypes.data for x in first] == [x.ctypes.data for x in second]
            if are_constant and all(isinstance(y, TracedArray) for y in flatten(results)):
                return results
        del self.calls[start:]
        return self.record_opaque(function, *arguments)

    def record_opaque(self, function: Callable[..., Any], *arguments: Any) -> Any:
        """Records a Python call on the real arrays, and a copy of its results."""
        arrays = unwrap(arguments)
        results = function(*arrays)
        traced = [self.allocate(np.empty_like(y)) for y in flatten(results)]
        buffers = unwrap(traced)

        def store_results(results: Any) -> None:
            for buffer, y in zip(buffers, flatten(results), strict=True):
                copy_array(buffer, y)

        store_results(results)
        self.calls.append((lambda: store_results(function(*arrays)), ()))
        return traced if isinstance(results, list | tuple) else traced[0]

    def record_kernel(self, dispatcher: Any, *arguments: Any) -> None:
        self._untraced_arguments += [x for x in flatten(arguments) if isinstance(x, np.ndarray)]
        if dispatcher(*unwrap(arguments)) is not None:
            raise TraceError("a kernel's return value cannot be traced")
        self.calls.append((dispatcher, unwrap(arguments)))

    def record_copy(self, destination: Array, source: Any) -> None:
        """`destination[...] = source`"""
        source = unwrap(source) if isinstance(source, TracedArray) else np.full_like(destination, source)
        arguments: tuple[Any, ...] = destination, np.broadcast_to(source, destination.shape), "unsafe"
        np.copyto(*arguments)
        self.calls.append((np.copyto, arguments))


class TracedArray(NDArrayOperatorsMixin):
    """The part of `np.ndarray` that moves data without reading it."""

    def __init__(self, tape: Tape, array: Array, base: TracedArray | None = None) -> None:
        """A view keeps its `base` alive, and so reserves the memory."""
        self._tape, self._array, self.base = tape, array, base
        self.shape, self.strides, self.ndim, self.size = array.shape, array.strides, array.ndim, array.size
        self.dtype, self.itemsize, self.flags = array.dtype, array.itemsize, array.flags

    def __len__(self) -> int:
        return len(self._array)

    def _refuse_read(self, *_: Any, **__: Any) -> NoReturn:
        raise TraceError("the values of a traced array cannot be read")

    __array__ = __array_ufunc__ = __bool__ = __iter__ = _refuse_read

    def _rearrange(self, method: str, *arguments: Any, **keywords: Any) -> Any:
        """A view is free. Any other result is recomputed on each replay."""
        if _find_tape(arguments) or keywords.keys() - {"copy"}:
            raise TraceError(f"the arguments of {method} cannot be traced")
        result = getattr(self._array, method)(*arguments, **keywords)
        if isinstance(result, np.ndarray) and np.may_share_memory(result, self._array):
            return TracedArray(self._tape, result, self)
        if method in ("astype", "copy", "reshape") or (method == "ravel" and not arguments):
            copy = self._tape.allocate(result)
            self._tape.record_copy(unwrap(copy).reshape(self.shape, copy=False), self)
            return copy
        return self._tape.record_opaque(partial(getattr(self._array, method), *arguments, **keywords))

    __getitem__ = partialmethod(_rearrange, "__getitem__")
    astype = partialmethod(_rearrange, "astype")
    copy = partialmethod(_rearrange, "copy")
    ravel = partialmethod(_rearrange, "ravel")
    repeat = partialmethod(_rearrange, "repeat")
    reshape = partialmethod(_rearrange, "reshape")
    squeeze = partialmethod(_rearrange, "squeeze")
    swapaxes = partialmethod(_rearrange, "swapaxes")
    take = partialmethod(_rearrange, "take")
    transpose = partialmethod(_rearrange, "transpose")
    view = partialmethod(_rearrange, "view")

    def __setitem__(self, key: Any, source: Any) -> None:
        destination = self._array[key]
        if not np.may_share_memory(destination, self._array):
            raise TraceError("only a view can be assigned to")
        self._tape.record_copy(destination, source)

    def __array_function__(self, function: Any, _: Any, arguments: tuple[Any, ...], keywords: dict[str, Any]) -> Any:
        if function is np.concatenate:
            return self._concatenate(*arguments, **keywords)
        if function is np.empty:
            return self._tape.allocate(np.empty(*arguments, **keywords))
        if function is np.zeros:
            zeros = np.empty(*arguments, **keywords, like=self)
            zeros[...] = 0
            return zeros
        if function not in (np.empty_like, *VIEW_FUNCTIONS) or arguments[0] is not self:
            raise TraceError(f"{function.__name__} cannot be traced")
        result = function(self._array, *arguments[1:], **keywords)
        if function is np.empty_like:
            return self._tape.allocate(result)
        views = [TracedArray(self._tape, view, self) for view in flatten(result)]
        return views if isinstance(result, list) else views[0]

    def _concatenate(self, parts: Sequence[Any], axis: int = 0) -> Any:
        result = self._tape.allocate(np.concatenate(unwrap(parts), axis))
        ends = np.cumsum([part.shape[axis] for part in parts[:-1]], dtype=int)
        for destination, part in zip(np.split(result, ends, axis), parts, strict=True):
            self._tape.record_copy(unwrap(destination), part)
        return result


def unwrap(x: Any) -> Any:
    """`x` with real arrays in place of traced ones, also inside tuples and lists."""
    if type(x) in (tuple, list):
        return type(x)(map(unwrap, x))
    return x._array if isinstance(x, TracedArray) else x


def call_opaque(function: Callable[..., Any], *arguments: Any) -> Any:
    """Calls `function` on real arrays, even during a trace. It is for runtimes and for users' code."""
    tape = _find_tape(arguments)
    return tape.record_opaque(function, *arguments) if tape else function(*arguments)


def copy_array(destination: Array, source: Array) -> None:
    """Without broadcasting."""
    if source.shape != destination.shape:
        raise TraceError(f"shape {source.shape} was {destination.shape} in the recording")
    destination[...] = source


def intercept_traced_calls(dispatcher: Any) -> None:
    """numba calls this private method only for argument types that are new to it, so other calls cost no more."""
    compile_for_arguments = dispatcher._compile_for_args

    def get_function(*arguments: Any) -> Any:
        tape = _find_tape(arguments)
        return partial(tape.record_kernel, dispatcher) if tape else compile_for_arguments(*arguments)

    dispatcher._compile_for_args = get_function


def _find_tape(arguments: Any) -> Tape | None:
    return next((x._tape for x in flatten(arguments) if isinstance(x, TracedArray)), None)


def flatten(x: Any) -> Iterator[Any]:
    if isinstance(x, tuple | list):
        for item in x:
            yield from flatten(item)
    else:
        yield x

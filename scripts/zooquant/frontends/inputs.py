"""Format-independent resolution of static input shapes."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import onnx_ir as ir

from zooquant import sizes
from zooquant.config.source import ModelSource
from zooquant.data.signature import Array
from zooquant.errors import ZooError, format_suggestion
from zooquant.ir.annotations import annotate, get_source_parameters
from zooquant.ir.builder import Builder
from zooquant.ir.graph import get_name, get_static_shape

DeclaredShape = Sequence[int | None] | None
"""A shape as declared in a model file. None is a dynamic dimension, or an unknown rank."""


class _InputProbe(ModelSource):
    """Makes `input_shapes` abort the front end once the inputs are known."""


class _InputsFound(BaseException):
    """Carries the declared inputs. A BaseException, so that the front ends' error handlers do not catch it."""


def read_declared_inputs(
    read: Callable[[ModelSource], object], source: ModelSource
) -> tuple[Mapping[str, DeclaredShape], bool]:
    """Returns the declared input shapes and whether they are channels-last. Operators need not be supported."""
    try:
        read(_InputProbe.model_construct(**dict(source)))
    except _InputsFound as answer:
        return answer.args[0], answer.args[1]
    raise ZooError(f"{source.model}: has no inputs to configure")


def resolve_input_shapes(
    declared: Mapping[str, DeclaredShape], source: ModelSource, channels_last: bool = False
) -> dict[str, tuple[int, ...]]:
    if isinstance(source, _InputProbe):
        raise _InputsFound(declared, channels_last)
    for key in (*source.shapes, *source.listed_names, *source.constants):
        if key not in declared:
            raise ZooError(f"the model has no input '{key}'{format_suggestion(key, declared)}")
    order = source.listed_names or list(declared)
    if source.input_count not in (None, len(declared)) or len(set(order)) != len(declared):
        raise ZooError(
            f"the table gives {source.input_count} inputs, but the model has {len(declared)}: {', '.join(declared)}"
        )
    listed = dict(zip(order, source.listed_shapes, strict=False))
    shapes = {}
    for key, dims in declared.items():
        if key in source.shapes:
            shapes[key] = source.shapes[key]
            if dims is not None and len(dims) != len(shapes[key]):
                raise ZooError(f"'shapes' gives {list(shapes[key])} for input '{key}', which is {format_shape(dims)}")
        elif key in listed:
            shapes[key] = _resolve_listed_shape(key, dims, listed[key], channels_last)
        elif key in source.constants and is_dynamic(dims):
            shapes[key] = create_constant(source, key).shape
        elif is_dynamic(dims):
            raise ZooError(
                f"input '{key}' is {format_shape(dims)}: give its shape, as in 'shapes: {{{key}: [1, ...]}}'"
            )
        else:
            shapes[key] = tuple(1 if length is None else length for length in dims or ())
        sizes.check_tensor_size(f"input '{key}'", shapes[key])
    return shapes


def create_constant(
    source: ModelSource, key: str, dtype: Any = np.float64, shape: Sequence[int] | None = None
) -> Array:
    """The entry `key` of `constants`, broadcast to the input's `shape`."""
    try:
        values = np.array(source.constants[key], np.float64)
        values = values if shape is None else np.broadcast_to(values, shape)
    except ValueError, TypeError:
        expected = "numbers" if shape is None else f"a number or an array of shape {list(shape)}"
        raise ZooError(f"constants: input '{key}' needs {expected}, not {source.constants[key]}") from None
    with np.errstate(invalid="ignore"):
        constant = values.astype(dtype, order="C")
    if constant.dtype.kind != "f" and not np.array_equal(constant, values):
        raise ZooError(f"constants: {source.constants[key]} does not fit input '{key}', which is {constant.dtype}")
    return constant


def add_input(builder: Builder, source: ModelSource, key: str, dtype: Any, shape: Sequence[int]) -> ir.Value:
    """A graph input, or its entry in `constants`, with which the front end can resolve branches and loops."""
    if key not in source.constants:
        return builder.add_input(key, dtype, shape)
    return builder.assign_name(builder.constant(create_constant(source, key, dtype, shape)), key)


def fold_constant_inputs(graph: ir.Graph, source: ModelSource) -> None:
    """Applies the `constants` that the front end has left as inputs."""
    if not (inputs := [value for value in graph.inputs if value.name in source.constants]):
        return
    builder = Builder(graph)
    for value in inputs:
        assert value.dtype
        builder.scope = get_name(value)
        constant = builder.constant(
            create_constant(source, builder.scope, value.dtype.numpy(), get_static_shape(value))
        )
        if parameters := get_source_parameters(value):
            annotate(constant, parameters)
        value.replace_all_uses_with(constant)
        graph.inputs.remove(value)
    for node in list(graph):
        builder.infer_and_fold(node)


def is_dynamic(dims: DeclaredShape) -> bool:
    """Whether the shape must be configured. A dynamic batch dimension defaults to 1."""
    return dims is None or None in dims[1:]


def _resolve_listed_shape(
    key: str, dims: DeclaredShape, listed: tuple[int, ...], channels_last: bool
) -> tuple[int, ...]:
    """Converts a model table's shape to the model's layout. A mismatch would scramble the data, so it raises."""
    shape = tuple(listed[axis] for axis in (0, 3, 1, 2)) if len(listed) == 4 and not channels_last else listed
    if dims is not None and (
        len(dims) != len(shape) or any(a not in (None, b) for a, b in zip(dims, shape, strict=True))
    ):
        hint = "; a table's shapes are NHWC" if len(listed) == 4 else ""
        raise ZooError(f"the table gives shape {list(listed)} for input '{key}', which is {format_shape(dims)}{hint}")
    return shape


def format_shape(dims: DeclaredShape) -> str:
    return "of unknown shape" if dims is None else f"[{', '.join('?' if n is None else str(n) for n in dims)}]"

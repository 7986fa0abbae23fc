"""The plugin API, for the files under a model's `plugins:`. See docs/plugins.md."""

import json
from collections.abc import Callable, Iterable, Mapping
from typing import Any, Literal

import numpy as np
import onnx_ir as ir

from zooquant.config.source import FORMATS
from zooquant.errors import ZooError, format_suggestion
from zooquant.ir.builder import Builder, Operand
from zooquant.ir.graph import get_static_shape, is_float
from zooquant.ir.operators.custom import CUSTOM, CustomAttributes
from zooquant.ir.plugin_files import ACTIVE_PLUGINS, LOADING, CustomOperator, Function, Plugin, load_plugin

OVERWRITE_MODES = ("none", "forward", "backward")


def converter[Declared: Function](format: str, *op_types: str) -> Callable[[Declared], Declared]:
    """Convert these operators of a format with `function(builder, *inputs, **attributes)`."""
    if format not in FORMATS.values():
        raise ZooError(f"unknown format '{format}'{format_suggestion(str(format), FORMATS.values())}")
    if not op_types:
        raise ZooError("converter needs a format and an operator type")
    return _make_decorator(lambda plugin, function: plugin.converters[format].update(dict.fromkeys(op_types, function)))


def operator[Declared: Function](
    operation_name: str, *, shape: Function | None = None, elementwise: bool = False
) -> Callable[[Declared], Declared]:
    """Define a custom operator by its float kernel, `function(*arrays, **param)`.

    `shape(*shapes, **param)` gives its output's shape; by default that is its first input's.
    """

    def add(plugin: Plugin, kernel: Function) -> None:
        if operation_name in plugin.operators:
            raise ZooError(f"the operator '{operation_name}' is defined twice")
        plugin.operators[operation_name] = CustomOperator(kernel, shape and plugin.wrap_errors(shape), elementwise)

    return _make_decorator(add)


def integer_kernel[Declared: Function](operation_name: str) -> Callable[[Declared], Declared]:
    """Give an operator of this file its integer form, `function(context, *arrays, **param)`."""

    def add(plugin: Plugin, kernel: Function) -> None:
        if operation_name not in plugin.operators:
            raise ZooError(f"define the operator '{operation_name}' before its integer kernel")
        plugin.operators[operation_name].integer = kernel

    return _make_decorator(add)


def metric[Declared: Function](name: str, *, higher_is_better: bool = True) -> Callable[[Declared], Declared]:
    """Offer `function(outputs, label)`, the score of one sample, as `evaluation.metric`."""
    return _make_decorator(lambda plugin, function: plugin.metrics.update({name: (function, higher_is_better)}))


def add_custom_op(
    builder: Builder,
    *inputs: Operand,
    operation_name: str,
    param: Mapping[str, Any] | None = None,
    tpu: bool = False,
    do_quant: bool = False,
    threshold_overwrite: Literal["none", "forward", "backward"] = "none",
) -> ir.Value | list[ir.Value]:
    """Add a node of an operator that one of the model's plugins defines. The defaults are CVITEK's."""
    plugins_by_operator = {key: plugin for plugin in ACTIVE_PLUGINS.get() for key in plugin.operators}
    if operation_name not in plugins_by_operator:
        hint = format_suggestion(operation_name, plugins_by_operator)
        raise ZooError(f"no plugin of this model defines '{operation_name}'{hint}")
    if threshold_overwrite not in OVERWRITE_MODES:
        raise ZooError(f"threshold_overwrite must be one of {', '.join(OVERWRITE_MODES)}, not '{threshold_overwrite}'")
    plugin = plugins_by_operator[operation_name]
    text = json.dumps(dict(param or {}), default=lambda x: np.asarray(x).tolist())
    attrs = CustomAttributes(
        plugin.path, plugin.digest, operation_name, text, int(tpu), int(do_quant), threshold_overwrite
    )
    values = [x if x is None or isinstance(x, ir.Value) else builder.constant(x) for x in inputs]
    float_flags = [is_float(value) for value in values]
    if attrs.operator.elementwise and float_flags != [True]:
        raise ZooError("an elementwise operator takes one float input")
    if attrs.operator.integer and float_flags != sorted(float_flags, reverse=True):
        raise ZooError("an operator with an integer kernel takes its float inputs before all others")
    outputs = builder.ops(CUSTOM, len(attrs.infer_shapes(list(map(get_static_shape, values)))), *values, **vars(attrs))
    return outputs[0] if len(outputs) == 1 else outputs


def load_metrics(paths: Iterable[str]) -> dict[str, tuple[Function, bool]]:
    return {name: definition for path in paths for name, definition in load_plugin(path).metrics.items()}


def _make_decorator[Declared: Function](add: Callable[[Plugin, Function], None]) -> Callable[[Declared], Declared]:
    def declare(function: Declared) -> Declared:
        if plugin := LOADING.get(None):  # else the file was merely imported, say by its own tests
            add(plugin, plugin.wrap_errors(function))
        return function

    return declare

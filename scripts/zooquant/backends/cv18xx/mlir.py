"""A graph as the text of a Top-dialect module, and its weights."""

import json
import re
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import onnx_ir as ir

from zooquant.backends.cv18xx.bfloat16 import MASK_THRESHOLD, MAX_VALUE
from zooquant.backends.cv18xx.top_dialect import EMITTERS, Signed, TopOperation, get_relu_limit
from zooquant.data.signature import Array, Tensors
from zooquant.ir.graph import describe, get_constant, get_name, get_static_shape, is_constant, is_float
from zooquant.simulator.model import Layer

WEIGHT_FILE = "weights.npz"


def describe_unsupported_nodes(graph: ir.Graph, layers: Sequence[Layer]) -> str | None:
    """The reason why no module can be written, or None."""
    unsupported = [describe(layer.node) for layer in layers if len(_emit_layer(layer)) != len(layer.outputs)]
    unsupported += [f"'{v.name}'" for v in (*graph.inputs, *graph.outputs) if is_constant(v) or not _is_static_float(v)]
    more = f" and {len(unsupported) - 3} more" if len(unsupported) > 3 else ""
    return f"no .mlir is written, since it cannot hold {', '.join(unsupported[:3])}{more}" if unsupported else None


class MlirModule:
    def __init__(
        self, graph: ir.Graph, layers: Sequence[Layer], names: Mapping[str, str], inputs: Mapping[str, dict[str, Any]]
    ) -> None:
        """`inputs` holds the attributes of each `top.Input`. Every layer must have an emitter."""
        self.weights: Tensors = {}
        self._used_names, self._lines = set(names.values()), ['%0 = "top.None"() : () -> none loc(unknown)']
        self._ssa_values: dict[ir.Value | None, tuple[str, str]] = {None: ("%0", "none")}
        arguments = [
            (f"%arg{index}", _format_type(get_static_shape(value))) for index, value in enumerate(graph.inputs)
        ]
        for value, argument in zip(graph.inputs, arguments, strict=True):
            op_attributes = inputs.get(get_name(value), {})
            self._ssa_values[value] = self._add_operation(
                "Input", [argument], op_attributes, get_static_shape(value), names[get_name(value)]
            )
        has_masks = any(
            is_float(x) and np.any(np.asarray(get_constant(x)) < -MASK_THRESHOLD) for x in graph.initializers.values()
        )
        for layer in layers:
            for op, y in zip(_emit_layer(layer), layer.outputs, strict=True):
                operands = list(map(self._get_operand, op.operands))
                if has_masks and op.name == "Softmax":  # the chip's exp table extrapolates wrongly for mask values
                    bounds = {"min": -float(MASK_THRESHOLD), "max": float(MAX_VALUE)}
                    operands = [
                        self._add_operation(
                            "Clip", operands, bounds, get_static_shape(y), self._create_unique_name("unmasked")
                        )
                    ]
                self._ssa_values[y] = self._add_operation(
                    op.name, operands, op.attributes, get_static_shape(y), names[get_name(y)]
                )
        results, types = map(", ".join, zip(*(self._ssa_values[value] for value in graph.outputs), strict=True))
        header = {"chip": "ALL", "platform": "ONNX", "state": "TOP_F32", "top_run_mode": "STATIC"}
        header = {f"module.{key}": text for key, text in (header | {"weight_file": WEIGHT_FILE}).items()}
        signature = ", ".join(f"{key}: {tensor_type} loc(unknown)" for key, tensor_type in arguments)
        body = "".join(f"    {line}\n" for line in (*self._lines, f"return {results} : {types}"))
        self.text = f"module @model attributes {_format_attribute(header)} {{\n"
        self.text += f"  func.func @main({signature}) -> ({types}) {{\n{body}  }}\n}}\n"

    def _get_operand(self, x: ir.Value | Array | None) -> tuple[str, str]:
        array = x if isinstance(x, np.ndarray) else get_constant(x)
        if array is None:
            assert not isinstance(x, np.ndarray)
            return self._ssa_values[x]
        key = self._create_unique_name("weight")
        self.weights[key] = np.ascontiguousarray(array, np.float32).clip(-MAX_VALUE, MAX_VALUE)
        return self._add_operation("Weight", [], {}, self.weights[key].shape, key)

    def _create_unique_name(self, stem: str) -> str:
        key = f"{stem}{len(self._lines)}"
        while key in self._used_names:
            key += "_"
        return key

    def _add_operation(
        self,
        op: str,
        operands: list[tuple[str, str]],
        op_attributes: dict[str, Any],
        shape: Sequence[int] | None,
        key: str,
    ) -> tuple[str, str]:
        result, keys, types = f"%{len(self._lines)}", *(", ".join(x[field] for x in operands) for field in (0, 1))
        call = f'"top.{op}"({keys}){f" {_format_attribute(op_attributes)}" if op_attributes else ""}'
        self._lines.append(f'{result} = {call} : ({types}) -> {_format_type(shape)} loc("{key}")')
        return result, _format_type(shape)


def _emit_layer(layer: Layer) -> list[TopOperation]:
    node = layer.node
    if node.op_type not in EMITTERS or not all(
        _is_static_float(v) for v in (*node.inputs, *node.outputs) if v and not is_constant(v)
    ):
        return []
    fused = {"do_relu": True, "relu_limit": get_relu_limit(layer.activation)} if layer.activation else {}
    return [op._replace(attributes=op.attributes | fused) for op in EMITTERS[node.op_type](node)]


def _is_static_float(value: ir.Value) -> bool:
    return is_float(value) and all(get_static_shape(value) or [0])


def _format_type(shape: Sequence[int] | None) -> str:
    return f"tensor<{''.join(f'{length}x' for length in shape or ())}f32>"


def _format_attribute(value: Any) -> str:
    match value:
        case bool():
            return json.dumps(value)
        case int():
            return f"{value} : {'si32' if isinstance(value, Signed) else 'i64'}"
        case float():
            return f"{value:.17e} : f64"
        case str():
            escaped = re.sub(rb"[^\w .-]", lambda match: b"\\%02X" % match[0][0], value.encode())
            return f'"{escaped.decode()}"'
        case dict():
            keys = (key if re.fullmatch(r"[a-z][\w.]*", key, re.ASCII) else _format_attribute(key) for key in value)
            return (
                "{"
                + ", ".join(f"{key} = {_format_attribute(x)}" for key, x in zip(keys, value.values(), strict=True))
                + "}"
            )
        case None:
            return "unit"
    return "[" + ", ".join(map(_format_attribute, value)) + "]"

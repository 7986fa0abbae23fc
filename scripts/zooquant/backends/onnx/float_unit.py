"""Float layers, computed by the kernels that onnxruntime selects for them in the exported file."""

import math

import numpy as np
import onnx_ir as ir

from zooquant.backends.onnx.coverage import has_fused_function, is_8_bit, runs_in_float
from zooquant.backends.onnx.exact_writer import ExactWriter
from zooquant.backends.onnx.kernels import FLOAT_FORMULAS, create_float_arithmetic
from zooquant.data.signature import Array
from zooquant.ir.builder import Builder
from zooquant.ir.graph import create_graph, get_constant, get_name, get_rank, get_static_shape
from zooquant.ir.runner import Stage, has_python_kernel
from zooquant.ir.session import Session
from zooquant.ir.table import QuantizationParameters
from zooquant.ir.traits import LOOKUP_TABLE_ACTIVATIONS
from zooquant.simulator.conversions import enumerate_values
from zooquant.simulator.float_unit import FloatUnit
from zooquant.simulator.kernels.elementwise import look_up
from zooquant.simulator.kernels.staging import to_channels_last
from zooquant.simulator.operators.tables import build_lookup_table
from zooquant.simulator.registry import Kernel, KernelContext

MAX_VECTOR_LENGTH = 16  # float32 lanes


class OnnxFloatUnit(FloatUnit):
    def create_runner(self, node: ir.Node) -> Stage:
        if has_python_kernel(node):
            return super().create_runner(node)
        return Session([node], [value.name for value in node.outputs if value.name], optimize=True)

    def create_quantized_kernel(self, context: KernelContext) -> Kernel | None:
        if not runs_in_float(context):
            return None
        op_type = context.node.op_type
        if op_type in LOOKUP_TABLE_ACTIVATIONS and is_8_bit(context):
            return build_lookup_table(context)  # the same results, sooner
        if op_type in FLOAT_FORMULAS and not has_fused_function(context):
            return create_float_arithmetic(context)
        size = math.prod(get_static_shape(context.node.inputs[0]) or [1])
        # The elements after onnxruntime's last full vector may take another code path, which can round differently.
        if op_type in LOOKUP_TABLE_ACTIVATIONS and size % MAX_VECTOR_LENGTH == 0:
            (table,) = _create_session_kernel(context, any_shape=True)(enumerate_values(context.inputs[0]))
            return lambda x, *_: look_up(table, x)
        return _create_session_kernel(context)


def _create_session_kernel(context: KernelContext, any_shape: bool = False) -> Kernel:
    """Runs the nodes that the file has for this layer. With `any_shape`, static input shapes are not enforced."""
    # onnxruntime transposes a convolution's result several times as fast as NumPy.
    is_channels_last = context.node.op_type == "ReduceMean" and get_rank(context.node.inputs[0]) == 4
    builder = Builder(create_graph(), map(get_name, filter(None, (context.node, context.activation))))
    inputs: list[ir.Value | None] = []
    for index, value in enumerate(context.node.inputs):
        if value is None or index in context.constants:
            inputs.append(None)
        elif (constant := get_constant(value)) is not None:
            inputs.append(builder.constant(constant))
        elif index < len(context.inputs):
            parameters = context.inputs[index]
            integers = ir.val(f"input{index}", ir.DataType.from_numpy(np.dtype(parameters.dtype)))
            if is_channels_last:
                integers = builder.op("Transpose", integers, perm=[0, 3, 1, 2])
            integers.shape = None if any_shape else value.shape
            inputs.append(builder.op("DequantizeLinear", integers, *_to_operands(parameters)))
        else:
            inputs.append(ir.Value(name=f"input{index}", type=value.type, shape=value.shape))
    parameters_left = iter(context.outputs)
    outputs = [
        builder.op("QuantizeLinear", y, *_to_operands(next(parameters_left))) if y.dtype == ir.DataType.FLOAT else y
        for y in ExactWriter(builder).write_layer(context, inputs)
    ]
    session = Session(list(builder.graph), list(map(get_name, outputs)), optimize=True)

    def run(x: Array, *others: Array | None) -> list[Array]:
        arrays = to_channels_last(x) if is_channels_last else x, *others
        return list(session({f"input{index}": np.asarray(array) for index, array in enumerate(arrays)}).values())

    return run


def _to_operands(parameters: QuantizationParameters) -> tuple[Array, Array]:
    return np.array(parameters.scale, np.float32), np.array(parameters.zero_point, parameters.dtype)

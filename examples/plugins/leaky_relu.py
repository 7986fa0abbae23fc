"""ONNX's LeakyRelu as a custom operator. Being elementwise, it runs in integers as a table."""

import numpy as np

from zooquant.plugins import add_custom_op, converter, operator


@operator("leaky_relu", elementwise=True)
def leaky_relu(x, negative_slope):
    return np.where(x < 0, x * negative_slope, x)


@converter("onnx", "LeakyRelu")
def convert_leaky_relu(builder, x, alpha=0.01):
    return add_custom_op(
        builder,
        x,
        operation_name="leaky_relu",
        param={"negative_slope": alpha},
        tpu=True,
        do_quant=True,
        threshold_overwrite="backward",
    )

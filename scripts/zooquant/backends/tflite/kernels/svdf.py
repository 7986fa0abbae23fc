"""LiteRT's SVDF with 8-bit inputs. Like LiteRT, it clamps to the output type and ignores the fused Relu."""

import numpy as np

from zooquant.backends.tflite.kernels.recurrent_loops import allocate_scratch, pack_product, pack_rescaling, run_svdf
from zooquant.data.signature import Array
from zooquant.simulator.registry import Kernel, KernelContext, register_integer_operator


@register_integer_operator("ByteSvdf", operand_count=2)
def create_svdf_kernel(context: KernelContext) -> Kernel:
    (x, memory), output = context.inputs, context.output
    features, time_weights, bias = (context.constants[index] for index in (2, 3, 4))
    unit_count, memory_scale = len(bias.values), np.float32(memory.scale)
    if features.values.shape[0] != len(time_weights.values):
        raise ValueError("its feature weights and time weights differ in their filter count")
    feature_factor = np.float32(x.scale) * features.scale / memory_scale
    feature_product = pack_product(features.values, 0, x.zero_point, feature_factor)
    unit_weights = np.array(time_weights.values, np.int16, order="C").reshape(unit_count, -1)
    time_factor = memory_scale * time_weights.scale / np.float32(output.scale)
    time_product = unit_weights.ravel(), pack_rescaling(unit_weights, bias.values, memory.zero_point, time_factor)

    def run(values: Array, stored: Array, *_: Array) -> list[Array]:
        if values.shape[1:] != features.values.shape[1:] or stored.shape != (len(values), time_weights.values.size):
            raise ValueError(f"input {list(values.shape)} or memory {list(stored.shape)} does not fit its weights")
        values, stored = (each if each.flags.c_contiguous else each.copy() for each in (values, stored))
        y, next_memory = np.empty((len(values), unit_count), np.int8, like=values), np.empty_like(stored)
        run_svdf(
            y, next_memory, values, stored, allocate_scratch(max(features.values.shape), y), feature_product,
            time_product, time_weights.values.shape[1], memory.zero_point, output.zero_point,
        )  # fmt: skip
        return [y, next_memory]

    return run

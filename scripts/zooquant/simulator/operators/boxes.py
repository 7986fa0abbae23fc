"""Box operators, for targets that define a box format. The arithmetic is that of NNAPI's CPU kernels."""

from collections.abc import Callable
from functools import lru_cache

import numpy as np

from zooquant.data.signature import Array
from zooquant.ir import operators
from zooquant.ir.operators.regions import iter_bilinear_taps, run_roi_pooling
from zooquant.ir.table import QuantizationParameters
from zooquant.simulator.conversions import create_requantizer, saturate
from zooquant.simulator.fixedpoint import round_half_away
from zooquant.simulator.registry import FixedFormats, Kernel, KernelContext, register_integer_operator

F32 = np.float32
WEIGHT_STEP = F32(1) / F32(255)
SECOND_INPUT, SECOND_INPUT_AND_OUTPUT = FixedFormats({1: "boxes"}), FixedFormats({1: "boxes"}, {1: "boxes"})


@register_integer_operator(
    "BoxProposals", operand_count=4, keeps_scale=True, formats=FixedFormats({2: "anchors", 3: "boxes"}, {1: "boxes"})
)
@register_integer_operator(
    "BoxTransform", operand_count=3, formats=FixedFormats({0: "boxes", 2: "boxes"}, {0: "boxes"})
)
@register_integer_operator("SoftNms", operand_count=2, keeps_scale=True, formats=SECOND_INPUT_AND_OUTPUT)
@register_integer_operator("HeatmapPeaks", operand_count=2, formats=SECOND_INPUT_AND_OUTPUT)
def build_float_fallback(context: KernelContext) -> Kernel:
    """Dequantize, compute in float32 and quantize. Index tensors are the last inputs and outputs, and pass through."""
    kernel, attrs = operators.OPERATORS[context.node.op_type].kernel, context.attributes
    assert kernel

    def run(*inputs: Array) -> list[Array]:
        results = kernel(
            *map(QuantizationParameters.dequantize, context.inputs, inputs, strict=False),
            *inputs[len(context.inputs) :],
            **attrs,
        )
        results = results if isinstance(results, tuple) else (results,)
        return [*map(_quantize_output, results, context.outputs, strict=False), *results[len(context.outputs) :]]

    return run


@register_integer_operator("RegionAlign", operand_count=2, formats=SECOND_INPUT)
def roi_align(context: KernelContext) -> Kernel:
    """Each bilinear weight is rounded to a multiple of 1/255 separately, so the four need not sum to 1."""
    (x, corners), y, attrs = context.inputs, context.output, context.attributes
    method = context.get_rescaling(wide=x.bits > 8)

    @lru_cache(64)
    def build_averager(samples: int) -> Callable[[Array], Array]:
        factor = method.encode((F32(x.scale) * WEIGHT_STEP / F32(y.scale) / F32(samples),), 1)
        return lambda sums: saturate(method.function(sums, *factor), y)

    def run(features: Array, boxes: Array, images: Array) -> Array:
        results = np.empty((len(boxes), features.shape[1], *attrs["size"]), y.dtype)
        for box, (values, weights) in enumerate(
            iter_bilinear_taps(features, corners.dequantize(boxes), images, **attrs)
        ):
            integer_weights = round_half_away(weights / WEIGHT_STEP).astype(np.int64)
            sums = (values * integer_weights).sum(-1) - x.zero_point * integer_weights.sum(-1)
            results[box] = build_averager(integer_weights.shape[-1] // 4)(sums)
        return results

    return run


@register_integer_operator("RegionMax", operand_count=2, keeps_scale=True, formats=SECOND_INPUT)
def roi_pooling(context: KernelContext) -> Kernel:
    (x, corners), attrs = context.inputs, context.attributes
    convert = create_requantizer(x, context.output, context.target)
    return lambda features, boxes, images: convert(
        run_roi_pooling(features, corners.dequantize(boxes), images, fill=x.zero_point, **attrs)
    )


def _quantize_output(real: Array, quant: QuantizationParameters) -> Array:
    """Adds the zero point before rounding, which changes the result for ties."""
    return saturate(round_half_away(real / F32(quant.scale) + quant.zero_point) - quant.zero_point, quant)

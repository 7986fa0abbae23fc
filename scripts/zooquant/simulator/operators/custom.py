"""The integer kernels of plugin operators."""

from functools import partial

import onnx_ir as ir

from zooquant.data.signature import Array
from zooquant.errors import ZooError
from zooquant.ir.graph import get_attributes
from zooquant.ir.operators.custom import CUSTOM, CustomAttributes
from zooquant.simulator.conversions import enumerate_values, quantize
from zooquant.simulator.kernels.elementwise import look_up
from zooquant.simulator.registry import Kernel, KernelContext, register_integer_operator
from zooquant.simulator.tracing import call_opaque


def _has_integer_kernel(node: ir.Node) -> bool:
    """Lookup tables exist only on the NPU; on the host, the plugin must provide an integer kernel."""
    attrs = CustomAttributes(**get_attributes(node))
    return bool(attrs.do_quant and (attrs.operator.integer or (attrs.tpu and attrs.operator.elementwise)))


@register_integer_operator(CUSTOM, operand_count=None, accepts=_has_integer_kernel)
def custom(context: KernelContext) -> Kernel:
    attrs, x = CustomAttributes(**context.attributes), context.inputs[0]
    kernel, keywords = attrs.operator.integer, attrs.keywords
    if kernel is None:
        all_inputs = x.dequantize(enumerate_values(x))
        (results,) = attrs.check_outputs(attrs.operator.kernel(all_inputs.copy(), **keywords), [all_inputs])
        table = quantize(results, context.output, context.target)
        return lambda values: look_up(table, values)

    def run(*inputs: Array | None) -> list[Array]:
        copies = (None if x is None else x.copy() for x in inputs)
        results = attrs.check_outputs(kernel(context, *copies, **keywords), inputs)
        if any(y.dtype.kind not in "iu" for y in results):
            raise ZooError(f"{attrs.plugin}: the integer kernel of '{attrs.operation_name}' must return integers")
        return [
            y.astype("int64").clip(*quant.limits).astype(quant.dtype)
            for y, quant in zip(results, context.outputs, strict=True)
        ]

    return partial(call_opaque, run)

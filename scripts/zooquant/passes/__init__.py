"""The target-independent graph passes, and the pipeline that runs after every front end."""

from collections.abc import Sequence

import onnx_ir as ir
from onnx_ir.passes.common import RemoveUnusedNodesPass

from zooquant.ir.annotations import is_quantized
from zooquant.ir.graph import IR_VERSION
from zooquant.passes.activation_fusion import fuse_activation
from zooquant.passes.affine_folding import convert_batch_norm, convert_div_to_mul, fold_affine, normalize_gemm
from zooquant.passes.canonicalization import fold_pad, merge_transposes, split_sum, unflatten_softmax
from zooquant.passes.control_flow import InlineControlFlowPass
from zooquant.passes.einsum import convert_einsum
from zooquant.passes.identity_elimination import remove_identity, remove_neutral_operand
from zooquant.passes.keras_fusion import fuse_keras_dense, fuse_keras_layer_norm
from zooquant.passes.layer_norm_fusion import fuse_layer_norm
from zooquant.passes.layout_propagation import LayoutPropagationPass
from zooquant.passes.recurrent import UnrollRecurrentLayersPass
from zooquant.passes.rewrite import RewritePass
from zooquant.passes.state_precision import MarkAccumulatedStatePass
from zooquant.passes.token_axes import FindTokenAxesPass
from zooquant.passes.unrolling import ShareUnrolledWeightsPass

PIPELINE = (
    InlineControlFlowPass(),
    RemoveUnusedNodesPass(),
    # Transposes are not merged yet: the tensors between them have the source's names.
    RewritePass(remove_identity, remove_neutral_operand, unflatten_softmax, convert_einsum),
    # Fusion precedes folding, which would change the constants in its patterns.
    RewritePass(fuse_layer_norm, fuse_keras_layer_norm, fuse_keras_dense, fuse_activation),
    # Before the layout changes, while a MatMul's scale and bias still have its layout.
    RewritePass(normalize_gemm, fold_affine),
    LayoutPropagationPass(),
    RewritePass(remove_identity, merge_transposes),
    RewritePass(normalize_gemm, fold_affine, convert_batch_norm, convert_div_to_mul, fold_pad, split_sum),
    # Last, since it adds Identity nodes that must stay.
    UnrollRecurrentLayersPass(),
    ShareUnrolledWeightsPass(),
    MarkAccumulatedStatePass(),
    FindTokenAxesPass(),
)


def simplify(graph: ir.Graph, passes: Sequence[ir.passes.PassBase] = PIPELINE) -> None:
    """Run `passes` in place. A quantized graph gets layout propagation only: the others change its arithmetic."""
    drop_unused(graph)
    pipeline = ir.passes.Sequential(*[LayoutPropagationPass()] if is_quantized(graph) else passes)
    try:
        pipeline(ir.Model(graph, ir_version=IR_VERSION))
    except ir.passes.PassError as error:
        cause = error.__cause__ or error  # callers handle the original type, such as ZooError
        cause.add_note(str(error))
        raise cause from cause.__cause__
    drop_unused(graph)


def drop_unused(graph: ir.Graph) -> None:
    RemoveUnusedNodesPass()(ir.Model(graph, ir_version=IR_VERSION))

"""Paddle inference programs: protobuf from versions 1 and 2, and JSON from version 3.

Converters use the operator names and operands of version 3; `legacy` maps older operators to them.
"""

from pathlib import Path

from zooquant.config.source import ModelSource
from zooquant.errors import ARGUMENT_ERRORS, ZooError, log_cause
from zooquant.frontends import ImportedModel
from zooquant.frontends.conversion import SourceNode, convert_nodes
from zooquant.frontends.inputs import resolve_input_shapes
from zooquant.frontends.node_passes import convert_to_ssa, drop_hint_attributes, prune_nodes
from zooquant.frontends.paddle import arithmetic, data_movement, detection, layers, spatial, tensors  # noqa: F401
from zooquant.frontends.paddle.json_program import read_json
from zooquant.frontends.paddle.legacy import register_legacy_names
from zooquant.frontends.paddle.operands import OPERATORS
from zooquant.frontends.paddle.parameters import read_parameters
from zooquant.frontends.paddle.protobuf_program import read_protobuf
from zooquant.ir.builder import Builder
from zooquant.ir.graph import create_graph

__all__ = ["OPERATORS", "read"]

register_legacy_names(OPERATORS)

HINTS = {
    "data_format", "exhaustive_search", "fix_seed", "force_cpu", "force_fp32_output", "fuse_brelu_threshold",
    "infer_flags", "inplace", "is_test", "mkldnn_data_type", "momentum", "onednn_data_type", "out_threshold",
    "overwrite", "place", "place_type", "seed", "sparse", "stop_gradient", "struct_name", "trainable_statistics",
    "use_addto", "use_cudnn", "use_global_stats", "use_mkldnn", "use_onednn", "use_quantizer", "with_quant_attr",
    "workspace_size_MB", "x_data_format", "y_data_format",
}  # fmt: skip
"""Attributes that only affect training or select an implementation."""


def read(source: ModelSource) -> ImportedModel:
    deserialize = read_json if source.model.lower().endswith(".json") else read_protobuf
    try:
        program = deserialize(Path(source.model).read_bytes())
    except ARGUMENT_ERRORS as error:  # a field is absent, or has another type
        log_cause(source.model, error)
        raise ZooError(f"invalid Paddle program: {error!r}") from error
    outputs = list(dict.fromkeys(source.outputs or program.outputs))
    initial_names = [*program.inputs, *program.parameters]
    nodes = prune_nodes(convert_to_ssa(program.nodes, initial_names), outputs, initial_names)
    used = {*outputs, *(key for node in nodes for key in node.inputs)}
    builder = Builder(create_graph(), [*initial_names, *(key for node in nodes for key in node.outputs)])
    declared = {key: variable.shape for key, variable in program.inputs.items() if key in used or not source.outputs}
    shapes = resolve_input_shapes(declared, source)
    values = {key: builder.add_input(key, program.inputs[key].dtype, shape) for key, shape in shapes.items()}
    for key, array in read_parameters(Path(str(source.get_weights_path())), program.parameters).items():
        if key in used:
            values[key] = builder.assign_name(builder.constant(array), key)
    convert_nodes(builder, map(_drop_hints, nodes), OPERATORS, values)
    builder.graph.outputs.extend(values[key] for key in outputs)
    return ImportedModel(builder.graph)


def _drop_hints(node: SourceNode) -> SourceNode:
    def is_hint(key: str) -> bool:
        return (
            key in HINTS or key.startswith(("op_", "Scale_")) or (key.startswith("fuse") and not node.attributes[key])
        )

    return drop_hint_attributes(node, OPERATORS, is_hint)

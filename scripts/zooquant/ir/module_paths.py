"""The path of the source framework's module that computes each tensor, such as `blocks.0.attn.qkv`."""

import re

import onnx_ir as ir

MODULE_KEY = "zooquant.module"
"""In a value's `metadata_props`, which outlive the rewrites that replace its node."""
NAME_SCOPES_KEY = "pkg.torch.onnx.name_scopes"


def annotate_module_paths(graph: ir.Graph) -> None:
    for node in graph:
        if path := _read_module_path(node):
            for value in node.outputs:
                value.metadata_props[MODULE_KEY] = path


def get_module_path(value: ir.Value) -> str | None:
    return value.metadata_props.get(MODULE_KEY)


def _read_module_path(node: ir.Node) -> str:
    """PyTorch records `['', 'blocks', 'blocks.0', 'conv2d']`; its older exporter the name `/blocks/blocks.0/Conv`."""
    if scopes := re.findall(r"'([^']*)'", node.metadata_props.get(NAME_SCOPES_KEY, ""))[:-1]:
        return str(scopes[-1])
    name = node.name or ""
    parts: list[str] = []
    for scope in name.split("/")[1:-1] if name.startswith("/") else ():
        if parts and scope.startswith(f"{parts[-1]}."):  # an item of a container repeats the container's name
            parts.pop()
        parts.append(scope)
    return ".".join(parts)

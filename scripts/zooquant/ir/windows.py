"""The geometry of convolutions and pools. In the IR their padding is always explicit."""

from dataclasses import dataclass
from typing import Self

import onnx_ir as ir

from zooquant.errors import ZooError
from zooquant.ir import traits
from zooquant.ir.graph import describe, get_attributes, get_input, get_static_shape


@dataclass(frozen=True)
class Window:
    kernel: tuple[int, ...]
    strides: tuple[int, ...]
    dilations: tuple[int, ...]
    begins: tuple[int, ...]
    ends: tuple[int, ...]

    @classmethod
    def from_node(cls, node: ir.Node) -> Self:
        attrs = get_attributes(node)
        kernel = tuple(attrs.get("kernel_shape") or (get_static_shape(get_input(node, 1)) or ())[2:])
        spatial_rank = len(kernel)
        strides, dilations = (tuple(attrs.get(key) or (1,) * spatial_rank) for key in ("strides", "dilations"))
        pads = tuple(attrs.get("pads") or (0,) * 2 * spatial_rank)
        if (
            min((*kernel, *strides, *dilations), default=1) < 1
            or not len(strides) == len(dilations) == len(pads) / 2 == spatial_rank
        ):
            raise ZooError(f"{describe(node)}: its kernel, strides, dilations and pads are inconsistent")
        return cls(kernel, strides, dilations, pads[:spatial_rank], pads[spatial_rank:])

    @property
    def spans(self) -> tuple[int, ...]:
        return tuple((size - 1) * dilation + 1 for size, dilation in zip(self.kernel, self.dilations, strict=True))

    def get_padded_shape(self, lengths: tuple[int, ...]) -> tuple[int, ...]:
        return tuple(map(sum, zip(self.begins, lengths, self.ends, strict=True)))

    def get_output_shape(self, lengths: tuple[int, ...]) -> tuple[int, ...]:
        axes = zip(self.get_padded_shape(lengths), self.spans, self.strides, strict=True)
        return tuple(max((length - span) // stride + 1, 0) for length, span, stride in axes)


def has_explicit_padding(node: ir.Node) -> bool:
    attrs = get_attributes(node)
    return attrs.get("auto_pad", "NOTSET") == "NOTSET" and not attrs.get("ceil_mode") and "output_shape" not in attrs


def make_padding_explicit(node: ir.Node) -> list[int] | None:
    """Turn `auto_pad`, `ceil_mode` and `output_shape` into pads, where the input's size is known.

    An AveragePool counts declared padding but not the overhang of `ceil_mode`. If it has both, the
    declared padding is returned, and the caller inserts it as a Pad node.
    """
    if node.op_type not in traits.WINDOWED or has_explicit_padding(node):
        return None
    x, window, attrs = node.inputs[0], Window.from_node(node), get_attributes(node)
    if x is None or x.shape is None or not window.kernel or not ir.Shape(x.shape[2:]).is_static():
        return None
    lengths, mode = ir.Shape(x.shape[2:]).numpy(), attrs.get("auto_pad", "NOTSET")
    begins, ends, overhangs = list(window.begins), list(window.ends), [0] * len(lengths)
    for axis, (length, span, stride) in enumerate(zip(lengths, window.spans, window.strides, strict=True)):
        total = None
        if node.op_type == "ConvTranspose" and ("output_shape" in attrs or mode.startswith("SAME")):
            output_length = attrs["output_shape"][axis - len(lengths)] if "output_shape" in attrs else length * stride
            total = (length - 1) * stride + span + attrs.get("output_padding", [0] * len(lengths))[axis] - output_length
            if total < 0:
                return None
        elif mode.startswith("SAME"):
            total = max((-(-length // stride) - 1) * stride + span - length, 0)
        if total is not None:
            begins[axis] = total // 2 if mode == "SAME_UPPER" else total - total // 2
            ends[axis] = total - begins[axis]
        elif attrs.get("ceil_mode"):
            last_start = -(-(begins[axis] + length + ends[axis] - span) // stride) * stride
            if last_start < begins[axis] + length:  # no window starts in the padding
                overhangs[axis] = last_start + span - (begins[axis] + length + ends[axis])
    outer_pads = None
    if any(overhangs) and attrs.get("count_include_pad"):
        outer_pads = [0, 0, *begins, 0, 0, *ends] if any(begins + ends) else None
        begins, ends = [0] * len(lengths), [0] * len(lengths)
        node.attributes.pop("count_include_pad")
    for key in ("auto_pad", "ceil_mode", "output_shape"):
        node.attributes.pop(key, None)
    node.attributes["pads"] = ir.AttrInt64s("pads", [*begins, *map(sum, zip(ends, overhangs, strict=True))])
    return outer_pads

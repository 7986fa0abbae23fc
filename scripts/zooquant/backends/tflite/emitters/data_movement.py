"""Operators that move elements to positions which do not depend on the data."""

import numpy as np
from ai_edge_litert.schema_py_generated import MirrorPadMode

from zooquant.backends.tflite.builder import UnsupportedError, make_indices
from zooquant.backends.tflite.emitters.context import EmitContext, register_emitter
from zooquant.backends.tflite.flatbuffer import Operator, Tensor
from zooquant.backends.tflite.kernels.layers import is_builtin_bilinear
from zooquant.backends.tflite.layout import NHWC, View
from zooquant.data.signature import Array
from zooquant.ir import traits
from zooquant.ir.graph import get_static_shape
from zooquant.simulator.operators.resize import compute_source_coordinates, has_fixed_coordinates


@register_emitter(*traits.RESHAPES)
def emit_reshape(context: EmitContext) -> View:
    return context.get_view(0).reshape(context.builder, context.output_shape)


@register_emitter("Transpose")
def emit_transpose(context: EmitContext) -> View:
    view = context.get_view(0)
    return view.transpose(context.attributes.get("perm") or range(len(view.order))[::-1])


@register_emitter("DepthToSpace", "SpaceToDepth")
def emit_block_rearrangement(context: EmitContext) -> View:
    """A transpose covers the CRD mode, and the runtimes and types that lack the builtin operator."""
    view, size = context.get_view(0), context.attributes["blocksize"]
    batch, channels, height, width = view.shape
    name = "SPACE_TO_DEPTH" if context.node.op_type == "SpaceToDepth" else "DEPTH_TO_SPACE"
    is_crd = context.attributes.get("mode") == "CRD" and channels > size**2  # one output channel has one order
    if view.order == NHWC and not is_crd and context.builder.supports(name, view.tensor.dtype):
        return context.add(name, [view.tensor], NHWC, blockSize=size)
    if name == "SPACE_TO_DEPTH":
        shape, permutation = [batch, channels, height // size, size, width // size, size], [0, 3, 5, 1, 2, 4]
    elif is_crd:
        shape, permutation = [batch, channels // size**2, size, size, height, width], [0, 1, 4, 2, 5, 3]
    else:
        shape, permutation = [batch, size, size, channels // size**2, height, width], [0, 3, 4, 1, 5, 2]
    return view.reshape(context.builder, shape).transpose(permutation).reshape(context.builder, context.output_shape)


@register_emitter("Concat")
def emit_concatenation(context: EmitContext) -> View:
    order = context.choose_order(len(context.node.inputs))
    parts = [context.read(index, order) for index in range(len(context.node.inputs))]
    return View(context.builder.concatenate(parts, order.index(context.attributes["axis"] % len(order))), order)


@register_emitter("Split")
def emit_split(context: EmitContext) -> list[View]:
    view = context.get_view(0)
    x, position = view.tensor, view.order.index(context.attributes.get("axis", 0) % len(view.order))
    shapes = [tuple((get_static_shape(y) or ())[axis] for axis in view.order) for y in context.node.outputs]
    lengths = [shape[position] for shape in shapes]
    if context.builder.supports("SPLIT_V", x.dtype):
        inputs, outputs = [x, make_indices(lengths), make_indices(position)], [Tensor(s, x.type) for s in shapes]
        parts = context.builder.add_operator(Operator("SPLIT_V", inputs, outputs, {"numSplits": len(shapes)}))
    else:
        stops = np.cumsum(lengths).tolist()
        parts = [context.builder.slice(x, {position: range(b - n, b)}) for n, b in zip(lengths, stops, strict=True)]
    return [View(part, view.order) for part in parts]


@register_emitter("Slice")
def emit_slice(context: EmitContext) -> View:
    view, starts, ends = context.get_view(0), context.require_parameter(1), context.require_parameter(2)
    axes, steps, ranges = context.get_parameter(3), context.get_parameter(4), {}
    for index, (start, end) in enumerate(zip(starts.tolist(), ends.tolist(), strict=True)):
        position = view.order.index((index if axes is None else axes[index]) % len(view.order))
        length, step = view.tensor.shape[position], 1 if steps is None else int(steps[index])
        ranges[position] = range(length)[max(start, -length) : end : step]
    return View(context.builder.slice(view.tensor, ranges), view.order)


@register_emitter("Pad")
def emit_pad(context: EmitContext) -> View:
    view, fill, axes = context.get_view(0), context.get_parameter(2), context.get_parameter(3)
    rank, mode = len(view.order), context.attributes.get("mode", "constant")
    pads = np.zeros((rank, 2), np.int64)
    pads[slice(None) if axes is None else axes] = context.require_parameter(1).reshape(2, -1).T
    stored_pads = pads[list(view.order)]
    if mode == "constant":
        stored_fill = None if fill is None or context.kernel else fill.item()
        widths = {position: (begin, end) for position, (begin, end) in enumerate(stored_pads.tolist())}
        return View(context.builder.pad(view.tensor, widths, stored_fill), view.order)
    fits = pads.min() >= 0 and (pads.max(1) < view.shape).all()
    if mode == "reflect" and fits and context.builder.supports("MIRROR_PAD", view.tensor.dtype):
        return context.add(
            "MIRROR_PAD", [view.tensor, make_indices(stored_pads)], view.order, mode=MirrorPadMode.REFLECT
        )
    kept = [
        np.arange(-min(begin, 0), length + min(end, 0)) for length, (begin, end) in zip(view.shape, pads, strict=True)
    ]
    return _gather_axes(context, view, {axis: np.pad(kept[axis], pads[axis].clip(0), mode) for axis in range(rank)})


@register_emitter("Tile", "Expand")
def emit_tile(context: EmitContext) -> View:
    order, shape = context.choose_order(1), context.output_shape
    view = View(context.read(0, order), order)
    if view.shape != shape and context.builder.supports("TILE", view.tensor.dtype):
        multiples = make_indices([shape[axis] // view.shape[axis] for axis in order])
        return context.add("TILE", [view.tensor, multiples], order)
    return _gather_axes(context, view, {axis: np.arange(n) % view.shape[axis] for axis, n in enumerate(shape)})


@register_emitter("Resize")
def emit_resize(context: EmitContext) -> View:
    view, attributes = context.get_view(0), context.attributes
    if not has_fixed_coordinates(context.node):
        raise UnsupportedError("no builtin operator has this interpolation")
    size = make_indices(context.output_shape[2:])
    if attributes.get("mode", "nearest") != "nearest":
        if not is_builtin_bilinear(context.node):
            raise UnsupportedError("RESIZE_BILINEAR has other coordinates")
        mode = attributes.get("coordinate_transformation_mode", "half_pixel")
        options = {"alignCorners": mode == "align_corners", "halfPixelCenters": mode.endswith("half_pixel")}
        return context.add("RESIZE_BILINEAR", [context.read(0, NHWC), size], NHWC, **options)
    sources = {axis: source.astype(np.int64) for axis, source in compute_source_coordinates(context.node).items()}
    if len(view.order) == len(NHWC) and sources and min(sources) > 1:
        for is_aligned, is_half_pixel in ((False, False), (False, True), (True, False)):
            lengths = {axis: (view.shape[axis], context.output_shape[axis]) for axis in (2, 3)}
            builtin = {axis: compute_nearest_indices(*lengths[axis], is_aligned, is_half_pixel) for axis in lengths}
            if all(np.array_equal(builtin[axis], sources.get(axis, np.arange(view.shape[axis]))) for axis in lengths):
                options = {"alignCorners": is_aligned, "halfPixelCenters": is_half_pixel}
                return context.add("RESIZE_NEAREST_NEIGHBOR", [context.read(0, NHWC), size], NHWC, **options)
    return _gather_axes(context, view, sources)


def compute_nearest_indices(input_length: int, output_length: int, is_aligned: bool, is_half_pixel: bool) -> Array:
    """The input indices of RESIZE_NEAREST_NEIGHBOR along one axis."""
    inset = is_aligned and output_length > 1
    ratio = np.float32(input_length - inset) / np.float32(output_length - inset)
    positions = (np.arange(output_length, dtype=np.float32) + np.float32(is_half_pixel / 2)) * ratio
    return np.asarray(np.floor(positions.astype(np.float64) + is_aligned / 2).clip(0, input_length - 1), np.int64)


def _gather_axes(context: EmitContext, view: View, sources: dict[int, Array]) -> View:
    x = view.tensor
    for axis, indices in sources.items():
        if not np.array_equal(indices, np.arange(view.shape[axis])):
            x = context.builder.gather(x, make_indices(indices), view.order.index(axis))
    return View(x, view.order)

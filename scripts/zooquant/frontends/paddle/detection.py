"""Prior boxes, box decoding and non-maximum suppression."""

from collections.abc import Sequence

import numpy as np
import onnx_ir as ir

from zooquant.errors import ZooError
from zooquant.frontends.conversion import SourceNode
from zooquant.frontends.nchw_ops import build_prior_boxes, get_shape, reshape
from zooquant.frontends.paddle.operands import OPERATORS, check_attributes
from zooquant.ir.builder import Builder
from zooquant.ir.graph import get_rank


@OPERATORS.register("prior_box", "density_prior_box")
def convert_prior_box(
    builder: Builder,
    x: ir.Value,
    image: ir.Value,
    *,
    variances: list[float],
    min_sizes: Sequence[float] = (),
    max_sizes: Sequence[float] = (),
    aspect_ratios: Sequence[float] = (),
    flip: bool = True,
    min_max_aspect_ratios_order: bool = False,
    fixed_sizes: Sequence[float] = (),
    fixed_ratios: Sequence[float] = (),
    densities: Sequence[int] = (),
    clip: bool = True,
    step_w: float = 0.0,
    step_h: float = 0.0,
    offset: float = 0.5,
    flatten_to_2d: bool = False,
) -> list[ir.Value]:
    return build_prior_boxes(
        builder,
        x,
        get_shape(image)[2:],
        min_size=min_sizes,
        max_size=max_sizes,
        aspect_ratio=aspect_ratios,
        flip=flip,
        order=["MIN", "MAX", "COM"] if min_max_aspect_ratios_order else ["MIN", "COM", "MAX"],
        fixed_size=fixed_sizes,
        fixed_ratio=fixed_ratios,
        density=densities,
        variance=variances,
        clip=clip,
        step=[step_h, step_w],
        offset=offset,
        flatten_to_2d=flatten_to_2d,
    )


@OPERATORS.register("box_coder")
def convert_box_coder(
    builder: Builder,
    priors: ir.Value,
    variances: ir.Value | None,
    offsets: ir.Value,
    *,
    code_type: str,
    box_normalized: bool = True,
    axis: int = 0,
    variance: Sequence[float] = (),
) -> ir.Value:
    """Only decoding is supported. `axis` is the axis of `offsets` along which the priors are broadcast."""
    check_attributes(code_type=(code_type, "decode_center_size"))
    shape = [-1, 1, 4] if axis else [-1, 4]
    factors = reshape(builder, variances, shape) if variances else np.array(variance or 1, np.float32)
    return builder.op("DecodeBoxes", offsets, reshape(builder, priors, shape), factors, extra=int(not box_normalized))


@OPERATORS.register("yolo_box")
def convert_yolo_box(
    builder: Builder,
    x: ir.Value,
    image: ir.Value,
    *,
    anchors: list[int],
    class_num: int,
    conf_thresh: float,
    downsample_ratio: int,
    clip_bbox: bool = True,
    scale_x_y: float = 1.0,
    iou_aware: bool = False,
    iou_aware_factor: float = 0.5,
) -> list[ir.Value]:
    check_attributes(iou_aware=(iou_aware, False))
    if get_shape(x)[1] != len(anchors) // 2 * (5 + class_num):
        raise ZooError(f"{get_shape(x)[1]} channels do not fit {len(anchors) // 2} anchors of {class_num} classes")
    attributes = {"stride": downsample_ratio, "stretch": scale_x_y, "threshold": conf_thresh, "clip": clip_bbox}
    return builder.ops("YoloBox", 2, x, image, anchors=anchors, **attributes)


@OPERATORS.register("multiclass_nms", "multiclass_nms2", "multiclass_nms3", "matrix_nms")
def convert_nms(
    builder: Builder,
    boxes: ir.Value,
    scores: ir.Value,
    counts: ir.Value | None = None,
    *,
    node: SourceNode,
    score_threshold: float,
    nms_top_k: int,
    keep_top_k: int,
    background_label: int = 0,
    normalized: bool = True,
    nms_threshold: float = 0.3,
    nms_eta: float = 1.0,
    post_threshold: float = 0.0,
    use_gaussian: bool = False,
    gaussian_sigma: float = 2.0,
) -> list[ir.Value]:
    if counts or get_rank(scores) != 3:
        raise ZooError("requires boxes shared by all classes, and scores of shape [batch, classes, boxes]")
    attributes = {"score_threshold": score_threshold, "top_k": nms_top_k, "keep_top_k": keep_top_k}
    attributes |= {"background": background_label, "extra": int(not normalized)}
    if node.op_type == "matrix_nms":
        sigma = gaussian_sigma if use_gaussian else None
        return builder.ops("MatrixNms", 3, boxes, scores, post_threshold=post_threshold, sigma=sigma, **attributes)
    attributes |= {"nms_threshold": nms_threshold, "eta": nms_eta, "lone_marker": node.op_type == "multiclass_nms"}
    return builder.ops("MulticlassNms", 3, boxes, scores, **attributes)

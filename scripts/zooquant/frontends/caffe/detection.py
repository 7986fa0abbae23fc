"""The layers of the SSD and MobileNet-YOLO forks."""

import math
from typing import Any

import numpy as np
import onnx_ir as ir

from zooquant.errors import ZooError
from zooquant.frontends.caffe.common import OPERATORS, as_list, parse_enum
from zooquant.frontends.nchw_ops import build_prior_boxes, get_shape, reshape
from zooquant.ir.builder import Builder


@OPERATORS.register("PriorBox")
def convert_prior_box(
    builder: Builder,
    x: ir.Value,
    image: ir.Value | None = None,
    *,
    min_size: Any = None,
    max_size: Any = None,
    aspect_ratio: Any = None,
    flip: bool = True,
    clip: bool = False,
    variance: Any = None,
    img_size: int = 0,
    img_h: int = 0,
    img_w: int = 0,
    step: float = 0,
    step_h: float = 0,
    step_w: float = 0,
    offset: float = 0.5,
    fixed_size: Any = None,
    fixed_ratio: Any = None,
    density: Any = None,
    order: Any = None,
) -> ir.Value:
    """Returns a plane of boxes and a plane of variances. The last four fields are from Anakin."""
    size = (img_h or img_size, img_w or img_size)
    if image is None and not all(size):
        raise ZooError("requires the image as a second bottom, or 'img_size'")
    planes = build_prior_boxes(
        builder,
        x,
        size if image is None or all(size) else get_shape(image)[2:],
        min_size=[float(int(length)) for length in as_list(min_size)],  # Caffe truncates these
        max_size=[float(int(length)) for length in as_list(max_size)],
        aspect_ratio=_to_floats(aspect_ratio),
        fixed_size=_to_floats(fixed_size),
        fixed_ratio=_to_floats(fixed_ratio),
        density=_to_floats(density),
        variance=_to_floats(variance),
        step=_to_floats([step_h or step, step_w or step]),
        order=as_list(order),
        offset=float(offset),
        flip=flip,
        clip=clip,
    )
    return builder.op("Concat", *(reshape(builder, plane, [1, 1, -1]) for plane in planes), axis=1)


@OPERATORS.register("DetectionOutput")
def convert_detection_output(
    builder: Builder,
    offsets: ir.Value,
    scores: ir.Value,
    priors: ir.Value,
    *unused_bottoms: ir.Value,
    num_classes: int,
    share_location: bool = True,
    background_label_id: int = 0,
    nms_param: dict[str, Any] | None = None,
    code_type: str = "CORNER",
    keep_top_k: int = -1,
    variance_encoded_in_target: bool = False,
    confidence_threshold: float = -math.inf,
    clip: bool = False,
    save_output_param: Any = None,
    visualize: bool = False,
    visualize_threshold: float = 0,
    save_file: str = "",
) -> ir.Value:
    """The last four fields and a fourth bottom only control visualization and saving, and are ignored."""
    count, nms = math.prod(get_shape(priors)) // 8, {"nms_threshold": 0.3, "top_k": -1, "eta": 1} | (nms_param or {})
    for key in list(nms)[3:]:
        raise ZooError(f"unsupported attribute '{key}'")
    for value, values_per_prior in ((offsets, 4 if share_location else 4 * num_classes), (scores, num_classes)):
        if math.prod(get_shape(value)[1:]) != count * values_per_prior:
            raise ZooError(
                f"'{value.name}' is {list(get_shape(value))}, but {count} priors need {values_per_prior} values each"
            )
    return builder.op(
        "DetectionOutput",
        offsets,
        scores,
        priors,
        classes=num_classes,
        code_type=parse_enum("code_type", code_type, "CORNER", "CENTER_SIZE", "CORNER_SIZE", first=1),
        scaled=variance_encoded_in_target,
        clip=clip,
        background=background_label_id,
        score_threshold=float(confidence_threshold),
        top_k=nms["top_k"],
        keep_top_k=keep_top_k,
        nms_threshold=float(nms["nms_threshold"]),
        eta=float(nms["eta"]),
    )


@OPERATORS.register("Yolov3DetectionOutput")
def convert_yolov3_detection_output(
    builder: Builder,
    *heads: ir.Value,
    biases: Any,
    mask: Any,
    anchors_scale: Any,
    num_classes: int = 20,
    num_box: int = 3,
    mask_group_num: int = 2,
    confidence_threshold: float = 0.01,
    nms_threshold: float = 0.45,
) -> ir.Value:
    if not len(heads) == mask_group_num <= len(as_list(anchors_scale)) or len(as_list(mask)) != len(heads) * num_box:
        raise ZooError(f"'mask', 'mask_group_num' and 'anchors_scale' do not fit its {len(heads)} bottoms")
    if any(get_shape(head)[1] != num_box * (5 + num_classes) for head in heads):
        raise ZooError(f"{num_box} boxes of {num_classes} classes need {num_box * (5 + num_classes)} channels")
    return builder.op(
        "YoloDetectionOutput",
        *heads,
        anchors=np.array(biases, float).reshape(-1, 2)[as_list(mask)].ravel().tolist(),
        strides=as_list(anchors_scale)[: len(heads)],
        score_threshold=float(confidence_threshold),
        nms_threshold=float(nms_threshold),
    )


def _to_floats(field: Any) -> list[float]:
    return list(map(float, as_list(field)))

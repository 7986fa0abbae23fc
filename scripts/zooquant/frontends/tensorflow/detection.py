"""Non-maximum suppression and box cropping."""

import numpy as np
import onnx_ir as ir

from zooquant.errors import ZooError
from zooquant.frontends.tensorflow.common import OPERATORS
from zooquant.frontends.tflite import OPERATORS as TFLITE
from zooquant.frontends.tflite.common import cast, cast_indices, get_int_list, get_shape, require_constant, to_int64
from zooquant.ir.builder import Builder

POST_PROCESS = "TFLite_Detection_PostProcess"
OPERATORS[POST_PROCESS] = TFLITE[POST_PROCESS]


@OPERATORS.register("NonMaxSuppression", "NonMaxSuppressionV2", "NonMaxSuppressionV3", "NonMaxSuppressionV4")
def convert_nms(
    builder: Builder, boxes: ir.Value, scores: ir.Value, max_count: ir.Value, max_iou: ir.Value | None = None,
    min_score: ir.Value | None = None, *, iou_threshold: float = 0.5, pad_to_max_output_size: bool = False,
) -> list[ir.Value]:  # fmt: skip
    """Returns the indices of the selected boxes, and their count."""
    rows = builder.op(
        "NonMaxSuppression",
        builder.op("Unsqueeze", boxes, to_int64([0])),
        builder.op("Unsqueeze", scores, to_int64([0, 1])),
        cast_indices(builder, max_count),
        max_iou or np.float32(iou_threshold),
        *([min_score] if min_score else []),
    )
    selected = cast(builder, builder.op("Gather", rows, to_int64(2), axis=1), np.int32)
    count = cast(builder, builder.op("Size", selected), np.int32)
    return [_pad_to_length(builder, selected, max_count) if pad_to_max_output_size else selected, count]


@OPERATORS.register("NonMaxSuppressionV5")
def convert_nms_with_scores(
    builder: Builder, boxes: ir.Value, scores: ir.Value, max_count: ir.Value, max_iou: ir.Value, min_score: ir.Value,
    sigma: ir.Value, *, pad_to_max_output_size: bool = False,
) -> list[ir.Value]:  # fmt: skip
    if require_constant(sigma).any():
        raise ZooError("unsupported soft_nms_sigma other than 0")
    selected, count = convert_nms(builder, boxes, scores, max_count, max_iou, min_score)
    results = [selected, builder.op("Gather", scores, selected)]
    return [*(_pad_to_length(builder, x, max_count) if pad_to_max_output_size else x for x in results), count]


@OPERATORS.register("CombinedNonMaxSuppression")
def convert_combined_nms(
    builder: Builder, boxes: ir.Value, scores: ir.Value, max_per_class: ir.Value, max_total: ir.Value,
    max_iou: ir.Value, min_score: ir.Value, *, pad_per_class: bool = False, clip_boxes: bool = True,
) -> list[ir.Value]:  # fmt: skip
    class_limit, rows = get_int_list(max_per_class)[0], get_int_list(max_total)[0]
    rows = min(rows, class_limit * get_shape(scores)[-1]) if pad_per_class else rows
    return builder.ops(
        "CombinedNms", 4, boxes, scores, max_iou, min_score, per_class=class_limit, rows=rows, clip=int(clip_boxes)
    )


@OPERATORS.register("CropAndResize")
def convert_crop_and_resize(
    builder: Builder, x: ir.Value, boxes: ir.Value, batch_indices: ir.Value, size: ir.Value, *,
    method: str = "bilinear", extrapolation_value: float = 0,
) -> ir.Value:  # fmt: skip
    attributes = {"size": get_int_list(size), "nearest": int(method == "nearest"), "fill": float(extrapolation_value)}
    return builder.op("CropBoxes", cast(builder, x, np.float32), boxes, batch_indices, **attributes)


def _pad_to_length(builder: Builder, x: ir.Value, length: ir.Value) -> ir.Value:
    count = get_int_list(length)[0]
    y = builder.op("Slice", builder.op("Pad", x, to_int64([0, count])), to_int64([0]), to_int64([count]))
    y.shape = ir.Shape([count])
    return y

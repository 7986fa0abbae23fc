"""Box decoding and suppression for one image, in float. A dynamic SLICE gives the result its row count."""

from typing import Any

import numpy as np

from zooquant.backends.tflite.builder import GraphBuilder, UnsupportedError, make_constant, make_indices
from zooquant.backends.tflite.emitters.context import EmitContext, register_emitter
from zooquant.backends.tflite.flatbuffer import Operator, Tensor
from zooquant.backends.tflite.layout import View

LOWEST = np.finfo(np.float32).min


@register_emitter("DecodeBoxes")
def emit_box_decoding(context: EmitContext) -> View:
    builder, offsets = context.builder, context.read(0)
    if len(context.node.inputs) > 2 and context.node.inputs[2]:
        offsets = builder.combine("MUL", offsets, context.read(2))
    return View.from_tensor(_decode_boxes(builder, offsets, context.read(1), context.attributes.get("extra", 0)))


@register_emitter("DetectionOutput", has_dynamic_outputs=True)
def emit_detection_output(context: EmitContext) -> View:
    builder, attributes = context.builder, context.attributes
    anchors, variances = context.require_parameter(2).reshape(2, -1, 4)
    offsets = context.read(0)
    if offsets.size != anchors.size:
        raise UnsupportedError("builtin operators cover one image, with boxes that all classes share")
    factors = np.ones_like(variances) if attributes["scaled"] else variances
    if attributes["code_type"] == "CORNER_SIZE":
        factors = factors * np.tile(anchors[:, 2:] - anchors[:, :2], 2)
    offsets = builder.combine("MUL", builder.reshape(offsets, anchors.shape), factors)
    if attributes["code_type"] == "CENTER_SIZE":
        boxes = _decode_boxes(builder, offsets, make_constant(anchors, "float32"), 0)
    else:
        boxes = builder.combine("ADD", offsets, anchors)
    boxes = builder.clamp(boxes, 0, 1) if attributes["clip"] else boxes
    scores = builder.transpose(builder.reshape(context.read(1), [len(anchors), attributes["classes"]]), [1, 0])
    rows, _, count = _select_boxes(builder, boxes, scores, attributes)
    rows, count = _mark_empty(builder, rows, count)
    rows = builder.pad(rows, {1: (1, 0)})  # the image index
    return View.from_tensor(_keep_rows(builder, builder.reshape(rows, [1, 1, *rows.shape]), count))


@register_emitter("MulticlassNms", has_dynamic_outputs=True)
def emit_multiclass_nms(context: EmitContext) -> list[View]:
    builder, boxes, scores = context.builder, context.read(0), context.read(1)
    if len(boxes.shape) != 3 or boxes.shape[0] != 1:
        raise UnsupportedError("builtin operators cover one image, with boxes that all classes share")
    boxes, scores = (builder.reshape(tensor, tensor.shape[1:]) for tensor in (boxes, scores))
    rows, indices, count = _select_boxes(builder, boxes, scores, context.attributes)
    kept_indices = _keep_rows(builder, builder.reshape(indices, [indices.size, 1]), count)
    if context.attributes.get("lone_marker"):  # an empty result is a single -1
        width = builder.combine("SELECT_V2", builder.combine("GREATER", count, 0), make_indices(rows.shape[1:]), 1)
        kept_rows = _keep_rows(builder, *_mark_empty(builder, rows, count), width)
    else:
        kept_rows = _keep_rows(builder, rows, count)
    return [View.from_tensor(tensor) for tensor in (kept_rows, kept_indices, count)[: len(context.node.outputs)]]


def _decode_boxes(builder: GraphBuilder, offsets: Tensor, priors: Tensor, extra: int) -> Tensor:
    (shifts, log_scales), (low, high) = (
        [builder.slice(tensor, {len(tensor.shape) - 1: half}) for half in (range(2), range(2, 4))]
        for tensor in (offsets, priors)
    )
    sizes = builder.combine("ADD", builder.combine("SUB", high, low), extra)
    half_sizes = builder.combine("MUL", sizes, 0.5)
    centers = builder.combine("ADD", builder.combine("ADD", builder.combine("MUL", shifts, sizes), low), half_sizes)
    radii = builder.combine("MUL", builder.combine("EXP", log_scales), half_sizes)
    corners = [
        builder.combine("SUB", centers, radii),
        builder.combine("SUB", builder.combine("ADD", centers, radii), extra),
    ]
    return builder.concatenate(corners, len(centers.shape) - 1)


def _select_boxes(
    builder: GraphBuilder, boxes: Tensor, scores: Tensor, attributes: dict[str, Any]
) -> tuple[Tensor, Tensor, Tensor]:
    """Rows of `label, score, box` by label and descending score, the index of each box, and how many are valid."""
    labels = [label for label in range(scores.shape[0]) if label != attributes["background"]]
    if attributes.get("eta", 1) != 1 or attributes.get("extra") or not labels:
        raise UnsupportedError("the builtin suppression has a fixed threshold, and exclusive coordinates")
    candidate_count = _limit_count(attributes["top_k"], scores.shape[1])
    class_capacity = _limit_count(attributes["keep_top_k"], candidate_count)
    ranked_scores, ranked_indices = builder.select_top_k(
        builder.gather(scores, make_indices(labels), 0), candidate_count
    )
    # The builtin suppression orders equal scores arbitrarily, so it gets their ranks instead.
    is_candidate = builder.combine("GREATER", ranked_scores, attributes["score_threshold"])
    priorities = builder.combine(
        "SELECT_V2", is_candidate, make_constant(np.arange(candidate_count, 0, -1), "float32"), 0
    )
    # It also suppresses a box whose overlap equals the threshold.
    max_iou = make_constant(min(np.nextafter(np.float32(attributes["nms_threshold"]), np.float32(2)), 1), "float32")
    selections, counts = [], []
    for row in range(len(labels)):
        indices, priority = (
            builder.reshape(builder.slice(t, {0: range(row, row + 1)}), [candidate_count])
            for t in (ranked_indices, priorities)
        )
        inputs = [
            builder.gather(boxes, indices, 0),
            priority,
            make_indices(class_capacity),
            max_iou,
            make_constant(0.5, "float32"),
        ]
        outputs = [Tensor((class_capacity,), "int32"), Tensor((), "int32")]
        selected, count = builder.add_operator(Operator("NON_MAX_SUPPRESSION_V4", inputs, outputs))
        selections.append(builder.combine("ADD", selected, row * candidate_count))
        counts.append(builder.reshape(count, [1, 1]))
    positions, class_counts = builder.concatenate(selections, 0), builder.concatenate(counts, 0)
    is_valid = builder.reshape(builder.combine("GREATER", class_counts, np.arange(class_capacity)), positions.shape)
    flat_scores, flat_indices = (builder.reshape(tensor, [tensor.size]) for tensor in (ranked_scores, ranked_indices))
    valid_scores = builder.combine("SELECT_V2", is_valid, builder.gather(flat_scores, positions, 0), LOWEST)
    best_scores, best = builder.select_top_k(valid_scores, _limit_count(attributes["keep_top_k"], positions.size))
    # Ascending positions give the order by label and score.
    is_kept = builder.combine("GREATER", best_scores, LOWEST)
    keys = builder.combine("SELECT_V2", is_kept, builder.combine("NEG", best), -positions.size)
    kept = builder.gather(positions, builder.gather(best, builder.select_top_k(keys, best.size)[1], 0), 0)
    box_indices, flat_labels = (
        builder.gather(flat_indices, kept, 0),
        make_constant(np.repeat(labels, candidate_count), "float32"),
    )
    columns = [
        builder.reshape(builder.gather(values, kept, 0), [kept.size, 1]) for values in (flat_labels, flat_scores)
    ]
    count = builder.add("SUM", [builder.convert(is_kept, "int32"), make_indices([0])], [1], "int32", keepDims=True)
    return builder.concatenate([*columns, builder.gather(boxes, box_indices, 0)], 1), box_indices, count


def _mark_empty(builder: GraphBuilder, rows: Tensor, count: Tensor) -> tuple[Tensor, Tensor]:
    """Without detections, there is one row of -1."""
    return builder.combine("SELECT_V2", builder.combine("GREATER", count, 0), rows, -1), builder.clamp(count, 1, None)


def _keep_rows(builder: GraphBuilder, rows: Tensor, count: Tensor, width: Tensor | None = None) -> Tensor:
    """The first `count` entries along the second to last axis, and the first `width` along the last."""
    parts = [make_indices(rows.shape[:-2]), count, width or make_indices(rows.shape[-1:])]
    size = builder.concatenate([part for part in parts if part.size], 0)
    shape = [*rows.shape[:-2], -1, -1 if width else rows.shape[-1]]
    return builder.add("SLICE", [rows, make_indices([0] * size.size), size], shape, rows.type)


def _limit_count(limit: int, count: int) -> int:
    return min(limit, count) if limit > 0 else count

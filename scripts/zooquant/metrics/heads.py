"""A detector's outputs as rows of `x1 y1 x2 y2 class score`, in fractions of its input."""

from collections.abc import Callable

import numpy as np

from zooquant.config.evaluation import Detection
from zooquant.data.signature import Array, Signature, Tensors
from zooquant.errors import ZooError

MIN_ERROR_WEIGHT = 1e-4  # prevents background logits from being clipped heavily


def decode_detections(outputs: Tensors, settings: Detection, signature: Signature) -> Array:
    tensors = [outputs[name].astype(np.float32) for name in settings.outputs or signature.outputs]
    image_input = signature.inputs[0]
    height, width = image_input.shape[1:3] if image_input.channels_last else image_input.shape[-2:]
    try:
        if settings.head in POST_NMS_DECODERS:
            detections = POST_NMS_DECODERS[settings.head](*tensors)
        elif settings.head == "yolov3":
            planes = [tensor[0].transpose(2, 0, 1) if image_input.channels_last else tensor[0] for tensor in tensors]
            detections = _select_best_class(*_decode_yolov3(planes, settings, width, height), settings)
        else:
            detections = _select_best_class(*PRE_NMS_DECODERS[settings.head](*tensors), settings)
    except (TypeError, ValueError, IndexError) as error:
        shapes = [list(tensor.shape) for tensor in tensors]
        raise ZooError(
            f"outputs of shapes {shapes} do not fit the detection head '{settings.head}': {error}"
        ) from error
    detections = detections[
        (detections[:, 5] > settings.score_threshold) & (detections[:, 4] != settings.background)
    ].astype(np.float64)
    if (settings.units or ("pixels" if settings.head.startswith("yolo") else "relative")) == "pixels":
        detections[:, :4] /= [width, height] * 2
    return detections if settings.head in POST_NMS_DECODERS else _apply_nms(detections, settings.nms_iou)


def compute_error_weights(outputs: Tensors, settings: Detection | None, signature: Signature) -> Tensors:
    """For a raw YOLO head, returns the weight of each value's error: its effect on high-scoring boxes.

    Nearly all its values are far negative logits, which may err by much before any score changes.
    """
    if not settings or settings.head != "yolov3":
        return {}
    output_weights, channels_last = {}, signature.inputs[0].channels_last
    for key, anchors in zip(settings.outputs or signature.outputs, settings.anchors, strict=False):
        if key not in outputs or outputs[key].ndim != 4:  # `detect` reports the mismatch
            return {}
        planes, count = np.moveaxis(outputs[key], -1, 1) if channels_last else outputs[key], len(anchors) // 2
        if not count or planes.shape[1] % count or planes.shape[1] // count < 6 or not planes.size:
            return {}
        probabilities = _apply_sigmoid(planes.reshape(len(planes), count, -1, *planes.shape[2:]))
        objectness, classes = probabilities[:, :, 4:5], probabilities[:, :, 5:]
        score = objectness * classes.max(2, keepdims=True)
        squares = [score / 4, score / 4, score, score, score * (1 - objectness), objectness * classes * (1 - classes)]
        weights = np.sqrt(np.concatenate(squares, 2) + MIN_ERROR_WEIGHT**2).reshape(planes.shape)
        output_weights[key] = np.moveaxis(weights, 1, -1) if channels_last else weights
    return output_weights


def _apply_sigmoid(x: Array) -> Array:
    return np.asarray(0.5 + 0.5 * np.tanh(x / 2))  # unlike exp, tanh cannot overflow


def _decode_yolov3(planes: list[Array], settings: Detection, width: int, height: int) -> tuple[Array, Array]:
    if len(settings.anchors) != len(planes):
        raise ValueError("'anchors' needs one list for each output")
    rows = []
    xy_scales = np.broadcast_to(settings.scale_xy, len(planes))
    for plane, anchors, xy_scale in zip(planes, settings.anchors, xy_scales, strict=True):
        grid = plane.shape[:0:-1]
        raw = plane.reshape(len(anchors) // 2, -1, *plane.shape[1:]).transpose(2, 3, 0, 1)
        row = _apply_sigmoid(raw)
        cells = np.stack(np.meshgrid(*map(np.arange, grid)), -1)[:, :, None]
        row[..., :2] = ((row[..., :2] - 0.5) * xy_scale + 0.5 + cells) / grid * [width, height]
        row[..., 2:4] = np.exp(raw[..., 2:4].clip(None, 20)) * np.reshape(anchors, (-1, 2))
        rows.append(row.reshape(-1, row.shape[-1]))
    return _decode_yolov5(np.concatenate(rows))


def _decode_yolov5(tensor: Array) -> tuple[Array, Array]:
    rows = tensor.reshape(-1, tensor.shape[-1])
    return _convert_to_corners(rows[:, :4]), rows[:, 4:5] * rows[:, 5:]


def _decode_yolov8(tensor: Array) -> tuple[Array, Array]:
    rows = tensor.reshape(tensor.shape[-2:]).T
    return _convert_to_corners(rows[:, :4]), rows[:, 4:]


def _decode_ssd(first: Array, second: Array) -> tuple[Array, Array]:
    corners, scores = (first, second) if first.shape[-1] == 4 else (second, first)
    return corners.reshape(-1, 4), scores.reshape(corners.size // 4, -1)


def _decode_detection_output(tensor: Array) -> Array:
    """Rows end in `class score x1 y1 x2 y2`. Paddle returns a single -1 if there is no detection."""
    rows = tensor.reshape(-1, tensor.shape[-1])[:, -6:] if tensor.shape[-1] > 1 else np.zeros((0, 6))
    return rows[:, [2, 3, 4, 5, 0, 1]]


def _decode_boxes(tensor: Array, labels: Array | None = None, scores: Array | None = None) -> Array:
    if labels is None or scores is None:
        return tensor.reshape(-1, 6)[:, [0, 1, 2, 3, 5, 4]]
    return np.column_stack([tensor.reshape(-1, 4), labels.ravel(), scores.ravel()])


def _decode_tflite(*tensors: Array) -> Array:
    """Converters permute the post-process operator's outputs. Corners have y first, and classes are integers."""
    count, *columns, corners = sorted(tensors, key=lambda tensor: tensor.ndim)
    labels, scores = sorted(columns, key=lambda column: ((column % 1).any(), -column.max(initial=0)))
    return _decode_boxes(corners[..., [1, 0, 3, 2]], labels, scores)[: int(count.item())]


PRE_NMS_DECODERS: dict[str, Callable[..., tuple[Array, Array]]] = {
    "yolov5": _decode_yolov5,
    "yolov8": _decode_yolov8,
    "ssd": _decode_ssd,
}
POST_NMS_DECODERS: dict[str, Callable[..., Array]] = {
    "detection_output": _decode_detection_output,
    "boxes": _decode_boxes,
    "tflite": _decode_tflite,
}


def _convert_to_corners(centred: Array) -> Array:
    return np.hstack([centred[:, :2] - centred[:, 2:] / 2, centred[:, :2] + centred[:, 2:] / 2])


def _select_best_class(corners: Array, scores: Array, settings: Detection) -> Array:
    if settings.background is not None:
        scores = np.where(np.arange(scores.shape[1]) == settings.background, -np.inf, scores)
    return np.column_stack([corners, scores.argmax(1), scores.max(1)])


def _apply_nms(detections: Array, iou: float) -> Array:
    import cv2  # lazily: the quantization job imports this module and needs no OpenCV

    kept = []
    for label in np.unique(detections[:, 4]):
        rows = detections[detections[:, 4] == label]
        sized = np.hstack([rows[:, :2], rows[:, 2:4] - rows[:, :2]])
        kept.append(rows[np.array(cv2.dnn.NMSBoxes(sized.tolist(), rows[:, 5].tolist(), 0, iou), int)])
    return np.concatenate(kept) if kept else detections

# ruff: noqa: F821
# An NNAPI test spec: a two-stage detector on a 32x32 image, small enough to follow by hand.
# The comments derive every expected value. docs/nnapi.md describes the language.

import math

nchw = BoolScalar("nchw", False)

# A 16x16 anchor in each quarter of the image. The second moves left, to overlap the first by 1/3. The third moves up,
# overlaps the first by 7/9, and is suppressed.
objectness = Input("objectness", "TENSOR_FLOAT32", "{1, 2, 2, 1}")
shifts = Input("shifts", "TENSOR_FLOAT32", "{1, 2, 2, 4}")
anchors = Parameter("anchors", "TENSOR_FLOAT32", "{1, 4}", [0, 0, 16, 16])
size = Input("size", "TENSOR_FLOAT32", "{1, 2}")
proposal_scores = Output("proposal_scores", "TENSOR_FLOAT32", "{3}")
proposals = Internal("proposals", "TENSOR_FLOAT32", "{0, 4}")  # 0 0 16 16, 8 0 24 16, 16 16 32 32
images = Internal("images", "TENSOR_INT32", "{0}")

# The features are the ramp (x + 2y) / 4, so a bin's value is that at its centre. The three means are 3/4, 1 and 9/4.
features = Input("features", "TENSOR_FLOAT32", "{1, 5, 5, 1}")
pooled = Internal("pooled", "TENSOR_FLOAT32", "{0, 2, 2, 1}")

# Class 1 scores 1 - mean / 4, and class 2 mean / 4. Class 0 is the background.
score_weights = Parameter("score_weights", "TENSOR_FLOAT32", "{3, 4}", [0] * 4 + [-1 / 16] * 4 + [1 / 16] * 4)
score_bias = Parameter("score_bias", "TENSOR_FLOAT32", "{3}", [0.5, 1, 0])
class_scores = Internal("class_scores", "TENSOR_FLOAT32", "{0, 3}")

# Class 1 moves right by half the step between two bins, which is 1/8 of its width. Class 2 shrinks by exp(-1/2).
delta_weights = Parameter("delta_weights", "TENSOR_FLOAT32", "{12, 4}", [0] * 16 + [-0.5, 0.5, 0, 0] + [0] * 28)
delta_bias = Parameter("delta_bias", "TENSOR_FLOAT32", "{12}", [0] * 10 + [-0.5, -0.5])
deltas = Internal("deltas", "TENSOR_FLOAT32", "{0, 12}")
class_boxes = Internal("class_boxes", "TENSOR_FLOAT32", "{0, 12}")
half = 8 * math.exp(-0.5)

# The second box of class 1 scores 3/4, and overlaps the first by 1/3. Each kernel lowers that score in its own way.
for name, kernel, decay in (("linear", 1, 2 / 3), ("hard", 0, 0), ("gaussian", 2, math.exp(-((1 / 3) ** 2) / 0.5))):
    found = [
        (13 / 16, [2, 0, 18, 16], 1),
        *([(3 / 4 * decay, [10, 0, 26, 16], 1)] if decay else []),
        (7 / 16, [18, 16, 32, 32], 1),  # clipped at the image's edge
        (9 / 16, [24 - half, 24 - half, 24 + half, 24 + half], 2),
    ]
    scores = Output("scores", ("TENSOR_FLOAT32", [len(found)]))
    boxes = Output("boxes", ("TENSOR_FLOAT32", [len(found), 4]))
    classes = Output("classes", ("TENSOR_INT32", [len(found)]))
    batches = Output("batches", ("TENSOR_INT32", [len(found)]))

    model = Model(name)
    model.Operation("GENERATE_PROPOSALS", objectness, shifts, anchors, size, 16.0, 16.0, -1, -1, 0.5, 4.0, nchw)
    model.To(proposal_scores, proposals, images)
    model.Operation("ROI_ALIGN", features, proposals, images, 2, 2, 8.0, 8.0, 2, 2, nchw).To(pooled)
    model.Operation("FULLY_CONNECTED", pooled, score_weights, score_bias, 0).To(class_scores)
    model.Operation("FULLY_CONNECTED", pooled, delta_weights, delta_bias, 0).To(deltas)
    model.Operation("AXIS_ALIGNED_BBOX_TRANSFORM", proposals, deltas, images, size).To(class_boxes)
    model.Operation("BOX_WITH_NMS_LIMIT", class_scores, class_boxes, images, 0.3, -1, kernel, 0.3, 0.5, 0.1)
    model.To(scores, boxes, classes, batches)

    quantized = [
        DataTypeConverter().Identify(
            {
                **dict.fromkeys([objectness, proposal_scores, class_scores, scores], (kind, 1 / 128, middle - 64)),
                **dict.fromkeys([shifts, features, pooled, deltas], (kind, 1 / 32, middle)),
                **dict.fromkeys([score_weights, delta_weights], (kind, 1 / 64, middle)),
                **dict.fromkeys([score_bias, delta_bias], ("TENSOR_INT32", 1 / 32 / 64, 0)),
                **dict.fromkeys([size, proposals, class_boxes, boxes], ("TENSOR_QUANT16_ASYMM", 0.125, 0)),
                anchors: ("TENSOR_QUANT16_SYMM", 0.125, 0),
            }
        )
        for kind, middle in (("TENSOR_QUANT8_ASYMM", 128), ("TENSOR_QUANT8_ASYMM_SIGNED", 0))
    ]
    Example(
        {
            objectness: [0.875, 0.75, 0.625, 0.5],
            shifts: [0, 0, 0, 0, -0.5, 0, 0, 0, 0, -0.875, 0, 0, 0, 0, 0, 0],
            size: [32, 32],
            features: [(x + 2 * y) / 4 for y in range(5) for x in range(5)],
            proposal_scores: [0.875, 0.75, 0.5],
            scores: [score for score, _, _ in found],
            boxes: [corner for _, box, _ in found for corner in box],
            classes: [label for _, _, label in found],
            batches: [0] * len(found),
        }
    ).AddNchw(objectness, shifts, features, pooled, nchw).AddVariations("relaxed", "float16", *quantized)

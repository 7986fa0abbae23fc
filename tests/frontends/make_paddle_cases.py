"""Exports and runs small programs with Paddle, as reference data for test_paddle.py.

Run it once with paddlepaddle 2.6, which writes paddle2.zip, and once with 3.x, which writes paddle3.zip.
"""

import sys
import tempfile
import zipfile
from pathlib import Path

import numpy as np
import paddle
import paddle.nn.functional as F
from paddle import nn
from paddle.vision import ops

MAJOR = int(paddle.__version__[0])
IMAGE, ROWS = (2, 4, 7, 6), (2, 5, 4)
UNIFORM = nn.initializer.Uniform(0.5, 1.5)
CASES = {}


def register_case(*shapes):
    return lambda function: CASES.update({function.__name__.removeprefix("build_"): (function, shapes)})


def append_legacy_op(op_type, inputs, outputs, **attributes):
    """Appends a legacy operator that no longer has a Python API."""
    helper = paddle.base.layer_helper.LayerHelper(op_type)
    results = {key: helper.create_variable_for_type_inference(dtype) for key, dtype in outputs.items()}
    helper.append_op(type=op_type, inputs=inputs, outputs=results, attrs=attributes)
    return list(results.values())


def make_parameter(*shape):
    return paddle.create_parameter(shape, "float32", default_initializer=UNIFORM)


@register_case(IMAGE)
def build_convolutions(x):
    return [
        nn.Conv2D(4, 6, 3, 2, [1, 0, 2, 1], groups=2)(x),
        nn.Conv2D(4, 4, 3, padding=2, dilation=2, groups=4)(x),
        nn.Conv2D(4, 2, (2, 3), 2, "SAME")(x),
        nn.Conv2D(6, 2, 3, padding=1, data_format="NHWC")(x),
        nn.Conv2DTranspose(4, 6, 3, 2, 1, output_padding=1, groups=2)(x),
        nn.Conv2DTranspose(4, 4, 2, 2, groups=4)(x, output_size=[15, 12]),
        nn.Conv2DTranspose(4, 2, 3, 2, "SAME")(x),
        nn.Conv1D(4, 3, 3, padding=1)(x[:, :, 0]),
        nn.Linear(6, 3)(x),
        ops.deform_conv2d(x, x.tile([1, 2, 1, 1])[:, :, 1:, 1:], make_parameter(3, 4, 2, 2), mask=x[:, :, 1:, 1:]),
    ]


@register_case(IMAGE)
def build_pools(x):
    pooled, mask = F.max_pool2d(x, 2, return_mask=True)
    return [
        F.max_pool2d(x, 3, 2, 1),
        F.max_pool2d(x, 2, 2, ceil_mode=True),
        F.max_pool2d(x, 2, 1, "SAME"),
        F.max_pool2d(x, 2, data_format="NHWC"),
        F.avg_pool2d(x, 3, 2, 1),
        F.avg_pool2d(x, 3, 2, 1, exclusive=False),
        F.avg_pool2d(x, 3, 2, ceil_mode=True),
        F.avg_pool2d(x, 3, 2, 1, ceil_mode=True, exclusive=False),
        F.avg_pool1d(x[:, 0], 2),
        *(F.adaptive_avg_pool2d(x, size) for size in (1, (1, 3), (3, 4))),
        F.adaptive_max_pool2d(x, (3, 2)),
        F.max_unpool2d(pooled, mask, 2, output_size=[7, 6]),
    ]


@register_case(IMAGE)
def build_norms(x):
    return [
        F.batch_norm(x, make_parameter(4), make_parameter(4), make_parameter(4), make_parameter(4), epsilon=0.001),
        F.batch_norm(x, make_parameter(6), make_parameter(6), make_parameter(6), make_parameter(6), data_format="NHWC"),
        F.layer_norm(x, [7, 6], make_parameter(42), make_parameter(42)),
        F.layer_norm(x, 6),
        nn.GroupNorm(2, 4, weight_attr=UNIFORM, bias_attr=UNIFORM)(x),
        F.instance_norm(x, weight=make_parameter(4), bias=make_parameter(4)),
        F.normalize(x),
        F.softmax(x, 1),
        F.log_softmax(x),
        F.dropout(x, 0.3, training=False, mode="downscale_in_infer"),
        F.dropout(x, 0.3, training=False),
    ]


@register_case(ROWS)
def build_activations(x):
    x = x * 4
    names = "relu relu6 sigmoid tanh hardswish hardsigmoid swish silu mish gelu leaky_relu elu selu softplus softsign"
    return [
        *(getattr(F, name)(x) for name in names.split()),
        *(getattr(paddle, name)(x) for name in ("abs", "exp", "floor", "ceil", "round", "sin", "cos", "erf", "square")),
        *(getattr(paddle, name)(x.abs() + 1) for name in ("sqrt", "rsqrt", "log", "log10", "reciprocal")),
        F.gelu(x, True),
        F.hardtanh(x, -1, 2),
        F.prelu(x, make_parameter(5)),
        F.prelu(x, make_parameter(1)),
        x.clip(-1, 2),
        x.clip(min=0.5),
        x**2,
        paddle.scale(x, 2, 3, bias_after_scale=False),
    ]


@register_case(ROWS, ROWS)
def build_arithmetic(a, b):
    integers = (a * 9).astype("int32")
    return [
        *(a + b, a - b, a * b, a / (b * b + 1), a.maximum(b), a.minimum(b), (a * a + 1) ** b, paddle.add_n([a, b, a])),
        *(paddle.matmul(a, b, transpose_y=True), paddle.matmul(a, b, True), paddle.bmm(a, b.transpose([0, 2, 1]))),
        *(a.mean([1, 2]), a.sum(-1, keepdim=True), a.max(1), a.min(), a.prod(2), a.mean(), a.cumsum(1)),
        *(a.argmax(1), a.argmin(-1, keepdim=True), a.argmax(), *a.topk(2, 1), a.argsort(1, descending=True)),
        *(paddle.where((a > b) & ~(a >= 1) | (b < -1), a, b), (a <= b).astype("float32"), integers == 1, integers != 2),
        *(integers.abs() // 4, integers % 4, integers * 2 + 1, paddle.einsum("bij,bkj->bik", a, b)),
    ]


@register_case(IMAGE)
def build_movement(x):
    indices, batch = paddle.assign(np.array([2, 0, 1])), paddle.shape(x)[0]
    return [
        *(x.reshape([0, -1, 6]), x.reshape([batch, 2, -1]), x.reshape(paddle.shape(x)[::-1]), x.flatten(1, 2)),
        *(x.transpose([0, 2, 3, 1]), x.unsqueeze([1, -1]), x[:, :1].squeeze([1, 2]), x[:1, :1].squeeze()),
        *(x[:, 1, 2:-1], x[:, :, ::2, 4:0:-2], x[:, batch:], x.flip([1, 3]), x.roll([1, -2], [2, 3])),
        *(*x.split(2, 1), *x.split([2, -1, 1], 2), *x[:, :2].unbind(1), *paddle.unstack(x[:, :2], 1)),
        *(paddle.concat([x, x * 2], 1), paddle.stack([x, x * 2], -1), x.tile([2, 1]), x[:, :1].expand([-1, 3, 7, 6])),
        *(x[:, :1].expand_as(x), x.gather(indices, 1), x.index_select(indices, 2), x.gather_nd(indices[1:])),
        *(F.pad(x, [1, 2, 0, 1], mode) for mode in ("constant", "reflect", "replicate")),
        *(F.pad(x, [0, 0, 1, 0, 0, 2, 1, 1], value=2.0), F.pixel_shuffle(x, 2), F.channel_shuffle(x, 2)),
        *(x + paddle.full([batch, 1, 1, 1], 2.5), x + paddle.ones_like(x), x + paddle.arange(6).astype("float32")),
        *(x[0, 0] + paddle.meshgrid(x[0, 0, :, 0], x[0, 0, 0])[1], nn.Embedding(6, 3)(x.argmax(-1))),
        paddle.static.setitem(x * 2, (slice(None), 1, slice(1, 6, 2)), 1.5),
        paddle.static.setitem(x * 2, (..., slice(2, 4)), x[..., :2]),
        x.take_along_axis(x.argmax(1, keepdim=True), 1),
    ]


@register_case(IMAGE)
def build_resizing(x):
    return [
        F.interpolate(x, scale_factor=2),
        F.interpolate(x, [10, 4]),
        F.interpolate(x, paddle.shape(x)[2:] * 2, mode="bilinear"),
        F.interpolate(x, [10, 9], mode="bilinear", align_corners=True),
        F.interpolate(x, [10, 9], mode="bilinear", align_mode=1),
        F.interpolate(x, scale_factor=1.5, mode="bilinear"),
        F.interpolate(x, [10, 9], mode="bicubic"),
        F.interpolate(x, scale_factor=2, data_format="NHWC"),
    ]


@register_case(ROWS)
def build_recurrent(x):
    y, (hidden, cell) = nn.LSTM(4, 3, 2, "bidirect")(x)
    return [y, hidden, cell, *nn.GRU(4, 3)(x), *nn.SimpleRNN(4, 3, activation="relu", time_major=True)(x)]


@register_case((2, 14, 3, 4), (2, 3, 30, 48), (2, 72, 4), (2, 3, 72))
def build_detection(head, image, offsets, scores):
    settings = {"max_sizes": [15.0], "aspect_ratios": [2.0, 3.0], "flip": True}
    priors, variances = (v.reshape([-1, 4]) for v in ops.prior_box(head, image, [9.6], **settings))
    boxes = ops.box_coder(priors, variances, offsets, "decode_center_size")
    size = paddle.assign(np.array([[60, 80], [30, 50]], "int32"))
    limits = {"score_threshold": 0.6, "nms_top_k": 20, "keep_top_k": 15, "nms_threshold": 0.6, "normalized": True}
    limits |= {"nms_eta": 0.9, "background_label": 0}
    if MAJOR == 2:
        slots = {"Out": "float32", "Index": "int32", "NmsRoisNum": "int32"}
        rows = append_legacy_op("multiclass_nms3", {"BBoxes": boxes, "Scores": scores}, slots, **limits)
    else:
        rows = paddle._C_ops.multiclass_nms3(boxes, scores, None, *limits.values())
    return [
        *(priors, variances, boxes, *rows),
        ops.prior_box(head, image, [9.0], **settings, clip=True, steps=[9.0, 8.0], min_max_aspect_ratios_order=True)[0],
        ops.box_coder(priors * 30, [0.1, 0.2, 0.3, 0.4], offsets.transpose([1, 0, 2]), "decode_center_size", False, 1),
        *ops.yolo_box(head, size, [10, 13, 16, 30], 2, 0.4, 8, scale_x_y=1.1),
        *ops.yolo_box(head, size, [10, 13, 16, 30], 2, 0.1, 8, clip_bbox=False),
        *ops.matrix_nms(boxes, scores, 0.6, 0.5, 20, 15, return_index=True),
        ops.matrix_nms(boxes * 30, scores, 0.6, 0.5, 20, 15, True, normalized=False, background_label=-1)[0],
    ]


@register_case(IMAGE, (2, 3, 20, 20))
def build_fluid(x, image):
    """Paddle 1's operators."""

    def append_op(op_type, inputs=None, **attributes):
        return append_legacy_op(op_type, {"X": x} | (inputs or {}), {"Out": "float32"}, **attributes)[0]

    dense = {"densities": [1, 3], "fixed_sizes": [8.0, 6.0], "fixed_ratios": [1.0, 2.0], "variances": [0.1] * 4}
    dense |= {"step_w": 32.0, "step_h": 9.0}  # puts some boxes outside the image, to exercise `clip`
    priors = ({"Input": x, "Image": image}, {"Boxes": "float32", "Variances": "float32"})
    boxes = paddle.concat([x[:, 0, :, :2], x[:, 0, :, :2] + 2], 2)
    limits = {"nms_top_k": -1, "keep_top_k": -1, "nms_threshold": 0.4, "normalized": False, "background_label": -1}
    nms = ({"BBoxes": boxes, "Scores": x[..., 0]}, {"Out": "float32"})
    return [
        append_op("mul", {"Y": make_parameter(42, 3)}, x_num_col_dims=2),
        append_op("matmul", {"Y": x}, transpose_Y=True, alpha=0.5),
        append_op("elementwise_add", {"Y": make_parameter(4, 7)}, axis=1),
        append_op("affine_channel", {"Scale": make_parameter(4), "Bias": make_parameter(4)}, data_layout="NCHW"),
        append_op("shuffle_channel", group=2),
        append_op("nearest_interp", scale=2.0, interp_method="nearest", align_corners=True),
        append_op("bilinear_interp", out_h=9, out_w=11, align_corners=False),
        append_legacy_op("flatten2", {"X": x}, {"Out": "float32", "XShape": "float32"}, axis=2)[0],
        append_legacy_op("lrn", {"X": x}, {"Out": "float32", "MidOut": "float32"}, n=3, alpha=0.3)[0],
        append_legacy_op("norm", {"X": x}, {"Out": "float32", "Norm": "float32"}, axis=1)[0],
        *append_legacy_op("density_prior_box", *priors, **dense),
        *append_legacy_op("density_prior_box", *priors, **dense, clip=False, flatten_to_2d=True),
        *append_legacy_op("multiclass_nms", *nms, **limits, score_threshold=0.2),
    ]


def export_case(function, shapes, directory):
    program, startup = paddle.static.Program(), paddle.static.Program()
    with paddle.static.program_guard(program, startup), paddle.utils.unique_name.guard():
        inputs = [paddle.static.data(f"x{n}", [None, *shape[1:]]) for n, shape in enumerate(shapes)]
        outputs = function(*inputs)
    executor, generator = paddle.static.Executor(), np.random.default_rng(0)
    executor.run(startup)
    prefix = f"{directory}/{function.__name__.removeprefix('build_')}"
    paddle.static.save_inference_model(prefix, inputs, list(outputs), executor, program=program)
    feeds = {f"x{n}": generator.normal(size=shape).astype("float32") for n, shape in enumerate(shapes)}
    saved, _, fetched = paddle.static.load_inference_model(prefix, executor)
    np.savez(f"{prefix}.npz", *map(np.array, executor.run(saved, feeds, fetched, return_numpy=False)), **feeds)


def read_without_callstacks(file):
    if file.suffix != ".pdmodel":
        return file.read_bytes()
    program = paddle.base.proto.framework_pb2.ProgramDesc.FromString(file.read_bytes())
    for attribute in (attribute for op in program.blocks[0].ops for attribute in op.attrs):
        if attribute.name == "op_callstack":  # contains local paths
            del attribute.strings[:]
    return program.SerializeToString()


if __name__ == "__main__":
    paddle.enable_static()
    paddle.seed(0)
    with tempfile.TemporaryDirectory() as scratch:
        for name, (function, shapes) in CASES.items():
            if name != "fluid" or MAJOR == 2:
                export_case(function, shapes, scratch)
        with zipfile.ZipFile(Path(sys.argv[0]).with_name(f"paddle{MAJOR}.zip"), "w", zipfile.ZIP_LZMA) as archive:
            for file in sorted(Path(scratch).iterdir()):
                archive.writestr(file.name, read_without_callstacks(file))

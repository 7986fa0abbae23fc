"""Writes cases.zip: small models and their TensorFlow outputs. Requires TensorFlow; the tests do not."""

import shutil
import tempfile
from pathlib import Path

import keras
import numpy as np
import tensorflow as tf

v1, raw, nn, L = tf.compat.v1, tf.raw_ops, tf.nn, keras.layers
RANDOM = np.random.default_rng(0)
IMAGE = (1, 6, 7, 4)


def make_normal(*shape):
    return RANDOM.normal(size=shape).astype("f")


def make_batch_norm_parameters(count):
    return make_normal(count), make_normal(count), make_normal(count), make_normal(count) ** 2 + 0.1


def build_convolutions(x):
    yield nn.bias_add(nn.conv2d(x, make_normal(3, 2, 4, 3), 2, "SAME"), make_normal(3))
    yield nn.conv2d(x, make_normal(2, 2, 4, 3), 1, "VALID", dilations=2)
    yield nn.conv2d(x, make_normal(3, 3, 4, 2), [1, 2], [[0, 0], [2, 0], [1, 3], [0, 0]])
    yield nn.conv2d(x, make_normal(1, 1, 2, 6), 1, "SAME")
    yield nn.depthwise_conv2d(x, make_normal(3, 3, 4, 2), [1, 2, 2, 1], "SAME")
    yield nn.conv2d_transpose(x, make_normal(3, 3, 2, 4), [1, 11, 14, 2], 2, "SAME")
    yield nn.conv2d_transpose(x, make_normal(2, 3, 2, 4), [1, 13, 15, 2], 2, "VALID")
    yield nn.conv3d(x[..., None], make_normal(2, 2, 2, 1, 2), [1, 1, 2, 1, 1], "SAME")
    yield nn.conv1d(x[0], make_normal(3, 4, 2), 2, "SAME")


def build_dilated(x):
    y = nn.relu(nn.bias_add(nn.atrous_conv2d(x, make_normal(3, 3, 4, 4), 2, "SAME"), make_normal(4)))
    y = nn.depthwise_conv2d(y, make_normal(2, 2, 4, 1), [1, 1, 1, 1], "VALID", dilations=[3, 3])
    yield nn.convolution(tf.reshape(y, [1, -1, 4]), make_normal(3, 4, 2), padding="SAME", dilations=[4])


def build_pools(x):
    yield nn.max_pool2d(x, 3, 2, "SAME")
    yield nn.max_pool2d(x, 2, 1, [[0, 0], [1, 0], [0, 1], [0, 0]])
    yield raw.MaxPoolV2(input=x, ksize=[1, 2, 3, 1], strides=[1, 1, 2, 1], padding="VALID")
    yield nn.avg_pool2d(x, 3, 2, "SAME")
    yield nn.avg_pool3d(x[..., None], 2, 2, "SAME")
    yield nn.max_pool3d(x[..., None], 2, 1, "VALID")


def build_normalization(x):
    yield v1.nn.fused_batch_norm(x, *make_batch_norm_parameters(4), is_training=False)[0]
    yield v1.nn.fused_batch_norm(x, *make_batch_norm_parameters(6), is_training=False, data_format="NCHW")[0]
    yield v1.nn.fused_batch_norm(x, make_normal(4), make_normal(4))[0]
    yield nn.batch_normalization(x, *nn.moments(x, [3], keepdims=True), make_normal(4), make_normal(4), 1e-3)
    yield nn.bias_add(x, make_normal(6), data_format="NCHW")
    yield from (nn.lrn(x), nn.lrn(x, 1, 2, 0.1, 0.75), nn.l2_normalize(x, -1), nn.softmax(x, 1), nn.log_softmax(x))


def build_resizing(x):
    for corners, centres in ((False, False), (True, False), (False, True)):
        for size in ([12, 14], [4, 9]):
            yield raw.ResizeBilinear(images=x, size=size, align_corners=corners, half_pixel_centers=centres)
            yield raw.ResizeNearestNeighbor(images=x, size=size, align_corners=corners, half_pixel_centers=centres)
    yield nn.space_to_depth(nn.depth_to_space(x, 2)[:, :, :12], 3)
    yield tf.batch_to_space(tf.space_to_batch(x, [2, 2], [[0, 0], [1, 0]]) * 2, [2, 2], [[1, 0], [0, 2]])


def build_legacy_ops(x):
    fused = {"paddings": [[0, 0], [1, 1], [2, 0], [0, 0]], "strides": [1, 1, 1, 1], "padding": "VALID"}
    yield raw.FusedPadConv2D(input=x, filter=make_normal(3, 3, 4, 2), mode="SYMMETRIC", **fused)
    yield raw.FusedResizeAndPadConv2D(input=x, size=[9, 9], filter=make_normal(3, 3, 4, 2), mode="REFLECT", **fused)
    yield tf.image.extract_patches(x[:, :, :6], [1, 2, 2, 1], [1, 2, 2, 1], [1, 1, 1, 1], "VALID")
    for mode in ("MIN_FIRST", "MIN_COMBINED", "SCALED"):
        for dtype, steps in ((tf.quint8, [0, 9, 130, 255]), (tf.qint8, [-128, -3, 50, 127])):
            stored = tf.constant(np.array(steps, dtype.as_numpy_dtype), dtype)
            yield x * raw.Dequantize(input=stored, min_range=-1.3, max_range=0.8, mode=mode)
    yield x + raw.LinSpace(start=1.0, stop=2.0, num=4)
    yield tf.gather(x, raw.ListDiff(x=[5, 2, 0], y=[2]).idx, axis=1)
    yield raw.Concat(concat_dim=3, values=[x, raw.BiasAddV1(value=x, bias=make_normal(4))])


def build_elementwise(x):
    m, positive = tf.math, tf.abs(x) + 0.5
    for function in (nn.relu6, nn.elu, nn.selu, nn.softplus, nn.softsign, nn.leaky_relu, nn.silu, nn.gelu, tf.sigmoid):
        yield function(x * 4)
    for function in (m.erf, m.erfc, m.expm1, tf.tanh, tf.exp, tf.round, tf.floor, m.ceil, tf.sign, tf.sin, tf.cos):
        yield function(x)
    yield from (function(positive) for function in (m.log, m.log1p, m.rsqrt, tf.sqrt, m.reciprocal, tf.atan))
    for function in (m.floormod, m.floordiv, m.truediv, m.squared_difference, tf.maximum, tf.minimum, tf.truncatemod):
        yield function(x, positive[..., :1])
    yield from (positive**x, tf.add_n([x, positive, -x]), m.divide_no_nan(x, tf.round(x)), tf.ones_like(x) - x)
    yield from (tf.clip_by_value(x, -0.5, 1), tf.where((x > 0) & tf.not_equal(tf.round(x), 1), x, tf.square(x)))
    yield from (tf.cast(x * 9, tf.int32) // 4, tf.cast(tf.cast(x * 9, tf.int32) % 4, tf.float32))
    yield tf.quantization.fake_quant_with_min_max_vars(x, -1.1, 2, narrow_range=True)
    yield tf.quantization.fake_quant_with_min_max_args(x)


def build_data_movement(x):
    yield from (x[:, ::-2, None, 1], x[..., 1:3], x[0, -1], tf.slice(x, [0, 1, 2, 0], [1, -1, 3, 2]))
    yield from (tf.concat(tf.split(x, 2, 3)[::-1], 1), tf.split(x, [2, -1], 2)[1], tf.stack(tf.unstack(x, axis=3), 1))
    yield from (tf.pad(x, [[0, 0], [1, 2], [2, 0], [0, 1]], mode) for mode in ("CONSTANT", "REFLECT", "SYMMETRIC"))
    yield tf.pad(x, [[0, 0], [1, 0], [0, 0], [0, 0]], constant_values=3)
    yield from (tf.tile(x, [1, 1, 2, 1]), tf.reverse(x, [1]), tf.transpose(x, [3, 1, 0, 2]), tf.squeeze(x))
    yield tf.reshape(x, [tf.shape(x)[0], -1, tf.size(x) // 42]) + tf.fill(tf.shape_n([x, x])[1][-1:], 2.0)
    yield from (tf.gather(x, [3, 0], axis=2), tf.gather_nd(x, [[0, 1], [0, 4]]), tf.broadcast_to(x, [2, 6, 7, 4]))
    yield tf.gather(x[0], tf.argmax(x[0, ..., 0], 1)[:, None], batch_dims=1)
    yield tf.one_hot(tf.argmin(x, -1, tf.int32), 4) * tf.range(4.0)


def build_reductions(x):
    for reduce in (tf.reduce_mean, tf.reduce_sum, tf.reduce_max, tf.reduce_min, tf.reduce_prod):
        yield from (reduce(x, [1, 2]), reduce(x, -1, keepdims=True))
    yield from (tf.reduce_any(x > 1, 1), tf.cumsum(x, 2, exclusive=True), *nn.top_k(x, 2))
    yield from (tf.matmul(x[0, 0], make_normal(3, 4), transpose_b=True), tf.matmul(x, x, transpose_a=True))
    yield from (tf.einsum("abcd,def->abfce", x, make_normal(4, 2, 3)), tf.einsum("abcd,abed->abce", x, x))
    yield from (tf.einsum("...d,d->...", x, make_normal(4)), tf.tensordot(x, make_normal(4, 3), 1))


def build_detection(x):
    boxes = tf.sigmoid(tf.reshape(x, [-1, 4]) * 2)
    scores = tf.sigmoid(tf.reshape(x[..., ::-1] + x, [-1, 4]) - make_normal(42, 4))
    yield tf.gather(boxes, tf.image.non_max_suppression(boxes, scores[:, 0], 30, 0.2, 0.3))
    yield from tf.image.non_max_suppression_with_scores(boxes, scores[:, 1], 5, 0.3)
    limits = {"max_output_size": 40, "iou_threshold": 0.1, "score_threshold": 0.5, "pad_to_max_output_size": True}
    indices, count = raw.NonMaxSuppressionV4(boxes=boxes, scores=scores[:, 2], **limits)
    yield from (indices, indices[:count], tf.boolean_mask(boxes, scores[:, 0] > 0.5))
    yield from tf.image.combined_non_max_suppression(boxes[None, :, None] * 1.2, scores[None], 4, 12, 0.3, 0.4)
    yield from tf.image.combined_non_max_suppression(boxes[None, :, None], scores[None], 9, 50, 0.1, 0.8, True, False)
    for method, size in (("bilinear", [3, 4]), ("nearest", [1, 5])):
        yield tf.image.crop_and_resize(x, boxes[:5] * 1.3, [0] * 5, size, method, 2)


def build_audio(x):
    wave = tf.reshape(x, [-1, 1])
    power = raw.AudioSpectrogram(input=wave, window_size=100, stride=30, magnitude_squared=True)
    yield from (power, raw.AudioSpectrogram(input=tf.reshape(x, [-1, 2]), window_size=32, stride=20))
    yield raw.Mfcc(spectrogram=power, sample_rate=16000, filterbank_channel_count=12, dct_coefficient_count=7)
    yield raw.Mfcc(spectrogram=power, sample_rate=8000)
    spectrum = tf.signal.stft(wave[:, 0], 48, 16, 64)
    yield from (tf.abs(spectrum), tf.math.real(spectrum), tf.math.imag(spectrum))


def build_control(x):
    training = v1.placeholder_with_default(False, [], "training")
    weight = make_normal(4, 4)
    yield tf.cond(training, lambda: nn.dropout(x, 0.5), lambda: tf.cond(~training, lambda: x * 2, lambda: x))
    yield x + tf.cond(training, lambda: tf.constant(1.0), lambda: tf.constant(2.0))
    yield tf.map_fn(lambda image: tf.image.resize(image, [3, 3]), x)
    yield tf.scan(lambda state, row: tf.tanh(state @ weight + row), x[0], tf.zeros([7, 4]))
    yield tf.map_fn(lambda row: tf.map_fn(lambda cell: cell - tf.reduce_max(row), row), x[0, :2, :3])


def build_control_v1(x):
    v1.disable_control_flow_v2()
    yield from build_control(x)
    v1.enable_control_flow_v2()


def save_frozen_graph(build, directory):
    directory.mkdir()
    with tf.Graph().as_default() as graph, v1.Session() as session:
        x, sample = v1.placeholder(tf.float32, IMAGE, "x"), make_normal(*IMAGE)
        outputs = {f"y{index}": tf.identity(y, f"y{index}") for index, y in enumerate(list(build(x)))}
        (directory / "model.pb").write_bytes(graph.as_graph_def().SerializeToString())
        save_reference(directory, {"x": sample}, session.run(outputs, {x: sample}))


def build_keras_image():
    x = keras.Input((8, 8, 3), name="image")
    y = L.ReLU(6)(L.BatchNormalization()(L.Conv2D(4, 3, 2)(L.ZeroPadding2D(((0, 1), (0, 1)))(L.Rescaling(2, -1)(x)))))
    gate = L.Dense(4, "sigmoid")(L.Reshape((1, 1, 4))(L.GlobalAveragePooling2D()(y)))
    y = L.Concatenate()([y * gate, L.SeparableConv2D(4, 3, padding="same", activation="swish")(y)])
    y = L.Conv2DTranspose(2, 2, 2, activation="hard_swish")(L.UpSampling2D()(L.MaxPooling2D()(y)))
    return keras.Model(x, {"classes": L.Dense(3, "softmax")(L.Dropout(0.5)(L.Flatten()(y)))})


def build_keras_sequence():
    x = keras.Input((6, 3), name="frames")
    y = L.Conv1D(4, 2, padding="causal", dilation_rate=2, activation="relu")(x)
    y = L.MaxPooling1D()(L.ReLU()(L.BatchNormalization()(L.Conv1D(4, 3, padding="same")(y))))
    y = L.LayerNormalization()(y + L.MultiHeadAttention(2, 2)(y, y))
    return keras.Model(x, {"state": L.GRU(2)(L.Bidirectional(L.LSTM(2, return_sequences=True))(y))})


def export_keras_model(build, directory):
    model = build()
    for weight in model.weights:
        weight.assign(
            np.abs(make_normal(*weight.shape)) + 0.1 if "variance" in weight.name else make_normal(*weight.shape) / 2
        )
    model.export(directory, verbose=False)
    feeds = {model.input.name: make_normal(1, *model.input.shape[1:])}
    save_reference(directory, feeds, tf.saved_model.load(directory).signatures["serving_default"](**feeds))


def save_v1_model(directory):
    with tf.Graph().as_default(), v1.Session() as session:
        x, sample = v1.placeholder(tf.float32, [None, 3]), make_normal(1, 3)
        y = x @ v1.Variable(make_normal(3, 2), use_resource=False) + v1.Variable(make_normal(2), use_resource=True)
        session.run(v1.global_variables_initializer())
        v1.saved_model.simple_save(session, str(directory), {"features": x}, {"scores": y})
        save_reference(directory, {"features": sample}, {"scores": session.run(y, {x: sample})})


def save_reference(directory, inputs, outputs):
    arrays = {f"in:{key}": x for key, x in inputs.items()} | {f"out:{key}": y for key, y in outputs.items()}
    np.savez(directory / "reference.npz", **arrays)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as root:
        graphs = (
            build_convolutions,
            build_dilated,
            build_pools,
            build_normalization,
            build_resizing,
            build_elementwise,
            build_data_movement,
            build_reductions,
            build_detection,
            build_audio,
        )
        for save, builders in (
            (save_frozen_graph, (*graphs, build_legacy_ops, build_control, build_control_v1)),
            (export_keras_model, (build_keras_image, build_keras_sequence)),
        ):
            for build in builders:
                save(build, Path(root, build.__name__.removeprefix("build_")))
        save_v1_model(Path(root, "saved_model_v1"))
        shutil.make_archive(str(Path(__file__).with_name("cases")), "zip", root)

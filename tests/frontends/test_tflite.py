"""The TFLite front end against LiteRT in float, and on invalid files."""

import itertools
import struct

import numpy as np
import pytest
from ai_edge_litert import schema_py_generated as schema
from ai_edge_litert.interpreter import OpResolverType

from litert import (
    RELU,
    RELU6,
    SAME,
    VALID,
    Reference,
    Tensor,
    assert_bit_exact,
    build_model,
    build_simulator,
    convert_model,
    make_constant,
    make_operator,
)
from support import assert_matches, list_op_types, make_normal
from zooquant.config.evaluation import Detection
from zooquant.config.quantized import is_quantized
from zooquant.data.signature import Input, Signature
from zooquant.errors import ZooError
from zooquant.ir.runner import FloatRunner
from zooquant.metrics.heads import decode_detections


def make_float(*shape):
    return Tensor(shape=shape)


def make_op(name, *inputs, kind=None, results=("float32",), **options):
    return [make_operator(name, inputs, [Tensor(dtype) for dtype in results], kind, **options)]


def make_mask_op(name, *others, **options):
    """An operator whose first input is boolean."""
    mask = Tensor("bool")
    return [make_operator("GREATER", [make_float(4, 5), make_float(5)], mask), *make_op(name, mask, *others, **options)]


def make_rfft(part, lengths):
    transformed, flat = Tensor("complex64"), Tensor("complex64")
    return [
        make_operator("RFFT2D", [make_float(3, lengths[0], 12), lengths], transformed),
        make_operator("RESHAPE", [transformed, [3, -1]], flat),
        *make_op(part, flat),
    ]


def make_int8_weight(*shape, scales=1, axis=0):
    return make_constant((make_normal(*shape) * 40).clip(-127, 127), "int8", np.linspace(0.01, 0.02, scales), 0, axis)


def make_decoded_weight_layer(name, constant):
    weight = make_float(*constant.shape)
    return [
        make_operator(name, [constant], weight),
        *make_op("FULLY_CONNECTED", make_float(2, 4), weight, None, kind="FullyConnected"),
    ]


def make_sparse_weight():
    """Blocks of 2 by 2, three of four of them present."""
    segments, indices = schema.Int32VectorT([0, 2, 3]), schema.Int32VectorT([0, 1, 1])
    levels = [
        schema.DimensionMetadataT(0, 2),
        schema.DimensionMetadataT(1, 0, 1, segments, 1, indices),
        *[schema.DimensionMetadataT(0, 2)] * 2,
    ]
    return Tensor(
        shape=(4, 4), data=make_normal(12), extra={"sparsity": schema.SparsityParametersT([0, 1, 2, 3], [0, 1], levels)}
    )


def make_positive():
    return make_constant(np.abs(make_normal(4, 5)) + 0.5)


def make_post_process(**options):
    anchors = np.hstack([np.abs(make_normal(300, 2)), np.abs(make_normal(300, 2, seed=1)) + 0.3])
    settings = {
        "y_scale": 10.0,
        "x_scale": 9.0,
        "h_scale": 5.0,
        "w_scale": 4.0,
        "num_classes": 5,
        "max_detections": 20,
        "max_classes_per_detection": 1,
        "nms_score_threshold": 0.2,
        "nms_iou_threshold": 0.3,
    }
    return make_op(
        "TFLite_Detection_PostProcess",
        make_float(1, 300, 4),
        make_float(1, 300, 6),
        anchors,
        results=["float32"] * 4,
        **settings | options,
    )


IMAGE = (2, 7, 8, 4)
STRIDES = {"strideH": 2, "strideW": 3}
POOL = {"kind": "Pool2D", "filterHeight": 3, "filterWidth": 2, **STRIDES}
UNARY = "ABS CEIL COS ELU EXP FLOOR HARD_SWISH LOGISTIC LOG_SOFTMAX NEG RELU RELU6 RELU_0_TO_1 RELU_N1_TO_1 ROUND SIGN SIN SQUARE TANH ZEROS_LIKE"
CASES = {
    **{name: make_op(name, make_float(4, 5)) for name in UNARY.split()},
    **{name: [make_operator("ADD", [make_float(5), make_constant(np.full((4, 5), 9.0))], x := Tensor()), *make_op(name, x)] for name in ("LOG", "SQRT", "RSQRT")},
    **{name: make_op(name, make_float(4, 5), make_float(5)) for name in ("MAXIMUM", "MINIMUM", "SQUARED_DIFFERENCE", "FLOOR_DIV", "FLOOR_MOD", "PRELU")},
    **{name: make_op(name, make_float(4, 5), make_float(4, 1), kind=name.title(), fusedActivationFunction=RELU6) for name in ("ADD", "SUB", "MUL", "DIV")},
    **{name: make_op(name, make_float(4, 5), make_float(5), results=["bool"]) for name in ("EQUAL", "NOT_EQUAL", "LESS", "LESS_EQUAL", "GREATER_EQUAL")},
    **{name: make_op(name, make_float(*IMAGE), [1, -2, 1], kind="Reducer") for name in ("MEAN", "SUM", "REDUCE_PROD", "REDUCE_MAX", "REDUCE_MIN")},
    **{name: make_mask_op(name, [1], kind="Reducer", results=["bool"]) for name in ("REDUCE_ANY", "REDUCE_ALL")},
    **{name: make_op(name, make_float(*IMAGE), **POOL) for name in ("MAX_POOL_2D", "AVERAGE_POOL_2D", "L2_POOL_2D")},
    **{name: make_rfft(name, [1, 16]) for name in ("COMPLEX_ABS", "REAL", "IMAG")},
    "RFFT2D": make_rfft("IMAG", [4, 8]),
    "POW": make_op("POW", make_positive(), make_float(5)),
    "ADD_N": make_op("ADD_N", make_float(4), make_float(4), make_float(4)),
    "whole FLOOR_DIV": [make_operator("CAST", [make_float(40)], x := Tensor("int32")), *make_op("FLOOR_DIV", x, [-2], results=["int32"])],
    "SELECT_V2": make_mask_op("SELECT_V2", make_float(5), make_float(4, 1)),
    "SELECT": make_op("SELECT", make_constant([1, 0, 1], "bool"), make_float(3, 3), make_float(3, 3)),
    "WHERE": make_mask_op("WHERE", results=["int64"]),
    "LOGICAL_NOT": make_mask_op("LOGICAL_NOT", results=["bool"]),
    "ARG_MAX": make_op("ARG_MAX", make_float(*IMAGE), 3, kind="ArgMax", outputType=4, results=["int64"]),
    "ONE_HOT": [make_operator("ARG_MIN", [make_float(4, 5, 3), 1], x := Tensor("int32"), "ArgMin", outputType=2), *make_op("ONE_HOT", x, 4, 2.0, -1.0, kind="OneHot", axis=1)],
    "TOPK_V2": make_op("TOPK_V2", make_float(4, 9), 3, results=["float32", "int32"]),
    "CUMSUM": make_op("CUMSUM", make_float(4, 5), 1, kind="Cumsum", exclusive=True, reverse=True),
    "FAKE_QUANT": make_op("FAKE_QUANT", make_float(40), kind="FakeQuant", min=-1.1, max=2.0, numBits=5),
    "CONV_2D": make_op("CONV_2D", make_float(*IMAGE), make_normal(6, 3, 2, 2), make_normal(6), kind="Conv2D", **STRIDES, fusedActivationFunction=RELU),
    "CONV_3D": make_op("CONV_3D", make_float(1, 4, 5, 6, 2), make_normal(2, 3, 2, 2, 5), make_normal(5), kind="Conv3D", strideD=1, **STRIDES),
    "TRANSPOSE_CONV": make_op("TRANSPOSE_CONV", [2, 14, 24, 3], make_normal(3, 3, 4, 4), make_float(*IMAGE), kind="TransposeConv", **STRIDES),
    "SOFTMAX": make_op("SOFTMAX", make_float(4, 5), kind="Softmax", beta=2.5),
    "L2_NORMALIZATION": make_op("L2_NORMALIZATION", make_float(*IMAGE), kind="L2Norm"),
    "LOCAL_RESPONSE_NORMALIZATION": make_op("LOCAL_RESPONSE_NORMALIZATION", make_float(*IMAGE), kind="LocalResponseNormalization", radius=1, bias=2, alpha=0.3, beta=0.6),
    "RESIZE_BILINEAR": make_op("RESIZE_BILINEAR", make_float(*IMAGE), [10, 5], kind="ResizeBilinear", halfPixelCenters=True),
    "RESIZE_BILINEAR to one": make_op("RESIZE_BILINEAR", make_float(*IMAGE), [1, 19], kind="ResizeBilinear", alignCorners=True),
    "RESHAPE by option": make_op("RESHAPE", make_float(*IMAGE), kind="Reshape", newShape=[-1, 8]),
    "RESHAPE by shape": [make_operator("SHAPE", [x := make_float(*IMAGE)], s := Tensor("int32"), "Shape", outType=2), make_operator("REVERSE_V2", [s, [0]], r := Tensor("int32")), *make_op("RESHAPE", x, r)],
    "SQUEEZE": make_op("SQUEEZE", make_float(1, 4, 1, 5), kind="Squeeze", squeezeDims=[-2]),
    "EXPAND_DIMS": make_op("EXPAND_DIMS", make_float(4, 5), -1),
    "SPLIT_V": make_op("SPLIT_V", make_float(*IMAGE), [2, -1, 1], 2, kind="SplitV", numSplits=3, results=["float32"] * 3),
    "STRIDED_SLICE": make_op("STRIDED_SLICE", make_float(*IMAGE), [0, 0, 0, 5, -1], [1, 0, 0, 1, 0], [1, 1, 1, -2, 1], kind="StridedSlice", ellipsisMask=2, newAxisMask=4, endMask=1, shrinkAxisMask=16),
    "STRIDED_SLICE backwards": make_op("STRIDED_SLICE", make_float(*IMAGE), [0, 0], [0, 0], [1, -1], kind="StridedSlice", beginMask=3, endMask=3),
    "PADV2": make_op("PADV2", make_float(4, 5), [[1, 0], [2, 3]], [-4.0]),
    "MIRROR_PAD": make_op("MIRROR_PAD", make_float(4, 5), [[1, 0], [2, 3]], kind="MirrorPad"),
    "BROADCAST_TO": make_op("BROADCAST_TO", make_float(4, 1), [2, 4, 3]),
    "FILL": [make_operator("FILL", [[4, 5], 2.0], x := Tensor()), *make_op("MAXIMUM", x, make_float(5))],
    "GATHER in batches": make_op("GATHER", make_float(2, 5, 3), [[4, 0], [1, 1]], kind="Gather", axis=1, batchDims=1),
    "GATHER_ND": make_op("GATHER_ND", make_float(2, 5, 3), [[1, 4], [0, 2]]),
    "EMBEDDING_LOOKUP": make_op("EMBEDDING_LOOKUP", [3, 0], make_float(4, 5)),
    "SCATTER_ND": make_op("SCATTER_ND", [[3], [0], [3]], make_float(3, 2), [5, 2]),
    "NON_MAX_SUPPRESSION_V4": make_op("NON_MAX_SUPPRESSION_V4", make_float(60, 4), make_float(60), 9, 0.1, 0.5, results=["int32", "int32"]),
    "NON_MAX_SUPPRESSION_V5": make_op("NON_MAX_SUPPRESSION_V5", make_float(60, 4), make_float(60), 40, 0.2, 1.0, 0.0, results=["int32", "float32", "int32"]),
    "Mfcc": [make_operator("AudioSpectrogram", [make_float(900, 1)], x := Tensor(), window_size=400, stride=160, magnitude_squared=True), *make_op("Mfcc", x, [16000], upper_frequency_limit=4000, lower_frequency_limit=20, filterbank_channel_count=20, dct_coefficient_count=10)],
    "float16 weights": make_decoded_weight_layer("DEQUANTIZE", make_constant(make_normal(3, 4), "float16")),
    "int8 weights": make_decoded_weight_layer("DEQUANTIZE", make_int8_weight(3, 4, scales=3)),
    "sparse weights": make_decoded_weight_layer("DENSIFY", make_sparse_weight()),
    "hybrid CONV_2D": make_op("CONV_2D", make_float(*IMAGE), make_int8_weight(6, 3, 2, 4), make_normal(6), kind="Conv2D", padding=VALID, **STRIDES),
    "hybrid CONV_2D per channel": make_op("CONV_2D", make_float(*IMAGE), make_int8_weight(6, 3, 2, 4, scales=6), make_normal(6), kind="Conv2D", padding=SAME, **STRIDES),
    "hybrid DEPTHWISE_CONV_2D": make_op("DEPTHWISE_CONV_2D", make_float(*IMAGE), make_int8_weight(1, 3, 2, 4, scales=4, axis=3), make_normal(4), kind="DepthwiseConv2D", depthMultiplier=1, **STRIDES),
    "hybrid TRANSPOSE_CONV": make_op("TRANSPOSE_CONV", [2, 14, 24, 3], make_int8_weight(3, 3, 4, 4, scales=3), make_float(*IMAGE), kind="TransposeConv", **STRIDES),
    "hybrid FULLY_CONNECTED": make_op("FULLY_CONNECTED", make_float(3, 16), make_int8_weight(6, 16), make_normal(6), kind="FullyConnected"),
    "hybrid FULLY_CONNECTED asymmetric": make_op("FULLY_CONNECTED", make_float(2, 3, 16), make_int8_weight(6, 16), make_normal(6), kind="FullyConnected", keepNumDims=True, asymmetricQuantizeInputs=True),
    "detection": make_post_process(),
    "detection by class": make_post_process(use_regular_nms=True, detections_per_class=3),
    "detection of two classes": make_post_process(max_classes_per_detection=2),
    "detection of few": make_post_process(use_regular_nms=True, nms_score_threshold=2.8, num_classes=6),
}  # fmt: skip


@pytest.mark.parametrize("name", CASES)
def test_float_operator_equals_litert(name):
    content = build_model(*CASES[name])
    reference = Reference(content, OpResolverType.BUILTIN_WITHOUT_DEFAULT_DELEGATES)
    feeds = {
        key: 3 * make_normal(*details["shape"], seed=index)
        for index, (key, details) in enumerate(reference.inputs.items())
    }
    expected, actual = reference(feeds), FloatRunner(convert_model(content))(feeds)
    assert [actual[key].dtype for key in reference.outputs] == [expected[key].dtype for key in reference.outputs]
    assert_matches({key: 1.0 * actual[key] for key in actual}, {key: 1.0 * expected[key] for key in actual}, 1e-5)


def test_tflite_head_accepts_any_output_order():
    content, feeds = (
        build_model(*CASES["detection of few"]),
        {"t0": make_normal(1, 300, 4), "t1": 3 * make_normal(1, 300, 6)},
    )
    outputs, image_input = (
        FloatRunner(convert_model(content))(feeds),
        Input(name="x", dtype="float32", shape=(1, 3, 8, 8)),
    )
    corners, classes, scores, count = (tensor[0] for tensor in outputs.values())
    expected = np.column_stack([corners[:, [1, 0, 3, 2]], classes, scores])[: int(count)]
    for order in itertools.permutations(outputs):
        np.testing.assert_equal(
            decode_detections(outputs, Detection(head="tflite"), Signature(inputs=[image_input], outputs=order)),
            expected,
        )


def test_int4_weights_are_unpacked():
    values = np.arange(-8, 8, dtype=np.int8).clip(-7).reshape(4, 4)
    weight = Tensor("int4", (4, 4), 0.1, data=(values[:, ::2] & 15) | (values[:, 1::2] << 4))
    content = build_model(
        make_operator(
            "FULLY_CONNECTED", [Tensor("int8", (9, 4), 0.1), weight, None], Tensor("int8", (), 0.2), "FullyConnected"
        )
    )
    assert_bit_exact(
        build_simulator(convert_model(content)), Reference(content), {"t0": (make_normal(9, 4) * 30).astype("i1")}
    )


def test_mediapipe_transposed_convolution_equals_xnnpack():
    inputs = [make_float(1, 5, 6, 4), make_normal(3, 2, 2, 4), make_normal(3)]
    content = build_model(
        make_operator("Convolution2DTransposeBias", inputs, make_float(1, 10, 12, 3), raw=struct.pack("<3i", 1, 2, 2))
    )
    feeds = {"t0": make_normal(1, 5, 6, 4)}
    assert_matches(
        FloatRunner(convert_model(content))(feeds), Reference(content, OpResolverType.AUTO, keep_all=False)(feeds)
    )


def test_cast_operates_on_quantized_values():
    x, unquantized, y = Tensor("uint8", (256,), 0.3, 7), Tensor("int32"), Tensor("uint8", (), 0.1, 90)
    content = build_model(make_operator("CAST", [x], unquantized), make_operator("CAST", [unquantized], y))
    assert_bit_exact(build_simulator(convert_model(content)), Reference(content), {"t0": np.arange(256, dtype="u1")})


@pytest.mark.parametrize("name", ["RESHAPE", "AVERAGE_POOL_2D", "MAX_POOL_2D"])
def test_non_requantizing_operators_ignore_output_scale(name):
    x, y = Tensor("uint8", IMAGE, 0.3, 7), Tensor("uint8", (), 0.1, 90)
    content = build_model(
        make_operator(name, [x, [-1]], y) if name == "RESHAPE" else make_operator(name, [x], y, **POOL)
    )
    feeds = {"t0": np.random.default_rng(0).integers(0, 256, IMAGE, np.uint8)}
    assert_bit_exact(build_simulator(convert_model(content)), Reference(content), feeds)


def make_residual_block():
    x, a, b = make_float(*IMAGE), Tensor(), Tensor()
    settings = {"kind": "Conv2D", "strideH": 1, "strideW": 1}
    return [
        *(
            make_operator("CONV_2D", [p, make_normal(4, 3, 3, 4), make_normal(4)], q, **settings)
            for p, q in ((x, a), (a, b))
        ),
        *make_op("ADD", a, b, kind="Add"),
    ]


def test_inner_transposes_are_removed_and_names_preserved():
    graph = convert_model(build_model(*make_residual_block()))
    assert list_op_types(graph) == ["Transpose", "Conv", "Conv", "Add", "Transpose"]
    assert [node.outputs[0].name for node in graph if node.op_type == "Conv"] == ["t3", "t6"]


def test_outputs_option_prunes_unsupported_nodes():
    layers = make_residual_block()
    content = build_model(*layers, *make_op("Mystery", layers[-1][2][0]))
    assert list_op_types(convert_model(content, outputs=["t3"])) == ["Transpose", "Conv", "Transpose"]


def test_dynamic_dimensions_require_shapes():
    content = build_model(*make_op("RELU", Tensor(shape=(1, 1, 3), extra={"shapeSignature": [-1, -1, 3]})))
    with pytest.raises(ZooError, match=r"input 't0' is \[\?, \?, 3\]"):
        convert_model(content)
    assert convert_model(content, shapes={"t0": (1, 9, 3)}).outputs[0].shape == [1, 9, 3]


def test_duplicate_and_missing_names_are_made_unique():
    x, a, y = (Tensor(shape=(4,), extra={"name": key}) for key in ("", "same", "same"))
    graph = convert_model(build_model(make_operator("SIN", [x], a), make_operator("COS", [a], y)))
    assert [graph.inputs[0].name, *(node.outputs[0].name for node in graph)] == ["tensor#0", "same#1", "same#2"]


def test_one_error_lists_all_unsupported_nodes():
    layers = [
        *make_op("Mystery", make_float(4)),
        *make_op("UNIQUE", make_float(4)),
        *make_op("ADD", make_float(4), make_float(4), kind="Add", fusedActivationFunction=5),
    ]
    with pytest.raises(
        ZooError, match=r"m.tflite: .*\(Mystery\): unsupported.*\(UNIQUE\): unsupported.*\(ADD\).*SIGN_BIT"
    ):
        convert_model(build_model(*layers))


def test_a_truncated_file_is_an_error(tmp_path):
    content = build_model(*make_residual_block())
    for length in range(0, len(content) - 8, 23):
        with pytest.raises(ZooError, match=r"truncated|not a TFLite model"):
            convert_model(content[:length])
        (tmp_path / "m.tflite").write_bytes(content[:length])
        assert not is_quantized(str(tmp_path / "m.tflite"), "tflite")


@pytest.mark.parametrize("dtype", ["int8", "uint8", "int16"])
def test_is_quantized_distinguishes_quantized_from_hybrid(tmp_path, dtype):
    files = {
        True: build_model(make_operator("QUANTIZE", [make_float(4)], Tensor(dtype, (), 0.1))),
        False: build_model(*CASES["hybrid CONV_2D"]),
    }
    for expected, content in files.items():
        (tmp_path / f"{expected}.tflite").write_bytes(content)
        assert is_quantized(str(tmp_path / f"{expected}.tflite"), "tflite") == expected

"""One-operator TFLite models against LiteRT's reference kernels, bit for bit, with random scales and shapes."""

import os
import zlib

import numpy as np
import onnx_ir as ir
import pytest

from litert import (
    RELU,
    RELU1,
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
from zooquant.backends.onnx.qdq import build_qdq_model
from zooquant.ir.session import open_session

ROUNDS = int(os.environ.get("ZOOQUANT_ROUNDS", "6"))
ALL, SIGNED, BYTES = ("int8", "uint8", "int16"), ("int8", "int16"), ("int8", "uint8")
CASES = []


def register_case(name, dtypes=ALL):
    def add(build):
        CASES.extend(pytest.param(build, dtype, id=f"{name}-{dtype}") for dtype in dtypes)
        return build

    return add


class RandomTensors:
    """Generates random tensors and options for one `dtype`."""

    def __init__(self, dtype, seed):
        self.dtype, self.random, self.kind = dtype, np.random.default_rng(seed), np.iinfo(dtype)

    def pick(self, *choices):
        return choices[self.random.integers(len(choices))]

    def pick_integer(self, low=1, high=9):
        return int(self.random.integers(low, high + 1))

    def pick_image_shape(self, low=1):
        return self.pick_integer(1, 2), self.pick_integer(low, 14), self.pick_integer(low, 14), self.pick_integer(1, 20)

    def make_tensor(self, shape=(), span=8.0):
        """A quantized tensor whose range is within a factor of 3 of `span`."""
        scale = np.float32(span * 3 ** self.random.uniform(-1, 1) / 2**self.kind.bits)
        return Tensor(
            self.dtype, shape, scale, self.pick_integer(self.kind.min, self.kind.max) if self.kind.bits == 8 else 0
        )

    def make_like(self, x, shape=()):
        return Tensor(x.dtype, shape, x.scale, x.zero_point)

    def make_unit_range(self, low):
        """An output from `low` to 1."""
        if self.dtype == "int16":
            return Tensor("int16", (), 2.0**-15)
        return Tensor(self.dtype, (), (1 - low) / 256, self.kind.min - 128 * low)

    def generate_values(self, shape, dtype=None):
        kind = np.iinfo(dtype or self.dtype)
        return self.random.integers(kind.min, kind.max, shape, kind.dtype, endpoint=True)

    def fill_constant(self, x):
        x.data = self.generate_values(x.shape)
        return x

    def pick_activation(self):
        return {"fusedActivationFunction": self.pick(0, 0, RELU, RELU1, RELU6)}

    def pick_window(self):
        return {
            "padding": self.pick(SAME, VALID),
            "strideH": self.pick_integer(1, 3),
            "strideW": self.pick_integer(1, 3),
        }

    def make_layer(self, x, shape, axis=0, bias_types=("int64",)):
        """Weights, bias and output."""
        count, is_unsigned = shape[axis], self.dtype == "uint8"
        scale = self.random.uniform(0.002, 0.02, 1 if is_unsigned else self.pick(1, count)).astype("f")
        values = self.generate_values(shape, "uint8") if is_unsigned else self.generate_values(shape, "int8").clip(-127)
        weight = make_constant(values, values.dtype, scale, self.pick_integer(90, 160) * is_unsigned, axis)
        steps = self.generate_values(count, "int16").astype(np.int64) * (64 if self.dtype == "int16" else 1)
        bias = make_constant(steps, self.pick(*bias_types) if self.dtype == "int16" else "int32", scale * x.scale)
        return weight, bias, self.make_tensor(span=10 * (values.size / count) ** 0.5)

    def make_operands(self):
        """Two operands that broadcast; one may be a constant."""
        shape = self.pick_image_shape()
        other = self.make_tensor(self.pick(shape, shape, shape[3:], (1,), (shape[0], 1, 1, shape[3])))
        return self.pick(list, reversed)([self.make_tensor(shape), self.pick(self.fill_constant, lambda x: x)(other)])


def get_bias_options(bias):
    return {"quantizedBiasType": {"int32": 2, "int64": 4}[bias.dtype]}


@register_case("CONV_2D")
def _(d):
    groups, depth = d.pick(1, 1, 2), d.pick_integer()
    x = d.make_tensor((*d.pick_image_shape(7)[:3], groups * depth))
    w, b, y = d.make_layer(
        x, (groups * d.pick_integer(1, 20), d.pick_integer(1, 4), d.pick_integer(1, 3), depth), 0, ("int32", "int64")
    )
    options = {"dilationHFactor": d.pick_integer(1, 2), "dilationWFactor": d.pick_integer(1, 3), **get_bias_options(b)}
    return make_operator("CONV_2D", [x, w, b], y, "Conv2D", **d.pick_window(), **d.pick_activation(), **options)


@register_case("DEPTHWISE_CONV_2D")
def _(d):
    x, multiplier = d.make_tensor(d.pick_image_shape(7)), d.pick_integer(1, 3)
    w, b, y = d.make_layer(x, (1, d.pick_integer(1, 4), d.pick_integer(1, 3), x.shape[3] * multiplier), 3)
    options = {"dilationHFactor": d.pick_integer(1, 2), "depthMultiplier": multiplier}
    return make_operator(
        "DEPTHWISE_CONV_2D", [x, w, b], y, "DepthwiseConv2D", **d.pick_window(), **d.pick_activation(), **options
    )


@register_case("TRANSPOSE_CONV")
def _(d):
    window, kernel, output_dtype = (
        d.pick_window(),
        np.array([d.pick_integer(1, 4), d.pick_integer(1, 4)]),
        np.array(d.pick_image_shape(4)[1:3]),
    )
    lengths = -(-(output_dtype - (kernel - 1) * window["padding"]) // [window["strideH"], window["strideW"]])
    x = d.make_tensor((1, *lengths.tolist(), d.pick_integer()))
    w, b, y = d.make_layer(x, (d.pick_integer(), *kernel.tolist(), x.shape[3]), 0, ("int32", "int64"))
    inputs = [[1, *output_dtype, w.shape[0]], w, x, b]
    return make_operator(
        "TRANSPOSE_CONV", inputs, y, "TransposeConv", **window, **d.pick_activation(), **get_bias_options(b)
    )


@register_case("FULLY_CONNECTED")
def _(d):
    x = d.make_tensor(d.pick((40, 30), (2, 7, 30), d.pick_image_shape()))
    w, b, y = d.make_layer(x, (d.pick_integer(1, 40), x.shape[-1]), 0, ("int32", "int64"))
    options = {"keepNumDims": d.pick(True, False), **get_bias_options(b), **d.pick_activation()}
    return make_operator("FULLY_CONNECTED", [x, w, d.pick(b, b, None)], y, "FullyConnected", **options)


@register_case("BATCH_MATMUL", SIGNED)
def _(d):
    inner, turn_a, turn_b = d.pick_integer(1, 30), d.pick(1, -1), d.pick(1, -1)
    a, b = d.make_tensor((3, *(20, inner)[::turn_a])), d.make_tensor((d.pick(1, 3), *(inner, 17)[::turn_b]))
    return make_operator(
        "BATCH_MATMUL", [a, b], d.make_tensor(span=150), "BatchMatMul", adjX=turn_a < 0, adjY=turn_b < 0
    )


for name in ("ADD", "SUB", "MUL"):
    register_case(name)(
        lambda d, name=name: make_operator(
            name, d.make_operands(), d.make_tensor(span=16), name.title(), **d.pick_activation()
        )
    )


@register_case("powers-of-two", ["int16"])
def _(d):
    name, inputs = (
        d.pick("ADD", "SUB"),
        [Tensor("int16", (500,), 2.0**power) for power in (-12, -12 - d.pick_integer(0, 4))],
    )
    return make_operator(
        name, d.pick(list, reversed)(inputs), d.make_like(inputs[0]), name.title(), potScaleInt16=d.pick(True, False)
    )


@register_case("DIV")
def _(d):
    """With a coarser output, LiteRT shifts by more than 31 bits, which C leaves undefined."""
    divisor = d.fill_constant(d.make_tensor((40,)))
    divisor.data[divisor.data == divisor.zero_point] ^= 1
    x, y = d.make_tensor((30, 40)), d.make_tensor()
    y.scale = np.float32(x.scale / divisor.scale / 2**d.kind.bits * d.random.uniform(0.9, 1.9))
    return make_operator("DIV", [x, divisor], y, "Div", **d.pick_activation())


@register_case("PRELU")
def _(d):
    x = d.make_tensor(d.pick_image_shape())
    narrow = RandomTensors(d.dtype.replace("16", "8"), d.pick_integer(0, 999))
    slope = narrow.fill_constant(narrow.make_tensor(d.pick((1, 1, x.shape[3]), x.shape), span=1))
    slope.zero_point *= d.kind.bits == 8
    return make_operator("PRELU", [x, slope], d.make_tensor())


register_case("SQUARED_DIFFERENCE", ["int8"])(
    lambda d: make_operator("SQUARED_DIFFERENCE", d.make_operands(), d.make_tensor(span=100))
)

for name in ("MAXIMUM", "MINIMUM"):
    register_case(name)(
        lambda d, name=name: make_operator(name, [x := d.make_tensor((9, 30)), d.make_like(x, (30,))], d.make_like(x))
    )


def make_exhaustive_input(d, span=8.0):
    return d.make_tensor((2**d.kind.bits,), span)


def make_nonnegative_input(d):
    x = make_exhaustive_input(d)
    x.zero_point, x.extra = (d.kind.min if d.kind.bits == 8 else 0), {"positive": True}
    return x


for name, dtypes in {
    "RELU": ALL, "RELU6": ALL, "RELU_N1_TO_1": BYTES, "RELU_0_TO_1": BYTES, "HARD_SWISH": BYTES, "ABS": SIGNED,
    "ELU": ["int8"], "EXP": SIGNED, "LOG": SIGNED,
}.items():  # fmt: skip
    register_case(name, dtypes)(
        lambda d, name=name: make_operator(name, [make_exhaustive_input(d, d.pick(4, 16))], d.make_tensor())
    )
for name in ("SQRT", "RSQRT"):
    register_case(name, SIGNED)(lambda d, name=name: make_operator(name, [make_nonnegative_input(d)], d.make_tensor()))
register_case("GELU")(
    lambda d: make_operator(
        "GELU", [make_exhaustive_input(d)], d.make_tensor(), "Gelu", approximate=d.pick(True, False)
    )
)
register_case("LEAKY_RELU")(
    lambda d: make_operator(
        "LEAKY_RELU", [make_exhaustive_input(d)], d.make_tensor(), "LeakyRelu", alpha=d.pick(0.1, 0.2, 0.01, 1.5, -0.3)
    )
)

for name, low in (("LOGISTIC", 0), ("TANH", -1)):

    @register_case(name)
    def _(d, name=name, low=low):
        x = make_exhaustive_input(d, 16)
        x.scale = d.pick(x.scale, 2.0 ** np.round(np.log2(x.scale)))
        return make_operator(name, [x], d.make_unit_range(low))


@register_case("SOFTMAX")
def _(d):
    x = d.make_tensor(d.pick((60, 2), (3, 5, 4, 21), (9, 400)), d.pick(4, 20, 100))
    y = (
        d.make_unit_range(0)
        if d.dtype == "int16"
        else d.pick(d.make_unit_range(0), d.make_unit_range(0), Tensor("int16", (), 2.0**-16, -32768))
    )
    return make_operator("SOFTMAX", [x], y, "Softmax", beta=d.pick(1.0, 1.0, 0.7))


@register_case("LOG_SOFTMAX", BYTES)
def _(d):
    return make_operator(
        "LOG_SOFTMAX",
        [d.make_tensor((50, d.pick_integer(1, 90)), d.pick(4, 40))],
        Tensor(d.dtype, (), 1 / 16, d.kind.max),
    )


register_case("L2_NORMALIZATION", BYTES)(
    lambda d: make_operator(
        "L2_NORMALIZATION", [d.make_tensor((200, d.pick(1, 3, 64)))], d.make_unit_range(-1), "L2Norm"
    )
)

for name in ("AVERAGE_POOL_2D", "MAX_POOL_2D"):

    @register_case(name)
    def _(d, name=name):
        x, kernel = (
            d.make_tensor(d.pick_image_shape(5)),
            {"filterHeight": d.pick_integer(1, 5), "filterWidth": d.pick_integer(1, 5)},
        )
        return make_operator(name, [x], d.make_like(x), "Pool2D", **kernel, **d.pick_window(), **d.pick_activation())


for name in ("MEAN", "SUM", "REDUCE_MAX", "REDUCE_MIN"):

    @register_case(name)
    def _(d, name=name):
        x = d.make_tensor(d.pick_image_shape())
        y = {"MEAN": d.pick(d.make_like(x), d.make_tensor(span=4)), "SUM": d.make_tensor(span=200)}.get(
            name, d.make_like(x)
        )
        return make_operator(
            name, [x, d.pick([1, 2], [-1], [2], [0, 1, 2, 3])], y, "Reducer", keepDims=d.pick(True, False)
        )


for name, kind in (("RESIZE_BILINEAR", "ResizeBilinear"), ("RESIZE_NEAREST_NEIGHBOR", "ResizeNearestNeighbor")):

    @register_case(name)
    def _(d, name=name, kind=kind):
        x, mode = d.make_tensor(d.pick_image_shape()), d.pick({}, {"alignCorners": True}, {"halfPixelCenters": True})
        size = d.pick([d.pick_integer(1, 30), d.pick_integer(1, 30)], np.multiply(x.shape[1:3], d.pick_integer(2, 3)))
        return make_operator(name, [x, size], d.make_like(x), kind, **mode)


@register_case("CONCATENATION")
def _(d):
    x = d.make_tensor(d.pick_image_shape())
    other = d.make_tensor(x.shape) if d.dtype == "uint8" else d.make_like(x, x.shape)
    return make_operator("CONCATENATION", [x, other], d.make_like(x), "Concatenation", axis=d.pick_integer(-4, 3))


@register_case("QUANTIZE")
def _(d):
    output_dtype = d.pick(*(SIGNED if d.dtype == "int16" else ALL))
    return make_operator(
        "QUANTIZE", [make_exhaustive_input(d)], RandomTensors(output_dtype, d.pick_integer(0, 999)).make_tensor()
    )


@pytest.mark.parametrize(("scale", "zero_point"), [(1e-6, -5), (2.0**-16, 0), (0.7, 0)])
def test_quantize_to_int32(scale, zero_point):
    x, y = Tensor("int16", (2**16,), 0.013), Tensor("int32", (), scale, zero_point)
    content, stored = build_model(make_operator("QUANTIZE", [x], y)), np.arange(2**16).astype(np.int16)
    assert_bit_exact(simulator := build_simulator(convert_model(content)), Reference(content), {"t0": stored})
    feeds = {"t0": simulator.dequantize("t0", stored)}
    (actual,) = open_session(ir.to_proto(build_qdq_model(simulator.model)).SerializeToString()).run(None, feeds)
    np.testing.assert_allclose(actual, simulator.dequantize("t1", simulator(feeds)["t1"]), 1e-6, 1.01 * scale)


DATA_MOVEMENT = {
    "PAD": lambda x, y: make_operator("PAD", [x, [[0, 0], [1, 2], [0, 3], [0, 2]]], y),
    "MIRROR_PAD": lambda x, y: make_operator(
        "MIRROR_PAD", [x, [[0, 0], [1, 2], [0, 3], [0, 0]]], y, "MirrorPad", mode=1
    ),
    "RESHAPE": lambda x, y: make_operator("RESHAPE", [x, [2, -1]], y),
    "TRANSPOSE": lambda x, y: make_operator("TRANSPOSE", [x, [2, 0, 3, 1]], y),
    "SLICE": lambda x, y: make_operator("SLICE", [x, [0, 1, 2, 0], [-1, 3, 2, -1]], y),
    "STRIDED_SLICE": lambda x, y: make_operator(
        "STRIDED_SLICE", [x, [1, 5], [2, 0], [1, -2]], y, "StridedSlice", shrinkAxisMask=1
    ),
    "GATHER": lambda x, y: make_operator("GATHER", [x, [3, 0, 3]], y, "Gather", axis=2),
    "TILE": lambda x, y: make_operator("TILE", [x, [1, 2, 1, 3]], y),
    "SPLIT": lambda x, y: make_operator("SPLIT", [3, x], [y, Tensor(**vars(y))], "Split", numSplits=2),
    "UNPACK": lambda x, y: make_operator("UNPACK", [x], [y, Tensor(**vars(y))], "Unpack", num=2),
    "PACK": lambda x, y: make_operator("PACK", [x, x], y, "Pack", valuesCount=2, axis=1),
    "SPACE_TO_BATCH_ND": lambda x, y: make_operator("SPACE_TO_BATCH_ND", [x, [2, 3], [[1, 1], [0, 2]]], y),
    "BATCH_TO_SPACE_ND": lambda x, y: make_operator("BATCH_TO_SPACE_ND", [x, [2, 1], [[1, 0], [0, 2]]], y),
    "SPACE_TO_DEPTH": lambda x, y: make_operator("SPACE_TO_DEPTH", [x], y, "SpaceToDepth", blockSize=2),
    "DEPTH_TO_SPACE": lambda x, y: make_operator("DEPTH_TO_SPACE", [x], y, "DepthToSpace", blockSize=2),
}
for name, move in DATA_MOVEMENT.items():
    dtypes = BYTES if "DEPTH" in name else ALL
    register_case(name, dtypes)(lambda d, move=move: move(x := d.make_tensor((2, 6, 4, 8)), d.make_like(x)))


def generate_feeds(d, reference, operator):
    feeds = {key: d.generate_values(details["shape"], details["dtype"]) for key, details in reference.inputs.items()}
    for key, values in feeds.items():
        if values.shape == (2**d.kind.bits,):
            values = np.arange(d.kind.min, d.kind.max + 1, dtype=d.dtype)
        feeds[key] = values.clip(operator[1][0].zero_point) if "positive" in operator[1][0].extra else values
    return feeds


@pytest.mark.parametrize(("build", "dtype"), CASES)
def test_one_operator_equals_litert_in_integers(request, build, dtype):
    for seed in range(ROUNDS):
        d = RandomTensors(dtype, [seed, zlib.crc32(request.node.callspec.id.encode())])
        operator = build(d)
        content = build_model(operator)
        simulator, reference = build_simulator(convert_model(content)), Reference(content)
        assert all(step.bits for step in simulator.steps)
        assert_bit_exact(simulator, reference, generate_feeds(d, reference, operator))


@pytest.mark.parametrize("dtype", ALL)
def test_conversions_from_and_to_float(dtype):
    d = RandomTensors(dtype, 0)
    stored = d.make_tensor()
    content = build_model(
        make_operator("QUANTIZE", [Tensor(shape=(2001,))], stored), make_operator("DEQUANTIZE", [stored], Tensor())
    )
    ties = np.arange(-1000, 1001, dtype=np.float32) * stored.scale / 2
    assert_bit_exact(build_simulator(convert_model(content)), Reference(content), {"t0": ties})

"""Every compiled kernel against a plain int64 definition."""

import itertools
import math
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from fractions import Fraction
from unittest import mock

import ml_dtypes
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from support import assert_replay_is_exact, convert_onnx_text, create_simulator, make_normal, parse_onnx_model
from zooquant.ir.session import open_session
from zooquant.ir.table import QuantizationParameters
from zooquant.ir.windows import Window
from zooquant.simulator import fixedpoint
from zooquant.simulator.conversions import create_quantizer, create_requantizer, enumerate_values
from zooquant.simulator.executor import Simulator
from zooquant.simulator.kernels import bfloat16, gemm, jit
from zooquant.simulator.kernels.chunks import ChunkedConvolution
from zooquant.simulator.kernels.convolution import Convolution
from zooquant.simulator.kernels.elementwise import combine, look_up
from zooquant.simulator.kernels.jit import LANES, kernel
from zooquant.simulator.kernels.matmul import MatrixProduct
from zooquant.simulator.kernels.pooling import compute_window_max, compute_window_sum, sum_over
from zooquant.simulator.kernels.rescaling import OutputStage
from zooquant.simulator.kernels.softmax import Softmax
from zooquant.simulator.kernels.winograd import Winograd, can_use_winograd
from zooquant.simulator.operators.arithmetic import _scaled_product, _weighted_sum
from zooquant.simulator.operators.softmax import _divide
from zooquant.targets import load_target

seeds = st.integers(0, 2**32).map(np.random.default_rng)
NO_WINDOW = Window((), (), (), (), ())
needs_avx2 = pytest.mark.skipif(LANES != 8, reason="the kernel is for AVX2")


def shift_half_away(x, bits):
    return np.sign(x) * ((np.abs(x) + (1 << bits) // 2) >> bits)


def rescale_reference(name, x, multiplier, exponent):
    if name == "float32":
        return np.rint(x.astype(np.float32) * multiplier)
    if name == "float64":
        return np.sign(x) * np.floor(np.abs(x * multiplier).astype(np.longdouble) + 0.5)
    multiplier, exponent = multiplier.astype(np.int64), exponent.astype(np.int64)
    if name == "single":
        return (x * multiplier + 2 ** (30 - exponent)) // 2 ** (31 - exponent)
    if name == "wide":
        return (16 * x * np.minimum((multiplier + 2**15) // 2**16, 2**15 - 1) + 2 ** (18 - exponent)) // 2 ** (
            19 - exponent
        )
    return shift_half_away((x * 2 ** exponent.clip(0) * multiplier + 2**30) // 2**31, (-exponent).clip(0))


def generate_values(rng, shape, dtype, low=None, high=None):
    """Random values in a random memory order; often only `low` and `high`."""
    low, high = (np.iinfo(dtype).min, np.iinfo(dtype).max) if low is None else (low, high)
    order = rng.permutation(len(shape))
    stored = [shape[axis] for axis in order]
    choices = [
        rng.integers(low, high + 1, stored),
        rng.choice([low, high], stored),
        np.full(stored, rng.choice([low, high])),
    ]
    return np.asarray(choices[rng.choice([0, 0, 1, 2])], dtype).transpose(np.argsort(order))


def generate_window(rng):
    dims = rng.integers(0, 4)
    window = Window(
        *(tuple(rng.integers(low, high, dims).tolist()) for low, high in [(1, 4), (1, 4), (1, 3), (0, 3), (0, 3)])
    )
    return window, [span + int(rng.integers(0, 6)) for span in window.spans]


def iter_taps(x, window, fill):
    """For each kernel position, the input value under it at every output position."""
    padded = np.pad(
        x.astype(np.int64), [(0, 0), (0, 0), *zip(window.begins, window.ends, strict=True)], constant_values=fill
    )
    for tap in itertools.product(*map(range, window.kernel)):
        axes = zip(tap, window.dilations, window.strides, window.spans, padded.shape[2:], strict=True)
        yield (
            tap,
            padded[(..., *(slice(k * gap, length - span + 1 + k * gap, step) for k, gap, step, span, length in axes))],
        )


def convolve_reference(x, weight, bias, groups, window, x_zero):
    batch, lengths, depth, per_group = len(x), x.shape[2:], weight.shape[1], len(weight) // groups
    sums = bias.reshape(-1, *[1] * len(lengths))
    for tap, tap_values in iter_taps(x, window, x_zero):
        grouped = (tap_values - x_zero).reshape(batch, groups, depth, *tap_values.shape[2:])
        products = np.einsum(
            "ngc...,goc->ngo...", grouped, weight[(..., *tap)].reshape(groups, per_group, depth).astype(np.int64)
        )
        sums = sums + products.reshape(batch, len(weight), *tap_values.shape[2:])
    return sums


def randomize_fusion(rng):
    """Small layers then also use the kernel of large ones, which includes the output stage."""
    return mock.patch.object(gemm, "MAX_UNFUSED_SIZE", rng.choice([0, gemm.MAX_UNFUSED_SIZE]))


def check_convolution(
    rng, dtype, rounding, max_weight, window, lengths, groups, depth, per_group, batch, make=Convolution
):
    x = generate_values(rng, (batch, groups * depth, *lengths), dtype)
    weight = generate_values(rng, (groups * per_group, depth, *window.kernel), "int16", -max_weight, max_weight)
    bias, (x_zero, y_zero) = rng.integers(-9999, 9999, len(weight)), generate_values(rng, (2,), dtype).tolist()
    sums = convolve_reference(x, weight, bias, groups, window, x_zero)
    info, method = np.iinfo(dtype), fixedpoint.get_rescaling(rounding)
    # Powers of two make ties common.
    factors = 2.0 ** np.round(np.log2(info.max / np.abs(sums).max(initial=1))) * rng.choice(
        [1, 1, 0.77, 3.1], len(weight)
    )
    factor, low = method.encode((factors,), 1), int(rng.choice([info.min + rng.integers(20), y_zero]))
    expected = rescale_reference(rounding, np.moveaxis(sums, 1, -1), *factor)
    output = OutputStage(method.function, *factor, y_zero, low, info.max, dtype)
    with randomize_fusion(rng):
        actual = make(weight, bias, groups, window, dtype, x_zero, output)(x)
    np.testing.assert_array_equal(np.moveaxis(actual, 1, -1), np.clip(expected + y_zero, low, info.max))


@pytest.mark.parametrize(
    ("dtype", "rounding", "max_weight"),
    [("uint8", "float32", 127), ("int8", "double", 127), ("uint8", "double", 255), ("int8", "single", 127),
     ("int8", "float64", 127), ("int16", "wide", 127), ("uint16", "wide", 255)],
)  # fmt: skip
@settings(max_examples=60)
@given(seeds)
def test_convolution(dtype, rounding, max_weight, rng):
    groups, depth, per_group = [
        (1, rng.integers(1, 40), rng.integers(1, 70)),
        (rng.integers(2, 70), 1, rng.integers(1, 3)),
        (3, 5, 7),
    ][rng.integers(3)]
    sizes = map(int, (groups, depth, per_group, rng.choice([0, 1, 1, 2])))
    check_convolution(rng, dtype, rounding, max_weight, *generate_window(rng), *sizes)


@pytest.mark.parametrize(("dtype", "depth"), [("int16", 85), ("int16", 86), ("uint16", 43), ("int16", 1500)])
@settings(max_examples=40)
@given(seeds)
def test_16_bit_accumulator_around_and_over_32_bits(dtype, depth, rng):
    check_convolution(rng, dtype, "wide", 255, Window((3,), (1,), (1,), (0,), (0,)), [4], 1, depth, 5, 1)


@pytest.mark.parametrize(
    ("dtype", "rounding", "max_weight"),
    [("uint8", "float32", 127), ("int8", "double", 127), ("uint8", "double", 255)],
)
@settings(max_examples=25)
@given(seeds)
def test_winograd(dtype, rounding, max_weight, rng):
    def make(weight, bias, groups, *rest):
        assert can_use_winograd(weight, groups, window, (20, 20))
        return Winograd(weight, bias, *rest)

    window = Window((3, 3), (1, 1), (1, 1), *(tuple(rng.integers(0, 3, 2).tolist()) for _ in "be"))
    max_depth = 2**18 // (9 * max_weight)
    sizes = map(int, (1, rng.choice([32, 33, 50, max_depth]), rng.integers(32, 70), rng.choice([0, 1, 1, 3])))
    check_convolution(rng, dtype, rounding, max_weight, window, rng.integers(3, 22, 2).tolist(), *sizes, make)


@needs_avx2
@pytest.mark.parametrize(("dtype", "rounding"), [("uint8", "float32"), ("int8", "double")])
@settings(max_examples=60)
@given(seeds)
def test_chunked_convolution(dtype, rounding, rng):
    def make(weight, bias, groups, window, dtype, zero_point, output):
        sample = generate_values(rng, (int(rng.integers(3)), weight.shape[1]), dtype)
        return ChunkedConvolution(weight, bias, window, zero_point, output, sample)

    sizes = map(int, (1, rng.choice([3, 16, 21, 48]), rng.integers(16, 50), rng.choice([0, 1, 1, 30])))
    check_convolution(rng, dtype, rounding, 127, *generate_window(rng), *sizes, make)


@needs_avx2
@pytest.mark.parametrize("max_weight", [20, 60, 128])
@given(seeds)
def test_chunks_on_both_sides_of_their_bounds(max_weight, rng):
    """Inputs parallel to a channel's weights make the Cauchy-Schwarz bound tight. int32 outputs hide no error."""
    weight = generate_values(rng, (16, 32), "int16", -max_weight, min(max_weight, 127))
    gains = np.linspace(-1.1, 1.1, 300)[:, None] * rng.choice([1, 128 / max_weight, 64 / max_weight, 0.25])
    zero_point = int(rng.choice([0, 128, 255, rng.integers(256)]))
    x = (gains * weight[rng.integers(16, size=300)] + zero_point).round().clip(0, 255).astype(np.uint8)
    identity = OutputStage(fixedpoint.rescale_single, np.int32(1), np.int32(31), 0, -(2**31), 2**31 - 1, "int32")
    convolve = ChunkedConvolution(weight, np.zeros(16), NO_WINDOW, zero_point, identity, np.full_like(x, zero_point))
    np.testing.assert_array_equal(convolve(x), (x.astype(np.int64) - zero_point) @ weight.T)


@needs_avx2
@pytest.mark.parametrize(("low", "high", "is_faster"), [(-9, 9, True), (100, 127, True), (-128, 127, False)])
def test_chunks_are_chosen_for_inputs_near_their_mean(low, high, is_faster):
    x = np.random.default_rng(0).integers(low, high, (60, 64), np.int8)
    output = OutputStage(fixedpoint.rescale_float32, np.float32(1), np.int32(0), 0, -128, 127, "int8")
    convolve = ChunkedConvolution(np.ones((256, 64), np.int16), np.zeros(256), NO_WINDOW, 0, output, x)
    assert convolve.is_faster_on(x) == is_faster


@pytest.mark.parametrize("exponent", [3, 0.1])
def test_results_do_not_depend_on_the_kernel_that_the_first_input_selects(exponent):
    """Values with long tails select chunks, and those near both ends of the range select int16."""
    graph = convert_onnx_text("(float[60,64] x) => (y) { y = MatMul(x, w) }", w=make_normal(64, 256))
    feeds = [{"x": np.sign(x := make_normal(60, 64, seed=seed)) * abs(x) ** exponent} for seed in range(3)]
    simulator = create_simulator(graph, "tflite", feeds)
    with mock.patch("zooquant.simulator.operators.linear.can_use_chunks", return_value=False):
        expected = list(map(Simulator(simulator.model), feeds))
    np.testing.assert_equal(list(map(simulator, feeds)), expected)
    assert_replay_is_exact(simulator, feeds)


def test_winograd_is_rejected_for_sums_over_26_bits():
    window = Window((3, 3), (1, 1), (1, 1), (1, 1), (1, 1))
    assert [can_use_winograd(np.full((32, n, 3, 3), -128, np.int16), 1, window, (20, 20)) for n in (227, 228)] == [
        True,
        False,
    ]


@pytest.mark.parametrize(("dtype", "rounding"), [("uint8", "float32"), ("int8", "double"), ("int16", "wide")])
@settings(max_examples=40)
@given(seeds)
def test_matrix_product(dtype, rounding, rng):
    row_count, depth, column_count = rng.choice([0, 1, 2, 5, 16, 17, 33, 250], 3, p=[0.02] + [0.14] * 7).tolist()
    batches = [(), (1,), (3,), (2, 1), (2, 3)]
    a = generate_values(rng, (*batches[rng.integers(5)], row_count, depth)[-1 if rng.random() < 0.1 else 0 :], dtype)
    b = generate_values(rng, (*batches[rng.integers(5)], depth, column_count), dtype)
    a_zero, b_zero, y_zero = generate_values(rng, (3,), dtype).tolist()
    sums, info = (a.astype(np.int64) - a_zero) @ (b.astype(np.int64) - b_zero), np.iinfo(dtype)
    method = fixedpoint.get_rescaling(rounding)
    factor = method.encode((info.max / np.abs(sums).max(initial=999),), 1)
    output = OutputStage(method.function, *factor, y_zero, info.min, info.max, dtype)
    expected = np.clip(rescale_reference(rounding, sums, *factor) + y_zero, info.min, info.max).astype(dtype)
    with randomize_fusion(rng):
        np.testing.assert_array_equal(MatrixProduct(a_zero, b_zero, output)(a, b), expected, strict=True)


@given(seeds)
def test_softmax_along_any_axis(rng):
    x = generate_values(rng, rng.choice([1, 2, 5, 16, 37], rng.integers(1, 4)).tolist(), "int16")
    axis, table = int(rng.integers(-x.ndim, x.ndim)), (2**30 * np.exp(np.arange(2**16) / -9999)).astype(np.int32)
    exponentials = table[x.max(axis, keepdims=True).astype(np.int64) - x].astype(np.int64)
    total = exponentials.sum(axis, keepdims=True)
    expected = np.minimum((exponentials * 2**16 + total // 2) // total - 2**15, 2**15 - 1)
    softmax = Softmax(table, table, np.array([2**24, -(2**15)]), (-(2**15), 2**15 - 1), "int16", _divide)
    np.testing.assert_array_equal(softmax(x, axis), expected)


@given(seeds)
def test_division_is_exact_next_to_ties(rng):
    factor, divisor = int(rng.choice([1, 2**24, 2**31 - 1])), int(rng.integers(1, 2 ** int(rng.integers(1, 55))))
    limit = min(2**31 - 2, 2**24 * divisor // factor)
    ties = (rng.integers(-(2**24), 2**24, 300) + 0.5) * (divisor / factor)
    x = (ties.round() + rng.integers(-1, 2, 300)).clip(-limit, limit).astype(np.int32)
    expected = (x.astype(np.int64) * factor + divisor // 2) // divisor
    np.testing.assert_array_equal(fixedpoint.divide_half_up(x, factor, divisor), expected)


@given(seeds)
def test_sum_over_any_axes(rng):
    x = generate_values(rng, rng.integers(1, 40, rng.integers(1, 4)).tolist(), "int16")
    axes = tuple(axis - x.ndim * int(rng.integers(2)) for axis in range(x.ndim) if rng.random() < 0.5)
    np.testing.assert_array_equal(sum_over(x, axes), x.sum(axes, np.int64, keepdims=True))


@pytest.mark.parametrize(("axis", "gain_shape"), [(-1, (3,)), (-1, (7, 1)), (1, (7, 3)), (0, (3,))])
def test_layer_norm_of_short_rows_and_broadcast_gains(axis, gain_shape):
    text = f"(float[2,7,3] x) => (y) {{ y = LayerNormalization<axis={axis}>(x, gain) }}"
    gain, feeds = make_normal(*gain_shape), {"x": make_normal(2, 7, 3, seed=1)}
    simulator = create_simulator(convert_onnx_text(text, gain=gain), "dpico", [feeds])
    stored = simulator(feeds, keep_all=True)
    x, axes = simulator.dequantize("x", stored["x"]), tuple(range(axis % 3, 3))
    expected = (x - x.mean(axes, keepdims=True)) / np.sqrt(x.var(axes, keepdims=True) + 1e-5) * gain
    y = simulator.table.activations["y"]
    assert simulator.steps[0].bits
    np.testing.assert_allclose(y.dequantize(stored["y"]), expected.clip(*y.dequantize(y.limits)), atol=y.scale)


def test_rounding_to_bfloat16():
    tails = np.uint32([0, 1, 0x7FFF, 0x8000, 0x8001, 0xFFFF])
    x = ((np.arange(2**16, dtype=np.uint32) << 16)[:, None] | tails).view(np.float32)
    largest = float(ml_dtypes.finfo(ml_dtypes.bfloat16).max)
    with np.errstate(invalid="ignore"):
        expected = x.clip(-largest, largest).astype(ml_dtypes.bfloat16).astype(np.float32)
    np.testing.assert_array_equal(bfloat16.round_to_bfloat16(x), expected)


@settings(max_examples=40)
@given(seeds)
def test_convolution_in_bfloat16(rng):
    """Integer values, whose sums are exact in any order."""
    (window, lengths), (groups, depth, per_group) = (
        generate_window(rng),
        [(1, 9, 37), (41, 1, 1), (3, 5, 7)][rng.integers(3)],
    )
    x = generate_values(rng, (2, groups * depth, *lengths), "float32", -99, 99)
    weight = generate_values(rng, (groups * per_group, depth, *window.kernel), "float32", -99, 99)
    bias = generate_values(rng, (len(weight),), "float32", -9999, 9999)
    expected = convolve_reference(x, weight, bias, groups, window, 0).astype(ml_dtypes.bfloat16).astype(np.float32)
    with randomize_fusion(rng):
        np.testing.assert_array_equal(bfloat16.create_convolution(weight, bias, groups, window)(x), expected)


@pytest.mark.parametrize(("depth", "column_count"), [(2, 2), (64, 197), (128, 300), (197, 64), (256, 5)])
def test_matrix_product_in_bfloat16_equals_that_of_onnxruntime(depth, column_count):
    a, b = (bfloat16.round_to_bfloat16(make_normal(3, n, depth, seed=n) * 99) for n in (50, column_count))
    session = open_session(
        parse_onnx_model("(float[B,M,K] a, float[B,K,N] b) => (y) { y = MatMul(a, b) }").SerializeToString()
    )
    expected = bfloat16.round_to_bfloat16(session.run(None, {"a": a, "b": b.mT})[0])
    np.testing.assert_array_equal(bfloat16.create_matrix_product()(a, b.mT), expected)


@given(seeds, st.sampled_from(["int8", "uint8", "int16"]))
def test_pools(rng, dtype):
    window, lengths = generate_window(rng)
    x = generate_values(rng, (int(rng.integers(3)), int(rng.integers(1, 90)), *lengths), dtype)
    np.testing.assert_array_equal(
        compute_window_max(x, window),
        np.max([tap_values for _, tap_values in iter_taps(x, window, np.iinfo(dtype).min)], 0),
    )
    np.testing.assert_array_equal(
        compute_window_sum(x, window, 5), sum(tap_values for _, tap_values in iter_taps(x, window, 5))
    )


@given(seeds, st.sampled_from(["int8", "int16"]))
def test_elementwise_with_broadcasting(rng, dtype):
    shape = rng.choice([0, 1, 2, 3, 7, 7, 19, 19], rng.integers(5))
    a, b = (
        generate_values(rng, np.where(rng.random(len(shape)) < 0.3, 1, shape)[rng.integers(2) :].tolist(), dtype)
        for _ in "ab"
    )
    limits, (p, q) = QuantizationParameters(dtype, 1).limits, rng.integers(-(2**30), 2**30, 2)
    wide_a, wide_b = a.astype(np.int64), b.astype(np.int64)
    total = combine(_weighted_sum, a, b, np.array([p, q, 77, 30, 3]), limits, dtype)
    np.testing.assert_array_equal(
        total, np.clip(shift_half_away(wide_a * p + wide_b * q + 77, 30) + 3, *limits), strict=False
    )
    product = combine(_scaled_product, a, b, np.array([1, -2, p, 37, 3]), limits, dtype)
    np.testing.assert_array_equal(product, np.clip(shift_half_away((wide_a - 1) * (wide_b + 2) * p, 37) + 3, *limits))
    assert total.shape == product.shape == np.broadcast_shapes(a.shape, b.shape)


@given(seeds, st.sampled_from(["int8", "uint8", "int16"]))
def test_look_up(rng, dtype):
    x = generate_values(rng, rng.integers(0, 12, rng.integers(5)).tolist(), dtype)
    stepped = x[(..., *(slice(None, None, int(rng.choice([1, 2, -1]))) for _ in x.shape))]
    for view in (x, stepped, np.broadcast_to(x[..., None], (2, *x.shape, 3)).swapaxes(0, -1)):
        np.testing.assert_array_equal(
            look_up(enumerate_values(QuantizationParameters(dtype, 1)) // 3, view), view // 3, strict=True
        )


@pytest.mark.parametrize(("target", "ties"), [("onnx", [-2, -2, 0, 0, 2, 2]), ("tflite", [-3, -2, -1, 1, 2, 3])])
def test_quantizing_floats(target, ties):
    x = np.array([-2.5, -1.5, -0.5, 0.5, 1.5, 2.5, 0.49999997, 1e30, -np.inf, np.nan], np.float32)
    assert (
        create_quantizer(QuantizationParameters("int8", 1, 3), load_target(target))(x).astype(int) - 3
    ).tolist() == [
        *ties,
        0,
        124,
        -131,
        -131,
    ]


@pytest.mark.parametrize("rounding", ["double", "wide"])
@given(seeds)
def test_rescaling_in_32_bits(rounding, rng):
    x, multiplier = generate_values(rng, (500,), "int32"), generate_values(rng, (500,), "int32", 2**30, 2**31 - 1)
    x, exponent = x >> rng.integers(0, 31, 500, np.int32), rng.integers(-31, 0, 500, np.int32)
    expected = rescale_reference(rounding, x.astype(np.int64), multiplier, exponent)
    general = fixedpoint.get_rescaling(rounding).function
    for function in (general, fixedpoint.NARROW_FUNCTIONS[general]):
        np.testing.assert_array_equal(function(x, multiplier, exponent), expected)
    if rounding == "double":
        rectified = fixedpoint.rescale_double_rectified(x, multiplier, exponent)
        np.testing.assert_array_equal(rectified.clip(0)[exponent < -1], expected.clip(0)[exponent < -1])


@pytest.mark.parametrize("dtypes", [("int8", "int16"), ("int16", "int8")])
@settings(max_examples=40)
@given(seeds)
def test_requantizing_a_large_tensor(dtypes, rng):
    scale = 2.0 ** rng.integers(-17, 17) * rng.choice([1, rng.uniform(0.5, 1)])
    source, destination = (
        QuantizationParameters(t, s, int(rng.integers(-99, 99))) for t, s in zip(dtypes, (scale, 1), strict=True)
    )
    x = np.resize(enumerate_values(source), 2**16)
    rescaled = rescale_reference(
        "double", x.astype(np.int64) - source.zero_point, *fixedpoint.quantize_multiplier(scale)
    )
    expected = np.clip(rescaled + destination.zero_point, *destination.limits)
    np.testing.assert_array_equal(create_requantizer(source, destination, load_target("tflite"))(x), expected)


def test_double_and_single_rounding_differ():
    arguments = np.array([7984]), np.array([1583594044]), np.array([-9])
    assert (fixedpoint.rescale_double(*arguments), fixedpoint.rescale_single(*arguments)) == (12, 11)


@given(st.floats(1e-9, 1e6))
def test_quantized_multiplier_has_31_bits(factor):
    multiplier, exponent = map(int, fixedpoint.quantize_multiplier(factor))
    assert 2**30 <= multiplier < 2**31
    assert multiplier == math.floor(Fraction(factor) / Fraction(2) ** (exponent - 31) + Fraction(1, 2))


@pytest.mark.parametrize("threads", [2, 7])
def test_threads_share_a_program(threads):
    text = "(float[1,8,40,40] x) => (y) { a = Conv<pads=[1,1,1,1]>(x, w) b = Add(a, x) y = MaxPool<kernel_shape=[2,2]>(b) }"
    feeds = [{"x": make_normal(1, 8, 40, 40, seed=seed)} for seed in range(60)]
    simulator = create_simulator(convert_onnx_text(text, w=make_normal(8, 8, 3, 3)), "tflite", feeds[:2])
    with ThreadPoolExecutor(threads) as pool:
        np.testing.assert_equal(list(pool.map(simulator, feeds)), list(map(simulator, feeds)))


def increment(x):
    x[0] += 1


def test_numba_private_cache_api_loads_a_kernel_without_compiler_setup(monkeypatch):
    """If this fails after a numba upgrade, update or remove `jit._skip_compiler_setup`."""
    x, cached = np.zeros(1), kernel(increment)
    kernel(increment)(x)
    monkeypatch.setattr(type(cached.targetctx), "refresh", lambda _: pytest.fail("numba initialized its compiler"))
    cached(x)
    assert (x[0], cached.stats.cache_hits.total()) == (2, 1)


def test_compilation_is_logged_and_loading_from_the_cache_is_not(tmp_path, monkeypatch, caplog):
    caplog.set_level("INFO", "zooquant.progress")
    monkeypatch.setattr(jit, "CACHE", tmp_path)
    for _ in range(2):
        monkeypatch.setattr(jit, "_compile_seconds", [])
        kernel(increment)(np.zeros(1))
    assert [message.startswith("compiling kernels") for message in caplog.messages] == [True]


@pytest.mark.skipif("NUMBA_CPU_NAME" in os.environ, reason="this is the inner run")
def test_on_a_generic_processor():
    command = [sys.executable, "-m", "pytest", "-q", __file__]
    process = subprocess.run(command, env=os.environ | {"NUMBA_CPU_NAME": "generic"}, capture_output=True, text=True)
    assert process.returncode == 0, process.stdout

"""A model with every operator and threshold rule that is checked against tpu-mlir. `conformance/` records it."""

import numpy as np
import onnx_ir as ir

from support import make_normal, parse_onnx_model
from zooquant.ir.vendor_names import match_names

TEXT = """(float[1,4,8,8] x) => (logits, scores, gates, pooled, wide, sliced, edge) {
    stem = Conv<pads=[1,1,1,1], kernel_shape=[3,3]>(x, w_stem, bias)
    relu = Relu(stem)
    peaks = MaxPool<kernel_shape=[3,3], strides=[2,2], pads=[1,1,1,1]>(relu)
    narrow = Conv<kernel_shape=[1,1]>(peaks, w_narrow, bias)
    merged = Conv<kernel_shape=[1,1]>(narrow, w_point, bias)
    relu6 = Clip(merged, zero, six)
    depth = Conv<pads=[1,1,1,1], kernel_shape=[3,3], group=4>(relu6, w_depth, bias)
    leaky = LeakyRelu<alpha=0.1>(depth)
    sum = Add(leaky, peaks)
    skip = Relu(sum)
    difference = Sub(skip, leaky)
    prelu = PRelu(difference, slopes)
    twice = Resize<mode="nearest", coordinate_transformation_mode="asymmetric", nearest_mode="floor">(prelu, , factors)
    grown = ConvTranspose<strides=[2,2], kernel_shape=[2,2]>(skip, w_up, bias)
    joined = Concat<axis=1>(twice, grown)
    mixed = Conv<strides=[2,2], pads=[0,0,1,1], kernel_shape=[3,3]>(joined, w_mix, bias)
    sigmoid = Sigmoid(mixed)
    swish = Mul(mixed, sigmoid)
    hard = HardSwish(swish)
    mean = GlobalAveragePool(hard)
    gate = HardSigmoid<alpha=0.25>(mean)
    gated = Mul(hard, gate)
    flat = Flatten(gated)
    logits = Gemm<transB=1>(flat, w_dense, bias)
    scores = Softmax<axis=1>(logits)
    bent = LeakyRelu<alpha=0.3>(difference)
    tanh = Tanh(bent)
    logistic = Sigmoid(grown)
    small = AveragePool<kernel_shape=[2,2], strides=[2,2]>(logistic)
    elu = Elu<alpha=1.0>(difference)
    soft = Softplus(difference)
    gates = Concat<axis=1>(tanh, small, elu, soft)
    pooled = AveragePool<kernel_shape=[3,3], strides=[1,1], pads=[1,1,1,1], count_include_pad=1>(skip)
    shifted = Add(prelu, offsets)
    bounded = Clip(shifted, low, six)
    wide = Conv<kernel_shape=[1,1]>(bounded, w_point, bias)
    turned = Transpose<perm=[0,1,3,2]>(pooled)
    part = Slice(turned, starts, ends, axes)
    sliced = DepthToSpace<blocksize=2, mode="CRD">(part)
    padded = Pad(x, pads)
    edge = Exp(padded)
}"""
MIXED = ("relu_Relu", "leaky_LeakyRelu", "skip_Relu", "swish_Mul", "logits_Gemm", "tanh_Tanh")
"""The layers of the qtable."""


def build_model():
    shapes = {"stem": (4, 4, 3, 3), "narrow": (4, 4, 1, 1), "point": (4, 4, 1, 1), "depth": (4, 1, 3, 3)}
    shapes |= {"up": (4, 4, 2, 2), "mix": (4, 8, 3, 3), "dense": (4, 64)}
    weights = {
        f"w_{key}": make_normal(*shape, seed=seed) / np.float32(np.prod(shape[1:]) ** 0.5)
        for seed, (key, shape) in enumerate(shapes.items())
    }
    constants = {"bias": make_normal(4) / 4, "slopes": make_normal(4, 1, 1) / 3, "offsets": make_normal(1, 4, 4, 4)}
    constants |= {"zero": 0.0, "six": 6.0, "low": -1.0, "factors": [1.0, 1.0, 2.0, 2.0]}
    constants |= {"starts": [1], "ends": [3], "axes": [2], "pads": [0, 0, 1, 0, 0, 0, 0, 2]}
    return parse_onnx_model(TEXT, 17, **weights, **constants)


def make_samples(count):
    return [{"x": make_normal(1, 4, 8, 8, seed=seed)} for seed in range(count)]


def pair_with_vendor_tensors(simulator, feeds, vendor_tensors, end_to_end=True):
    """Returns (vendor, simulated) tensors by name. Unless `end_to_end`, each layer reads the vendor's tensors."""
    names, values = match_names(simulator.graph, vendor_tensors), ir.convenience.create_value_mapping(simulator.graph)
    tensors, pairs = simulator.constants | simulator.quantize_inputs(feeds), {}

    def add_pair(key):
        actual, expected = tensors[key], vendor_tensors[names[key]].reshape(tensors[key].shape)
        if actual.dtype != expected.dtype:  # tpu-mlir names the tensor before its conversion
            expected = simulator.model.float_unit.create_quantizer(simulator.table.activations[key], values[key])(
                expected
            )
        pairs[key] = expected, actual
        tensors[key] = actual if end_to_end else expected

    for key in feeds:
        add_pair(key)
    for step in simulator.steps:
        results = step.kernel(*[tensors[key] for key in step.inputs])
        tensors.update(zip(step.outputs, [results] if isinstance(results, np.ndarray) else results, strict=True))
        for key in names.keys() & step.outputs:
            add_pair(key)
    return pairs

import numpy as np
import pytest

from support import assert_matches, list_op_types, make_normal, make_random_feeds
from zooquant.ir.builder import Builder
from zooquant.ir.graph import create_graph, to_source_layout
from zooquant.ir.runner import FloatRunner
from zooquant.passes.layout_propagation import cancel_transposes, to_channels_first, to_channels_last


def to_int64(*values):
    return np.array(values, np.int64)


def add_conv(b: Builder, x, name):
    weight = make_normal(6, x.shape[-1], *[1] * (len(x.shape) - 2))
    return b.assign_name(to_channels_last(b, b.op("Conv", to_channels_first(b, x), weight)), name)


def build_between_convolutions(middle, shape=(1, 4, 5, 3)):
    b = Builder(create_graph())
    y = b.assign_name(middle(b, add_conv(b, b.add_input("x", "f", shape), "first")), "middle")
    y.meta["mark"] = 7
    b.graph.outputs.append(add_conv(b, y, "y"))
    return b.graph


def add_squeeze_excitation(b, x):
    pooled = b.op("Reshape", b.op("ReduceMean", x, to_int64(1, 2), keepdims=0), to_int64(1, 1, 1, 6))
    return b.op("Mul", x, b.op("Sigmoid", add_conv(b, pooled, "gate")))


MIDDLE_LAYERS = {
    "bias": lambda b, x: b.op("Relu", b.op("Add", x, make_normal(6))),
    "constant first": lambda b, x: b.op("Sub", make_normal(5, 1), x),
    "residual": lambda b, x: b.op("Add", x, add_conv(b, x, "branch")),
    "clip": lambda b, x: b.op("Clip", x, None, np.float32(1)),
    "prelu": lambda b, x: b.op("PRelu", x, make_normal(1, 1, 6)),
    "concat": lambda b, x: b.op("Concat", x, make_normal(1, 4, 5, 2), x, axis=-1),
    "split": lambda b, x: b.op("Mul", *b.ops("Split", 2, x, axis=3, num_outputs=2)),
    "slice": lambda b, x: b.op("Slice", x, to_int64(0, 1, 0, 2), to_int64(1, 4, 3, 5)),
    "strided slice": lambda b, x: b.op("Slice", x, to_int64(0, 1), to_int64(9, 9), to_int64(1, -1), to_int64(2, 3)),
    "pad": lambda b, x: b.op("Pad", x, to_int64(0, 1, 2, 0, 0, 0, 1, 3)),
    "tile": lambda b, x: b.op("Tile", x, to_int64(1, 2, 1, 3)),
    "softmax": lambda b, x: b.op("Softmax", x),
    "reduce": lambda b, x: b.op("ReduceMax", x, to_int64(-1)),
    "resize": lambda b, x: b.op("Resize", x, None, None, to_int64(1, 8, 7, 6), mode="linear"),
    "to three axes": lambda b, x: b.op("Relu", b.op("Reshape", x, to_int64(1, 20, 6))),
    "squeeze and excite": add_squeeze_excitation,
}


@pytest.mark.parametrize("case", MIDDLE_LAYERS)
def test_no_transpose_is_left_between_convolutions(case):
    graph = build_between_convolutions(MIDDLE_LAYERS[case])
    feeds = make_random_feeds(graph)
    expected = FloatRunner(graph, ["first", "middle", "y"])(feeds)
    cancel_transposes(graph)
    assert "Transpose" not in list_op_types(graph)[1:-1]
    values = {value.name: value for node in graph for value in node.outputs}
    actual = FloatRunner(graph, list(expected))(feeds)
    assert_matches({key: to_source_layout(values[key], actual[key]) for key in actual}, expected)
    assert values["middle"].meta["mark"] == 7
    assert [value.name for value in graph.outputs] == ["y"]


def test_the_pass_is_idempotent():
    graph = build_between_convolutions(MIDDLE_LAYERS["bias"], (1, 5, 3))
    cancel_transposes(graph)
    once = str(graph)
    cancel_transposes(graph)
    assert list_op_types(graph) == ["Transpose", "Conv", "Add", "Relu", "Conv", "Transpose"]
    assert str(graph) == once


def test_an_inner_tensor_that_is_an_output_keeps_its_layout():
    graph = build_between_convolutions(MIDDLE_LAYERS["bias"])
    graph.outputs.append(next(v for node in graph for v in node.outputs if v.name == "middle"))
    feeds = make_random_feeds(graph)
    expected = FloatRunner(graph)(feeds)
    cancel_transposes(graph)
    assert_matches(FloatRunner(graph)(feeds), expected)
    assert list_op_types(graph).count("Transpose") == 3


def generate_graph(seed):
    """A random graph in which every dimension is 4, so that a wrong axis changes values instead of raising an error."""
    rng, b = np.random.default_rng(seed), Builder(create_graph())
    dims = int(rng.integers(3, 5))
    values = [b.add_input("x", "f", [4] * dims)]

    def pick():
        return values[-1 - min(rng.geometric(0.6) - 1, len(values) - 1)]

    def pick_axis():
        return int(rng.integers(-dims, dims))

    steps = [
        lambda: to_channels_last(
            b, b.op("Conv", to_channels_first(b, pick()), make_normal(4, 4, *[1] * (dims - 2)) / 2)
        ),
        lambda: b.op("Conv", pick(), make_normal(4, 4, *[1] * (dims - 2)) / 2),
        lambda: to_channels_first(b, pick()),
        lambda: to_channels_last(b, pick()),
        lambda: b.op("Sub", pick(), pick()),
        lambda: b.op("Mul", pick(), make_normal(*[4] * int(rng.integers(dims + 1)))),
        lambda: b.op("Add", pick(), b.op("ReduceMean", pick(), to_int64(pick_axis()), keepdims=int(rng.integers(2)))),
        lambda: b.op("Softmax", pick(), axis=pick_axis()),
        lambda: b.op(
            "Concat", *b.ops("Split", 2, pick(), axis=(split_axis := pick_axis()), num_outputs=2)[::-1], axis=split_axis
        ),
        lambda: b.op("MatMul", pick(), make_normal(4, 4) / 2),
    ]
    for index in range(10):
        b.scope = f"t{index}"
        values.append(b.assign_name(steps[max(rng.integers(-3, len(steps)), 0)](), b.scope))
    b.graph.outputs.extend(dict.fromkeys([values[-1], values[rng.integers(1, 11)]]))
    return b.graph, [value.name for value in values[1:]]


def test_random_graphs_keep_every_named_tensor():
    for seed in range(150):
        graph, names = generate_graph(seed)
        feeds, outputs = make_random_feeds(graph), [value.name for value in graph.outputs]
        expected = FloatRunner(graph, names)(feeds)
        cancel_transposes(graph)
        values = {value.name: value for node in graph for value in node.outputs if value.name in names}
        actual = FloatRunner(graph, list(values))(feeds)
        restored = {key: to_source_layout(values[key], actual[key]) for key in values}
        assert [value.name for value in graph.outputs] == outputs, seed
        for key, tensor in (*restored.items(), *((key, actual[key]) for key in outputs)):
            np.testing.assert_allclose(tensor, expected[key], rtol=1e-4, atol=1e-4, err_msg=f"{key} of {seed}")

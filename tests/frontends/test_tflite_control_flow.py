"""IF and WHILE against LiteRT."""

import numpy as np
import pytest
from ai_edge_litert import schema_py_generated as schema

from litert import (
    Reference,
    Subgraph,
    Tensor,
    assert_bit_exact,
    build_model,
    build_simulator,
    convert_model,
    create_initial_state,
    make_constant,
    make_operator,
    serialize_model,
)
from support import assert_matches, list_op_types, make_normal
from zooquant.errors import ZooError
from zooquant.ir.runner import FloatRunner

X = make_normal(2, 4)


def make_rows(quantized=False, **extra):
    return Tensor("int8", (2, 4), 0.03, 7, extra=extra) if quantized else Tensor(shape=(2, 4), extra=extra)


def make_weight(seed, quantized=False):
    values = make_normal(4, 4, seed=seed) / 2
    return make_constant(values * 80, "int8", 1 / 80) if quantized else make_constant(values)


def make_counter(**extra):
    return Tensor("int32", extra=extra)


def make_layer(x, weight, y):
    return make_operator("FULLY_CONNECTED", [x, weight, None], y, "FullyConnected")


def make_if(quantized=False):
    """Applies one of two layers, depending on whether `n` is above 1."""
    branches = {}
    for seed, key in enumerate(("thenSubgraphIndex", "elseSubgraphIndex")):
        x, y = make_rows(quantized), make_rows(quantized)
        branches[key] = Subgraph([x], [y], [make_layer(x, make_weight(seed, quantized), y)])
    condition, x, y = Tensor("bool"), make_rows(quantized, name="x"), make_rows(quantized, name="y")
    return [
        make_operator("GREATER", [make_counter(name="n"), 1], condition),
        make_operator("IF", [condition, x], y, "If", **branches),
    ]


def make_while(quantized=False, count=None, step=1):
    """Applies a layer `n` times. Its weight is a loop variable, as TensorFlow's converter writes it."""
    weight = make_weight(0, quantized)

    def make_variables(**extra):
        template = Tensor(weight.dtype, weight.shape, weight.scale)
        return [make_counter(), make_rows(quantized, **extra), template, make_counter()]

    inputs, result = make_variables(), Tensor("bool")
    condition = Subgraph(inputs, [result], [make_operator("LESS", [inputs[0], inputs[3]], result)])
    inputs, (index, y, *_) = make_variables(), make_variables()
    operators = [make_operator("ADD", [inputs[0], step], index, "Add"), make_layer(*inputs[1:3], y)]
    body = Subgraph(inputs, [index, y, *inputs[2:]], operators)
    arguments = [0, make_rows(quantized, name="x"), weight, count or make_counter(name="n")]
    subgraphs = {"condSubgraphIndex": condition, "bodySubgraphIndex": body}
    return [make_operator("WHILE", arguments, make_variables(name="y"), "While", **subgraphs)]


@pytest.mark.parametrize("make_operators", [make_if, make_while])
def test_data_dependent_condition_equals_litert(make_operators):
    content = build_model(*make_operators())
    run, reference = FloatRunner(convert_model(content)), Reference(content, keep_all=False)
    for count in range(4):
        feeds = {"x": X, "n": np.array(count, np.int32)}
        assert_matches({"y": run(feeds)["y"]}, {"y": reference(feeds)["y"]})


@pytest.mark.parametrize(("make_operators", "layer_count"), [(make_if, 1), (make_while, 3)])
def test_constants_resolve_the_condition(make_operators, layer_count):
    content = build_model(*make_operators())
    graph = convert_model(content, constants={"n": 3}, outputs=["y"])
    assert [op_type for op_type in list_op_types(graph) if op_type != "Identity"] == ["Gemm"] * layer_count
    expected = Reference(content, keep_all=False)({"x": X, "n": np.array(3, np.int32)})
    assert_matches(FloatRunner(graph)({"x": X}), {"y": expected["y"]})


def test_quantized_branches_are_bit_exact():
    content = build_model(*make_if(quantized=True))
    simulator, reference = build_simulator(convert_model(content)), Reference(content, keep_all=False)
    assert [step.bits for step in simulator.steps if step.layer.node.op_type == "Gemm"] == [8, 8]
    for count in (0, 2):
        assert_bit_exact(simulator, reference, {"x": (X * 30).astype(np.int8), "n": np.array(count, np.int32)})


def test_quantized_loop_is_bit_exact_or_rejected():
    content = build_model(*make_while(quantized=True, count=3))
    simulator, x = build_simulator(convert_model(content, outputs=["y"])), (X * 30).astype(np.int8)
    expected = Reference(content, keep_all=False)({"x": x})["y"]
    np.testing.assert_array_equal(simulator({"x": simulator.dequantize("x", x)})["y"], expected, strict=True)
    with pytest.raises(ZooError, match=r"\(WHILE\): a quantized loop needs a constant trip count"):
        convert_model(build_model(*make_while(quantized=True)))


def test_branch_assigns_a_variable():
    """`y` is the last `x` of a step with `n` above 1."""

    def make_assignment(value):
        handle = Tensor("resource")
        create = make_operator("VAR_HANDLE", [], handle, "VarHandle", container=b"", sharedName=b"last")
        return [create, make_operator("ASSIGN_VARIABLE", [handle, value], [])]

    x, condition, create = make_rows(), Tensor("bool"), make_assignment(X)[0]
    branches = {"thenSubgraphIndex": Subgraph([x], [], make_assignment(x)), "elseSubgraphIndex": Subgraph([x], [], [])}
    content = build_model(
        make_operator("CALL_ONCE", [], [], "CallOnce", initSubgraphIndex=Subgraph([], [], make_assignment(X))),
        make_operator("GREATER", [make_counter(name="n"), 1], condition),
        make_operator("IF", [condition, make_rows(name="x")], [], "If", **branches),
        create,
        make_operator("READ_VARIABLE", create[2], make_rows(name="y")),
    )
    run = FloatRunner(graph := convert_model(content))
    state = create_initial_state(graph)
    for step, (count, factor) in enumerate([(0, 1), (2, 3), (0, 3), (2, 5)], 2):
        outputs, state = run(state | {"x": step * X, "n": np.array(count, np.int32)}), {}
        np.testing.assert_array_equal(outputs["y"], factor * X)


def test_endless_loop_is_rejected(monkeypatch):
    monkeypatch.setattr("zooquant.frontends.control_flow.MAX_UNROLLED_ITERATIONS", 20)
    with pytest.raises(ZooError, match="its loops exceed the limit of 20 iterations"):
        convert_model(build_model(*make_while(count=3, step=0)))


@pytest.mark.parametrize("index", [0, 9])
def test_invalid_subgraph_index_is_rejected(index):
    file = schema.ModelT.InitFromPackedBuf(build_model(*make_if()))
    file.subgraphs[0].operators[1].builtinOptions.elseSubgraphIndex = index
    with pytest.raises(ZooError, match="damaged"):
        convert_model(serialize_model(file))

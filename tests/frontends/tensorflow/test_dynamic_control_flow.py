"""Branches and loops whose conditions depend on the data, in graphs that are written node by node."""

import numpy as np
import pytest

from support import list_op_types, make_normal
from zooquant import frontends
from zooquant.config.source import ModelSource
from zooquant.frontends.tensorflow.messages import MESSAGES
from zooquant.ir.runner import FloatRunner

WEIGHT, X = make_normal(4, 4) / 2, make_normal(2, 4, seed=1)
TYPE_CODES = {"float32": 1, "int32": 3}


def add_node(body, name, op, /, *inputs, **attributes):
    node = body.node.add(name=name, op=op, input=inputs)
    for key, value in attributes.items():
        node.attr.add(key=key, value=value)


def encode_array(array):
    shape = {"dim": [{"size": length} for length in array.shape]}
    return {"type": TYPE_CODES[array.dtype.name]}, {"shape": shape}


def add_constant(body, name, array, *controls):
    dtype, shape = encode_array(array)
    tensor = {"dtype": dtype["type"], "content": array.tobytes(), **shape}
    add_node(body, name, "Const", *controls, dtype=dtype, value={"tensor": tensor})


def create_graph():
    graph = MESSAGES["Graph"](versions={"producer": 1000})
    for name, array in (("x", X), ("n", np.int32(0))):
        add_node(graph, name, "Placeholder", **dict(zip(("dtype", "shape"), encode_array(array), strict=True)))
    for name, array in (("w", WEIGHT), ("zero", np.int32(0))):
        add_constant(graph, name, array)
    return graph


def add_function(graph, name, results):
    names = [{"name": f"result{index}"} for index in range(len(results))]
    return graph.library.function.add(
        signature={"name": name, "inputs": [{"name": key} for key in "ixwn"], "outputs": names},
        results=[{"key": key["name"], "value": result} for key, result in zip(names, results, strict=True)],
    )


def build_functional_loop():
    """y = x @ w^n"""
    graph = create_graph()
    add_node(add_function(graph, "test", ["less:z:0"]), "less", "Less", "i", "n")
    body = add_function(graph, "update", ["next:z:0", "product:product:0", "same:output:0", "n"])
    add_constant(body, "one", np.int32(1))
    add_node(body, "next", "AddV2", "i", "one:output:0")
    add_node(body, "product", "MatMul", "x", "w")
    add_node(body, "same", "Identity", "w")
    functions = {"cond": {"func": {"name": "test"}}, "body": {"func": {"name": "update"}}}
    add_node(graph, "loop", "While", "zero", "x", "w", "n", **functions)
    add_node(graph, "y", "Identity", "loop:1")
    return graph


def build_lowered_loop():
    """The same in TensorFlow 1's nodes."""
    graph = create_graph()
    for key, initial, updated in (("i", "zero", "next"), ("x", "x", "product"), ("w", "w", "w/switch:1")):
        add_node(graph, f"{key}/enter", "Enter", initial, frame_name={"s": b"loop"})
        add_node(graph, f"{key}/merge", "Merge", f"{key}/enter", f"{key}/next")
        add_node(graph, f"{key}/switch", "Switch", f"{key}/merge", "condition")
        add_node(graph, f"{key}/next", "NextIteration", updated)
        add_node(graph, f"{key}/exit", "Exit", f"{key}/switch")
    add_node(graph, "n/enter", "Enter", "n", frame_name={"s": b"loop"})
    add_node(graph, "less", "Less", "i/merge", "n/enter")
    add_node(graph, "condition", "LoopCond", "less")
    add_constant(graph, "one", np.int32(1))
    add_node(graph, "next", "AddV2", "i/switch:1", "one")
    add_node(graph, "product", "MatMul", "x/switch:1", "w/switch:1")
    add_node(graph, "y", "Identity", "x/exit")
    return graph


def build_nested_branches():
    """y = x @ w^min(n, 2), where the outer Merge's first input is the inner Merge."""
    graph = create_graph()
    add_constant(graph, "one", np.int32(1))
    add_node(graph, "positive", "Less", "zero", "n")
    for key in ("x", "w", "n", "one"):
        add_node(graph, f"{key}/outer", "Switch", key, "positive")
    add_node(graph, "once", "MatMul", "x/outer:1", "w/outer:1")
    add_node(graph, "small", "LessEqual", "n/outer:1", "one/outer:1")
    add_node(graph, "once/inner", "Switch", "once", "small")
    add_node(graph, "w/inner", "Switch", "w/outer:1", "small")
    add_node(graph, "twice", "MatMul", "once/inner", "w/inner")
    add_node(graph, "inner", "Merge", "twice", "once/inner:1")
    add_node(graph, "y", "Merge", "inner", "x/outer")
    return graph


@pytest.mark.parametrize("build", [build_functional_loop, build_lowered_loop, build_nested_branches])
def test_result_follows_the_condition(tmp_path, build):
    (path := tmp_path / "model.pb").write_bytes(build().SerializeToString())
    graph = frontends.convert_model(ModelSource(model=str(path), outputs=["y"])).graph
    for count in range(3):
        expected = X @ np.linalg.matrix_power(WEIGHT, count)
        np.testing.assert_allclose(FloatRunner(graph)({"x": X, "n": np.array(count, "i4")})["y"], expected, atol=1e-5)
    folded = frontends.convert_model(ModelSource(model=str(path), outputs=["y"], constants={"n": 2})).graph
    assert list_op_types(folded) == ["Gemm", "Gemm"]
    np.testing.assert_allclose(FloatRunner(folded)({"x": X})["y"], expected, atol=1e-5)


@pytest.mark.parametrize("build", [build_functional_loop, build_lowered_loop])
def test_invariant_weights_stay_constant_in_the_loop_body(tmp_path, build):
    (path := tmp_path / "model.pb").write_bytes(build().SerializeToString())
    graph = frontends.read_model(ModelSource(model=str(path), outputs=["y"])).graph
    (body,) = (node.attributes["body"].value for node in graph if node.op_type == "Loop")
    (product,) = (node for node in body if node.op_type in ("MatMul", "Gemm"))
    assert product.inputs[1].const_value is not None

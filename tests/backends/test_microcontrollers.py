"""TensorFlow Lite Micro and Ethos-U: substituted operators, C source, arena size and Vela's results."""

import subprocess
import sys

import numpy as np
import onnx
import pytest

import zooquant
from support import convert_onnx_text, make_normal, make_random_feeds, parse_onnx_model
from tflite_files import assert_equal_in_runtime, quantize
from zooquant.backends.ethos_u import EthosOptions
from zooquant.backends.ethos_u.vela import compile_file
from zooquant.backends.isolation import RuntimeFailure, run_isolated
from zooquant.backends.tflite.runtime import LiteRtRuntime
from zooquant.backends.tflite_micro.runtime import MicroRuntime, measure_arena
from zooquant.errors import ZooError
from zooquant.ir.runner import FloatRunner
from zooquant.simulator.executor import Simulator
from zooquant.targets import load_target

CONSTANTS = {
    "point": make_normal(4, 4, 1, 1),
    "dense": make_normal(4, 4, 7, 7),
    "depthwise": make_normal(4, 1, 7, 7),
    "slope": make_normal(4, 1, 1),
    "gain": make_normal(12),
    "matrix": make_normal(12, 200),
    "triple": np.float32([1, 1, 3, 3]),
    "half": np.float32([1, 1, 0.5, 0.5]),
    "pads": [0, 0, 1, 1] * 2,
    "order": [2, 0, 1],
    "one": [1],
    "two": [2],
    "four": [4],
    "root": 1.5,
}
HOSTILE_NAME = 'y */ "é"??/\\\n#error'


def build_graph(*bodies):
    """One output for each of `bodies`, which read the convolved image `t`."""
    lines = " ".join(f"y{index} = {body}" for index, body in enumerate(bodies))
    outputs = ", ".join(f"y{index}" for index in range(len(bodies)))
    text = f"(float[1,4,12,12] x) => ({outputs}) {{ t = Conv(x, point) {lines} }}"
    return convert_onnx_text(text, **{key: value for key, value in CONSTANTS.items() if key in text})


def write_file(graph, target, precision):
    names = ["x", *(node.outputs[0].name for node in graph if node.outputs[0].dtype.is_floating_point())]
    model = quantize(graph, target, overrides=[{"tensor": name, "precision": precision} for name in names])
    return model, assert_equal_in_runtime(model, make_random_feeds(graph, 0))


def compile_content(content, directory, target="ethos-u55", **options):
    (directory / "model.tflite").write_bytes(content)
    return compile_file(directory, load_target(target), EthosOptions(**options))


@pytest.mark.parametrize("precision", ["int8", "int16", "float"])
def test_micro_composes_the_operators_that_it_lacks(precision):
    graph = build_graph(
        *("Gelu(t)", "Sign(t)", "LRN<size=3>(t)", "ArgMax<axis=1>(t)", "Softmax(t)", "MatMul(t, matrix)"),
        *("LayerNormalization(t, gain)", "Gather<axis=1>(t, order)", "ReduceProd(t, one)", "Sigmoid(t)", "Pow(y9, root)"),
    )  # fmt: skip
    model, file = write_file(graph, "tflite-micro", precision)
    assert not file.custom_nodes
    LiteRtRuntime(file.content)
    if precision == "float":
        feeds = make_random_feeds(graph, 0)
        actual = Simulator(model)(feeds)
        for key, expected in FloatRunner(graph)(feeds).items():
            np.testing.assert_allclose(actual[key], expected, rtol=1e-4, atol=1e-4)


def test_micro_int16_rsqrt_and_softmax_on_many_values():
    text = "(float[1,20000,4] x) => (y, z) { y = LayerNormalization(x, gain) z = Softmax(x) }"
    write_file(convert_onnx_text(text, gain=make_normal(4)), "tflite-micro", "int16")


def test_the_arena_is_the_smallest_that_loads():
    content = write_file(build_graph("MatMul(t, matrix)"), "tflite-micro", "int8")[1].content
    arena_bytes = run_isolated(measure_arena, content)
    assert 4 * 12 * 200 < arena_bytes < 30_000
    MicroRuntime(content, arena_bytes)
    with pytest.raises(RuntimeFailure, match=r"allocate|SIGSEGV"):
        run_isolated(MicroRuntime, content, arena_bytes - 256)


def test_c_source_compiles_and_holds_the_file_and_its_golden_tensors(tmp_path):
    source = parse_onnx_model("(float[1,4,3,3] x) => (y) { y = Conv(x, point) }", point=CONSTANTS["point"])
    source.graph.node[-1].output[0] = source.graph.output[0].name = HOSTILE_NAME
    onnx.save(source, tmp_path / "2 nets.onnx")
    model = zooquant.load_model(tmp_path / "2 nets.onnx")
    quantized = zooquant.quantize_model(model, {"x": make_normal(2, 4, 3, 3)}, "tflite-micro", method="minmax")
    assert zooquant.export_model(quantized, tmp_path).columns["runtime_operators"] == ["CONV_2D"]
    (tmp_path / "main.c").write_text(
        '#include <stdio.h>\n#include "model.h"\n#include "golden.h"\n'
        "#define DUMP(name) fwrite(model_2_nets_##name, sizeof model_2_nets_##name, 1, stdout)\n"
        "int main(void) { DUMP(tflite); DUMP(golden_input_0); DUMP(golden_output_0);\n"
        "  return (uintptr_t)model_2_nets_tflite % 16; }\n"
    )
    flags = ["-std=c11", "-pedantic", "-Wall", "-Werror"]
    subprocess.run(["gcc", *flags, "main.c", "model.c", "golden.c", "-o", "main"], cwd=tmp_path, check=True)
    golden = np.load(tmp_path / "golden.npz")
    tensors = [golden[key].transpose(0, 2, 3, 1).tobytes() for key in ("x", HOSTILE_NAME)]
    assert subprocess.check_output([tmp_path / "main"]) == b"".join(
        [(tmp_path / "model.tflite").read_bytes(), *tensors]
    )
    assert "resolver.AddConv2D();" in (tmp_path / "model.h").read_text()


@pytest.mark.parametrize(
    ("target", "precision"), [("ethos-u55", "int8"), ("ethos-u55", "int16"), ("ethos-u85", "int8")]
)
def test_the_npu_runs_layers_whose_plain_form_falls_back(tmp_path, target, precision):
    graph = build_graph(
        "Conv<strides=[4,4], pads=[1,1,2,2]>(t, dense)",
        "Conv<strides=[4,4], pads=[1,1,2,2], group=4>(t, depthwise)",
        "ConvTranspose<strides=[3,3]>(t, dense)",
        "MaxPool<kernel_shape=[6,6], strides=[4,4], pads=[1,1,1,1]>(t)",
        "AveragePool<kernel_shape=[9,1], pads=[4,0,4,0]>(t)",
        *("ReduceMean(t, one)", "PRelu(t, slope)", "Mish(t)", "Resize(t,, triple)", "Resize(t,, half)"),
        *("Slice(t, one, four, one, two)", 'Pad<mode="edge">(t, pads)', "Gather<axis=1>(t, order)"),
    )  # fmt: skip
    columns = compile_content(write_file(graph, target, precision)[1].content, tmp_path, target)
    assert (columns["cpu_fallbacks"], columns["runtime_operators"], len(columns["notes"])) == ([], ["ethos-u"], 1)
    assert min(columns["npu_cycles"], columns["sram_bytes"], columns["flash_bytes"]) > 0


def test_cpu_fallbacks_have_reasons_and_do_not_stop_vela(tmp_path):
    graph = build_graph("ArgMax<axis=1>(t)", "Greater(t, root)")
    columns = compile_content(write_file(graph, "ethos-u55", "int16")[1].content, tmp_path)
    fallbacks = {fallback["operator"]: fallback for fallback in columns["cpu_fallbacks"]}
    assert {"ARG_MIN", "GREATER"} <= fallbacks.keys() and columns["cpu_operators"] >= len(fallbacks)
    assert fallbacks["GREATER"]["tensor"] and fallbacks["GREATER"]["reason"]
    assert "Vela's estimate" in columns["notes"][0]


def test_vela_options_apply(tmp_path, monkeypatch):
    content = write_file(build_graph("Conv(t, dense)"), "ethos-u55", "int8")[1].content
    small = compile_content(content, tmp_path, accelerator="ethos-u55-32", memory_mode="Sram_Only")
    assert small["npu_cycles"] > compile_content(content, tmp_path)["npu_cycles"]
    assert "Ethos_U55_32" in small["notes"][0] and "Sram_Only" in small["notes"][0]
    with pytest.raises(ZooError, match=r"Vela cannot compile.*Unknown_Board"):
        compile_content(content, tmp_path, system_config="Unknown_Board")
    with pytest.raises(ZooError, match="ethos-u85-512 has other operators"):
        load_target("ethos-u55").configure(EthosOptions(accelerator="ethos-u85-512"))
    monkeypatch.setitem(sys.modules, "ethosu.vela", None)
    with pytest.raises(ZooError, match="pip install ethos-u-vela"):
        compile_content(content, tmp_path)

"""Comparisons with tpu-mlir's recorded results. `conformance/check_cv18xx.py --record` writes those files."""

import re
from pathlib import Path

import numpy as np
import onnx
import pytest

from cv18xx import every_operator, preprocessing_cases
from support import write_samples
from zooquant import frontends
from zooquant.backends.cv18xx.export import write_cvitek
from zooquant.calibration.statistics import collect_statistics
from zooquant.config.calibration import QuantizationSettings
from zooquant.config.source import ModelSource
from zooquant.errors import ZooError
from zooquant.evaluation.dumps import find_first_difference
from zooquant.quantization.pipeline import quantize_graph
from zooquant.simulator.executor import Simulator
from zooquant.targets import load_target

RECORDED = Path(__file__).parent / "recorded"
TABLE = (RECORDED / "calibration_table").read_text()
(FEEDS,) = every_operator.make_samples(1)


@pytest.fixture(scope="module")
def build_simulator(tmp_path_factory):
    directory = tmp_path_factory.mktemp("operators")
    onnx.save(every_operator.build_model(), directory / "model.onnx")
    source, samples = (
        frontends.convert_model(ModelSource(model=f"{directory}/model.onnx")).graph,
        write_samples([FEEDS], directory),
    )
    statistics = collect_statistics(source, samples.iter_batches())

    def build(mode="int8", table=TABLE, qtable=None):
        (directory / "table").write_bytes(table.encode())
        (directory / "qtable").write_text(qtable or "\n".join(every_operator.MIXED) * (mode == "mixed"))
        graph, target = source.clone(), load_target("cv18xx-bf16" if mode == "bf16" else "cv18xx")
        method = QuantizationSettings(table=f"{directory}/table", qtable=f"{directory}/qtable")
        return Simulator(quantize_graph(graph, statistics, samples, method, target))

    return build


def has_equal_tensors(first, second):
    expected, actual = first(FEEDS, keep_all=True), second(FEEDS, keep_all=True)
    return expected.keys() == actual.keys() and all(np.array_equal(expected[key], actual[key]) for key in expected)


@pytest.mark.parametrize("mode", ["int8", "bf16", "mixed"])
def test_every_layer_matches_tpu_mlir(build_simulator, mode):
    simulator = build_simulator(mode)
    pairs = every_operator.pair_with_vendor_tensors(simulator, FEEDS, dict(np.load(RECORDED / f"{mode}.npz")))
    assert len(pairs) == 37 and not simulator.table.notes
    for key, (expected, actual) in pairs.items():
        np.testing.assert_array_equal(actual, expected, err_msg=key)


def test_preprocessing_matches_tpu_mlir(tmp_path):
    image, recorded = preprocessing_cases.write_image(tmp_path), np.load(RECORDED / "preprocessed.npz").values()
    for case, expected in zip(preprocessing_cases.CASES, recorded, strict=True):
        np.testing.assert_array_equal(
            preprocessing_cases.preprocess_image(case, image), expected.ravel(), err_msg=str(case)
        )


@pytest.mark.parametrize("mode", ["int8", "mixed"])
def test_written_tables_read_back(build_simulator, tmp_path, mode):
    simulator = build_simulator(mode)
    write_cvitek(simulator.model, tmp_path)
    table, qtable = ((tmp_path / file).read_text() for file in ("calibration_table", "qtable"))
    assert has_equal_tensors(simulator, build_simulator(table=table, qtable=qtable))


@pytest.mark.parametrize(
    "edit",
    [
        lambda text: "\ufeff" + text.replace("\n", "  \r\n\r\n").replace(" ", "\t"),
        lambda text: "\n".join(" ".join(line.split()[:2]) for line in text.splitlines()),
        lambda text: text + "\n#int4_th\nrelu_Relu 0.5 0 1\n",
    ],
)
def test_table_format_variants_are_equivalent(build_simulator, edit):
    assert has_equal_tensors(build_simulator(), build_simulator(table=edit(TABLE)))


def test_a_missing_threshold_is_calibrated_and_reported(build_simulator):
    (note,) = build_simulator(table=TABLE.replace("mixed_Conv", "#")).table.notes
    assert "lacks 1 tensors, first 'mixed'" in note


@pytest.mark.parametrize(
    "files, message",
    [
        ({"table": "x 1 0 1\nother_Conv 1 0 1"}, "names none of the model's layers"),
        ({"table": "relu_Relu nan 0 1"}, "line 1: expected"),
        ({"table": "relu_Relu 1,5 0 1"}, "line 1: expected"),
        ({"table": "relu_Relu 1\nrelu_Relu 2"}, "line 2: 'relu_Relu' is given twice"),
        ({"table": TABLE + "weight stem 1 2 3 4"}, "for weights are not supported"),
        ({"qtable": "rellu_Relu BF16"}, "no layer 'rellu_Relu'; the nearest known one is 'relu_Relu'"),
        ({"qtable": "relu_Relu INT4"}, "line 1: expected"),
    ],
)
def test_invalid_tables_are_refused(build_simulator, files, message):
    with pytest.raises(ZooError, match=message):
        build_simulator(**files)


@pytest.mark.parametrize("mode", ["int8", "bf16", "mixed"])
def test_the_vendors_dump_has_no_difference(build_simulator, mode):
    other_input = {"x": FEEDS["x"] * 2}
    first, note = find_first_difference(str(RECORDED / f"{mode}.npz"), build_simulator(mode), other_input)
    assert first is None and " has 36 of " in note


@pytest.mark.parametrize("dequantized", [False, True])
def test_a_dump_names_its_first_difference(build_simulator, tmp_path, dequantized):
    simulator, dump = build_simulator(), dict(np.load(RECORDED / "int8.npz"))
    dump["skip_Relu"].flat[3] += 1
    dump["logits_Gemm"][:] = 0
    if dequantized:
        dump |= {f"{key}_Relu": simulator.dequantize(key, dump[f"{key}_Relu"]) for key in ("relu", "skip")}
    np.savez(tmp_path / "dump.npz", **dump)
    first, _ = find_first_difference(f"{tmp_path}/dump.npz", simulator, FEEDS)
    assert "'skip' differs in 1 of 64 values, by up to 1 steps" in first


def test_a_dump_with_unknown_names_or_wrong_values_fails(build_simulator, tmp_path):
    np.savez(tmp_path / "foreign.npz", x=FEEDS["x"], other=np.ones(3))
    with pytest.raises(ZooError, match="names none"):
        find_first_difference(f"{tmp_path}/foreign.npz", build_simulator(), FEEDS)
    for wrong in (np.zeros((1, 4), np.float32), np.full((1, 4), np.nan), np.ones((1, 5))):
        np.savez(tmp_path / "wrong.npz", scores_Softmax_f32=wrong)
        assert "'scores'" in find_first_difference(f"{tmp_path}/wrong.npz", build_simulator(), FEEDS)[0]


def test_the_mlir_module_is_well_formed_and_matches_the_vendors_layers(build_simulator, tmp_path):
    simulator = build_simulator()
    write_cvitek(simulator.model, tmp_path)
    text, weights = (tmp_path / "model.mlir").read_text(), dict(np.load(tmp_path / "weights.npz"))
    pattern = r'(%\d+) = "top\.(\w+)"\((.*?)\)(.*) : \((.*)\) -> (tensor<.*>) loc\("(.*)"\)'
    types, operations = {"%0": "none", "%arg0": "tensor<1x4x8x8xf32>"}, {}
    for result, op_type, operands, attributes, operand_types, result_type, name in re.findall(pattern, text):
        assert ", ".join(types[operand] for operand in re.findall(r"%\w+", operands)) == operand_types, name
        types[result] = result_type
        operations[name] = op_type, tuple(map(int, re.findall(r"(\d+)x", result_type))), attributes
    assert len(operations) == text.count('"top.') - 1  # all but top.None
    weight_shapes = {name: shape for name, (op_type, shape, _) in operations.items() if op_type == "Weight"}
    assert weight_shapes == {name: array.shape for name, array in weights.items()}

    vendor_tensors = dict(np.load(RECORDED / "int8.npz"))
    shared_names = operations.keys() & vendor_tensors.keys()
    assert len(shared_names) >= 35
    for name in shared_names:
        assert np.prod(operations[name][1]) == vendor_tensors[name].size, name
    op_type, shape, attributes = operations["mixed_Conv"]
    assert (op_type, shape) == ("Conv", (1, 4, 4, 4))
    assert "strides = [2 : i64, 2 : i64]" in attributes and "pads = [0 : i64, 0 : i64, 1 : i64, 1 : i64]" in attributes
    assert "do_relu = true" in operations["relu_Relu"][2]
    returned = re.search(r"return (.*) : (.*)", text)
    assert [types[result] for result in returned[1].split(", ")] == returned[2].split(", ")
    assert returned[2].count("tensor") == len(simulator.graph.outputs)

"""The TensorFlow front end against TensorFlow's outputs, on the models from make_cases.py and published ones."""

import shutil
import zipfile
from collections import Counter
from pathlib import Path

import numpy as np
import pytest

from support import assert_matches, compute_min_sqnr, create_simulator, list_op_types, load_reference
from zooquant import frontends
from zooquant.config.source import ModelSource
from zooquant.errors import ZooError
from zooquant.frontends.tensorflow.messages import MESSAGES
from zooquant.ir.graph import to_source_layout
from zooquant.ir.runner import FloatRunner

ARCHIVE = Path(__file__).with_name("cases.zip")
CASES = sorted({name.split("/")[0] for name in zipfile.ZipFile(ARCHIVE).namelist()})


@pytest.fixture(scope="module")
def cases(tmp_path_factory):
    shutil.unpack_archive(ARCHIVE, directory := tmp_path_factory.mktemp("cases"))
    return directory


def load_case(directory, **settings):
    model = directory / "model.pb" if (directory / "model.pb").exists() else directory
    return frontends.convert_model(ModelSource(model=str(model), **settings)).graph, *load_reference(
        directory / "reference.npz"
    )


def edit_case(cases, case, tmp_path, edit):
    """Copies a frozen case to `tmp_path`, after `edit` has modified its nodes (a dict by name)."""
    graph = MESSAGES["Graph"].FromString((cases / case / "model.pb").read_bytes())
    edit({node.name: node for node in graph.node})
    (tmp_path / "model.pb").write_bytes(graph.SerializeToString())
    shutil.copy(cases / case / "reference.npz", tmp_path)
    return tmp_path


@pytest.mark.parametrize("case", CASES)
def test_outputs_match_tensorflow(cases, case):
    graph, feeds, expected = load_case(cases / case)
    actual = FloatRunner(graph)(feeds)
    assert_matches(actual, expected, 1e-5)
    assert {key: actual[key].dtype for key in expected} == {key: y.dtype for key, y in expected.items()}
    assert [value.name for value in graph.inputs] == list(feeds)


@pytest.mark.parametrize("case", ["dilated", "control", "control_v1"])
def test_default_outputs_are_the_sink_nodes(cases, case):
    graph, _, expected = load_case(cases / case)
    assert [value.name for value in graph.outputs] == list(expected)


def test_space_to_batch_pattern_becomes_dilated_conv(cases):
    assert list_op_types(load_case(cases / "dilated")[0]) == [
        "Transpose",
        "Conv",
        "Relu",
        "Conv",
        "Reshape",
        "Conv",
        "Transpose",
    ]


def test_keras_model_has_only_boundary_transposes(cases):
    graph, feeds, _ = load_case(cases / "keras_image")
    assert Counter(list_op_types(graph))["Transpose"] == 2
    assert {"Swish", "HardSwish"} <= set(list_op_types(graph))
    assert not {"BatchNormalization", "Pad", "Identity"} & set(list_op_types(graph))
    assert compute_min_sqnr(graph, create_simulator(graph, "tflite", [feeds]), feeds) > 20


def test_1d_layers_fold_bias_and_quantize(cases):
    graph, feeds, _ = load_case(cases / "keras_sequence")
    assert list_op_types(graph)[:6] == ["Transpose", "Conv", "Relu", "Conv", "Relu", "MaxPool"]
    assert compute_min_sqnr(graph, create_simulator(graph, "tflite", [feeds]), feeds) > 15


def test_layer_normalization_is_one_node(cases):
    for case in ("keras_sequence", "normalization"):
        assert list_op_types(load_case(cases / case)[0]).count("LayerNormalization") == 1


def test_tensordot_becomes_one_linear_node(cases):
    assert list_op_types(load_case(cases / "reductions", outputs=["Tensordot"])[0]) == ["Linear"]


def test_function_tensor_keeps_its_name_and_can_be_an_output(cases):
    graph, feeds, _ = load_case(cases / "keras_image")
    joined = next(node.outputs[0] for node in graph if node.op_type == "Concat")
    assert joined.name.endswith("concatenate/concat")
    source_layout_output = to_source_layout(joined, FloatRunner(graph, [joined.name])(feeds)[joined.name])
    subgraph, _, _ = load_case(cases / "keras_image", outputs=[joined.name])
    assert source_layout_output.shape == (1, 4, 4, 8)
    assert_matches(FloatRunner(subgraph)(feeds), {joined.name: source_layout_output})


def test_tensor_named_in_shapes_becomes_an_input(cases):
    head, feeds, expected = load_case(cases / "dilated", outputs=["Relu:0"])
    tail, _, _ = load_case(cases / "dilated", shapes={"Relu:0": [1, 6, 7, 4]})
    assert_matches(FloatRunner(tail)({"Relu": FloatRunner(head)(feeds)["Relu:0"]}), expected)


def test_training_flag_defaults_to_false(cases, tmp_path):
    def remove_default(nodes):
        nodes["training"].op = "Placeholder"
        del nodes["training"].input[:]

    graph, feeds, expected = load_case(edit_case(cases, "control_v1", tmp_path, remove_default))
    assert_matches(FloatRunner(graph)(feeds), expected)


@pytest.mark.parametrize("case", ["control", "control_v1"])
def test_data_dependent_branch_is_converted(cases, case):
    """The second output adds 1 or 2 to the input."""
    _, feeds, expected = load_case(cases / case)
    key = list(expected)[1]
    graph, _, _ = load_case(cases / case, shapes={"training": []}, outputs=[key])
    for training in (False, True):
        actual = FloatRunner(graph)(feeds | {"training": np.array(training)})
        assert_matches(actual, {key: expected[key] - training})
    folded, _, _ = load_case(cases / case, constants={"training": True}, outputs=[key])
    assert list_op_types(folded) == ["Add"]
    assert_matches(FloatRunner(folded)(feeds), actual)
    with pytest.raises(ZooError, match=r"\(RandomUniform\): unsupported operator"):
        load_case(cases / case, shapes={"training": []})


def test_every_unsupported_node_is_listed(cases, tmp_path):
    def add_unsupported_nodes(nodes):
        nodes["MaxPool2d"].op = "FractionalMaxPool"
        nodes["AvgPool2D"].attr.add(key="rounding").value.s = b"up"

    with pytest.raises(ZooError, match=r"'MaxPool2d' \(FractionalMaxPool\): unsupported .*'AvgPool2D'.*'rounding'"):
        load_case(edit_case(cases, "pools", tmp_path, add_unsupported_nodes))


def truncate_file(path):
    path.write_bytes(path.read_bytes()[: path.stat().st_size // 3])


def flip_bits(path):
    path.write_bytes(bytes(np.frombuffer(path.read_bytes(), np.uint8) ^ 1))


def swap_variables(path):
    shutil.rmtree(path)
    shutil.copytree(path.parents[1] / "keras_sequence/variables", path)


DATA = "variables/variables.data-00000-of-00001"


@pytest.mark.parametrize(
    ("file", "corrupt", "message"),
    [
        ("saved_model.pb", truncate_file, "saved_model.pb: is truncated"),
        ("saved_model.pb", lambda path: path.write_bytes(b""), "holds no TensorFlow graph"),
        ("variables/variables.index", truncate_file, "variables.index: is truncated"),
        ("variables/variables.index", Path.unlink, "variables.index: No such file"),
        (DATA, lambda path: path.write_bytes(b"0"), "00001: is truncated"),
        (DATA, flip_bits, "wrong checksum"),
        (DATA, Path.unlink, "00001: No such file"),
        ("variables", swap_variables, "another model"),
    ],
)
def test_corrupt_saved_model_error_names_the_cause(tmp_path, file, corrupt, message):
    shutil.unpack_archive(ARCHIVE, tmp_path)
    corrupt(tmp_path / "keras_image" / file)
    with pytest.raises(ZooError, match=message):
        load_case(tmp_path / "keras_image")


def test_source_files_include_the_checkpoint(cases):
    files = ModelSource(model=str(cases / "keras_image")).list_files()
    assert [Path(file).name for file in files] == ["saved_model.pb", Path(DATA).name, "variables.index"]


@pytest.mark.parametrize("name", ["fsrcnn_x2", "kws_dscnn_savedmodel", "mnist_softmax", "mobilenet_v1_025_224"])
def test_published_models_match_reference(test_data, name):
    (model,) = (test_data / "zoo/tensorflow" / name).glob("*.pb")
    feeds, expected = load_reference(model.with_suffix(".ref.npz"))
    source = ModelSource(model=str(model), shapes={key: x.shape for key, x in feeds.items()}, outputs=list(expected))
    graph = frontends.convert_model(source, feeds).graph
    assert_matches(FloatRunner(graph)(feeds), expected)
    inner_op_types = list_op_types(graph)[
        1 : max((index for index, node in enumerate(graph) if node.op_type == "Conv"), default=0)
    ]
    assert "Transpose" not in inner_op_types


def test_truncated_variables_get_an_error_row(zoo):
    shutil.unpack_archive(ARCHIVE, zoo.directory)
    (zoo.directory / "keras_image" / DATA).write_bytes(b"0")
    np.save(zoo.directory / "x.npy", np.ones((2, 8, 8, 3), "f"))
    assert zoo.run({"models": {"net": {"model": "keras_image", "calibration": {"data": "x.npy"}}}}).returncode
    row = zoo.read_accuracy().loc["net", "tflite"]
    assert (row.status, row.format) == ("error", "tensorflow")
    assert "00001: is truncated" in row.message

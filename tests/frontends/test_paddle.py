"""Programs that Paddle 2 and 3 exported and ran (see make_paddle_cases.py), and the demo's detector."""

import json
import shutil
import zipfile
from pathlib import Path

import numpy as np
import pytest

from support import DEMO, create_simulator, make_normal
from zooquant import frontends
from zooquant.config.source import ModelSource
from zooquant.errors import ZooError
from zooquant.frontends.paddle.parameters import read_parameters
from zooquant.frontends.paddle.protobuf_program import MESSAGES, read_protobuf
from zooquant.ir.postprocessing import list_compared_tensors
from zooquant.ir.runner import FloatRunner

ARCHIVES = sorted(Path(__file__).parent.glob("paddle?.zip"))
CASES = [
    f"{a.stem}/{key}" for a in ARCHIVES for key in zipfile.ZipFile(a).namelist() if key.endswith(("model", "json"))
]
SSD, FEEDS = DEMO / "models/ssd.pdmodel", {"image": np.abs(make_normal(1, 3, 48, 48))}


@pytest.fixture(scope="module")
def case_directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("paddle")
    for archive in ARCHIVES:
        shutil.unpack_archive(archive, directory / archive.stem)
    return directory


@pytest.mark.parametrize("case", CASES)
def test_outputs_match_paddle(case_directory, case):
    expected = dict(np.load((case_directory / case).with_suffix(".npz")))
    feeds = {key: expected.pop(key) for key in list(expected) if key.startswith("x")}
    source = ModelSource(model=str(case_directory / case), shapes={key: array.shape for key, array in feeds.items()})
    results = FloatRunner(frontends.convert_model(source, feeds).graph)(feeds)
    for (key, actual), expected_array in zip(results.items(), expected.values(), strict=True):
        np.testing.assert_allclose(actual, expected_array, rtol=1e-5, atol=1e-5, strict=True, err_msg=key)


def compute_logits(model):
    return FloatRunner(frontends.convert_model(ModelSource(model=str(model), outputs=["logits"])).graph)(FEEDS)[
        "logits"
    ]


def test_all_parameter_file_layouts_load_the_same_model(tmp_path):
    shutil.copy(SSD, tmp_path / "__model__")
    for key, array in read_parameters(
        SSD.with_suffix(".pdiparams"), read_protobuf(SSD.read_bytes()).parameters
    ).items():
        header = MESSAGES["Tensor"](data_type=5, dims=array.shape).SerializeToString()
        (tmp_path / key).write_bytes(bytes(16) + len(header).to_bytes(4, "little") + header + array.tobytes())
    np.testing.assert_equal(compute_logits(tmp_path), compute_logits(SSD))
    assert str(tmp_path / "conv0.w") in ModelSource(model=str(tmp_path)).list_files()
    (tmp_path / "conv0.w").unlink()
    with pytest.raises(ZooError, match=r"conv0\.w: No such file"):
        compute_logits(tmp_path)
    shutil.copy(SSD.with_suffix(".pdiparams"), tmp_path / "__params__")
    np.testing.assert_equal(compute_logits(tmp_path / "__model__"), compute_logits(SSD))


@pytest.mark.parametrize(
    ("suffix", "corrupt", "message"),
    [
        (".pdiparams", lambda data: data[:-9], "ssd.pdiparams: ends within parameter 'offsets.conv.w'"),
        (".pdiparams", lambda data: data * 2, "holds more than the 12 declared parameters"),
        (
            ".pdiparams",
            lambda data: data[data.index(bytes(16), 80) :],
            r"'conv0.b' is stored as float32 \[16, 3, 3, 3\], instead of float32 \[16\]",
        ),
        (".pdiparams", lambda data: b"version https://git-lfs", "is not a Paddle inference parameter file"),
        (".pdmodel", lambda data: data[:-9], "ssd.pdmodel: the file is truncated"),
        (".pdmodel", lambda data: b"", "ssd.pdmodel: the file is truncated"),
        (".pdmodel", lambda data: data.replace(b"softmax", b"softmix"), r"\(softmix\): unsupported operator"),
        (".pdmodel", lambda data: data.replace(b"nms_top_k", b"nms_top_q"), "unsupported attribute 'nms_top_q'"),
    ],
)
def test_corrupt_file_error_names_the_cause(tmp_path, suffix, corrupt, message):
    for file in DEMO.glob("models/ssd.*"):
        (tmp_path / file.name).write_bytes(corrupt(file.read_bytes()) if file.suffix == suffix else file.read_bytes())
    with pytest.raises(ZooError, match=message):
        frontends.read_model(ModelSource(model=str(tmp_path)))


def test_unrelated_json_is_rejected(tmp_path):
    (tmp_path / "config.json").write_text(json.dumps({"layers": []}))
    with pytest.raises(ZooError, match="has another format"):
        frontends.read_model(ModelSource(model=str(tmp_path / "config.json")))


def test_detector_is_compared_on_its_nms_inputs():
    graph = frontends.convert_model(ModelSource(model=str(SSD))).graph
    assert list_compared_tensors(graph) == ["offsets", "scores", "logits"]
    program = create_simulator(graph, "tflite", [FEEDS])
    assert [step.layer.node.op_type for step in program.steps if not step.bits] == ["DecodeBoxes", "MulticlassNms"]
    assert FloatRunner(graph)({"image": np.zeros((1, 3, 48, 48), np.float32)})["rows"].tolist() == [[-1]]

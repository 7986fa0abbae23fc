import re
import subprocess
import sys

import pytest

from support import ROOT
from zooquant.config.zoo import load_zoo
from zooquant.errors import ZooError
from zooquant.workflow.paths import to_directory_name

MODEL = "models:\n  m: {model: m.onnx, calibration: {data: d}, %s}\n"


@pytest.fixture
def load(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def load(text, **files):
        for name, content in {"config": text, **files}.items():
            (tmp_path / name.replace("_", ".")).write_text(content)
        return load_zoo(["config"])

    return load


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (
            MODEL % "limits: {min_cosin: 1}",
            "models.m.limits: unknown key 'min_cosin'; the nearest known one is 'min_cosine'",
        ),
        ("default: {}\n" + MODEL % "", "unknown key 'default'; the nearest known one is 'defaults'"),
        (MODEL % "targets: [tflight]", "unknown target 'tflight'; the nearest known one is 'tflite'"),
        (MODEL % "" + "  m: {}", "line 3: 'm' is given twice"),
        (MODEL % "preprocess: {std: 0}", "cannot be 0"),
        ("", "lists no models"),
    ],
)
def test_errors_name_the_cause(load, text, message):
    with pytest.raises(ZooError, match=message):
        load(text)


def test_defaults_merge_key_by_key(load):
    model = load("defaults: {calibration: {samples: 5, data: e}}\n" + MODEL % "preprocess: {mean: '1, 2,3'}").models[
        "m"
    ]
    assert (model.calibration.samples, model.calibration.data, model.preprocess.mean) == (5, "d", (1, 2, 3))


def test_a_users_target_extends_a_built_in_one(load):
    target = (
        load(MODEL % "targets: chip.yaml", chip_yaml="extends: tflite\nweights: {bits: 6}")
        .models["m"]
        .resolve_targets()["chip"]
    )
    assert (target.weights.bits, target.activations.dtype) == (6, "int8")


def test_the_table_grammar(load):
    lines = "# note\n\ntoy.onnx\npair.onnx;2:left:0,right:0;1,8,8,3:1,4;;input_dependent 1.5 900\nplain.onnx;;;; 5\nc.onnx;1;1,3,8,9;NCHW\nbad.onnx;x\n"
    zoo = load("tables: [{file: t.cfg, dpico: {compile_mode: 0}}]", t_cfg=lines)
    toy, pair, plain, cloud, _ = zoo.models.values()
    assert (toy.model, toy.calibration.data, toy.resolve_targets()["dpico"].activations.dtype) == (
        "models/toy.onnx",
        "input/toy.onnx.ms.bin",
        "int8",
    )
    assert (pair.listed_names, pair.listed_shapes) == (("left:0", "right:0"), ((1, 8, 8, 3), (1, 4)))
    assert (pair.limits.max_mean_bias, plain.limits.max_mean_bias, cloud.listed_shapes) == (1.5, 5, ((1, 8, 9, 3),))
    assert zoo.errors == {"bad.onnx": "t.cfg, line 7: 'x' is not a valid input count"}


def test_loading_the_config_imports_neither_numpy_nor_onnx():
    code = "import sys, zooquant.config.zoo; assert not {'numpy', 'onnx'} & set(sys.modules)"
    assert subprocess.run([sys.executable, "-c", code], cwd=ROOT / "scripts").returncode == 0


def test_a_table_cannot_name_code_to_run(load):
    assert (
        "runs only if the config itself names it"
        in load("tables: [{file: t.cfg}]", t_cfg="a.mod.py").errors["a.mod.py"]
    )


def test_a_duplicate_model_name_is_an_error(load):
    with pytest.raises(ZooError, match=r"t.cfg, line 3: the model 'a.onnx' is given twice"):
        load("tables: [{file: t.cfg}]", t_cfg="a.onnx\n\na.onnx;1")


def test_names_become_distinct_path_components():
    names = ["..", ".", "a/b", "a%2Fb", "a\nb", "-rf", "$(x)", "{x}", "report.log", "a ", "é" * 300, "é" * 301]
    directories = {to_directory_name(name) for name in names}
    assert len(directories) == len(names)
    assert all(
        re.fullmatch(r"[\w%][\w%~().]*", directory) and len(directory.encode()) <= 120 for directory in directories
    )

import json
import os
import re
import subprocess
import sys
import tomllib
import zipfile

import jsonschema
import numpy as np
import onnx
import pandas as pd
import pytest
import yaml

from support import DEMO, ROOT, parse_onnx_model
from zooquant.commands import main
from zooquant.config.model import ModelConfig
from zooquant.config.schema import build_json_schema


def test_a_wheel_makes_a_working_zoo_outside_the_checkout(tmp_path):
    subprocess.run([sys.executable, "-m", "hatchling", "build", "-t", "wheel", "-d", tmp_path], cwd=ROOT, check=True)
    zipfile.ZipFile(next(tmp_path.glob("*.whl"))).extractall(site_packages := tmp_path / "site")
    zoo, installed = tmp_path / "my zoo é", os.environ | {"PYTHONPATH": str(site_packages)}
    subprocess.run([sys.executable, "-m", "zooquant", "init", zoo], cwd=tmp_path, env=installed, check=True)
    subprocess.run([sys.executable, "-m", "snakemake", "--cores", "8"], cwd=zoo, env=installed, check=True)
    assert pd.read_parquet(zoo / "results/accuracy.parquet").status.tolist() == ["pass"]
    jsonschema.validate(
        yaml.safe_load((zoo / "config.yaml").read_text()), json.loads((zoo / "config.schema.json").read_text())
    )


def test_init_keeps_what_a_user_wrote(tmp_path):
    (tmp_path / "config.yaml").write_text("mine")
    main(["init", str(tmp_path)])
    assert (tmp_path / "config.yaml").read_text() == "mine"
    assert not (tmp_path / "example").exists()
    (tmp_path / "Snakefile").write_text("rule mine:")
    with pytest.raises(SystemExit, match="belongs to another workflow"):
        main(["init", str(tmp_path)])


def run_inspect(capsys, *arguments):
    main(["inspect", *map(str, arguments)])
    report, _, entry = capsys.readouterr().out.partition("under `models:`\n")
    ((name, keys),) = yaml.safe_load(entry).items()
    return report, name, ModelConfig.parse(keys, name)


def test_inspect_prints_an_entry_that_loads(capsys):
    report, name, model = run_inspect(capsys, DEMO / "models/classifier.onnx")
    assert "Unsupported operators\n  none" in report
    assert (name, model.model, model.preprocess.channel_order) == (
        "classifier",
        str(DEMO / "models/classifier.onnx"),
        "rgb",
    )


def test_inspect_describes_a_model_that_cannot_be_converted(tmp_path, capsys):
    path = tmp_path / "no: #1.onnx"
    onnx.save(
        parse_onnx_model("(float[N,3,H,W] image) => (found) { a = Foo(image) found = Mul(a, k) }", k=np.ones(1)), path
    )
    report, name, model = run_inspect(capsys, path)
    assert all(text in report for text in ("image: [?, 3, ?, ?]", "Outputs\n  found", "node 'a' (Foo)"))
    assert (name, model.model, model.shapes) == ("no: #1", str(path), {"image": (1, 3, 224, 224)})


def test_an_error_is_one_line():
    with pytest.raises(SystemExit, match=r"^zooquant: absent.onnx: no such file$"):
        main(["inspect", "absent.onnx"])


def test_the_schema_describes_own_and_inherited_keys():
    parts = build_json_schema()["$defs"]
    assert parts["Override"]["properties"]["layer"]["description"].startswith("Names of the nodes")
    assert parts["Calibration"]["properties"]["qtable"]["description"].startswith("A CVITEK list")
    assert parts["Override"]["properties"]["operator"]["description"].startswith("Operator types")


def test_the_schema_takes_the_demo_and_flags_a_typo():
    config, validator = (
        yaml.safe_load((ROOT / "config.yaml").read_text()),
        jsonschema.Draft202012Validator(build_json_schema()),
    )
    config["models"]["classifier"] |= {"targets": "onnx", "preprocess": {"mean": "0,0,0", "std": 2}}
    validator.validate(config)
    config["models"]["classifier"]["preprocess"]["meen"] = 0
    assert not validator.is_valid(config)


def test_inspect_finds_a_caffemodel_of_another_name(tmp_path, capsys):
    (tmp_path / "deploy.prototxt").write_text(
        'input: "x" input_shape {dim: [1, 2]} layer {type: "ReLU" bottom: "x" top: "y"}'
    )
    (tmp_path / "iter_9000.caffemodel").write_bytes(b"\x0a\x01n")
    assert run_inspect(capsys, tmp_path / "deploy.prototxt")[2].weights == str(tmp_path / "iter_9000.caffemodel")


def test_the_conda_environment_has_every_dependency():
    pins = {line for line in (ROOT / "envs/requirements.txt").read_text().splitlines() if line[:1].isalpha()}
    assert set(yaml.safe_load((ROOT / "envs/zooquant.yaml").read_text())["dependencies"][-1]["pip"]) == pins
    dependencies = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["dependencies"]
    assert {re.match(r"[\w-]+", line)[0].replace("_", "-") for line in dependencies} <= {
        pin.split("=")[0] for pin in pins
    }


def test_inspect_executes_a_spec_only_on_request(tmp_path):
    spec, marker = tmp_path / "a.MOD.py", tmp_path / "executed"
    spec.write_text(f"open({str(marker)!r}, 'w').close()")
    with pytest.raises(SystemExit, match="add --execute"):
        main(["inspect", str(spec)])
    assert not marker.exists()
    with pytest.raises(SystemExit, match="no Example"):
        main(["inspect", str(spec), "--execute"])
    assert marker.exists()

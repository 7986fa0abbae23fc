"""Specs in a real run of the workflow."""

import json
import shutil

import numpy as np
import pandas as pd
import pytest

from support import DEMO, Zoo
from zooquant.config.zoo import load_zoo
from zooquant.data.specs.language import load_base_cases
from zooquant.errors import ZooError

TWO_STAGE = (DEMO / "models/two_stage.mod.py").read_text()
DEFAULTS = {"targets": ["onnx"], "preprocess": {"channel_order": "rgb"}, "calibration": {"data": "nowhere"}}


def test_a_suite_is_one_entry_and_one_job(tmp_path):
    (tmp_path / "specs/old").mkdir(parents=True)
    (tmp_path / "specs/good.mod.py").write_text(TWO_STAGE)
    (tmp_path / "specs/old/good.mod.py").write_text(TWO_STAGE.replace('"ROI_ALIGN"', '"DENSIFY"'))
    (tmp_path / "specs/wrong.mod.py").write_text(TWO_STAGE.replace("[18, 16, 32, 32]", "[18, 16, 34, 32]"))
    (tmp_path / "specs/broken.mod.py").write_text("Model(")
    zoo = Zoo(tmp_path)
    run = zoo.run({"defaults": DEFAULTS, "models": {"suite": {"model": "specs/**/*.mod.py"}}})
    assert run.returncode != 0
    assert {job for job in run.jobs if job.startswith("suite")} == {"suite/run_specs.0"}
    rows = zoo.read_accuracy().xs("source", level="target")
    assert rows.status.to_dict() == {
        "suite/good": "pass", "suite/old/good": "error", "suite/wrong": "fail", "suite/broken": "error",
    }  # fmt: skip
    assert "case 'wrong_linear_nhwc': output 'boxes', element 10 at [2, 2]" in rows.message["suite/wrong"]
    assert "unsupported operator DENSIFY" in rows.message["suite/old/good"]
    cases = pd.read_parquet(tmp_path / "results/specs.parquet")
    assert cases.status.value_counts().to_dict() == {"pass": 30, "fail": 30, "unsupported": 30, "error": 1}

    shutil.rmtree(tmp_path / "specs/old")
    (tmp_path / "specs/broken.mod.py").unlink()
    (tmp_path / "specs/wrong.mod.py").write_text(TWO_STAGE)
    assert zoo.run().returncode == 0
    assert len(pd.read_parquet(tmp_path / "results/specs.parquet")) == 60
    assert not zoo.run().jobs


def test_a_float_spec_is_quantized_for_nnapi_on_samples_with_and_without_boxes(tmp_path):
    (tmp_path / "spec.mod.py").write_text(TWO_STAGE)
    inputs = load_base_cases(tmp_path / "spec.mod.py")[0].select_tensors("input")
    samples = {key: np.stack([tensor.get_real_values()] * 3) for key, tensor in inputs.items()}
    samples["shifts"][0, ..., 2:] = -3  # no box; the spec's examples, which calibrate, reach only -0.875
    np.savez(tmp_path / "samples.npz", **samples)
    entry = {"model": "spec.mod.py", "targets": ["nnapi"], "evaluation": {"data": "samples.npz"}}
    zoo = Zoo(tmp_path)
    run = zoo.run({"defaults": DEFAULTS, "models": {"detector": entry}})
    assert run.returncode == 0, run.output
    row = zoo.read_accuracy().loc["detector", "nnapi"]
    assert (row.samples, row.shape_mismatches) == (3, 1)
    assert row.cosine > 0.999
    assert pd.isna(row.metric)
    scales = json.loads((tmp_path / "results/models/detector/nnapi/scales.json").read_text())
    assert scales["boxes"] == {"dtype": "uint16", "scale": 0.125, "zero_point": 0}
    assert np.load(tmp_path / "results/models/detector/float/golden.npz")["boxes"].shape == (0, 4)
    assert np.isfinite(zoo.read_layers().cosine).all()


def test_entries_expand_to_models_and_jobs(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name in ["[odd]", *map(str, range(250))]:
        (tmp_path / f"{name}.mod.py").touch()
    entries = {"all": "*.mod.py", "odd": "[odd].mod.py", "none": "gone/*.mod.py"}
    zoo = load_zoo([], {"models": {name: {"model": model} for name, model in entries.items()}})
    assert {entry: len(jobs) for entry, jobs in zoo.specs.items()} == {"all": 3, "odd": 1, "none": 1}
    assert sum(map(len, zoo.specs["all"].values())) == 251
    assert [list(zoo.specs[entry][0]) for entry in ("odd", "none")] == [["odd"], ["none"]]
    with pytest.raises(ZooError, match=r"models.one.*unknown key 'target'"):
        load_zoo([], {"models": {"one": {"model": "1.mod.py", "target": "nnapi"}}})

"""Real Snakemake runs. Each test starts from a copy of one finished zoo."""

import copy
import os
import re
import shutil

import cv2
import numpy as np
import onnx
import pytest

import support
from support import Zoo, make_normal, parse_onnx_model

IMAGE_SETTINGS = {
    "preprocess": {"channel_order": "rgb"},
    "calibration": {"data": "calibration", "method": "minmax"},
    "evaluation": {"data": "evaluation"},
}
CONFIG = {"defaults": {"targets": ["onnx"], **IMAGE_SETTINGS}, "models": {"a": {"model": "a.onnx"}}}
REPORTS = {"report", "verdict"}
PER_TARGET = {"a/onnx/quantize", "a/onnx/verify_onnx", "a/onnx/simulate", "a/onnx/compare"}


def save_model(path, seed=0, body="c = Conv(x, w) y = Relu(c)"):
    onnx.save(parse_onnx_model(f"(float[1,3,8,8] x) => (y) {{ {body} }}", w=make_normal(4, 3, 3, 3, seed=seed)), path)


def save_image(path, seed):
    path.parent.mkdir(exist_ok=True)
    cv2.imwrite(str(path), np.random.default_rng(seed).integers(0, 256, (8, 8, 3), np.uint8))


@pytest.fixture(scope="module")
def finished_zoo(tmp_path_factory):
    zoo = Zoo(tmp_path_factory.mktemp("finished"))
    save_model(zoo.directory / "a.onnx")
    for index in range(6):
        save_image(zoo.directory / ("calibration", "evaluation")[index % 2] / f"{index}.png", index)
    run = zoo.run(CONFIG)
    assert run.returncode == 0, run.output
    return zoo


@pytest.fixture
def zoo(finished_zoo, tmp_path):
    return Zoo(shutil.copytree(finished_zoo.directory, tmp_path / "zoo"))


def build_config(**keys):
    config = copy.deepcopy(CONFIG)
    config["models"]["a"] |= keys
    return config


def test_a_second_run_does_nothing_after_inputs_are_touched(zoo):
    for name in ("a.onnx", "calibration/0.png"):
        (zoo.directory / name).touch()
    run = zoo.run()
    assert (run.returncode, run.jobs) == (0, set())


def test_adding_a_model_runs_it_and_the_report(zoo):
    name = "b/../$(c) {d}"
    run = zoo.run({**CONFIG, "models": {**CONFIG["models"], name: {"model": "a.onnx"}}})
    assert run.returncode == 0, run.output
    assert not any(job.startswith("a/") for job in run.jobs)
    assert list(zoo.read_accuracy().index) == [("a", "onnx"), (name, "onnx")]
    assert len(list((zoo.directory / "results/models").iterdir())) == 2


def test_a_new_method_keeps_conversion_statistics_and_the_float_run(zoo):
    assert zoo.run(build_config(calibration={"method": "mse"})).jobs == PER_TARGET | REPORTS


def test_a_limit_reruns_no_model_and_fails_until_it_is_met(zoo):
    run = zoo.run(build_config(limits={"min_sqnr_db": 90}))
    assert (run.returncode, run.jobs) == (1, REPORTS)
    assert zoo.read_accuracy().status.tolist() == ["fail"]
    assert "below min_sqnr_db 90" in run.output
    assert zoo.run().returncode == 1
    assert zoo.run(CONFIG).returncode == 0


def test_an_evaluation_image_reruns_no_calibration(zoo):
    save_image(zoo.directory / "evaluation/1.png", 99)
    os.utime(zoo.directory / "evaluation/1.png", (0, 0))
    assert zoo.run().jobs == {"a/transpose_evaluation", "a/run_float"} | PER_TARGET - {"a/onnx/quantize"} | REPORTS


def test_a_calibration_image_reruns_no_conversion(zoo):
    save_image(zoo.directory / "calibration/0.png", 99)
    assert zoo.run().jobs == {"a/transpose_calibration", "a/calibrate"} | PER_TARGET | REPORTS
    assert zoo.run().jobs == set()


def test_a_model_of_equal_size_and_mtime_is_rerun(zoo):
    before, status = zoo.read_accuracy().sqnr_db.item(), (zoo.directory / "a.onnx").stat()
    save_model(zoo.directory / "a.onnx", seed=1)
    os.utime(zoo.directory / "a.onnx", ns=(status.st_atime_ns, status.st_mtime_ns))
    assert (zoo.directory / "a.onnx").stat().st_size == status.st_size
    assert "a/convert" in zoo.run().jobs
    assert zoo.read_accuracy().sqnr_db.item() != before


def test_damaged_results_and_a_repaired_history_are_recovered(zoo):
    (history,) = (zoo.directory / "history").iterdir()
    content = history.read_bytes()
    results = zoo.directory / "results"
    for path in (history, results / "models/a/onnx/comparison.json", results / "benchmarks/a/convert.tsv"):
        os.truncate(path, 30)
    assert zoo.run().jobs == {"a/onnx/compare"} | REPORTS
    assert history.name in zoo.read_accuracy().message.item()
    history.write_bytes(content)
    run = zoo.run()
    assert (run.returncode, run.jobs) == (0, REPORTS)


def test_a_plugins_imports_and_a_calibration_table_are_dependencies(zoo):
    (zoo.directory / "lib").mkdir()
    (zoo.directory / "lib/helper.py").write_text("")
    (zoo.directory / "plugin.py").write_text("import sys; sys.path.append('lib'); import helper")
    (zoo.directory / "table").write_text("x 255\ny 3000\n")
    run = zoo.run(build_config(plugins="plugin.py", targets=["cv18xx"], calibration={"table": "table"}))
    assert run.returncode == 0, run.output
    (zoo.directory / "table").write_text("x 255\ny 4000\n")
    plan = zoo.run(None, "--dry-run").output
    assert re.search(r"quantize +1", plan)
    assert not re.search(r"convert +1", plan)
    (zoo.directory / "lib/helper.py").write_text("EDITED = True")
    assert re.search(r"convert +1", zoo.run(None, "--dry-run").output)

    output_table = "results/models/a/cv18xx/cvitek/calibration_table"
    run = zoo.run(build_config(targets=["cv18xx"], calibration={"table": output_table}))
    assert (run.returncode, run.jobs) == (1, set())
    assert f"models.a.calibration.table: the workflow overwrites {output_table}" in run.output


def test_the_workflow_imports_as_a_module(zoo):
    (zoo.directory / "config.yaml").unlink()
    (zoo.directory / "Snakefile").write_text(
        f"config.update({build_config(shards=2)!r}, own_key='kept')\n"
        f"module zooquant:\n    snakefile: {str(support.ROOT / 'Snakefile')!r}\n    config: config\n"
        "use rule * from zooquant as zooquant_*\n"
        "onsuccess:\n    print(config['own_key'], list(config['models']))\n    zooquant.onsuccess()\n"
    )
    run = zoo.run(None, "--snakefile", "Snakefile")
    assert run.returncode == 0, run.output
    assert "a/calibrate.1" in run.jobs
    assert "kept ['a']" in run.output
    assert "1 pass, 0 fail" in run.output


def test_editing_the_library_reruns_the_steps_that_use_it(zoo, tmp_path, monkeypatch):
    for name in ("scripts", "rules", "profiles", "envs"):
        shutil.copytree(support.ROOT / name, tmp_path / "checkout" / name)
    shutil.copy(support.ROOT / "Snakefile", tmp_path / "checkout")
    monkeypatch.setattr(support, "ROOT", tmp_path / "checkout")
    zoo.run()
    with open(support.ROOT / "scripts/zooquant/backends/onnx/qdq.py", "a") as module:
        module.write("EDITED = True\n")
    assert zoo.run().jobs == PER_TARGET | REPORTS


def test_broken_models_get_error_rows_and_are_retried(zoo):
    (zoo.directory / "a.onnx").write_bytes((zoo.directory / "a.onnx").read_bytes()[:200])
    save_model(zoo.directory / "good.onnx")
    save_model(zoo.directory / "odd.onnx", body="y = Frobnicate(x, w)")
    models = {name: {"model": f"{name}.onnx"} for name in ("a", "missing", "odd", "good")}
    run = zoo.run({**CONFIG, "models": models})
    assert run.returncode == 1
    assert not re.search("jobid|Select jobs|RuleException|Job stats", run.output)
    assert "steps (" in run.output
    rows = zoo.read_accuracy().droplevel("target")
    assert rows.status.tolist() == ["error", "error", "error", "pass"]
    assert rows.sqnr_db.isna().tolist() == [True, True, True, False]
    assert set(zoo.read_layers().model) == {"good"}
    assert rows.message["a"].startswith("a.onnx: ")
    assert rows.message["missing"] == "missing.onnx: no such file"
    assert rows.message["odd"].startswith("odd.onnx: unsupported: node 'y' (Frobnicate)")
    assert zoo.run().jobs == {"a/validate", "missing/validate", "odd/validate"}
    assert zoo.run({**CONFIG, "models": {"good": models["good"]}}).returncode == 0
    assert zoo.read_accuracy().status.tolist() == ["pass"]


def test_shards_change_no_result(zoo):
    timings = ["float_ms", "simulate_ms"]
    accuracy, layers = zoo.read_accuracy().drop(columns=timings), zoo.read_layers()
    assert {"a/calibrate.1", "a/run_float.1", "a/onnx/simulate.1"} < zoo.run(build_config(shards=2)).jobs
    assert zoo.read_accuracy().drop(columns=timings).equals(accuracy)
    assert zoo.read_layers().equals(layers)


def test_results_without_metadata_are_recomputed(zoo):
    shutil.rmtree(zoo.directory / ".snakemake")
    assert re.search(r"quantize +1", zoo.run(None, "--dry-run").output)


def test_a_config_error_is_one_message(zoo):
    run = zoo.run(build_config(modle="a.onnx"))
    assert run.returncode == 1
    assert "the nearest known one is 'model'" in run.output
    assert "Traceback" not in run.output

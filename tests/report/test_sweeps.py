"""Sweeps and `zooquant run MODEL`, through real Snakemake runs."""

from collections import Counter
from pathlib import Path

import numpy as np
import onnx
import pandas as pd

from support import make_normal, parse_onnx_model
from zooquant.commands.run import build_snakemake_command


def count_steps(jobs):
    return Counter(job.rpartition("/")[2] for job in jobs)


def test_combinations_share_jobs_and_one_model_runs_alone(zoo):
    model = parse_onnx_model("(float[1,8] x) => (y) { y = MatMul(x, w) }", w=make_normal(8, 5))
    model.graph.node[0].name = "/head/head.0/MatMul"
    onnx.save(model, zoo.directory / "m.onnx")
    np.save(zoo.directory / "x.npy", make_normal(40, 8).clip(-2, 2))
    sweep = {"calibration.data": ["absent.npy", "x.npy"], "calibration.method": ["minmax", "mse"]}
    sweep["limits.min_sqnr_db"] = [1, 99]
    config = {
        "defaults": {"model": "m.onnx", "targets": ["onnx"], "evaluation": {"data": "x.npy", "layer_samples": 12}},
        "models": {"net": {"sweep": sweep}},
    }
    run, rows = zoo.run(config), zoo.read_accuracy().droplevel("target")
    steps = count_steps(run.jobs)
    assert [steps[step] for step in ("validate", "convert", "transpose_evaluation", "run_float")] == [1, 1, 1, 1]
    assert [steps[step] for step in ("transpose_calibration", "calibrate", "quantize", "compare")] == [2, 1, 2, 2]
    assert rows.status.tolist() == [*4 * ["error"], "pass", "fail", "pass", "fail"], run.output
    assert rows.message[:4].str.contains("absent.npy").all()
    assert (zoo.directory / "results/models/net/float/golden.npz").exists()
    assert all((zoo.directory / path).exists() for files in rows.files[4:] for path in files)
    layer = zoo.read_layers().iloc[1]
    assert (layer.module, list(layer.inputs), layer.samples, layer.local_samples) == ("head.0", ["x"], 12, 8)

    # All combinations are outdated now, but only the selected one runs; it fails after the shared jobs.
    config["defaults"]["calibration"] = {"overrides": [{"layer": "absent", "precision": "float"}]}
    options = build_snakemake_command([rows.index[-1], "--config", "report={label: partial}"])[-3:]
    run, after = zoo.run(config, *options), zoo.read_accuracy().droplevel("target")
    assert count_steps(run.jobs) == {"quantize": 1}
    assert (after.status.tolist(), set(after.label)) == ([*rows.status[:-1], "error"], {"partial"})
    pd.testing.assert_series_equal(after.sqnr_db[:-1], rows.sqnr_db[:-1])
    jobs = pd.read_parquet(zoo.directory / "results/jobs.parquet").explode("used_by")
    steps = set(jobs.step[[user["model"] == rows.index[-1] for user in jobs.used_by]])
    assert steps == {"validate", "transpose", "convert", "calibrate", "run_float"}


def test_the_run_command_separates_models_from_snakemake_arguments():
    def list_options(*arguments):
        command = build_snakemake_command(arguments)
        return command[[Path(part).name for part in command].index("Snakefile") + 1 :]

    assert list_options("-n", "accept") == ["-n", "accept"]
    assert list_options("results/models/a/model.onnx") == ["results/models/a/model.onnx"]
    assert list_options("a", "b, c", "-n") == ["-n", "--config", 'only=["a", "b, c"]']
    assert list_options("a", "--config=k=v") == ["--config", 'only=["a"]', "k=v"]

"""Regressions through real Snakemake runs."""

import shutil

import numpy as np
import onnx
import pandas as pd

from support import make_normal, parse_onnx_model

PLUGIN = """
from zooquant.plugins import metric

@metric("peak_error", higher_is_better=False)
def peak_error(outputs, label):
    return abs(outputs["y"] - label).max()
"""


def test_worse_calibration_data_fails_its_row_until_it_is_accepted(zoo):
    onnx.save(
        parse_onnx_model("(float[1,8] x) => (y) { y = MatMul(x, w) }", w=make_normal(8, 5)), zoo.directory / "m.onnx"
    )
    (zoo.directory / "plugin.py").write_text(PLUGIN)
    for name, count in (("a", 40), ("b", 40), ("evaluation", 100)):
        np.save(zoo.directory / f"{name}.npy", make_normal(count, 8).clip(-2, 2))
    models = {name: {"calibration": {"data": f"{name}.npy"}} for name in "ab"}
    models["b"] |= {"plugins": "plugin.py", "evaluation": {"metric": "peak_error"}}
    defaults = {"model": "m.onnx", "calibration": {"method": "minmax"}, "evaluation": {"data": "evaluation.npy"}}
    config = {"defaults": defaults, "models": models}
    run = zoo.run(config)
    assert run.returncode == 0, run.output
    assert zoo.read_accuracy().metric.dropna().to_dict() == {("b", "tflite"): "peak_error"}
    shutil.copy(zoo.directory / "results/accuracy.parquet", zoo.directory / "ci.parquet")

    np.save(zoo.directory / "a.npy", 10 * np.load(zoo.directory / "a.npy"))
    for _ in range(2):
        run, rows = zoo.run(), zoo.read_accuracy().droplevel("target")
        assert (run.returncode, rows.status.tolist(), rows.change.tolist()) == (
            1,
            ["fail", "pass"],
            ["regressed", "unchanged"],
        )
        assert "changed: calibration data; first layer that moved: 'x'" in run.output
    assert zoo.run(None, "accept").jobs == {"accept"}
    assert zoo.run().returncode == 0
    assert zoo.run().jobs == set()

    assert zoo.run(None, "--report", "report.html").returncode == 0
    assert "What failed or regressed" in (zoo.directory / "report.html").read_text()

    against_ci = ("--config", "report={baseline: ci.parquet}")
    run = zoo.run(None, *against_ci)
    assert (run.returncode, run.jobs) == (1, {"report", "verdict"})
    zoo.read_accuracy().reset_index().to_parquet(zoo.directory / "ci.parquet")
    assert zoo.run(None, *against_ci).returncode == 0

    kept = pd.read_parquet(zoo.directory / "history")
    assert kept.groupby("event").run.nunique().to_dict() == {"accept": 1, "run": 2}
    assert zoo.run(None, "--forcerun", "report").returncode == 0
    assert zoo.run(None, "--delete-all-output").returncode == 0
    assert not (zoo.directory / "results/accuracy.parquet").exists()
    pd.testing.assert_frame_equal(pd.read_parquet(zoo.directory / "history"), kept)

import json

import numpy as np

from support import ROOT
from zooquant.ir.session import open_session


def test_the_demo_zoo_passes_and_keeps_its_contract(zoo):
    (zoo.directory / "examples").symlink_to(ROOT / "examples")
    run = zoo.run(None, "--configfile", ROOT / "config.yaml", cores=8)
    assert run.returncode == 0, run.output
    rows, results = zoo.read_accuracy(), zoo.directory / "results/models"
    assert (rows.status == "pass").all()
    assert rows.loc["classifier"].float_score.min() > 90
    assert rows.loc["detector"].float_score.min() > 80
    assert rows.float_score["beeps", "tflite"] > 95
    assert len(rows.step_sqnr_db["beeps", "tflite"]) >= len(np.load(results / "beeps/float/golden.npz")["audio"]) > 1
    assert "approximation" in rows.notes["classifier.onnx", "dpico"]
    assert (rows.wide_mac_share["classifier.onnx", "dpico"], rows.wide_mac_share["classifier", "onnx"]) == (1, 0)
    assert (results / "classifier.onnx/dpico/cfg/classifier.onnx.cfg").exists()

    floats, golden = np.load(results / "classifier/float/golden.npz"), np.load(results / "classifier/onnx/golden.npz")
    scales = json.loads((results / "classifier/onnx/scales.json").read_text())
    assert (
        set(golden) == set(scales) == set(zoo.read_layers().query("model == 'classifier' and target == 'onnx'").tensor)
    )
    (logits,) = open_session(str(results / "classifier/onnx/model.qdq.onnx")).run(None, {"image": floats["image"]})
    np.testing.assert_equal(
        golden["logits"], np.rint(logits / scales["logits"]["scale"]) + scales["logits"]["zero_point"]
    )

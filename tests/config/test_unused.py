"""A setting takes effect or is refused by name."""

import onnx
import pytest
import yaml

from support import parse_onnx_model
from zooquant.config.onnx_header import read_header
from zooquant.config.zoo import load_zoo, select_zoo_keys

CV18XX = {"targets": ["cv18xx"]}


@pytest.fixture
def load_entry(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "t").touch()
    onnx.save(parse_onnx_model("(float[1] x) => (y) { y = QuantizeLinear(x, s) }", s=0.5), "quantized.onnx")

    def load(keys, **defaults):
        defaults["calibration"] = {"data": "d"} | defaults.get("calibration", {})
        return load_zoo([], {"defaults": defaults, "models": {"m": {"model": "m.onnx", **keys}}})

    return load


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"calibration": {"table": "t"}}, "calibration.table has no effect"),
        ({"calibration": {"qtable": "t"}}, "calibration.qtable has no effect"),
        ({"calibration": {"table": "absent"}} | CV18XX, "calibration.table: absent: no such file"),
        ({"calibration": {"table": "t", "precision": "auto"}} | CV18XX, "calibration.precision has no effect"),
        ({"calibration": {"table": "t", "method": "kl"}} | CV18XX, "calibration.method has no effect"),
        ({"calibration": {"percentile": 99}}, "calibration.percentile has no effect"),
        ({"calibration": {"max_wide_share": 0}}, "calibration.max_wide_share has no effect"),
        ({"weights": "t"}, "weights has no effect"),
        ({"dpico": {"compile_mode": 0}}, "dpico has no effect"),
        ({"evaluation": {"data": "d", "peak": 255}}, "evaluation.peak has no effect"),
        ({"model": "quantized.onnx", "targets": ["onnx"]}, "targets has no effect"),
        (
            {"model": "quantized.onnx", "calibration": {"overrides": [{"layer": "y", "precision": "float"}]}},
            "calibration.overrides has no effect",
        ),
    ],
)
def test_an_unused_setting_fails_its_model(load_entry, keys, message):
    assert load_entry(keys).errors["m"].startswith(message)


def test_a_default_is_refused_only_if_it_can_affect_no_model(load_entry):
    assert "percentile" in load_entry({}, calibration={"percentile": 99}).errors["m"]
    percentile = {"method": "percentile", "percentile": 99}
    assert not load_entry({"calibration": {"method": "kl"}}, calibration=percentile).errors
    assert not load_entry({"model": "quantized.onnx"}, calibration=percentile, **CV18XX).errors
    assert not load_entry({"calibration": {"table": "t"}, "targets": ["onnx", "cv18xx"]}).errors


def test_every_path_setting_expands_the_home_directory(load_entry, tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    (tmp_path / "chip.yaml").write_text(yaml.safe_dump({"extends": "cv18xx"}))
    (tmp_path / "a.mod.py").touch()
    tables = dict.fromkeys(["data", "table", "qtable", "precision"], "~/t")
    paths = dict.fromkeys(["weights", "plugins", "expected"], "~/t") | {"model": "~/m.prototxt"}
    zoo = load_entry(paths | {"calibration": tables, "targets": "~/chip.yaml", "dumps": {"chip": "~/t"}})
    assert not zoo.errors
    assert "~" not in repr(zoo.models["m"])
    assert list(load_entry({"model": "~/*.mod.py"}).specs["m"][0]) == ["m/a"]


def test_a_module_ignores_the_importing_workflows_keys():
    assert list(select_zoo_keys(dict.fromkeys(["samples", "model", "models", "default"]))) == ["models", "default"]


def test_a_zero_filled_onnx_file_is_not_scanned(tmp_path):
    with open(tmp_path / "zeros.onnx", "wb") as file:
        file.truncate(2**30)  # minutes, if scanned
    assert not read_header(file.name).operators

import jsonschema
import pytest
import yaml

from support import DEMO
from zooquant.config.schema import build_json_schema
from zooquant.config.zoo import load_zoo
from zooquant.errors import ZooError

MODEL = {"model": "m.onnx", "calibration": {"data": "d"}}


def load_sweep(sweep, **keys):
    return load_zoo([], {"models": {"net": MODEL | keys | {"sweep": sweep}}})


def test_each_combination_is_a_model_whose_name_ignores_the_order_of_keys():
    zoo = load_sweep({"calibration.samples": [16, 100], "calibration.method": ["minmax", "auto"]})
    name = "net@calibration.method=auto,calibration.samples=16"
    calibration = zoo.models[name].calibration
    assert (len(zoo.models), calibration.data, calibration.method, calibration.samples) == (4, "d", "auto", 16)
    assert zoo.combinations[name].format_config() == "calibration:\n  method: auto\n  samples: 16\n"
    assert list(load_sweep({"calibration": {"method": ["auto"], "samples": [16]}}).models) == [name]


def test_lists_mappings_and_dotted_tensor_names_can_be_swept():
    overrides = [
        [],
        *([{"layer": f"{prefix}/a/very/long/name/of/a/layer/in/a/model", "precision": "int16"}] for prefix in "ab"),
    ]
    zoo = load_sweep({"shapes.input.1": [[1, 3]], "calibration.overrides": overrides})
    assert next(iter(zoo.models)) == "net@calibration.overrides=[],shapes.input.1=[1,3]"
    assert [(model.shapes, len(model.calibration.overrides)) for model in zoo.models.values()] == [
        ({"input.1": (1, 3)}, count) for count in (0, 1, 1)
    ]


@pytest.mark.parametrize(
    ("sweep", "message"),
    [
        ({"calibration.methd": ["auto"]}, "sweep.calibration: unknown key 'methd'; the nearest known one is 'method'"),
        ({"targts": ["onnx"]}, "unknown key 'targts'"),
        ({"sweep": [{}]}, "unknown key 'sweep'"),
        ({"calibration.method": ["auto", "best"]}, "calibration.method: Input should be"),
        ({"calibration.method": "auto"}, "expected a list"),
        ({"calibration.method": []}, "expected a list"),
        ({"calibration.samples": [1, 1]}, "a value is given twice"),
        (["calibration.method"], "expected a mapping"),
        ({"calibration.samples": list(range(1, 1002))}, "1,001 combinations, over the limit of 1,000"),
        ({f"key{index}": list(range(100)) for index in range(10)}, "over the limit of 1,000"),
    ],
)
def test_an_invalid_sweep_is_refused(sweep, message):
    with pytest.raises(ZooError, match=message):
        load_sweep(sweep)


def test_a_setting_must_affect_at_least_one_combination():
    assert not load_sweep({"calibration.method": ["minmax", "percentile"], "calibration.percentile": [99]}).errors
    errors = load_sweep({"calibration.percentile": [99, 99.9]}).errors
    assert [message.partition(":")[0] for message in errors.values()] == 2 * ["calibration.percentile has no effect"]


def test_a_default_sweep_yields_to_a_models_own_settings():
    models = {
        "swept": {},
        "fixed": {"calibration": {"method": "kl"}},
        "exempt": {"sweep": None},
        "int8": {"model": str(DEMO / "models/classifier_int8.tflite")},
    }
    zoo = load_zoo([], {"defaults": MODEL | {"sweep": {"calibration.method": ["mse"]}}, "models": models})
    assert (list(zoo.models), zoo.errors) == (["swept@calibration.method=mse", "fixed", "exempt", "int8"], {})


def test_only_selects_models_and_whole_sweeps():
    config = {"defaults": MODEL, "models": {"a": {}, "b": {"sweep": {"shards": [1, 2]}}}}
    assert load_zoo([], config | {"only": "b"}).kept == {"a"}
    assert load_zoo([], config | {"only": ["a", "b@shards=2"]}).kept == {"b@shards=1"}
    with pytest.raises(ZooError, match="the config has no model 'aa'; the nearest known one is 'a'"):
        load_zoo([], config | {"only": "aa"})


def test_extension_keys_hold_anchors(tmp_path):
    text = "x-common: &common {model: m.onnx, calibration: {data: d}}\nmodels: {a: {<<: *common, sweep: {shards: [2]}}}"
    (tmp_path / "config.yaml").write_text(text)
    assert load_zoo([tmp_path / "config.yaml"]).models["a@shards=2"].model == "m.onnx"
    jsonschema.validate(yaml.safe_load(text), build_json_schema())

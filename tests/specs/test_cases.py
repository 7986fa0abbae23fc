"""NNAPI specs against their expected outputs: the demo's, small inline ones, and Android's if available."""

import os
import re
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

from support import DEMO
from zooquant.config.source import ModelSource
from zooquant.data.specs.language import load_cases
from zooquant.evaluation.specs import lower_case, run_case, run_spec
from zooquant.metrics.tolerances import get_tolerance
from zooquant.targets import load_target

NNAPI = load_target("nnapi")
TWO_STAGE = DEMO / "models/two_stage.mod.py"
ADD = """
a = Input("a", "TENSOR_FLOAT32", "{2, 2}")
b = Parameter("a", "TENSOR_FLOAT32", "{2}", [1, -2])
y = Output("sum", "TENSOR_FLOAT32", "{2, 2}")
act = Int32Scalar("act", 0)
Model().Operation("ADD", a, b, act).To(y)
example = Example({a: [1, 2, 7, -4], y: [2, 0, 8, -6]})
"""


@pytest.fixture
def run_spec_text(tmp_path):
    def run_spec_text(text, encoding="utf-8"):
        (tmp_path / "toy.mod.py").write_bytes(text.encode(encoding))
        return run_spec(ModelSource(model=str(tmp_path / "toy.mod.py")), NNAPI)

    return run_spec_text


def get_statuses(result):
    return {case.get("case"): case["status"] for case in result["cases"]}


def perturb_output(case, key, index, delta):
    values = case.tensors[key].values.copy()
    values[index] += delta
    return case.with_tensors({key: case.tensors[key].with_values(values)})


@pytest.mark.parametrize("case", load_cases(TWO_STAGE), ids=lambda case: case.name)
def test_demo_spec_passes_and_detects_perturbed_outputs(case):
    record = run_case(case, NNAPI)
    assert record["status"] == "pass", record["message"]
    assert record["elements"] > 20
    assert bool(record["float_operators"]) == ("quant8" not in case.name)
    for key, tensor in case.select_tensors("output").items():
        absolute, relative = get_tolerance(case, key)
        excess = 2.5 * (absolute + relative * abs(tensor.values[2])) or 1
        record = run_case(perturb_output(case, key, 2, np.ceil(excess) if tensor.is_quantized else excess), NNAPI)
        assert record["status"] == "fail"
        assert record["message"].startswith(f"output '{key}', element 2 at ")


def test_a_change_within_the_tolerance_passes():
    case = next(case for case in load_cases(TWO_STAGE) if case.name == "two_stage_hard_nhwc_quant8")
    assert [run_case(perturb_output(case, "scores", 0, delta), NNAPI)["status"] for delta in (-2, -1, 1, 2)] == [
        "fail", "pass", "pass", "fail",
    ]  # fmt: skip


def test_the_message_names_the_case_the_output_and_the_element(run_spec_text):
    accuracy = run_spec_text(ADD.replace("8, -6", "8.001, -6") + "example.AddRelaxed()")["accuracy"]
    assert (accuracy["status"], accuracy["samples"]) == ("fail", 2)
    assert accuracy["message"].startswith("case 'toy': output 'sum', element 2 at [1, 0]: 8.0 instead of 8.001,")
    assert accuracy["message"].endswith("1 of 2 cases did not pass")


def test_shape_mismatch_is_reported(run_spec_text):
    stricter = TWO_STAGE.read_text().replace("images, 0.3, -1, kernel", "images, 0.9, -1, kernel")
    result = run_spec_text(stricter)
    assert set(get_statuses(result).values()) == {"fail"}
    assert "output 'boxes' has shape [0, 4] instead of [4, 4]" in result["accuracy"]["message"]
    assert result["cases"][0]["tolerance_share"] == 0  # from the proposals' scores alone


def test_expected_empty_outputs_must_be_empty(run_spec_text):
    empty = TWO_STAGE.read_text().replace("    scores = Output", "    found = []\n    scores = Output")
    empty = empty.replace('"{3}")\nproposals', '"{0}")\nproposals').replace("[0.875, 0.75, 0.5]", "[]")
    assert set(get_statuses(run_spec_text(empty)).values()) == {"fail"}
    cases = run_spec_text(empty.replace("0.5, 4.0, nchw", "0.5, 40.0, nchw"))["cases"]
    assert {(case["status"], case["elements"], case["tolerance_share"]) for case in cases} == {("pass", 0, None)}


def test_post_processing_packs_its_rows_and_counts_the_background(run_spec_text):
    """Three classes per box are requested, but only two exist. The second box ties with the score threshold."""
    result = run_spec_text("""
scores, deltas = Input("scores", "TENSOR_FLOAT32", "{1, 2, 3}"), Input("deltas", "TENSOR_FLOAT32", "{1, 2, 4}")
anchors = Parameter("anchors", "TENSOR_FLOAT32", "{2, 4}", [1, 2, 2, 2, 9, 9, 2, 2])
kept, boxes = Output("kept", "TENSOR_FLOAT32", "{1, 6}"), Output("boxes", "TENSOR_FLOAT32", "{1, 6, 4}")
labels, count = Output("labels", "TENSOR_INT32", "{1, 6}"), Output("count", "TENSOR_INT32", "{1}")
Model().Operation("DETECTION_POSTPROCESSING", scores, deltas, anchors, 1., 1., 1., 1., False, 2, 3, 1, .25, .5, True)\\
    .To(kept, boxes, labels, count)
Example({scores: [1, .5, .75, 1, .25, 0], deltas: [0] * 8,
         kept: [.75, .5] + [0] * 4, boxes: [0, 1, 2, 3] * 2 + [0] * 16, labels: [2, 1] + [0] * 4, count: 2})
""")
    assert result["accuracy"] == {"samples": 1, "status": "pass"}


def test_variations_form_a_named_cartesian_product(run_spec_text):
    result = run_spec_text(
        ADD
        + "quant = DataTypeConverter('quant8', scale=0.5, zeroPoint=100)\n"
        + "example.AddAllActivations(y, act).AddVariations('float16', quant, includeDefault=False)\n"
        + "Example({a: [0] * 4, y: [1, -2] * 2}).AddVariations(AllTensorsAsInputsConverter())"
        + ".AddVariations(AllInputsAsInternalCoverter(), AllOutputsAsInternalCoverter(), includeDefault=False)\n"
        + "Example(({a: [1] * 4}, {y: [2, -1] * 2}), ({a: [2] * 4}, {y: [3, 0] * 2}), name='pair')"
    )
    names = [f"toy_{act}_{kind}" for act in ("none", "relu", "relu1", "relu6") for kind in ("float16", "quant8")]
    names += [f"toy{a}_all_{b}s_as_internal" for a in ("", "_all_tensors_as_inputs") for b in ("input", "output")]
    assert get_statuses(result) == dict.fromkeys([*names, "toy_pair", "toy_pair_2"], "pass")


def test_axis_variations_move_and_drop_axes(run_spec_text):
    result = run_spec_text("""
import numpy as np
data = np.arange(24).reshape(2, 3, 4) % 5 / 2
x, y = Input("x", ("TENSOR_FLOAT32", [2, 3, 4])), Output("y", ("TENSOR_FLOAT32", [2, 3, 4]))
axis = Int32Scalar("axis", 1)
Model().Operation("SOFTMAX", x, 2.0, axis).To(y)
expected = np.exp(2 * data) / np.exp(2 * data).sum(1, keepdims=True)
Example({x: data.ravel().tolist(), y: expected.ravel().tolist()}).AddAllDimsAndAxis(x, y, axis)
""")
    names = [f"toy_dim{rank}_axis{axis}{end}" for rank in (3, 2, 1) for axis in range(rank) for end in ("", "_neg")]
    assert get_statuses(result) == dict.fromkeys(names, "pass")


@pytest.mark.parametrize("weights", ["Parameter", "Input"])
def test_a_quantized_convolution_runs_in_integers_in_either_layout(tmp_path, weights):
    (tmp_path / "conv.mod.py").write_text(f"""
x, y = Input("x", "TENSOR_QUANT8_ASYMM", "{{1, 1, 2, 2}}, 0.5f, 3"), Output("y", "TENSOR_QUANT8_ASYMM", "{{1, 1, 2, 2}}, 0.25, 9")
w = {weights}("w", "TENSOR_QUANT8_SYMM_PER_CHANNEL", "{{2, 1, 1, 2}}", [1, 2, -3, 1], extraParams=SymmPerChannelQuantParams(0, [0.5, 1]))
b, layout = Parameter("b", "TENSOR_INT32", "{{2}}", [4, 1]), BoolScalar("layout", False)
Model().Operation("CONV_2D", x, w, b, 2, 1, 1, 1, layout).To(y)
Example({{x: [4, 5, 3, 8], w: [1, 2, -3, 1], y: [18, 9, 23, 21]}}).AddNchw(x, y, layout)
""")  # fmt: skip
    for case in load_cases(tmp_path / "conv.mod.py"):
        simulator, feeds = lower_case(case, NNAPI)
        assert {step.bits for step in simulator.steps} == {8}
        np.testing.assert_array_equal(simulator(feeds)["y"], case.tensors["y"].get_stored_values())


def test_every_part_of_a_concatenation_is_an_input(tmp_path):
    """A constant would be folded, and bypass the integer kernel."""
    (tmp_path / "toy.mod.py").write_text(ADD.replace('"ADD"', '"CONCATENATION"').replace('"{2}"', '"{1, 2}"'))
    _, feeds = lower_case(load_cases(tmp_path / "toy.mod.py")[0], NNAPI)
    assert list(feeds) == ["a", "a1"]


def test_an_expected_failure_passes_only_if_the_model_fails(run_spec_text):
    assert get_statuses(run_spec_text(ADD + "example.ExpectFailure()")) == {"toy": "fail"}
    assert get_statuses(run_spec_text(ADD.replace('"act", 0', '"act", 9') + "example.ExpectFailure()")) == {
        "toy": "pass"
    }
    flat = ADD.replace('"sum", "TENSOR_FLOAT32", "{2, 2}"', '"sum", "TENSOR_FLOAT32", "{4}"')
    assert get_statuses(run_spec_text(flat + "example.ExpectFailure()")) == {"toy": "pass"}
    deep = """x, y = Input("x", "TENSOR_FLOAT32", "{1, 1, 1, 1, 1}"), Output("y", "TENSOR_FLOAT32", "{2, 1, 1, 1, 1}")
Model().Operation("CONCATENATION", x, x, 0).To(y)
Example({x: [3], y: [3, 3]}).ExpectFailure()"""
    assert get_statuses(run_spec_text(deep)) == {"toy": "pass"}
    assert get_statuses(run_spec_text(ADD.replace('"ADD"', '"DENSIFY"') + "example.ExpectFailure()")) == {
        "toy": "unsupported"
    }
    assert get_statuses(run_spec_text(ADD.replace("1, 2, 7, -4", "1") + "example.ExpectFailure()")) == {"toy": "error"}


@pytest.mark.parametrize(
    ("old", "new", "cause"),
    [
        ('"ADD"', '"DENSIFY"', "case 'toy': unsupported operator DENSIFY$"),
        ("Model()", "Modell()", "toy.mod.py: line 6: NameError"),
        ("Model()", "Model(", r"toy.mod.py: .*line 6"),
        ("Model()", "import sys; sys.exit(3); Model()", "line 6: SystemExit"),
        ('TENSOR_FLOAT32", "{2}', 'TENSOR_FLAOT32", "{2}', "line 3: unknown operand type .* 'TENSOR_FLOAT32'"),
        ("1, 2, 7, -4", "1, 2, 7", r"operand 'a': 3 values do not fit the shape \[2, 2\]"),
        ("8, -6]", "8]", "output 'sum': 3 values do not fit"),
        (", y: [2, 0, 8, -6]", "", "gives no values for 'sum'"),
        ("example = Example", "example = dict", "has no Example"),
        ('"act", 0', '"act", 9', r"\(ADD\): unknown activation code 9"),
        ("a, b, act)", "a, y, act)", "form a cycle"),
        ('"sum", "TENSOR_FLOAT32"', '"sum", "TENSOR_INT32"', "output 'sum' is float32, but is declared TENSOR_INT32"),
    ],
)
def test_invalid_spec_error_names_the_cause(run_spec_text, old, new, cause):
    accuracy = run_spec_text(ADD.replace(old, new))["accuracy"]
    assert accuracy["status"] == "error"
    assert re.search(cause, accuracy["message"]), accuracy["message"]


def test_spec_accepts_bom_and_crlf(run_spec_text):
    assert run_spec_text(f"# café\n{ADD}".replace("\n", "\r\n"), "utf-8-sig")["accuracy"]["status"] == "pass"


def test_an_expected_nan_never_passes():
    case = load_cases(TWO_STAGE)[0]
    assert run_case(perturb_output(case, "boxes", 5, np.nan), NNAPI)["status"] == "fail"


ANDROID = sorted(Path(os.environ.get("ZOOQUANT_NNAPI_SPECS", "absent")).glob("V1_?/*.mod.py"))


def check_android_spec(path):
    """Each case passes, and fails when any expected output is perturbed."""
    cases = load_cases(path)
    assert cases
    for case in cases:
        record = run_case(case, NNAPI)
        assert record["status"] == "pass", (case.name, record["message"])
        for key, tensor in () if case.must_fail else case.select_tensors("output").items():
            if tensor.values.size:
                last = tensor.values[-1]
                step = 1 if tensor.dtype.kind == "b" else 7 if tensor.is_quantized else 1 + abs(last) // 20
                perturbed = perturb_output(case, key, -1, -step if last > 0 else step)
            else:
                perturbed = case.with_tensors({key: replace(tensor, dims=(1,)).with_values(0)})
            assert f"output '{key}'" in run_case(perturbed, NNAPI)["message"], case.name


@pytest.mark.skipif(not ANDROID, reason="ZOOQUANT_NNAPI_SPECS does not name Android's runtime/test/specs")
@pytest.mark.parametrize("path", ANDROID, ids=lambda path: f"{path.parent.name}/{path.name}")
def test_android_spec(path):
    check_android_spec(path)


def test_android_specs_in_the_test_data(test_data):
    paths = [path for path in test_data.glob("*/*.txt") if b"Android Open Source Project" in path.read_bytes()[:200]]
    assert paths
    for path in paths:
        check_android_spec(path)

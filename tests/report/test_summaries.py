from pathlib import Path
from xml.etree import ElementTree

import pytest
from markdown_it import MarkdownIt

from zooquant.config.limits import Limits
from zooquant.errors import ZooError

NAME = "<b>a|b</b> `c` [d](e) &amp; \x1b\n# f"
SHOWN = "<b>a|b</b> `c` [d](e) &amp; ??# f"


@pytest.fixture
def written(reports):
    good = reports.make_result(0.0001)
    reports.write({"good": good, NAME: good, "gone": good})
    reports.write({"good": good, NAME: reports.make_result(0.001), "broken": None})


def test_junit(written):
    (suite,) = ElementTree.parse("results/junit.xml").getroot()
    assert [suite.get(count) for count in ("tests", "failures", "errors")] == ["3", "1", "1"]
    cases = [(case.get("classname"), case[0].tag, case[0].get("type")) for case in suite]
    assert cases == [("good", "system-out", None), (SHOWN, "failure", "regression"), ("broken", "error", "convert")]


def test_markdown_keeps_names_as_text(written):
    html = MarkdownIt("commonmark").enable("table").render(Path("results/summary.md").read_text())
    page = ElementTree.fromstring(f"<div>{html}</div>")
    assert page.find("h2").text == "zooquant: 1 pass, 1 fail, 1 error"
    assert [["".join(cell.itertext()) for cell in row[:4]] for row in page.find("table/tbody")] == [
        [SHOWN, "tflite", "fail", "regressed"],
        ["broken", "tflite", "error", "new"],
        ["good", "tflite", "pass", ""],
    ]
    items = ["".join(item.itertext()).strip() for item in page.iter("li")]
    assert items[0].startswith(f"{SHOWN} on tflite: regression: sqnr_db fell from ")
    assert items[-1] == "gone on tflite: removed"


@pytest.mark.parametrize(
    ("limits", "columns", "message"),
    [
        ({"tolerance": "0.9,0.6"}, {"mean_bias": 0.4}, None),
        (
            {"tolerance": "0.9,0.85", "excepts": "x"},
            {},
            "euclidean is below 0.85 in 2 of 2 layers; the first is 'conv' with 0.8",
        ),
        (
            {"min_layer_cosine": 0.999},
            {"advice": "try more"},
            "cosine is below 0.999 in 3 of 3 layers; the first is 'x' with 0.99; try more",
        ),
        ({}, {"mean_bias": 0.6}, "mean_bias 0.6 % is above max_mean_bias 0.5"),
        ({}, {"quantized_score": 90}, "top1 fell from 100.00 to 90.00, more than max_metric_drop 2"),
        ({}, {"quantized_score": 90, "higher_is_better": False, "chance_score": None}, None),
        (
            {},
            {"quantized_score": 110, "higher_is_better": False, "chance_score": None},
            "top1 rose from 100.00 to 110.00, more than max_metric_drop 2",
        ),
        ({}, {"quantized_score": 90, "labels": "float"}, None),
        (
            {"min_score": 95},
            {"quantized_score": 90, "labels": "float"},
            "quantized_score 90 against the float model's predictions is below min_score 95",
        ),
    ],
)
def test_limits(reports, limits, columns, message):
    rows = reports.write({"a": reports.make_result(0.0001, settings={"limits": limits}, **columns)})
    assert rows.message.dropna().tolist() == ([message] if message else [])


def test_a_tolerance_needs_two_or_three_values():
    assert Limits(tolerance="0.96,0.95,0.71").get_layer_minimums() == {
        "cosine": 0.96,
        "correlation": 0.95,
        "euclidean": 0.71,
    }
    with pytest.raises(ZooError, match="cosine,euclidean"):
        Limits.parse({"tolerance": 0.9}, "limits")


def test_a_low_float_score_is_noted_once_for_all_its_rows(reports):
    poor = reports.make_result(0.0001, float_score=2, quantized_score=2)
    reports.write({"a": poor, "b": reports.make_result(0.0001), "c": poor})
    assert "\na on tflite, c on tflite: the float model scores poorly too" in Path("results/summary.txt").read_text()

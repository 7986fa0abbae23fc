import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from zooquant.config.sweep import Combination
from zooquant.errors import ZooError
from zooquant.report.accept import accept_results
from zooquant.report.regressions import LayerChange

LENIENT = {"limits": {"max_metric_drop": None}}


def test_a_regression_fails_until_it_is_fixed_or_accepted(reports):
    good, bad = reports.make_result(), reports.make_result(0.03, settings=LENIENT, calibration_hash="other")
    assert reports.write({"a": good, "b": good}).change.tolist() == ["new", "new"]
    for _ in range(2):
        rows = reports.write({"a": bad, "b": good})
        assert list(zip(rows.status, rows.change, strict=True)) == [("fail", "regressed"), ("pass", "unchanged")]
    row = rows.loc["a"]
    assert (row.stage, list(row.causes), row.first_moved_layer) == ("regression", ["calibration data"], "conv")
    assert row.sqnr_db_change == pytest.approx(-9.54, abs=0.01)  # three times the noise
    assert reports.write({"a": good, "b": good}).status.tolist() == ["pass", "pass"]
    assert accept_results().startswith("nothing to accept")
    reports.write({"a": bad, "b": good})
    assert accept_results() == "accepted a on tflite"
    assert reports.write({"a": bad, "b": good}).change.tolist() == ["unchanged", "unchanged"]
    assert reports.write({"a": good, "b": good}).change.tolist() == ["improved", "unchanged"]


def test_small_losses_accumulate_to_a_regression(reports):
    statuses = [reports.write({"a": reports.make_result(0.001 * 1.15**step)}).status.item() for step in range(3)]
    assert statuses == ["pass", "pass", "fail"]  # 1.2 dB each


def test_the_first_baseline_is_the_first_passing_result(reports):
    assert reports.write({"a": None}).status.item() == "error"
    strict = reports.make_result(0.0001, settings={"limits": {"min_sqnr_db": 90}})
    assert reports.write({"a": strict}).status.item() == "fail"
    assert reports.write({"a": reports.make_result(0.001)}).status.item() == "pass"
    assert reports.write({"a": reports.make_result(0.002)}).change.item() == "regressed"


@pytest.mark.parametrize(
    ("before", "after", "change"),
    [((), range(2), "changed"), (range(10), range(10, 24), "changed"), (range(10), range(18), "regressed")],
)
def test_an_insignificant_change_is_no_regression(reports, before, after, change):
    """Ten samples won and fourteen lost is chance. Eight lost and none won is not, though unpaired it would be."""
    settings = {"limits": {"max_metric_drop": None, "max_regression_db": None}}
    for wrong in (before, after):
        row = reports.write({"a": reports.make_result(0, wrong=wrong, settings=settings)}).loc["a"]
    assert (row.change, row.score_change) == (change, pytest.approx(len(before) - len(after)))
    assert row.score_change_low < row.score_change < row.score_change_high
    assert (row.score_change_high < 0) == (change == "regressed")


def test_one_bad_sample_does_not_hide_a_loss_on_the_others(reports):
    clearest = np.diff(np.sort(reports.floats)[:, 0, -2:]).argmax()
    for noise in (0.01, 0.05):
        row = reports.write({"a": reports.make_result(noise, wrong=[clearest], settings=LENIENT)}).loc["a"]
    assert row.sqnr_db_change_high > 0
    assert row.message.startswith("regression: typical_sqnr_db fell")


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"model_hash": "n"}, "model"),
        ({"evaluation_hash": "e"}, "evaluation data"),
        ({"tools": '{"numpy": "3"}'}, "tool (numpy: 2 → 3)"),
        ({"settings": {"calibration": {"data": "moved", "samples": 5}}}, "settings (calibration.samples: default → 5)"),
    ],
)
def test_the_cause_is_named(reports, changes, cause):
    reports.write({"a": reports.make_result(0.0001)})
    assert f"changed: {cause};" in reports.write({"a": reports.make_result(0.001, **changes)}).message.item()


def test_a_named_run_is_the_baseline_until_a_row_is_accepted_against_it(reports):
    good, bad = reports.make_result(0.0001), reports.make_result(0.001)
    run = reports.write({"a": good}, label="v1").run.item()
    reports.write({"a": bad}, label="v1")  # a label that was left in the config
    assert reports.write({"a": bad}, label="v1", baseline="v1").status.item() == "fail"
    reports.write({"a": bad}, label="v2")
    accept_results()
    assert [reports.write({"a": bad}, baseline=name).status.item() for name in (None, "v2", run, "v1")] == [
        "pass",
        "pass",
        "fail",
        "fail",
    ]
    accept_results()
    assert reports.write({"a": bad}, baseline="v1").status.item() == "pass"


@pytest.mark.parametrize("source", ["accuracy", "history", "folder", "bare"])
def test_a_baseline_from_another_machine(reports, source):
    good = reports.make_result(0.0001)
    rows = reports.write({"a": good, "gone": good})
    name = "ci" if source == "folder" else "ci.parquet"
    if source == "bare":
        rows.reset_index()[["model", "target", "sqnr_db"]].to_parquet(name)
    else:
        shutil.move(
            {"accuracy": "results/accuracy.parquet", "history": reports.list_history()[0], "folder": "history"}[source],
            name,
        )
    shutil.rmtree("history", ignore_errors=True)
    assert reports.write(
        {"a": reports.make_result(0.001), "b": reports.make_result(model_hash="b")}, baseline=name
    ).change.tolist() == ["regressed", "new"]
    assert pd.read_parquet("results/removed.parquet").model.tolist() == ["gone"]


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("v11", "the nearest known one is 'v1'"),
        ("none.parquet", "neither a Parquet file nor"),
        ("labels.npy", "labels.npy: "),
    ],
)
def test_no_row_passes_against_a_missing_baseline(reports, name, message):
    reports.write({"a": reports.make_result()}, label="v1")
    row = reports.write({"a": reports.make_result()}, baseline=name).loc["a"]
    assert (row.status, row.stage) == ("fail", "report")
    assert message in row.message
    with pytest.raises(ZooError, match="could not read its baseline"):
        accept_results(["a"])


def test_new_and_removed_rows_persist_while_results_are_unchanged(reports):
    good = reports.make_result()
    reports.write({"a": good, "b": good})
    for _ in range(2):
        assert reports.write({"a": good, "c": reports.make_result(model_hash="c")}).change.tolist() == [
            "unchanged",
            "new",
        ]
        assert "b on tflite: removed" in Path("results/summary.txt").read_text()


def test_accepting_one_model(reports):
    with pytest.raises(ZooError, match="run the workflow"):
        accept_results()
    good, bad = reports.make_result(0.0001), reports.make_result(0.001)
    reports.write({"left": good, "right": good, "broken": good})
    results = {"left": bad, "right": bad, "broken": None}
    reports.write(results)
    for name, message in (("lfet", "nearest known one is 'left'"), ("broken", "did not run")):
        with pytest.raises(ZooError, match=message):
            accept_results([name])
    accept_results(["left"])
    assert reports.write(results).status.tolist() == ["pass", "fail", "error"]


def test_a_change_to_a_users_target_is_a_setting(reports):
    for directory, bits in (("old", 8), ("new", 4)):
        Path(directory).mkdir()
        Path(directory, "tflite.yaml").write_text(f"extends: tflite\nweights: {{bits: {bits}}}")
        settings = {"targets": [str(Path(directory, "tflite.yaml").resolve())]}
        rows = reports.write({"a": reports.make_result(0.0001, settings=settings)})
    assert rows.cause.item() == "settings (target.weights.bits: default → 4)"


def test_scores_regress_after_labels_are_added(reports):
    reports.write({"m": reports.make_result(labels="float", evaluation_hash="unlabelled")})
    assert reports.write({"m": reports.make_result()}).status.item() == "pass"
    degraded = reports.make_result(wrong=range(20), settings={"limits": {"max_metric_drop": None}})
    for _ in range(2):
        row = reports.write({"m": degraded}).loc["m"]
        assert (row.change, row.score_change) == ("regressed", -20)


@pytest.mark.parametrize("settings", [{}, {"baseline": "v1"}])
def test_a_renamed_model_keeps_its_baseline_until_accepted(reports, settings):
    reports.write({"old": reports.make_result(), "other": reports.make_result(noise=0.02)}, label="v1")
    results = {"other": reports.make_result(noise=0.02), "new": reports.make_result(noise=0.02)}
    for _ in range(2):
        assert reports.write(results, **settings).change.to_dict() == {"other": "unchanged", "new": "regressed"}
        assert pd.read_parquet("results/removed.parquet").empty
    accept_results()
    assert reports.write(results, **settings).status.tolist() == ["pass", "pass"]


def test_a_named_baseline_without_a_shared_row_fails(reports):
    reports.write({"a": reports.make_result()}, label="v1")
    row = reports.write({"b": reports.make_result(model_hash="other")}, baseline="v1").loc["b"]
    assert row.status == "fail"
    assert "'v1' has no result for any model and target" in row.message


def test_a_row_that_never_met_its_limits_shows_its_change_from_the_previous_run(reports):
    strict = {"limits": {"min_sqnr_db": 70}}
    changes = []
    for noise in (0.01, 0.001, 0.001, 0.004, 0.0001, 0.0001):
        row = reports.write({"a": reports.make_result(noise, settings=strict)}).loc["a"]
        changes.append((row.status, row.change, np.nan_to_num(row.sqnr_db_change).round()))
        if noise == 0.001:
            assert "sqnr_db +20.00" in Path("results/summary.txt").read_text()
    improved, passed = ("fail", "improved", 20), ("pass", "improved", 32)
    assert changes == [("fail", "new", 0), improved, improved, ("fail", "regressed", -12), passed, passed]


def test_a_first_pass_is_no_regression_from_a_result_that_missed_its_limits(reports):
    reports.write({"a": reports.make_result(0.0001, settings={"limits": {"min_sqnr_db": 90}})})
    row = reports.write({"a": reports.make_result(0.001)}).loc["a"]
    assert (row.status, row.change, round(row.sqnr_db_change)) == ("pass", "changed", -20)


def test_a_combination_inherits_only_the_baseline_of_equal_settings(reports):
    def make_combination(samples, noise):
        result = reports.make_result(noise, settings={"calibration": {"data": "d", "samples": samples}})
        return result | {"row": {"combination": Combination("net", {"calibration.samples": samples})}}

    reports.write({"net": reports.make_result(0.0001, settings={"calibration": {"data": "d", "samples": 100}})})
    rows = reports.write({"net@16": make_combination(16, 0.001), "net@100": make_combination(100, 0.001)})
    assert rows.change.tolist() == ["new", "regressed"]
    assert accept_results(["net"]).splitlines() == ["accepted net@16 on tflite", "accepted net@100 on tflite"]


@pytest.mark.parametrize("has_reports", [True, False])
def test_kept_rows_keep_their_results_and_follow_an_acceptance(reports, has_reports):
    good, bad = reports.make_result(0.0001), reports.make_result(0.001)
    reports.write({"a": good, "b": good, "broken": None})
    before = reports.write({"a": good, "b": bad, "broken": None})
    if not has_reports:
        shutil.rmtree("results")
    # The kept rows' outputs are missing or different now, and one has never run.
    results, kept = (
        {"a": reports.make_result(0.00005), "b": None, "broken": good, "later": None},
        ("b", "broken", "later"),
    )
    rows = reports.write(results, kept)
    assert rows.status.to_dict() == {"a": "pass", "b": "fail", "broken": "error"}
    assert rows.kept.tolist() == [False, True, True]
    columns = ["sqnr_db", "message", "result_hash", "sqnr_db_change_low"]
    pd.testing.assert_frame_equal(rows[columns][1:], before[columns][1:])
    assert pd.read_parquet("results/removed.parquet").empty
    assert set(pd.read_parquet("results/layers.parquet").model) == ({"a", "b"} if has_reports else {"a"})
    accept_results(["b"])
    assert reports.write(results, kept).status["b"] == "pass"


def test_resources_regress_beyond_their_tolerance(reports):
    def write(file_bytes, **limits):
        return reports.write({"a": reports.make_result(settings={"limits": limits}, file_bytes=file_bytes)}).loc["a"]

    assert [write(size).change for size in (1000, 1050, 900)] == ["new", "changed", "improved"]
    row = write(1051)
    assert row.status == "fail" and "file_bytes rose from 1000 to 1051" in row.message
    assert write(1051, max_resource_regression=10).status == "pass"
    assert "file_bytes could not be measured" in write(None, max_file_bytes=2000).message


def test_a_long_layer_name_is_shortened_in_the_middle():
    text = str(LayerChange(f"first{'/' * 200}last", 30, 20, (None, None)))
    assert text == f"'first{'/' * 35}…{'/' * 35}last' (30.0 → 20.0 dB)"

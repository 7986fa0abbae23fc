import os
import re
import shutil
import subprocess
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import duckdb
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from support import ROOT
from zooquant.report import history, schema
from zooquant.report.accept import accept_results

DOCS = (ROOT / "docs/regressions.md").read_text()
FIRST_VERSION = Path(__file__).with_name("history_v1.parquet")


def test_only_new_results_or_a_new_label_add_a_file(reports):
    reports.write({"a": reports.make_result()})
    (first,) = reports.list_history()
    content = first.read_bytes()
    reports.write({"a": reports.make_result(float_ms=9, tools="{}")})
    assert reports.list_history() == [first]
    for label in ("v1", "v1", None):
        reports.write({"a": reports.make_result()}, label=label)
    assert len(reports.list_history()) == 2
    reports.write({"a": reports.make_result(seed=2)})
    reports.write({"a": reports.make_result()})
    assert len(reports.list_history()) == 4
    assert first.read_bytes() == content


def test_the_zoos_commit_is_recorded(reports):
    git = ["git", "-c", "user.name=test", "-c", "user.email=test@example.com"]
    subprocess.run([*git, "init", "-q"], check=True)
    subprocess.run([*git, "commit", "-q", "--allow-empty", "-m", "zoo"], check=True)
    reports.write({"a": reports.make_result()})
    assert (
        pd.read_parquet("history").git_commit.item()
        == subprocess.check_output([*git, "rev-parse", "HEAD"], text=True).strip()
    )


def test_a_run_killed_while_writing_leaves_the_history_readable(reports, monkeypatch):
    reports.write({"a": reports.make_result()})
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(os, "fsync", lambda file: (os.ftruncate(file, 100), (_ for _ in ()).throw(KeyboardInterrupt)))
        reports.write({"a": reports.make_result(seed=2)})
    assert len(reports.list_history()) == 2
    assert len(pd.read_parquet("history")) == len(duckdb.sql("FROM 'history/*.parquet'")) == 1
    assert reports.write({"a": reports.make_result(seed=2)}).status.item() == "pass"


def test_concurrent_runs_all_keep_their_files(tmp_path):
    def record(number):
        history.write_record([{"model": str(number), "target": "t"} | history.create_run_metadata(None, [])], tmp_path)

    with ThreadPoolExecutor(8) as pool:
        list(pool.map(record, range(16)))
    assert sorted(map(int, pd.read_parquet(tmp_path).model)) == list(range(16))


def test_a_damaged_file_is_named_and_kept(reports):
    reports.write({"a": reports.make_result()})
    (path,) = reports.list_history()
    path.write_bytes(path.read_bytes()[:500])
    row = reports.write({"a": reports.make_result()}).loc["a"]
    assert (row.status, reports.list_history()) == ("fail", [path])
    assert row.message.startswith(f"{path}: ")


def test_the_first_version_of_the_format_still_serves_as_a_baseline(reports):
    """The file is `reports.make_result(0.001)` as version 1 stored it. Never write it again."""
    for field in pq.read_schema(FIRST_VERSION):
        assert schema.HISTORY.field(field.name).type == field.type
    Path("history").mkdir()
    shutil.copy(FIRST_VERSION, "history")
    row = reports.write({"a": reports.make_result(0.002)}).loc["a"]
    # Only if the samples still fall in the same folds is the interval this narrow.
    assert (row.sqnr_db_change_low, row.sqnr_db_change_high) == pytest.approx((-6.02, -6.02), abs=0.01)
    assert (row.change, row.first_moved_layer) == ("regressed", "conv")


def test_unknown_columns_are_ignored(reports):
    reports.write({"a": reports.make_result(0.0001)})
    (path,) = reports.list_history()
    pq.write_table(pq.read_table(path).append_column("later", pa.array([1])), path)
    assert reports.write({"a": reports.make_result(0.001)}).change.item() == "regressed"


def test_the_queries_in_the_docs(reports):
    good, bad = reports.make_result(0.0001), reports.make_result(0.001, model_hash="n")
    reports.write({"classifier": good, "other": good, "broken": None}, label="v1")
    reports.write({"classifier": bad, "other": good, "broken": None})
    accept_results()
    (code,), names = re.findall(r"```python\n(import pandas.*?)```", DOCS, re.DOTALL), {}
    exec(code, names)
    assert names["trend"]["classifier", "tflite"].round().tolist() == [80, 60]
    regressions, layers = (duckdb.sql(query).fetchall() for query in re.findall(r"```sql\n(.*?)```", DOCS, re.DOTALL))
    assert [row[1:3] for row in regressions] == [("classifier", "tflite")]
    assert sorted(row[:3] for row in layers) == [("classifier", "tflite", "conv"), ("other", "tflite", "conv")]
    assert pq.read_table("history").num_rows == 7


@pytest.mark.parametrize("table", [schema.ACCURACY, schema.LAYERS])
def test_every_column_is_documented(table):
    text = DOCS + (ROOT / "docs/reports.md").read_text()
    assert [name for name in table.names if f"`{re.sub('^second_|_low$|_high$', '', name)}" not in text] == []

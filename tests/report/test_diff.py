import re
import subprocess
from pathlib import Path
from xml.etree import ElementTree

import pandas as pd
import pytest
from markdown_it import MarkdownIt

from zooquant.commands import main

NAME = "<b>a|b</b> `c` @d \x1b"
GIT = ["git", "-c", "user.name=test", "-c", "user.email=test@example.com"]


def run_diff(capsys, *arguments):
    main(["diff", *arguments])
    return capsys.readouterr().out


@pytest.fixture
def runs(reports):
    """Three runs, each at its own commit."""
    subprocess.run([*GIT, "init", "-q"], check=True)
    good = reports.make_result(0.0001, file_bytes=1000)
    worse = reports.make_result(0.001, file_bytes=1200, settings={"calibration": {"data": "d", "samples": 5}})
    for label, results in (
        ("v1", {NAME: good, "same": good, "gone": good, "repaired": None}),
        ("v2", {NAME: worse, "same": good, "repaired": good}),
        (None, {NAME: worse, "same": good, "repaired": good, "extra": good}),
    ):
        subprocess.run([*GIT, "commit", "-q", "--allow-empty", "-m", "zoo"], check=True)
        reports.write(results, label=label)
    return pd.read_parquet("history").sort_values("time").drop_duplicates("run")


def test_the_differences_between_two_runs(runs, capsys):
    text = run_diff(capsys, "v1", "v2")
    assert re.findall(r"^(.*) on tflite: (\w+)$", text, re.MULTILINE) == [
        (NAME.replace("\x1b", "?"), "worse"),
        ("repaired", "better"),
        ("gone", "removed"),
    ]
    assert re.search(r"  sqnr_db +\S+ +\S+ +-20.00 +-20.00 to -20.00\n", text)
    assert re.search(r"file_bytes +1,000 +1,200 +\+200\n", text)
    assert "changed: settings (calibration.samples: default → 5)\n  first layer that moved: 'conv'" in text
    assert text.endswith("1 worse, 1 better, 1 removed, 1 unchanged\n")
    assert run_diff(capsys).endswith("1 added, 3 unchanged\n")


def test_a_run_is_named_by_id_label_time_commit_or_file(runs, capsys):
    first = runs.iloc[0]
    names = [
        first.run,
        first.run[:-2],
        str(first.time)[:26],
        first.git_commit[:7],
        "HEAD~2",
        f"history/{first.run}.parquet",
    ]
    assert {run_diff(capsys, name) for name in names} == {run_diff(capsys, "v1")}
    assert run_diff(capsys, f"{runs.time.max():%Y-%m-%d}").endswith("\n4 unchanged\n")
    with pytest.raises(SystemExit, match="no run in history/ has the id, label, date or commit 'vv2'; the nearest"):
        main(["diff", "vv2"])


def test_markdown_keeps_names_as_text(runs, capsys):
    html = MarkdownIt("commonmark").enable("table").render(run_diff(capsys, "v1", "v2", "--markdown"))
    page = ElementTree.fromstring(f"<div>{html}</div>")
    assert page.find("h3/code").text == NAME.replace("\x1b", "?")
    assert ["".join(cell.itertext()) for cell in page.find("table/tbody")[-1]] == [
        "file_bytes",
        "1,000",
        "1,200",
        "+200",
        "",
    ]


def test_a_zoo_without_history(reports):
    for arguments in ([], ["v1"]):
        with pytest.raises(SystemExit, match=r"^zooquant: history/ holds"):
            main(["diff", *arguments])
    assert not Path("history").exists()

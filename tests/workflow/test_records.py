"""What a job records about its outputs, its memory and its failure."""

import subprocess
import sys
from pathlib import Path

import pytest

from support import ROOT
from zooquant.errors import ZooError
from zooquant.workflow import records
from zooquant.workflow.logs import describe_error


@pytest.mark.parametrize(
    ("path", "content", "is_current"),
    [
        ("model.onnx", "12", False),
        ("model.onnx.data", None, False),
        ("out/index.json", "\0\0\0\0", False),
        ("out/0.npy", None, False),
        ("out/calibration_table", "", False),
        ("out/calibration_table", "1", True),
    ],
)
def test_damaged_outputs_invalidate_the_record(tmp_path, monkeypatch, path, content, is_current):
    monkeypatch.chdir(tmp_path)
    Path("out").mkdir()
    for name in ("model.onnx", "model.onnx.data", "out/index.json", "out/0.npy", "out/calibration_table"):
        Path(name).write_text("1234")
    records.write_record("job.log", ["model.onnx", "out"])
    assert records.read_record("job.log").is_current()
    Path(path).unlink() if content is None else Path(path).write_text(content)
    assert records.read_record("job.log").is_current() == is_current


def test_peak_memory_includes_a_brief_allocation_and_excludes_the_parent():
    parent_buffer = b"x" * (300 * 2**20)
    code = "from zooquant.workflow.records import *; size = 100 * 2**20; b'x' * size; print(measure_peak_mb())"
    peak_mb = float(subprocess.check_output([sys.executable, "-c", code], cwd=ROOT / "scripts"))
    assert 100 < peak_mb < 200 < len(parent_buffer) / 2**20


def test_only_unexpected_exceptions_are_internal_errors():
    assert describe_error(ZooError("a.onnx: no\nsuch file"), "job.log") == "a.onnx: no such file"
    message = describe_error(KeyError("x"), "job.log")
    assert message.startswith("internal error in zooquant: KeyError('x')")
    assert message.endswith("job.log")

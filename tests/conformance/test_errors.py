"""Invalid input is reported in one line; a bug keeps its type and traceback."""

import json
import logging

import pytest

from support import ROOT
from zooquant import frontends
from zooquant.config.source import ModelSource
from zooquant.errors import ZooError, wrap_parse_errors


@pytest.mark.parametrize("error_type", [AttributeError, KeyError, TypeError, ValueError, ZeroDivisionError])
@pytest.mark.parametrize("function", ["zooquant.frontends.onnx.to_float32", "zooquant.frontends.simplify"])
def test_a_bug_is_not_reported_as_a_damaged_model(monkeypatch, function, error_type):
    def raise_error(*_):
        raise error_type("bug")

    monkeypatch.setattr(function, raise_error)
    with pytest.raises(error_type, match=r"while processing .*classifier\.onnx"):
        frontends.convert_model(ModelSource(model=str(ROOT / "examples/demo/models/classifier.onnx")))


def test_a_parser_error_is_one_line_and_logs_its_traceback(caplog):
    caplog.set_level(logging.INFO, "zooquant")
    with pytest.raises(ZooError, match=r"^a\.json: Expecting value"), wrap_parse_errors("a.json"):
        json.loads("[")
    assert "Traceback" in caplog.text


def test_a_missing_file_logs_no_traceback(caplog, tmp_path):
    caplog.set_level(logging.INFO, "zooquant")
    with pytest.raises(ZooError, match=r"^a\.json: No such file or directory$"), wrap_parse_errors("a.json"):
        (tmp_path / "a.json").read_bytes()
    assert not caplog.text

"""Reports from made-up outputs, without Snakemake or models."""

import json
from itertools import pairwise
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from support import make_normal, write_samples
from zooquant.config.evaluation import Scoring
from zooquant.config.model import ModelConfig
from zooquant.config.report import ReportConfig
from zooquant.data.signature import Signature
from zooquant.evaluation.outputs import compare_outputs
from zooquant.report.collect import write_reports
from zooquant.workflow.rows import Row, Stage

SAMPLES = 100


class Reports:
    def __init__(self):
        self.samples = write_samples([{"x": make_normal(1, 2, seed=seed)} for seed in range(SAMPLES)], ".")
        self.floats = make_normal(SAMPLES, 1, 10)
        np.save("labels.npy", self.floats.argmax(-1))
        self.count = 0

    def make_result(self, noise=0.01, seed=1, wrong=(), tensor="conv", settings=None, **columns):
        """A model whose outputs have this much noise, and whose two best classes swap on the `wrong` samples."""
        actual = self.floats + noise * make_normal(SAMPLES, 1, 10, seed=seed)
        for scores in (actual[number, 0] for number in wrong):
            best = np.argsort(scores)[-2:]
            scores[best] = scores[best[::-1]]
        floats, actual = ([{"y": each} for each in run] for run in (self.floats, actual))
        accuracy = compare_outputs(
            floats, actual, self.samples, Signature(inputs=(), outputs=["y"]), Scoring(labels="labels.npy")
        )
        common = {
            "dtype": "int8",
            "scale": 0.1,
            "zero_point": 0,
            "shape": [1, 10],
            "cosine": 0.99,
            "euclidean": 0.8,
            "macs": 10,
            "samples": 32,
        }
        common |= {"histogram": [1, 50, 3], "histogram_low": -20, "histogram_high": 20}
        layers = [
            common | {"position": 0, "tensor": "x", "operator": "Input", "sqnr_db": 45, "blame": 0.1},
            common
            | {"position": 1, "tensor": tensor, "operator": "Conv", "sqnr_db": accuracy["sqnr_db"] + 1, "blame": 0.9},
            common
            | {"position": 2, "tensor": "y", "operator": "Erf", "sqnr_db": accuracy["sqnr_db"], "in_float": True},
        ]
        for source, layer in pairwise(layers):
            layer["inputs"] = [source["tensor"]]
        own = {
            "notes": [],
            "model_hash": "m",
            "calibration_hash": "c",
            "tools": '{"numpy": "2"}',
            "float_ms": 1,
            "simulate_ms": 1,
        }
        return {"accuracy": accuracy | own | columns, "layers": layers, "settings": settings or {}}

    def write(self, results, kept=(), **settings):
        """`results` has one from `make_result` for each model, or None for a model that did not run.

        A result's key `row` overrides fields of its `Row`.
        """
        rows = []
        for name, result in results.items():
            self.count += 1
            path = Path(f"{self.count}.json")
            if result:
                path.write_text(json.dumps(result | {"row": None}))
            keys = {"model": "m.onnx", "calibration": {"data": "d"}, "evaluation": {"data": "d"}}
            model = ModelConfig.parse(keys | (result["settings"] if result else {}), name)
            fields = {"target": "tflite", "is_kept": name in kept} | (result or {}).get("row", {})
            stages = (Stage("convert", (str(path),), "none.log"),)
            rows.append(Row(**{"name": name, "model": model, "stages": stages, "comparison": str(path)} | fields))
        write_reports(rows, ReportConfig(**settings), Path("results"))
        return pd.read_parquet("results/accuracy.parquet").set_index("model")

    def list_history(self):
        return sorted(Path("history").iterdir())


@pytest.fixture
def reports(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return Reports()

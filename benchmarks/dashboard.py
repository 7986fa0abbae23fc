"""Measures the time to build a large zoo's reports and to open its dashboard in headless Chromium.

The results are synthetic. Every row changes in every run, which maximizes the page size.
"""

import argparse
import json
import os
import shutil
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

sys.path.insert(0, str(Path(__file__).parents[1] / "scripts"))

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from playwright.sync_api import sync_playwright

from zooquant.config.model import ModelConfig
from zooquant.config.report import ReportConfig
from zooquant.report import history, schema
from zooquant.report.collect import write_reports
from zooquant.workflow.reporting import HISTORY
from zooquant.workflow.rows import Row

RANDOM = np.random.default_rng(0)


def make_comparison(layers: int) -> dict[str, Any]:
    sqnr, score = RANDOM.uniform(15, 40), RANDOM.uniform(60, 90)
    accuracy = {"samples": 1000, "cosine": 0.99, "metric": "top1", "labels": "given", "float_score": score, "notes": []}
    accuracy |= {"nan_sample_counts": {}, "unmatched_outputs": [], "measurements": [], "worst_output": "y"}
    for column, value in (("sqnr_db", sqnr), ("typical_sqnr_db", sqnr), ("quantized_score", score)):
        accuracy |= {
            column: value,
            f"{column.removeprefix('quantized_')}_folds": RANDOM.normal(value, 0.01, 64).tolist(),
        }
    float_columns = [field.name for field in schema.LAYERS if field.type == schema.FLOAT]
    rows = [
        dict(zip(float_columns, RANDOM.random(len(float_columns)).tolist(), strict=True))
        | {
            "tensor": f"/blocks/blocks.{index}/conv/Conv_output_0",
            "position": index,
            "operator": "Conv",
            "dtype": "int8",
        }
        | {"shape": [1, 64, 56, 56], "zero_point": 0, "histogram": RANDOM.geometric(1e-4, 48).tolist()}
        for index in range(layers)
    ]
    return {"accuracy": accuracy, "layers": rows}


def make_zoo(models: int, runs: int, layers: int) -> list[Row]:
    model, rows = ModelConfig.parse({"model": "m.onnx", "calibration": {"data": "d"}}, "model"), []
    for index in range(models):
        Path(f"{index}.json").write_text(json.dumps(make_comparison(layers)))
        rows.append(Row(f"model_{index}", "tflite", model, (), f"{index}.json"))
    write_reports(rows, ReportConfig(), Path("results"))
    (first,) = HISTORY.iterdir()
    table = pq.read_table(first)
    first.unlink()
    for _ in range(runs - 1):
        run_columns = history.create_run_metadata(None, [])
        columns = {
            name: [value] * models for name, value in (run_columns | {"result_hash": run_columns["run"]}).items()
        }
        columns |= {name: RANDOM.normal(table[name].to_numpy(), 0.2) for name in ("sqnr_db", "quantized_score")}
        for name in ("sqnr_db", "typical_sqnr_db", "quantized_score"):
            values = np.asarray(columns.get(name, table[name]))[:, None] + RANDOM.normal(0, 0.01, (models, 64))
            columns[f"{name.removeprefix('quantized_')}_folds"] = list(values.astype(np.float32))
        errors = table["layer_errors"].combine_chunks()
        fields = [errors.values.field("tensor"), *RANDOM.uniform(10, 50, (2, models * layers)).astype(np.float32)]
        structs = pa.StructArray.from_arrays(fields, fields=list(errors.type.value_type))
        columns["layer_errors"] = pa.ListArray.from_arrays(errors.offsets, structs)
        run = table.from_pydict({name: columns.get(name, table[name]) for name in table.column_names}, schema.HISTORY)
        pq.write_table(run, HISTORY / f"{run_columns['run']}.parquet", compression="zstd")
    return rows


def time_page_load(path: Path) -> None:
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"))
        page, session = browser.new_page(), browser.new_browser_cdp_session()
        page.set_default_timeout(300_000)

        def read_cpu_seconds() -> float:
            return sum(process["cpuTime"] for process in session.send("SystemInfo.getProcessInfo")["processInfo"])

        def time_view(title: str, navigate: Callable[[], object], selector: str) -> None:
            cpu, wall = read_cpu_seconds(), time.perf_counter()
            navigate()
            page.locator(selector).first.wait_for()
            page.screenshot()  # forces a paint
            print(f"{title}: {time.perf_counter() - wall:.2f} s ({read_cpu_seconds() - cpu:.2f} s of browser CPU)")

        page.screenshot()  # waits for the browser's own start-up
        time_view("open", lambda: page.goto(path.resolve().as_uri()), "#results tbody tr")
        time_view("a model's first chart", page.locator("#results tbody a").first.click, ".js-plotly-plot")
        time_view("the last two runs", page.get_by_role("link", name="Compare runs").click, "table.figures")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    for name, default in (("models", 500), ("runs", 200), ("layers", 100)):
        parser.add_argument(f"--{name}", type=int, default=default)
    sizes = vars(parser.parse_args())
    with tempfile.TemporaryDirectory() as directory:
        os.chdir(directory)
        zoo, page = make_zoo(**sizes), Path("results/dashboard.html")
        wall, cpu = time.perf_counter(), time.process_time()
        write_reports(zoo, ReportConfig(), Path("results"))
        print(f"all reports: {time.perf_counter() - wall:.1f} s ({time.process_time() - cpu:.1f} s of CPU)")
        stored = sum(file.stat().st_size for file in HISTORY.iterdir())
        print(f"dashboard: {page.stat().st_size / 1e6:.1f} MB; history: {stored / 1e6:.0f} MB")
        time_page_load(page)

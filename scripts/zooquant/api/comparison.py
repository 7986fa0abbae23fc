"""`compare_models` and `read_results`: report rows, computed in memory or read from a zoo."""

import os
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

import numpy as np
import pandas as pd
import pyarrow as pa
from numpy.typing import ArrayLike

from zooquant.api.arguments import check_keywords, check_type, extend_entry
from zooquant.api.export import run_export_steps
from zooquant.api.models import Model, QuantizedModel, require_quantized
from zooquant.api.workspace import Data, load_samples, open_workspace, strip_directory
from zooquant.config.model import ModelConfig
from zooquant.data.labels import check_class_output, read_labels
from zooquant.data.loading import PathLike, to_array
from zooquant.data.samples import Samples
from zooquant.errors import ZooError, format_suggestion, wrap_parse_errors
from zooquant.evaluation.comparison import compare_runs
from zooquant.evaluation.runs import run_and_record
from zooquant.ir.postprocessing import list_recorded_tensors
from zooquant.ir.runner import FloatRunner
from zooquant.report import schema
from zooquant.report.results import apply_limits
from zooquant.simulator.executor import Simulator

TABLES = ("accuracy", "layers", "jobs", "specs")


@dataclass(frozen=True, eq=False, repr=False)
class Comparison:
    """One row of accuracy.parquet. Each column is an attribute, which is None where the column does not apply."""

    columns: dict[str, Any]
    layers: pd.DataFrame
    """The row's part of layers.parquet."""

    def __getattr__(self, name: str) -> Any:
        if name not in schema.ACCURACY.names:
            raise AttributeError(f"no column '{name}'{format_suggestion(name, schema.ACCURACY.names)}")
        return self.columns[name]

    def __dir__(self) -> list[str]:
        return [*super().__dir__(), *self.columns]

    def __repr__(self) -> str:
        names = ("target", "status", "message", "sqnr_db", "cosine", "metric", "float_score", "quantized_score")
        values = {name: value for name in names if (value := self.columns[name]) is not None}
        fields = (
            f"{name}={value:.4g}" if isinstance(value, float) else f"{name}={value!r}" for name, value in values.items()
        )
        return f"Comparison({', '.join(fields)})"


def compare_models(
    model: Model,
    quantized: QuantizedModel | Model,
    data: Data,
    *,
    labels: PathLike | ArrayLike | None = None,
    limits: Mapping[str, Any] | None = None,
    expected: PathLike | None = None,
    dump: PathLike | None = None,
    progress: bool = True,
    **settings: Any,
) -> Comparison:
    """Runs `model` in float and `quantized` in integers on `data`, and checks the result against `limits`.

    `settings` are the keys of `evaluation` in config.yaml, such as `task`. `dump` is the target's entry in `dumps`.
    A missed limit raises nothing: it sets `status` to `fail`, and `message` to the cause.
    """
    check_type("model", model, Model)
    check_keywords("compare_models", settings)
    quantized = require_quantized(quantized)
    if _list_interface(model) != _list_interface(quantized.model):
        raise ZooError(
            f"{model.config.model} and {quantized.config.model} differ in their inputs or outputs;"
            " to pair a quantized file with its float model, pass 'reference' to load_model"
        )
    with open_workspace("compare_models", progress) as directory:
        if labels is not None:
            settings["labels"] = _save_labels(labels, directory)
        dumps = None if dump is None else {quantized.target: dump}
        keys = {"evaluation": settings, "limits": limits, "expected": expected, "dumps": dumps}
        _, config = extend_entry("compare_models", quantized.entry, keys)
        samples = load_samples(data, model.signature, config.preprocess, directory, config.evaluation)
        if read_labels(config.scoring, samples.index.samples) or config.scoring.task:
            output_shapes = {value.name: value.shape for value in model.graph.outputs}
            check_class_output(config.scoring, output_shapes, model.inputs[0].shape[:1])
        model.check_conversion(samples.load_first_feeds())
        comparison = _run_and_compare(model, quantized, config, samples, directory)
        # The limits also cover the exported files: their sizes, and their verification in the runtime.
        steps = [step for step in quantized.lowered.target.steps if step.reads_model]
        step_columns = run_export_steps(quantized, steps, samples, directory) if steps else []
    identity = {"model": Path(config.model).stem, "target": quantized.target, "format": config.format}
    row = identity | apply_limits(comparison, step_columns, config, quantized.target)
    [columns] = pa.Table.from_pylist([row | {"within_limits": row["status"] == "pass"}], schema.ACCURACY).to_pylist()
    for sample in columns["worst_samples"] or ():
        sample["sample"] = strip_directory(sample["sample"], directory)
    layers = pa.Table.from_pylist([layer | identity for layer in comparison["layers"]], schema.LAYERS)
    return Comparison(columns, layers.to_pandas())


def read_results(
    directory: PathLike = ".", table: Literal["accuracy", "layers", "jobs", "specs"] = "accuracy"
) -> pd.DataFrame:
    """Reads a table that the workflow wrote. `directory` is the zoo's, which contains `results/`."""
    if table not in TABLES:
        raise ZooError(f"table: expected one of {', '.join(TABLES)}, not {table!r}")
    path = Path(directory, "results", f"{table}.parquet").expanduser()
    if not path.is_file():
        raise ZooError(f"{path}: no such file; run the workflow in {directory} first")
    with wrap_parse_errors(path):
        return pd.read_parquet(path)


def _list_interface(model: Model) -> tuple[object, ...]:
    return {spec.name: (spec.dtype, spec.shape) for spec in model.inputs}, set(model.outputs)


def _save_labels(labels: PathLike | ArrayLike, directory: Path) -> PathLike:
    if isinstance(labels, str | os.PathLike):
        return labels
    np.save(directory / "labels.npy", to_array("labels", labels))
    return directory / "labels.npy"


def _run_and_compare(
    model: Model, quantized: QuantizedModel, config: ModelConfig, samples: Samples, directory: Path
) -> dict[str, Any]:
    float_path, quantized_path, lowered = (
        str(directory / "float.bin"),
        str(directory / "quantized.bin"),
        quantized.lowered,
    )
    run_and_record(FloatRunner(model.graph, list_recorded_tensors(model.graph)), samples, (0, 1), float_path)
    run_and_record(Simulator(lowered, list_recorded_tensors(lowered.graph)), samples, (0, 1), quantized_path)
    external_files = {"expected": config.expected, "dump": config.dumps.get(quantized.target)}
    return compare_runs(
        config,
        model.signature,
        samples,
        model.graph,
        quantized.simulator,
        [float_path],
        [quantized_path],
        external_files,
    )

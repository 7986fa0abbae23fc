"""The files from which tpu-mlir's `model_deploy` builds the simulated model."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from zooquant.backends.cv18xx.mlir import WEIGHT_FILE, MlirModule, describe_unsupported_nodes
from zooquant.backends.cv18xx.preprocessing import get_input_attributes, write_frame
from zooquant.backends.request import StepRequest
from zooquant.config.preprocess import Preprocess
from zooquant.ir.graph import get_name
from zooquant.ir.vendor_names import make_vendor_names
from zooquant.simulator.model import QuantizedModel


def run_step(request: StepRequest) -> dict[str, Any]:
    directory, index = request.directory / "cvitek", request.samples.index
    preprocess, is_onnx = request.preprocess or Preprocess(), request.source.format == "onnx"
    note = write_cvitek(request.model, directory, with_types=is_onnx, inputs=get_input_attributes(index, preprocess))
    write_frame(index, preprocess, directory / "frame.bin")
    return {"notes": [note] if note else []}


def write_cvitek(
    model: QuantizedModel,
    directory: Path,
    *,
    with_types: bool = True,
    inputs: Mapping[str, dict[str, Any]] | None = None,
) -> str | None:
    """Writes both tables, and the module if the dialect can express the graph. Otherwise returns the reason."""
    directory.mkdir(parents=True, exist_ok=True)
    names, table = make_vendor_names(model.graph, with_types), model.table
    # Positional notation, since the compiler skips a line with a plus sign in an exponent.
    texts = {names[key]: np.format_float_positional(value, min_digits=7) for key, value in table.thresholds.items()}
    lines = (f"{key} {text} -{text} {text}\n" for key, text in texts.items())
    (directory / "calibration_table").write_text("".join(["# op_name threshold min max\n", *lines]))
    is_bfloat16 = model.float_unit.is_default_precision
    exceptions = [layer for layer in model.layers if (get_name(layer.node) in table.float_nodes) != is_bfloat16]
    mode = "INT8" if is_bfloat16 else "BF16"
    lines = (f"{names[get_name(y)]} {mode}\n" for layer in exceptions for y in layer.outputs if y.name)
    (directory / "qtable").write_text("".join(["# op_name quantize_mode\n", *lines]))
    if not (reason := describe_unsupported_nodes(model.graph, model.layers)):
        module = MlirModule(model.graph, model.layers, names, inputs or {})
        (directory / "model.mlir").write_text(module.text)
        np.savez(directory / WEIGHT_FILE, allow_pickle=False, **module.weights)
    return reason

"""Reads a calibration table and a qtable, in the format of either CVITEK toolchain."""

import math
import re
from collections.abc import Iterator
from pathlib import Path

import onnx_ir as ir

from zooquant.config.calibration import Override
from zooquant.errors import ZooError, format_suggestion, wrap_parse_errors
from zooquant.ir.graph import get_name
from zooquant.ir.vendor_names import make_vendor_names, match_names

MODES = {"INT8": "int8", "BF16": "bf16", "MIX_BF16": "bf16", "F16": "bf16", "F32": "bf16"}
OTHER_SECTION = re.compile(r"#(int4_th|tpu-mlir-fp8|.*(mqbench-fp8|asym_op|int4_op))")
"""Starts the part of a table that is for other chips."""


def read_thresholds(path: str, graph: ir.Graph) -> dict[str, float]:
    """By tensor. A line is `name threshold`, or `name threshold min max`."""
    thresholds: dict[str, float] = {}
    with wrap_parse_errors(path):
        for line_number, fields in _read_lines(path):
            if OTHER_SECTION.match(" ".join(fields)):
                break
            if fields[0].startswith("#weight_scale") or (
                fields[0] in ("weight", "bitwidth") and _is_non_numeric(fields[1:])
            ):
                raise ZooError(f"line {line_number}: thresholds and widths for weights are not supported")
            if fields[0].startswith("#"):
                continue
            if len(fields) not in (2, 4) or _is_non_numeric(fields[1:]) or not 0 <= float(fields[1]) < math.inf:
                raise ZooError(f"line {line_number}: expected 'name threshold min max', with a finite threshold")
            if thresholds.setdefault(fields[0], float(fields[1])) != float(fields[1]):
                raise ZooError(f"line {line_number}: '{fields[0]}' is given twice")
        matched = match_names(graph, thresholds)
        if set(matched) <= set(map(get_name, graph.inputs)):
            raise ZooError("it names none of the model's layers")
    return {tensor: thresholds[key] for tensor, key in matched.items()}


def read_qtable(path: str, graph: ir.Graph) -> list[Override]:
    """A line is `name mode`; the older toolchain leaves out BF16."""
    with wrap_parse_errors(path):
        modes = {}
        for line_number, (key, *rest) in _read_lines(path):
            if not key.startswith("#"):
                modes[key] = " ".join(rest).upper() or "BF16"
                if modes[key] not in MODES:
                    raise ZooError(f"line {line_number}: expected 'name INT8' or 'name BF16'")
        tensors = {key: tensor for tensor, key in match_names(graph, modes).items()}
        if unknown := next((key for key in modes if key not in tensors), None):
            raise ZooError(
                f"the model has no layer '{unknown}'{format_suggestion(unknown, make_vendor_names(graph).values())}"
            )
    inputs = set(map(get_name, graph.inputs))  # the vendor's search lists them, and its compiler passes over them
    return [
        Override.model_validate({"layer": tensors[key], "precision": MODES[mode]})
        for key, mode in modes.items()
        if tensors[key] not in inputs
    ]


def _read_lines(path: str) -> Iterator[tuple[int, list[str]]]:
    lines = Path(path).read_text(encoding="utf-8-sig").splitlines()
    return ((line_number, line.split()) for line_number, line in enumerate(lines, 1) if line.strip())


def _is_non_numeric(fields: list[str]) -> bool:
    """Whether the first field is not a number."""
    return not fields or not re.fullmatch(r"[-+]?(\d+\.?\d*|\.\d+)([eE][-+]?\d+)?", fields[0])

"""The cfg files and calibration data that HiSilicon's DPICO tools read."""

import os
import re
from collections.abc import Iterable, Sequence
from itertools import chain, islice
from pathlib import Path
from typing import Any

import numpy as np
import orjson

from zooquant import frontends
from zooquant.backends.dpico import DIRECTORIES, DpicoOptions
from zooquant.backends.request import StepRequest
from zooquant.config.source import ModelSource
from zooquant.data.samples import Samples
from zooquant.data.signature import Array, Input, Tensors
from zooquant.errors import ZooError
from zooquant.ir.runner import FloatRunner
from zooquant.ir.state import iter_complete_feeds

MAX_SAMPLE_COUNT = 1000  # the vendor's limit
FRAMEWORKS = {"onnx": 5, "caffe": 0}
ADAPTER_FRAMEWORK = 6  # the "framework" of MindSpore's adapter, for any format
INPUT_TYPES = {"int8": "INT8", "uint8": "UINT8", "int16": "INT16", "uint16": "UINT16", "float16": "FP16"}
INVALID_PATH_CHARACTERS, INVALID_NAME_CHARACTERS = re.compile(r"[\s;:]"), re.compile(r"[\s;]")


def run_step(request: StepRequest) -> dict[str, Any]:
    options = request.get_options(DpicoOptions)
    options = options.model_copy(update={"compile_mode": int(request.target.activations.bits > 8)})
    write_dpico(request.directory, request.stem, request.source, request.samples, options)
    return {}


def write_dpico(directory: Path, stem: str, source: ModelSource, samples: Samples, settings: DpicoOptions) -> None:
    """`stem` starts every file's name. Nothing is written unless the vendor's parser can read it all."""
    inputs, stem = list(samples.index.inputs), INVALID_PATH_CHARACTERS.sub("_", stem)
    feeds: Iterable[Tensors] = (batch.feeds for batch in samples.iter_batches(samples.get_inlier_indices()))
    if samples.index.state:  # the vendor's calibration runs no loop, so it needs recorded states
        graph = frontends.convert_model(source).graph
        specs = {spec.name: spec for spec in (*inputs, *samples.index.state)}
        inputs, feeds = (
            [specs[value.name or ""] for value in graph.inputs],
            iter_complete_feeds(FloatRunner(graph), feeds),
        )
    for model_input in inputs:
        if not 1 <= len(model_input.shape) <= 4 or model_input.dtype == "bool":
            raise ZooError(f"DPICO takes numbers of rank 1 to 4, but the model has {model_input}")
    names = [f"{stem}.ms.bin{f'_{position}' if len(inputs) > 1 else ''}.nchw" for position in range(1, len(inputs) + 1)]
    texts = [_format_path(directory / "calib_data" / f"{name}.txt", "calib_data", settings) for name in names]
    shared: dict[str, object] = {
        "batch_num": 1,
        "net_type": 0,
        "sparse_rate": 0,
        "compile_mode": settings.compile_mode,
        "save_original_model": "true",
        "image_list": texts[0] if len(inputs) == 1 else _format_by_input(zip(inputs, texts, strict=True)),
        "input_type": _format_by_input(
            (model_input, INPUT_TYPES[model_input.dtype]) for model_input in inputs if model_input.dtype in INPUT_TYPES
        ),
    }
    configs = {f"cfg/{stem}.cfg": {"framework": ADAPTER_FRAMEWORK, **shared}}
    if source.format in FRAMEWORKS:  # the stand-alone converter reads no other format
        shaped = [
            (model_input, ",".join(map(str, model_input.shape)))
            for model_input in inputs
            if source.listed_shapes or source.shapes
        ]
        files = {"model": source.model, "weight": source.get_weights_path()}
        paths = {key: _format_path(Path(file), "models", settings) for key, file in files.items() if file}
        head = {**paths, "framework": FRAMEWORKS[source.format]}
        configs[f"cfg_atc/{stem}_atc.cfg"] = {**head, **shared, "input_shape": _format_by_input(shaped)}
    for name in DIRECTORIES:
        (directory / name).mkdir(parents=True, exist_ok=True)
    _write_samples(directory, names, inputs, islice(feeds, -(-MAX_SAMPLE_COUNT // samples.index.batch_size)))
    for name, keys in configs.items():
        (directory / name).write_text(
            "".join(f"[{key}] {value}\n" for key, value in keys.items() if value != ""), encoding="utf-8"
        )


def format_values(values: Array) -> bytes:
    """Each value in NumPy's shortest form, followed by a space.

    orjson writes the same digits many times faster, but formats exponents differently. Values that need an
    exponent are serialized as null and replaced with NumPy's text.
    """
    values, exponent_texts = values.ravel(), []
    if values.dtype.kind == "f":
        size = np.abs(values)
        is_positional = (
            ((size > 1e-4) & (size < 1e6) | (size == 0)) if values.itemsize > 2 else np.zeros(len(values), bool)
        )
        values, exponent_texts = np.where(is_positional, values, np.nan), values[~is_positional].astype(bytes).tolist()
    pieces = orjson.dumps(values, option=orjson.OPT_SERIALIZE_NUMPY)[1:-1].replace(b",", b" ").split(b"null")
    return b"".join(chain.from_iterable(zip(pieces, [*exponent_texts, b" "], strict=True)))


def _write_samples(directory: Path, names: list[str], inputs: Sequence[Input], samples: Iterable[Tensors]) -> None:
    """Writes one text line per sample, and the first sample as a raw tensor file for the board."""
    for index, feeds in enumerate(samples):
        for model_input, name in zip(inputs, names, strict=True):
            values = feeds[model_input.name]
            values = values.transpose(0, 3, 1, 2) if model_input.channels_last and values.ndim == 4 else values
            with open(directory / "calib_data" / f"{name}.txt", "ab" if index else "wb") as text:
                text.write(b"\n" * bool(index) + format_values(values))
            if not index:
                values.tofile(directory / "input_nchw" / name)


def _format_path(path: Path, subdirectory: str, settings: DpicoOptions) -> str:
    """Without `path_prefix`, the absolute path; or the relative path if only that is valid in a cfg file."""
    if settings.path_prefix is None:
        candidates = [os.path.abspath(path), os.path.relpath(path)]
    else:
        candidates = [f"{settings.path_prefix.rstrip('/')}/{subdirectory}/{path.name}"]
    for candidate in candidates:
        if not INVALID_PATH_CHARACTERS.search(candidate):
            return candidate
    raise ZooError(
        f"a DPICO cfg file cannot hold the path {candidates[-1]!r}: avoid spaces, ';' and ':', or set dpico.path_prefix"
    )


def _format_by_input(pairs: Iterable[tuple[Input, str]]) -> str:
    entries = []
    for model_input, value in pairs:
        if INVALID_NAME_CHARACTERS.search(model_input.name):
            raise ZooError(
                f"a DPICO cfg file cannot hold the input name {model_input.name!r}, because of its space or ';'"
            )
        entries.append(f"{model_input.name}:{value}")
    return ";".join(entries)

"""`zooquant inspect`: prints a model's inputs, outputs, unsupported operators, and an entry for config.yaml."""

import json
from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np
import onnx_ir as ir
import yaml

from zooquant import frontends
from zooquant.commands.state_proposal import (
    STATE_NAME,
    describe_unpaired_state,
    propose_constants,
    propose_decoder_shapes,
    propose_state,
)
from zooquant.config.source import ModelSource
from zooquant.config.weight_files import RANDOM
from zooquant.data.signature import Input
from zooquant.errors import UnsupportedModelError, ZooError, to_single_line
from zooquant.frontends.inputs import DeclaredShape, format_shape, is_dynamic, read_declared_inputs
from zooquant.ir.annotations import get_source_parameters, is_quantized
from zooquant.ir.runner import FloatRunner
from zooquant.ir.state import get_state_pairs
from zooquant.lowering import lower_graph
from zooquant.lowering.backend import load_backend
from zooquant.targets import load_target

CHANNEL_COUNTS = (3, 1, 4)
LENGTHS = (64, 576, 16000)  # for other dynamic dimensions: tokens, a frame of audio with its context, a second of audio
GENERIC_FILE_NAMES = ("model", "inference", "deploy", "saved_model", "frozen_graph", "__model__")


@dataclass(frozen=True)
class ConversionResult:
    """The result of converting and running a model with one set of input shapes."""

    source: ModelSource
    graph: ir.Graph | None = None
    inputs: Mapping[str, Input] = field(default_factory=dict)
    outputs: Iterable[str] = ()
    errors: Iterable[str] = ()


def inspect_model(configured: ModelSource) -> str:
    source = _with_weights(configured)
    declared, channels_last = read_declared_inputs(frontends.read_model, source)
    open_shapes = {key: dims for key, dims in declared.items() if key not in configured.shapes and is_dynamic(dims)}
    source, results = source.model_copy(update={"constants": propose_constants(declared)}), []
    for channels, length in list(zip(CHANNEL_COUNTS, LENGTHS, strict=True))[: None if open_shapes else 1]:
        guesses = {
            key: tuple(size or 1 for size in dims)  # the dynamic dimension of a state is its batch
            if dims and len(declared) > 1 and STATE_NAME.search(key)
            else _guess_shape(dims, channels, length, channels_last)
            for key, dims in open_shapes.items()
        }
        shapes = guesses | propose_decoder_shapes(declared) | configured.shapes
        results.append(_try_conversion(source.model_copy(update={"shapes": shapes})))
        if results[-1].graph is not None:
            break
    result = results[-1] if results[-1].graph is not None else results[0]
    if result.graph is not None:
        result = replace(result, source=result.source.model_copy(update={"state": propose_state(result.graph)}))
    guessed = {key for key in ModelSource.model_fields if getattr(result.source, key) != getattr(configured, key)}
    lines = [
        f"{source.model} ({source.format})",
        *_format_section(
            "Inputs",
            (f"{key}: {_format_dtype(result.inputs.get(key))}{format_shape(dims)}" for key, dims in declared.items()),
        ),
        *_format_section("Outputs", result.outputs),
        *_describe_operators(result, guessed),
        *_format_section("For config.yaml, under `models:`", _format_config_entry(result, declared, guessed)),
    ]
    return "\n".join(lines)


def _with_weights(source: ModelSource) -> ModelSource:
    """Sets `weights` to the only caffemodel in the prototxt's directory, since their names usually differ."""
    if source.format != "caffe" or source.weights or Path(source.get_weights_path() or "").exists():
        return source
    candidates = list(Path(source.model).parent.glob("*.caffemodel"))
    return source.model_copy(update={"weights": str(candidates[0]) if len(candidates) == 1 else RANDOM})


def _guess_shape(dims: DeclaredShape, channels: int, length: int, channels_last: bool) -> tuple[int, ...]:
    is_channels_last = channels_last or (dims and dims[-1] in CHANNEL_COUNTS)
    image_shape = (1, 224, 224, channels) if is_channels_last else (1, channels, 224, 224)
    dims = image_shape if dims is None else dims
    default_shape = image_shape if len(dims) == 4 else (1, *[length] * (len(dims) - 1))
    return tuple(default if size is None else size for size, default in zip(dims, default_shape, strict=True))


def _try_conversion(source: ModelSource) -> ConversionResult:
    try:
        imported = frontends.convert_model(source)
        signature = frontends.get_signature(imported, source)
        inputs = {input_spec.name: input_spec for input_spec in (*signature.inputs, *signature.state)}
        FloatRunner(imported.graph)(
            {key: np.ones(input_spec.shape, input_spec.dtype) for key, input_spec in inputs.items()}
        )
    except ZooError as error:
        cause = (
            error.__cause__
            if isinstance(error.__cause__, UnsupportedModelError)
            else UnsupportedModelError([to_single_line(error)], ())
        )
        return ConversionResult(source, outputs=source.outputs or cause.outputs, errors=cause.messages)
    return ConversionResult(source, imported.graph, inputs, list(map(_describe_value, imported.graph.outputs)))


def _describe_operators(result: ConversionResult, guessed: set[str]) -> list[str]:
    if result.graph is None:
        advice = ["A plugin can add an operator, and `outputs` can end the model before it."]
        if "shapes" in guessed:
            advice.append("The guessed shape may be the cause. Give the right one as --shape INPUT=1,3,224,224")
        return _format_section("Unsupported operators, or other errors", [*result.errors, *advice])
    lines = [
        *_format_section("Operators, after conversion", [_format_operator_counts(result.graph)]),
        *_format_section("Unsupported operators", ["none"]),
    ]
    if is_quantized(result.graph):
        return [*lines, "", "It is already quantized, and runs with its own parameters as target `source`."]
    lowered = lower_graph(result.graph, load_backend(load_target("tflite")))
    float_nodes = [layer.node for layer in lowered.layers if not layer.operator]
    return lines + _format_section(
        "Without an integer kernel on target tflite, and so run in float", [_format_operator_counts(float_nodes)]
    )


def _format_config_entry(
    result: ConversionResult, declared: Mapping[str, DeclaredShape], guessed: set[str]
) -> list[str]:
    path = Path(result.source.model)
    lines = [f"{_format_yaml(path.absolute().parent.name if path.stem in GENERIC_FILE_NAMES else path.stem)}:"]
    for key, value in result.source.model_dump(mode="json", exclude_defaults=True).items():
        lines.append(f"  {key}: {_format_yaml(value)}" + ("  # guessed: check it" if key in guessed else ""))
    if result.graph is not None:
        lines += [f"  # {text}" for text in describe_unpaired_state(result.graph, result.source.state)]
        if result.source.state or get_state_pairs(result.graph):
            return [
                *lines,
                "  calibration: {data: sequences.npz}  # an array [sequences, steps, ...] for each other input",
                "  # For a directory of audio files instead: preprocess: {sample_rate: 16000, hop: 512}",
            ]
    shapes = [result.source.shapes.get(key) or dims or () for key, dims in declared.items()]
    channels = next((n for n in CHANNEL_COUNTS if len(shapes) == 1 and len(shapes[0]) == 4 and n in shapes[0][1::2]), 0)
    if not channels:
        return [*lines, "  calibration: {data: samples.npz}  # an array [samples, ...] for each input, under its name"]
    order = {1: "", 3: "channel_order: rgb, ", 4: "channel_order: rgba, "}[channels]
    return [
        *lines,
        "  # As in training: (pixel * raw_scale / 255 - mean) / std. For preprocessed tensors, leave it out.",
        f"  preprocess: {{{order}raw_scale: 1, mean: 0, std: 1}}",
        "  calibration: {data: images, samples: 100}",
        "  # evaluation: {data: other_images, labels: labels.txt}",
    ]


def _format_section(title: str, lines: Iterable[str]) -> list[str]:
    return ["", title, *(f"  {line}" for line in list(lines) or ["not known"])]


def _format_operator_counts(nodes: Iterable[ir.Node]) -> str:
    counts = Counter(node.op_type for node in nodes).most_common()
    return ", ".join(f"{op_type} {count}" for op_type, count in counts) or "none"


def _format_dtype(input_spec: Input | None) -> str:
    return "" if input_spec is None else f"{(input_spec.stored or input_spec).dtype} "


def _describe_value(value: ir.Value) -> str:
    dtype = quant.dtype if (quant := get_source_parameters(value)) else value.dtype.numpy().name if value.dtype else "?"
    dims = None if value.shape is None else [length if isinstance(length, int) else None for length in value.shape]
    return f"{value.name}: {dtype} {format_shape(dims)}"


def _format_yaml(value: Any) -> str:
    """Formats `value` as single-line YAML."""
    text = yaml.safe_dump([value], default_flow_style=True, allow_unicode=True, width=2**30, sort_keys=False).strip()
    return json.dumps(value) if "\n" in text else text[1:-1]

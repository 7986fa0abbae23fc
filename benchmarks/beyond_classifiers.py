"""Measures a detector's mAP50, and four transformers, after `method: auto`.

Each figure is the simulator's. The exported file is verified against it in its runtime.
"""

import argparse
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import common
import numpy as np
import pandas as pd

from zooquant import frontends
from zooquant.backends.onnx import verify as onnx_verification
from zooquant.backends.onnx.qdq import export_qdq
from zooquant.backends.tflite import verify as tflite_verification
from zooquant.backends.tflite.writer import write_model
from zooquant.backends.verification import select_feeds, verify_in_groups
from zooquant.calibration.statistics import collect_statistics
from zooquant.config.calibration import QuantizationSettings
from zooquant.config.dataset import Dataset
from zooquant.config.evaluation import Detection, Scoring
from zooquant.config.preprocess import Preprocess
from zooquant.config.source import ModelSource
from zooquant.data.reader import DatasetReader
from zooquant.data.samples import Samples
from zooquant.data.signature import Array, Signature, Tensors
from zooquant.data.transpose import transpose_dataset
from zooquant.evaluation.layers import compare_layers, summarize_layers
from zooquant.evaluation.outputs import compare_outputs
from zooquant.ir.runner import FloatRunner
from zooquant.ir.session import open_session
from zooquant.metrics.tensors import Difference
from zooquant.quantization.mixed_precision.constraints import AccuracyConstraints
from zooquant.quantization.pipeline import quantize_graph
from zooquant.simulator.executor import Simulator
from zooquant.simulator.model import QuantizedModel
from zooquant.targets import load_target

ANCHORS = ((115, 73, 119, 199, 242, 238), (12, 18, 37, 49, 52, 132))
TRANSFORMERS = ("deit", "minilm", "whisper", "distilgpt2")
Score = Callable[[list[Tensors], list[Tensors], Samples, Signature], dict[str, Any]]


def verify_export(model: QuantizedModel, samples: Samples, directory: Path) -> dict[str, Any]:
    """The size of the exported file, and the runtime that reproduces the simulator or else the first difference."""
    if model.target.backend == "tflite":
        file = write_model(model)
        size = len(file.content)
        verify = partial(tflite_verification.verify_file, file.content, file.tensor_locations, model)
    else:
        export_qdq(model, path := directory / "model.onnx")
        size, verify = path.stat().st_size, partial(onnx_verification.verify_file, path, model)
    columns = verify_in_groups(verify, model, select_feeds(model, samples))
    return {"file_mb": size / 1e6, "verified": columns.get("verified") or columns}


def measure_targets(
    source: ModelSource,
    data: list[Dataset],
    preprocess: Preprocess | None,
    compute_metrics: Score,
    constraints: AccuracyConstraints,
    targets: str,
) -> list[dict[str, Any]]:
    graph, signature = (
        frontends.convert_model(source).graph,
        frontends.get_signature(frontends.read_model(source), source),
    )
    with tempfile.TemporaryDirectory() as directory:
        calibration_samples, evaluation_samples = (
            transpose_dataset(DatasetReader(d, preprocess, signature), f"{directory}/{n}") for n, d in enumerate(data)
        )
        statistics = collect_statistics(graph, calibration_samples.iter_batches())
        feeds = [batch.feeds for batch in evaluation_samples.iter_batches()]
        float_outputs = list(map(FloatRunner(graph), feeds))
        rows = []
        for setting in targets.split(","):
            method, target = QuantizationSettings(), load_target(setting)
            start = time.process_time()
            model = quantize_graph(graph, statistics, calibration_samples, method, target, constraints)
            seconds, simulator = time.process_time() - start, Simulator(model)
            quantized_outputs = [
                {key: simulator.dequantize(key, x) for key, x in run.items()} for run in map(simulator, feeds)
            ]
            summary = summarize_layers(compare_layers(graph, simulator, evaluation_samples.iter_batches([0])))
            metrics = compute_metrics(float_outputs, quantized_outputs, evaluation_samples, signature)
            metrics |= {key: summary[key] for key in ("integer_mac_share", "wide_mac_share")}
            metrics |= verify_export(model, evaluation_samples, Path(directory))
            rows.append({"model": Path(source.model).stem, "setting": setting, "quantize_s": seconds} | metrics)
    return rows


def benchmark_detector(model: str, calibration: str, coco: str, targets: str, sets: int) -> None:
    """mAP50 on 128 images varies by about a point, so this repeats with `sets` strided calibration sets."""
    scoring = Scoring(labels=f"{coco}/boxes.csv", detection=Detection(head="yolov3", anchors=ANCHORS))

    def compute_metrics(
        float_outputs: list[Tensors], quantized_outputs: list[Tensors], samples: Samples, signature: Signature
    ) -> dict[str, Any]:
        row = compare_outputs(float_outputs, quantized_outputs, samples, signature, scoring)
        return {key: row[key] for key in ("float_score", "quantized_score", "sqnr_db")}

    rows, images = [], sorted(Path(calibration).resolve().iterdir())
    with tempfile.TemporaryDirectory() as scratch:
        for start in range(sets):
            list_file = Path(scratch, f"{start}.txt")
            list_file.write_text("".join(f"{file}\n" for file in images[start::10]))
            data = [Dataset(data=str(list_file), samples=100), Dataset(data=f"{coco}/images")]
            preprocess = Preprocess(channel_order="rgb", raw_scale=1)
            rows += measure_targets(
                ModelSource(model=model),
                data,
                preprocess,
                compute_metrics,
                AccuracyConstraints(scoring=scoring),
                targets,
            )
    table = pd.DataFrame(rows)
    print(table.to_markdown(floatfmt=".2f", index=False), end="\n\n")
    print(table.groupby("setting").quantized_score.agg(["mean", "std", "min", "max"]).to_markdown(floatfmt=".2f"))


def score_classes(outputs: list[Array]) -> float:
    """Top-1 in percent, for one image of each class but every tenth."""
    return float(100 * np.mean(np.concatenate(outputs).argmax(1) == np.flatnonzero(np.arange(1000) % 10)))


def score_embeddings(outputs: list[Array], expected: list[Array], prefix: Path) -> float:
    """The mean cosine between mean-pooled embeddings and the float ones."""
    mask = np.load(f"{prefix}.evaluation.npz")["attention_mask"][..., None]
    a, b = ((np.concatenate(runs) * mask).sum(1) for runs in (outputs, expected))
    return float(np.mean((a * b).sum(1) / np.linalg.norm(a, axis=1) / np.linalg.norm(b, axis=1)))


def score_transcripts(outputs: list[Array], prefix: Path) -> float:
    """The count of clips for which the float decoder predicts every token of the float transcript."""
    transcripts, decoder, count = np.load(f"{prefix}.transcripts.npz"), open_session(f"{prefix}.decoder.onnx"), 0
    for states, tokens, is_scored in zip(outputs, transcripts["tokens"], transcripts["is_scored"], strict=True):
        (logits,) = decoder.run(None, {"states": states, "tokens": tokens[None]})
        logits[..., transcripts["suppressed"]] = -np.inf
        count += (logits[0, :-1].argmax(1) == tokens[1:])[is_scored].all()
    return count


def score_perplexity(outputs: list[Array], prefix: Path) -> float:
    losses = []
    for logits, tokens in zip(outputs, np.load(f"{prefix}.evaluation.npz")["input_ids"], strict=True):
        shifted = logits[0, :-1] - logits[0, :-1].max(1, keepdims=True)
        losses.append(np.log(np.exp(shifted).sum(1)) - shifted[np.arange(len(shifted)), tokens[1:]])
    return float(np.exp(np.mean(losses)))


def benchmark_transformer(prefix: Path, images: str, targets: str) -> None:
    """`prefix` is the path of a model from export_transformers.py, without its suffix."""

    def compute_metrics(
        float_outputs: list[Tensors], quantized_outputs: list[Tensors], samples: Samples, signature: Signature
    ) -> dict[str, Any]:
        expected, actual = ([run[signature.outputs[0]] for run in runs] for runs in (float_outputs, quantized_outputs))
        compute_score = {
            "deit": score_classes,
            "minilm": partial(score_embeddings, expected=expected, prefix=prefix),
            "whisper": partial(score_transcripts, prefix=prefix),
            "distilgpt2": partial(score_perplexity, prefix=prefix),
        }[prefix.name]
        metrics = {"float_score": compute_score(expected), "quantized_score": compute_score(actual)}
        if prefix.name == "minilm":  # its outputs include padding
            return metrics
        # Whisper's first clips also calibrate.
        start = len(np.load(f"{prefix}.calibration.npz")["input_features"]) if prefix.name == "whisper" else 0
        differences = map(Difference.between, expected[start:], actual[start:], strict=True)
        return metrics | {"sqnr_db": sum(differences, Difference()).sqnr_db}

    with tempfile.TemporaryDirectory() as scratch:
        if prefix.name == "deit":
            files, paths = sorted(Path(images).resolve().iterdir()), [f"{scratch}/{n}.txt" for n in range(2)]
            for path, is_calibration in zip(paths, (True, False), strict=True):
                Path(path).write_text("".join(f"{f}\n" for n, f in enumerate(files) if (n % 10 == 0) == is_calibration))
            preprocess, shapes = common.IMAGENET, {}
        else:
            preprocess, paths = None, [f"{prefix}.{key}.npz" for key in ("calibration", "evaluation")]
            shapes = {key: (1, *array.shape[1:]) for key, array in np.load(paths[0]).items()}
        source, data = ModelSource(model=f"{prefix}.onnx", shapes=shapes), [Dataset(data=path) for path in paths]
        rows = measure_targets(source, data, preprocess, compute_metrics, AccuracyConstraints(), targets)
    print(pd.DataFrame(rows).to_markdown(floatfmt=".4f", index=False), end="\n\n", flush=True)


def benchmark_arrays(model: str, calibration: str, evaluation: str, targets: str) -> None:
    """The SQNR of any model whose inputs are in .npz files, such as a speech encoder."""

    def compute_metrics(
        float_outputs: list[Tensors], quantized_outputs: list[Tensors], samples: Samples, signature: Signature
    ) -> dict[str, Any]:
        return {"sqnr_db": compare_outputs(float_outputs, quantized_outputs, samples, signature, Scoring())["sqnr_db"]}

    data = [Dataset(data=calibration), Dataset(data=evaluation)]
    rows = measure_targets(ModelSource(model=model), data, None, compute_metrics, AccuracyConstraints(), targets)
    print(pd.DataFrame(rows).to_markdown(floatfmt=".2f", index=False))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--yolo", nargs=3, metavar=("YOLO_FASTEST_XL", "CALIBRATION_IMAGES", "COCO128_VAL"))
    parser.add_argument(
        "--transformers", nargs=2, metavar=("DIRECTORY", "IMAGENET"), help="export_transformers.py writes DIRECTORY"
    )
    parser.add_argument("--models", nargs="+", default=TRANSFORMERS, choices=TRANSFORMERS, help="for --transformers")
    parser.add_argument("--arrays", nargs=3, metavar=("MODEL", "CALIBRATION_NPZ", "EVALUATION_NPZ"))
    parser.add_argument("--targets", default="tflite,onnx", help="targets that export a TFLite or an ONNX file")
    parser.add_argument("--sets", type=int, default=10, choices=range(1, 11), help="number of calibration sets")
    arguments = parser.parse_args()
    common.pin_to_one_core()
    if arguments.yolo:
        benchmark_detector(*arguments.yolo, arguments.targets, arguments.sets)
    if arguments.arrays:
        benchmark_arrays(*arguments.arrays, arguments.targets)
    for name in arguments.models if arguments.transformers else ():
        benchmark_transformer(Path(arguments.transformers[0], name), arguments.transformers[1], arguments.targets)

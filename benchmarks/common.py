"""Shared benchmark helpers: argument parsing, image preprocessing and timing."""

import argparse
import multiprocessing
import os
import re
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

sys.path.insert(0, str(Path(__file__).parents[1] / "scripts"))
os.environ.update(ORT_DISABLE_TELEMETRY="1", OPENBLAS_NUM_THREADS="1")

from onnxruntime import quantization

from zooquant import frontends
from zooquant.config.dataset import Dataset
from zooquant.config.preprocess import Preprocess
from zooquant.config.source import ModelSource
from zooquant.data.reader import DatasetReader
from zooquant.data.samples import Samples
from zooquant.data.signature import Tensors
from zooquant.data.transpose import transpose_dataset

Job = Callable[[str, Samples], object]
IMAGENET = Preprocess(
    short_side=256, channel_order="rgb", raw_scale=1, mean=(0.485, 0.456, 0.406), std=(0.229, 0.224, 0.225)
)


def create_parser(description: str | None) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("--images", required=True, help="a directory of ImageNet images")
    parser.add_argument("models", nargs="+", help="ONNX files, such as examples/imagenet/models/*.onnx")
    return parser


def pin_to_one_core() -> None:
    os.sched_setaffinity(0, {max(os.sched_getaffinity(0))})


@contextmanager
def load_image_samples(model: str, images: str, count: int | None) -> Iterator[Samples]:
    source = ModelSource(model=model)
    reader = DatasetReader(
        Dataset(data=images, samples=count), IMAGENET, frontends.get_signature(frontends.read_model(source), source)
    )
    with tempfile.TemporaryDirectory() as directory:
        yield transpose_dataset(reader, directory)


def quantize_with_onnxruntime(model: str, feeds: Sequence[Tensors], path: str, method: str = "MinMax") -> None:
    """Runs onnxruntime's quantize_static: QDQ, per-channel int8 weights, uint8 activations."""

    class Feeds(quantization.CalibrationDataReader):
        iterator = iter(feeds)

        def get_next(self) -> Tensors | None:
            return next(self.iterator, None)

    quantization.quantize_static(
        model, path, Feeds(), per_channel=True, activation_type=quantization.QuantType.QUInt8,
        calibrate_method=quantization.CalibrationMethod[method],
    )  # fmt: skip


def measure_median_seconds(
    *functions: Callable[[], Any], rounds: int = 9, clock: Callable[[], float] = time.perf_counter
) -> list[float]:
    """Interleaves `functions` so that load changes affect all equally. The first round is a discarded warm-up."""
    times: list[list[float]] = [[] for _ in functions]
    for _ in range(rounds + 1):
        for function, durations in zip(functions, times, strict=True):
            start = clock()
            function()
            durations.append(clock() - start)
    return [sorted(durations[1:])[rounds // 2] for durations in times]


def _measure_job(job: Job, model: str, samples: Samples) -> tuple[float, int]:
    """Runs `job` and returns this process's CPU seconds and peak RSS in megabytes."""
    job(model, samples)
    (peak,) = re.findall(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())
    return time.process_time(), int(peak) // 1024


def measure_in_subprocess(job: Job, model: str, samples: Samples) -> tuple[float, int]:
    """Runs `job` in a new process and returns its CPU seconds and peak RSS in megabytes."""
    with multiprocessing.get_context("spawn").Pool(1) as pool:
        return pool.apply(_measure_job, (job, model, samples))

"""Compares zooquant's .tflite files with those of onnx2tf and litert-torch: noise, operators, Vela cycles and CPU time.

Every file is calibrated on the same images, and runs on other images in LiteRT's built-in kernels without delegates.
"""

import argparse
import csv
import json
import os
import re
import subprocess
import sys
import tempfile
from pathlib import Path

import common
import numpy as np
from ai_edge_litert import schema_py_generated as schema
from ai_edge_litert.interpreter import Interpreter, OpResolverType
from tabulate import tabulate

import zooquant
from zooquant.data.signature import Array
from zooquant.ir.session import open_session
from zooquant.metrics.tensors import Difference

CALIBRATION_COUNT = 50
HEADERS = ["model", "tool", "SQNR dB", "operators", "CPU operators", "Vela cycles", "CPU s"]


def convert_with_zooquant(target: str, model: str, pixels: str, result: str) -> None:
    calibration = {"input": np.load(pixels).transpose(0, 3, 1, 2)}
    quantized = zooquant.quantize_model(zooquant.load_model(model), calibration, target=target)
    with tempfile.TemporaryDirectory() as directory:
        zooquant.export_model(quantized, directory).files["model.tflite"].copy(result)


def run_converter(command: list[str | Path], result: Path) -> float:
    """The CPU seconds of the conversion, imports included. A result that exists is reused."""
    record = result.with_suffix(".json")
    if not record.exists():
        start = os.times()
        subprocess.run([*command, result], check=True, stdout=sys.stderr)
        end = os.times()
        record.write_text(
            json.dumps(end.children_user + end.children_system - start.children_user - start.children_system)
        )
    return float(json.loads(record.read_text()))


def compute_logits(path: Path, images: Array) -> Array:
    interpreter = Interpreter(str(path), experimental_op_resolver_type=OpResolverType.BUILTIN_WITHOUT_DEFAULT_DELEGATES)
    interpreter.allocate_tensors()
    (x,), (y,), logits = interpreter.get_input_details(), interpreter.get_output_details(), []
    (x_scale, x_zero_point), (y_scale, y_zero_point) = x["quantization"], y["quantization"]
    for image in images:
        interpreter.set_tensor(
            x["index"], (np.rint(image[None] / x_scale) + x_zero_point).clip(-128, 127).astype(np.int8)
        )
        interpreter.invoke()
        logits.append((interpreter.get_tensor(y["index"]).astype(np.float32) - y_zero_point) * y_scale)
    return np.concatenate(logits)


def compile_with_vela(path: Path) -> tuple[int, int]:
    """The operators that fall back to the CPU, and the estimated cycles, on ethos-u55-128."""
    with tempfile.TemporaryDirectory() as directory:
        command = [Path(sys.executable).with_name("vela"), path, "--accelerator-config", "ethos-u55-128"]
        log = subprocess.run([*command, "--output-dir", directory], capture_output=True, text=True, check=True).stdout
        (summary,) = csv.DictReader(next(Path(directory).glob("*_summary_*.csv")).read_text().splitlines())
    return int(re.findall(r"CPU operators = (\d+)", log)[0]), round(float(summary["cycles_total"]))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--images", required=True, help="a directory of ImageNet images")
    parser.add_argument("--samples", type=int, default=100, help="the number of evaluation images")
    parser.add_argument("--onnx2tf", help="the Python of an environment with envs/onnx2tf.txt")
    parser.add_argument("--litert-torch", help="the Python of an environment with envs/litert-torch.txt")
    parser.add_argument("--cache", required=True, type=Path, help="a directory for the converted files")
    parser.add_argument("models", nargs="+", metavar="TIMM_NAME=FILE.onnx")
    arguments, rows = parser.parse_args(), []
    cache, peers = arguments.cache.resolve(), Path(__file__).with_name("tflite_peers.py")
    cache.mkdir(exist_ok=True)
    for name, _, model in (argument.partition("=") for argument in arguments.models):
        model = os.path.abspath(model)
        with common.load_image_samples(model, arguments.images, CALIBRATION_COUNT + arguments.samples) as samples:
            images = np.concatenate([batch.feeds["input"] for batch in samples.iter_batches()])
        chosen = np.linspace(0, len(images), CALIBRATION_COUNT, endpoint=False, dtype=int)
        np.save(pixels := cache / "pixels.npy", images[chosen].transpose(0, 2, 3, 1))
        images, session = np.delete(images, chosen, 0), open_session(model)
        expected = np.concatenate([session.run(None, {"input": image[None]})[0] for image in images])
        commands: dict[str, list[str | Path]] = {
            "zooquant-tflite": [sys.executable, __file__, "convert", "tflite", model, pixels],
            "zooquant-ethos-u55": [sys.executable, __file__, "convert", "ethos-u55", model, pixels],
            "onnx2tf": [arguments.onnx2tf, peers, "onnx2tf", model, pixels],
            "litert-torch": [arguments.litert_torch, peers, "litert-torch", name, pixels],
        }
        for tool, command in (item for item in commands.items() if item[1][0]):
            seconds = run_converter(command, path := cache / f"{name}.{tool}.tflite")
            sqnr = Difference.between(expected, compute_logits(path, images.transpose(0, 2, 3, 1))).sqnr_db
            operator_count = schema.Model.GetRootAs(path.read_bytes()).Subgraphs(0).OperatorsLength()
            rows.append([name, tool, sqnr, operator_count, *compile_with_vela(path), seconds])
    print(tabulate(rows, HEADERS, floatfmt=".1f", intfmt=","))


if __name__ == "__main__":
    convert_with_zooquant(*sys.argv[2:]) if sys.argv[1:2] == ["convert"] else main()

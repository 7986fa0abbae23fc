"""Checks the cv18xx targets against tpu-mlir, layer by layer. docs/cv18xx.md has the results.

Each model is checked in both directions. `theirs`: tpu-mlir converts and calibrates, and zooquant imports the table.
`ours`: zooquant quantizes, and tpu-mlir compiles the exported files.
"""

import argparse
import json
import shutil
import sys
from collections import Counter
from collections.abc import Sequence
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1] / "scripts"))
sys.path.insert(0, str(Path(__file__).resolve().parents[1] / "tests"))

import numpy as np
import onnx
from toolchain import CHIP, Toolchain

from cv18xx import every_operator, preprocessing_cases
from support import ROOT, write_samples
from zooquant import frontends
from zooquant.backends.cv18xx import bfloat16
from zooquant.backends.cv18xx.export import write_cvitek
from zooquant.backends.cv18xx.preprocessing import get_input_attributes, write_frame
from zooquant.calibration.statistics import collect_statistics
from zooquant.config.calibration import QuantizationSettings
from zooquant.config.dataset import Dataset
from zooquant.config.preprocess import Preprocess
from zooquant.config.source import ModelSource
from zooquant.data.reader import DatasetReader
from zooquant.data.signature import Tensors
from zooquant.data.transpose import transpose_dataset
from zooquant.ir.graph import get_static_shape
from zooquant.ir.vendor_names import make_vendor_names, match_names
from zooquant.metrics.tensors import Difference
from zooquant.quantization.pipeline import quantize_graph
from zooquant.simulator.executor import Simulator
from zooquant.targets import load_target

RECORDED = ROOT / "tests/cv18xx/recorded"
IMAGENET = Preprocess(channel_order="rgb", raw_scale=1, mean=(0.485, 0.456, 0.406), std=(0.229, 0.224, 0.225))
CALIBRATION_SAMPLES = 8


class Case:
    def __init__(self, toolchain: Toolchain, directory: Path, model: onnx.ModelProto, feeds: Sequence[Tensors]) -> None:
        shutil.rmtree(directory, ignore_errors=True)
        (directory / "calibration").mkdir(parents=True)
        self.toolchain, self.directory, self.feeds, self.failed = toolchain, directory, feeds, False
        onnx.save(model, directory / "source.onnx")
        onnx.save(_replace_reduce_mean(model), directory / "readable.onnx")
        self.graph = frontends.convert_model(ModelSource(model=str(directory / "source.onnx"))).graph
        self.samples = write_samples(feeds[:CALIBRATION_SAMPLES], directory)
        self.statistics = collect_statistics(self.graph, self.samples.iter_batches())
        np.savez(directory / "inputs.npz", **{key: np.stack([feed[key] for feed in feeds]) for key in feeds[0]})
        for index, feed in enumerate(feeds[:CALIBRATION_SAMPLES]):
            np.savez(directory / f"calibration/{index}.npz", allow_pickle=False, **feed)

    def calibrate(self) -> None:
        shapes = [list(get_static_shape(value) or ()) for value in self.graph.inputs]
        source = ["--model_name", "m", "--model_def", "readable.onnx", "--input_shapes", shapes]
        self.toolchain.run_tool(
            self.directory, "model_transform", *source, "--channel_format", "none", "--mlir", "m.mlir"
        )
        data = ["--dataset", "calibration", "--input_num", CALIBRATION_SAMPLES, "--tune_num", 1]
        self.toolchain.run_tool(self.directory, "run_calibration", "m.mlir", *data, "--processor", CHIP, "-o", "table")

    def check_imported_table(self, mode: str, wide: Sequence[str] = ()) -> None:
        (self.directory / "qtable").write_text("".join(f"{line}\n" for line in ["#", *(f"{key} BF16" for key in wide)]))
        simulator = self._build_program(
            mode, QuantizationSettings(table=f"{self.directory}/table", qtable=f"{self.directory}/qtable")
        )
        tables = ["--calibration_table", "table", "--quantize_table", "qtable"] * (mode == "INT8")
        lowered = self.toolchain.deploy(self.directory, "m.mlir", mode, *tables)
        self._compare_layers(
            f"theirs, {'mixed' if wide else mode}", simulator, self._run_oracle(self.directory, "interpret", lowered)
        )

    def check_exported_model(self, mode: str) -> None:
        simulator, directory = self._build_program(mode, QuantizationSettings()), self.directory / mode
        write_cvitek(simulator.model, directory)
        tables = ["--calibration_table", "calibration_table", "--quantize_table", "qtable"]
        lowered = self.toolchain.deploy(directory, "model.mlir", mode, *tables)
        self._compare_layers(f"ours, {mode}", simulator, self._run_oracle(directory, "interpret", lowered))
        names, mismatches, total = make_vendor_names(simulator.graph), Counter[str](), 0
        simulator_error = interpreter_error = Difference()
        for index, file in enumerate(self._run_oracle(directory, "simulate", "model.cvimodel")):
            for key, stored in simulator(self.feeds[index]).items():
                quant, cast = simulator.table.activations.get(key), f"{names[key]}_f32"
                real = (bfloat16.dequantizer(quant)(stored) if quant else stored).ravel()
                on_chip = np.load(file)[cast].ravel()
                mismatches[key], total = mismatches[key] + int((on_chip != real).sum()), total + real.size
                self.failed |= bool(quant and mismatches[key])
                simulator_error += Difference.between(on_chip, real)
                interpreter_error += Difference.between(
                    on_chip, np.load(directory / f"interpret{index}.npz")[cast].ravel()
                )
        self._report_mismatches(f"ours, {mode}, cvimodel on {len(self.feeds)} samples", mismatches, total, exact=False)
        if mismatches.total():
            print(f"    against it, zooquant has {simulator_error.sqnr_db:.1f} dB", end=" ")
            print(f"and tpu-mlir's interpreter {interpreter_error.sqnr_db:.1f} dB")

    def _build_program(self, mode: str, method: QuantizationSettings) -> Simulator:
        graph, target = self.graph.clone(), load_target("cv18xx" if mode == "INT8" else "cv18xx-bf16")
        return Simulator(quantize_graph(graph, self.statistics, self.samples, method, target))

    def _run_oracle(self, directory: Path, action: str, model: str) -> list[Path]:
        files = [directory / f"{action}{index}.npz" for index in range(len(self.feeds))]
        self.toolchain.run_oracle(directory, action, model, self.directory / "inputs.npz", *files)
        return files

    def _compare_layers(self, title: str, simulator: Simulator, files: list[Path]) -> None:
        """int8 runs must be bit-exact end to end. bfloat16 sums depend on the accumulation order, so each such
        layer gets the vendor's inputs and may differ by one ULP."""
        mismatches, total, exact = Counter[str](), 0, not simulator.table.float_nodes
        for feeds, file in zip(self.feeds, files, strict=True):
            for key, (expected, actual) in every_operator.pair_with_vendor_tensors(
                simulator, feeds, dict(np.load(file)), exact
            ).items():
                mismatches[key] += int((expected != actual).sum())
                total += actual.size
                self.failed |= not np.allclose(
                    actual, expected, rtol=2**-7, atol=1 if actual.dtype == np.int8 else 1e-5
                )
        unmatched = set(simulator.stored_names) - set(match_names(simulator.graph, np.load(files[0])))
        self.failed |= exact and bool(unmatched)
        self._report_mismatches(f"{title}, interpreter on {len(files)} samples", mismatches, total, exact)

    def _report_mismatches(self, title: str, mismatches: Counter[str], total: int, exact: bool) -> None:
        self.failed |= not total or (exact and mismatches.total() > 0)
        where = f", in {', '.join(list(+mismatches)[:5])}" if mismatches.total() else ""
        print(
            f"  {title}: {mismatches.total():,} of {total:,} values in {len(mismatches)} tensors differ{where}",
            flush=True,
        )


def _replace_reduce_mean(model: onnx.ModelProto) -> onnx.ModelProto:
    """Replaces opset-18 ReduceMean, on which tpu-mlir fails, with the GlobalAveragePool that it is in classifiers."""
    for node in model.graph.node:
        if node.op_type == "ReduceMean" and len(node.input) == 2:
            node.op_type = "GlobalAveragePool"
            del node.input[1:], node.attribute[:]
    return model


def load_image_feeds(model: str, preprocess: Preprocess, images: str, count: int, directory: Path) -> list[Tensors]:
    source = ModelSource(model=model)
    reader = DatasetReader(
        Dataset(data=images, samples=count), preprocess, frontends.get_signature(frontends.read_model(source), source)
    )
    return [batch.feeds for batch in transpose_dataset(reader, directory).iter_batches()]


def check_operators(toolchain: Toolchain, work_directory: Path, count: int, record: bool) -> bool:
    print("every operator")
    case = Case(
        toolchain, work_directory / "operators", every_operator.build_model(), every_operator.make_samples(count)
    )
    case.calibrate()
    for title, mode, wide in (("int8", "INT8", ()), ("bf16", "BF16", ()), ("mixed", "INT8", every_operator.MIXED)):
        case.check_imported_table(mode, wide)
        if record:
            shutil.copy(case.directory / "table", RECORDED / "calibration_table")
            np.savez_compressed(RECORDED / f"{title}.npz", **np.load(case.directory / "interpret0.npz"))
    case.check_exported_model("INT8")
    return case.failed


def check_preprocessing(toolchain: Toolchain, work_directory: Path, record: bool) -> bool:
    work_directory.mkdir(parents=True, exist_ok=True)
    image, cases = preprocessing_cases.write_image(work_directory), preprocessing_cases.CASES
    (work_directory / "cases.json").write_text(
        json.dumps([[str(image), preprocessing_cases.to_vendor_settings(x)] for x in cases])
    )
    toolchain.run_oracle(work_directory, "preprocess", "cases.json", "preprocessed.npz")
    vendor_output = list(np.load(work_directory / "preprocessed.npz").values())
    pairs = zip(cases, vendor_output, strict=True)
    failed_cases = [
        case for case, x in pairs if not np.array_equal(x.ravel(), preprocessing_cases.preprocess_image(case, image))
    ]
    print(f"preprocessing: {len(failed_cases)} of {len(cases)} settings differ", *failed_cases, sep="\n  ")
    if record:
        np.savez_compressed(RECORDED / "preprocessed.npz", *vendor_output)
    return bool(failed_cases)


def check_camera(toolchain: Toolchain, work_directory: Path) -> bool:
    """Checks that a model built with `--fuse_preprocess` converts zooquant's YUV frame to zooquant's pixels."""
    directory, target = work_directory / "camera", load_target("cv18xx")
    settings = Preprocess(channel_order="bgr", raw_scale=1, pixel_format="YUV_NV21")
    source = ModelSource(model=str(ROOT / "examples/demo/models/classifier.onnx"))
    imported = frontends.convert_model(source)
    graph, dataset = imported.graph, Dataset(data=str(ROOT / "examples/demo/data/calibration"), samples=1)
    samples = transpose_dataset(
        DatasetReader(dataset, settings, frontends.get_signature(imported, source)), directory / "samples"
    )
    model = quantize_graph(
        graph, collect_statistics(graph, samples.iter_batches()), samples, QuantizationSettings(), target
    )
    write_cvitek(model, directory, inputs=get_input_attributes(samples.index, settings))
    write_frame(samples.index, settings, directory / "frame.bin")
    fused = ["--fuse_preprocess", "--customization_format", "YUV_NV21"]
    lowered = toolchain.deploy(directory, "model.mlir", "INT8", "--calibration_table", "calibration_table", *fused)
    np.savez(directory / "inputs.npz", image_raw=np.fromfile(directory / "frame.bin", np.uint8).reshape(1, 1, 1, 1, -1))
    toolchain.run_oracle(directory, "interpret", lowered, "inputs.npz", "tensors.npz")
    vendor_output = next(x for key, x in np.load(directory / "tensors.npz").items() if key.endswith("csc"))
    mismatches = int((vendor_output.ravel() != np.load(directory / "samples/0.npy").ravel()).sum())
    print(f"a YUV frame, converted back: {mismatches} of {vendor_output.size:,} values differ")
    return mismatches > 0


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--tools", type=Path, default=Path.home() / ".cache/zooquant/tpu-mlir", help="for tpu-mlir")
    parser.add_argument("--work", type=Path, default=Path("results/conformance"))
    parser.add_argument("--images", help="a directory of images")
    parser.add_argument("--count", type=int, default=20, help="number of images")
    parser.add_argument("--classifiers", nargs="*", default=[], help="ONNX files that take ImageNet's normalization")
    parser.add_argument("--detectors", nargs="*", default=[], help="ONNX files that take RGB in 0..1")
    parser.add_argument("--bf16", action="store_true", help="also check those models in bfloat16")
    parser.add_argument("--record", action="store_true", help="rewrite the vectors in tests/cv18xx/recorded")
    arguments = parser.parse_args()
    toolchain, work_directory, failed = Toolchain(arguments.tools), arguments.work.resolve(), False
    models = dict.fromkeys(arguments.classifiers, IMAGENET)
    models |= dict.fromkeys(arguments.detectors, Preprocess(channel_order="rgb", raw_scale=1))
    if not models:
        failed = check_preprocessing(toolchain, work_directory, arguments.record)
        failed |= check_camera(toolchain, work_directory)
        failed |= check_operators(toolchain, work_directory, arguments.count, arguments.record)
    for model, preprocess in models.items():
        print(Path(model).name, flush=True)
        feeds = load_image_feeds(model, preprocess, arguments.images, arguments.count, work_directory / "pictures")
        case = Case(toolchain, work_directory / Path(model).stem, onnx.load(model), feeds)
        case.calibrate()
        for mode in ["INT8", "BF16"] if arguments.bf16 else ["INT8"]:
            case.check_imported_table(mode)
            case.check_exported_model(mode)
        failed |= case.failed
    sys.exit("FAILED" if failed else 0)


if __name__ == "__main__":
    main()

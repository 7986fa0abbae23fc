"""Compares the CPU time of tpu-mlir and zooquant from a model and JPEGs to a float/int8 per-layer comparison."""

import resource
import sys
import tempfile
from pathlib import Path

import common
from tabulate import tabulate

import workflow

sys.path.insert(0, str(Path(__file__).parents[1] / "conformance"))
from toolchain import CHIP, Toolchain

# Runs in tpu-mlir's environment, as its own evaluation tools do.
EVALUATE = """
import glob, sys, pymlir
from utils.mlir_parser import MlirParser
from utils.preprocess import preprocess
pymlir.set_mem_mode("value_mem")
module, preprocessor = pymlir.module(), preprocess()
module.load(sys.argv[1])
parser = MlirParser("m.mlir")  # must outlive its operators
preprocessor.load_config(parser.get_input_op_by_idx(0))
for file in sorted(glob.glob(sys.argv[2] + "/*")):
    x = preprocessor.run(file)
    module.set_tensor(module.input_names[0], x, x.shape)
    module.invoke()
    module.get_tensor(module.output_names[0])
"""


def measure_toolchain(vendor: Toolchain, model: Path, images: Path, directory: Path) -> dict[str, float]:
    row = {}
    libraries = {
        "PYTHONPATH": f"{vendor.package}/python",
        "LD_LIBRARY_PATH": f"{vendor.package}/lib:{vendor.package}/lib/third_party",
    }

    def run_timed(step: str, *command: object, **variables: str) -> None:
        before = sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2])
        vendor.run_tool(directory, *command, **variables)
        row[step] = sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2]) - before

    run_timed(
        "convert", "model_transform", "--model_name", "m", "--model_def", model, "--input_shapes", "[[1,3,224,224]]",
        "--pixel_format", "rgb", "--resize_dims", "256,256", "--mean", "123.675,116.28,103.53",
        "--scale", "0.01712475,0.017507,0.01742919", "--test_input", min(images.iterdir()),
        "--test_result", "top.npz", "--mlir", "m.mlir",
    )  # fmt: skip
    run_timed(
        "calibrate",
        "run_calibration",
        "m.mlir",
        "--dataset",
        images,
        "--input_num",
        100,
        "--processor",
        CHIP,
        "-o",
        "m.table",
    )
    run_timed(
        "deploy", "model_deploy", "--mlir", "m.mlir", "--quantize", "INT8", "--processor", CHIP, "--debug",
        "--calibration_table", "m.table", "--test_input", "m_in_f32.npz", "--test_reference", "top.npz",
        "--compare_all", "--tolerance", "0.01,-9", "--model", "m.cvimodel",
    )  # fmt: skip
    for step, module in (("float", "m.mlir"), ("int8", next(directory.glob("*_tpu.mlir")))):
        run_timed(step, "python", "-c", EVALUATE, module, images, **libraries)
    return row


if __name__ == "__main__":
    parser = common.create_parser(__doc__)
    parser.add_argument("--toolchain", type=Path, required=True, help="where tpu-mlir is, or is to be installed")
    arguments, rows = parser.parse_args(), []
    common.pin_to_one_core()
    for model in arguments.models:
        with tempfile.TemporaryDirectory() as directory, tempfile.TemporaryDirectory() as zoo:
            images = Path(arguments.images).resolve()
            vendor_seconds = measure_toolchain(
                Toolchain(arguments.toolchain), Path(model).resolve(), images, Path(directory)
            )
            zooquant_seconds = workflow.benchmark_classifier(
                Path(zoo), model, arguments.images, len(list(images.iterdir())), 1
            ).cpu_seconds
            total = sum(vendor_seconds.values())
            rows.append(
                {
                    "model": Path(model).stem,
                    **vendor_seconds,
                    "tpu-mlir": total,
                    "zooquant": zooquant_seconds,
                    "speed-up": total / zooquant_seconds,
                }
            )
    print(tabulate(rows, "keys", "github", floatfmt=".1f"))

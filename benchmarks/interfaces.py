"""Times each feature through the Python API, the command and the workflow, on one core, with few and many images."""

import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import common
import pandas as pd
from tabulate import tabulate

import workflow
import zooquant


def time_api(zoo: Path, model_path: str, images: str, count: int) -> dict[str, float]:
    (entry,), seconds = workflow.make_classifier_config(zoo, model_path, images, count)["models"].values(), {}

    def time_call[Result](
        label: str, function: Callable[..., Result], *arguments: object, **keywords: object
    ) -> Result:
        start = time.perf_counter()  # verification runs in another process
        result = function(*arguments, **keywords)
        seconds[f"API: {label}"] = time.perf_counter() - start
        return result

    data, calibration = str(zoo / "images.txt"), entry["calibration"]
    model = time_call("load_model", zooquant.load_model, model_path, preprocess=entry["preprocess"])
    quantized = time_call("quantize_model", zooquant.quantize_model, model, **calibration)
    time_call("run_model, float", zooquant.run_model, model, data)
    time_call("run_model, quantized", zooquant.run_model, quantized, data)
    time_call("run_model, one more image", zooquant.run_model, quantized, str(min(Path(images).iterdir())))
    time_call("compare_models", zooquant.compare_models, model, quantized, data)
    time_call("export_model", zooquant.export_model, quantized, zoo / "exported")
    return seconds


def time_commands(zoo: Path, model_path: str, images: str, count: int) -> dict[str, float]:
    config = workflow.make_classifier_config(zoo, model_path, images, count)
    total = workflow.run_snakemake(zoo, config, cores=1).cpu_seconds
    steps = pd.read_parquet(zoo / "results/jobs.parquet").groupby("step", sort=False).cpu_seconds.sum()
    commands = {
        "inspect": ["inspect", str(Path(model_path).resolve())],
        "run, nothing to do": ["run"],
        "accept": ["accept"],
        "diff": ["diff", *[str(zoo / "results/accuracy.parquet")] * 2],
    }
    return (
        {f"workflow: {step}": seconds for step, seconds in steps.items()}
        | {"workflow: whole run": total}
        | {f"command: {key}": workflow.run_module(["zooquant", *x], zoo).cpu_seconds for key, x in commands.items()}
    )


if __name__ == "__main__":
    parser = common.create_parser(__doc__)
    parser.add_argument("--counts", default="16,200", help="numbers of images; at most 100 are for calibration")
    arguments, columns = parser.parse_args(), {}
    common.pin_to_one_core()
    for model in arguments.models:
        for count in map(int, arguments.counts.split(",")):
            with tempfile.TemporaryDirectory() as directory:
                job = Path(directory), model, arguments.images, count
                columns[f"{Path(model).stem}, {count}"] = time_commands(*job) | time_api(*job)
    print(tabulate(pd.DataFrame(columns), "keys", "github", floatfmt=".2f"))

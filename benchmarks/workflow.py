"""Measures complete Snakemake runs: many tiny models, one model on one and two cores, and many images."""

import argparse
import base64
import os
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any, NamedTuple

import common
import pandas as pd
import yaml

from zooquant.workflow.records import get_record_path

ROOT = Path(__file__).resolve().parents[1]
TRIVIAL_RULES = """
import yaml
rule all:
    input: expand("results/models/{model}/10", model=yaml.safe_load(open("config.yaml"))["models"])
for step in range(1, 11):
    rule:
        input: f"results/models/{{model}}/{step - 1}" if step > 1 else []
        output: f"results/models/{{model}}/{step}"
        shell: "touch {output}"
"""


class Cost(NamedTuple):
    seconds: float
    cpu_seconds: float
    peak_mb: int

    def __str__(self) -> str:
        return f"{self.seconds:.1f} s, {self.cpu_seconds:.1f} CPU s, largest process {self.peak_mb} MB"


def run_snakemake(
    zoo: Path, config: dict[str, Any], cores: int = 2, snakefile: Path | None = None, checkout: Path = ROOT
) -> Cost:
    (zoo / "config.yaml").write_text(yaml.safe_dump(config))
    arguments = ["snakemake", "-s", str(snakefile or checkout / "Snakefile"), "--cores", str(cores)]
    return run_module(arguments, zoo, cores, checkout)


def run_module(arguments: list[str], directory: Path, cores: int = 1, checkout: Path = ROOT) -> Cost:
    """Runs `python -m` in the environment of `checkout`. Its output goes to `output.log`."""
    command, log_path = [checkout / ".venv/bin/python", "-m", *arguments], directory / "output.log"
    cpu_ids, start = sorted(os.sched_getaffinity(0))[:cores], time.perf_counter()
    with open(log_path, "w") as log:
        process = subprocess.Popen(
            command, cwd=directory, stdout=log, stderr=log, preexec_fn=lambda: os.sched_setaffinity(0, cpu_ids)
        )
        _, status, usage = os.wait4(process.pid, 0)
    if status:
        print(log_path.read_text()[-2000:], file=sys.stderr)  # a row may fail its limits on few samples
    return Cost(time.perf_counter() - start, usage.ru_utime + usage.ru_stime, usage.ru_maxrss // 1024)


def make_toy_config(count: int) -> dict[str, Any]:
    defaults = {
        "model": str(ROOT / "examples/demo/models/classifier.onnx"),
        "preprocess": {"channel_order": "rgb", "raw_scale": 1},
        "calibration": {"data": str(ROOT / "examples/demo/data/calibration")},
    }
    return {"defaults": defaults, "models": {f"m{index}": {} for index in range(count)}}


def benchmark_tiny(zoo: Path, count: int) -> None:
    cost = run_snakemake(zoo, make_toy_config(count))
    print(f"{count} tiny models from nothing: {cost}; {cost.cpu_seconds / count:.2f} CPU s a model")


def benchmark_idle(zoo: Path, count: int) -> None:
    """Times a no-op run, beside a chain of as many rules a model that have one output each and nothing else."""
    (trivial := zoo / "trivial").mkdir()
    (trivial / "Snakefile").write_text(TRIVIAL_RULES)
    for directory, snakefile in ((zoo, ROOT / "Snakefile"), (trivial, trivial / "Snakefile")):
        run_snakemake(directory, make_toy_config(1), snakefile=snakefile)
        copy_first_model(directory, count)
        run_snakemake(directory, make_toy_config(count), snakefile=snakefile)  # the report
        cost = run_snakemake(directory, make_toy_config(count), snakefile=snakefile)
        assert "Nothing to be done" in (directory / "output.log").read_text()
        print(f"{count} models, {'trivial rules' if directory == trivial else 'zooquant'}, nothing to do: {cost}")


def copy_first_model(zoo: Path, count: int) -> None:
    """Gives every model the results, job records and metadata of `m0`."""
    metadata = zoo / ".snakemake/metadata"
    records = {base64.urlsafe_b64decode(file.name).decode(): file.read_text() for file in metadata.iterdir()}
    logs = [str(log.relative_to(zoo)) for log in (zoo / "results/logs/m0").rglob("*.log")]
    directories = list(zoo.glob("results/*/m0"))
    for name in (f"m{index}" for index in range(1, count)):
        for log in logs:
            job_record = (zoo / get_record_path(log)).read_text().replace("/m0/", f"/{name}/")
            (zoo / get_record_path(log.replace("/m0/", f"/{name}/"))).write_text(job_record)
        for path, record in records.items():
            if "/m0/" in path:
                key = base64.urlsafe_b64encode(path.replace("/m0/", f"/{name}/").encode()).decode()
                (metadata / key).write_text(record.replace("/m0/", f"/{name}/"))
        for directory in directories:
            shutil.copytree(directory, directory.with_name(name), copy_function=os.link)


def make_classifier_config(zoo: Path, model: str, images: str, count: int) -> dict[str, Any]:
    """Default settings; calibration on up to 100 of the images, and evaluation on `count` with repeats."""
    files = sorted(Path(images).resolve().iterdir())
    (zoo / "images.txt").write_text("".join(f"{files[index % len(files)]}\n" for index in range(count)))
    entry = {
        "model": str(Path(model).resolve()),
        "preprocess": common.IMAGENET.model_dump(mode="json", exclude_unset=True),
        "calibration": {"data": str(Path(images).resolve()), "samples": min(count, 100)},
        "evaluation": {"data": "images.txt"},
    }
    return {"models": {"model": entry}}


def benchmark_classifier(zoo: Path, model: str, images: str, count: int, cores: int, checkout: Path = ROOT) -> Cost:
    cost = run_snakemake(zoo, make_classifier_config(zoo, model, images, count), cores, checkout=checkout)
    disk = sum(file.stat().st_size for file in (zoo / "results").rglob("*")) / 1e6
    print(f"{Path(model).stem}, {count} images, --cores {cores}: {cost}, {disk:.0f} MB on disk")
    steps = pd.read_parquet(zoo / "results/jobs.parquet").groupby("step", sort=False)
    print("  CPU s by step:", steps.cpu_seconds.sum().round(1).to_dict())
    return cost


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    cases = parser.add_subparsers(required=True)
    for case, default in (
        (benchmark_tiny, 100),
        (benchmark_idle, 1000),
        (benchmark_classifier, 1000),
    ):
        subparser = cases.add_parser(case.__name__.removeprefix("benchmark_"))
        subparser.set_defaults(case=case)
        subparser.add_argument("--count", type=int, default=default)
    subparser.add_argument("--images", required=True)
    subparser.add_argument("--cores", type=int, default=1)
    subparser.add_argument("--checkout", type=Path, default=ROOT, help="another version, after `make setup`")
    subparser.add_argument("model")
    arguments = vars(parser.parse_args())
    with tempfile.TemporaryDirectory() as directory:
        arguments.pop("case")(Path(directory), **arguments)

"""Every use of Snakemake's undocumented API, one function each. tests/workflow/test_internals.py checks them."""

import logging
import shutil
from collections.abc import Iterable
from contextlib import nullcontext
from functools import partial
from pathlib import Path
from subprocess import CalledProcessError
from typing import Any

from snakemake.benchmark import benchmarked
from snakemake.io import IOFile
from snakemake.logging import logger
from snakemake.script import PythonScript

from zooquant.workflow.forkserver import ForkServer

SAMPLE_SECONDS = 5  # by default a job's memory is sampled twice a second, which costs 4 % of a core


def is_module(workflow: Any) -> bool:
    """Whether the file being parsed was imported by a `module` directive."""
    return not workflow.modifier.is_main_snakefile()


def is_main_process(workflow: Any) -> bool:
    """False where a cluster job parses the workflow again."""
    return bool(workflow.is_main_process)


def get_config_arguments(workflow: Any) -> tuple[list[Path], dict[str, Any]]:
    """The values of `--configfile` and `--config`."""
    return list(workflow.overwrite_configfiles or ()), dict(workflow.config_settings.config)


def get_core_count(workflow: Any) -> int:
    """The value of `--cores`, or 1 without it."""
    return int(workflow.resource_settings.cores or 1)


def get_terminal_handlers(workflow: Any) -> list[logging.Handler]:
    """Empty if the user asked for details, with `--verbose` or `--dry-run`."""
    settings = workflow.output_settings
    handlers = [handler for handler in logger.handlers if handler.name == "DefaultStreamHandler"]
    return [] if settings.verbose or settings.dryrun else handlers


def fork_scripts(script_directory: Path) -> None:
    """Starts the scripts in `script_directory` through a fork server, unless a job has a software environment."""
    server, spawn_script = ForkServer(), PythonScript.execute_script

    def execute_script(script: Any, fname: str, edit: bool = False) -> None:
        has_environment = script.conda_env or script.container_img or script.env_modules
        if has_environment or not script.is_local or Path(script.local_path).resolve().parent != script_directory:
            spawn_script(script, fname, edit)
            return
        record, tmpdir = script.bench_record, script.resources.get("tmpdir")
        monitor = (
            nullcontext if record is None else partial(benchmarked, benchmark_record=record, interval=SAMPLE_SECONDS)
        )
        if exit_code := server.run_script(fname, {"TMPDIR": tmpdir} if tmpdir else {}, monitor):
            raise CalledProcessError(exit_code, script.local_path)

    PythonScript.execute_script = execute_script


def remove_lock_files() -> None:
    shutil.rmtree(".snakemake/locks", ignore_errors=True)


def has_metadata(workflow: Any, path: str) -> bool:
    return workflow.persistence.metadata(IOFile(path)) is not None


def force_outputs(workflow: Any, paths: Iterable[str]) -> None:
    """Reruns the jobs that write `paths`. Call it from an input function, while the DAG is being built."""
    workflow.dag.forcefiles.update(map(IOFile, paths))


def list_scheduled_outputs(workflow: Any) -> set[str]:
    """The outputs of all jobs in the DAG, whether or not they had to run."""
    return {str(path) for job in workflow.dag.jobs for path in job.output}


def list_unfinished_outputs(workflow: Any) -> set[str]:
    """The outputs of the jobs that failed or were blocked by a failure."""
    return {str(path) for job in workflow.dag.needrun_jobs() for path in job.output}

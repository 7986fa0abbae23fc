"""Runs one job of the workflow, with its log. Only scripts import this."""

import gc
import logging
import sys
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

from zooquant import progress
from zooquant.errors import ZooError, handle_disk_full
from zooquant.workflow import locks, records, startup
from zooquant.workflow.logs import FAILURE_PREFIX, describe_error

# Both must precede the slow imports, which is why scripts import this module first.
locks.acquire_job_lock()
startup.begin_imports()


class Job(NamedTuple):
    input: Any
    output: Any
    settings: dict[str, Any]
    unwatched: Any
    """Settings that cause no rerun: Snakemake compares only params of built-in types."""
    shard: tuple[int, int]
    """The shard index and the shard count."""
    threads: int
    dependencies: list[str]
    """The script appends files that it discovers at run time; a change to one reruns the job."""


@contextmanager
def run_job() -> Iterator[Job]:
    """Runs a script's body with the files and settings of its rule."""
    startup.end_imports()
    script_modules = set(sys.modules)
    snakemake = sys.modules["__main__"].snakemake  # defined by Snakemake's script preamble
    label, log_path, params = " ".join([snakemake.rule, *snakemake.wildcards]), snakemake.log[0], snakemake.params
    shard = int(snakemake.wildcards.get("shard", 0)), params.get("shards", 1)
    settings, unwatched = params.get("settings", {}), params.get("unwatched")
    step = Job(snakemake.input, snakemake.output, settings, unwatched, shard, snakemake.threads, [])
    with handle_disk_full(label), open(log_path, "w", encoding="utf-8") as log:
        logging.basicConfig(stream=log, format="%(message)s")
        logging.captureWarnings(True)
        logging.getLogger("zooquant").setLevel(logging.INFO)
        terminal = logging.StreamHandler()
        terminal.setFormatter(logging.Formatter("%(label)s: %(message)s", defaults={"label": label}))
        progress.logger.addHandler(terminal)
        try:
            records.get_record_path(log_path).unlink(missing_ok=True)
            yield step
            step.dependencies.extend(records.list_user_files(sys.modules.keys() - script_modules))
            records.write_record(log_path, step.output, step.dependencies)
        except Exception as error:
            if not isinstance(error, ZooError):
                traceback.print_exc(file=log)
            cause = describe_error(error, log_path)
            print(FAILURE_PREFIX + cause, file=log)
            sys.exit(f"{label}: {cause}")
    gc.freeze()  # otherwise the final garbage collection takes 0.3 s

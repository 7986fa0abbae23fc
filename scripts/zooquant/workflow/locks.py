"""File locks that tell whether a run is alive. Snakemake's lock files outlive a killed process; these do not."""

import fcntl
import os
import sys
from collections.abc import Callable
from contextlib import suppress
from functools import cache

from zooquant.workflow.state import STATE_DIRECTORY


def acquire_run_lock(remove_stale_locks: Callable[[], None]) -> None:
    """Holds a shared lock until exit. First calls `remove_stale_locks` if no other run holds one.

    On a file system without `flock`, Snakemake's lock files stay in force.
    """
    with suppress(OSError):
        run_lock, job_lock = _open_lock("run"), _open_lock("job")
        if _try_exclusive_lock(run_lock):
            if not _try_exclusive_lock(job_lock):
                print("Waiting for the jobs of a killed run to finish...", file=sys.stderr)
                fcntl.flock(job_lock, fcntl.LOCK_EX)
            fcntl.flock(job_lock, fcntl.LOCK_UN)
            remove_stale_locks()
        fcntl.flock(run_lock, fcntl.LOCK_SH)


def acquire_job_lock() -> None:
    """Held until exit, since a job may outlive its run and must not write beside the next run's jobs."""
    with suppress(OSError):
        fcntl.flock(_open_lock("job"), fcntl.LOCK_SH)


@cache
def _open_lock(name: str) -> int:
    STATE_DIRECTORY.mkdir(parents=True, exist_ok=True)
    return os.open(STATE_DIRECTORY / f"{name}.lock", os.O_RDWR | os.O_CREAT, 0o666)


def _try_exclusive_lock(descriptor: int) -> bool:
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return True

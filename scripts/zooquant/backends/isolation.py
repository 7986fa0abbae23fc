"""Calls a function in another process, since a runtime may abort."""

import os
import pickle
import signal
import subprocess
import sys
from collections.abc import Callable
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

MAX_LOG_LINES = 3
STDOUT, STDERR = 1, 2


class RuntimeFailure(Exception):
    """The runtime refused a file, or crashed on it."""


def run_isolated[Result](function: Callable[..., Result], *arguments: Any) -> Result:
    """A fork needs no imports, but is safe only in a process that has one thread, such as a job on Linux."""
    run_process = _fork if len(list(Path("/proc/self/task").glob("*"))) == 1 else _spawn
    with TemporaryDirectory() as directory:
        result_path, log_path = Path(directory, "result"), Path(directory, "log")
        log_path.touch()
        if exit_code := run_process(partial(_write_result, partial(function, *arguments), result_path, log_path)):
            log = log_path.read_text(encoding="utf-8", errors="replace").splitlines()
            lines = [line for line in log if line.strip() and not line.startswith("INFO")][-MAX_LOG_LINES:]
            if exit_code < 0:
                lines.insert(0, f"the process ended with {signal.Signals(-exit_code).name}")
            raise RuntimeFailure("; ".join(lines) or f"the process ended with status {exit_code}")
        with open(result_path, "rb") as file:
            result: Result = pickle.load(file)
        return result


def _fork(call: Callable[[], None]) -> int:
    if process_id := os.fork():
        return os.waitstatus_to_exitcode(os.waitpid(process_id, 0)[1])
    try:
        call()
        os._exit(0)
    finally:
        os._exit(1)


def _spawn(call: Callable[[], None]) -> int:
    """Unlike multiprocessing's start method of that name, it does not run the caller's main module again."""
    program = "import pickle, sys; sys.path.append(sys.argv[1]); pickle.load(sys.stdin.buffer)()"
    command = [sys.executable, "-P", "-c", program, str(Path(__file__).parents[2])]
    return subprocess.run(command, input=pickle.dumps(call)).returncode


def _write_result(call: Callable[[], object], result_path: Path, log_path: Path) -> None:
    log = os.open(log_path, os.O_WRONLY)
    os.dup2(log, STDOUT)
    os.dup2(log, STDERR)
    try:
        with open(result_path, "wb") as file:
            pickle.dump(call(), file)
    except Exception as error:
        os.write(log, " ".join(str(error).split()).encode())
        os._exit(1)

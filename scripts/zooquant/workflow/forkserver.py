"""Starts a run's local jobs by forking one process that has imported the library.

Imports cost a job about a second, which is several times the work on a small model. Each job still has its own process.
"""

import atexit
import importlib
import os
import pkgutil
import runpy
import signal
import socket
import subprocess
import sys
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, suppress
from multiprocessing.connection import Connection, Pipe, wait
from multiprocessing.context import ForkProcess
from pathlib import Path
from threading import Lock
from typing import Any

from zooquant.workflow import startup

LIBRARY_ROOT = Path(__file__).parents[2]
PRELOADED_PACKAGES = ("data", "frontends", "quantization", "backends", "evaluation")
"""Not `report`: pyarrow starts a thread, after which a fork is unsafe."""
PRELOADED_MODULES = ("snakemake.io", "numba.cpython.charseq", "numba.np.arraymath", "zooquant.workflow.records")
"""Imported by a script's preamble and by the first load of a compiled kernel."""
SERVER_PROGRAM = f"import sys; sys.path.append(sys.argv.pop()); import {__name__}; {__name__}.serve()"

type Monitor = Callable[[int], AbstractContextManager[object]]


class ForkServer:
    """The server starts with the first script, and exits with this process."""

    def __init__(self) -> None:
        self._lock = Lock()
        self._server: tuple[subprocess.Popen[bytes], socket.socket] | None = None

    def run_script(self, path: str, environment: dict[str, str], monitor: Monitor) -> int:
        """Returns the exit code, as `subprocess` gives it. The script runs within `monitor(process_id)`."""
        connection, server_end = Pipe()
        with self._lock, server_end:
            if not self._server or self._server[0].poll() is not None:
                self._server = _start_server()
            process, requests = self._server
            socket.send_fds(requests, [b"\0"], [server_end.fileno()])
        try:
            with connection, monitor(connection.recv()):
                connection.send((path, os.getcwd(), environment))
                return int(connection.recv())
        except EOFError:  # the server was killed
            return process.wait() or 1


def _start_server() -> tuple[subprocess.Popen[bytes], socket.socket]:
    requests, server_end = socket.socketpair()
    with server_end:
        process = subprocess.Popen(
            [sys.executable, "-P", "-c", SERVER_PROGRAM, str(server_end.fileno()), LIBRARY_ROOT],
            pass_fds=[server_end.fileno()],
        )
    atexit.register(process.wait)  # so that the jobs' CPU time counts as this process's
    atexit.register(requests.close)
    return process, requests


def serve() -> None:
    """Forks a job for each connection that it receives, until the client has exited and no job is left."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # only the jobs are interrupted
    _import_library()
    requests = socket.socket(fileno=int(sys.argv[1]))
    sources: dict[Any, tuple[ForkProcess, Connection] | None] = {requests: None}
    while sources:
        ready = wait(list(sources))[0]
        if job := sources.pop(ready):
            process, connection = job
            process.join()
            with suppress(OSError), connection:  # the client may have been killed
                connection.send(process.exitcode)
        elif descriptors := socket.recv_fds(requests, 1, 1)[1]:
            connection = Connection(descriptors[0])
            process = ForkProcess(target=_run_script, args=(connection,))
            process.start()
            sources |= {requests: None, process.sentinel: (process, connection)}
    os._exit(0)  # finalizing the libraries is slow


def _import_library() -> None:
    startup.begin_imports()
    modules = (module for package in PRELOADED_PACKAGES for module in _iter_modules(f"zooquant.{package}"))
    for module in (*PRELOADED_MODULES, *modules):
        with suppress(Exception):  # a job that needs the module reports the error
            importlib.import_module(module)
    importlib.import_module("onnx.defs").has("")  # builds the registry of schemas
    startup.end_imports()


def _iter_modules(package: str) -> Iterator[str]:
    for module in pkgutil.iter_modules([str(LIBRARY_ROOT.joinpath(*package.split(".")))], f"{package}."):
        yield from (module.name, *_iter_modules(module.name))


def _run_script(connection: Connection) -> None:
    signal.signal(signal.SIGINT, signal.default_int_handler)
    with connection:
        connection.send(os.getpid())
        path, directory, environment = connection.recv()
    os.chdir(directory)
    os.environ.update(environment)
    try:
        runpy.run_path(path, run_name="__main__")
    except KeyboardInterrupt:
        sys.exit(1)  # Snakemake reports the interruption

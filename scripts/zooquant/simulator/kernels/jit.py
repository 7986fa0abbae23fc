"""Compiles kernels with a per-machine disk cache, and detects the CPU's SIMD features."""

import hashlib
import inspect
import os
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numba
from filelock import FileLock
from numba.core.codegen import get_host_cpu_features
from numba.core.compiler_lock import global_compiler_lock
from numba.core.serialize import dumps
from platformdirs import user_cache_dir

from zooquant import progress
from zooquant.simulator.tracing import intercept_traced_calls

CACHE = Path(os.environ.get("NUMBA_CACHE_DIR") or user_cache_dir("zooquant"))
HERE = Path(__file__).parent
SHARED_SOURCES = [*sorted(HERE.glob("*.py")), HERE.parent / "fixedpoint.py", HERE.parent / "gemmlowp.py"]

_config: Any = numba.config
FEATURES = set((get_host_cpu_features() if _config.CPU_FEATURES is None else _config.CPU_FEATURES).split(","))
LANES = 16 if "+avx512bw" in FEATURES else 8 if "+avx2" in FEATURES else 4
"""32-bit lanes in a register."""
_VNNI = "+avx512vnni" if LANES == 16 else "+avxvnni"
BYTE_DOT = "uint8" if _VNNI in FEATURES else "int8" if "+dotprod" in FEATURES else None
"""The type that one instruction multiplies by int8, summing four products into each lane; if there is one."""
SHUFFLED_BYTES = 128 if "+avx512vbmi" in FEATURES else 16 if "+avx2" in FEATURES else None
"""The size of the table that one shuffle instruction can index."""
_compile_seconds: list[float] = []


def kernel(function: Callable[..., Any]) -> Any:
    """`numba.njit` with a disk cache. Kernels allocate nothing, so reference counting is disabled."""
    # numba invalidates only on edits to a kernel's own file, so the directory name hashes all of its callees' files.
    captured = [cell.cell_contents for cell in function.__closure__ or ()]
    sources = [*SHARED_SOURCES, *map(Path, map(inspect.getfile, filter(inspect.isfunction, captured)))]
    directory = CACHE / hashlib.sha256(b"".join(map(Path.read_bytes, sources))).hexdigest()[:16]
    # Closures that different processes compiled could share a symbol, by which `native_calls` finds their code.
    name = function.__qualname__.partition(".")[0]
    function.__qualname__ = f"{name}.{hashlib.sha256(dumps(captured)).hexdigest()[:16]}"
    previous, _config.CACHE_DIR = _config.CACHE_DIR, str(directory)
    dispatcher: Any = numba.njit(cache=True, nogil=True, error_model="numpy", no_cfunc_wrapper=True, _nrt=False)(
        function
    )
    _config.CACHE_DIR = previous
    _skip_compiler_setup(dispatcher)
    intercept_traced_calls(dispatcher)
    compile_or_load = dispatcher.compile

    def compile_with_lock(signature: Any) -> Any:
        # Concurrent jobs would each compile, and numba's cache index does not support two writers.
        # numba's own lock is taken first, so that threads acquire the two in one order.
        with global_compiler_lock, FileLock(directory / f"{function.__qualname__}.lock"):
            start, miss_count = time.monotonic(), dispatcher.stats.cache_misses.total()
            compiled = compile_or_load(signature)
            if dispatcher.stats.cache_misses.total() > miss_count:
                _log_compilation(time.monotonic() - start)
            return compiled

    dispatcher.compile = compile_with_lock
    return dispatcher


def _log_compilation(seconds: float) -> None:
    """Logs a line for a process's first kernel, and then for each `progress.LOG_INTERVAL_SECONDS` of compilation."""
    previous_interval = sum(_compile_seconds) // progress.LOG_INTERVAL_SECONDS if _compile_seconds else -1
    _compile_seconds.append(seconds)
    if sum(_compile_seconds) // progress.LOG_INTERVAL_SECONDS > previous_interval:
        progress.logger.info(
            "compiling kernels, once per machine: %d in %.1f s", len(_compile_seconds), sum(_compile_seconds)
        )


def _skip_compiler_setup(dispatcher: Any) -> None:
    """Load cached kernels without initializing numba's compiler, which takes 0.15 s. Uses numba's private cache."""
    dispatcher._cache.load_overload = dispatcher._cache._load_overload

"""Shortens a job's imports, which are most of the cost of a small model."""

import gc
import importlib
import os
import sys
from types import ModuleType
from typing import Any

DEFAULT_GC_THRESHOLD = gc.get_threshold()
# onnx_ir takes 0.25 s to import these, for arithmetic on symbolic dimensions. The second is private:
# tests/workflow/test_startup.py fails if an upgrade moves it.
DEFERRED_MODULES = ("sympy", "onnx_ir._symbolic_shapes")
BLAS_THREAD_VARIABLES = ("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS", "VECLIB_MAXIMUM_THREADS")


class _DeferredModule(ModuleType):
    """Imports the module on first attribute access. `LazyLoader` would do so at the first `import` statement."""

    def __getattr__(self, key: str) -> Any:
        if key.startswith("__"):  # probed by the import system, and by code that scans `sys.modules`
            raise AttributeError(key)
        _remove_deferred_modules()
        return getattr(importlib.import_module(self.__name__), key)


def raise_gc_threshold() -> None:
    """Imports and DAG construction allocate many long-lived objects; the default threshold adds a third to the time."""
    gc.set_threshold(200_000)


def begin_imports() -> None:
    # Snakemake sets them to the job's threads, which would change the order of float sums.
    os.environ.update(dict.fromkeys(BLAS_THREAD_VARIABLES, "1"))
    raise_gc_threshold()
    for module in DEFERRED_MODULES:
        sys.modules.setdefault(module, _DeferredModule(module))


def end_imports() -> None:
    """A plugin's imports come later, and get the real modules."""
    _remove_deferred_modules()
    gc.freeze()
    gc.set_threshold(*DEFAULT_GC_THRESHOLD)


def _remove_deferred_modules() -> None:
    for module in DEFERRED_MODULES:
        if isinstance(sys.modules.get(module), _DeferredModule):
            del sys.modules[module]

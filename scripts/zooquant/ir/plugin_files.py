"""Loads plugin files, and records their declarations."""

import functools
import hashlib
import sys
import traceback
import types
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from zooquant.errors import ZooError, wrap_parse_errors

Function = Callable[..., Any]


@dataclass
class CustomOperator:
    kernel: Function
    shape: Function | None
    elementwise: bool
    integer: Function | None = None


@dataclass
class Plugin:
    path: str
    digest: str
    operators: dict[str, CustomOperator] = field(default_factory=dict)
    converters: dict[str, dict[str, Function]] = field(default_factory=lambda: defaultdict(dict))
    """By format and operator type."""
    metrics: dict[str, tuple[Function, bool]] = field(default_factory=dict)
    """By name: the function, and whether higher is better."""

    @contextmanager
    def locate_errors(self, line: int = 1) -> Iterator[None]:
        """Report an exception at the plugin's innermost traceback line, or at `line` if it has none."""
        try:
            yield
        except (Exception, SystemExit) as error:
            if isinstance(error, _PluginError):
                raise
            frames = [frame for frame in traceback.extract_tb(error.__traceback__) if frame.filename == self.path]
            cause = str(error) if isinstance(error, ZooError) else f"{type(error).__name__}: {error}"
            if isinstance(error, SyntaxError) and error.filename == self.path:
                line, cause = error.lineno or line, f"SyntaxError: {error.msg}"
            raise _PluginError(f"{self.path}, line {frames[-1].lineno if frames else line}: {cause}") from error

    def wrap_errors(self, function: Function) -> Function:
        first_line = function.__code__.co_firstlineno if isinstance(function, types.FunctionType) else 1

        @functools.wraps(function)
        def call(*arguments: Any, **keywords: Any) -> Any:
            with self.locate_errors(first_line):
                return function(*arguments, **keywords)

        return call


class _PluginError(ZooError):
    """An error whose message already includes the plugin's file and line."""


LOADING: ContextVar[Plugin] = ContextVar("the plugin whose file is running")
ACTIVE_PLUGINS: ContextVar[tuple[Plugin, ...]] = ContextVar("the plugins of the model being read", default=())
LOADED: dict[str, Plugin] = {}
"""By the digest of a file's path and text. Nodes refer to plugins by digest, so operator names cannot collide."""


def load_plugin(path: str) -> Plugin:
    with wrap_parse_errors(path):
        text = Path(path).read_bytes()
    digest = hashlib.sha256(path.encode(errors="replace") + b"\0" + text).hexdigest()[:16]
    if digest not in LOADED:
        plugin, module = Plugin(path, digest), types.ModuleType(f"zooquant_plugin_{digest}")
        module.__file__, sys.modules[module.__name__] = path, module  # dataclasses look their module up
        with LOADING.set(plugin), plugin.locate_errors():
            exec(compile(text, path, "exec"), vars(module))
        LOADED[digest] = plugin
    return LOADED[digest]


@contextmanager
def use_plugins(paths: Iterable[str]) -> Iterator[None]:
    """Activate a model's plugins in the current thread while the model is read."""
    with ACTIVE_PLUGINS.set(tuple(map(load_plugin, paths))):
        yield


def get_converters(format: str) -> dict[str, Function]:
    """The active plugins' converters for `format`, by operator type. A later file takes precedence."""
    return {op: function for plugin in ACTIVE_PLUGINS.get() for op, function in plugin.converters[format].items()}

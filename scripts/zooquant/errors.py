"""Exceptions for invalid user input, and their one-line messages."""

import difflib
import errno
import importlib
import logging
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from types import ModuleType

PARSER_PACKAGES = frozenset(
    {
        "_csv",
        "cv2",
        "google",
        "json",
        "onnx",
        "onnx_ir",
        "onnxruntime",
        "PIL",
        "pyarrow",
        "struct",
        "tokenize",
        "yaml",
        "zipfile",
        "zlib",
    }
)
"""Packages that define exception classes for invalid input. Matched by name, so that this module imports none."""
logger = logging.getLogger(__name__)


class ZooError(Exception):
    """An error in a user's files or settings. The message is one line and names the cause."""


class UnsupportedModelError(ZooError):
    """One message per node that cannot be converted, and the model's output names, for `zooquant inspect`."""

    def __init__(self, messages: Sequence[str], outputs: Sequence[str], prefix: str = "") -> None:
        super().__init__(prefix + "; ".join(messages))
        self.messages, self.outputs = messages, outputs


INPUT_ERRORS = (ZooError, OSError, EOFError, UnicodeError, MemoryError)
ARGUMENT_ERRORS = (ArithmeticError, LookupError, TypeError, ValueError)
"""For the few calls whose arguments are the unchecked contents of a file."""


def import_dependency(module_name: str, package: str) -> ModuleType:
    """Imports a runtime that only some targets need. `package` is its name on PyPI."""
    try:
        return importlib.import_module(module_name)
    except ModuleNotFoundError as error:
        raise ZooError(f"this target needs the package {package} ({error}): run 'pip install {package}'") from None


def to_single_line(error: object) -> str:
    return " ".join(str(error).split())


def log_cause(subject: object, error: Exception) -> None:
    """Keeps the traceback of an exception that is about to be reported in one line, for the job's log."""
    if not isinstance(error, ZooError):
        logger.info("Cause of the error in %s:", subject, exc_info=error)


@contextmanager
def wrap_parse_errors(subject: object, *error_types: type[Exception]) -> Iterator[None]:
    """Raises `ZooError`, prefixed with `subject`, for a failure that invalid input explains.

    `error_types` adds the built-in types by which the enclosed library call rejects its input. Any other
    exception is a bug, and propagates with its traceback.
    """
    try:
        yield
    except Exception as error:
        is_parser_error = type(error).__module__.partition(".")[0] in PARSER_PACKAGES
        if not (is_parser_error or isinstance(error, (*INPUT_ERRORS, *error_types))):
            error.add_note(f"while processing {subject}")
            raise
        reason = error.strerror if isinstance(error, OSError) else None
        if not reason:
            log_cause(subject, error)
        raise ZooError(f"{subject}: {to_single_line(reason or error) or type(error).__name__}") from error


@contextmanager
def handle_disk_full(subject: str) -> Iterator[None]:
    """Exits with a one-line message on a full disk, where writing the job's log would fail too."""
    try:
        yield
    except OSError as error:
        if error.errno not in (errno.ENOSPC, errno.EDQUOT):
            raise
        raise SystemExit(f"{subject}: the disk is full; free some space and run again") from None


def call_until_success[Item, Value](function: Callable[[Item], Value], items: Sequence[Item]) -> Value:
    """Returns `function`'s value for the first item that raises no `ZooError`, or raises the last item's error."""
    for item in items[:-1]:
        with suppress(ZooError):
            return function(item)
    return function(items[-1])


def format_suggestion(word: str, known: Iterable[str]) -> str:
    """A message suffix that names the entry of `known` closest to the misspelt `word`."""
    names = {name.lower(): name for name in known}
    nearest = difflib.get_close_matches(word.lower(), names, n=1, cutoff=0)
    return f"; the nearest known one is '{names[nearest[0]]}'" if nearest else ""

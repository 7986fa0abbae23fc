"""The last line of a failed job's log is the cause, which the report repeats."""

from pathlib import Path

from zooquant.errors import ZooError

FAILURE_PREFIX = "error: "


def describe_error(error: Exception, log_path: str) -> str:
    """One line. Any exception that neither the user's input nor the system explains is a bug in zooquant."""
    if isinstance(error, ZooError | OSError):
        message = str(error)
    elif isinstance(error, MemoryError):
        message = f"out of memory. {error}"
    else:
        message = f"internal error in zooquant: {error!r}; please report it with the traceback in {log_path}"
    return " ".join(message.split())


def read_failure_cause(log: Path) -> str:
    lines = log.read_text(encoding="utf-8", errors="replace").splitlines() if log.exists() else []
    if lines and lines[-1].startswith(FAILURE_PREFIX):
        return lines[-1].removeprefix(FAILURE_PREFIX)
    return "the step was stopped before it finished; run the workflow again"

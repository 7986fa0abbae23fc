"""The jobs and files behind each row of the report."""

from dataclasses import dataclass

from zooquant.config.model import ModelConfig
from zooquant.config.sweep import Combination


@dataclass(frozen=True)
class Stage:
    name: str
    outputs: tuple[str, ...]
    log: str
    benchmark: str | None = None


@dataclass(frozen=True)
class Row:
    name: str
    target: str
    model: ModelConfig
    stages: tuple[Stage, ...]
    """In execution order. The row failed at the first stage with a missing output."""
    comparison: str
    column_files: tuple[str, ...] = ()
    """JSON files with further columns, from the back end's steps."""
    files: tuple[str, ...] = ()
    """The files and directories to deploy."""
    samples: str | None = None
    """The directory of the samples that the row is scored on."""
    combination: Combination | None = None
    is_kept: bool = False
    """Whether `only` excludes the row from this run, so that the reports keep its last result."""

    @property
    def key(self) -> tuple[str, str]:
        return self.name, self.target

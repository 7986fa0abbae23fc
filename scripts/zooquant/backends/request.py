"""What a back end's step receives, from the workflow or from the Python API."""

import importlib
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any

from zooquant.config.preprocess import Preprocess
from zooquant.config.source import ModelSource
from zooquant.data.samples import Samples
from zooquant.settings import Settings
from zooquant.targets import BackendStep, Target

if TYPE_CHECKING:
    from zooquant.simulator.model import QuantizedModel


@dataclass(frozen=True)
class StepRequest:
    directory: Path
    """Receives the step's outputs, and holds those of earlier steps."""
    stem: str
    """The model's name, as part of a file name."""
    source: ModelSource
    preprocess: Preprocess | None
    target: Target
    options: Settings | None
    samples: Samples
    quantized: QuantizedModel | None = None
    dependencies: list[str] = field(default_factory=list)
    """The step appends the user's files that its options name; the workflow reruns it if one changes."""

    @property
    def model(self) -> QuantizedModel:
        assert self.quantized, "the step must declare reads_model"
        return self.quantized

    def get_options[Options: Settings](self, options_class: type[Options]) -> Options:
        return self.options if isinstance(self.options, options_class) else options_class()


def run_backend_step(step: BackendStep, request: StepRequest) -> dict[str, Any]:
    columns: dict[str, Any] = importlib.import_module(step.module).run_step(request)
    return columns

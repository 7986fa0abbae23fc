"""One model's config entry, and the subsets of it that the steps read."""

import os
from typing import TYPE_CHECKING, Any, Self

from pydantic import Field, PositiveInt, create_model, field_validator, model_validator

from zooquant.config.calibration import Calibration
from zooquant.config.dataset import Dataset
from zooquant.config.evaluation import Evaluation, Scoring
from zooquant.config.fields import Names, UserPath
from zooquant.config.limits import Limits
from zooquant.config.preprocess import Preprocess
from zooquant.config.quantized import is_quantized
from zooquant.config.source import ModelSource
from zooquant.errors import ZooError
from zooquant.settings import Settings
from zooquant.targets import Target, list_target_classes, load_target


def extract_settings[Part: Settings](settings_class: type[Part], settings: Settings) -> Part:
    """Copies only the fields of `settings_class`, so that a step reruns only for settings that it reads."""
    return settings_class.model_construct(**{name: getattr(settings, name) for name in settings_class.model_fields})


# One model key per back end that has options, named after the first directory that declares them.
_OPTION_KEYS = {cls.options_class: key for key, cls in reversed(list_target_classes().items()) if cls.options_class}
OPTION_CLASSES = {key: options_class for options_class, key in _OPTION_KEYS.items()}
if TYPE_CHECKING:
    BackendOptions = Settings
else:
    BackendOptions = create_model(
        "BackendOptions",
        __base__=Settings,
        **{
            key: (cls, Field(cls(), description=f"Options of the back end `{key}`."))
            for key, cls in OPTION_CLASSES.items()
        },
    )


class ModelConfig(ModelSource, BackendOptions):
    preprocess: Preprocess | None = None
    """How images become input tensors. Without it, arrays are used as they are."""
    calibration: Calibration | None = None
    """The calibration data and the quantization settings. Required unless the model is already quantized."""
    evaluation: Evaluation | None = None
    """The evaluation data and its scoring. Without it, the model is scored on its calibration data."""
    targets: Names = Field(default=("tflite",), min_length=1)
    """Names of built-in targets, or paths of target YAML files. Each gives one row."""
    limits: Limits = Limits()
    """The thresholds that a row must meet to pass."""
    expected: UserPath | None = None
    """A MindSpore Lite `.ms.out` file with the expected outputs for the first sample."""
    dumps: dict[str, UserPath] = {}
    """By target, an `.npz` file of tensors from a board or another tool, to compare with the simulated ones."""
    shards: PositiveInt | None = None
    """The number of jobs per pass over the data. By default it is derived from the model and data set sizes."""

    @field_validator("targets")
    @classmethod
    def _normalize_targets(cls, targets: tuple[str, ...]) -> tuple[str, ...]:
        return tuple(os.path.expanduser(name) if name.endswith((".yaml", ".yml")) else name.lower() for name in targets)

    @model_validator(mode="before")
    @classmethod
    def _drop_calibration_without_data(cls, entry: Any) -> Any:
        """Drops calibration settings without data, which a quantized model may inherit from `defaults`."""
        settings = entry.get("calibration") if isinstance(entry, dict) and entry.get("evaluation") else None
        lacks_data = isinstance(settings, dict) and set(settings) <= set(Calibration.model_fields) - {"data", "table"}
        return {**entry, "calibration": None} if lacks_data else entry

    @model_validator(mode="after")
    def _check_targets(self) -> Self:
        if not self.calibration and not self.evaluation:
            raise ValueError("calibration: Field required")
        try:
            chips = self.resolve_targets()
        except ZooError as error:
            raise ValueError(str(error)) from None
        if unknown := set(self.dumps) - {*chips, *["source"] * self.keeps_parameters}:
            raise ValueError(f"dumps: '{min(unknown)}' is none of this model's targets")
        return self

    def resolve_targets(self) -> dict[str, Target]:
        """The model's targets by name. For a quantized file, `source` has the arithmetic of its own runtime."""
        chips: dict[str, Target] = {}
        for reference in dict.fromkeys(name for name in self.targets if name != "source"):
            target = load_target(reference)
            if target.name in ("float", "data", "source", *chips):
                raise ZooError(f"the target name '{target.name}' is taken")
            chips[target.name] = target.configure(self.get_options(target))
        if not self.keeps_parameters:
            return chips
        source = {"source": load_target(self.format if self.format in ("onnx", "nnapi") else "tflite")}
        has_own_targets = "targets" in self.model_fields_set and is_quantized(self.model, self.format)
        if not has_own_targets or not all(target.imports_parameters for target in chips.values()):
            return source
        return (source if "source" in self.targets else {}) | chips

    @property
    def keeps_parameters(self) -> bool:
        """Whether it runs with the file's own quantization parameters."""
        # The header of a missing or damaged file is unreadable, so the settings also indicate a quantized model.
        is_implied = set(self.targets) == {"source"} or not self.calibration or self.reference is not None
        return is_implied or is_quantized(self.model, self.format)

    def get_options(self, target: Target) -> Settings | None:
        return getattr(self, _OPTION_KEYS[target.options_class]) if target.options_class else None

    def get_datasets(self) -> dict[str, Dataset]:
        calibrated = not self.evaluation or not self.keeps_parameters
        splits = {"calibration": self.calibration if calibrated else None, "evaluation": self.evaluation}
        return {split: extract_settings(Dataset, dataset) for split, dataset in splits.items() if dataset}

    def select_constraints(self) -> dict[str, Any]:
        """Only the limits and scoring settings that quantization reads, so that no other reruns it."""
        if self.calibration and self.calibration.searches_precision:
            return {"limits": self.limits, "scoring": self.scoring}
        return {"scoring": self.scoring.select_head_settings()}

    @property
    def scored_split(self) -> str:
        return "evaluation" if self.evaluation else "calibration"

    @property
    def scoring(self) -> Scoring:
        return extract_settings(Scoring, self.evaluation) if self.evaluation else Scoring()

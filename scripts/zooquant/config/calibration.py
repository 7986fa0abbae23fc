"""Settings for activation ranges, bit widths and weight quantization."""

from typing import Annotated, Literal, Self

from pydantic import Field, model_validator

from zooquant.config.dataset import Dataset
from zooquant.config.fields import AnyCase, Names, UserPath
from zooquant.settings import Settings, read_yaml


class Override(Settings):
    """Quantization settings for selected layers or tensors. Names may contain the wildcards `*` and `?`."""

    layer: Names = ()
    """Names of the nodes to select, or of their output tensors."""
    operator: Names = ()
    """Operator types to select, such as `Conv`. With `layer`, a node must match both."""
    tensor: Names = ()
    """Names of the tensors to select, instead of `layer` and `operator`."""
    precision: Annotated[Literal["int8", "int16", "float", "bf16"] | None, AnyCase] = None
    """The type of the tensors, or of the layers' inputs and outputs. `bf16` is `float` on bfloat16 targets."""
    weight_bits: int | None = Field(default=None, ge=2, le=8)
    """The bit width of the selected layers' weights."""
    per_channel: bool | None = None
    """Whether the selected layers' weights have one scale per output channel."""
    range: tuple[float, float] | None = None
    """The minimum and maximum of the tensors or of the layers' outputs, replacing the calibrated range."""

    @model_validator(mode="after")
    def _check_fields(self) -> Self:
        if bool(self.tensor) == bool(self.layer or self.operator):
            raise ValueError("give 'layer' or 'operator' or both, or else 'tensor'")
        sets_weights = self.weight_bits is not None or self.per_channel is not None
        if self.tensor and sets_weights:
            raise ValueError("'weight_bits' and 'per_channel' belong to a 'layer' or an 'operator'")
        if not (self.precision or self.range or sets_weights):
            raise ValueError("give 'precision', 'weight_bits', 'per_channel' or 'range'")
        if self.range and self.range[0] >= self.range[1]:
            raise ValueError("'range' is the lowest value, then the highest")
        return self


class PrecisionTable(Settings):
    """The file that `precision: auto` writes."""

    overrides: tuple[Override, ...] = ()
    """The precisions that the search selected."""


class QuantizationSettings(Settings):
    method: Annotated[Literal["auto", "minmax", "percentile", "kl", "mse"], AnyCase] = "auto"
    """How activation ranges are selected. `auto` also applies the accuracy recovery steps that help."""
    percentile: float = Field(default=99.999, gt=50, le=100)
    """For `method: percentile`, the percentile at which each side of a range is clipped."""
    precision: UserPath | None = None
    """`auto` widens tensors until the limits are met. Or the path of a `precision.yaml` from an earlier search."""
    max_wide_share: float = Field(default=1, ge=0, le=1)
    """For `precision: auto`, the largest fraction of multiply-accumulates that may be wider than 8 bits."""
    overrides: tuple[Override, ...] = ()
    """Settings for selected layers or tensors. A later entry overrides earlier ones and `precision`."""
    table: UserPath | None = None
    """A CVITEK calibration table, whose thresholds CV18xx targets use instead of calibrated ranges."""
    qtable: UserPath | None = None
    """A CVITEK list of the layers that CV18xx targets run in bfloat16."""

    @property
    def searches_precision(self) -> bool:
        return (self.precision or "").lower() == "auto"

    def list_precision_files(self) -> list[str]:
        return [self.precision] if self.precision and not self.searches_precision else []

    def list_table_files(self) -> list[str]:
        return [*self.list_precision_files(), *filter(None, (self.table, self.qtable))]

    def list_overridden_names(self) -> set[str]:
        return {
            key for override in self.load_overrides() for key in (*override.layer, *override.tensor, *override.operator)
        }

    def load_overrides(self) -> list[Override]:
        pinned = [PrecisionTable.parse(read_yaml(file), file) for file in self.list_precision_files()]
        return [*(rule for table in pinned for rule in table.overrides), *self.overrides]


class Calibration(Dataset, QuantizationSettings):
    """The calibration data set, and the quantization settings."""

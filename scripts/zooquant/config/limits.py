"""The limits that a result row must meet to pass."""

from typing import Literal, Self

from pydantic import Field, NonNegativeFloat, NonNegativeInt, model_validator

from zooquant.config.fields import Names, Numbers
from zooquant.settings import Settings

RESOURCE_COLUMNS = ("file_bytes", "arena_bytes", "npu_cycles", "sram_bytes", "flash_bytes", "cpu_operators")
"""What a deployable file needs on the device. Each has a limit `max_<column>`."""


class Limits(Settings):
    """`null` switches a limit off."""

    min_cosine: float | None = Field(default=0.9, ge=-1, le=1)
    """The minimum cosine similarity to float, for the worst output."""
    max_metric_drop: float | None = 2.0
    """The maximum drop from the float score, in the metric's units. Without labels, it applies only if it is set."""
    min_score: float | Literal["auto"] | None = "auto"
    """The minimum quantized score. `auto` is the task's own minimum if there are no labels, and otherwise none."""
    max_score: float | Literal["auto"] | None = "auto"
    """The same as a maximum, for a score such as an error rate or a perplexity."""
    max_false_accept_rate: float | None = Field(default=None, ge=0, le=100)
    """Task `binary`: the maximum percentage of negative examples that are accepted."""
    max_false_reject_rate: float | None = Field(default=None, ge=0, le=100)
    """Task `binary`: the maximum percentage of positive examples that are rejected."""
    min_centered_sqnr_db: float | None = 14
    """The minimum SQNR of each output without its mean. By default, not for outputs that a score covers."""
    min_part_sqnr_db: float | None = 10
    """The same for each part of an output that has its own range, and for outputs whose decisions match float's."""
    min_discrete_agreement: float | None = Field(default=80, ge=0, le=100)
    """The minimum percentage of an integer-valued output's or part's values that equal float's."""
    max_probability_sum_error: NonNegativeFloat | None = 0.25
    """The maximum mean distance from 1 of the sum of an output whose float values sum to 1."""
    min_sqnr_db: float | None = None
    """The minimum SQNR of the worst output."""
    min_top1_agreement: float | None = Field(default=None, ge=0, le=100)
    """The minimum percentage of samples, frames or tokens for which both runs predict the same class."""
    max_mean_bias: float | None = 0.5
    """The maximum `mean_bias` in percent, for a model with `expected` outputs."""
    max_regression: NonNegativeFloat | None = 0.5
    """The maximum drop of the quantized score from its baseline's, in the metric's units."""
    max_regression_db: NonNegativeFloat | None = 2.0
    """The maximum drop of the SQNR from its baseline's."""
    max_resource_regression: NonNegativeFloat | None = 5
    """The maximum growth in percent, from the baseline's, of each column that one of the next six limits bounds."""
    max_file_bytes: NonNegativeInt | None = None
    """The maximum size of model.tflite."""
    max_arena_bytes: NonNegativeInt | None = None
    """The maximum tensor arena in TensorFlow Lite Micro."""
    max_npu_cycles: NonNegativeInt | None = None
    """The maximum of Vela's estimate of the cycles per inference."""
    max_sram_bytes: NonNegativeInt | None = None
    """The maximum SRAM that Vela allocates."""
    max_flash_bytes: NonNegativeInt | None = None
    """The maximum read-only memory that Vela allocates."""
    max_cpu_operators: NonNegativeInt | None = None
    """The maximum number of operators that Vela leaves to the CPU."""
    min_layer_cosine: float | None = Field(default=None, ge=-1, le=1)
    """The minimum cosine similarity of every layer."""
    min_layer_euclidean: float | None = Field(default=None, ge=-1, le=1)
    """The minimum Euclidean similarity of every layer."""
    tolerance: Numbers | None = None
    """CVITEK's limits for every layer: `cosine,euclidean` or `cosine,correlation,euclidean`."""
    excepts: Names = ()
    """Tensors that the limits for every layer do not apply to."""

    @model_validator(mode="after")
    def _check_tolerance(self) -> Self:
        if self.tolerance is not None and (len(self.tolerance) not in (2, 3) or max(self.tolerance) > 1):
            raise ValueError("'tolerance' is 'cosine,euclidean' or 'cosine,correlation,euclidean', each at most 1")
        return self

    def mark_as_default(self, limit: str) -> Self:
        """Returns a copy with the same values, in which `limit` is not explicit."""
        return self.model_construct(self.model_fields_set - {limit}, **dict(self))

    def is_explicit(self, limit: str) -> bool:
        """Whether the user gave `limit` a number."""
        return limit in self.model_fields_set and getattr(self, limit) not in (None, "auto")

    def get_layer_minimums(self) -> dict[str, float]:
        """Returns the minimum for each column of layers.parquet."""
        tolerances = self.tolerance or ()
        columns = ("cosine", "correlation", "euclidean") if len(tolerances) == 3 else ("cosine", "euclidean")
        explicit = {"cosine": self.min_layer_cosine, "euclidean": self.min_layer_euclidean}
        minimums = dict(zip(columns, tolerances, strict=False))
        return minimums | {column: minimum for column, minimum in explicit.items() if minimum is not None}

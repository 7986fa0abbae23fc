"""Sophgo's CV18xx, as tpu-mlir compiles for it."""

from zooquant.settings import Settings
from zooquant.targets import BackendStep, Target


class Thresholds(Settings):
    """Each tensor has a threshold, 127 times its scale. The rules apply in the order of these fields."""

    reshaping: tuple[str, ...] = ()
    """Operators that propagate a threshold forward before the rules below, and one step backward after each."""
    shared: tuple[str, ...] = ()
    """Operators that propagate their output's threshold to inputs without other consumers."""
    backward: tuple[str, ...] = ()
    """The same for the first input only."""
    forward: tuple[str, ...] = ()
    """Operators whose output takes the input's threshold. Data movement always does."""
    per_tensor: tuple[str, ...] = ()
    """Layers with one multiplier for all channels."""
    merge_pointwise: bool = False
    """Whether a 1x1 convolution is folded into a convolution that directly follows it."""


class Bfloat16(Settings):
    """Float layers run in bfloat16; only operators that the NPU lacks run in float32."""

    everywhere: bool = False
    """No layer runs in integers, unless an override says so."""
    operators: tuple[str, ...] = ()
    """The operators that the NPU has, besides those with an integer kernel."""
    tables: dict[str, float] = {}
    """Activation functions that interpolate a table of 256 values, each with the limit of the table's domain."""


class Cv18xxTarget(Target):
    steps = (BackendStep("write_cvitek", f"{__name__}.export", ("cvitek/",)),)
    reads_vendor_tables = True

    fuses_as_relu: bool = False
    """Whether only a clamp from zero fuses, with its upper bound left to the output's scale."""
    thresholds: Thresholds | None = None
    bfloat16: Bfloat16 | None = None

    def list_operator_names(self) -> list[str]:
        rules, unit = self.thresholds or Thresholds(), self.bfloat16 or Bfloat16()
        propagating = (*rules.reshaping, *rules.shared, *rules.backward, *rules.forward)
        return [*super().list_operator_names(), *propagating, *rules.per_tensor, *unit.operators, *unit.tables]


TARGET = Cv18xxTarget

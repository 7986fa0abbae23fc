"""The keys of a target's YAML file."""

from typing import ClassVar, Literal, NamedTuple

from pydantic import Field, NonNegativeInt

from zooquant.settings import Settings


class BackendStep(NamedTuple):
    """A workflow rule that a back end adds to each of its rows."""

    name: str
    module: str
    """Its `run_step(request)` writes `outputs` and returns report columns."""
    outputs: tuple[str, ...] = ()
    """Relative to the row's directory. A trailing `/` marks a directory."""
    reads_model: bool = True
    """If false, it gets the calibration samples and runs even if the model cannot be converted."""


class Activations(Settings):
    dtype: Literal["int8", "uint8", "int16", "uint16"]
    symmetric: bool
    """Whether real zero is always the middle of the type."""

    @property
    def bits(self) -> int:
        return 8 if self.dtype.endswith("8") else 16


class Weights(Settings):
    bits: int = Field(default=8, ge=2, le=8)
    min_bits: int | None = Field(default=None, ge=2, le=8)
    """If set, `method: auto` narrows the weights of insensitive layers down to this width, to save memory."""
    per_channel: bool = True
    per_tensor: tuple[str, ...] = ()
    """Operators whose weights have one scale regardless of `per_channel`."""


class Format(Settings):
    """A type whose scale does not come from calibration. Its zero point is 0."""

    dtype: Literal["int8", "uint8", "int16", "uint16"]
    scale: float = Field(gt=0)


class Rounding(Settings):
    """Names of functions in simulator/fixedpoint.py; docs/arithmetic.md defines each."""

    accumulator: str
    """Rescaling a 32-bit accumulator."""
    wide_accumulator: str = "wide"
    """Rescaling the 64-bit accumulator of 16-bit activations."""
    operators: dict[str, str] = {}
    """Per-operator exceptions to the two above."""
    from_float: Literal["half_even", "half_away"] = "half_even"
    """The tie-breaking rule for quantizing a float."""


class Target(Settings):
    """A back end may subclass it to add keys, and to set the class variables."""

    steps: ClassVar[tuple[BackendStep, ...]] = ()
    """In order; each runs after the previous one."""
    reads_vendor_tables: ClassVar[bool] = False
    """Whether `calibration.table` and `calibration.qtable` apply."""
    is_verified: ClassVar[bool] = False
    """Whether a step compares the simulator with a runtime, whose arithmetic a derived target must then keep."""
    resource_columns: ClassVar[tuple[str, ...]] = ()
    """The columns that its steps measure, of those that a limit such as `max_file_bytes` bounds."""
    options_class: ClassVar[type[Settings] | None] = None
    """The settings of the model key that is named after the back end."""

    name: str
    backend: str | None = None
    """The directory of `zooquant/backends/` that lowers, exports and verifies for this target."""
    description: str = ""
    approximation: str | None = None
    """Why results may differ from the chip's. Reports repeat it."""
    activations: Activations
    weights: Weights = Weights()
    wide: Literal["int16", "float"] = "int16"
    """What mixed precision widens to."""
    rounding: Rounding
    recipes: dict[str, str] = {}
    """For each operator that has several integer kernels, the name of the one to use."""
    fuse: tuple[str, ...] = ("Relu", "Clip")
    """Activation functions that are fused into their producer, whose own output is then not stored."""
    same_scale: tuple[str, ...] = ()
    """Operators whose inputs and output must share one scale. Data movement always keeps it."""
    uniform_types: bool = False
    """Whether each operator has one activation type. Layers are then legalized: see docs/deployment.md."""
    fixed_ranges: dict[str, tuple[float, float]] = {}
    """Operators whose output always spans [low, high), regardless of calibration."""
    formats: dict[Literal["boxes", "anchors"], Format] = {}
    """How coordinates are stored. An operator that needs a format which is not given runs in float."""
    float_operators: tuple[str, ...] = ()
    """Operators that run in float although the simulator has an integer kernel."""
    float_with_constant: tuple[str, ...] = ()
    """Operators that run in float if an operand is a constant."""
    adds_operators: bool = False
    """Whether quantization may add operators and 16-bit elementwise tensors: see docs/quantization.md."""
    min_offset_channels: NonNegativeInt = 256
    """The fewest channels of a final layer whose common offset may be computed separately."""
    wide_activations: tuple[str, ...] = ()
    """Activation functions that those additions may compute in 16 bits."""
    max_gate_adapters: dict[str, NonNegativeInt] = {}
    """By activation function, how many of them may get a gate adapter. An absent function has no limit."""

    @property
    def output_sets_width(self) -> bool:
        """Whether a layer with a wide output computes in that width, even from 8-bit inputs."""
        return self.wide == "float" or self.uniform_types

    @property
    def imports_parameters(self) -> bool:
        """Whether a file that is already quantized can run on it with its own scales."""
        return False

    def configure(self, options: Settings | None) -> Target:
        """The target for a model that has these back-end options."""
        return self

    def list_operator_names(self) -> list[str]:
        tables = (
            self.recipes,
            self.fixed_ranges,
            self.max_gate_adapters,
            self.rounding.operators.keys() - {"Requantize"},
        )
        lists = self.fuse, self.same_scale, self.float_operators, self.float_with_constant, self.weights.per_tensor
        return [op_type for names in (*tables, *lists, self.wide_activations) for op_type in names]

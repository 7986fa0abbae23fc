"""LiteRT: its reference kernels, and full-integer .tflite files that are verified in them."""

from typing import ClassVar, Literal

from zooquant.settings import Settings
from zooquant.targets import BackendStep, Target

MODEL_FILE, TENSOR_FILE = "model.tflite", "tensors.json"
EXPORT = BackendStep("export_tflite", f"{__name__}.export", (MODEL_FILE, TENSOR_FILE))
VERIFY = BackendStep("verify_tflite", f"{__name__}.verify")


class TfliteOptions(Settings):
    input_type: Literal["float32", "uint8"] | None = None
    """The type of the file's quantized inputs. By default, the target's activation type."""
    output_type: Literal["float32", "uint8"] | None = None
    """The type of the file's quantized outputs. By default, the target's activation type."""
    fold_preprocess: bool = False
    """Whether the file takes uint8 pixels, and applies the scale, mean and deviation of `preprocess` itself."""
    split_outputs: bool = False
    """Whether an output that concatenates several tensors is written as one integer output per part."""


class TfliteTarget(Target):
    steps: ClassVar[tuple[BackendStep, ...]] = (EXPORT, VERIFY)
    is_verified = True
    options_class: ClassVar[type[Settings] | None] = TfliteOptions
    resource_columns: ClassVar[tuple[str, ...]] = ("file_bytes",)
    builder_class: ClassVar[str] = f"{__name__}.builder:GraphBuilder"
    """A subclass may write an operator as others that compute the same result."""

    builtins: dict[str, str] = {}
    """The builtin operators that the runtime has, each with its tensor types, separated by spaces."""
    max_ranks: dict[str, int] = {}
    """The highest tensor rank of each builtin operator that has a limit."""
    max_concatenation_inputs: int | None = None
    index_dtype: Literal["int32", "int64"] = "int64"
    """The type in which the file stores the IR's int64 tensors."""
    interface: TfliteOptions = TfliteOptions()
    """Set from the model's options."""

    @property
    def imports_parameters(self) -> bool:
        return self.activations.bits == 8

    def configure(self, options: Settings | None) -> Target:
        if not isinstance(options, TfliteOptions):
            return self
        keys = {key: getattr(options, key) for key in TfliteOptions.model_fields}
        return self.model_copy(update={"interface": TfliteOptions(**keys)})


TARGET = TfliteTarget

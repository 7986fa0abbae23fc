"""The files and settings that define a model's graph."""

from pathlib import Path
from typing import Annotated, Any

from pydantic import AfterValidator, BeforeValidator, PositiveInt

from zooquant.config.fields import Names, Shape, UserPath, UserPaths
from zooquant.config.onnx_header import read_header
from zooquant.config.saved_model import find_graph_file, list_variable_files
from zooquant.config.weight_files import WEIGHT_SUFFIXES, find_default_weights, find_structure_file, list_weight_files
from zooquant.errors import ZooError
from zooquant.settings import Settings

FORMATS = {
    ".onnx": "onnx",
    ".tflite": "tflite",
    ".mod.py": "nnapi",
    ".pb": "tensorflow",
    ".prototxt": "caffe",
    ".prototxt.txt": "caffe",
    ".pdmodel": "paddle",
    "__model__": "paddle",
    "/model": "paddle",
    ".json": "paddle",
}
"""By the suffix of the model's path."""


class ModelSource(Settings):
    model: Annotated[UserPath, AfterValidator(find_graph_file), AfterValidator(find_structure_file)]
    """The model file. Its suffix determines the format."""
    weights: UserPath | None = None
    """For Caffe and Paddle, the weights file. By default the file with the model's stem."""
    shapes: dict[str, Shape] = {}
    """By input name, the shape in the source's layout. Required for dynamic dimensions other than the batch."""
    outputs: Names = ()
    """Names of the tensors to use as outputs. By default the model's own outputs."""
    constants: dict[str, bool | int | float | list[Any]] = {}
    """By input name, a number or a nested list that replaces the input at conversion."""
    state: dict[str, str] = {}
    """By input name, the output that feeds it at the next step. Each sample is then a sequence."""
    plugins: UserPaths = ()
    """Python files that convert or define operators, or define metrics, for this model only."""
    reference: Annotated[
        ModelSource | None, BeforeValidator(lambda x: {"model": x} if isinstance(x, str) else x, str | dict | None)
    ] = None
    """For a quantized model, the float model to compare with: a path, or a mapping of `model`, `weights` and so on."""
    input_count: PositiveInt | None = None
    """The number of inputs, as a model table states it. It is only checked against the model."""
    listed_shapes: tuple[Shape, ...] = ()
    """One shape per input, with rank 4 in NHWC order, as a model table states them."""
    listed_names: Names = ()
    """The input order of `listed_shapes` and of numbered raw files. By default the model's order."""

    @property
    def format(self) -> str | None:
        return next((name for suffix, name in FORMATS.items() if self.model.lower().endswith(suffix)), None)

    def require_format(self) -> str:
        if self.format is None:
            raise ZooError(f"{self.model}: unknown model format; known endings are {', '.join(FORMATS)}")
        return self.format

    def get_weights_path(self) -> str | None:
        """None for a format that stores its weights in the model file."""
        if self.format not in WEIGHT_SUFFIXES:
            return None
        return self.weights or find_default_weights(self.model, self.format)

    def list_files(self) -> list[str]:
        """Every file that conversion reads, whether or not it exists."""
        locations = read_header(self.model).external_data_files if self.format == "onnx" else ()
        data_files = [str(Path(self.model).parent / name) for name in locations]
        data_files += list_variable_files(self.model) if self.format == "tensorflow" else []
        reference_files = self.reference.list_files() if self.reference else ()
        return list(
            dict.fromkeys(
                [self.model, *data_files, *list_weight_files(self.get_weights_path()), *self.plugins, *reference_files]
            )
        )

"""The API's two model types, and `load_model`."""

from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import onnx_ir as ir

from zooquant import frontends
from zooquant.api.arguments import Entry, check_keywords, check_type, extend_entry
from zooquant.config.model import ModelConfig, extract_settings
from zooquant.config.source import ModelSource
from zooquant.data.loading import PathLike
from zooquant.data.samples import Samples
from zooquant.data.signature import Input, Signature, Tensors
from zooquant.errors import ZooError, wrap_parse_errors
from zooquant.frontends.float_reference import load_float_graph
from zooquant.ir.annotations import is_quantized
from zooquant.ir.runner import FloatRunner
from zooquant.ir.table import QuantizationParameters
from zooquant.quantization.importing import import_quantized_graph
from zooquant.simulator import model as simulated
from zooquant.simulator.executor import Simulator


@dataclass(frozen=True, eq=False, repr=False)
class Model:
    """A model file, converted to the IR. `load_model` creates it."""

    entry: Entry
    config: ModelConfig
    signature: Signature
    imported: frontends.ImportedModel
    """Before simplification."""
    converted_graph: ir.Graph
    graph: ir.Graph
    """The float model. For a quantized file, its `reference` or else its dequantized graph."""

    def __repr__(self) -> str:
        return f"Model({self.config.model!r}, {', '.join(map(str, self.inputs))}, outputs {list(self.outputs)})"

    @property
    def inputs(self) -> tuple[Input, ...]:
        """Each has `name`, `dtype` and `shape`."""
        return self.signature.inputs

    @property
    def outputs(self) -> tuple[str, ...]:
        return self.signature.outputs

    @cached_property
    def float_runner(self) -> FloatRunner:
        return FloatRunner(self.graph)

    @cached_property
    def source_quantization(self) -> QuantizedModel | None:
        """The model with the file's own parameters; None for a float file."""
        if not is_quantized(self.converted_graph):
            return None
        entry, config = extend_entry("load_model", self.entry | {"targets": ["source"]}, {})
        return self.import_parameters(entry, config, None)

    def import_parameters(self, entry: Entry, config: ModelConfig, samples: Samples | None) -> QuantizedModel:
        """A quantized file on the one target of `config`."""
        [(name, target)] = config.resolve_targets().items()
        lowered = import_quantized_graph(self.converted_graph, config, name, target, samples)
        return QuantizedModel(self, entry, config, lowered, samples)

    def check_conversion(self, feeds: Tensors) -> None:
        """Compares the IR with the source model. It needs a real sample, which `load_model` does not have."""
        with wrap_parse_errors(self.config.model):
            frontends.check_conversion(self.converted_graph, feeds, frontends.run_source_model(self.imported, feeds))


@dataclass(frozen=True, eq=False, repr=False)
class QuantizedModel:
    """A model's integer form for one target. `quantize_model` creates it."""

    model: Model
    entry: Entry
    config: ModelConfig
    lowered: simulated.QuantizedModel
    calibration_samples: Samples | None = None
    search_files: dict[str, bytes] = field(default_factory=dict)
    """By file name, what the precision search wrote."""

    def __repr__(self) -> str:
        return f"QuantizedModel({self.config.model!r}, target {self.target!r})"

    @property
    def target(self) -> str:
        return next(iter(self.config.resolve_targets()))

    @property
    def scales(self) -> dict[str, QuantizationParameters]:
        """The `dtype`, `scale` and `zero_point` of each integer tensor."""
        return dict(self.lowered.table.activations)

    @cached_property
    def simulator(self) -> Simulator:
        return Simulator(self.lowered)


def load_model(path: PathLike, **settings: Any) -> Model:
    """Reads a model file of any supported format, float or quantized.

    `settings` are the keys of config.yaml that describe the model, such as `shapes`, `state` and `preprocess`.
    """
    check_keywords("load_model", settings)
    entry, config = extend_entry("load_model", {}, {"model": path, **settings})
    source = extract_settings(ModelSource, config)
    imported = frontends.read_model(source)
    converted_graph = frontends.convert_model(source).graph
    graph = load_float_graph(source) if source.reference else converted_graph
    return Model(entry, config, frontends.get_signature(imported, source), imported, converted_graph, graph)


def require_quantized(model: Model | QuantizedModel) -> QuantizedModel:
    check_type("quantized", model, QuantizedModel, Model)
    quantized = model.source_quantization if isinstance(model, Model) else model
    if quantized is None:
        raise ZooError(f"quantized: {model.config.model} is a float model; pass the result of quantize_model")
    return quantized

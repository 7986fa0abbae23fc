"""The Python API. It calls the same functions as the workflow's scripts, so both give the same figures."""

from zooquant.api.comparison import Comparison, compare_models, read_results
from zooquant.api.export import Export, export_model
from zooquant.api.inference import run_model
from zooquant.api.models import Model, QuantizedModel, load_model
from zooquant.api.quantization import quantize_model
from zooquant.errors import ZooError

__all__ = [
    "Comparison",
    "Export",
    "Model",
    "QuantizedModel",
    "ZooError",
    "compare_models",
    "export_model",
    "load_model",
    "quantize_model",
    "read_results",
    "run_model",
]

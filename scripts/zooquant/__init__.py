"""What a neural network computes on an integer NPU. docs/api.md describes the API, docs/architecture.md the packages.

The API is imported on first use, since the Snakefile and every job import this package.
"""

import importlib
from typing import TYPE_CHECKING

__version__ = "0.2.0"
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

if TYPE_CHECKING:
    from zooquant.api.comparison import Comparison, compare_models, read_results
    from zooquant.api.export import Export, export_model
    from zooquant.api.inference import run_model
    from zooquant.api.models import Model, QuantizedModel, load_model
    from zooquant.api.quantization import quantize_model
    from zooquant.errors import ZooError
else:

    def __getattr__(name: str) -> object:
        if name not in __all__:
            raise AttributeError(f"module 'zooquant' has no attribute '{name}'")
        return getattr(importlib.import_module("zooquant.api"), name)

    def __dir__() -> list[str]:
        return [*__all__, "__version__"]

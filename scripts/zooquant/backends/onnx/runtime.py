"""Runs a file in onnxruntime. Verification calls it in another process."""

from collections.abc import Sequence
from importlib.metadata import version

from zooquant.data.signature import Tensors
from zooquant.ir.session import open_session

RUNTIME_NAME = f"onnxruntime {version('onnxruntime')}"


def run_models(models: Sequence[bytes], data_directory: str, samples: Sequence[Tensors]) -> list[list[Tensors]]:
    """Each model's outputs for each sample."""
    results = []
    for content in models:
        session = open_session(content, data_directory=data_directory)
        inputs, outputs = ([value.name for value in side] for side in (session.get_inputs(), session.get_outputs()))
        runs = (session.run(outputs, {key: sample[key] for key in inputs}) for sample in samples)
        results.append([dict(zip(outputs, run, strict=True)) for run in runs])
    return results

"""`export_model`."""

from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from zooquant.api.models import Model, QuantizedModel, require_quantized
from zooquant.api.workspace import Data, load_samples, open_workspace
from zooquant.backends.onnx.qdq import export_qdq
from zooquant.backends.request import StepRequest, run_backend_step
from zooquant.config.model import extract_settings
from zooquant.config.source import ModelSource
from zooquant.data.loading import PathLike
from zooquant.data.samples import Samples
from zooquant.errors import ZooError, wrap_parse_errors
from zooquant.evaluation.golden import write_scales
from zooquant.evaluation.quantized_golden import write_quantized_golden
from zooquant.ir.postprocessing import list_recorded_tensors
from zooquant.simulator.executor import Simulator
from zooquant.targets import BackendStep

QDQ_FILE, GOLDEN_FILE, SCALES_FILE = "model.qdq.onnx", "golden.npz", "scales.json"


@dataclass(frozen=True)
class Export:
    files: dict[str, Path]
    """The files and directories that were written, by their names in the output directory."""
    columns: dict[str, Any]
    """The report columns from the target's export and verification steps, such as `verified`."""


def export_model(
    quantized: QuantizedModel | Model, directory: PathLike, data: Data | None = None, *, progress: bool = True
) -> Export:
    """Writes the files that the workflow writes for the model's target, and verifies them where the target does.

    golden.npz and the verification use `data`, by default the calibration data. If the runtime's results differ from
    the simulator's, `ZooError` is raised, and the files remain for inspection.
    """
    quantized, output_directory = require_quantized(quantized), Path(directory).expanduser()
    model, lowered = quantized.model, quantized.lowered
    with open_workspace("export_model", progress) as temporary_directory:
        samples = quantized.calibration_samples
        if data is not None:
            samples = load_samples(data, model.signature, model.config.preprocess, temporary_directory)
        if samples is None:
            raise ZooError(f"data: {GOLDEN_FILE} needs a sample, and the model has no calibration data")
        with wrap_parse_errors(output_directory):
            output_directory.mkdir(parents=True, exist_ok=True)
            write_scales(lowered.table.activations, output_directory / SCALES_FILE)
        simulator = Simulator(lowered, list_recorded_tensors(lowered.graph))
        write_quantized_golden(simulator, samples, output_directory / GOLDEN_FILE)
        for name, content in quantized.search_files.items():
            (output_directory / name).write_bytes(content)
        step_columns = run_export_steps(quantized, lowered.target.steps, samples, output_directory)
    columns = {key: value for step in step_columns for key, value in step.items()}
    if error := columns.get("verification_error"):
        raise ZooError(error)
    columns["notes"] = [note for step in step_columns for note in step.get("notes", ())]
    names = [QDQ_FILE, GOLDEN_FILE, SCALES_FILE, *quantized.search_files]
    names += [output.rstrip("/") for step in lowered.target.steps for output in step.outputs]
    return Export({name: output_directory / name for name in names}, columns)


def run_export_steps(
    quantized: QuantizedModel, steps: Iterable[BackendStep], samples: Samples, directory: Path
) -> list[dict[str, Any]]:
    """Writes the QDQ file, which any step may read, then runs `steps`. Returns each step's columns."""
    config, lowered = quantized.config, quantized.lowered
    export_qdq(lowered, directory / QDQ_FILE)

    def create_request(step: BackendStep) -> StepRequest:
        return StepRequest(
            directory=directory,
            stem=Path(config.model).stem,
            source=extract_settings(ModelSource, config),
            preprocess=config.preprocess,
            target=lowered.target,
            options=config.get_options(lowered.target),
            samples=samples if step.reads_model else quantized.calibration_samples or samples,
            quantized=lowered if step.reads_model else None,
        )

    return [run_backend_step(step, create_request(step)) for step in steps]

"""Checks a model against its settings, data and labels."""

from zooquant.workflow.job import run_job
from zooquant import frontends
from zooquant.config.model import ModelConfig
from zooquant.data.labels import check_class_output, read_labels
from zooquant.data.reader import DatasetReader
from zooquant.errors import ZooError, call_until_success

with run_job() as step:
    if step.settings["config_error"]:
        raise ZooError(step.settings["config_error"])
    imported = frontends.read_model(step.settings["source"])
    signature = frontends.get_signature(imported, step.settings["source"])

    def check_data(model: ModelConfig) -> None:
        for dataset in model.get_datasets().values():
            reader = DatasetReader(dataset, model.preprocess, signature)
            reader.check_samples()
        if read_labels(model.scoring, reader.samples) or model.scoring.task:  # the last data set is the scored one
            output_shapes = {value.name: value.shape for value in imported.graph.outputs}
            check_class_output(model.scoring, output_shapes, signature.inputs[0].shape[:1])

    # In a sweep, a combination with invalid data must not stop the others; it fails in its own `transpose`.
    call_until_success(check_data, step.unwatched)
    signature.save(step.output.signature)

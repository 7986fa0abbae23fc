"""`quantize_model`."""

import os
from collections.abc import Mapping
from typing import Any

from zooquant.api.arguments import check_keywords, check_type, extend_entry, to_yaml_value
from zooquant.api.models import Model, QuantizedModel
from zooquant.api.workspace import Data, DetachedSamples, load_samples, open_workspace
from zooquant.calibration.statistics import collect_statistics
from zooquant.config.calibration import QuantizationSettings
from zooquant.config.evaluation import Scoring
from zooquant.config.model import OPTION_CLASSES, extract_settings
from zooquant.data.loading import PathLike
from zooquant.errors import ZooError
from zooquant.quantization.mixed_precision.constraints import AccuracyConstraints
from zooquant.quantization.pipeline import quantize_graph


def quantize_model(
    model: Model,
    data: Data | None = None,
    target: PathLike | None = None,
    *,
    limits: Mapping[str, Any] | None = None,
    evaluation: Mapping[str, Any] | None = None,
    progress: bool = True,
    **settings: Any,
) -> QuantizedModel:
    """Calibrates `model` on `data`, and quantizes it for `target`: a name or a YAML file, by default `tflite`.

    `settings` are the keys of `calibration` in config.yaml, such as `method`, and back-end options such as `dpico`.
    `limits` and the scoring keys in `evaluation` guide `precision="auto"`, and are the defaults of `compare_models`.
    A file that is already quantized keeps its own parameters, and needs no `data`; its default target is `source`.
    """
    check_type("model", model, Model)
    check_keywords("quantize_model", settings)
    if evaluation is not None:
        Scoring.parse(to_yaml_value(evaluation), "quantize_model.evaluation")
    options = {key: settings.pop(key) for key in OPTION_CLASSES if key in settings}
    keys = {"targets": None if target is None else [target], "limits": limits, "evaluation": evaluation}
    base_entry = (model.source_quantization or model).entry
    entry, config = extend_entry("quantize_model", base_entry, keys | options | {"calibration": settings})
    [resolved_target] = config.resolve_targets().values()
    if config.keeps_parameters and not model.source_quantization:
        raise ZooError("the model is not quantized, so it needs a target other than 'source'")
    if data is None:
        if config.keeps_parameters:
            return model.import_parameters(entry, config, None)
        raise ZooError("data: a float model needs calibration data")
    assert config.calibration
    method = extract_settings(QuantizationSettings, config.calibration)
    for path in method.list_table_files():
        if not os.path.isfile(path):
            raise ZooError(f"{path}: no such file")
    with open_workspace("quantize_model", progress) as directory:
        samples = DetachedSamples(load_samples(data, model.signature, config.preprocess, directory, config.calibration))
        if config.keeps_parameters:
            return model.import_parameters(entry, config, samples)
        model.check_conversion(samples.load_first_feeds())
        statistics = collect_statistics(model.graph, samples.iter_batches(samples.get_inlier_indices()))
        constraints = AccuracyConstraints(**config.select_constraints(), file=directory / "precision.yaml")
        lowered = quantize_graph(model.graph, statistics, samples, method, resolved_target, constraints)
        search_files = {path.name: path.read_bytes() for path in directory.glob("*.yaml")}
    return QuantizedModel(model, entry, config, lowered, samples, search_files)

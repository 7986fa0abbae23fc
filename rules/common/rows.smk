# The jobs behind each row of the report, and reporting when some of them fail.

import os
import shutil
import sys
from functools import cache
from pathlib import Path
from types import SimpleNamespace

from snakemake.exceptions import WorkflowError

from zooquant.errors import handle_disk_full
from zooquant.workflow import snakemake_internals
from zooquant.workflow.records import read_record
from zooquant.workflow.rows import Row, Stage


def list_stages(model, target):
    """The jobs behind one row of the report, in order."""
    entry = ZOO.models[MODEL_NAMES[model]]
    backend_steps = get_target(SimpleNamespace(model=model, target=target)).steps
    jobs = [
        ("validate", {}),
        *(("transpose", {"split": split}) for split in entry.get_datasets()),
        *((step.name, {}) for step in backend_steps if not step.reads_model),
        ("convert", {}),
        *(list_shards(model, "calibrate") if not entry.keeps_parameters else []),
        *list_shards(model, "run_float"),
        ("quantize_source" if entry.keeps_parameters else "quantize", {}),
        *((step.name, {}) for step in backend_steps if step.reads_model),
        *list_shards(model, "simulate"),
        ("compare", {}),
    ]
    return [build_stage(name, resolve_job(name, {"model": model, "target": target, **own})) for name, own in jobs]


def build_stage(name, keys):
    step = getattr(rules, name)
    outputs = tuple(str(path).format_map(keys) for path in step.output)
    log = str(step.log[0]).format_map(keys)
    benchmark = None if name == "report" else str(step.benchmark).format_map(keys)
    return Stage(name.removesuffix("_shard").removesuffix("_source"), outputs, log, benchmark)


def list_spec_rows(entry):
    for batch, models in SPEC_BATCHES[entry].items():
        stage = build_stage("run_specs", {"entry": entry, "batch": batch})
        for index, (name, model) in enumerate(models.items()):
            yield Row(name, "source", model, (stage,), f"{stage.outputs[0]}/{index}.json", is_kept=name in ZOO.kept)


def build_row(name, target):
    model, directory = ZOO.models[name], to_directory_name(name)
    stages = tuple(list_stages(directory, to_directory_name(target)))
    exports = [stage.outputs for stage in stages if stage.name in BACKEND_STEPS]
    qdq_path = next(path for stage in stages for path in stage.outputs if path.endswith("model.qdq.onnx"))
    return Row(
        name,
        target,
        model,
        stages,
        comparison=stages[-1].outputs[0],
        column_files=tuple(outputs[-1] for outputs in exports),
        files=tuple(path for outputs in exports for path in outputs[:-1]) or (qdq_path,),
        samples=get_samples(directory, model.scored_split),
        combination=ZOO.combinations.get(name),
        is_kept=name in ZOO.kept,
    )


@cache
def list_report_rows():
    rows = [build_row(name, target) for name, model in ZOO.models.items() for target in model.resolve_targets()]
    return rows + [row for entry in SPEC_BATCHES for row in sorted(list_spec_rows(entry), key=lambda row: row.name)]


def list_final_outputs(wildcards):
    """One output of each job that only the report depends on. Listing fewer files builds the DAG faster."""
    last_steps = {"compare", "run_specs", *BACKEND_STEPS}
    return list(dict.fromkeys(stage.outputs[0] for stage in list_all_stages() if stage.name in last_steps))


@cache
def list_all_stages():
    stages = dict.fromkeys(stage for row in list_report_rows() if not row.is_kept for stage in row.stages)
    return [*stages, build_stage("report", {})]


@cache
def list_missing_outputs():
    """Also forces the jobs whose existing outputs are invalid."""
    stages = list_all_stages()
    missing = {path: None for stage in stages for path in stage.outputs if not os.path.exists(path)}
    finished = (stage for stage in stages if stage.outputs[-1] not in missing)
    snakemake_internals.force_outputs(workflow, [stage.outputs[-1] for stage in finished if not is_current(stage)])
    return list(missing)


def is_current(stage):
    """Snakemake trusts a truncated output, and one without metadata, which may come from other settings."""
    record = read_record(stage.log)
    return record and record.is_current() and snakemake_internals.has_metadata(workflow, stage.outputs[-1])


def check_config_paths():
    """Stops before any job runs if the config names a file that a job would overwrite."""
    paths = {"report.baseline": ZOO.report.baseline}
    for name, model in ZOO.models.items():
        for key in ("table", "qtable", "precision") if model.calibration else ():
            paths[f"models.{name}.calibration.{key}"] = getattr(model.calibration, key)
    results = Path("results").resolve()
    for key, path in paths.items():
        if path and (file := Path(path).resolve()).is_relative_to(results):
            file = "results" / file.relative_to(results)
            if any(file.is_relative_to(output) for stage in list_all_stages() for output in stage.outputs):
                raise WorkflowError(f"{key}: the workflow overwrites {path}; copy it out of results/ and name the copy")


def write_reports_after_failure():
    """A failed job blocks the rule `report`, so the reports are written here."""
    unfinished = snakemake_internals.list_unfinished_outputs(workflow)
    # What an unfinished job wrote in an earlier run is out of date, and must not be reported.
    for path in map(Path, unfinished):
        shutil.rmtree(path) if path.is_dir() else path.unlink(missing_ok=True)
    if rules.report.output.summary in unfinished:
        from zooquant.report.collect import write_reports

        with handle_disk_full("report"):
            write_reports(list_report_rows(), ZOO.report, Path("results"))


def print_summary():
    summary = Path(rules.report.output.summary)
    if summary.exists() and rules.verdict.output[0] in snakemake_internals.list_scheduled_outputs(workflow):
        print("", summary.read_text(encoding="utf-8"), sep="\n", file=sys.stderr)

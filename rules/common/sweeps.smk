# The combinations of a sweep share a job wherever its settings and inputs are equal: they name the same output path.

from collections import UserList
from functools import cache

from snakemake.iocontainers import Wildcards

SWEEPS = {}
for combination_name, combination in ZOO.combinations.items():
    SWEEPS.setdefault(combination.sweep, []).append(to_directory_name(combination_name))
# Jobs that all combinations share are named after the sweep, as they would be without one.
MODEL_NAMES |= {to_directory_name(sweep): MODEL_NAMES[models[0]] for sweep, models in SWEEPS.items()}
JOB_WILDCARDS = {"transpose": ("split",), "quantize": ("target",), "simulate": ("target",), "compare": ("target",)}


def resolve_job(step, wildcards):
    """Returns `wildcards`, a mapping, with the `model` under which the job of `step` runs for that model."""
    name = MODEL_NAMES[wildcards["model"]]
    if name not in ZOO.combinations:
        return wildcards
    step = "quantize" if step in BACKEND_STEPS else step.removesuffix("_shard").removesuffix("_source")
    keys = {key: wildcards[key] for key in JOB_WILDCARDS.get(step, ())}
    return {**wildcards, "model": assign_jobs(ZOO.combinations[name].sweep, step, **keys)[to_directory_name(name)]}


@cache
def assign_jobs(sweep, step, **keys):
    """By combination, the first one whose job of `step` is equal."""
    candidates = (Wildcards(fromdict={"model": model, **keys}) for model in SWEEPS[sweep])
    jobs = {wildcards.model: describe_job(step, wildcards) for wildcards in candidates if has_job(wildcards)}
    owners = {job: model for model, job in reversed(jobs.items())}
    is_common = len(owners) == 1 and len(jobs) == len(SWEEPS[sweep])
    return {model: to_directory_name(sweep) if is_common else owners[job] for model, job in jobs.items()}


def has_job(wildcards):
    model, keys = get_model(wildcards), dict(wildcards.items())
    if "split" in keys:
        return keys["split"] in model.get_datasets()
    return "target" not in keys or keys["target"] in map(to_directory_name, model.resolve_targets())


def describe_job(step, wildcards):
    """The inputs and settings of a job, taken from its rule, so that they cannot differ from what reruns it."""
    is_import = step == "quantize" and get_model(wildcards).keeps_parameters
    job_rule = getattr(rules, "quantize_source" if is_import else step)
    # A back end's steps read the directory that `quantize` writes, so they are shared together with it.
    backend_steps = get_target(wildcards).steps if step == "quantize" else ()
    params = [job_rule.params, *(getattr(rules, backend_step.name).params for backend_step in backend_steps)]
    settings = [value for each in params for key, value in each.items() if key not in ("watched", "unwatched")]
    return repr([value(wildcards) if callable(value) else value for value in [*job_rule.input, *settings]])


def get_output(step, output):
    """An output of another rule, as an input. Without sweeps it is a pattern, which Snakemake resolves faster."""
    pattern = getattr(rules, step).output[output]
    return (
        (lambda wildcards: str(pattern).format_map(resolve_job(step, dict(wildcards.items())))) if SWEEPS else pattern
    )


def list_sharing_models(step):
    """The configs of all models that share a job. They differ in settings that the job does not depend on."""

    def list_models(wildcards):
        combination = ZOO.combinations.get(MODEL_NAMES[wildcards.model])
        owners = assign_jobs(combination.sweep, step).items() if combination else ()
        models = [model for model, owner in owners if owner == wildcards.model] or [wildcards.model]
        return UserList(ZOO.models[MODEL_NAMES[model]] for model in models)  # a plain list would trigger reruns

    return list_models

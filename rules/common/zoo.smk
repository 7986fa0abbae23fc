# Loads the zoo, and defines the input and param functions of the rules.

import os
import re
import sys
from functools import cache
from pathlib import Path

from snakemake.exceptions import WorkflowError

sys.path.insert(0, str(Path(str(workflow.current_basedir.get_path_or_uri(secret_free=True))).parents[1] / "scripts"))

from zooquant.config.calibration import QuantizationSettings
from zooquant.config.dataset import walk_files
from zooquant.config.model import extract_settings
from zooquant.config.source import ModelSource
from zooquant.config.zoo import load_zoo, select_zoo_keys
from zooquant.errors import ZooError
from zooquant.targets import load_target
from zooquant.workflow import locks, snakemake_internals, startup
from zooquant.workflow.console import ConsoleFilter
from zooquant.workflow.fingerprints import hash_code
from zooquant.workflow.paths import SNAKEFILE, WORKFLOW, to_directory_name
from zooquant.workflow.state import hash_files

startup.raise_gc_threshold()

if snakemake_internals.is_main_process(workflow):
    locks.acquire_run_lock(snakemake_internals.remove_lock_files)
    if sys.platform == "linux":  # elsewhere, system libraries are unsafe after a fork
        snakemake_internals.fork_scripts((WORKFLOW / "scripts").resolve())

if snakemake_internals.is_module(workflow):
    config_overrides = select_zoo_keys(config)
    config_files = [] if config_overrides.keys() & {"models", "tables"} else ["config.yaml"]
else:
    config_files, config_overrides = snakemake_internals.get_config_arguments(workflow)
    config_files = config_files or ["config.yaml"]
    for handler in snakemake_internals.get_terminal_handlers(workflow):
        handler.addFilter(ConsoleFilter())
    if os.path.realpath(workflow.main_snakefile) == os.path.realpath(SNAKEFILE):
        config.clear()  # no other rules read it, and Snakemake would copy the whole zoo into every job

# Not read by `configfile:`, whose loader silently keeps the last of two equal keys.
try:
    ZOO = load_zoo(config_files, config_overrides)
except ZooError as error:
    raise WorkflowError(str(error)) from None

MODEL_NAMES = {to_directory_name(name): name for name in ZOO.models}
SPEC_BATCHES = {to_directory_name(entry): batches for entry, batches in ZOO.specs.items()}
DATASET_FILES = {}


wildcard_constraints:
    model="[^/]+",
    target="(?!(?:float|data)/)[^/]+",
    split="calibration|evaluation",
    shard="[0-9]+",


def get_model(wildcards):
    return ZOO.models[MODEL_NAMES[wildcards.model]]


def get_source(wildcards):
    return extract_settings(ModelSource, get_model(wildcards))


def get_target(wildcards):
    targets = {to_directory_name(name): target for name, target in get_model(wildcards).resolve_targets().items()}
    return targets[wildcards.target]


def list_backend_modules(wildcards):
    return [f"zooquant.backends.{get_target(wildcards).backend}.backend"]


def get_samples(model, split):
    return "results/models/{model}/data/{split}".format_map(resolve_job("transpose", {"model": model, "split": split}))


def get_calibration_samples(wildcards):
    return get_samples(wildcards.model, "calibration")


def get_scored_samples(wildcards):
    return get_samples(wildcards.model, get_model(wildcards).scored_split)


def match_quantized_models():
    """A wildcard constraint for the models that keep their own quantization parameters."""
    directories = [directory for directory, name in MODEL_NAMES.items() if ZOO.models[name].keeps_parameters]
    return "|".join(map(re.escape, directories)) or "(?!)"


def list_model_files(wildcards):
    return get_model(wildcards).list_files()


def list_table_files(wildcards):
    calibration = get_model(wildcards).calibration
    return calibration.list_table_files() if calibration else []


def list_specs(wildcards):
    return SPEC_BATCHES[wildcards.entry][int(wildcards.batch)].values()


def list_spec_files(wildcards):
    return [file for model in list_specs(wildcards) for file in model.list_files()]


def list_data_files(wildcards):
    model = get_model(wildcards)
    return [
        *list_dataset_files(model.get_datasets()[wildcards.split]),
        *(model.preprocess.list_files() if model.preprocess else []),
    ]


def get_external_results(wildcards):
    """The files with other tools' results for this model and target."""
    dumps = {to_directory_name(target): file for target, file in get_model(wildcards).dumps.items()}
    return {"expected": get_model(wildcards).expected, "dump": dumps.get(wildcards.target)}


def list_external_result_files(wildcards):
    return [file for file in get_external_results(wildcards).values() if file]


def list_dataset_files(dataset):
    """Cached, since many models share one data set."""
    key = repr(dataset.data)
    if key not in DATASET_FILES:
        DATASET_FILES[key] = dataset.files()
    return DATASET_FILES[key]


def list_label_files(wildcards):
    paths = map(Path, get_model(wildcards).scoring.list_label_files())
    return [str(file) for path in paths for file in (walk_files(path) if path.is_dir() else [path])]


def filter_existing(list_files):
    """Users' files as inputs. A missing file is omitted, so that it fails only its own model.
    They are `ancient`, because `watch` compares their contents instead of their mtimes."""
    return lambda wildcards: [ancient(file) for file in list_files(wildcards) if os.path.isfile(file)]


hash_user_files = cache(hash_files)


def watch(script, *file_functions, modules=lambda wildcards: ()):
    """A param that changes with the code that `script` runs, and with the contents of users' files.

    `file_functions` and `modules` take the wildcards. `modules` names the job's dynamic imports, such as its back end.
    """

    def compute_fingerprint(wildcards):
        sources = [get_model(wildcards), get_model(wildcards).reference] if list_model_files in file_functions else []
        frontends = [f"zooquant.frontends.{source.format}" for source in sources if source]
        files = tuple(file for list_files in file_functions for file in list_files(wildcards))
        return hash_code(script, *frontends, *modules(wildcards)), hash_user_files(files)

    return compute_fingerprint

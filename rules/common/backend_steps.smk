# The steps that back ends declare, and their inputs, outputs and settings.

from zooquant.targets import list_target_classes

BACKEND_STEPS = {step.name: step for target_class in list_target_classes().values() for step in target_class.steps}
ROW_DIRECTORY = "results/models/{model}/{target}"


def list_step_inputs(step):
    def list_inputs(wildcards):
        steps = get_target(wildcards).steps
        earlier = [path for other in steps[: steps.index(step)] for path in getattr(rules, other.name).output]
        inputs = {"earlier": [str(path).format(**wildcards) for path in earlier]}
        if not step.reads_model:
            return inputs | {"samples": get_calibration_samples(wildcards)}
        model_paths = {key: str(rules.quantize.output[key]).format(**wildcards) for key in ("graph", "table", "qdq")}
        return inputs | model_paths | {"samples": get_scored_samples(wildcards)}

    return list_inputs


def get_step_settings(step):
    return lambda wildcards: {
        "step": step,
        "source": get_source(wildcards),
        "preprocess": get_model(wildcards).preprocess,
        "target": get_target(wildcards),
        "options": get_model(wildcards).get_options(get_target(wildcards)),
        "zoo_directory": None if step.reads_model else os.getcwd(),  # vendor files hold absolute paths
    }


def list_step_outputs(step):
    """A declared output that ends in a slash is a directory."""
    paths = [f"{ROW_DIRECTORY}/{output}" for output in step.outputs]
    return [directory(path[:-1]) if path.endswith(os.sep) else path for path in paths]

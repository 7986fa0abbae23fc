rule validate:
    """Does not depend on the data, since all other rules depend on it. `transpose` validates changed data."""
    input:
        model=filter_existing(list_model_files),
    output:
        signature="results/models/{model}/signature.json",
    log:
        "results/logs/{model}/validate.log",
    benchmark:
        "results/benchmarks/{model}/validate.tsv"
    conda:
        "../envs/zooquant.yaml"
    threads: 1
    resources:
        mem_mb=estimate_memory(6),
        runtime=estimate_runtime(0),
    params:
        settings=lambda wildcards: {
            "source": get_source(wildcards),
            "config_error": ZOO.errors.get(MODEL_NAMES[wildcards.model]),
        },
        unwatched=list_sharing_models("validate"),
        watched=watch("validate", list_model_files),
    script:
        "../scripts/validate.py"

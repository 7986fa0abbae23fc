rule run_specs:
    """A spec that fails or cannot be read is a result, so that the other specs of the job still run."""
    input:
        specs=filter_existing(list_spec_files),
    output:
        results=directory("results/specs/{entry}/{batch}"),
    log:
        "results/logs/{entry}/run_specs.{batch}.log",
    benchmark:
        "results/benchmarks/{entry}/run_specs.{batch}.tsv"
    wildcard_constraints:
        entry="[^/]+",
        batch="[0-9]+",
    conda:
        "../envs/zooquant.yaml"
    threads: 1
    resources:
        mem_mb=2000,
        runtime=20,
    params:
        settings=lambda wildcards: {
            "specs": [extract_settings(ModelSource, model) for model in list_specs(wildcards)],
            "target": load_target("nnapi"),
        },
        watched=watch("run_specs", list_spec_files),
    script:
        "../scripts/run_specs.py"

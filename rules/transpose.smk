rule transpose:
    input:
        signature=get_output("validate", "signature"),
    output:
        samples=directory("results/models/{model}/data/{split}"),
    log:
        "results/logs/{model}/transpose_{split}.log",
    benchmark:
        "results/benchmarks/{model}/transpose_{split}.tsv"
    conda:
        "../envs/zooquant.yaml"
    threads: 1
    resources:
        mem_mb=estimate_memory(0),
        runtime=estimate_runtime(1),
    params:
        settings=lambda wildcards: {
            "dataset": get_model(wildcards).get_datasets()[wildcards.split],
            "preprocess": get_model(wildcards).preprocess,
        },
        watched=watch("transpose", list_data_files),
    script:
        "../scripts/transpose.py"

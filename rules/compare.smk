rule compare:
    input:
        signature=get_output("validate", "signature"),
        samples=get_scored_samples,
        reference=get_output("convert", "graph"),
        float_outputs=list_shard_outputs("run_float", "outputs"),
        graph=get_output("quantize", "graph"),
        table=get_output("quantize", "table"),
        outputs=list_shard_outputs("simulate", "outputs"),
    output:
        comparison="results/models/{model}/{target}/comparison.json",
    log:
        "results/logs/{model}/{target}/compare.log",
    benchmark:
        "results/benchmarks/{model}/{target}/compare.tsv"
    conda:
        "../envs/zooquant.yaml"
    threads: count_threads
    resources:
        mem_mb=estimate_memory(12),
        runtime=estimate_runtime(2),
    params:
        settings=lambda wildcards: {
            "scoring": get_model(wildcards).scoring,
            "target": get_target(wildcards),
            "external_results": get_external_results(wildcards),
        },
        unwatched=get_model,
        watched=watch("compare", list_label_files, list_external_result_files, modules=list_backend_modules),
    script:
        "../scripts/compare.py"

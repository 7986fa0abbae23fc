rule quantize:
    input:
        graph=get_output("convert", "graph"),
        statistics=list_shard_outputs("calibrate", "statistics"),
        samples=get_calibration_samples,
        tables=filter_existing(list_table_files),
    output:
        graph="results/models/{model}/{target}/graph.onnx",
        table="results/models/{model}/{target}/table.npz",
        qdq="results/models/{model}/{target}/model.qdq.onnx",
    log:
        "results/logs/{model}/{target}/quantize.log",
    benchmark:
        "results/benchmarks/{model}/{target}/quantize.tsv"
    priority: 1  # on the longest path, so `run_float` should fill the idle cores meanwhile
    conda:
        "../envs/zooquant.yaml"
    threads: count_threads
    resources:
        mem_mb=lambda wildcards: estimate_memory(16)(wildcards) + 1000,
        runtime=estimate_runtime(10),
    params:
        settings=lambda wildcards: {
            "method": extract_settings(QuantizationSettings, get_model(wildcards).calibration),
            "target": get_target(wildcards),
            "constraints": get_model(wildcards).select_constraints(),
        },
        watched=watch("quantize", list_table_files, modules=list_backend_modules),
    script:
        "../scripts/quantize.py"

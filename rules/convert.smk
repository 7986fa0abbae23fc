rule convert:
    """Its check works on any sample, so a change to the data does not rerun it."""
    input:
        model=filter_existing(list_model_files),
        signature=get_output("validate", "signature"),
    output:
        graph="results/models/{model}/model.onnx",
    log:
        "results/logs/{model}/convert.log",
    benchmark:
        "results/benchmarks/{model}/convert.tsv"
    conda:
        "../envs/zooquant.yaml"
    threads: 1
    resources:
        mem_mb=estimate_memory(10),
        runtime=estimate_runtime(0),
    params:
        settings=lambda wildcards: {"source": get_source(wildcards)},
        unwatched=list_sharing_models("convert"),
        watched=watch("convert", list_model_files),
    script:
        "../scripts/convert.py"

ruleorder: quantize_source > quantize


rule quantize_source:
    """A file that is already quantized has its own parameters, so it needs no calibration."""
    input:
        model=filter_existing(list_model_files),
        signature=get_output("validate", "signature"),
        samples=lambda wildcards: [] if wildcards.target == "source" else [get_scored_samples(wildcards)],
    output:
        graph="results/models/{model}/{target}/graph.onnx",
        table="results/models/{model}/{target}/table.npz",
        qdq="results/models/{model}/{target}/model.qdq.onnx",
    log:
        "results/logs/{model}/{target}/quantize.log",
    benchmark:
        "results/benchmarks/{model}/{target}/quantize.tsv"
    wildcard_constraints:
        model=match_quantized_models(),
    conda:
        "../envs/zooquant.yaml"
    threads: 1
    resources:
        mem_mb=estimate_memory(40),
        runtime=estimate_runtime(0),
    params:
        settings=lambda wildcards: {
            "source": get_source(wildcards),
            "row": wildcards.target,
            "target": get_target(wildcards),
        },
        watched=watch("quantize_source", list_model_files, modules=list_backend_modules),
    script:
        "../scripts/quantize_source.py"

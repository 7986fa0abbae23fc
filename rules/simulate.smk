rule simulate:
    input:
        graph=get_output("quantize", "graph"),
        table=get_output("quantize", "table"),
        samples=get_scored_samples,
    output:
        golden="results/models/{model}/{target}/golden.npz",
        scales="results/models/{model}/{target}/scales.json",
        outputs="results/models/{model}/{target}/outputs.bin",
    log:
        "results/logs/{model}/{target}/simulate.log",
    benchmark:
        "results/benchmarks/{model}/{target}/simulate.tsv"
    conda:
        "../envs/zooquant.yaml"
    threads: 1
    resources:
        mem_mb=estimate_memory(8),
        runtime=estimate_runtime(1),
    params:
        settings=lambda wildcards: {"target": get_target(wildcards)},
        shards=count_shards("simulate"),
        watched=watch("simulate", modules=list_backend_modules),
    script:
        "../scripts/simulate.py"


use rule simulate as simulate_shard with:
    output:
        outputs="results/models/{model}/{target}/outputs.{shard}.bin",
    log:
        "results/logs/{model}/{target}/simulate.{shard}.log",
    benchmark:
        "results/benchmarks/{model}/{target}/simulate.{shard}.tsv"

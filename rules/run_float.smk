rule run_float:
    input:
        graph=get_output("convert", "graph"),
        samples=get_scored_samples,
    output:
        golden="results/models/{model}/float/golden.npz",
        outputs="results/models/{model}/float/outputs.bin",
    log:
        "results/logs/{model}/run_float.log",
    benchmark:
        "results/benchmarks/{model}/run_float.tsv"
    conda:
        "../envs/zooquant.yaml"
    threads: 1
    resources:
        mem_mb=estimate_memory(8),
        runtime=estimate_runtime(1),
    params:
        shards=count_shards("run_float"),
        watched=watch("run_float"),
    script:
        "../scripts/run_float.py"


use rule run_float as run_float_shard with:
    output:
        outputs="results/models/{model}/float/outputs.{shard}.bin",
    log:
        "results/logs/{model}/run_float.{shard}.log",
    benchmark:
        "results/benchmarks/{model}/run_float.{shard}.tsv"

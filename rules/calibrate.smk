rule calibrate:
    input:
        graph=get_output("convert", "graph"),
        samples=get_calibration_samples,
    output:
        statistics="results/models/{model}/statistics.npz",
    log:
        "results/logs/{model}/calibrate.log",
    benchmark:
        "results/benchmarks/{model}/calibrate.tsv"
    priority: 1
    conda:
        "../envs/zooquant.yaml"
    threads: 1
    resources:
        mem_mb=estimate_memory(8),
        runtime=estimate_runtime(1),
    params:
        shards=count_shards("calibrate"),
        watched=watch("calibrate"),
    script:
        "../scripts/calibrate.py"


use rule calibrate as calibrate_shard with:
    output:
        statistics="results/models/{model}/statistics.{shard}.npz",
    log:
        "results/logs/{model}/calibrate.{shard}.log",
    benchmark:
        "results/benchmarks/{model}/calibrate.{shard}.tsv"

# One rule for each step that a back end declares: its exports, and their verification in a real runtime.


for backend_step in BACKEND_STEPS.values():

    rule:
        name:
            backend_step.name
        input:
            unpack(list_step_inputs(backend_step)),
        output:
            list_step_outputs(backend_step),
            columns=f"{ROW_DIRECTORY}/{backend_step.name}.json",
        log:
            f"results/logs/{{model}}/{{target}}/{backend_step.name}.log",
        benchmark:
            f"results/benchmarks/{{model}}/{{target}}/{backend_step.name}.tsv"
        conda:
            "../envs/zooquant.yaml"
        threads: 1
        resources:
            mem_mb=estimate_memory(8),
            runtime=estimate_runtime(1),
        params:
            settings=get_step_settings(backend_step),
            watched=watch("backend_step", modules=lambda wildcards, step=backend_step: [step.module]),
        script:
            "../scripts/backend_step.py"

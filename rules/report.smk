from zooquant.workflow.reporting import create_history_directory, hash_report_dependencies


report: "captions/workflow.rst"


rule report:
    """Limits and baselines are applied here, so changing one reruns no model's steps."""
    input:
        list_final_outputs,
        create_history_directory,
    output:
        dashboard=report("results/dashboard.html", caption="captions/dashboard.rst", category="Overview"),
        accuracy=report("results/accuracy.parquet", caption="captions/accuracy.rst", category="Tables"),
        layers=report("results/layers.parquet", caption="captions/layers.rst", category="Tables"),
        jobs=report("results/jobs.parquet", caption="captions/jobs.rst", category="Tables"),
        specs="results/specs.parquet",
        removed="results/removed.parquet",
        summary=report("results/summary.txt", caption="captions/summary.rst", category="Overview"),
        markdown="results/summary.md",
        junit="results/junit.xml",
        # Absent after `onerror` wrote the reports, so the next run writes them again.
        complete=touch("results/.complete"),
    log:
        "results/logs/report.log",
    conda:
        "../envs/zooquant.yaml"
    params:
        settings=lambda wildcards: {"rows": list_report_rows(), "report": ZOO.report},
        watched=lambda wildcards: hash_report_dependencies(ZOO.report),
    script:
        "../scripts/report.py"


rule verdict:
    """Separate from `report`, because Snakemake deletes the outputs of a job that fails."""
    input:
        accuracy=rules.report.output.accuracy,
    output:
        touch("results/.passed"),
    log:
        "results/logs/verdict.log",
    conda:
        "../envs/zooquant.yaml"
    script:
        "../scripts/verdict.py"


rule accept:
    """Has no input, because it must accept the results that the user saw, not compute new ones."""
    log:
        "results/logs/accept.log",
    localrule: True
    conda:
        "../envs/zooquant.yaml"
    params:
        settings=lambda wildcards: {"models": ZOO.report.accept},
    script:
        "../scripts/accept.py"

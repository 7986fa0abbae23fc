# zooquant: from the models in config.yaml to reports. docs/architecture.md draws the steps.

from snakemake.utils import min_version

min_version("9.27")


include: "rules/common/zoo.smk"
include: "rules/common/sizes.smk"
include: "rules/common/backend_steps.smk"
include: "rules/common/sweeps.smk"
include: "rules/common/rows.smk"
include: "rules/validate.smk"
include: "rules/transpose.smk"
include: "rules/convert.smk"
include: "rules/calibrate.smk"
include: "rules/run_float.smk"
include: "rules/quantize.smk"
include: "rules/quantize_source.smk"
include: "rules/backend_steps.smk"
include: "rules/simulate.smk"
include: "rules/compare.smk"
include: "rules/run_specs.smk"
include: "rules/report.smk"


check_config_paths()


# Requesting every missing output makes Snakemake retry failed jobs and run all that are not blocked.
rule all:
    default_target: True
    input:
        lambda wildcards: list_missing_outputs(),
        rules.report.output,
        rules.verdict.output,


onsuccess:
    print_summary()


onerror:
    write_reports_after_failure()
    print_summary()

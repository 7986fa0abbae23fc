# One model's failure must not stop the others.
keep-going: true
# After a killed run, rerun the interrupted jobs.
rerun-incomplete: true
# Jobs here are many and short; solving for the best next one costs more than it gains.
scheduler: greedy
# For `--dry-run` and cluster jobs; zooquant.workflow.console shortens a run's output further.
quiet: [rules, host, reason]

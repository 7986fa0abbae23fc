# Use with --profile; profiles/default still applies. Add your account and partition under default-resources.
executor: slurm
jobs: 100
latency-wait: 30
default-resources:
  mem_mb: 2000
  runtime: 30

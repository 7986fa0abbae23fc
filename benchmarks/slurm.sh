#!/usr/bin/env bash
# Starts a one-node Slurm on loopback, runs the demo zoo on it and locally, and compares the two reports.
# Needs root, Debian's munge, slurmctld, slurmd and slurm-client, and envs/slurm.txt in .venv.
set -euo pipefail
root=$(cd "$(dirname "$0")/.." && pwd)
work=$(mktemp -d)
host=$(hostname -s)
export PATH="$root/.venv/bin:$PATH" SLURM_CONF="$work/slurm.conf"
trap 'kill $(jobs -p) 2>/dev/null; wait; rm -rf "$work"' EXIT

chmod 755 "$work"
mkdir "$work"/{bin,state,spool,cluster,local}
cat > "$SLURM_CONF" <<CONF
ClusterName=zooquant
SlurmctldHost=$host(127.0.0.1)
CommunicationParameters=NoCtldInAddrAny,NoInAddrAny
SlurmUser=root
AuthInfo=socket=$work/munge.socket
StateSaveLocation=$work/state
SlurmdSpoolDir=$work/spool
SlurmctldPidFile=$work/slurmctld.pid
SlurmdPidFile=$work/slurmd.pid
ProctrackType=proctrack/linuxproc
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU_Memory
SlurmdParameters=config_overrides
SchedulerParameters=batch_sched_delay=0,sched_interval=1
MinJobAge=3600
NodeName=$host NodeAddr=127.0.0.1 CPUs=$(nproc) RealMemory=8000
PartitionName=main Nodes=ALL Default=YES State=UP
CONF

# The executor clears SLURM_* inside a job, and without its config srun would ask DNS for a cluster.
printf '#!/bin/sh\nSLURM_CONF=%q exec %q "$@"\n' "$SLURM_CONF" "$(command -v srun)" > "$work/bin/srun"
chmod +x "$work/bin/srun"
PATH="$work/bin:$PATH"

mungekey --create --keyfile "$work/munge.key"
munged --foreground --force --key-file "$work/munge.key" --socket "$work/munge.socket" \
  --pid-file "$work/munge.pid" --seed-file "$work/munge.seed" 2> "$work/munge.log" &
sleep 1
slurmctld -D 2> "$work/slurmctld.log" &
slurmd -D 2> "$work/slurmd.log" &
timeout 120 srun true || { tail "$work"/*.log; exit 1; }

for zoo in cluster local; do
  cp -r "$root/config.yaml" "$root/examples" "$work/$zoo"
done
snakemake -s "$root/Snakefile" --directory "$work/local" --cores 2
# This cluster keeps no accounting database, so job states come from squeue.
snakemake -s "$root/Snakefile" --directory "$work/cluster" --profile "$root/profiles/slurm" \
  --slurm-status-command squeue --slurm-no-account --slurm-init-seconds-before-status-checks 2 ||
  { tail "$work"/cluster/.snakemake/slurm_logs/*/*/*.log; exit 1; }
echo "Slurm completed $(squeue --noheader --states=COMPLETED | wc -l) jobs"

python - "$work" <<'PYTHON'
import sys
import pandas as pd

for report in ("accuracy", "layers"):
    tables = (pd.read_parquet(f"{sys.argv[1]}/{zoo}/results/{report}.parquet") for zoo in ("cluster", "local"))
    pd.testing.assert_frame_equal(*(table.filter(regex="^(?!.*_ms$|run$|time$)") for table in tables), check_exact=True)
print("The reports are equal, timings aside")
PYTHON

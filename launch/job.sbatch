#!/bin/bash
#SBATCH --requeue
#SBATCH --open-mode=append
#SBATCH --signal=@@signal
@@directives

cd @@folder || exit @@mistake
host=127.0.0.1
if ((SLURM_JOB_NUM_NODES > 1)); then
    host=$(scontrol show hostnames "$SLURM_JOB_NODELIST" | head -n 1)
fi
unset CUBIT_CLUSTER CUBIT_LOCAL_DEVICES
export @@devices
export CUBIT_COORDINATOR=$host:$((20000 + SLURM_JOB_ID % 10000))

# shellcheck disable=SC2016  # Each task expands these for itself.
task='export CUBIT_PROCESSES=$SLURM_NTASKS CUBIT_PROCESS_ID=$SLURM_PROCID
gpus=@@gpus_each
if ((gpus)); then
    export CUBIT_LOCAL_DEVICES=$(seq -s , $((SLURM_LOCALID * gpus)) $(((SLURM_LOCALID + 1) * gpus - 1)))
fi'
# shellcheck disable=SC2016
worker=@@worker

# The three numbers are the restarts after failures, the requeues, and the seconds to save in.
exec @@python -m cubit_jax.launchers.slurm @@restarts @@requeues @@grace \
    srun --input=all --kill-on-bad-exit=0 --wait=0 --cpus-per-task="$SLURM_CPUS_PER_TASK" \
    bash -c "$task; $worker" worker \
    @@command

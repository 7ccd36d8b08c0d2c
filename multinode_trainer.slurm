#!/usr/bin/env bash
# Trains on Slurm, and saves and requeues itself before the time limit. From the checkout:
#
#   CONFIG_FILE=train_configs/llama3_70b.toml sbatch --nodes=8 --gpus-per-node=8 --time=4:00:00 \
#     multinode_trainer.slurm [--section.key value ...]
#
# It takes run_llama_train.sh's variables, and TORCHTITAN_ROOT if it is submitted from another folder.
# The signal comes 300 s before the limit. If a step and a save need longer, pass sbatch another --signal.
# --exclusive alone gives the job a node's cores but only the default share of its memory; --mem=0 asks for all.
#SBATCH --job-name=torchtitan
#SBATCH --ntasks-per-node=1
#SBATCH --exclusive
#SBATCH --mem=0
#SBATCH --signal=B:USR1@300
#SBATCH --requeue
#SBATCH --open-mode=append
set -euo pipefail

# Slurm runs a copy of this file, so its own path says nothing about the checkout.
launcher=${TORCHTITAN_ROOT:-${SLURM_SUBMIT_DIR:-$PWD}}/run_llama_train.sh
if [[ -z ${SLURM_JOB_ID:-} || ! -x $launcher ]]; then
  echo "error: submit this file with sbatch from the checkout, or set TORCHTITAN_ROOT to the checkout." >&2
  exit 2
fi

export NNODES=$SLURM_JOB_NUM_NODES
if ((NNODES > 1)); then
  mapfile -t hosts < <(scontrol show hostnames "$SLURM_JOB_NODELIST")
  export RDZV_ENDPOINT=${RDZV_ENDPOINT:-${hosts[0]}:$((20000 + SLURM_JOB_ID % 10000))}
fi

out_of_time=false
# shellcheck disable=SC2317  # the trap calls it
save_and_stop() {
  out_of_time=true
  echo "The time limit is near: saving and stopping."
  # srun hands it to each host's launcher, and the ranks agree on the step at which they stop.
  kill -USR1 "$step" 2>/dev/null || true
}

# shellcheck disable=SC2016  # each host expands its own index
srun --ntasks="$NNODES" --cpus-per-task="${SLURM_CPUS_PER_TASK:-$SLURM_CPUS_ON_NODE}" --kill-on-bad-exit=1 \
  bash -c 'NODE_RANK=$SLURM_NODEID exec "$@"' host "$launcher" --checkpoint.enable=true "$@" &
step=$!
trap save_and_stop USR1

# A trapped signal ends a wait early.
while kill -0 "$step" 2>/dev/null; do wait "$step" || true; done
status=0
wait "$step" || status=$?

if $out_of_time && ((status == 0)); then
  echo "Requeueing job $SLURM_JOB_ID."
  scontrol requeue "$SLURM_JOB_ID"
elif $out_of_time; then
  echo "error: the job did not stop cleanly, so it is not requeued. If it was still starting, raise --time." >&2
fi
exit "$status"

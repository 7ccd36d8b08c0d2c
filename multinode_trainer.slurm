#!/usr/bin/env bash
# Trains on Slurm, and saves and requeues itself before the time limit. From the checkout:
#
#   CONFIG_FILE=train_configs/llama3_70b.toml sbatch --nodes=8 --gpus-per-node=8 --time=4:00:00 \
#     multinode_trainer.slurm [--section.key value ...]
#
# It takes run_llama_train.sh's variables, and TORCHTITAN_ROOT if it is submitted from another folder.
#
# Either of these makes the job elastic, so that it goes on when it loses a node. Pass sbatch --no-kill with them:
#
#   SPARES      how many of the allocated nodes wait to replace lost ones; default 0
#   MIN_NODES   the fewest nodes to train on; default all but the spares
#
# --no-kill is not set below, since Slurm would then no longer requeue a job that is not elastic when a node fails.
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

allocated=$SLURM_JOB_NUM_NODES spares=${SPARES:-0} elastic=${SPARES:-}${MIN_NODES:-}
port=$((20000 + SLURM_JOB_ID % 10000)) cpus=--cpus-per-task=${SLURM_CPUS_PER_TASK:-$SLURM_CPUS_ON_NODE}
job=("$launcher" --checkpoint.enable=true "$@")

check_range() {
  if [[ ! $2 =~ ^(0|[1-9][0-9]{0,8})$ ]] || (($2 < $3 || $2 > $4)); then
    echo "error: $1=$2 should be a whole number from $3 to $4, $5." >&2
    exit 2
  fi
}

# Under --no-kill, Slurm takes a node out of the job once it has marked it down.
nodes_left() {
  local list
  list=$(squeue --noheader --jobs="$SLURM_JOB_ID" --format=%N) && [[ -n $list ]] && scontrol show hostnames "$list"
}

# This script dies with the first node, and Slurm would leave the rest allocated and idle, so they requeue the job.
# shellcheck disable=SC2317,SC2329  # srun calls it
run_on_other_node() {
  local first=$1 pid left
  shift
  export NODE_RANK=$((SLURM_PROCID + 1))
  "$@" &
  pid=$!
  trap 'kill -USR1 "$pid" 2>/dev/null' USR1 TERM
  while kill -0 "$pid" 2>/dev/null; do wait "$pid"; done
  wait "$pid" && return
  trap '' USR1 # the launcher's process id may be another's by now
  trap - TERM
  # Later nodes ask less often, so that thousands of them do not flood the controller.
  until left=$(nodes_left) && ! grep -qxF "$first" <<<"$left" && scontrol requeue "$SLURM_JOB_ID"; do
    sleep $((20 * NODE_RANK))
  done
}

start_fixed() {
  export NNODES=$allocated
  if ((NNODES > 1)); then
    mapfile -t hosts < <(scontrol show hostnames "$SLURM_JOB_NODELIST")
    export RDZV_ENDPOINT=${RDZV_ENDPOINT:-${hosts[0]}:$port}
  fi
  # shellcheck disable=SC2016  # each host expands its own index
  srun --ntasks="$NNODES" "$cpus" --kill-on-bad-exit=1 bash -c 'NODE_RANK=$SLURM_NODEID exec "$@"' host "${job[@]}" &
  step=$!
}

# The first node has a step of its own, since a step's status is the worst of its tasks', and a lost one has none.
start_elastic() {
  check_range SPARES "$spares" 0 $((allocated - 1)) "since the job has $allocated nodes and one must train"
  local most=$((allocated - spares)) rest=$((allocated - 1)) first=$SLURMD_NODENAME
  least=${MIN_NODES:-$most}
  check_range MIN_NODES "$least" 1 "$most" "the nodes that are not spares"
  export NNODES=$least:$most RDZV_ENDPOINT=${RDZV_ENDPOINT:-$first:$port}
  echo "NNODES=$NNODES, on $allocated nodes. Without sbatch --no-kill, Slurm requeues the job when one goes down."
  NODE_RANK=0 srun --nodes=1 --ntasks=1 --nodelist="$first" "$cpus" "${job[@]}" &
  step=$!
  if ((rest > 0)); then
    # The last two override a site's KillOnBadExit and WaitTime, which would end the step with its first task.
    srun --nodes="$rest" --ntasks="$rest" --exclude="$first" "$cpus" --no-kill --kill-on-bad-exit=0 --wait=0 \
      bash -c "$(declare -f nodes_left run_on_other_node); run_on_other_node \"\$@\"" host "$first" "${job[@]}" &
    others=$!
  fi
}

# Whether an elastic job ended for a reason that a new allocation removes.
deserves_new_nodes() {
  local left
  if ((status == 128 + 9)); then
    echo "The first node's launcher was killed."
    ((${SLURM_RESTART_COUNT:-0} < 20)) # what killed it, such as a lack of memory, may do so every time
  else
    ((status == 1)) && left=$(nodes_left) && (($(wc -l <<<"$left") < least)) && echo "Fewer than $least nodes are left."
  fi
}

out_of_time=false others=
# shellcheck disable=SC2317,SC2329  # the trap calls it
save_and_stop() {
  out_of_time=true
  echo "The time limit is near: saving and stopping."
  # srun hands it to each host's launcher, and the ranks agree on the step at which they stop.
  kill -USR1 "$step" ${others:+"$others"} 2>/dev/null || true
}

if [[ $elastic ]]; then start_elastic; else start_fixed; fi
trap save_and_stop USR1

# A trapped signal ends a wait early.
while kill -0 "$step" 2>/dev/null; do wait "$step" || true; done
status=0
wait "$step" || status=$?

# The other launchers get a moment to clean up. Their step never ends if a node is silent, or watches the first.
for _ in {1..30}; do
  if [[ $others ]] && kill -0 "$others" 2>/dev/null; then sleep 0.5 || true; fi
done

if { $out_of_time && ((status == 0)); } || { [[ $elastic ]] && deserves_new_nodes; }; then
  echo "Requeueing job $SLURM_JOB_ID."
  scontrol requeue "$SLURM_JOB_ID"
elif $out_of_time; then
  echo "error: the job did not stop cleanly, so it is not requeued. If it was still starting, raise --time." >&2
fi
exit "$status"

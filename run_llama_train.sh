#!/usr/bin/env bash
# Trains: ./run_llama_train.sh [--section.key value ...]
#
#   CONFIG_FILE    the job; default train_configs/debug_model.toml
#   NGPU           ranks on this host; default the number of GPUs, else 1
#   LOG_RANK       ranks that print, such as 0,1; default 0
#   MAX_RESTARTS   restarts after a rank has failed; default 0, and no limit with fault_tolerance.enable
#   NNODES, NODE_RANK, RDZV_ENDPOINT   for several hosts: their count, this one's index, and HOST:PORT of host 0
#                  NNODES=MIN:MAX makes the job elastic, and NODE_RANK optional
set -euo pipefail
# shellcheck source=scripts/setup.sh
source "$(dirname "${BASH_SOURCE[0]}")/scripts/setup.sh"
# shellcheck disable=SC2119
use_python

exec "$PYTHON" -m torchtitan train \
  ${NGPU:+"--ranks=$NGPU"} \
  ${MAX_RESTARTS:+"--max-restarts=$MAX_RESTARTS"} \
  ${NNODES:+"--nodes=$NNODES"} \
  ${NODE_RANK:+"--node-rank=$NODE_RANK"} \
  ${RDZV_ENDPOINT:+"--rendezvous=$RDZV_ENDPOINT"} \
  "--job.config_file=${CONFIG_FILE:-$ROOT/train_configs/debug_model.toml}" "$@"

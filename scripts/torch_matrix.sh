#!/usr/bin/env bash
# Runs the layouts on each torch that we admit: ./scripts/torch_matrix.sh [TORCH...] [-- pytest arguments].
# TORCH is oldest, pinned, newest or a version such as 2.12; the default is the first three. `-- --all` runs every
# layout. Each torch has an environment under TORCH_MATRIX_DIR, by default .venv-matrix.
set -euo pipefail
ROOT=$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)
home=$(realpath -m -- "${TORCH_MATRIX_DIR:-$ROOT/.venv-matrix}")
cd "$ROOT"
unset PYTHONPATH

versions=()
while (($#)) && [ "$1" != -- ]; do
  if [[ ! $1 =~ ^(oldest|pinned|newest|[0-9]+(\.[0-9]+){1,2})$ ]]; then
    echo "error: $1 should be oldest, pinned, newest or a version such as 2.12. Arguments for pytest follow --." >&2
    exit 2
  fi
  versions+=("$1")
  shift
done
(($# == 0)) || shift
((${#versions[@]})) || versions=(oldest pinned newest)

# uv links what the environments share, and removes what one should not have.
if ! uv=$(command -v uv); then
  uv=$home/uv/bin/uv
  [ -x "$uv" ] || { python3 -m venv "$home/uv" && "$home/uv/bin/pip" install --quiet uv; }
fi
scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT

# quietly_verify FLAG...: the installed command passes on 4 ranks, with nothing on its standard error.
quietly_verify() {
  local status=0
  (cd "$scratch" && "$environment/bin/torchtitan" verify --ranks 4 --job.device cpu "${small[@]}" "$@") \
    2>"$scratch/errors" || status=$?
  cat "$scratch/errors" >&2
  ((status == 0)) && [ ! -s "$scratch/errors" ]
}
small=(--model.n_layers 4 --training.seq_len 32 --training.local_batch_size 4)

# check TORCH [pytest arguments]. It is called as a condition, so `set -e` does not hold inside.
check() {
  local name=$1 wanted=(--requirements pyproject.toml) failed=0 schedule
  shift
  [ "$name" != oldest ] || name=$(sed -n 's/^ *"torch>=\(.*\)",$/\1/p' pyproject.toml)
  case $name in
    pinned) wanted+=(--constraints constraints.txt) ;;
    newest) wanted+=(--upgrade-package torch) ;;
    *) wanted+=("torch==$name.*") ;;
  esac
  environment=$home/torch-$name
  local install=("$uv" pip install --quiet --python "$environment/bin/python" "${wanted[@]}")
  [ -x "$environment/bin/python" ] || "$uv" venv --quiet --python python3 "$environment" || return
  # First as a user installs it, with no extra.
  "${install[@]}" --exact --reinstall-package torchtitan "$ROOT" || return
  found=$("$environment/bin/python" -c 'import importlib.metadata as m; print(m.version("torch"))') || return
  printf '\n## torch %s\n\n' "$found"
  quietly_verify --parallelism.tensor_parallel_degree 2 --parallelism.context_parallel_degree 2 || failed=1
  for schedule in InterleavedZeroBubble ZBVZeroBubble; do
    quietly_verify --parallelism.pipeline_parallel_degree 2 --parallelism.pipeline_parallel_schedule $schedule || failed=1
  done
  quietly_verify --bitwise --parallelism.pipeline_parallel_degree 2 --parallelism.pipeline_parallel_schedule LoopedBFS \
    --training.global_batch_size 8 --parallelism.pipeline_parallel_microbatches 2 || failed=1
  "${install[@]}" --extra float8 pytest hypothesis || return
  "$environment/bin/python" -m pytest tests/parallel/test_layouts.py tests/parallel/test_experts.py "$@" || failed=1
  return $failed
}

status=0 results=()
for version in "${versions[@]}"; do
  found="not installed" verdict=passed
  check "$version" "$@" || { verdict=failed status=1; }
  results+=("| $version | $found | $verdict |")
done
printf '%s\n' '' '| Asked for | torch | Result |' '|-|-|-|' "${results[@]}"
exit $status

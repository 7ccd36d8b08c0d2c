#!/usr/bin/env bash
# Runs the shipped jobs on PyTorch's CUDA build with no GPU: ./scripts/cuda_rehearsal.sh [--torch VERSION] [CASE ...]
# The first run installs about 6 GB into .venv-cuda. See scripts/rehearsal/README.md, or pass --help.
set -euo pipefail
ROOT=$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)
VENV=$ROOT/.venv-cuda
TORCH=2.14.1
EXTRAS=float8,eval

fail() {
  echo "error: $2" >&2
  exit "$1"
}

install() {
  local pip=("$VENV/bin/python" -m pip install --quiet --disable-pip-version-check)
  echo "Installing torch $TORCH and the dependencies into $VENV. This happens once, and takes a few minutes." >&2
  rm -f "$VENV/installed"
  [[ -x $VENV/bin/pip ]] || python3 -m venv "$VENV" || return
  { echo "torch==$TORCH" && grep -v '^torch==' "$ROOT/constraints.txt"; } >"$VENV/constraints.txt"
  "${pip[@]}" "torch==$TORCH" && "${pip[@]}" --constraint "$VENV/constraints.txt" --editable "${ROOT}[$EXTRAS]"
}

arguments=()
while (($#)); do
  case $1 in
    --torch=*) TORCH=${1#*=} ;;
    --torch) TORCH=${2:-} && { (($# == 1)) || shift; } ;;
    *) arguments+=("$1") ;;
  esac
  shift
done
[[ $TORCH =~ ^[0-9]+\.[0-9]+[0-9a-z.+]*$ ]] || fail 2 "--torch needs a version such as 2.14.1, not '$TORCH'."
[[ $(uname -s) == Linux ]] || fail 2 "The rehearsal needs Linux, for PyTorch's CUDA build."
python3 -c 'import sys; sys.exit(sys.version_info < (3, 11))' 2>/dev/null ||
  fail 2 "The rehearsal needs python3 to be Python 3.11 or later."

wanted="$TORCH $ROOT $EXTRAS $(cat "$ROOT/pyproject.toml" "$ROOT/constraints.txt" | cksum)"
if [[ $(cat "$VENV/installed" 2>/dev/null) != "$wanted" ]]; then
  install || fail 1 "Could not set up $VENV. It needs Python's venv module and a package index; see above."
  echo "$wanted" >"$VENV/installed"
fi
PYTHONPATH=$ROOT exec "$VENV/bin/python" -m scripts.rehearsal.main "${arguments[@]}"

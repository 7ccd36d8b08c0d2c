#!/usr/bin/env bash
# Proves this machine's GPUs: ./scripts/gpu_check.sh [FILE] [--wheels FOLDER] [--minutes N] [--only NAME...].
# The results go to FILE, by default outputs/gpu_check.txt, and to a JSON file beside it.
# See scripts/gpu_check/README.md, or pass --help.
set -euo pipefail
# shellcheck source=scripts/setup.sh
source "$(dirname "${BASH_SOURCE[0]}")/setup.sh"
if [[ " $* " =~ \ (--(make-)?wheels[\ =]|--help\ |-h\ ) ]]; then
  # No environment is made. The check adds what this Python lacks from the wheels.
  export PYTHONPATH="$ROOT${PYTHONPATH:+:$PYTHONPATH}"
  if ! PYTHON=$(command -v python3) || ! "$PYTHON" -c 'import sys; sys.exit(sys.version_info < (3, 11))'; then
    echo "error: torchtitan needs Python 3.11 or later as python3." >&2
    exit 2
  fi
else
  use_python dev
fi
exec "$PYTHON" -m scripts.gpu_check.main "$@"

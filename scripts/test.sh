#!/usr/bin/env bash
# Runs the quick tests: ./scripts/test.sh [--all] [--network] [pytest arguments]
#
#   --all       also the slow ones
#   --network   also those that install or download
#   -n 0        in one process, as a debugger needs
set -euo pipefail
# shellcheck source=scripts/setup.sh
source "$(dirname "${BASH_SOURCE[0]}")/setup.sh"
use_python dev
cd "$ROOT"
# Two files at a time, since most tests keep one core busy. Idle threads must then sleep, not spin.
export OMP_WAIT_POLICY=${OMP_WAIT_POLICY:-passive}
exec "$PYTHON" -m pytest -n 2 --dist loadfile "$@"

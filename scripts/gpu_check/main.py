"""Proves this machine's GPUs. Exits with 0 if every check passes, with 1 if not, and with 2 if none can start."""

import argparse
import contextlib
import datetime
import json
import math
import os
import signal
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import NoReturn

from scripts.gpu_check.checks import ROOT, Machine, checks_for
from scripts.gpu_check.runner import PASSED, run_checks, summary
from scripts.gpu_check.wheels import borrowing_environment, complete

_SECONDS_EACH = 420  # so that one hang leaves time for the other checks
_PROBE = """
import json, torch
cards = [torch.cuda.get_device_properties(index) for index in range(torch.cuda.device_count())]
print(json.dumps([torch.__version__, [(card.name, card.total_memory, [card.major, card.minor]) for card in cards]]))
"""


def _minutes(text: str) -> float:
    with contextlib.suppress(ValueError):
        if 0 < float(text) < math.inf:
            return float(text)
    raise argparse.ArgumentTypeError(f"{text!r} should be a number above 0")


def _parse() -> argparse.Namespace:
    parser = argparse.ArgumentParser("gpu_check.sh", description=__doc__, allow_abbrev=False)
    results = ROOT / "outputs" / "gpu_check.txt"
    parser.add_argument("file", nargs="?", type=Path, default=results, help="default: outputs/gpu_check.txt")
    parser.add_argument("--wheels", type=Path, metavar="FOLDER", help="use no network: take missing packages from here")
    parser.add_argument("--minutes", type=_minutes, default=30, help="for all the checks together; default: 30")
    parser.add_argument("--only", nargs="+", metavar="NAME", help="run only these checks")
    parser.add_argument("--list", action="store_true", help="name the checks that suit this machine, and run none")
    parser.add_argument("--cpu", action="store_true", help="try this script on CPU ranks, which proves no GPU")
    return parser.parse_args()


def _refuse(message: str) -> NoReturn:
    print(f"error: {message}", file=sys.stderr)
    raise SystemExit(2)


def find_machine(python: str, cpu: bool) -> Machine:
    """From another process, so that this one holds no memory on a GPU."""
    try:
        probe = subprocess.run([python, "-c", _PROBE], capture_output=True, text=True, timeout=_SECONDS_EACH)
    except subprocess.TimeoutExpired:
        _refuse(f"PyTorch did not list the GPUs within {_SECONDS_EACH} s. Check the driver with nvidia-smi.")
    if probe.returncode:
        _refuse(f"PyTorch cannot list the GPUs: {probe.stderr.strip().rpartition(chr(10))[2]}")
    version, cards = json.loads(probe.stdout.splitlines()[-1])
    if cpu:
        return Machine(f"CPU ranks with torch {version}: this run proves no GPU", 0)
    if not cards:
        _refuse(f"this check needs a GPU, and PyTorch {version} finds none. --cpu tries the script without one.")
    names, memories, capabilities = zip(*cards, strict=True)
    description = f"{len(cards)} x {', '.join(dict.fromkeys(names))} with torch {version}"
    return Machine(description, len(cards), min(memories), min(capabilities) >= [8, 9])


def _commit() -> str:
    with contextlib.suppress(OSError, subprocess.CalledProcessError):
        git = ["git", "rev-parse", "--short", "HEAD"]
        return subprocess.check_output(git, cwd=ROOT, text=True, stderr=subprocess.DEVNULL).strip()
    return "unknown"


def _offline_python(wheels: Path, scratch: Path) -> str:
    if not wheels.is_dir():
        _refuse(f"--wheels {wheels} is not a folder.")
    python = borrowing_environment(scratch / "environment")
    if reason := complete(python, wheels.resolve(), print):
        _refuse(f"{sys.executable} and {wheels} together lack a package. {reason}. Add its wheel to the folder.")
    return str(python)


def _check(arguments: argparse.Namespace, scratch: Path) -> bool:
    python = _offline_python(arguments.wheels, scratch) if arguments.wheels else sys.executable
    machine = find_machine(python, arguments.cpu)
    checks = checks_for(machine, scratch)
    names = [check.name for check in checks]
    if unknown := [name for name in arguments.only or () if name not in names]:
        _refuse(f"--only {unknown[0]} names no check of this machine. It has {', '.join(names)}.")
    checks = [check for check in checks if check.name in (arguments.only or names)]
    if arguments.list:
        print(*(f"{check.name:<18}{check.title}" for check in checks), sep="\n")
        return True
    try:
        arguments.file.parent.mkdir(parents=True, exist_ok=True)
        results = arguments.file.open("w")
    except OSError as error:
        _refuse(f"cannot write {arguments.file}: {error.strerror}.")

    def say(text: str) -> None:
        print(text, file=results, flush=True)
        with contextlib.suppress(OSError):  # the terminal may be gone
            print(text, flush=True)

    os.environ |= {"TORCHTITAN_SHARE_GPUS": "1", "HF_HUB_OFFLINE": "1"}
    with results:
        say(f"{machine.description}, {datetime.datetime.now(datetime.UTC):%F}, commit {_commit()}")
        outcomes = run_checks(checks, python, 60 * arguments.minutes, _SECONDS_EACH, say)
        say(f"{summary(outcomes)}\nThe results are in {arguments.file}.")
    return all(outcome.verdict == PASSED for outcome in outcomes)


def main() -> int:
    arguments = _parse()
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # a scheduler's time limit still gets the summary
    with tempfile.TemporaryDirectory(prefix="gpu_check-", ignore_cleanup_errors=True) as scratch:
        try:
            return 0 if _check(arguments, Path(scratch)) else 1
        except KeyboardInterrupt:
            return 1


if __name__ == "__main__":
    sys.exit(main())

"""Proves this machine's GPUs. Exits with 0 if every check has passed, with 1 if not, and with 2 if none can start."""

import argparse
import contextlib
import datetime
import hashlib
import json
import math
import os
import platform
import re
import signal
import subprocess
import sys
import tempfile
import time
from importlib import metadata
from pathlib import Path
from typing import NoReturn

from scripts.gpu_check.checks import ROOT, SECONDS_EACH, Check, Machine, checks_for
from scripts.gpu_check.results import PASSED, Results, ResultsError
from scripts.gpu_check.runner import run_checks
from scripts.gpu_check.wheels import PACKAGES, WheelError, add_missing, make_folder

_CODE = ("torchtitan", "scripts", "benchmarks", "train_configs", "tests")
_LIST_GPUS = """
import json, torch
cards = [torch.cuda.get_device_properties(index) for index in range(torch.cuda.device_count())]
cards = [(card.name, card.total_memory, [card.major, card.minor], str(card.uuid)) for card in cards]
print(json.dumps([torch.__version__, cards]))
"""


def _minutes(text: str) -> float:
    with contextlib.suppress(ValueError):
        if 0 < float(text) < math.inf:
            return float(text)
    raise argparse.ArgumentTypeError(f"{text!r} should be a number above 0")


def _python(text: str) -> str:
    if (match := re.fullmatch(r"3\.(\d+)(\.\d+)?", text)) and int(match[1]) >= 11:
        return text
    raise argparse.ArgumentTypeError(f"{text!r} should be a version from 3.11 on, such as 3.12")


def _parse() -> argparse.Namespace:
    parser = argparse.ArgumentParser("gpu_check.sh", description=__doc__, allow_abbrev=False)
    if any(word.partition("=")[0] == "--make-wheels" for word in sys.argv[1:]):
        parser.description = "Downloads what the checks need, apart from torch, for a machine with no network."
        parser.add_argument("--make-wheels", type=Path, metavar="FOLDER", required=True)
        parser.add_argument("--python", type=_python, metavar="VERSION", required=True, help="of that machine")
        parser.add_argument("--arch", choices=["x86_64", "aarch64"], default="x86_64", help="default: x86_64")
        return parser.parse_args()
    parser.epilog = "`--make-wheels FOLDER --python VERSION [--arch aarch64]` makes the folder for --wheels."
    results = ROOT / "outputs" / "gpu_check.txt"
    parser.add_argument("file", nargs="?", type=Path, default=results, help="default: outputs/gpu_check.txt")
    parser.add_argument("--wheels", type=Path, metavar="FOLDER", help="use no network: take missing packages from here")
    parser.add_argument("--minutes", type=_minutes, default=9.5, help="for this call; default: 9.5")
    parser.add_argument("--only", nargs="+", metavar="NAME", help="run these checks, even if they have passed")
    parser.add_argument("--restart", action="store_true", help="do not go on from the results of an earlier call")
    parser.add_argument("--list", action="store_true", help="name the checks that suit this machine, and run none")
    parser.add_argument("--cpu", action="store_true", help="try this script on CPU ranks, which proves no GPU")
    return parser.parse_args()


def _refuse(message: str) -> NoReturn:
    print(f"error: {message}", file=sys.stderr)
    raise SystemExit(2)


def find_machine(cpu: bool) -> Machine:
    """Inspects the machine from another process, so that this one holds no memory on a GPU."""
    try:
        probe = subprocess.run([sys.executable, "-c", _LIST_GPUS], capture_output=True, text=True, timeout=SECONDS_EACH)
    except subprocess.TimeoutExpired:
        _refuse(f"PyTorch did not list the GPUs within {SECONDS_EACH} s. Check the driver with nvidia-smi.")
    if probe.returncode:
        _refuse(f"PyTorch cannot list the GPUs: {probe.stderr.strip().rpartition(chr(10))[2]}")
    version, cards = json.loads(probe.stdout.splitlines()[-1])
    if cpu:
        return Machine(f"CPU ranks with torch {version}: this run proves no GPU", 0, identity=platform.node())
    if not cards:
        _refuse(f"this check needs a GPU, and PyTorch {version} finds none. --cpu tries the script without one.")
    names, memories, capabilities, serials = zip(*cards, strict=True)
    return Machine(
        f"{len(cards)} x {', '.join(dict.fromkeys(names))} with torch {version}",
        gpus=len(cards),
        memory=min(*memories, os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")),
        has_float8=min(capabilities) >= [8, 9],
        cores=len(os.sched_getaffinity(0)),
        identity=" ".join(serials),
    )


def _commit() -> str:
    with contextlib.suppress(OSError, subprocess.CalledProcessError):
        git = ["git", "rev-parse", "--short", "HEAD"]
        return subprocess.check_output(git, cwd=ROOT, text=True, stderr=subprocess.DEVNULL).strip()
    return "unknown"


def code_digest() -> str:
    """Hashes the source files themselves, since a copy of the tree has no commit, and an edit changes none."""
    digest = hashlib.sha256()
    for file in sorted(file for folder in _CODE for file in (ROOT / folder).rglob("*")):
        if file.is_file() and "__pycache__" not in file.parts:
            digest.update(bytes(file.relative_to(ROOT)) + hashlib.sha256(file.read_bytes()).digest())
    return digest.hexdigest()[:16]


def _versions(site: Path) -> dict[str, str | None]:
    found = {
        name: next(iter(metadata.distributions(name=name, path=[str(site), *sys.path])), None) for name in PACKAGES
    }
    return {"python": platform.python_version()} | {
        name: each.version if each else None for name, each in found.items()
    }


def _named(checks: list[Check], names: list[str]) -> list[Check]:
    """`parity` stands for every `parity-...` check."""

    def matches(check: Check, name: str) -> bool:
        return f"{check.name}-".startswith(f"{name}-")

    for name in names:
        if not any(matches(check, name) for check in checks):
            _refuse(f"--only {name} names no check of this machine. It has {', '.join(each.name for each in checks)}.")
    return [check for check in checks if any(matches(check, name) for name in names)]


def _check(arguments: argparse.Namespace, scratch: Path) -> bool:
    began, site, notes = time.monotonic(), scratch / "site", list[str]()
    if arguments.wheels:
        add_missing(arguments.wheels, site, notes.append)
        os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [str(site), os.environ.get("PYTHONPATH")]))
    machine = find_machine(arguments.cpu)
    checks = checks_for(machine, scratch)
    asked = _named(checks, arguments.only) if arguments.only else checks
    if arguments.list:
        print(*notes, *(f"{check.name:<24}{check.title}" for check in asked), sep="\n")
        return True

    setting = {"machine": [machine.description, machine.identity], "code": code_digest(), "packages": _versions(site)}
    results = Results(arguments.file, setting, checks, resume=not arguments.restart)
    results.say(f"{machine.description}, {datetime.datetime.now(datetime.UTC):%F %R}, commit {_commit()}")
    if results.changed:
        notes.append(f"note: the earlier results do not count, since this has changed: {', '.join(results.changed)}.")
    if passed := sum(results.verdict(check.name) == PASSED for check in checks):
        notes.append(f"{passed} of the {len(checks)} checks passed in an earlier call. --restart forgets that.")
    for note in notes:
        results.say(note)

    os.environ |= {"TORCHTITAN_SHARE_GPUS": "1", "HF_HUB_OFFLINE": "1", "PYTHONUNBUFFERED": "1"}
    with contextlib.suppress(KeyboardInterrupt):
        run_checks(asked if arguments.only else results.to_do(), machine, began, 60 * arguments.minutes, results)
    results.say(f"{results.summary(asked)}\nThe results are in {results.log} and {results.document}.\n")
    return all(results.verdict(check.name) == PASSED for check in asked)


def main() -> int:
    arguments = _parse()
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # a scheduler's time limit still gets the summary
    try:
        if "make_wheels" in arguments:
            wheels = make_folder(arguments.make_wheels, arguments.python, arguments.arch)
            size = sum(wheel.stat().st_size for wheel in wheels)
            print(f"{arguments.make_wheels} holds {len(wheels)} wheels, of {size / 1e6:.1f} MB.")
            return 0
        with tempfile.TemporaryDirectory(prefix="gpu_check-", ignore_cleanup_errors=True) as scratch:
            return 0 if _check(arguments, Path(scratch)) else 1
    except (WheelError, ResultsError) as error:
        _refuse(str(error))
    except KeyboardInterrupt:
        return 1


if __name__ == "__main__":
    sys.exit(main())

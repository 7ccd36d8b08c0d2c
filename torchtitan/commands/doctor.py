"""`torchtitan doctor`."""

import argparse
import contextlib
import dataclasses
import json
import sys

from torchtitan.commands.arguments import Parser, add_command, at_least
from torchtitan.config.loading import assumed_device, build_config, settings_for_fewest_ranks
from torchtitan.doctor.machine import examine, import_error
from torchtitan.runtime.machine import detect_device


def register(commands: "argparse._SubParsersAction[Parser]") -> None:
    parser = add_command(commands, "doctor", doctor)
    parser.add_argument("--ranks", type=at_least(1), help="on all nodes; default: the fewest that the degrees need")
    parser.add_argument("--json", action="store_true")


def doctor(arguments: argparse.Namespace) -> int:
    """Checks the install, the devices, a collective, and the job's files and room. Exits with 1 if it cannot run."""
    settings, ranks = settings_for_fewest_ranks(arguments.flags, arguments.ranks, _device)
    findings = []
    with contextlib.redirect_stdout(sys.stderr if arguments.json else sys.stdout):
        for finding in examine(build_config(settings), ranks):
            findings.append(finding)
            if not arguments.json:
                fix = f"\n{'':22}fix: {finding.fix}" if finding.fix else ""
                print(f"{finding.status:<8}{finding.check:<14}{finding.detail}{fix}", flush=True)
    ok = all(finding.status != "failed" for finding in findings)
    if arguments.json:
        print(json.dumps({"ok": ok, "checks": [dataclasses.asdict(finding) for finding in findings]}))
    return 0 if ok else 1


def _device(asked: str) -> str:
    return assumed_device(asked) if import_error("torch") else detect_device(asked)

"""The seconds that a sweep's trial spends outside its steps: `python -m benchmarks.sweep [flags of the job]`."""

import argparse
import json
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from torchtitan.observe.record import RunRecord


def seconds_outside_steps(folder: str, seeds: range, flags: list[str]) -> float:
    """Times the whole command, from its launch to its exit, and subtracts what its trials' records give as steps."""
    grid = f'--sweep.grid={{"debug.seed" = {list(seeds)}}}'
    command = [sys.executable, "-m", "torchtitan", "sweep", "--json", grid, f"--job.dump_folder={folder}", *flags]
    began = time.perf_counter()
    done = subprocess.run(command, capture_output=True, text=True)
    seconds = time.perf_counter() - began
    if done.returncode:
        sys.exit(done.stderr)
    records = (RunRecord(Path(trial["folder"])) for trial in json.loads(done.stdout)["trials"])
    return seconds - sum(record.last_row()["seconds"]["steps"] for record in records)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("--trials", type=int, choices=range(2, 1001), metavar="N", default=12)
    arguments, flags = parser.parse_known_args()
    flags = ["--training.steps=5", "--validation.enable", "--validation.steps=1", *flags]
    with tempfile.TemporaryDirectory() as folder:
        seconds_outside_steps(f"{folder}/warm-up", range(1), flags)  # it fills the caches of tokens and kernels
        one = seconds_outside_steps(f"{folder}/one", range(1), flags)
        many = seconds_outside_steps(f"{folder}/many", range(arguments.trials), flags)
    print(f"A sweep of {arguments.trials} trials spends {many / arguments.trials:.2f} s a trial outside its steps.")
    print(f"A sweep of one spends {one:.2f} s, and each further trial {(many - one) / (arguments.trials - 1):.2f} s.")


if __name__ == "__main__":
    main()

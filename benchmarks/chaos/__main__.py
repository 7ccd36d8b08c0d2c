"""Measures recovery from memory. Run it on an idle machine.

python -m benchmarks.chaos goodput [--minutes 15]   a rank is killed each minute, beside restarts from disk
python -m benchmarks.chaos restarts [--kills 10]    from a kill to the next new step, beside a cold start
python -m benchmarks.chaos cost [--windows 20]      of snapshots, when nothing fails
python -m benchmarks.chaos storm [--strikes 70]     random kills and freezes on each of three layouts
"""

import argparse
import sys
import tempfile
from pathlib import Path

from benchmarks.chaos import speed
from benchmarks.chaos.storm import LAYOUTS, weather


def _storms(layouts: list[str], strikes: int, folder: Path) -> bool:
    survived = True
    for layout in layouts:
        storm = weather(layout, strikes, folder / layout)
        print(
            f"{layout:<21}{storm.kills} kills and {storm.freezes} freezes, {storm.in_a_recovery} of them just after "
            f"another; at most {storm.most_redone} steps redone: {'bit-identical' if storm.identical else 'DIFFERENT'}",
            flush=True,
        )
        survived &= storm.identical
    return survived


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    commands = parser.add_subparsers(dest="command", required=True)
    goodput, restarts, cost, storm = map(commands.add_parser, ("goodput", "restarts", "cost", "storm"))
    goodput.add_argument("--minutes", type=int, default=15)
    goodput.add_argument("--disk-minutes", type=int, default=5)
    restarts.add_argument("--kills", type=int, default=10)
    cost.add_argument("--windows", type=int, default=20)
    storm.add_argument("--strikes", type=int, default=70)
    storm.add_argument("--layouts", nargs="+", choices=LAYOUTS, default=list(LAYOUTS))
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        if arguments.command == "goodput":
            return not speed.goodput(folder, arguments.minutes, arguments.disk_minutes)
        if arguments.command == "storm":
            return not _storms(arguments.layouts, arguments.strikes, folder)
        if arguments.command == "restarts":
            speed.restarts(folder, arguments.kills)
        else:
            speed.snapshot_cost(folder, arguments.windows)
    return 0


if __name__ == "__main__":
    sys.exit(main())

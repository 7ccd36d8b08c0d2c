"""`torchtitan report`."""

import argparse
import json
import math
from pathlib import Path
from typing import Any

from torchtitan.commands.arguments import Parser, add_command
from torchtitan.errors import InputError
from torchtitan.observe.record import LOG, RUN_INFO
from torchtitan.observe.report.analysis import find_spikes, held_out_labels
from torchtitan.observe.report.branches import with_parents
from torchtitan.observe.report.history import History, number, read_history
from torchtitan.storage.errors import reported_as
from torchtitan.storage.files import write_atomically
from torchtitan.storage.locations import user_path

_SIZES = ("parameters", "active_parameters", "flops_per_token")


def register(commands: "argparse._SubParsersAction[Parser]") -> None:
    parser = add_command(commands, "report", report, takes_flags=False)
    parser.add_argument("folders", nargs="+", metavar="DUMP_FOLDER")
    parser.add_argument("--output", metavar="FILE", help="default: report.html in the first folder")
    parser.add_argument("--overwrite", action="store_true", help="replace a file that is no report of these runs")
    parser.add_argument("--json", action="store_true")


def report(arguments: argparse.Namespace) -> int:
    """Writes one self-contained HTML page with the curves of the given runs, and of those that they branched from."""
    runs = [read_history(folder) for folder in arguments.folders]

    from torchtitan.observe.report.page import page

    output = user_path(arguments.output or runs[0].default_page)
    if output.suffix in (".jsonl", ".toml") or output.name in (LOG, RUN_INFO):
        raise InputError(f"--output {output} could overwrite a run's own file. Use a name that ends in .html.")
    with reported_as(InputError, f"Cannot write {output}", "Name another file with --output.", catching=OSError):
        if not arguments.overwrite:
            _check_replaceable(output, runs)
        write_atomically(output, page(with_parents(runs)).encode(errors="backslashreplace"))
    if arguments.json:
        summaries = [
            _summary(run) | {"held_out": labels} for run, labels in zip(runs, held_out_labels(runs), strict=True)
        ]
        print(json.dumps({"output": str(output), "runs": summaries}))
    else:
        print(f"Wrote {output}")
    return 0


def _check_replaceable(output: Path, runs: list[History]) -> None:
    from torchtitan.observe.report.page import run_fingerprint, runs_in

    if not (output.is_file() and output.stat().st_size):
        return
    reported = runs_in(output)
    if reported is None:
        lost = "a file that is no report"
    elif reported & set(map(run_fingerprint, runs)) or (
        not reported and output.resolve() == runs[0].default_page.resolve()
    ):
        return
    else:
        lost = "a report of other runs"
    raise InputError(f"{output} is {lost}. Name another file with --output, or add --overwrite to replace it.")


def _summary(run: History) -> dict[str, Any]:
    def curve(name: str) -> list[list[float]]:
        pairs = zip(run.series["step"], run.series[name], strict=True)
        return [[int(step), value] for step, value in pairs if not math.isnan(value)]

    loss = number(run.last_row.get("loss"))
    return {
        "folder": str(run.folder),
        "step": run.last_row["step"],
        "restarts": run.restarts,
        "loss": None if math.isnan(loss) else loss,
        "val_loss": run.latest("val_loss"),
        "scores": run.scores.latest(),
        "losses": curve("loss"),
        "val_losses": curve("val_loss"),
        **(run.info.model_dump(include={"run_id", "parent", *_SIZES}) if run.info else {}),
        "spikes": [spike._asdict() for spike in find_spikes(run)],
    }

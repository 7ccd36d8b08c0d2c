"""`torchtitan report`."""

import argparse
import json
import math
from typing import Any

from torchtitan.commands.arguments import Parser, add_command
from torchtitan.errors import InputError, RunError
from torchtitan.observe.outputs import is_wrong_path
from torchtitan.observe.report.history import History, number, read_history
from torchtitan.observe.report.spikes import find_spikes
from torchtitan.text_files import user_path


def register(commands: "argparse._SubParsersAction[Parser]") -> None:
    parser = add_command(commands, "report", report, takes_flags=False)
    parser.add_argument("folders", nargs="+", metavar="DUMP_FOLDER")
    parser.add_argument("--output", metavar="FILE", help="default: report.html in the first folder")
    parser.add_argument("--json", action="store_true")


def report(arguments: argparse.Namespace) -> int:
    """Writes one self-contained HTML page with the curves of the given runs."""
    runs = [read_history(folder) for folder in arguments.folders]

    from torchtitan.observe.report.page import page

    first = runs[0].folder
    output = user_path(arguments.output or (first if first.is_dir() else first.parent) / "report.html")
    if output.suffix in (".jsonl", ".toml"):
        raise InputError(f"--output {output} could overwrite a run's own file. Use a name that ends in .html.")
    html = page(runs)
    try:
        output.parent.mkdir(parents=True, exist_ok=True)
        output.write_text(html, encoding="utf-8", errors="backslashreplace")
    except OSError as error:
        kind = InputError if is_wrong_path(error) else RunError
        raise kind(f"Cannot write {output}: {error.strerror}. Name another file with --output.") from None
    if arguments.json:
        print(json.dumps({"output": str(output), "runs": [_summary(run) for run in runs]}))
    else:
        print(f"Wrote {output}")
    return 0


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
        "spikes": [spike._asdict() for spike in find_spikes(run)],
    }

"""`torchtitan fit`."""

import argparse
import importlib.util
import json
from pathlib import Path
from typing import TYPE_CHECKING

from torchtitan.commands.arguments import Parser, add_command
from torchtitan.errors import InputError
from torchtitan.storage.errors import reported_as
from torchtitan.storage.files import write_atomically
from torchtitan.storage.locations import user_path

if TYPE_CHECKING:
    from torchtitan.scaling.summary import Summary


def register(commands: "argparse._SubParsersAction[Parser]") -> None:
    parser = add_command(commands, "fit", fit, takes_flags=False)
    parser.add_argument("source", metavar="SOURCE", help="a sweep's folder, or a CSV with parameters, tokens and loss")
    parser.add_argument("--flops", type=_count, metavar="C", help="gives the best size and tokens for this budget")
    two = "with one of the other two, gives the loss to expect"
    parser.add_argument("--parameters", type=_count, metavar="N", help=two)
    parser.add_argument("--tokens", type=_count, metavar="D", help=two)
    parser.add_argument("--output", metavar="FILE", help="default: fit.svg in the sweep's folder, or else in ./outputs")
    parser.add_argument("--overwrite", action="store_true", help="replace a file that is no plot of a fit")
    parser.add_argument("--json", action="store_true")


def _count(text: str) -> float:
    from torchtitan.scaling.numbers import MAX_COUNT, MIN_COUNT, parse_number

    count = parse_number(text.replace("_", ""))
    if count is None or not MIN_COUNT <= count <= MAX_COUNT:
        raise argparse.ArgumentTypeError(
            f"{text!r} should be a number from {MIN_COUNT:g} to {MAX_COUNT:g}, such as 1.5e9 or 1.5B"
        )
    return count


def fit(arguments: argparse.Namespace) -> int:
    """Fits a scaling law to finished runs, and gives the best size and tokens for a budget."""
    from torchtitan.scaling.fit import fit_law
    from torchtitan.scaling.summary import summarize
    from torchtitan.scaling.table import read_runs
    from torchtitan.scaling.trials import read_trials

    flops, parameters, tokens = arguments.flops, arguments.parameters, arguments.tokens
    if not flops and bool(parameters) != bool(tokens):
        given, lacking = ("--parameters", "--tokens") if parameters else ("--tokens", "--parameters")
        raise InputError(f"{given} alone does not describe a run. Add {lacking} or --flops.")
    source = user_path(arguments.source)
    with reported_as(InputError, f"Cannot read {source}", catching=OSError):
        is_folder = source.is_dir()
    summary = summarize(fit_law(read_trials(source) if is_folder else read_runs(source)), flops, parameters, tokens)

    output = None
    if arguments.output or importlib.util.find_spec("matplotlib"):
        default = source / "fit.svg" if is_folder else Path("outputs", f"fit_{source.stem}.svg")
        output = user_path(arguments.output or default)
        _write_plot(summary, output, arguments.overwrite)
    if arguments.json:
        print(json.dumps(summary.as_json() | {"output": output and str(output)}))
    else:
        print(summary)
        print(f"Wrote {output}" if output else "The plot needs the report extra. Run `pip install matplotlib`.")
    return 0


def _write_plot(summary: "Summary", output: Path, overwrite: bool) -> None:
    from torchtitan.observe.report.charts import require_matplotlib
    from torchtitan.scaling.plot import is_plot, plot

    require_matplotlib("fit")
    if output.suffix.lower() != ".svg":
        raise InputError(f"--output {output} is written as SVG. Use a name that ends in .svg.")
    with reported_as(InputError, f"Cannot write {output}", "Name another file with --output.", catching=OSError):
        if not overwrite and output.is_file() and output.stat().st_size and not is_plot(output):
            raise InputError(
                f"{output} is no plot of a fit. Name another file with --output, or add --overwrite to replace it."
            )
        write_atomically(output, plot(summary).encode(), concurrent=True)

"""`torchtitan report`."""

import argparse
import json
import math
from collections.abc import Callable
from pathlib import Path
from typing import Any

from torchtitan.commands.arguments import Parser, add_command
from torchtitan.errors import InputError
from torchtitan.observe.record import LOG, METRICS, REPORT, RUN_INFO, RunRecord
from torchtitan.observe.report.analysis import find_spikes, held_out_labels
from torchtitan.observe.report.branches import with_parents
from torchtitan.observe.report.history import History, number, read_history
from torchtitan.observe.sweep_record import RESULT, SWEEP, is_sweep, read_sweep
from torchtitan.observe.sweep_results import Results
from torchtitan.storage.errors import reported_as
from torchtitan.storage.files import digest_of, write_atomically
from torchtitan.storage.locations import user_path

_ANY_SWEEP = digest_of("sweep")
_SIZES = ("parameters", "active_parameters", "flops_per_token")


def register(commands: "argparse._SubParsersAction[Parser]") -> None:
    parser = add_command(commands, "report", report, takes_flags=False)
    parser.add_argument("folders", nargs="+", metavar="DUMP_FOLDER")
    parser.add_argument("--output", metavar="FILE", help="default: report.html in the first folder")
    parser.add_argument("--overwrite", action="store_true", help="replace a file that is no report of these runs")
    parser.add_argument("--json", action="store_true")


def report(arguments: argparse.Namespace) -> int:
    """Writes one self-contained HTML page about a sweep, or with the curves of runs and those they branched from."""
    if sweeps := [folder for location in arguments.folders if (folder := _sweep_at(location))]:
        if len(arguments.folders) > 1:
            raise InputError(
                f"{sweeps[0]} holds a sweep. Name it alone, or name some of the runs in its trials folder."
            )
        return _report_sweep(sweeps[0], arguments)
    runs = [read_history(folder) for folder in arguments.folders]

    from torchtitan.observe.report.page import page, run_fingerprint

    default = runs[0].default_page
    output = user_path(arguments.output or default)
    _write(output, lambda: page(with_parents(runs)), set(map(run_fingerprint, runs)), default, arguments.overwrite)
    print(json.dumps({"output": str(output), "runs": _summaries(runs)}) if arguments.json else f"Wrote {output}")
    return 0


def _sweep_at(location: str) -> Path | None:
    """Returns the sweep's folder. If a run has used that folder too, the later one is meant, unless a file is named."""
    path = user_path(location)
    with reported_as(InputError, f"Cannot read {path}", catching=OSError):
        if path.name == SWEEP and path.is_file():
            return path.parent
        if not is_sweep(path):
            return None
        has_later_run = (path / METRICS).is_file() and (path / METRICS).stat().st_mtime > (path / SWEEP).stat().st_mtime
    return None if has_later_run else path


def _report_sweep(folder: Path, arguments: argparse.Namespace) -> int:
    from torchtitan.observe.report.sweep_page import sweep_page

    results, default = Results(read_sweep(folder)), folder / REPORT
    output, own = user_path(arguments.output or default), digest_of(folder.resolve())
    replaceable = {own, _ANY_SWEEP} if output.resolve() == default.resolve() else {own}  # the folder may have moved
    _write(output, lambda: sweep_page(results, [own, _ANY_SWEEP]), replaceable, default, arguments.overwrite)
    if arguments.json:
        runs = [read_history(str(trial.folder)) for trial in results.trials if RunRecord(trial.folder).last_row()]
        print(json.dumps({"output": str(output), "runs": _summaries(runs), **results.as_json()}))
    else:
        print(f"Wrote {output}")
    return 0


def _write(output: Path, page: Callable[[], str], marks: set[str], default: Path, overwrite: bool) -> None:
    """Writes the page. Without `overwrite`, it replaces only a report that has one of the marks."""
    if output.suffix in (".jsonl", ".toml") or output.name in (LOG, RUN_INFO, SWEEP, RESULT):
        raise InputError(f"--output {output} could overwrite a run's own file. Use a name that ends in .html.")
    with reported_as(InputError, f"Cannot write {output}", "Name another file with --output.", catching=OSError):
        if not overwrite:
            _check_replaceable(output, marks, default)
        write_atomically(output, page().encode(errors="backslashreplace"))


def _check_replaceable(output: Path, marks: set[str], default: Path) -> None:
    from torchtitan.observe.report.page import runs_in

    if not (output.is_file() and output.stat().st_size):
        return
    reported = runs_in(output)
    if reported is None:
        lost = "a file that is no report"
    elif reported & marks or (not reported and output.resolve() == default.resolve()):
        return
    else:
        lost = "a report of other runs"
    raise InputError(f"{output} is {lost}. Name another file with --output, or add --overwrite to replace it.")


def _summaries(runs: list[History]) -> list[dict[str, Any]]:
    return [_summary(run) | {"held_out": labels} for run, labels in zip(runs, held_out_labels(runs), strict=True)]


def _summary(run: History) -> dict[str, Any]:
    def curve(name: str) -> list[list[float]]:
        pairs = zip(run.series["step"], run.series[name], strict=True)
        return [[int(step), value] for step, value in pairs if not math.isnan(value)]

    loss, tokens = number(run.last_row.get("loss")), number(run.last_row.get("tokens"))
    return {
        "folder": str(run.folder),
        "step": run.last_row["step"],
        "settings": json.loads(json.dumps(run.settings, default=str)),  # TOML has dates too
        "tokens": None if math.isnan(tokens) else tokens,
        "flops": run.info.flops_per_token * tokens if run.info and not math.isnan(tokens) else None,
        "restarts": run.restarts,
        "loss": None if math.isnan(loss) else loss,
        "val_loss": run.latest("val_loss"),
        "scores": run.scores.latest(),
        "losses": curve("loss"),
        "val_losses": curve("val_loss"),
        **(run.info.model_dump(include={"run_id", "parent", *_SIZES}) if run.info else {}),
        "spikes": [spike._asdict() for spike in find_spikes(run)],
    }

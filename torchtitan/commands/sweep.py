"""`torchtitan sweep`."""

import argparse
import contextlib
import json
import os
import sys
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Any

import tomli

from torchtitan.commands.arguments import Parser, add_command, at_least
from torchtitan.config.files import SWEEP_KEYS, SweepTable
from torchtitan.config.flags import ORIGIN, parse_flags
from torchtitan.config.loading import assumed_device, build_config, layers_of, merge_layers
from torchtitan.config.sweep import read_grid
from torchtitan.errors import InputError, RunError, count_of
from torchtitan.launch.ranks import start_fork_server
from torchtitan.observe.sweep_record import TrialInfo, read_trial
from torchtitan.observe.sweep_results import Point, Results, listed, written
from torchtitan.runtime.environment import RankInfo
from torchtitan.runtime.machine import detect_device, gpu_count, raise_descriptor_limit

if TYPE_CHECKING:
    from torchtitan.sweep.trials import PlannedTrial, Sweep

_CELL_WIDTH = 40
_MOST_NOTES = 10


def register(commands: "argparse._SubParsersAction[Parser]") -> None:
    parser = add_command(commands, "sweep", sweep)
    parser.add_argument("--trial", type=at_least(0), metavar="I", help="run only this trial, counted from 0")
    parser.add_argument("--ranks", type=at_least(1), help="of each trial; default: the number of GPUs, else 1")
    parser.add_argument("--check", action="store_true", help="check and list the trials, and run none")
    for name in SWEEP_KEYS:
        parser.add_argument(f"--sweep.{name}", dest=name, type=_toml, metavar="TOML", help="replaces the file's")
    parser.add_argument("--json", action="store_true")


def _toml(text: str) -> Any:
    try:
        return tomli.loads(f"value = {text}")["value"]
    except (ValueError, RecursionError):
        raise argparse.ArgumentTypeError("it should be a TOML table or list on one line") from None


def sweep(arguments: argparse.Namespace) -> int:
    """Runs the trials of a file's [sweep] that have no result yet, and compares them."""
    given = {name: getattr(arguments, name) for name in SWEEP_KEYS}
    table = SweepTable({name: value for name, value in given.items() if value is not None}, ORIGIN)
    flags = parse_flags(arguments.flags)
    layers, place = layers_of(flags), _place_under_torchrun(arguments)
    read_grid(layers, flags, table)  # a wrong grid is refused before PyTorch loads
    if not (place or arguments.check):
        raise_descriptor_limit()
        os.environ.setdefault("TORCH_NCCL_ASYNC_ERROR_HANDLING", "1")  # as torchrun does
        start_fork_server(["torchtitan.launch.warm_up"])  # it imports while this process checks the trials

    from torchtitan.sweep.folder import checked_trials, write_best
    from torchtitan.sweep.trials import Sweep

    with contextlib.redirect_stdout(sys.stderr):  # a plugin may print
        settings = merge_layers(layers, flags, 1, assumed_device)
        device = build_config({key: settings[key] for key in settings.keys() & {"job.device"}}).job.device
        ranks = place.ranks if place else arguments.ranks or gpu_count(device) or 1
        whole = Sweep(arguments.flags, ranks, detect_device, table)
        if place:
            _run_under_torchrun(whole, arguments.trial, device)
            if place.rank:
                return 0
        trials = checked_trials(whole, arguments.trial)
        failures = {} if place else _run(whole, trials, arguments)
    results = Results([read_trial(whole.folder, trial.info) for trial in trials])
    best_file = None if arguments.check else write_best(whole)
    if arguments.json:
        files = {"folder": str(whole.folder), "best_file": best_file and str(best_file)}
        print(json.dumps(results.as_json() | files | {"failures": {at: str(each) for at, each in failures.items()}}))
    else:
        print("\n".join(_listing(results) if arguments.check else _comparison(results)))
        if best_file:
            print(f"A larger job's file can extend {best_file}. For plots, run `torchtitan report {whole.folder}`.")
    if failures:
        index, error = next(iter(failures.items()))
        kind = InputError if all(isinstance(each, InputError) for each in failures.values()) else RunError
        raise kind(
            f"{count_of(len(failures), 'trial')} failed, and will run again with the sweep. Trial {index}: {error}"
        )
    return 0


def _run(whole: "Sweep", trials: Sequence["PlannedTrial"], arguments: argparse.Namespace) -> dict[int, RunError]:
    from torchtitan.runtime.device import check_gpus
    from torchtitan.sweep.runner import Runner, say

    notes = {note: trial.info.index for trial in reversed(trials) for note in reversed(trial.notes)}
    for note, index in list(reversed(notes.items()))[:_MOST_NOTES]:
        say(f"note, as in trial {index}: {note}")
    if arguments.check:
        return {}
    check_gpus(trials[0].config.job.device, whole.ranks)
    runner = Runner(whole, shows_log=arguments.trial is not None)
    runner.run(trials)
    return runner.failures


def _place_under_torchrun(arguments: argparse.Namespace) -> RankInfo | None:
    if "WORLD_SIZE" not in os.environ or "RANK" not in os.environ:
        return None
    place = RankInfo.from_environment()
    if arguments.trial is None or arguments.check or arguments.ranks not in (None, place.ranks):
        raise InputError(
            "Under torchrun, a sweep runs one trial on its ranks. Give --trial, and no --ranks or --check."
        )
    return place


def _run_under_torchrun(whole: "Sweep", index: int, device: str) -> None:
    from torchtitan.runtime.console import stdout_errors_ignored
    from torchtitan.runtime.world import join_world
    from torchtitan.sweep.folder import checked_trials
    from torchtitan.sweep.trial import TrialJob, run_trial

    comm = whole.own_config(min(index, len(whole) - 1)).comm
    with stdout_errors_ignored(), join_world(device, comm) as world:
        with world.raise_on_all_ranks():  # one rank hashes the data for all
            planned = checked_trials(whole, index) if world.rank == 0 else []
        (trial,) = world.broadcast(planned)
        outcome = run_trial(world, TrialJob(trial.config, trial.info.steps, waits=True, shows_log=True))
    if outcome == "stopped":
        raise RunError(f"Trial {index} was stopped before its last step. Run it again to go on.")


def _listing(results: Results) -> Iterator[str]:
    keys = list(dict.fromkeys(key for trial in results.trials for key in trial.info.settings))
    rows = [
        [str(each.info.index), *_cells(each.info.settings, keys), *_sizes(each.info), each.status, each.info.name]
        for each in results.trials
    ]
    yield from _aligned([["trial", *keys, "parameters", "tokens", "status", "folder"], *rows])
    flops = sum(trial.info.flops for trial in results.trials if trial.result is None)
    yield f"{count_of(len(rows), 'trial')} checked. The unfinished ones take {flops:.3g} FLOPs."


def _comparison(results: Results) -> Iterator[str]:
    def row(point: Point) -> list[str]:
        trials = ",".join(str(trial.info.index) for trial in point.trials)
        bits = "" if point.bits_per_byte is None else f"{point.bits_per_byte:.4f}"
        return [
            trials,
            *_cells(point.settings, results.keys),
            *_sizes(point.trials[0].info),
            results.shown_loss(point),
            bits,
        ]

    head = ["trials", *results.keys, "parameters", "tokens", "loss", "bits/byte"]
    yield from _aligned([head, *map(row, results.ranked)])
    for point, _ in results.optima if len(results.trials) > 1 else ():
        title = "best" if point is results.best else "best of its kind"
        yield f"{title}: {results.shown_loss(point)} with {listed(point.settings) or 'the file as it is'}"
    yield from (f"note: {note}" for note in results.notes())


def _cells(settings: dict[str, Any], keys: Sequence[str]) -> list[str]:
    texts = (written(settings[key]) if key in settings else "-" for key in keys)
    texts = ("".join(letter if letter.isprintable() else "?" for letter in text) for text in texts)
    return [text if len(text) <= _CELL_WIDTH else f"...{text[3 - _CELL_WIDTH :]}" for text in texts]


def _sizes(info: TrialInfo) -> list[str]:
    return [f"{info.parameters:,}", f"{info.tokens:,}"]


def _aligned(rows: list[list[str]]) -> Iterator[str]:
    """Pads the cells, and leaves out a column that has only its heading."""
    columns = [column for column in zip(*rows, strict=True) if any(column[1:])]
    padded = [[cell.ljust(width) for cell in column] for column in columns for width in [max(map(len, column))]]
    return ("  ".join(row).rstrip() for row in zip(*padded, strict=True))

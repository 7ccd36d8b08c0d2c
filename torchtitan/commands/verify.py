"""`torchtitan verify`."""

import argparse
import contextlib
import dataclasses
import functools
import importlib.util
import json
import math
import sys
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, NamedTuple

from torchtitan.commands.arguments import Parser, add_command, at_least
from torchtitan.config.keys import fewest_ranks
from torchtitan.config.loading import load_config
from torchtitan.errors import InputError
from torchtitan.recipe.parametrization import parametrization_notes
from torchtitan.recipe.resolve import check_recipe
from torchtitan.runtime.machine import detect_device
from torchtitan.storage.errors import reported_as
from torchtitan.storage.files import write_atomically
from torchtitan.storage.locations import is_url, user_path
from torchtitan.tokenizer.loading import load_tokenizer
from torchtitan.verify.transfer.curves import TransferResult
from torchtitan.verify.transfer.plan import plan_transfer
from torchtitan.verify.trial import STEPS, VerifyTrial, plan_trial, smallest_layout, with_full_size_choices

if TYPE_CHECKING:
    from torchtitan.verify.comparison import Comparison, Trace

_Plant = Callable[["Trace"], dict[str, float]]  # chooses the error to plant, given the reference's trace


def register(commands: "argparse._SubParsersAction[Parser]") -> None:
    parser = add_command(commands, "verify", verify)
    parser.add_argument("--ranks", type=at_least(1), help="of the layout; required, except with --transfer")
    parser.add_argument(
        "--as-configured", action="store_true", help="keep the precision, attention back end, compile and float8"
    )
    parser.add_argument(
        "--bitwise",
        action="store_true",
        help="turn training.bitwise on, and compare bits with the smallest layout that has the same TP and CP degrees",
    )
    parser.add_argument(
        "--plant-error",
        type=_share,
        metavar="SHARE",
        help="make one gradient of the layout too large by this share, such as 0.002, to see the check fail",
    )
    parser.add_argument(
        "--transfer",
        action="store_true",
        help="check instead that a step does as much to the model at any width and depth, and plot that",
    )
    parser.add_argument("--json", action="store_true")


def _share(text: str) -> float:
    with contextlib.suppress(ValueError):
        if 0 < float(text) < math.inf:
            return float(text)
    raise argparse.ArgumentTypeError(f"{text!r} should be a number above 0, such as 0.002")


def verify(arguments: argparse.Namespace) -> int:
    """Compares a layout with one process, on the loss and every gradient and update. Exits with 1 on a mismatch."""
    if arguments.transfer:
        return _verify_transfer(arguments)
    if arguments.ranks is None:
        raise InputError("verify needs --ranks, the number of ranks of the layout, or else --transfer.")
    mode, ranks = ["--training.bitwise=true"] if arguments.bitwise else [], arguments.ranks
    config = load_config([*mode, *arguments.flags], ranks, detect_device)
    if arguments.bitwise and not config.training.bitwise:
        raise InputError("--bitwise contradicts training.bitwise = false. Keep one of them.")
    layout = check_recipe(config, ranks).layout
    vocab_size = config.model.vocab_size or load_tokenizer(config.model.tokenizer_path).vocab_size

    from torchtitan.runtime.device import has_gpus_for
    from torchtitan.verify.conversations import on_conversations, trains_on_conversations
    from torchtitan.verify.teacher import with_small_teacher

    device = config.job.device
    if device == "auto":
        device = "cuda" if has_gpus_for(ranks) else "cpu"
    config = with_full_size_choices(config, ranks, vocab_size, device == "cpu")
    trial = plan_trial(config, ranks, vocab_size, device == "cpu", arguments.as_configured or arguments.bitwise)
    if arguments.bitwise:
        trial = dataclasses.replace(trial, reference=smallest_layout(trial.layout))
    reference = check_recipe(trial.reference, fewest_ranks(trial.reference), read_checkpoint=False).layout
    say = functools.partial(print, file=sys.stderr if arguments.json else sys.stdout, flush=True)
    data = "conversations" if trains_on_conversations(config) else "tokens"
    how = ", bit for bit" if arguments.bitwise else ""
    say(f"Comparing {layout} with {reference}{how}: {STEPS} steps of synthetic {data} on {device}.")
    if trial.changes:
        say("Changed for this comparison:", *trial.changes, sep="\n  ")

    def plant(expected: "Trace") -> dict[str, float]:
        if not arguments.plant_error:
            return {}
        victim = list(expected.gradients)[len(expected.gradients) // 2]
        say(f"Planting an error of {arguments.plant_error:g} in the gradient of {victim}.")
        return {victim: arguments.plant_error}

    on_data = on_conversations if data == "conversations" else contextlib.nullcontext
    with with_small_teacher(trial) as taught, on_data(taught) as trial:
        found = (_compare_bits if arguments.bitwise else _compare_to_rounding)(trial, ranks, device, plant)
    if arguments.json:
        print(json.dumps(_document(found) | {"device": device, "data": data, "changes": trial.changes}))
    else:
        compiled = ", compiled," if found.trace.compiled else ""
        say(f"The layout ran in {found.trace.precision}{compiled} with {found.trace.kernels}.")
        say(found.table)
        if arguments.plant_error:
            say("The planted error was caught." if found.caught else "The planted error did not stand out.")
        if name := found.first_mismatch:
            say(f"MISMATCH: the first parameter that differs is {name}.")
        elif found.errors.routing and not found.errors.routing.holds(found.errors.limits.loss):
            say("MISMATCH: the routing or its balancing differs.")
        elif not found.ok:
            say("MISMATCH: the curves part.")
        else:
            agrees = f"has the bits of {reference}" if arguments.bitwise else "trains as one process does"
            say(f"OK: this layout {agrees}.")
    return 0 if found.ok else 1


def _verify_transfer(arguments: argparse.Namespace) -> int:
    for name in ("as_configured", "bitwise", "plant_error"):
        if getattr(arguments, name):
            raise InputError(f"--{name.replace('_', '-')} is for a layout, and --transfer runs none. Keep one of them.")
    config = load_config(arguments.flags, arguments.ranks or 1, detect_device)
    # No tokenizer or data is read, so a cluster's file can be checked anywhere.
    recipe = check_recipe(config, arguments.ranks or fewest_ranks(config))
    plan = plan_transfer(recipe)
    say = functools.partial(print, file=sys.stderr if arguments.json else sys.stdout, flush=True)
    say(f"Checking the {config.model.parametrization} parametrization under {config.optimizer.name}: {plan}.")
    for note in parametrization_notes(recipe.shape):
        say(f"note: {note}")

    from torchtitan.launch.ranks import run_ranks
    from torchtitan.verify.transfer.measure import measure_all

    result = TransferResult.of(plan, run_ranks(1, "cpu", measure_all, list(plan.jobs.values()))[0])
    output = _write_plot(result, config.job.dump_folder)
    if arguments.json:
        print(json.dumps(result.as_json() | {"growing": plan.growing, "output": output}))
    say(*result.lines(), sep="\n")
    say(f"Wrote {output}" if output else "The plot needs the report extra. Run `pip install matplotlib`.")
    if result.ok:
        say(f"OK: a step does as much at each {' and '.join(plan.axes)}.")
    else:
        advice = ' Set model.parametrization = "completep".' if recipe.shape.parametrization is None else ""
        say(f"MISMATCH: {result.faults[0]}.{advice}")
    return 0 if result.ok else 1


def _write_plot(result: TransferResult, dump_folder: str) -> str | None:
    if not importlib.util.find_spec("matplotlib"):
        return None
    from torchtitan.verify.transfer.plot import plot

    output = user_path("outputs" if is_url(dump_folder) else dump_folder) / "transfer.svg"
    with reported_as(InputError, f"Cannot write {output}", "Name another --job.dump_folder.", catching=OSError):
        write_atomically(output, plot(result).encode(), concurrent=True)
    return str(output)


class _Finding(NamedTuple):
    ok: bool
    first_mismatch: str | None
    worst: list[dict[str, Any]]
    caught: bool  # whether the planted error is what stands out
    table: str
    errors: "Comparison"
    trace: "Trace"  # of the layout's first rank


def _compare_to_rounding(trial: VerifyTrial, ranks: int, device: str, plant: _Plant) -> _Finding:
    from torchtitan.launch.ranks import run_ranks
    from torchtitan.verify.comparison import WORST, compare
    from torchtitan.verify.trace import trace

    (reference,) = run_ranks(1, device, trace, trial.reference)
    planted = plant(reference)
    traces = run_ranks(ranks, device, trace, trial.layout, planted, reference.routing)
    result = compare(reference, traces, traces[0].precision)
    worst = [each._asdict() | {"error": _finite(each.error)} for each in result.mismatches[:WORST]]
    caught = bool(worst) and worst[0]["name"] in planted
    return _Finding(result.ok, result.first_mismatch, worst, caught, str(result), result, traces[0])


def _compare_bits(trial: VerifyTrial, ranks: int, device: str, plant: _Plant) -> _Finding:
    from torchtitan.launch.ranks import run_ranks
    from torchtitan.verify.bits import compare_bits, trace_bits
    from torchtitan.verify.comparison import WORST

    reference = run_ranks(fewest_ranks(trial.reference), device, trace_bits, trial.reference)
    planted = plant(reference[0].trace)
    traces = run_ranks(ranks, device, trace_bits, trial.layout, planted)
    result = compare_bits(reference, traces)
    worst = [each._asdict() | {"measure": "bits"} for each in result.differing[:WORST]]
    caught = result.first_mismatch in planted
    return _Finding(result.ok, result.first_mismatch, worst, caught, str(result), result.errors, traces[0].trace)


def _document(found: _Finding) -> dict[str, Any]:
    measures = "loss", "grad", "grad_norm", "tensor", "scale", "update", "matrix_update"
    document = {
        "ok": found.ok,
        **{name: _finite(getattr(found.errors, name)) for name in (f"max_{measure}_error" for measure in measures)},
        "first_mismatch": found.first_mismatch,
        "worst": found.worst,
        "limits": {name: _finite(limit) for name, limit in found.errors.limits._asdict().items()},
        "precision": found.trace.precision,
        "kernels": found.trace.kernels,
    }
    if routing := found.errors.routing:
        document["routing"] = routing._asdict() | {"max_loss_error": _finite(routing.max_loss_error)}
    return document


def _finite(number: float) -> float | None:
    return number if math.isfinite(number) else None

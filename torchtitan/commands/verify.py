"""`torchtitan verify`."""

import argparse
import contextlib
import functools
import json
import math
import sys

from torchtitan.commands.arguments import Parser, add_command, at_least
from torchtitan.config.loading import load_config
from torchtitan.recipe.resolve import check_recipe
from torchtitan.runtime.machine import detect_device
from torchtitan.tokenizer.loading import load_tokenizer
from torchtitan.verify.trial import STEPS, plan_trial, with_full_size_choices


def register(commands: "argparse._SubParsersAction[Parser]") -> None:
    parser = add_command(commands, "verify", verify)
    parser.add_argument("--ranks", type=at_least(1), required=True)
    parser.add_argument(
        "--as-configured", action="store_true", help="keep the precision, attention back end, compile and float8"
    )
    parser.add_argument(
        "--plant-error",
        type=_share,
        metavar="SHARE",
        help="make one gradient of the layout too large by this share, such as 0.002, to see the check fail",
    )
    parser.add_argument("--json", action="store_true")


def _share(text: str) -> float:
    with contextlib.suppress(ValueError):
        if 0 < float(text) < math.inf:
            return float(text)
    raise argparse.ArgumentTypeError(f"{text!r} should be a number above 0, such as 0.002")


def verify(arguments: argparse.Namespace) -> int:
    """Compares a layout with one process, on the loss and every gradient and update. Exits with 1 on a mismatch."""
    config, ranks = load_config(arguments.flags, arguments.ranks, detect_device), arguments.ranks
    layout = check_recipe(config, ranks).layout
    vocab_size = config.model.vocab_size or load_tokenizer(config.model.tokenizer_path).vocab_size

    from torchtitan.launch.ranks import run_ranks
    from torchtitan.runtime.device import has_gpus_for
    from torchtitan.verify.comparison import WORST, compare
    from torchtitan.verify.conversations import on_conversations, trains_on_conversations
    from torchtitan.verify.trace import trace

    device = config.job.device
    if device == "auto":
        device = "cuda" if has_gpus_for(ranks) else "cpu"
    config = with_full_size_choices(config, ranks, vocab_size, device == "cpu")
    trial = plan_trial(config, ranks, vocab_size, device == "cpu", arguments.as_configured)
    say = functools.partial(print, file=sys.stderr if arguments.json else sys.stdout, flush=True)
    data = "conversations" if trains_on_conversations(config) else "tokens"
    say(f"Comparing {layout} with one process: {STEPS} steps of synthetic {data} on {device}.")
    if trial.changes:
        say("Changed for this comparison:", *trial.changes, sep="\n  ")
    with on_conversations(trial) if data == "conversations" else contextlib.nullcontext(trial) as trial:
        (reference,) = run_ranks(1, device, trace, trial.reference)
        planted = {}
        if arguments.plant_error:
            victim = list(reference.gradients)[len(reference.gradients) // 2]
            planted[victim] = arguments.plant_error
            say(f"Planting an error of {planted[victim]:g} in the gradient of {victim}.")
        traces = run_ranks(ranks, device, trace, trial.layout, planted, reference.routing)
    precision, kernels = traces[0].precision, traces[0].kernels
    result = compare(reference, traces, precision)

    if arguments.json:
        measures = "loss", "grad", "grad_norm", "tensor", "scale", "update", "matrix_update"
        names = [f"max_{measure}_error" for measure in measures]
        document = {
            "ok": result.ok,
            **{name: _finite(getattr(result, name)) for name in names},
            "first_mismatch": result.first_mismatch,
            "worst": [each._asdict() | {"error": _finite(each.error)} for each in result.mismatches[:WORST]],
            "limits": {name: _finite(limit) for name, limit in result.limits._asdict().items()},
            "device": device,
            "data": data,
            "precision": precision,
            "kernels": kernels,
            "changes": trial.changes,
        }
        if routing := result.routing:
            document["routing"] = routing._asdict() | {"max_loss_error": _finite(routing.max_loss_error)}
        print(json.dumps(document))
    else:
        compiled = ", compiled," if traces[0].compiled else ""
        say(f"The layout ran in {precision}{compiled} with {kernels}.")
        say(result)
        if planted:
            caught = bool(result.mismatches) and result.mismatches[0].name in planted
            say("The planted error was caught." if caught else "The planted error did not stand out.")
        if name := result.first_mismatch:
            say(f"MISMATCH: the first parameter that differs is {name}.")
        elif result.routing and not result.routing.holds(result.limits.loss):
            say("MISMATCH: the routing or its balancing differs.")
        else:
            say("OK: this layout trains as one process does." if result.ok else "MISMATCH: the curves part.")
    return 0 if result.ok else 1


def _finite(number: float) -> float | None:
    return number if math.isfinite(number) else None

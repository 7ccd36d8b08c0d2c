"""`torchtitan plan`."""

import argparse
import dataclasses
import json
import math
from typing import Any

from torchtitan.commands.arguments import Parser, add_command, at_least
from torchtitan.planning.approximations import EVEN_LOAD, load_for, with_vocabulary
from torchtitan.planning.devices import DEVICE_HELP, GIB
from torchtitan.planning.failures import Failures
from torchtitan.planning.search import MOST_RANKS, Candidate, Search

FORMAT_VERSION = 1
_HIGHEST_RATE = 1_000_000


def register(commands: "argparse._SubParsersAction[Parser]") -> None:
    parser = add_command(commands, "plan", plan)
    parser.add_argument("--ranks", type=at_least(1), required=True, help="on all nodes together")
    parser.add_argument("--device", required=True, help=DEVICE_HELP)
    parser.add_argument("--top", type=at_least(1), default=5, help="how many layouts to print; default 5")
    parser.add_argument(
        "--failure-rate",
        type=_failure_rate,
        metavar="R",
        help="failures per 1,000 ranks per day, such as Llama 3's 0.47; adds goodput, intervals and spares",
    )
    parser.add_argument("--json", action="store_true")


def _failure_rate(text: str) -> float:
    try:
        rate = float(text)
    except ValueError:
        rate = math.nan
    if not 0 <= rate <= _HIGHEST_RATE:
        raise argparse.ArgumentTypeError(f"{text!r} should be a number from 0 to {_HIGHEST_RATE}, such as 0.47")
    return abs(rate)  # not -0.0


def plan(arguments: argparse.Namespace) -> int:
    """Ranks the layouts that fit, at the job's global batch, and prints them as flags."""
    ranks = arguments.ranks
    config, device = load_for(arguments.flags, ranks, arguments.device)
    config, notes = with_vocabulary(config)
    if config.model.converters and not device.float8_tflops:
        notes.append(f"{device.name} has no float8, so bfloat16 stands in. Remove it from model.converters to train.")
    if config.parallelism.pipeline_parallel_layers_per_stage:
        notes.append(
            "Only pipelines that suit parallelism.pipeline_parallel_layers_per_stage were tried. Remove it to try all."
        )
    search = Search(config, ranks, device)
    if search.cost.is_sparse:
        notes.append(EVEN_LOAD)
    if config.phases:
        notes.append("Each layout runs every phase. Its memory is the largest phase's, and its speed the whole run's.")
    layouts = search.best(ranks, arguments.top)
    needed = None if layouts else search.fewest_ranks(above=ranks)
    training, rate = search.config.training, arguments.failure_rate
    failures = Failures(arguments.flags, layouts[0], device, rate) if layouts and rate is not None else None
    if arguments.json:
        job = {"device": device.name, "ranks": ranks, "global_batch_size": training.global_batch_size}
        found: dict[str, Any] = {"layouts": [_document(layout) for layout in layouts], "ranks_needed": needed}
        if rate is not None:
            found["failures"] = failures.document() if failures else None
        print(json.dumps({"format_version": FORMAT_VERSION, **job, **found, "notes": notes}))
        return 0
    active = f" ({search.cost.active_parameters:,} active)" if search.cost.is_sparse else ""
    print(
        f"{search.cost.parameters:,} parameters{active} on {ranks} x {device.name} ({device.capacity / GIB:,.1f} GiB): "
        f"{training.steps:,} steps of {training.global_batch_size} sequences of {training.seq_len} tokens"
        + (", which its phases change." if config.phases else ".")
    )
    for place, layout in enumerate(layouts, start=1):
        print(f"\n{place}. {_summary(layout)}\n   {' '.join(layout.flags)}")
    if failures:
        print(f"\n{failures}")
    if layouts:
        print("\nThe figures are estimates by formula. `torchtitan estimate` with those flags checks the memory.")
    elif needed:
        why = "" if needed > ranks else ": the batch, heads, sequence and layers do not divide among so many"
        print(f"No layout fits at this batch size{why}. On {needed} such ranks, one does.")
    elif device.is_cpu:
        print("No layout fits, and more ranks would only divide this machine's memory. Try a smaller job, or a GPU.")
    else:
        print(f"No layout fits, on up to {MOST_RANKS:,} such ranks. Try a shorter sequence or a larger device.")
    for note in notes:
        print(f"note: {note}")
    return 0


def _document(layout: Candidate) -> dict[str, Any]:
    return {
        "flags": layout.flags,
        "degrees": layout.recipe.layout.degrees(),
        "peak_memory_bytes": layout.peak,
        "tokens_per_second": layout.tokens_per_second,
        "step_seconds": dataclasses.asdict(layout.time),
        "seconds_to_finish": layout.seconds_to_finish,
    }


def _summary(layout: Candidate) -> str:
    time, recipe = layout.time, layout.recipe
    units = (("days", 86400), ("hours", 3600), ("minutes", 60), ("seconds", 1))
    unit, length = next((unit for unit in units if layout.seconds_to_finish >= 2 * unit[1]), units[-1])
    return (
        f"{recipe.layout}: {layout.seconds_to_finish / length:,.1f} {unit} to finish, {layout.peak / GIB:.1f} GiB\n"
        f"   {layout.tokens_per_second / recipe.layout.ranks:,.0f} tokens/s per rank; "
        f"{time.communication / time.total:.0%} of a step waits for transfers"
        + (f", {time.bubble / time.total:.0%} is bubble" if recipe.pipeline else "")
    )

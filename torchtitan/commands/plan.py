"""`torchtitan plan`."""

import argparse
import dataclasses
import json
import math
from typing import Any

from torchtitan.commands.arguments import Parser, add_command, at_least
from torchtitan.config.loading import load_config, named_device
from torchtitan.errors import shown
from torchtitan.formula.device import GIB, Device
from torchtitan.planning.approximations import EVEN_LOAD, load_config_and_device, with_vocabulary
from torchtitan.planning.assumptions import assumed_sizes
from torchtitan.planning.devices import DEVICE_HELP
from torchtitan.planning.failures import FailureReport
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
    config, device = load_config_and_device(arguments.flags, ranks, arguments.device)
    config, notes = with_vocabulary(config)
    assumed = assumed_sizes(config, arguments.flags, ranks)
    flags = [*arguments.flags, *assumed.flags]
    if assumed.flags:
        config, notes = with_vocabulary(load_config(flags, ranks, named_device(device.name)))
    if config.model.converters and not device.converted_tflops(config.model):
        kind = "float8" if config.model.uses_float8 else "MXFP8"
        notes.append(f"{device.name} has no {kind}, so bfloat16 stands in. Remove it from model.converters to train.")
    if config.parallelism.pipeline_parallel_layers_per_stage:
        notes.append(
            "Only pipelines that suit parallelism.pipeline_parallel_layers_per_stage were tried. Remove it to try all."
        )
    search = Search(config, ranks, device)
    if search.sparse_models:
        notes.append(EVEN_LOAD)
    if config.phases:
        notes.append("Each layout runs every phase. Its memory is the largest phase's, and its speed the whole run's.")
    if config.training.bitwise:
        settings, size = config.parallelism, config.training.bitwise_microbatch_size
        notes.append(
            f"With training.bitwise, all layouts keep the job's TP degree of {settings.tensor_parallel_degree}, CP "
            f"degree of {settings.context_parallel_degree} and microbatch of {size}, "
            "so they give the same bits. To compare others, set them and plan again."
        )
    notes += assumed.notes
    layouts = search.best(ranks, arguments.top)
    needed = None if layouts else search.fewest_ranks(above=ranks)
    training, rate = search.config.training, arguments.failure_rate
    failures = FailureReport(flags, layouts[0], device, rate) if layouts and rate is not None else None
    if arguments.json:
        job = {"device": device.name, "ranks": ranks, "global_batch_size": training.global_batch_size}
        job |= {"seq_len": training.seq_len, "steps": training.steps}
        documents = [_document(layout, device, assumed.flags) for layout in layouts]
        found: dict[str, Any] = {"layouts": documents, "ranks_needed": needed}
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
    if search.compile_reason:
        print(f'compile.enable = "auto" chose {shown(search.config.compile.enable)}, since {search.compile_reason}.')
    for place, layout in enumerate(layouts, start=1):
        print(f"\n{place}. {_summary(layout, device, search.config.compile.is_on)}")
        print("  ", *_flags(layout, assumed.flags))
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


def _flags(layout: Candidate, assumed: list[str]) -> list[str]:
    return list(dict.fromkeys([*layout.flags, *assumed]))


def _document(layout: Candidate, device: Device, assumed: list[str]) -> dict[str, Any]:
    return {
        "flags": _flags(layout, assumed),
        "compiled": layout.recipe.config.compile.is_on,
        "degrees": layout.recipe.layout.degrees(),
        "peak_memory_bytes": layout.peak,
        "tokens_per_second": layout.tokens_per_second,
        "mfu": layout.mfu(device),
        "step_seconds": dataclasses.asdict(layout.time),
        "blank_share": layout.recipe.batch.blank_share,
        "seconds_to_finish": layout.seconds_to_finish,
        "gpu_hours": layout.gpu_hours,
    }


def _summary(layout: Candidate, device: Device, others_compile: bool) -> str:
    time, recipe = layout.time, layout.recipe
    units = (("days", 86400), ("hours", 3600), ("minutes", 60), ("seconds", 1))
    unit, length = next((unit for unit in units if layout.seconds_to_finish >= 2 * unit[1]), units[-1])
    totals = [f"{layout.seconds_to_finish / length:,.1f} {unit} to finish"]
    if not device.is_cpu:
        totals.append(f"{layout.gpu_hours:,.{0 if layout.gpu_hours >= 10 else 2}f} GPU-hours")
    totals.append(f"{layout.peak / GIB:.1f} GiB")
    speed = f"{layout.tokens_per_second / recipe.layout.ranks:,.0f} tokens/s per rank, {layout.mfu(device):.1%} MFU"
    losses = [f"{time.communication / time.total:.0%} of a step is lost to transfers"]
    if time.host >= 0.005 * time.total:
        losses.append(f"{time.host / time.total:.0%} waits for the host")
    if recipe.pipeline:
        losses.append(f"{time.bubble / time.total:.0%} is bubble")
    if recipe.batch.blank_share:
        losses.append(f"{recipe.batch.blank_share:.1%} of the sequences are blank")
    lines = [f"{recipe.layout}: {', '.join(totals)}", f"{speed}; {', '.join(losses)}"]
    if others_compile and not recipe.config.compile.is_on:
        lines.append('compile.enable = "auto" leaves this one eager, so that its schedule can split the backward pass')
    return "\n   ".join(lines)

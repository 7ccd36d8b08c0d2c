"""Finds the worst rank of a layout by dry runs, and reports its memory and traffic."""

import dataclasses
import multiprocessing
import sys
from concurrent.futures import ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from dataclasses import dataclass
from typing import Any

from torchtitan.config.keys import replace
from torchtitan.config.plugins import import_plugins
from torchtitan.config.schema import Config
from torchtitan.errors import RunError
from torchtitan.formula.auto import resolve_auto
from torchtitan.formula.device import GIB, Device
from torchtitan.formula.footprint import Footprint
from torchtitan.formula.memory_model import worst_footprint
from torchtitan.formula.work import candidate_worst_ranks
from torchtitan.planning.approximations import in_eager_mode, with_even_load, with_vocabulary
from torchtitan.planning.snapshots import node_bytes
from torchtitan.recipe.resolve import Recipe, check_recipe
from torchtitan.recipe.schedule import WITHOUT_TIMELINE
from torchtitan.recipe.summary import describe
from torchtitan.runtime.machine import usable_cores
from torchtitan.runtime.processes import die_with_parent

FORMAT_VERSION = 1


@dataclass(frozen=True)
class Estimate:
    recipe: Recipe
    device: Device
    footprints: list[Footprint]  # of the ranks that were run
    notes: list[str]
    snapshot_bytes: int = 0  # in the host memory of the worst node

    @property
    def worst(self) -> Footprint:
        return max(self.footprints, key=lambda footprint: footprint.peak(self.device))

    def document(self) -> dict[str, Any]:
        worst, device, config = self.worst, self.device, self.recipe.config
        return {
            "format_version": FORMAT_VERSION,
            "device": device.name,
            "ranks": self.recipe.layout.ranks,
            "fits": worst.fits(device),
            "peak_memory_bytes": worst.peak(device),
            "capacity_bytes": device.capacity,
            "worst_rank": worst.rank,
            "memory_bytes": worst.memory | {"overhead": worst.overhead(device)},
            "offloaded_bytes": worst.host_memory,
            "snapshot_bytes_per_node": self.snapshot_bytes,
            "ranks_per_node": device.ranks_each(self.recipe.layout.ranks),
            "sent_bytes_per_step": worst.traffic,
            "peak_memory_bytes_by_rank": {str(other.rank): other.peak(device) for other in self.footprints},
            "compiled": config.compile.is_on,
            "activation_checkpoint": config.activation_checkpoint.model_dump(include={"mode", "selective_ac_option"}),
            "auto_reasons": dict(self.recipe.reasons),
            "notes": self.notes,
        }

    def __str__(self) -> str:
        worst, device = self.worst, self.device

        def row(name: str, size: int) -> str:
            return f"  {name:<14}{size / GIB:10,.2f} GiB"

        lines = [f"{name:<9}{text}" for name, text in describe(self.recipe).items()]
        lines += ["", f"Estimated memory of rank {worst.rank}, the worst, at its peak:"]
        lines += [row(kind, size) for kind, size in worst.memory.items()]
        lines += [row("overhead", worst.overhead(device)), row("peak", worst.peak(device))]
        if worst.host_memory:
            lines.append(row("host memory", worst.host_memory))
        if self.snapshot_bytes:
            each = device.ranks_each(self.recipe.layout.ranks)
            lines += ["", f"Host memory of the worst node, with {each} rank{'s' if each > 1 else ''} on each:"]
            lines.append(row("snapshots", self.snapshot_bytes))
        if moved := [name for name, sent in worst.traffic.items() if sent]:
            lines += ["", "Sent by that rank in a step:", *(row(name, worst.traffic[name]) for name in moved)]
        room = f"the {device.capacity / GIB:,.1f} GiB of " + ("a rank here" if device.is_cpu else f"one {device.name}")
        verdict = f"It fits in {room}." if worst.fits(device) else f"It does not fit in {room}. Try `torchtitan plan`."
        return "\n".join([*lines, "", verdict, *(f"note: {note}" for note in self.notes)])


def estimate(config: Config, ranks: int, device: Device) -> Estimate:
    config, assumed = with_vocabulary(config)
    written = resolve_auto(check_recipe(config, ranks), device)
    config = written.config
    snapshots = node_bytes(written, device.ranks_each(ranks)) if config.fault_tolerance.enable else 0
    if config.phases:
        phases = written.reached_phases
        index = max(range(len(phases)), key=lambda at: worst_footprint(phases[at], device).peak(device))
        config = replace(phases[index].config, WITHOUT_TIMELINE)
        assumed.append(
            f"This is the largest phase, which starts at step {written.timeline.phases[index].first_step:,}."
        )
    compiled = config.compile.covers_blocks
    config, omitted = in_eager_mode(config)
    if written.has_experts:
        config, even = with_even_load(config)
        omitted += even
    recipe = dataclasses.replace(check_recipe(config, ranks), reasons=written.reasons)
    chosen = [index * ranks // recipe.layout.pp for index in candidate_worst_ranks(recipe)]
    context: Any = multiprocessing.get_context("forkserver" if sys.platform == "linux" else "spawn")
    context.set_forkserver_preload(["torch._dynamo", "torchtitan.planning.dry_run.step"])
    workers = 1 if config.memory_estimation.disable_fake_mode else usable_cores()
    with ProcessPoolExecutor(workers, context, die_with_parent, max_tasks_per_child=1) as pool:
        runs = [pool.submit(_dry_run, config, ranks, rank, device, compiled) for rank in chosen]
        try:
            return Estimate(recipe, device, [run.result() for run in runs], assumed + omitted, snapshots)
        except BrokenProcessPool:
            raise RunError("The dry run was killed, most likely for want of memory on this machine.") from None


def _dry_run(config: Config, ranks: int, rank: int, device: Device, compiled: bool) -> Footprint:
    # torch loads in the workers alone.
    from torchtitan.planning.dry_run.step import dry_run
    from torchtitan.training.out_of_memory import is_out_of_memory

    import_plugins(config.job.plugins)  # a family's shape cannot be sent before its plugin is here
    try:
        return dry_run(check_recipe(config, ranks), rank, device, compiled)
    except (MemoryError, RuntimeError) as error:
        if config.memory_estimation.disable_fake_mode and is_out_of_memory(error):
            raise RunError(
                "This machine cannot hold the tensors. Turn memory_estimation.disable_fake_mode off."
            ) from None
        raise

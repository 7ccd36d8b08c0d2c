"""Makes a job's `auto` choices on all its ranks at once, and takes back one that fails in the first step."""

import contextlib
from collections.abc import Iterator, Mapping
from typing import Any

from torchtitan.config.support import changed_keys
from torchtitan.errors import StartAgain
from torchtitan.formula.auto import COMPILE, MODE, OPTION, resolve_auto
from torchtitan.formula.device import local_memory
from torchtitan.log import logger
from torchtitan.parallel.compat import compiler_failure
from torchtitan.parallel.compile import toolchain_fault
from torchtitan.progress import task
from torchtitan.recipe.resolve import Recipe, can_recompute
from torchtitan.runtime.world import World
from torchtitan.training.out_of_memory import failed_allocation


def choose_on_all_ranks(recipe: Recipe, world: World, recorded: Mapping[str, Any] | None) -> Recipe:
    """Resolves every `auto`. The rank with the least memory decides for all, as does any that cannot compile."""
    if "auto" not in (recipe.config.compile.enable, recipe.config.activation_checkpoint.mode):
        return recipe
    if recipe.config.activation_checkpoint.mode == "auto" and OPTION in changed_keys(recipe.config):
        logger.warning(f'note: {OPTION}: no effect, since {MODE} = "auto" chooses that too.')
    own = local_memory(world.device.type == "cpu", world.place.local_ranks)
    memory = world.control.all_reduce(own, lambda devices: min(devices, key=lambda device: device.capacity))
    chosen = resolve_auto(recipe, memory, recorded)
    if COMPILE in chosen.reasons and chosen.config.compile.is_on:
        with task("compiling"):
            own_fault = toolchain_fault(chosen.config.compile, world.device)
            fault = world.control.all_reduce(own_fault, lambda faults: next(filter(None, faults), None))
        if fault:
            return resolve_auto(recipe, memory, recorded, fault)
    return chosen


@contextlib.contextmanager
def falling_back(recipe: Recipe) -> Iterator[None]:
    """Raises `StartAgain` if the block fails for a choice that `auto` made. The block must finish no step."""
    config = recipe.config
    try:
        yield
    except (MemoryError, RuntimeError) as error:
        mode = config.activation_checkpoint.mode
        if failed_allocation(error):
            # There is one more try, and the formula has just proved wrong by an unknown amount.
            if MODE in recipe.reasons and mode != "full" and can_recompute(config, recipe.shape):
                reason = f'The first step ran out of memory, with {MODE} = "{mode}" as "auto" chose.'
                raise StartAgain(reason, {MODE: "full"}) from None
        elif COMPILE in recipe.reasons and config.compile.is_on and (cause := compiler_failure(error)):
            raise StartAgain(f"The model cannot be compiled here: {cause}.", {COMPILE: False}) from None
        raise

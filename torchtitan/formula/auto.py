"""Resolves `compile.enable = "auto"` and `activation_checkpoint.mode = "auto"`, and says why it chose as it did."""

import dataclasses
from collections.abc import Mapping
from typing import Any, NamedTuple

from torchtitan.config.keys import KEYS, replace
from torchtitan.config.schema import Config
from torchtitan.errors import InputError, shown
from torchtitan.formula.device import GIB, DeviceMemory
from torchtitan.formula.memory_model import worst_footprint
from torchtitan.recipe.checks import check_keys
from torchtitan.recipe.resolve import Recipe, can_recompute

COMPILE, MODE, OPTION = "compile.enable", "activation_checkpoint.mode", "activation_checkpoint.selective_ac_option"
COMPONENTS = "compile.components"
# The share of a rank's memory that stays free. On a GPU it covers the formula's error and an uneven load on the
# experts. A CPU's memory also holds the system and the user's other programs.
GPU_MARGIN, CPU_MARGIN = 0.1, 0.25
# From the least recomputation to the most. `op` repeats under half of the matmuls, and no attention.
_RECOMPUTATIONS: tuple[dict[str, Any], ...] = (
    {MODE: "none"},
    {MODE: "selective", OPTION: "8"},
    {MODE: "selective", OPTION: "4"},
    {MODE: "selective", OPTION: "op"},
    {MODE: "selective", OPTION: "2"},
    {MODE: "full"},
)
# A resume that changes one of these needs another amount of memory, so it chooses again.
_LAYOUT = (
    *("parallelism.", "job.device", "phases", "model.converters", "optimizer.name", "optimizer.groups"),
    *("training.local_batch_size", "training.global_batch_size", "training.seq_len", "training.enable_cpu_offload"),
    *("training.mixed_precision_param", "training.ema_decay", "debug.reference_kernels"),
)
_RECORDED = "the checkpoint was trained so on this layout"


class _Choice(NamedTuple):
    settings: Mapping[str, Any]
    reason: str


def resolve_auto(
    recipe: Recipe, device: DeviceMemory, recorded: Mapping[str, Any] | None = None, compiler_fault: str | None = None
) -> Recipe:
    """Returns the recipe with neither key left at `auto`, and with the reason for each choice in `reasons`.

    `recorded` has the settings of the checkpoint that the job resumes. `compiler_fault` says why nothing can be
    compiled here. The result depends on the arguments alone, so all ranks agree if those do.
    """
    kept = recorded if recorded and _has_same_layout(recipe, device, recorded) else {}
    if recipe.config.compile.enable == "auto":
        recipe = _applied(recipe, COMPILE, _choose_compile(recipe, device, kept, compiler_fault))
        if fault := _contradiction(recipe.config):  # another setting needs the compiler
            chosen = shown(recipe.config.compile.enable)
            raise InputError(f'compile.enable = "auto" chose {chosen}, since {recipe.reasons[COMPILE]}. But {fault}')
    if recipe.config.activation_checkpoint.mode == "auto":
        recipe = _applied(recipe, MODE, _choose_recomputation(recipe, device, kept))
    return recipe


def _applied(recipe: Recipe, key: str, choice: _Choice) -> Recipe:
    settings = {OPTION: KEYS[OPTION].default, **choice.settings} if key == MODE else choice.settings
    return dataclasses.replace(_with(recipe, settings), reasons={**recipe.reasons, key: choice.reason})


def _with(recipe: Recipe, settings: Mapping[str, Any]) -> Recipe:
    return dataclasses.replace(recipe, config=replace(recipe.config, settings))


def _contradiction(config: Config) -> str | None:
    try:
        check_keys(config)
    except InputError as error:
        return str(error)
    return None


def _has_same_layout(recipe: Recipe, device: DeviceMemory, recorded: Mapping[str, Any]) -> bool:
    now = recipe.settings_on("cpu" if device.is_cpu else "cuda")
    if bool(recorded.get("distillation.teacher")) != bool(now["distillation.teacher"]):
        return False
    # A checkpoint of an earlier release may lack a key, or may have left its value open.
    known = {name: value for name, value in recorded.items() if name in now and value not in (-1, "auto")}
    return all(value == now[name] for name, value in known.items() if name.startswith(_LAYOUT))


def _choose_compile(recipe: Recipe, device: DeviceMemory, kept: Mapping[str, Any], fault: str | None) -> _Choice:
    config = recipe.config

    def eager(reason: str) -> _Choice:
        return _Choice({COMPILE: False}, reason)

    if config.model.dropout and not recipe.description.is_built_in:
        return eager("the compiler may draw other dropout masks for a plugin's own module")
    if fault:
        return eager(f"the compiler does not work here: {fault}")
    if fault := _contradiction(replace(config, {COMPILE: True})):
        return eager(fault.partition(". ")[0])
    if config.training.bitwise and not (device.is_cpu or config.debug.reference_kernels):
        # So the bits follow neither the layout, nor whether the compiler works on this machine.
        reason = "it fuses the exact sums of training.bitwise. Nothing else is compiled, as that would change the bits"
        return _Choice({COMPILE: True, COMPONENTS: []}, reason)
    if isinstance(kept.get(COMPILE), bool) and not config.training.bitwise:
        return _Choice({COMPILE: kept[COMPILE]}, _RECORDED)
    if device.is_cpu:
        return eager("a CPU's kernels are fused already")
    if config.debug.reference_kernels:
        return eager("debug.reference_kernels turns every fast path off")
    if recipe.description.may_draw_random_numbers:
        return eager("a plugin's own module may draw random numbers, and the compiler would draw others")
    if _splits_backward_if_eager(recipe, device):
        return eager(f"compiled blocks would bring back the bubble of {config.parallelism.pipeline_parallel_schedule}")
    return _Choice({COMPILE: True}, "it fuses a GPU's pointwise work")


def _splits_backward_if_eager(recipe: Recipe, device: DeviceMemory) -> bool:
    if not (recipe.pipeline and recipe.pipeline.splits_backward):
        return False
    eager = _with(recipe, {COMPILE: False})
    return not _contradiction(eager.config) and resolve_auto(eager, device).split_backward


def _choose_recomputation(recipe: Recipe, device: DeviceMemory, kept: Mapping[str, Any]) -> _Choice:
    if not can_recompute(recipe.config, recipe.shape):
        return _Choice({MODE: "none"}, "preserve_rng_state = false would recompute other dropout masks")
    if kept.get(MODE) in ("none", "selective", "full") and kept.get(COMPILE) == recipe.config.compile.enable:
        names = (MODE, OPTION) if kept[MODE] == "selective" else (MODE,)
        settings = {name: kept[name] for name in names}
        # A checkpoint does not say which GPU it came from, so a smaller one shows only in that the job cannot fit.
        if device.is_cpu or _peak(recipe, settings, device) <= device.capacity:
            return _Choice(settings, _RECORDED)
    share = 1 - (CPU_MARGIN if device.is_cpu else GPU_MARGIN)
    limit = f"{share:.0%} of a rank's {device.capacity / GIB:,.1f} GiB"
    for settings in _RECOMPUTATIONS:
        peak = _peak(recipe, settings, device)
        if peak <= share * device.capacity:
            return _Choice(settings, f"it recomputes the least that fits: {peak / GIB:,.1f} GiB, within {limit}")
    return _Choice({MODE: "full"}, f"even so the job needs {peak / GIB:,.1f} GiB, more than {limit}")


def _peak(recipe: Recipe, settings: Mapping[str, Any], device: DeviceMemory) -> int:
    return max(worst_footprint(phase, device).peak(device) for phase in _with(recipe, settings).phases)

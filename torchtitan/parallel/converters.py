"""Checks the filter of float8 or MXFP8 against the whole model, which only all ranks together know."""

from torch import nn

from torchtitan.config.quantize import MX_KEYS, MxLinear
from torchtitan.config.schema import Config
from torchtitan.errors import InputError
from torchtitan.parallel.float8 import _KEYS, _LARGE_ONLY, float8_linears
from torchtitan.parallel.mx import mx_linears
from torchtitan.runtime.log import logger
from torchtitan.runtime.world import World


def check_filter(config: Config, stages: list[nn.Module], world: World) -> None:
    if config.model.uses_mx:
        # The default names the head, which another family may call otherwise.
        keys, kind, count = MX_KEYS, "MXFP8", sum(len(mx_linears(stage)) for stage in stages)
        parts = [part for part in config.quantize.linear.mx.filter_fqns if part not in MxLinear().filter_fqns]
    else:
        keys, kind, count = _KEYS, "float8", sum(len(float8_linears(stage)) for stage in stages)
        parts = [part for part in config.quantize.linear.float8.filter_fqns if part != _LARGE_ONLY]
    if not world.sum([count])[0]:
        raise InputError(
            f"{keys}.filter_fqns leaves no linear to compute in {kind}. Shorten it, or empty model.converters."
        )
    modules = world.merge(dict.fromkeys(name for stage in stages for name, _ in stage.named_modules()))
    for part in parts:
        if not any(part in name for name in modules):
            logger.warning(f"note: {part!r} in {keys}.filter_fqns matches no module.")

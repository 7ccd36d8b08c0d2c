"""How much of the optimizer's state `[[optimizer.groups]]` keeps in host memory."""

import functools
import statistics
from typing import NamedTuple

from torchtitan.config.optimizer import OptimizerGroup
from torchtitan.models.shape import ModelShape


class Offloaded(NamedTuple):
    """Shares of each part's weights."""

    embedding: float = 0.0
    mean_block: float = 0.0
    least_block: float = 0.0
    head: float = 0.0


@functools.cache
def offloaded_shares(groups: tuple[OptimizerGroup, ...], shape: ModelShape) -> Offloaded:
    if not any(group.offload_state for group in groups):
        return Offloaded()
    # Groups match names, which only the model knows. No other plan needs torch.
    from torchtitan.models.build import build_module
    from torchtitan.models.families import family_of
    from torchtitan.optim.groups import group_of

    family = family_of(shape)
    weights = dict(build_module(shape).named_parameters())

    def share(module: str) -> float:
        sizes = {name: weight.numel() for name, weight in weights.items() if name.startswith(f"{module}.")}
        away = sum(size for name, size in sizes.items() if group_of(name, groups).offload_state)
        return away / max(1, sum(sizes.values()))

    plan = family.plan
    blocks = [share(f"{plan.blocks}.{layer}") for layer in range(shape.n_layers)]
    return Offloaded(share(plan.embedding), statistics.fmean(blocks), min(blocks), share(plan.head))

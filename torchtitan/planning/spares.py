"""What losing a node does to an elastic job at its global batch, and how many spares avoid that."""

import math
import statistics
from collections.abc import Sequence
from typing import NamedTuple

from torchtitan.config.loading import named_device
from torchtitan.formula.auto import resolve_auto
from torchtitan.formula.device import Device
from torchtitan.formula.memory_model import worst_footprint
from torchtitan.planning.goodput import NODE_SHARE, failures_per_day
from torchtitan.planning.search import HEADROOM
from torchtitan.recipe.elastic import Elastic

REPAIR_HOURS = 24
COVERAGE = 0.99  # of the time, for which the spares are enough


class NodeLoss(NamedTuple):
    nodes: int
    nodes_after_loss: int  # 0: no layout has fewer
    fits_after_loss: bool  # in the devices' memory
    spares: int


def node_loss(flags: Sequence[str], ranks: int, device: Device, failure_rate: float) -> NodeLoss:
    """`flags` are the job's, with those of its layout."""
    each = device.ranks_each(ranks)
    nodes = ranks // each
    fit = Elastic(flags, each, nodes, named_device(device.name)).fit(nodes - 1)
    phases = resolve_auto(fit.recipe, device).reached_phases if fit else ()
    peak = max((worst_footprint(phase, device).peak(device) for phase in phases), default=math.inf)
    # A lone node is the first, for which no spare can stand in.
    in_repair = NODE_SHARE * failures_per_day(ranks, failure_rate) * REPAIR_HOURS / 24 * (nodes > 1)
    return NodeLoss(nodes, fit.nodes if fit else 0, peak <= HEADROOM * device.capacity, spares_for(in_repair))


def spares_for(in_repair: float) -> int:
    """The number of nodes in repair at once is Poisson-distributed, with this mean."""
    if in_repair > 500:  # the first term would underflow, and the distribution is all but normal
        return math.ceil(statistics.NormalDist(in_repair, math.sqrt(in_repair)).inv_cdf(COVERAGE))
    spares = 0
    covered = term = math.exp(-in_repair)
    while covered < COVERAGE:
        spares += 1
        term *= in_repair / spares
        covered += term
    return spares

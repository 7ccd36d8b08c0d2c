"""What a launcher decides before its first attempt: the nodes that the job wants, and its layout on any number."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field

from torchtitan.config.loading import load_config
from torchtitan.config.schema import Config
from torchtitan.errors import InputError
from torchtitan.launch.elastic import ElasticLayouts
from torchtitan.recipe.resolve import Recipe
from torchtitan.runtime.machine import detect_device


@dataclass(frozen=True)
class Nodes:
    """The options of `torchtitan train` that describe the nodes."""

    ranks_per_node: int
    min_nodes: int = 1
    max_nodes: int = 1
    node_rank: int | None = None
    address: str | None = None  # host:port of the rendezvous store; None if no other node can join
    max_restarts: int | None = None  # None sets no limit


@dataclass(frozen=True)
class LaunchPlan:
    nodes: Nodes
    flags: Sequence[str]
    config: Config  # on the most nodes
    keeps_snapshots: bool = False
    snapshot_bytes: int = 0  # on one node
    # Only a job with snapshots has these two.
    usable_nodes: Mapping[int, int] = field(default_factory=dict)  # by the number of nodes that are present
    configs: Mapping[int, Config] = field(default_factory=dict)  # by the number of nodes that train

    def training_nodes(self, present: int) -> int:
        """Returns how many of that many nodes train, or 0 if they are too few. The others are spares."""
        if present < self.nodes.min_nodes:
            return 0
        return self.usable_nodes[min(present, self.nodes.max_nodes)] if self.keeps_snapshots else present


def plan_with_snapshots(nodes: Nodes, flags: Sequence[str], node_bytes: Callable[[Recipe, int], int]) -> LaunchPlan:
    """Reads the configuration for every number of nodes now, since the file may change or go while the job runs.

    `node_bytes` gives the size of a node's snapshots, from a recipe and the ranks on a node.
    """

    def config_on(count: int, flags: Sequence[str]) -> Config:
        return load_config(flags, count * nodes.ranks_per_node, detect_device)

    if not config_on(nodes.max_nodes, flags).fault_tolerance.enable:
        print("note: a job with MIN:MAX nodes turns fault_tolerance.enable on.", flush=True)
    # The replica's id differs from node to node, and rank 0 may be on any.
    flags = [*flags, "--fault_tolerance.enable=true", "--fault_tolerance.replica_id=0"]
    elastic = ElasticLayouts(flags, nodes.ranks_per_node, nodes.max_nodes, detect_device)
    smallest = elastic.fit(nodes.min_nodes)
    if smallest is None:
        fewest = next(count for count in range(nodes.min_nodes, nodes.max_nodes + 1) if elastic.fit(count))
        raise InputError(
            f"No layout of this job fits the {nodes.min_nodes} nodes of --nodes {nodes.min_nodes}:{nodes.max_nodes}, "
            f"at its global batch of {elastic.largest.recipe.batch.global_size}. Use {fewest}:{nodes.max_nodes}."
        )
    if smallest.nodes < nodes.min_nodes:
        print(f"note: of {nodes.min_nodes} nodes, only {smallest.nodes} fit this job's batch and degrees.", flush=True)

    never_resizes = smallest.nodes == nodes.max_nodes
    usable_nodes: dict[int, int] = {}
    configs: dict[int, Config] = {}
    for present in range(nodes.min_nodes, nodes.max_nodes + 1):
        fit = elastic.fit(present) or smallest
        usable_nodes[present] = fit.nodes
        if fit.nodes not in configs:
            configs[fit.nodes] = config_on(fit.nodes, flags if never_resizes else fit.flags)
    needed = max(node_bytes(fit.recipe, nodes.ranks_per_node) for fit in (smallest, elastic.largest))
    config = config_on(nodes.max_nodes, flags)
    return LaunchPlan(
        nodes, flags, config, keeps_snapshots=True, snapshot_bytes=needed, usable_nodes=usable_nodes, configs=configs
    )

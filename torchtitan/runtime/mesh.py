"""The five-dimensional mesh, and the meshes derived from it."""

import contextlib
import math
from collections.abc import Iterator
from datetime import timedelta

import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh

from torchtitan.config.schema import CommConfig
from torchtitan.layout.degrees import Layout, divisors
from torchtitan.runtime import compat
from torchtitan.runtime.channel import NO_TIMEOUT
from torchtitan.runtime.world import World

MOST_PEERS = 64  # of one all-to-all, which connects every pair of its ranks


class Meshes:
    """Each attribute is the one-dimensional mesh of that name which holds this rank."""

    def __init__(self, layout: Layout, device_type: str) -> None:
        degrees, self._timeout = layout.dimensions(), timedelta(seconds=CommConfig().init_timeout_seconds)
        self.root = init_device_mesh(device_type, tuple(degrees.values()), mesh_dim_names=tuple(degrees))
        self._grid_groups: list[dist.ProcessGroup] = []
        self.pp = self.root["pp"]
        self.dp_replicate = self.root["dp_replicate"]
        self.cp = self.root["cp"]
        self.tp = self.root["tp"]
        self.dp = self._flatten("dp", "dp_replicate", "dp_shard")  # divides the samples
        self.dp_shard_cp = self._flatten("dp_shard_cp", "dp_shard", "cp")  # divides the parameters
        self.dp_cp = self._flatten("dp_cp", "dp_replicate", "dp_shard", "cp")  # divides the loss
        # Expert parallelism sees the ranks of dp_shard x cp x tp as FSDP shards by groups of neighbours.
        self.ep: DeviceMesh | None = None
        self.expert_shard: DeviceMesh | None = None
        self.expert_replicate: DeviceMesh | None = None
        if layout.ep > 1:
            sizes = layout.pp, layout.dp_replicate, layout.expert_shards, layout.ep
            names = "pp", "expert_replicate", "expert_shard", "ep"
            self._experts = init_device_mesh(device_type, sizes, mesh_dim_names=names)
            self.expert_replicate, self.expert_shard, self.ep = (self._experts[name] for name in names[1:])

    def _flatten(self, name: str, *dimensions: str) -> DeviceMesh:
        return compat.flatten_mesh(self.root[dimensions], name)

    @property
    def fsdp(self) -> DeviceMesh:
        """The mesh that FSDP uses: replicas by shards for HSDP and DDP, and otherwise the shards alone."""
        if self.dp_replicate.size() == 1:
            return self.dp_shard_cp
        return compat.join_meshes(self.dp_replicate, self.dp_shard_cp)

    @property
    def expert_fsdp(self) -> DeviceMesh | None:
        """The mesh that FSDP uses for the routed experts, or None without expert parallelism."""
        if self.ep is None or self.dp_replicate.size() == 1:
            return self.expert_shard
        return self._experts["expert_replicate", "expert_shard"]

    def split_large_groups(self) -> dict[dist.ProcessGroup, tuple[dist.ProcessGroup, dist.ProcessGroup]]:
        """Lays each FSDP group of over `MOST_PEERS` ranks out as a grid, and gives this rank's row and column of it.

        All ranks call it together. Two all-to-alls then reach all of the group through far fewer connections.
        """
        rows_and_columns = {}
        for mesh, inner_mesh in ((self.dp_shard_cp, self.tp), (self.expert_shard, self.ep)):
            if mesh is None or inner_mesh is None or (size := mesh.size()) <= MOST_PEERS:
                continue
            row = min(divisor for divisor in divisors(size) if divisor >= math.sqrt(size))
            if row < size:
                sizes = self.root.size() // (size * inner_mesh.size()), size // row, row, inner_mesh.size()
                grid = init_device_mesh(mesh.device_type, sizes, mesh_dim_names=("outside", "column", "row", "inside"))
                rows_and_columns[mesh.get_group()] = grid.get_group("row"), grid.get_group("column")
                self._grid_groups += rows_and_columns[mesh.get_group()]
                self.set_timeout(self._timeout)
        return rows_and_columns

    @contextlib.contextmanager
    def without_timeout(self, world: World) -> Iterator[None]:
        """Lifts the timeouts for work that may take one rank much longer, such as compiling. All leave it together.

        A back end's timeout cannot tell slow from stuck, so here the watchdog alone ends a wait.
        """
        before = self._timeout
        self.set_timeout(NO_TIMEOUT)
        yield
        world.barrier()
        self.set_timeout(before)

    def set_timeout(self, timeout: timedelta) -> None:
        self._timeout = timeout
        meshes = (self.dp, self.dp_shard_cp, self.dp_cp, self.ep, self.expert_shard, self.expert_replicate)
        derived = (mesh.get_group() for mesh in meshes if mesh is not None)
        for group in (dist.group.WORLD, *self.root.get_all_groups(), *derived, *self._grid_groups):
            assert group is not None
            compat.set_timeout(group, timeout)

"""What a launcher tells its ranks about the attempt that they belong to."""

from collections.abc import Sequence
from dataclasses import dataclass, field

import torch.distributed as dist

from torchtitan.checkpoint.snapshots.folder import CompleteSnapshot, NodeFolder
from torchtitan.config.schema import Config
from torchtitan.launch.restarts import RestartHistory
from torchtitan.runtime.network import LOOPBACK, connect_store

REGROUP = 75  # the exit status of a rank that has stopped for a change of nodes


@dataclass(frozen=True, kw_only=True)
class Attempt:
    name: str
    flags: Sequence[str] = ()
    store_address: tuple[str, int] = (LOOPBACK, 0)
    history: RestartHistory = field(default_factory=RestartHistory)

    def store(self, timeout: float) -> dist.Store:
        """Connects to the part of the job's store that belongs to this attempt's ranks."""
        store = connect_store(*self.store_address, timeout)
        return dist.PrefixStore(f"ranks-{self.history.job}-{self.name}", store)


@dataclass(frozen=True, kw_only=True)
class SnapshotAttempt(Attempt):
    """An attempt of a job that keeps snapshots."""

    config: Config  # for this number of nodes, as its file was at the launch
    folder: NodeFolder
    launched: float  # the time of day at which the launcher started
    complete_snapshots: Sequence[CompleteSnapshot] = ()  # newest first; only rank 0's node is told
    saves_only: bool = False  # the ranks do not train, but save the newest snapshot as a checkpoint

    @property
    def began(self) -> float:
        """The time of day up to which earlier attempts have accounted for the job's time."""
        return self.history.progress.at if self.history.progress else self.launched

"""What a launcher tells its ranks about the attempt that they are."""

from dataclasses import dataclass

import torch.distributed as dist

from torchtitan.checkpoint.snapshots.folder import Address, CompleteSnapshot, NodeFolder
from torchtitan.config.schema import Config
from torchtitan.launch.restarts import RestartHistory
from torchtitan.runtime.network import connect_store

REGROUP = 75  # the exit status of a rank that has stopped for a change of nodes


@dataclass(frozen=True)
class Attempt:
    name: str
    config: Config  # as its file was at the launch
    folder: NodeFolder
    store_address: Address
    ledger: RestartHistory
    held: list[CompleteSnapshot]  # only on rank 0's node
    launched: float  # the time of day
    saves_only: bool = False  # there are too few nodes to train

    @property
    def began(self) -> float:
        """Since when the job's time is not accounted for."""
        return self.ledger.mark.at if self.ledger.mark else self.launched

    def store(self, timeout: float) -> dist.Store:
        store = connect_store(*self.store_address, timeout)
        return dist.PrefixStore(f"ranks-{self.ledger.job}-{self.name}", store)

"""What a launcher tells its ranks about the attempt that they are."""

import os
import time
from dataclasses import dataclass
from datetime import timedelta

import torch.distributed as dist
from pydantic import ValidationError

from torchtitan.config.schema import Config
from torchtitan.resilience.elastic.ledger import Ledger, Mark
from torchtitan.resilience.snapshots.folder import NodeFolder
from torchtitan.resilience.snapshots.reader import Held
from torchtitan.resilience.snapshots.server import Address

REGROUP = 75  # the exit status of a rank that has stopped for a change of nodes
_MARK_BYTES = 1024


@dataclass(frozen=True)
class Attempt:
    name: str
    config: Config  # as its file was at the launch
    folder: NodeFolder
    store_address: Address
    ledger: Ledger
    held: list[Held]  # only on rank 0's node
    launched: float  # the time of day
    saves_only: bool = False  # there are too few nodes to train

    @property
    def began(self) -> float:
        """Since when the job's time is not accounted for."""
        return self.ledger.mark.at if self.ledger.mark else self.launched

    def store(self, timeout: float) -> dist.Store:
        store = dist.TCPStore(*self.store_address, timeout=timedelta(seconds=timeout), wait_for_workers=False)
        return dist.PrefixStore(f"ranks-{self.ledger.job}-{self.name}", store)


def write_mark(folder: NodeFolder, step: int, seconds: dict[str, float]) -> None:
    """In place and in one call, so that a kill leaves this mark or the one before."""
    descriptor = os.open(folder.mark, os.O_WRONLY | os.O_CREAT, 0o600)
    os.write(descriptor, Mark(step=step, at=time.time(), seconds=seconds).model_dump_json().ljust(_MARK_BYTES).encode())
    os.close(descriptor)


def read_mark(folder: NodeFolder) -> Mark | None:
    try:
        return Mark.model_validate_json(folder.mark.read_bytes())
    except (FileNotFoundError, ValidationError):
        return None

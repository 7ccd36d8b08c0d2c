"""Each rank sends to the rank of the same number on the next node, so a copy outlives any one node."""

from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from torchtitan.progress import advance
from torchtitan.runtime.channel import NO_TIMEOUT
from torchtitan.runtime.world import World

_PIECE_BYTES = 2**28


class Ring:
    """All ranks of a job on several nodes create their rings together."""

    def __init__(self, world: World, timeout: timedelta) -> None:
        each = world.place.local_ranks
        nodes, self.sender = world.size // each, (world.rank - each) % world.size

        def turn(sender: int) -> int:
            """Connecting blocks. Links that share no rank have the same turn, so three turns connect any ring."""
            return 2 if nodes % 2 and sender // each == nodes - 1 else sender // each % 2

        links: dict[int, Any] = {}
        for sender in sorted((world.rank, self.sender), key=turn):
            store = dist.PrefixStore(f"ring-{sender}", world.store)
            links[sender] = dist.ProcessGroupGloo(store, int(sender != world.rank), 2, timeout)
        self._out, self._in = links[world.rank], links[self.sender]

    def shift(self, outgoing: Tensor, incoming: Tensor) -> None:
        works = [self._in.recv([piece], 0, 0) for piece in incoming.split(_PIECE_BYTES) if len(piece)]
        works += [self._out.send([piece], 1, 0) for piece in outgoing.split(_PIECE_BYTES) if len(piece)]
        for work in works:
            work.wait(NO_TIMEOUT)
            advance()

    def shift_number(self, number: int) -> int:
        incoming = torch.empty(1, dtype=torch.int64)
        self.shift(torch.tensor([number]), incoming)
        return int(incoming)

    def shift_bytes(self, content: bytes) -> memoryview:
        incoming = torch.empty(self.shift_number(len(content)), dtype=torch.uint8)
        self.shift(torch.frombuffer(bytearray(content), dtype=torch.uint8), incoming)
        return incoming.numpy().data

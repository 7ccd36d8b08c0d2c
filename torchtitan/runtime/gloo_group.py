"""A `PeerGroup` that sends pickled values over gloo."""

import pickle
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

from torchtitan.runtime.channel import NO_TIMEOUT


class GlooGroup:
    def __init__(self, store: dist.Store, members: range, rank: int, timeout: timedelta) -> None:
        """`timeout` bounds the wait for the other members to connect."""
        own_store = dist.PrefixStore(f"{members.start}+{members.step}", store)
        self._gloo: Any = dist.ProcessGroupGloo(own_store, members.index(rank), len(members), timeout)

    def send(self, value: object, member: int) -> None:
        payload = torch.frombuffer(bytearray(pickle.dumps(value)), dtype=torch.uint8)
        for tensor in (torch.tensor([len(payload)], device="cpu"), payload):
            self._gloo.send([tensor], member, 0).wait(NO_TIMEOUT)

    def receive(self, member: int) -> Any:
        length = torch.empty(1, dtype=torch.int64, device="cpu")
        self._gloo.recv([length], member, 0).wait(NO_TIMEOUT)
        payload = bytearray(int(length))
        self._gloo.recv([torch.frombuffer(payload, dtype=torch.uint8)], member, 0).wait(NO_TIMEOUT)
        return pickle.loads(payload)

"""Each lane of a stream is read by one rank of the job. This brings its samples to the ranks that train on them."""

import numpy as np
import torch
import torch.distributed as dist

from torchtitan.data.blend import StepSamples
from torchtitan.runtime.channel import NO_TIMEOUT
from torchtitan.runtime.limits import check_room_for_group
from torchtitan.runtime.world import World


class Delivery:
    def __init__(self, own: range, world: World) -> None:
        """`own` are the samples of each step that this rank trains on."""
        self._own, self._world = own, world
        self._shares = np.array(world.gather(own.start // len(own)))  # each rank's data-parallel index
        with world.raise_on_all_ranks():
            check_room_for_group(world.size)
        self._group = dist.new_group(backend="gloo", timeout=NO_TIMEOUT) if world.size > 1 else None

    def fill(self, step: StepSamples) -> None:
        """Completes `step.windows`. All ranks call it together."""
        tokens, opens = step.windows
        held = np.array([item.sample.marked for item in step.streamed], np.int32).reshape(-1, tokens.shape[1])
        shares = np.array([item.slot // len(self._own) for item in step.streamed], np.int64)
        receivers, sent = np.nonzero(self._shares[:, None] == shares)
        owners = step.owners[self._own.start : self._own.stop]
        rows = np.argsort(owners, kind="stable")[np.count_nonzero(owners < 0) :]

        marked = outgoing = torch.from_numpy(held[sent])
        if self._world.size > 1:
            marked = outgoing.new_empty(len(rows), tokens.shape[1])
            sizes = [np.bincount(ranks, minlength=self._world.size).tolist() for ranks in (owners[rows], receivers)]
            dist.all_to_all_single(marked, outgoing, sizes[0], sizes[1], group=self._group)
        tokens[rows], opens[rows] = np.divmod(marked.numpy(), 2)

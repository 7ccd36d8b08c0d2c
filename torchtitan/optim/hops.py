"""One all-to-all that joins the shards of matrices on the way to their owners, and its inverse."""

import math
from collections.abc import Generator, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from torchtitan.optim.owners import MatrixRange

Pieces = dict[
    MatrixRange, Tensor
]  # each [matrices, rows, columns], of which this rank may hold only some rows or columns
Transfer = Generator[None, None, Pieces]  # it pauses once, while the data travels


class HopSplit(NamedTuple):
    """How the ranks of a hop divide one parameter's pieces."""

    dim: int
    joined: tuple[int, int]  # the rows and columns that they hold together
    chunk: int  # what each holds along `dim`; the last ones may hold less, or nothing
    own: int

    def shape(self, run: MatrixRange, length: int) -> list[int]:
        shape = [run.stop - run.start, *self.joined]
        shape[self.dim] = length
        return shape


@dataclass(frozen=True)
class Hop:
    """One all-to-all in one group. Shards are padded to one size, so that joining them is a single copy."""

    group: dist.ProcessGroup
    stride: int  # of this hop's digit in an owner's number
    splits: Mapping[str, HopSplit]

    def _rank_of(self, run: MatrixRange) -> int:
        return run.owner // self.stride % self.group.size()

    def _sizes(self, runs: Sequence[MatrixRange]) -> list[int]:
        return [math.prod(self._padded(run)) for run in runs]

    def _padded(self, run: MatrixRange) -> list[int]:
        split = self.splits[run.name]
        return split.shape(run, split.chunk)

    def _by_rank(self, runs: Sequence[MatrixRange]) -> list[int]:
        totals = [0] * self.group.size()
        for run, size in zip(runs, self._sizes(runs), strict=True):
            totals[self._rank_of(run)] += size
        return totals

    def _shards(self, flat: Tensor, runs: Sequence[MatrixRange]) -> Pieces:
        """Returns views of this rank's shard of each range, in a buffer that is ordered by owner."""
        ordered, views = sorted(runs, key=self._rank_of), {}
        for run, part in zip(ordered, flat.split(self._sizes(ordered)), strict=True):
            split = self.splits[run.name]
            views[run] = part.view(self._padded(run)).narrow(split.dim, 0, split.own)
        return {run: views[run] for run in runs}

    def _owned(self, flat: Tensor, runs: Sequence[MatrixRange]) -> Pieces:
        """Returns views of all ranks' shards of this rank's ranges. The ranks' dimension precedes the split one."""
        own, size = [run for run in runs if self._rank_of(run) == self.group.rank()], self.group.size()
        parts = flat.view(size, len(flat) // size).split(self._sizes(own), dim=1) if own else ()
        return {
            run: part.view(size, *self._padded(run)).movedim(0, self.splits[run.name].dim)
            for run, part in zip(own, parts, strict=True)
        }

    def gather(self, pieces: Pieces, dtype: torch.dtype, device: torch.device) -> Transfer:
        """Joins the shards on their owners, and empties `pieces`. All ranks of the group give the same ranges."""
        if not (runs := list(pieces)):
            yield
            return {}
        leaving = self._by_rank(runs)
        arriving = [leaving[self.group.rank()]] * self.group.size()
        sent, received = (torch.empty(sum(sizes), dtype=dtype, device=device) for sizes in (leaving, arriving))
        for run, shard in self._shards(sent, runs).items():
            shard.copy_(pieces.pop(run), non_blocking=True)
        work = dist.all_to_all_single(received, sent, arriving, leaving, self.group, async_op=True)
        yield
        work.wait()
        joined = {}
        for run, shards in self._owned(received, runs).items():
            dim, sizes, _, _ = self.splits[run.name]
            joined[run] = shards.flatten(dim, dim + 1).narrow(dim, 0, sizes[dim - 1])
        return joined

    def scatter(
        self, pieces: Pieces, runs: Sequence[MatrixRange], dtype: torch.dtype, device: torch.device
    ) -> Transfer:
        """Undoes the `gather` of `runs`, and empties `pieces`."""
        if not runs:
            yield
            return {}
        arriving = self._by_rank(runs)
        leaving = [arriving[self.group.rank()]] * self.group.size()
        sent, received = (torch.empty(sum(sizes), dtype=dtype, device=device) for sizes in (leaving, arriving))
        for run, shards in self._owned(sent, runs).items():
            _copy_to_shards(pieces.pop(run), shards, self.splits[run.name])
        work = dist.all_to_all_single(received, sent, arriving, leaving, self.group, async_op=True)
        yield
        work.wait()
        return self._shards(received, runs)


def _copy_to_shards(joined: Tensor, shards: Tensor, split: HopSplit) -> None:
    dim, chunk = split.dim, split.chunk
    full, rest = divmod(joined.size(dim), max(1, chunk))
    shards.narrow(dim, 0, full).copy_(joined.narrow(dim, 0, full * chunk).unflatten(dim, (full, chunk)))
    if rest:
        shards.select(dim, full).narrow(dim, 0, rest).copy_(joined.narrow(dim, full * chunk, rest))

"""Context parallelism: each rank holds a share of every sequence, and attends to the others' block by block."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh

from torchtitan.config.schema import ParallelismConfig
from torchtitan.kernels.attention import AttentionBackend, BlockKernels
from torchtitan.kernels.dropout import dropouts_of
from torchtitan.kernels.native.attention import empty_gradients, empty_results, register_attention_pair
from torchtitan.kernels.sinks import attend_with_sinks
from torchtitan.models.description import ModelDescription
from torchtitan.parallel.kv_exchange import KVExchange, kv_exchange
from torchtitan.parallel.parts import units_of

_ALL = slice(None)


class Visible(NamedTuple):
    queries: slice
    keys: slice
    causal: bool


@dataclass(frozen=True)
class SequenceShard:
    """One rank's positions. With head-tail balancing, rank r of n holds chunks r and 2n - 1 - r, for equal work."""

    rank: int
    size: int
    head_tail: bool

    @classmethod
    def of(cls, mesh: DeviceMesh, settings: ParallelismConfig) -> "SequenceShard":
        balanced = mesh.size() > 1 and settings.context_parallel_load_balancer == "headtail"
        return cls(mesh.get_local_rank(), mesh.size(), balanced)

    @property
    def chunks(self) -> int:
        """The number of chunks in the whole sequence. A block's queries and keys are each one or two of them."""
        return 2 * self.size if self.head_tail else self.size

    @property
    def own_chunks(self) -> list[int]:
        return [self.rank, 2 * self.size - 1 - self.rank] if self.head_tail else [self.rank]

    def positions(self, seq_len: int, device: torch.device | None = None) -> Tensor:
        chunks, length = self.own_chunks, seq_len // self.chunks
        return torch.cat([torch.arange(chunk * length, (chunk + 1) * length, device=device) for chunk in chunks])

    def visible(self, source: int, length: int) -> Visible | None:
        """Returns which of this rank's queries see which of the keys of rank `source`, or None if none does."""
        if source == self.rank:
            return Visible(_ALL, _ALL, causal=True)
        if source < self.rank:
            return Visible(_ALL, slice(length // 2) if self.head_tail else _ALL, causal=False)
        return Visible(slice(length // 2, None), _ALL, causal=False) if self.head_tail else None


def _packed(k: Tensor, v: Tensor) -> Tensor:
    """Packs keys and values, which may differ in their channels, into one buffer for one transfer."""
    shard = k.new_empty(k.numel() + v.numel())
    for part, source in zip(_unpacked(shard, k, v), (k, v), strict=True):
        part.copy_(source)
    return shard


def _unpacked(shard: Tensor, k: Tensor, v: Tensor, keys: slice = _ALL) -> tuple[Tensor, Tensor]:
    """Returns views of some of a shard's keys and values, which have the shapes of this rank's `k` and `v`."""
    return shard[: k.numel()].view(k.shape)[:, :, keys], shard[k.numel() :].view(v.shape)[:, :, keys]


@dataclass(frozen=True)
class _ShardedAttention:
    """Attention over all ranks' keys and values. It keeps only this rank's, and backward fetches the others again."""

    sequence: SequenceShard
    exchange: KVExchange
    blocks: BlockKernels

    def _first_keys(self, starts: Tensor | None, source: int, rows: slice) -> Tensor | None:
        """Converts indices in the whole sequence to indices among the keys of `source`, which keep that order."""
        if starts is None:
            return None
        held = replace(self.sequence, rank=source).positions(starts.size(1) * self.sequence.size, starts.device)
        return torch.searchsorted(held, starts[:, rows].contiguous())

    def forward(self, q: Tensor, k: Tensor, v: Tensor, starts: Tensor | None) -> tuple[Tensor, Tensor]:
        out, lse = empty_results(q, k, v)
        out = out.to(lse.dtype).zero_()
        lse.fill_(-torch.inf)
        # This rank's own block comes first, and there each query sees itself: from then on, `lse` is finite.
        for source, shard in self.exchange.shards(_packed(k, v)):
            if visible := self.sequence.visible(source, q.size(2)):
                rows, keys, causal = visible
                first = self._first_keys(starts, source, rows)
                block, block_lse = self.blocks.forward(q[:, :, rows], *_unpacked(shard, k, v, keys), first, causal)
                out[:, :, rows].lerp_(block.to(out.dtype), torch.sigmoid(block_lse - lse[:, :, rows])[..., None])
                lse[:, :, rows] = torch.logaddexp(lse[:, :, rows], block_lse)
        return out.to(q.dtype), lse

    def backward(
        self, grad: Tensor, q: Tensor, k: Tensor, v: Tensor, out: Tensor, lse: Tensor, starts: Tensor | None
    ) -> tuple[Tensor, Tensor, Tensor]:
        grad_q, grad_k, grad_v = empty_gradients(grad, q, k, v)
        grad_q = grad_q.to(lse.dtype).zero_()

        def shard_gradient(source: int, shard: Tensor) -> Tensor:
            grad_shard = torch.zeros_like(shard, dtype=lse.dtype)
            if visible := self.sequence.visible(source, q.size(2)):
                rows, keys, causal = visible
                seen, (dk, dv) = _unpacked(shard, k, v, keys), _unpacked(grad_shard, k, v, keys)
                first = self._first_keys(starts, source, rows)
                dq, dk[:], dv[:] = self.blocks.backward(
                    grad[:, :, rows], q[:, :, rows], *seen, out[:, :, rows], lse[:, :, rows], first, causal
                )
                grad_q[:, :, rows] += dq
            return grad_shard

        summed = _unpacked(self.exchange.sum_gradients(_packed(k, v), shard_gradient), k, v)
        return grad_q.to(q.dtype), grad_k.copy_(summed[0]), grad_v.copy_(summed[1])


# As one operator, it keeps a compiled block one graph, and op-level activation checkpointing saves one result, not
# one per rank. An operator takes no objects, only their key here.
_REGISTERED: dict[str, _ShardedAttention] = {}


def _forward(q: Tensor, k: Tensor, v: Tensor, starts: Tensor | None, key: str) -> tuple[Tensor, Tensor]:
    return _REGISTERED[key].forward(q, k, v, starts)


def _backward(
    grad: Tensor, q: Tensor, k: Tensor, v: Tensor, out: Tensor, lse: Tensor, starts: Tensor | None, key: str
) -> tuple[Tensor, Tensor, Tensor]:
    return _REGISTERED[key].backward(grad, q, k, v, out, lse, starts)


# By operator. The estimator runs these, to see their collectives and buffers.
BODIES: dict[str, Callable[..., tuple[Tensor, ...]]] = {
    "torchtitan::shared_attention": _forward,
    "torchtitan::shared_attention_backward": _backward,
}
_attention, _attention_backward = (
    torch.library.custom_op(name, body, mutates_args=()) for name, body in BODIES.items()
)
register_attention_pair(_attention, _attention_backward)


class _ContextParallel:
    """Takes the place of an attention back end, for this rank's share of the sequence."""

    def __init__(
        self, mesh: DeviceMesh, settings: ParallelismConfig, backend: AttentionBackend, ordered: bool = False
    ) -> None:
        self._shard, self._backend = SequenceShard.of(mesh, settings), backend
        method, group = settings.context_parallel_rotate_method, mesh.get_group()
        self._key = f" {method} {self._shard.head_tail} {ordered} {group.group_name}"
        for each in filter(None, (backend, backend.for_windows, backend.for_other_lengths)):
            assert each.blocks is not None
            _REGISTERED[each.name + self._key] = _ShardedAttention(
                self._shard, kv_exchange(method, group, ordered), each.blocks
            )

    def attend(
        self,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        positions: Tensor | None = None,
        window: int | None = None,
        sinks: Tensor | None = None,
    ) -> Tensor:
        length, starts = q.size(2) * self._shard.size, None
        backend, window = self._backend.for_length(length, window, self._shard.chunks)
        if backend.document_masking or window:
            starts = backend.starts(self._shard.positions(length, q.device), positions, window).expand(q.size(0), -1)
        key = backend.name + self._key
        if sinks is None:
            return _attention(q, k, v, starts, key)[0]
        return attend_with_sinks(_attention, _attention_backward, key, q, k, v, starts, sinks)


class ContextParallelInfo(NamedTuple):
    """What a mixer's rule for context parallelism is given."""

    group: dist.ProcessGroup
    head_tail: bool  # whether rank r of n holds chunks r and 2n - 1 - r of the sequence, and not just chunk r of n
    attention: _ContextParallel  # an attention back end that sees the keys and values of all ranks


def apply_context_parallel(
    model: nn.Module,
    description: ModelDescription,
    mesh: DeviceMesh,
    settings: ParallelismConfig,
    backend: AttentionBackend,
    bitwise: bool = False,
) -> None:
    shard, attention = SequenceShard.of(mesh, settings), _ContextParallel(mesh, settings, backend, bitwise)
    info = ContextParallelInfo(mesh.get_group(), shard.head_tail, attention)
    for unit, module in units_of(model, description, "mixer"):
        assert unit.mixer is not None
        unit.mixer.apply_context_parallel(module, info)
    for dropout in dropouts_of(model):
        dropout.narrow(shard.own_chunks, shard.chunks)

"""What recurrent layers share: chunks, restarts at documents, and a state that crosses context-parallel ranks.

A linear recurrence turns a state S [..., keys, values] into M S + N over any run of tokens. A layer computes the
transition M and the addition N of each of its chunks, and `SequencePieces.scan` gives the state that enters each one.
M is a matrix [..., keys, keys], a factor for each row [..., keys, 1], or one number [..., 1, 1].
"""

from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor


class ChunkDecays(NamedTuple):
    """The factors by which a state fades inside a chunk. Each is 0 where a document starts on the way."""

    between: Tensor  # [..., size, size]: from the token of the column to that of the row, and 0 above the diagonal
    from_start: Tensor  # [..., size]: from just before the chunk to each token


def chunk_decays(log_decay: Tensor, restarts: Tensor) -> ChunkDecays:
    """`log_decay` [..., size] is each token's own. `restarts` broadcasts to it, and marks documents' first tokens."""
    log_decay = log_decay.masked_fill(restarts, -torch.inf)
    index = torch.arange(log_decay.size(-1), device=log_decay.device)
    # Each span is summed on its own. A difference of two running sums would lose digits, and be NaN after a restart.
    spans = log_decay[..., None].where(index[:, None] > index, 0).cumsum(-2)
    return ChunkDecays(spans.exp().tril(), log_decay.cumsum(-1).exp())


def causal_convolution(extended: Tensor, weight: Tensor, positions: Tensor) -> Tensor:
    """Convolves each channel of [..., width - 1 + seq, channels], and leaves out the taps before a document's start.

    The last tap of `weight` [channels, width] meets the current token. `positions` are [..., seq].
    """
    reach, length = weight.size(1) - 1, positions.size(-1)
    result = extended[..., reach:, :] * weight[:, reach]
    for tap in range(reach):
        # The mask follows the product, so that backward keeps views of one tensor and not a copy for each tap.
        product = extended[..., tap : tap + length, :] * weight[:, tap]
        result = result + product.where(positions[..., None] >= reach - tap, 0)
    return result


class ScannedStates(NamedTuple):
    entering: Tensor  # [batch, chunks, ..., keys, values]
    final: Tensor  # [batch, ..., keys, values], after this rank's last chunk


@dataclass(frozen=True)
class SequencePieces:
    """The unbroken pieces of each sequence that this rank holds. By default, that is the whole sequence.

    Under context parallelism, rank r of n holds piece r, and with head-tail balancing also piece 2n - 1 - r. All ranks
    of the group must make the same calls. Each call gathers one M and one N for every piece, whatever its length.
    """

    group: dist.ProcessGroup | None = None
    head_tail: bool = False

    @property
    def count(self) -> int:
        return 2 if self.head_tail else 1

    def to_chunks(self, x: Tensor, size: int) -> Tensor:
        """[batch, seq, ...] to [batch, chunks, at most `size`, ...]. Zeros fill the last chunk of each piece."""
        pieces = x.unflatten(1, (self.count, -1))
        size = min(size, pieces.size(2))
        if padding := -pieces.size(2) % size:
            pieces = F.pad(pieces, (*[0, 0] * (x.ndim - 2), 0, padding))
        return pieces.flatten(1, 2).unflatten(1, (-1, size))

    def from_chunks(self, x: Tensor, seq_len: int) -> Tensor:
        """Undoes `to_chunks`, for a tensor that had `seq_len` tokens on this rank."""
        return x.flatten(1, 2).unflatten(1, (self.count, -1))[:, :, : seq_len // self.count].flatten(1, 2)

    def scan(self, transitions: Tensor, additions: Tensor, initial: Tensor | None = None) -> ScannedStates:
        """Carries a state through all ranks' chunks, in the order of the sequence and in at least float32.

        Both tensors are [batch, chunks, ...], for the chunks of `to_chunks`. The state starts at zero, or in
        generation, which has no context parallelism, at `initial`.
        """
        assert initial is None or self.group is None
        dtype = torch.promote_types(additions.dtype, torch.float32)
        matrices, terms = (x.to(dtype).unflatten(1, (self.count, -1)).unbind(2) for x in (transitions, additions))
        if self.group is None:
            state = torch.zeros_like(terms[0]) if initial is None else initial[:, None]
        else:
            product, total = matrices[0], terms[0]
            for matrix, term in zip(matrices[1:], terms[1:], strict=True):
                product, total = _apply(matrix, product), _apply(matrix, total) + term
            state = _FoldAcrossRanks.apply(product, total, self)
        entering = []
        for matrix, term in zip(matrices, terms, strict=True):
            entering.append(state)
            state = _apply(matrix, state) + term
        return ScannedStates(torch.stack(entering, 2).flatten(1, 2), state[:, -1])

    def convolve(self, x: Tensor, weight: Tensor, positions: Tensor, history: Tensor | None = None) -> Tensor:
        """A causal, depthwise convolution of x [batch, seq, channels] that reads nothing from an earlier document.

        The last tap of `weight` [channels, width] meets the current token. `positions` [batch or 1, seq] count from
        each document's first token. In generation, `history` [batch, width - 1, channels] has the inputs before x.
        """
        assert history is None or self.group is None
        pieces, reach = x.unflatten(1, (self.count, -1)), weight.size(1) - 1
        extended = torch.cat([self._halo(pieces, reach) if history is None else history[:, None], pieces], 2)
        return causal_convolution(extended, weight, positions.unflatten(1, (self.count, -1))).flatten(1, 2)

    def as_rows(self, x: Tensor) -> Tensor:
        """[batch, seq, ...] to [batch * count, length, ...], in which each piece is a row."""
        return x.unflatten(1, (self.count, -1)).flatten(0, 1)

    def preceding(self, rows: Tensor, reach: int) -> Tensor:
        """Returns the `reach` tokens before each piece of `as_rows`. Only so many at the end of each row are read."""
        return self._halo(rows.unflatten(0, (-1, self.count)), reach).flatten(0, 1)

    def entering(self, transitions: Tensor, additions: Tensor) -> Tensor:
        """Returns the state that enters each piece of `as_rows`, given the M and N of each whole piece."""
        by_piece = (x.unflatten(0, (-1, self.count)) for x in (transitions, additions))
        return _FoldAcrossRanks.apply(*by_piece, self).flatten(0, 1)

    def _halo(self, pieces: Tensor, reach: int) -> Tensor:
        """The `reach` tokens before each of the pieces [batch, count, length, channels], with zeros before the start.

        They are a state that each piece shifts and appends to, so a piece shorter than `reach` passes older ones on.
        """
        batch, count, length, channels = pieces.shape
        if self.group is None or not reach:
            return pieces.new_zeros(batch, count, reach, channels)
        newest = F.pad(pieces[:, :, -reach:], (0, 0, max(0, reach - length), 0))
        index = torch.arange(reach, device=pieces.device)
        shift = (index[:, None] + length == index).to(pieces.dtype).expand(batch, count, reach, reach)
        return _FoldAcrossRanks.apply(shift, newest, self)

    def _gather(self, own: Tensor) -> list[Tensor]:
        """Every piece's tensor [batch, ...] in the order of the sequence, given this rank's [batch, count, ...]."""
        assert self.group is not None
        collectives, size = torch.ops._c10d_functional, self.group.size()  # the form that the compiler traces
        gathered = collectives.all_gather_into_tensor(own.contiguous(), size, self.group.group_name)
        by_rank = collectives.wait_tensor(gathered).unflatten(0, (size, -1)).unbind(0)
        tails = [each[:, 1] for each in reversed(by_rank)] if self.head_tail else []
        return [each[:, 0] for each in by_rank] + tails

    def _fold(self, transitions: Tensor, additions: Tensor, reverse: bool) -> Tensor:
        """The state that enters each of this rank's pieces, from the start of the sequence or from its end."""
        assert self.group is not None
        matrices, terms = self._gather(transitions), self._gather(additions)
        own = [self.group.rank(), len(terms) - 1 - self.group.rank()][: self.count]
        state, entering = torch.zeros_like(terms[0]), {}
        for piece in range(len(terms) - 1, -1, -1) if reverse else range(len(terms)):
            if piece in own:
                entering[piece] = state
            state = _apply(matrices[piece], state) + terms[piece]
        return torch.stack([entering[piece] for piece in own], 1)


class _FoldAcrossRanks(torch.autograd.Function):
    """Maps each piece's M and N to the state that enters it. It keeps nothing of other ranks for the backward pass.

    The gradient of the state that leaves a piece follows the same recurrence backwards, with M transposed.
    """

    @staticmethod
    def forward(ctx: Any, transitions: Tensor, additions: Tensor, pieces: SequencePieces) -> Tensor:
        entering = pieces._fold(transitions, additions, reverse=False)
        ctx.save_for_backward(transitions, entering)
        ctx.pieces = pieces
        return entering

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor, None]:
        transitions, entering = ctx.saved_tensors
        if _is_matrix(transitions):
            leaving = ctx.pieces._fold(transitions.mT, grad, reverse=True)
            return leaving @ entering.mT, leaving, None
        leaving = ctx.pieces._fold(transitions, grad, reverse=True)
        return (leaving * entering).sum_to_size(transitions.shape), leaving, None


def _is_matrix(transition: Tensor) -> bool:
    return transition.size(-1) > 1


def _apply(transition: Tensor, state: Tensor) -> Tensor:
    return transition @ state if _is_matrix(transition) else transition * state

"""The output projection and cross-entropy as one operation, summed over tokens."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor

from torchtitan.kernels.exact_sums import on_grid
from torchtitan.kernels.linear import Matmul, needs_gradient
from torchtitan.kernels.native import rows as native
from torchtitan.kernels.options import chunk_rows

IGNORE = -100  # the label of a token that does not count
_ROW_MULTIPLE = 16  # matmuls want aligned sizes, and some libraries build a kernel for each


def _at_least_float32(tensor: Tensor) -> Tensor:
    return tensor.to(torch.promote_types(tensor.dtype, torch.float32))


def cross_entropy(logits: Tensor, labels: Tensor) -> Tensor:
    """This is the reference implementation. The logits are [..., vocab], and the labels [...]."""
    return F.cross_entropy(_at_least_float32(logits).flatten(0, -2), labels.flatten(), reduction="sum")


@dataclass
class ZLoss:
    """`weight` times logsumexp(logits)² joins the gradient of the loss, but not its value, so that runs compare."""

    weight: float
    total: Tensor  # of what was left out of the value, since it was last cleared
    used: bool = False
    exact_scale: Tensor | None = None  # if set, each part of the total is scaled by it and rounded to the grid

    def record(self, terms: Tensor) -> None:
        part = terms.detach().sum()
        self.total.add_(part if self.exact_scale is None else on_grid(part * self.exact_scale))
        self.used = True

    def cross_entropy(self, logits: Tensor, labels: Tensor) -> Tensor:
        """This is the reference implementation. The logits are [..., vocab], and the labels [...]."""
        logits, labels = _at_least_float32(logits).flatten(0, -2), labels.flatten()
        log_total, counted = logits.logsumexp(1), labels != IGNORE
        picked = logits.gather(1, labels.clamp(min=0)[:, None])[:, 0]
        self.record(terms := self.weight * log_total.square() * counted)
        return ((log_total - picked) * counted + (terms - terms.detach())).sum()


def counted_rows(labels: Tensor) -> Tensor:
    """Returns the flat indices of the labels that count, and of a few others. It waits for the device.

    There are always some, so that every weight gets a gradient and every collective runs.
    """
    ignored = labels.flatten() == IGNORE
    count = max(1, len(ignored) - int(ignored.sum()))
    return ignored.to(torch.uint8).argsort(stable=True)[: -(-count // _ROW_MULTIPLE) * _ROW_MULTIPLE]


def soft_capped(logits: Tensor, cap: float | None) -> Tensor:
    return logits if cap is None else torch.tanh(logits / cap) * cap


def _log_total(logits: Tensor) -> Tensor:
    if torch.compiler.is_compiling():
        return _at_least_float32(logits).logsumexp(1)
    # The subtraction widens the logits, which `logsumexp` would need done first, in a pass and a copy of its own.
    top = _at_least_float32(logits.amax(1))
    return (logits - top[:, None]).exp_().sum(1).log_().add_(top)


def _to_gradient(logits: Tensor, log_total: Tensor, columns: Tensor, factors: Tensor | None = None) -> None:
    log_total, columns = log_total[:, None], columns[:, None]
    if torch.compiler.is_compiling():  # it fuses a comparison into the same pass, but not a scatter
        shares = (logits - log_total).exp() * (1 if factors is None else factors[:, None])
        logits.copy_(torch.where(torch.arange(logits.size(1), device=logits.device) == columns, shares - 1, shares))
        return
    # The first pass widens and the last narrows. Only the label's own element needs its one taken off in between.
    wide = logits.sub_(log_total) if logits.dtype == log_total.dtype else logits - log_total
    picked = wide.gather(1, at := columns.clamp(min=0)).exp_()
    if factors is None:
        torch.exp(wide, out=logits)
    else:
        torch.mul(wide.exp_(), factors[:, None], out=logits)
        picked *= factors[:, None]
    logits.scatter_(1, at, (picked - (columns >= 0).to(picked.dtype)).to(logits.dtype))


@dataclass(frozen=True)
class Softmax:
    """The loss's two passes over a chunk of logits [rows, vocab]."""

    log_total: Callable[[Tensor], Tensor] = _log_total
    # (logits, log_total, columns, factors), in place: the softmax times its row's factor, if there are any, less one
    # in each row's column unless that is negative
    to_gradient: Callable[[Tensor, Tensor, Tensor, Tensor | None], None] = _to_gradient


NATIVE_SOFTMAX = Softmax(native.logsumexp, native.softmax_gradient)


@dataclass(frozen=True)
class VocabShard:
    """The weight holds the vocabulary's rows from `start`; the other ranks of `group` hold the rest."""

    start: int
    group: dist.ProcessGroup


@dataclass(frozen=True)
class ChunkedLoss:
    """Never holds the whole logits: each chunk of tokens yields its loss and its gradients, and is dropped.

    With a `shard`, every rank returns the whole loss, and its own term of the gradient of `hidden`.
    """

    matmul: Matmul
    shard: VocabShard | None = None
    chunk_rows: int | None = None
    softmax: Softmax = field(default_factory=Softmax)
    softcap: float | None = None
    z_loss: ZLoss | None = None
    mostly_ignored: bool = False  # as with conversations: the output layer then leaves those tokens out first

    def __call__(self, hidden: Tensor, weight: Tensor, labels: Tensor) -> Tensor:
        """`hidden` is [..., dim], `weight` is [vocab, dim], and `labels` are [...]."""
        hidden, labels = hidden.flatten(0, -2), labels.flatten()
        if torch.is_grad_enabled() and (hidden.requires_grad or weight.requires_grad):
            return _GradientsInForward.apply(hidden, weight, labels, self)
        return self.sweep(hidden, weight, labels, None)

    def sweep(
        self, hidden: Tensor, weight: Tensor, labels: Tensor, grads: tuple[Tensor, Tensor | None] | None
    ) -> Tensor:
        """Returns the loss. The gradient of `hidden` goes to `grads[0]`, and any `grads[1]` gains that of `weight`."""
        vocab = len(weight)
        rows = self.chunk_rows or self._rows(vocab, hidden.device)
        counted = labels != IGNORE
        columns = labels - (self.shard.start if self.shard else 0)
        mine = counted & (columns >= 0) & (columns < vocab)
        columns = columns.where(mine, -1)

        losses = []
        for start in range(0, len(labels), rows):
            chunk = slice(start, start + rows)
            logits = soft_capped(self.matmul.mm(hidden[chunk], weight.T), self.softcap)
            log_total = self.softmax.log_total(logits)
            picked = logits.gather(1, columns[chunk, None].clamp(min=0))[:, 0].to(log_total.dtype)
            log_total, picked = self._across_shards(log_total, picked * mine[chunk])
            losses.append((log_total - picked) * counted[chunk])
            if grads:
                factors = None
                if self.z_loss:  # its gradient is a multiple of the softmax too
                    self.z_loss.record(self.z_loss.weight * log_total.square() * counted[chunk])
                    factors = 1 + 2 * self.z_loss.weight * log_total
                slope = None if self.softcap is None else 1 - (logits / self.softcap).square()
                # An infinite total gives a token that does not count a softmax of zero.
                self.softmax.to_gradient(logits, log_total.where(counted[chunk], torch.inf), columns[chunk], factors)
                if slope is not None:
                    logits *= slope
                grads[0][chunk] = self.matmul.mm(logits, weight)
                if grads[1] is not None:
                    self.matmul.add_mm(grads[1], logits.T, hidden[chunk])
            del logits  # before the next chunk is made
        return torch.cat(losses).sum()

    def _rows(self, vocab: int, device: torch.device) -> int:
        # Shards differ in size, but all must chunk the tokens alike: the first one's size is known to all.
        if self.shard and self.shard.start:
            vocab = self.shard.start // self.shard.group.rank()
        return chunk_rows(vocab, device.type)

    def _across_shards(self, log_total: Tensor, picked: Tensor) -> tuple[Tensor, Tensor]:
        if self.shard is None:
            return log_total, picked
        own = torch.stack([log_total, picked])
        parts = [torch.empty_like(own) for _ in range(self.shard.group.size())]
        dist.all_gather(parts, own, group=self.shard.group)
        log_totals, picks = torch.stack(parts, dim=1)
        return log_totals.logsumexp(0), picks.sum(0)


class _GradientsInForward(torch.autograd.Function):
    """The loss is a scalar, so its gradients are known up to one factor: backward needs no second matmul."""

    @staticmethod
    def forward(ctx: Any, hidden: Tensor, weight: Tensor, labels: Tensor, loss: ChunkedLoss) -> Tensor:
        wide = torch.promote_types(weight.dtype, torch.float32)
        grad_hidden = torch.empty_like(hidden)
        grad_weight = torch.zeros_like(weight, dtype=wide) if needs_gradient(ctx, 1) else None
        total = loss.sweep(hidden, weight, labels, (grad_hidden, grad_weight))
        ctx.save_for_backward(grad_hidden, None if grad_weight is None else grad_weight.to(weight.dtype))
        return total

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor | None, None, None]:
        grad_hidden, grad_weight = ctx.saved_tensors
        return _scaled(grad_hidden, grad), None if grad_weight is None else _scaled(grad_weight, grad), None, None


def _scaled(tensor: Tensor, factor: Tensor) -> Tensor:
    """CUDA would round a factor with no dimensions to the tensor's dtype first. A CPU keeps its precision."""
    return tensor * factor if tensor.is_cpu else torch.mul(tensor, factor[None], out=torch.empty_like(tensor))

"""The output projection and cross-entropy as one operation, summed over tokens."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor

from torchtitan.kernels.divergence import SoftTargets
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


@dataclass
class DepthLosses:
    """The cross-entropies of multi-token prediction. Like a z-loss, they join the loss's gradient but not its value.

    The tokens come as 1 + depth equal parts, of which the first is the trunk's.
    """

    factors: Tensor  # [depth]: what each one's sum is multiplied by, where the trunk's is multiplied by 1
    shares: Tensor  # [depth]: the same for `total`
    total: Tensor  # since it was last cleared. In float64, each term is rounded to the grid.

    @property
    def parts(self) -> int:
        return 1 + len(self.factors)

    def record(self, sums: Tensor) -> None:
        term = (sums.detach() * self.shares).sum()
        self.total.add_(on_grid(term) if self.total.dtype == torch.float64 else term)

    def gradient_only(self, logits: Sequence[Tensor], labels: Sequence[Tensor]) -> Tensor:
        """This is the reference implementation. It takes each depth's logits and labels, and its value is 0."""
        self.record(sums := torch.stack([cross_entropy(*each) for each in zip(logits, labels, strict=True)]))
        return ((sums - sums.detach()) * self.factors).sum()


def counted_rows(labels: Tensor, parts: int = 1) -> Tensor:
    """Returns the flat indices of the labels that count, and of a few others. It waits for the device.

    There are always some, so that every weight gets a gradient and every collective runs. Each of the labels' equal
    `parts` gives equally many.
    """
    ignored = labels.reshape(parts, -1) == IGNORE
    count = max(1, ignored.size(1) - int(ignored.sum(1).min()))
    rows = ignored.to(torch.uint8).argsort(stable=True)[:, : -(-count // _ROW_MULTIPLE) * _ROW_MULTIPLE]
    return (rows + torch.arange(0, labels.numel(), ignored.size(1), device=rows.device)[:, None]).flatten()


def soft_capped(logits: Tensor, cap: float | None) -> Tensor:
    return logits if cap is None else torch.tanh(logits / cap) * cap


def teachers_logits(targets: SoftTargets, matmul: Matmul) -> Tensor:
    if not len(targets.weight):
        return targets.hidden[:, :0]
    logits = matmul.mm(targets.hidden, targets.weight.T)
    return soft_capped(logits if targets.bias is None else logits.add_(targets.bias), targets.softcap)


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
    soft_targets: SoftTargets | None = None  # for the tokens of one call
    frozen_columns: int = 0  # at the start of the weight. Their gradient is not computed, and reads as zero.

    def __call__(self, hidden: Tensor, weight: Tensor, labels: Tensor, depths: DepthLosses | None = None) -> Tensor:
        """`hidden` is [..., dim], `weight` is [vocab, dim], and `labels` are [...]."""
        hidden, labels = hidden.flatten(0, -2), labels.flatten()
        if torch.is_grad_enabled() and (hidden.requires_grad or weight.requires_grad):
            return _GradientsInForward.apply(hidden, weight, labels, self, depths)
        parts = depths.parts if depths else 1
        return self.sweep(hidden.chunk(parts)[0], weight, labels.chunk(parts)[0], None)

    def sweep(
        self,
        hidden: Tensor,
        weight: Tensor,
        labels: Tensor,
        grads: tuple[Tensor | None, Tensor | None] | None,
        scale: Tensor | None = None,
    ) -> Tensor:
        """Returns the loss. Any `grads[0]` gets the gradient of `hidden`, and any `grads[1]` gains that of `weight`.

        Any `scale` multiplies both gradients.
        """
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
            totals = log_total[None]
            if targets := self.soft_targets:
                theirs = teachers_logits(targets.of_rows(chunk), self.matmul)
                tempered = targets.divergence.log_totals(self.softmax.log_total, logits, theirs, log_total)
                totals = torch.cat([totals, tempered])
            totals, picked = self._across_shards(totals, picked * mine[chunk])
            log_total = totals[0]
            losses.append((log_total - picked) * counted[chunk])
            if grads:
                factors = None
                if self.z_loss:  # its gradient is a multiple of the softmax too
                    self.z_loss.record(self.z_loss.weight * log_total.square() * counted[chunk])
                    factors = 1 + 2 * self.z_loss.weight * log_total
                slope = None if self.softcap is None else 1 - (logits / self.softcap).square()
                if targets:
                    targets.divergence.to_gradient(logits, theirs, totals, counted[chunk], columns[chunk], factors)
                    del theirs
                else:  # an infinite total gives a token that does not count a softmax of zero
                    log_total = log_total.where(counted[chunk], torch.inf)
                    self.softmax.to_gradient(logits, log_total, columns[chunk], factors)
                if slope is not None:
                    logits *= slope
                if grads[0] is not None:
                    grads[0][chunk] = _scaled(self.matmul.mm(logits, weight), scale)
                if grads[1] is not None:
                    self.matmul.add_mm(grads[1], logits.T, _scaled(hidden[chunk, self.frozen_columns :], scale))
            del logits  # before the next chunk is made
        return torch.cat(losses).sum()

    def _rows(self, vocab: int, device: torch.device) -> int:
        # Shards differ in size, but all must chunk the tokens alike: the first one's size is known to all.
        if self.shard and self.shard.start:
            vocab = self.shard.start // self.shard.group.rank()
        return chunk_rows(vocab, device.type)

    def _across_shards(self, log_totals: Tensor, picked: Tensor) -> tuple[Tensor, Tensor]:
        """`log_totals` are [softmaxes, rows]."""
        if self.shard is None:
            return log_totals, picked
        own = torch.cat([log_totals, picked[None]])
        parts = [torch.empty_like(own) for _ in range(self.shard.group.size())]
        dist.all_gather(parts, own, group=self.shard.group)
        *by_softmax, picks = torch.stack(parts, dim=1)
        return torch.stack([each.logsumexp(0) for each in by_softmax]), picks.sum(0)


class _GradientsInForward(torch.autograd.Function):
    """The loss is a scalar, so its gradients are known up to one factor: backward needs no second matmul."""

    @staticmethod
    def forward(
        ctx: Any, hidden: Tensor, weight: Tensor, labels: Tensor, loss: ChunkedLoss, depths: DepthLosses | None
    ) -> Tensor:
        wide = torch.promote_types(weight.dtype, torch.float32)
        grad_hidden = torch.empty_like(hidden) if needs_gradient(ctx, 0) else None
        grad_weight = torch.zeros_like(weight[:, loss.frozen_columns :], dtype=wide) if needs_gradient(ctx, 1) else None
        parts = depths.parts if depths else 1
        states, targets = hidden.chunk(parts), labels.chunk(parts)
        grads = [None] * parts if grad_hidden is None else grad_hidden.chunk(parts)
        total = loss.sweep(states[0], weight, targets[0], (grads[0], grad_weight))
        if depths:  # they add to the same gradient of the weight, so a depth costs no memory of the weight's size
            plain = replace(loss, z_loss=None, soft_targets=None)
            sums = [
                plain.sweep(states[part], weight, targets[part], (grads[part], grad_weight), factor)
                for part, factor in enumerate(depths.factors, 1)
            ]
            depths.record(torch.stack(sums))
        ctx.frozen_columns = loss.frozen_columns
        ctx.save_for_backward(grad_hidden, None if grad_weight is None else grad_weight.to(weight.dtype))
        return total

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        grad_hidden, grad_weight = ctx.saved_tensors
        if grad_weight is not None and ctx.frozen_columns:
            grad_weight = F.pad(grad_weight, (ctx.frozen_columns, 0))
        return *(None if each is None else _scaled(each, grad) for each in (grad_hidden, grad_weight)), None, None, None


def _scaled(tensor: Tensor, factor: Tensor | None) -> Tensor:
    """CUDA would round a factor with no dimensions to the tensor's dtype first. A CPU keeps its precision."""
    if factor is None:
        return tensor
    return tensor * factor if tensor.is_cpu else torch.mul(tensor, factor[None], out=torch.empty_like(tensor))

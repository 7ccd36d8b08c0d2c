"""The training objective: a weighted sum of named loss terms.

Each term is a sum over tokens, divided once by its own count of tokens in the whole step. Gradients are then only
summed over microbatches, accumulation steps and ranks, so no layout changes the result.
"""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh

from torchtitan.errors import InputError, either, shown
from torchtitan.kernels.loss import IGNORE, ZLoss
from torchtitan.models.layers.head import Head
from torchtitan.models.layers.router import PADDING, WithGradient
from torchtitan.runtime.mesh import Meshes
from torchtitan.runtime.seeds import blank_rows

LazyMetrics = Callable[[], dict[str, float]]  # calling it waits for the device
FIELDS_KEYWORD = "loss_fields"  # the keyword under which a stage is given the fields that `Objective` asks for

_OWN_LOSS = (
    "training.z_loss_weight needs a model whose output layer is torchtitan's Head, called with the labels. This one "
    "computes its own loss: add the z-loss there, and set the key to 0."
)


class TokenCounts(NamedTuple):
    """What the data loader has counted in one step, on the host."""

    labels: int  # the labels that count, on all ranks
    local_labels: int  # those of them on this rank
    tokens: int  # all tokens on all ranks, padding included
    is_masked: bool  # whether the data has loss masks, and so may have padding


class LossTerm:
    """One term of the objective: `weight` times a sum over tokens, divided by the step's count of those tokens."""

    name: str
    weight: float = 1.0
    fields: tuple[str, ...] = ("labels",)  # the fields of the batch that it reads

    def count(self, *fields: Tensor) -> Tensor:
        """Counts the term's tokens in this rank's part of one batch. Each field is [batch, seq].

        A term of several parts may return a count for each, and `begin` then gets their totals in that shape.
        """
        raise NotImplementedError

    def read_field(self, name: str, values: Tensor) -> Tensor:
        """Returns a field of the batch as the term is to see it."""
        return values

    def known_count(self, counts: TokenCounts) -> int | None:
        """Returns the whole step's count if the host knows it, which spares `count` and an all-reduce."""
        return None

    def begin(self, count: int | Tensor) -> None:
        """Prepares a step with `count` tokens, and forgets any pass that was no step's, such as a warm-up."""
        raise NotImplementedError

    def local_value(self) -> Tensor | None:
        """Returns this rank's part of the term's value, or None if the term sums over the ranks by itself."""
        return None

    def finish(self, value: Tensor | None, skipped: Tensor) -> LazyMetrics:
        """Ends the step on all ranks together. `value` is the sum of all ranks' `local_value`."""
        assert value is not None
        return lambda: {self.name: value.item()}


class CrossEntropy(LossTerm):
    """The loss that the model returns. The caller multiplies it by `scale`, and starts the backward pass from it."""

    name = "loss"
    scale = 1.0

    def known_count(self, counts: TokenCounts) -> int:
        return counts.labels

    def begin(self, count: int | Tensor) -> None:
        self.scale = self.weight / max(1, int(count))


class OutputZLoss(LossTerm):
    """The mean of logsumexp(logits)². The head adds its gradient to the cross-entropy's, whose count it shares."""

    name = "z_loss"

    def __init__(self, weight: float, heads: Sequence[nn.Module], device: torch.device, exact: bool = False) -> None:
        """`heads` is empty on a rank that holds no last pipeline stage."""
        self.weight, self._has_head, self._scale = weight, bool(heads), 1.0
        total = torch.zeros((), dtype=torch.float64 if exact else torch.float32, device=device)
        self._kernel = ZLoss(weight, total, exact_scale=torch.zeros_like(total) if exact else None)
        for head in heads:
            if not isinstance(head, Head):
                raise InputError(_OWN_LOSS)
            head.add_z_loss(self._kernel)

    def known_count(self, counts: TokenCounts) -> int:
        return counts.labels

    def begin(self, count: int | Tensor) -> None:
        self._scale = 1 / max(1, int(count))
        self._kernel.total.zero_()
        if self._kernel.exact_scale is not None:
            self._kernel.exact_scale.fill_(self._scale)
            self._scale = 1.0

    def local_value(self) -> Tensor:
        if self._has_head and not self._kernel.used:
            raise InputError(_OWN_LOSS)
        return self._kernel.total * self._scale


class HiddenStateLoss(LossTerm):
    """A base for a term that is computed from the final norm's output. Its metric is `loss/<name>`.

    A subclass sets `name`, `weight` and `fields`, and defines `count` and `summed`. Both must treat each token alone,
    since a rank may hold only some positions of a sequence.
    """

    def summed(self, hidden: Tensor, *fields: Tensor) -> Tensor:
        """Returns the loss, summed over the tokens that `count` counts. `hidden` is [batch, seq, dim]."""
        raise NotImplementedError

    def read_field(self, name: str, values: Tensor) -> Tensor:
        """Only routers tell padding from the other tokens that do not count, so all their labels read as `IGNORE`."""
        return values.where(values != PADDING, IGNORE) if name == "labels" else values

    def prepare(self, tp: DeviceMesh, device: torch.device) -> None:
        self._tp = tp
        self._scale, self._total = torch.zeros((), device=device), torch.zeros((), device=device)

    def begin(self, count: int | Tensor) -> None:
        self._scale.copy_(self.weight / torch.as_tensor(count).clamp(min=1).double())
        self._total.zero_()

    def add_to(self, hidden: Tensor, microbatch: Mapping[str, Tensor]) -> Tensor:
        """Returns `hidden`, whose backward pass now also brings in the term's gradient, on any pipeline stage."""
        # Under tensor parallelism, `hidden` is one slice of the sequence.
        length = hidden.size(1)
        start = self._tp.get_local_rank() * length
        # A term never sees a blank row, since it need not read the labels, which alone mark one.
        if not (rows := len(hidden) - blank_rows()):
            return hidden
        fields = (self.read_field(name, microbatch[name][:rows, start : start + length]) for name in self.fields)
        loss = self.summed(hidden if rows == len(hidden) else hidden[:rows], *fields).float()
        self._total += loss.detach()
        return WithGradient.apply(hidden, loss, self._scale)

    def local_value(self) -> Tensor:
        value = self._total * self._scale
        _all_reduce(value, self._tp)
        return value

    def finish(self, value: Tensor | None, skipped: Tensor) -> LazyMetrics:
        assert value is not None
        return lambda: {f"loss/{self.name}": value.item()}


class StepLoss(NamedTuple):
    """A step's cross-entropy. Both are on the device, and the same on every rank."""

    mean: Tensor
    max_of_ranks: Tensor  # the highest mean over one rank's tokens


class Objective:
    """Counts each term's tokens before a step, and collects the terms' values after it. All ranks call it together."""

    def __init__(self, meshes: Meshes, device: torch.device, batch_fields: Sequence[str]) -> None:
        self._meshes, self._device, self._batch_fields = meshes, device, batch_fields
        self.cross_entropy = CrossEntropy()
        self.terms: dict[str, LossTerm] = {self.cross_entropy.name: self.cross_entropy}
        self.forward_fields: list[str] = []  # the fields that each stage must be given under `FIELDS_KEYWORD`
        self._microbatch: Mapping[str, Tensor] | None = None  # those of the forward pass in progress
        self._values: dict[str, Tensor] = {}

    def add(self, term: LossTerm) -> None:
        if term.name in self.terms:
            raise InputError(f"The objective already has a term named {shown(term.name)}. Give each its own name.")
        for field in term.fields:
            if field not in self._batch_fields:
                raise InputError(
                    f"The loss term {shown(term.name)} reads the field {shown(field)}, which a batch lacks. "
                    f"Use {either(self._batch_fields)}."
                )
        self.terms[term.name] = term

    def add_hidden_state_losses(
        self, terms: Sequence[HiddenStateLoss], stages: Sequence[nn.Module], final_norms: Sequence[nn.Module]
    ) -> None:
        """Call it once, before the first step. `final_norms` is empty on a rank whose stages lack that norm."""
        for term in terms:
            self.add(term)
            term.prepare(self._meshes.tp, self._device)
            for norm in final_norms:
                norm.register_forward_hook(functools.partial(self._after_final_norm, term))
        self.forward_fields = list(dict.fromkeys(field for term in terms for field in term.fields))
        if terms:
            for stage in stages:
                stage.register_forward_pre_hook(self._take_fields, with_kwargs=True)

    def _take_fields(self, stage: nn.Module, args: Any, kwargs: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
        self._microbatch = kwargs.pop(FIELDS_KEYWORD, None)
        return args, kwargs

    def _after_final_norm(self, term: HiddenStateLoss, norm: nn.Module, args: Any, hidden: Tensor) -> Tensor:
        if self._microbatch is None:  # validation, or the compiler's warm-up
            return hidden
        return term.add_to(hidden, self._microbatch)

    def begin(self, batches: Sequence[Any], counts: TokenCounts) -> None:
        """`batches` are this rank's, one for each accumulation step, without their blank rows."""
        self._counts = counts
        unknown = []
        for term in self.terms.values():
            if (count := term.known_count(counts)) is None:
                unknown.append(term)
            else:
                term.begin(count)
        if unknown:
            own = [_local_count(term, batches) for term in unknown]
            totals = torch.cat([count.flatten() for count in own])
            _all_reduce(totals, self._meshes.dp_cp)
            for term, local, total in zip(unknown, own, totals.split([each.numel() for each in own]), strict=True):
                term.begin(total.view_as(local))

    def reduce(self, local_loss: Tensor) -> StepLoss:
        """Sums the terms over the ranks. `local_loss` is this rank's scaled cross-entropy."""
        values = {self.cross_entropy.name: local_loss}
        for name, term in self.terms.items():
            if (value := term.local_value()) is not None:
                values[name] = value
        # Each rank's own mean has a slot of its own, so that the same all-reduce also gathers those.
        rank, size = self._meshes.dp_cp.get_local_rank(), self._meshes.dp_cp.size()
        local_mean = local_loss * (self._counts.labels / max(1, self._counts.local_labels))
        packed = torch.cat([torch.stack(list(values.values())), F.pad(local_mean[None], (rank, size - 1 - rank))])
        _all_reduce(packed, self._meshes.dp_cp)
        _all_reduce(packed, self._meshes.pp)
        self._values = dict(zip(values, packed[: len(values)], strict=True))
        return StepLoss(self._values[self.cross_entropy.name].float(), packed[len(values) :].amax().float())

    def finish(self, skipped: Tensor) -> list[LazyMetrics]:
        """Ends the step after the optimizer's update. Returns the metrics other than the cross-entropy's value."""
        others = (term for term in self.terms.values() if term is not self.cross_entropy)
        metrics = [term.finish(self._values.get(term.name), skipped) for term in others]
        if self._counts.is_masked:
            labels = self._counts.labels
            metrics.append(lambda: {"loss_tokens": labels})
        return metrics


def _local_count(term: LossTerm, batches: Sequence[Any]) -> Tensor:
    counts = [term.count(*(term.read_field(name, getattr(batch, name)) for name in term.fields)) for batch in batches]
    return torch.stack(counts).sum(0)


def _all_reduce(tensor: Tensor, mesh: DeviceMesh) -> None:
    if mesh.size() > 1:
        dist.all_reduce(tensor, group=mesh.get_group())

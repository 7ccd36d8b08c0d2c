"""A training step for any module, built from the same parts as the trainer's."""

import contextlib
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple, Protocol

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.fsdp import FSDPModule
from torch.distributed.tensor import DTensor
from torch.nn.parallel import DistributedDataParallel

from torchtitan.api.blocks import find_blocks
from torchtitan.config.schema import ActivationCheckpointConfig
from torchtitan.errors import shown
from torchtitan.kernels.loss import IGNORE
from torchtitan.kernels.wrappable import wrap_forward
from torchtitan.optim.clipping import GlobalGradNorm, clip_divisor
from torchtitan.optim.updates import UpdateResult
from torchtitan.parallel.activation_checkpoint import recompute_blocks
from torchtitan.runtime.shards import local
from torchtitan.training.step import accumulate

LossFn = Callable[[Any, Any], Tensor]


class StepOutput(NamedTuple):
    """The same on every rank."""

    loss: Tensor  # the mean over the whole batch
    grad_norm: Tensor  # before clipping
    skipped: bool  # the loss or a gradient was not finite, so the optimizer did not step


class StepFunction(Protocol):
    def __call__(self, inputs: Any, targets: Any = None) -> StepOutput: ...


def make_train_step(
    model: nn.Module,
    loss_fn: LossFn,
    optimizer: torch.optim.Optimizer | Sequence[torch.optim.Optimizer],
    *,
    accumulation: int = 1,
    max_norm: float | None = None,
    recompute: Literal["none", "full", "op"] | int = "none",
    compile: bool | str = False,
    autocast: torch.dtype | None = None,
    blocks: Iterable[nn.Module] | None = None,
    count: Callable[[Any], int] | None = None,
) -> StepFunction:
    """Returns `step(inputs, targets)`, which takes one optimizer step on `loss_fn(model(inputs), targets)`.

    `inputs` is a tensor, a tuple of arguments or a dict of keywords. `loss_fn` returns a mean. If the model is under
    FSDP or DDP, every rank passes its own part of the batch. Neither that nor an option below changes the result.
    `optimizer` may be a list of optimizers of different parameters, which are clipped, stepped and skipped as one.

    `accumulation`: the number of accumulation steps. The batch is split along its first dimension.
    `max_norm`: clips the norm of all gradients together.
    `recompute`: activation checkpointing of every block (`full`), every Nth, or all but the costly operations (`op`).
    `compile`: compiles each block and the loss; a string names the back end.
    `autocast`: the dtype to compute in, such as `torch.bfloat16`.
    `blocks`: what `recompute` and `compile` wrap, in place. By default the members of the model's module lists.
    `count(targets)`: how many terms `loss_fn` averages. By default the labels other than -100, or else the rows.
    """
    if accumulation < 1:
        raise ValueError(f"accumulation = {accumulation} should be at least 1.")
    if max_norm is not None and not max_norm >= 0:
        raise ValueError(f"max_norm = {max_norm} should be positive, or None for no clipping.")
    if autocast == torch.float16:
        raise ValueError("autocast = torch.float16 would need loss scaling, which a step lacks. Use torch.bfloat16.")
    optimizers = _optimizers(optimizer)
    weights = _weights(optimizers)
    if _is_sharded(model) and any(set(_weights([each])).isdisjoint(model.parameters()) for each in optimizers):
        raise ValueError("The optimizer holds the weights from before the model was sharded. Make it afterwards.")
    policy = _checkpointing_policy(recompute)

    parts = find_blocks(model, blocks) or [model]
    if compile:
        backend = "inductor" if compile is True else compile
        loss_fn = torch.compile(loss_fn, backend=backend)
        for part in parts:
            wrap_forward(part, lambda forward: torch.compile(forward, backend=backend))
    recompute_blocks(dict(enumerate(parts)), policy)

    device = weights[0].device
    runner, update = _ModuleRunner(model, loss_fn, device, autocast), _OptimizerUpdate(optimizers, max_norm or 0.0)
    ranks = dist.get_world_size() if _is_sharded(model) or isinstance(model, DistributedDataParallel) else 1

    def total(number: Tensor) -> Tensor:
        if ranks > 1:
            dist.all_reduce(number)
        return number

    def step(inputs: Any, targets: Any = None) -> StepOutput:
        passes = _split_batch(inputs, targets, accumulation, count)
        terms = int(total(torch.tensor(sum(part.terms for part in passes), device=device)))
        for each in optimizers:
            each.zero_grad()
        # FSDP and DDP divide the sum of the ranks' gradients by their number.
        loss = total(accumulate(runner, update, passes, ranks / max(1, terms), lr=0.0)) / ranks
        norm, skipped = update.finish(~loss.isfinite())
        assert norm is not None
        return StepOutput(loss, norm, bool(skipped))

    return step


def _optimizers(given: Any) -> list[torch.optim.Optimizer]:
    optimizers = list(given) if isinstance(given, list | tuple) else [given]
    # Not by class: wrappers from other libraries act as optimizers without being one.
    if not optimizers or not all(hasattr(each, "param_groups") for each in optimizers):
        raise ValueError(f"optimizer = {shown(given)} should be a PyTorch optimizer, or a list of them.")
    if sum(len(set(_weights([each]))) for each in optimizers) != len(set(_weights(optimizers))):
        raise ValueError("Two of the optimizers hold the same parameter, and would update it twice. Give it to one.")
    return optimizers


def _weights(optimizers: Iterable[torch.optim.Optimizer]) -> list[Any]:
    return [weight for each in optimizers for group in each.param_groups for weight in group["params"]]


def _checkpointing_policy(choice: str | int) -> ActivationCheckpointConfig:
    if choice in ("none", "full"):
        return ActivationCheckpointConfig.model_validate({"mode": choice})
    if choice != "op" and not (type(choice) is int and choice > 0):
        raise ValueError(f'recompute = {choice!r} should be "none", "full", "op" or a number of blocks.')
    return ActivationCheckpointConfig(mode="selective", selective_ac_option=str(choice))


def _is_sharded(model: nn.Module) -> bool:
    return any(isinstance(module, FSDPModule) for module in model.modules())


class _Microbatch(NamedTuple):
    inputs: Any
    targets: Any
    terms: int


def _split_batch(inputs: Any, targets: Any, passes: int, count: Callable[[Any], int] | None) -> list[_Microbatch]:
    sizes = {len(tensor) for tensor in _tensors((inputs, targets))}
    if passes > 1 and (len(sizes) != 1 or min(sizes) < passes):
        raise ValueError(
            f"accumulation = {passes} needs inputs and targets with one first dimension, of {passes} or more. "
            f"Theirs are {sorted(sizes)}."
        )
    parts = [_part((inputs, targets), index, passes) if passes > 1 else (inputs, targets) for index in range(passes)]
    return [_Microbatch(x, y, int(count(y)) if count else _terms(x, y)) for x, y in parts]


def _terms(inputs: Any, targets: Any) -> int:
    if isinstance(targets, Tensor) and targets.dtype == torch.int64:
        return int((targets != IGNORE).sum())
    return next(map(len, _tensors((targets, inputs))), 1)


def _tensors(value: Any) -> Iterator[Tensor]:
    if isinstance(value, Tensor) and value.ndim:
        yield value
    elif isinstance(value, Mapping | tuple | list):
        for item in value.values() if isinstance(value, Mapping) else value:
            yield from _tensors(item)


def _part(value: Any, index: int, parts: int) -> Any:
    if isinstance(value, Tensor) and value.ndim:
        return value.tensor_split(parts)[index]
    if isinstance(value, Mapping):
        return {name: _part(item, index, parts) for name, item in value.items()}
    if isinstance(value, tuple | list):
        items = [_part(item, index, parts) for item in value]
        return getattr(value, "_make", type(value))(items)  # a named tuple keeps its names
    return value


@dataclass(frozen=True)
class _ModuleRunner:
    model: nn.Module
    loss_fn: LossFn
    device: torch.device
    autocast: torch.dtype | None

    def begin(self) -> None:
        pass

    def run(self, batch: Any, scale: float, last: bool) -> Tensor:
        with contextlib.ExitStack() as stack:
            # Replicas all-reduce their gradients only once per step.
            if isinstance(self.model, FSDPModule):
                self.model.set_requires_all_reduce(last)
            elif isinstance(self.model, DistributedDataParallel) and not last:
                stack.enter_context(self.model.no_sync())
            with torch.autocast(self.device.type, self.autocast) if self.autocast else contextlib.nullcontext():
                loss = self.loss_fn(self._outputs(batch.inputs), batch.targets).float() * (batch.terms * scale)
            loss.backward()
        # A mean over nothing is NaN.
        return loss.detach() if batch.terms else torch.zeros_like(loss)

    def _outputs(self, inputs: Any) -> Any:
        if isinstance(inputs, Mapping):
            return self.model(**inputs)
        return self.model(*inputs) if isinstance(inputs, tuple) else self.model(inputs)

    def finish(self) -> None:
        pass


@dataclass(frozen=True)
class _OptimizerUpdate:
    optimizers: list[torch.optim.Optimizer]
    max_norm: float

    def before_last_backward(self, lr: float) -> None:
        """The optimizer keeps its own learning rate."""

    def finish(self, bad_loss: Tensor) -> UpdateResult:
        weights = [weight for weight in _weights(self.optimizers) if weight.grad is not None]
        norm = GlobalGradNorm(weights, bad_loss.device, spread=any(isinstance(weight, DTensor) for weight in weights))()
        skip = bad_loss | ~norm.isfinite()
        if not skip:
            if self.max_norm and (divisor := clip_divisor(norm, self.max_norm)) > 1:
                for weight in weights:
                    local(weight.grad).div_(divisor)
            for optimizer in self.optimizers:
                optimizer.step()
        return UpdateResult(norm, skip)

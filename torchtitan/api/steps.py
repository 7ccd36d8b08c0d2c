"""A training step for any module, with the trainer's clipping and activation checkpointing."""

import contextlib
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, Literal, NamedTuple, Protocol

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.fsdp import FSDPModule
from torch.distributed.tensor import DTensor
from torch.nn.parallel import DistributedDataParallel

from torchtitan.config.schema import ActivationCheckpointConfig
from torchtitan.errors import shown
from torchtitan.kernels.loss import IGNORE
from torchtitan.kernels.wrappable import wrap_forward
from torchtitan.models.handwritten import find_blocks
from torchtitan.optim.clipping import GlobalGradNorm, clip_divisor
from torchtitan.parallel.activation_checkpoint import recompute_blocks
from torchtitan.runtime.shards import local

LossFn = Callable[[Any, Any], Tensor]


class StepOutput(NamedTuple):
    """The result of one step, which is the same on every rank."""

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
    ranks = dist.get_world_size() if _is_sharded(model) or isinstance(model, DistributedDataParallel) else 1

    def total(number: Tensor) -> Tensor:
        if ranks > 1:
            dist.all_reduce(number)
        return number

    def step(inputs: Any, targets: Any = None) -> StepOutput:
        microbatches = _split_batch(inputs, targets, accumulation, count)
        terms = int(total(torch.tensor(sum(part.terms for part in microbatches), device=device)))
        for each in optimizers:
            each.zero_grad()
        scale = ranks / max(1, terms)  # FSDP and DDP divide the sum of the ranks' gradients by their number
        losses = []
        for part in microbatches:
            with _syncing_gradients(model, part is microbatches[-1]):
                with torch.autocast(device.type, autocast) if autocast else contextlib.nullcontext():
                    loss = loss_fn(_call(model, part.inputs), part.targets).float() * (part.terms * scale)
                loss.backward()
            losses.append(loss.detach() if part.terms else torch.zeros_like(loss))  # a mean over nothing is NaN
        return _clip_and_step(optimizers, total(torch.stack(losses).sum()) / ranks, max_norm)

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


def _split_batch(inputs: Any, targets: Any, accumulation: int, count: Callable[[Any], int] | None) -> list[_Microbatch]:
    sizes = {len(tensor) for tensor in _tensors((inputs, targets))}
    if accumulation > 1 and (len(sizes) != 1 or min(sizes) < accumulation):
        raise ValueError(
            f"accumulation = {accumulation} needs inputs and targets with one first dimension, "
            f"of {accumulation} or more. Theirs are {sorted(sizes)}."
        )
    parts = [
        _part((inputs, targets), index, accumulation) if accumulation > 1 else (inputs, targets)
        for index in range(accumulation)
    ]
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


def _call(model: nn.Module, inputs: Any) -> Any:
    if isinstance(inputs, Mapping):
        return model(**inputs)
    return model(*inputs) if isinstance(inputs, tuple) else model(inputs)


def _syncing_gradients(model: nn.Module, is_last: bool) -> contextlib.AbstractContextManager[None]:
    """Makes replicas all-reduce their gradients only in a step's last backward pass."""
    if isinstance(model, FSDPModule):
        model.set_requires_all_reduce(is_last)
    elif isinstance(model, DistributedDataParallel) and not is_last:
        return model.no_sync()
    return contextlib.nullcontext()


def _clip_and_step(optimizers: list[torch.optim.Optimizer], loss: Tensor, max_norm: float | None) -> StepOutput:
    weights = [weight for weight in _weights(optimizers) if weight.grad is not None]
    is_sharded = any(isinstance(weight, DTensor) for weight in weights)
    norm = GlobalGradNorm(weights, loss.device, is_sharded)()
    if not (loss.isfinite() and norm.isfinite()):
        return StepOutput(loss, norm, skipped=True)
    if max_norm and (divisor := clip_divisor(norm, max_norm)) > 1:
        for weight in weights:
            local(weight.grad).div_(divisor)
    for optimizer in optimizers:
        optimizer.step()
    return StepOutput(loss, norm, skipped=False)

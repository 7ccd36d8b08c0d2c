"""Records what one rank of a layout computes."""

import contextlib

import numpy as np
from torch import Tensor

from torchtitan.config.schema import Config
from torchtitan.models.init import fill
from torchtitan.models.specs.params import LINEAR_STD, Init
from torchtitan.runtime.shards import local, local_box
from torchtitan.runtime.world import World
from torchtitan.training.job import Job, build_job
from torchtitan.verify.comparison import Trace, TracedShard
from torchtitan.verify.router_replay import Replayer
from torchtitan.verify.routing import RoutingTrace


def trace(
    world: World, config: Config, planted: dict[str, float] | None = None, routing: RoutingTrace | None = None
) -> Trace:
    return trace_job(job_to_trace(config, world), planted, routing)


def job_to_trace(config: Config, world: World) -> Job:
    """Builds the job. Any adapter's B starts at random, since at zero it would hide every fault in A's gradient."""
    job = build_job(config, world)
    for name, param in job.recipe.description.adapters.items():
        if param.init.is_constant and name in job.model.weights:
            fill(
                job.model.weights[name], name, Init(LINEAR_STD, stacked=param.routed), job.recipe.config.debug.seed or 0
            )
    return job


def precision_of(job: Job) -> str:
    """Names the narrowest precision that the job computes in."""
    narrowest = min(job.dtype, job.optimizer.dtype, key=lambda dtype: dtype.itemsize)
    return "float8" if job.recipe.config.model.converters else str(narrowest).removeprefix("torch.")


def trace_job(
    job: Job, planted: dict[str, float] | None = None, routing: RoutingTrace | None = None, follows_routing: bool = True
) -> Trace:
    """Records the first step's gradients, each step's loss and gradient norm, and each weight's total update.

    `planted` makes the gradients of the weights that it names too large, each by that share.
    With `follows_routing`, a sparse model replays `routing`. Without that, one process records its own.
    """
    config, weights = job.recipe.config, job.model.weights
    follows_routing &= job.recipe.cost.is_sparse
    replayer = Replayer(job, routing) if follows_routing and (routing or job.world.size == 1) else None
    record = Trace(
        losses=[],
        grad_norms=[],
        gradients={},
        precision=precision_of(job),
        kernels=str(job.kernels),
        compiled=config.compile.is_on,
        routing=replayer.trace if replayer else None,
        matrices=set(job.optimizer.matrices),
        frozen={name for name in weights if not weights[name].requires_grad},
    )
    before = {name: _copy(local(weight)) for name, weight in weights.items()}

    def observe(name: str, gradient: Tensor) -> None:
        if planted and name in planted:
            gradient *= 1 + planted[name]
        if not record.losses:
            record.gradients[name] = TracedShard(local_box(weights[name]), _copy(gradient))

    job.optimizer.observers.insert(0, observe)  # so that others see what is planted
    for index in range(config.training.steps):
        with replayer.step(index) if replayer else contextlib.nullcontext():
            result = job.step(job.feed.next())
        if record.routing:
            figures = result.figures()
            record.routing.losses.extend([figures["aux_loss"], figures["router_z_loss"]])
        if job.recipe.cost.mtp_depth:
            record.mtp_losses.append(result.figures()["mtp_loss"])
        if job.recipe.teacher:
            record.distillation_losses.append(result.figures()["distillation_loss"])
        record.losses.append(result.loss.item())
        if result.grad_norm is not None:
            record.grad_norms.append(result.grad_norm.item())
    job.optimizer.observers.remove(observe)
    for name, weight in weights.items():
        after = _copy(local(weight))
        record.updates[name] = TracedShard(local_box(weight), after - before.pop(name))
        record.rounding[name] = config.training.steps * float(np.spacing(np.abs(after).max(initial=0)))
    if record.routing:
        record.routing.buffers.update({name: _copy(buffer) for name, buffer in job.model.buffers()})
    return record


def _copy(tensor: Tensor) -> np.ndarray:
    return tensor.cpu().numpy().copy()

"""Makes one rank compute wrongly. As a plugin, it takes the arguments of `Fault` from FAULT, as JSON."""

import contextlib
import json
import os
from typing import NamedTuple
from unittest import mock

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from torchtitan.kernels import experts
from torchtitan.kernels.saved_ops import MATMULS
from torchtitan.runtime.environment import RESTART_COUNT
from torchtitan.runtime.shards import local
from torchtitan.training import audit, run
from torchtitan.training.supervisor import Supervisor


class Fault(NamedTuple):
    kind: str
    rank: int
    step: int  # the first that suffers
    attempts: int = 1  # in how many of the job's attempts
    ranks: int | None = None  # if set, only an attempt on so many suffers


def flip(tensor):
    """Flips the lowest bit of the largest element, so that no rounding of a sum hides it."""
    if tensor.numel():
        words = tensor.view({2: torch.int16, 4: torch.int32}[tensor.itemsize])
        words[torch.unravel_index(tensor.abs().argmax(), tensor.shape)] ^= 1
    return tensor


class WrongOperators(TorchDispatchMode):
    def __init__(self, is_wrong):
        super().__init__()
        self._is_wrong = is_wrong

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        result = operator(*args, **kwargs or {})
        if self._is_wrong(operator.name()):
            for tensor in result if isinstance(result, list | tuple) else [result]:
                if isinstance(tensor, torch.Tensor) and tensor.is_floating_point():
                    flip(tensor)
        return result


def is_matmul(name):
    return name in MATMULS or name in ("torchtitan::matmul", "torchtitan::matmuls")


@contextlib.contextmanager
def wrong_weight_gradient(model, passes):
    """Spoils one matrix's gradient, and nothing else, in those of the coming passes. The audit's test is spared."""
    module = next(each for name, each in model.stages[0].named_modules() if name.endswith(".wo"))
    count = iter(range(10**6))

    def compute(x):
        weight = module.weight.view_as(module.weight)
        if next(count) in passes:
            weight.register_hook(lambda gradient: flip(gradient.clone()))
        return module.matmul.linear(x, weight)

    with mock.patch.object(module, "compute", compute):
        yield


def wrong_experts():
    grouped_outer = experts.grouped_outer
    return mock.patch.object(experts, "grouped_outer", lambda *arguments: flip(grouped_outer(*arguments)))


def wrong_weight(model):
    flip(local(next(weight for name, weight in model.weights.items() if name.endswith("ffn_norm.weight"))))
    return contextlib.nullcontext()


KINDS = {
    "matmuls": lambda model: WrongOperators(is_matmul),
    "experts": lambda model: wrong_experts(),
    "attention": lambda model: WrongOperators(lambda name: "attention" in name),
    "gradient": lambda model: wrong_weight_gradient(model, range(10**6)),
    "extra pass": lambda model: wrong_weight_gradient(model, [0]),
    "real pass": lambda model: wrong_weight_gradient(model, [1]),
    "weight": wrong_weight,
}


def injected(fault):
    """Returns a patch under which a job suffers the fault."""
    run_steps, steps = run.run_steps, Supervisor.steps

    def faulty_run(job, metrics, supervisor):
        attempt = int(os.environ.get(RESTART_COUNT, 0))
        suffers = attempt < fault.attempts and fault.ranks in (None, job.world.size)
        with contextlib.ExitStack() as stack:

            def faulty_steps():
                for step in steps(supervisor):
                    if (job.world.rank, step) == (fault.rank, fault.step) and suffers:
                        stack.enter_context(KINDS[fault.kind](job.model))
                    yield step

            supervisor.steps = faulty_steps
            return run_steps(job, metrics, supervisor)

    return mock.patch.object(run, "run_steps", faulty_run)


def outlasting_a_restart(rank):
    """Returns a patch under which that rank's matmuls are wrong already in the test at a restart's start-up."""
    kernel_digest = audit.kernel_digest

    def faulty(job):
        is_wrong = job.world.rank == rank and int(os.environ.get(RESTART_COUNT, 0))
        with WrongOperators(is_matmul) if is_wrong else contextlib.nullcontext():
            return kernel_digest(job)

    return mock.patch.object(audit, "kernel_digest", faulty)


if "FAULT" in os.environ:
    injected(Fault(*json.loads(os.environ["FAULT"]))).start()
if "LASTING_FAULT" in os.environ:
    outlasting_a_restart(int(os.environ["LASTING_FAULT"])).start()

"""The digests that an audit compares: of a pass, of a fixed test of the kernels, and of the copies of weights."""

import collections
import contextlib
import functools
from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import FSDPModule
from torch.distributed.tensor import DTensor, Partial, Placement, Replicate, Shard

from torchtitan.kernels.linear import Linear
from torchtitan.kernels.options import Activation
from torchtitan.layout.degrees import round_up
from torchtitan.models.layers.mlp import ApplyExperts
from torchtitan.runtime.digest import tensor_digest
from torchtitan.runtime.keyed_seeds import derive_seed
from torchtitan.runtime.shards import local
from torchtitan.training.job import Job
from torchtitan.training.saving import average_shards, state_shards, weight_shards

# A digest for the forward and for the backward pass of each of a rank's stages. The keys follow the order of
# computation: of n stages, stage i has i and 2n - 1 - i.
Trace = dict[int, int]
Ranks = tuple[int, ...]

_CHUNK = 2**23  # elements, so that the copy of a large gradient takes little memory
_TEST_TOKENS, _TEST_MULTIPLE, _TEST_EXPERTS = 2048, 64, 4
_FOR_NAN = 12345.0


def _digest(tensor: Tensor) -> Tensor:
    """Gives all NaNs one form, and both zeros, since a kernel's vector and scalar code may give different ones."""
    values = torch.atleast_2d(local(tensor))
    rows = max(1, _CHUNK // max(1, values.shape[1:].numel()))
    total = torch.zeros((), dtype=torch.int64, device=values.device)
    for index, part in enumerate(values.split(rows)):
        plain = (part + 0).nan_to_num_(_FOR_NAN, torch.inf, -torch.inf) if part.is_floating_point() else part
        total += tensor_digest(plain, [index * rows, *[0] * (values.ndim - 1)])
    return total


def _joined(digests: Iterable[Tensor]) -> int:
    """Waits for the device. A sum would not do, since errors at one index of two tensors could cancel in it."""
    return derive_seed(*sorted(map(int, digests)))


class PassDigests:
    """Collects what this rank computes in one pass: each stage's output, and its gradients before any reduction."""

    def __init__(self, job: Job) -> None:
        plan = job.recipe.pipeline
        indices = plan.stages_of(job.meshes.pp.get_local_rank()) if plan else [0]
        self._stages = dict(zip(indices, job.model.stages, strict=True))
        self._last = 2 * (len(plan.stages) if plan else 1) - 1
        self._found: dict[int, list[Tensor]] = {key: [] for index in indices for key in (index, self._last - index)}
        self._hooks, self._hooked = contextlib.ExitStack(), set[Tensor]()

    @contextlib.contextmanager
    def recording(self) -> Iterator[None]:
        """The hooks are on stages, FSDP's units and weights, so they all lie outside what is compiled."""
        with self._hooks:
            for index, stage in self._stages.items():
                backward = self._last - index
                self._hooks.enter_context(stage.register_forward_hook(functools.partial(self._after, index)))
                self._hooks.enter_context(stage.register_forward_pre_hook(functools.partial(self._before, backward)))
                for unit in (each for each in stage.modules() if each is stage or isinstance(each, FSDPModule)):
                    hook = functools.partial(self._after_gathering, backward)
                    self._hooks.enter_context(unit.register_forward_pre_hook(hook))
            yield
        self._hooked.clear()

    def trace(self) -> Trace:
        return {key: _joined(digests) for key, digests in self._found.items()}

    def _after(self, key: int, stage: nn.Module, args: Any, output: Tensor) -> None:
        self._add(key, output)

    def _before(self, key: int, stage: nn.Module, args: Any) -> None:
        self._watch_gradient(key, args[0])

    def _after_gathering(self, key: int, unit: nn.Module, args: Any) -> None:
        for weight in unit.parameters():
            if weight not in self._hooked:
                self._hooked.add(weight)
                self._watch_gradient(key, weight)

    def _watch_gradient(self, key: int, tensor: Tensor) -> None:
        if tensor.requires_grad:
            self._hooks.enter_context(tensor.register_hook(functools.partial(self._add, key)))

    def _add(self, key: int, tensor: Tensor | None) -> None:
        if tensor is not None:
            self._found[key].append(_digest(tensor))


def kernel_digest(job: Job) -> int:
    """Runs the job's kinds of matmul forward and backward on fixed inputs, at about the size of one of its layers."""
    device, kernels, recipe = job.world.device, job.kernels, job.recipe
    generator = torch.Generator(device).manual_seed(0)
    tokens = round_up(min(_TEST_TOKENS, recipe.max_seq_len), _TEST_MULTIPLE)
    dim = round_up(recipe.shape.dim, _TEST_MULTIPLE)
    leaves: list[Tensor] = []

    def drawn(*shape: int, dtype: torch.dtype = job.dtype) -> nn.Parameter:
        values = torch.rand(shape, generator=generator, device=device).sub_(0.5)
        leaves.append(leaf := nn.Parameter(values.to(dtype)))
        return leaf

    with torch.device("meta"):
        linears = [Linear(dim, dim, kernels.matmul) for _ in range(3)]
    for linear in linears:
        linear.weight = drawn(dim, dim)
    x, index = drawn(1, tokens, dim), torch.arange(tokens, device=device)[None]
    outputs = [linears[0](x), *kernels.matmul.project(x, *linears[1:])]
    if kernels.loss:
        outputs.append(kernels.loss(x, drawn(dim, dim), index % dim))
    if recipe.cost.is_sparse:
        activation = Activation()
        matrices = [drawn(_TEST_EXPERTS, dim, dim) for _ in range(3 if activation.gated else 2)]
        choices = torch.stack([index, index + 1], dim=-1) % _TEST_EXPERTS
        outputs.append(
            ApplyExperts(activation, kernels)(x, drawn(1, tokens, 2, dtype=torch.float32), choices, *matrices)
        )
    # Each output alone, since the rounding of a sum of their gradients could hide an error in one.
    digests = list(map(_digest, outputs))
    for output in outputs:
        gradients = torch.autograd.grad(output, leaves, output.detach(), retain_graph=True, allow_unused=True)
        digests += [_digest(gradient) for gradient in gradients if gradient is not None]
    return _joined(digests)


def sum_order_digest(job: Job) -> int:
    """Sums fixed terms over this rank's tensor- and context-parallel groups, in the order that their back end has."""
    device, digests = job.world.device, []
    for mesh in (each for each in (job.meshes.tp, job.meshes.cp) if each.size() > 2):
        generator = torch.Generator(device).manual_seed(mesh.get_local_rank())
        shape = round_up(job.recipe.max_seq_len // job.meshes.cp.size(), mesh.size()), job.recipe.shape.dim
        terms = DTensor.from_local(torch.randn(shape, generator=generator, device=device), mesh, [Partial()])
        digests += [_digest(terms.redistribute(mesh, [placement])) for placement in (Shard(0), Replicate())]
    return _joined(digests)


def copy_digests(job: Job) -> dict[Ranks, int]:
    """Digests the weights, optimizer state and routers' buffers that other ranks hold too, by the ranks that do."""
    # NCCL may order the sums of two groups differently, so on GPUs only exact sums keep tensor-parallel copies equal.
    across_tp = job.world.device.type == "cpu" or job.recipe.config.training.bitwise

    @functools.cache
    def holders(mesh: DeviceMesh, placements: tuple[Placement, ...]) -> Ranks:
        axes = zip(mesh.mesh_dim_names or (), placements, mesh.get_coordinate() or (), strict=True)
        index = (slice(None) if how.is_replicate() and (across_tp or name != "tp") else at for name, how, at in axes)
        return tuple(mesh.mesh[tuple(index)].flatten().tolist())

    copies: dict[Ranks, list[Tensor]] = collections.defaultdict(list)
    for name, weight in job.model.weights.items():
        if isinstance(weight, DTensor) and len(ranks := holders(weight.device_mesh, weight.placements)) > 1:
            own = weight_shards(job, [name])
            copies[ranks] += [
                shard.values for shard in (own | state_shards(job, own) | average_shards(job, own)).values()
            ]
    if job.model.description.is_built_in and job.meshes.dp.size() > 1 and (buffers := job.model.buffers()):
        copies[tuple(job.meshes.dp.mesh.tolist())] += [buffer for _, buffer in buffers]
    return {ranks: _joined([*map(tensor_digest, tensors)]) for ranks, tensors in copies.items()}

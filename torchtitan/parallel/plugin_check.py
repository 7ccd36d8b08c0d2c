"""Refuses a plugin's own module where a layout, a document mask or the KV cache would change what it computes.

All of these assume that tokens meet only in `attend`, and that the plan names every part. A module declares neither,
so a copy with random weights reads a few tokens, and shows what depends on what.
"""

import contextlib
import functools
import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from torchtitan.config.schema import ParallelismConfig
from torchtitan.errors import InputError, shown
from torchtitan.kernels.choice import Workload, choose_kernels
from torchtitan.layout.degrees import Layout
from torchtitan.layout.pipeline import PipelinePlan
from torchtitan.log import logger
from torchtitan.models.build import build_module
from torchtitan.models.families import family_of
from torchtitan.models.layers.norm import ProjectionNorm
from torchtitan.models.plan import ShardingPlan, Sublayer
from torchtitan.models.shape import ModelShape
from torchtitan.parallel.context import replace_backend
from torchtitan.parallel.parts import blocks_of, child
from torchtitan.parallel.tensor import is_split, own_plan

_LENGTH = 32
_LONGEST = 2048  # tokens that are read before a parameter counts as unused
_TOLERANCE = 1e-4  # as a share of a tensor's largest value
_SMALL = 2**16  # a parameter of up to so many elements has values of its own


def check_module(
    shape: ModelShape,
    layout: Layout,
    settings: ParallelismConfig,
    device: torch.device,
    pipeline: PipelinePlan | None = None,
    document_masking: bool = False,
    uses_fsdp: bool = False,
) -> None:
    """Raises `InputError` if the family is a plugin's module that such a job would compute wrongly.

    `uses_fsdp` is for a job that has FSDP even on one rank.
    """
    family = family_of(shape)
    if not family.handwritten:
        return
    try:
        _check_parameters(build_module(shape), family.plan, layout, pipeline, uses_fsdp or layout.ranks > 1)
        if document_masking and (part := _Probe(shape, device, masking=True).mixing_documents()):
            raise _Unsuited(
                f"{part} mixes tokens outside `attend`, so one document or conversation would see the one before it. "
                "Start afresh wherever `positions` is 0, or train on plain text with data.document_masking = false."
            )
        if layout.cp > 1 and (part := _Probe(shape, device).mixing_without_attend(_TokenAlone())):
            raise _Unsuited(
                f"{part} mixes tokens outside `attend`, or counts their positions itself, and a rank of context "
                "parallelism holds only part of a sequence. Set parallelism.context_parallel_degree = 1."
            )
        if layout.tp > 1:
            _check_tensor_parallel(_Probe(shape, device), layout.tp, settings)
    except _Unsuited as error:
        raise InputError(f"model.name = {shown(shape.family)}: {error}") from None


def check_parameters_are_used(shape: ModelShape, device: torch.device, seq_len: int) -> None:
    """Raises `InputError` if the family is a plugin's module with a trainable parameter that it never reads."""
    if not family_of(shape).handwritten:
        return
    probe = _Probe(shape, device)
    # A short text may miss one that only some tokens or positions use, such as an expert.
    if probe.unread(min(seq_len, _LENGTH)) and (unread := probe.unread(min(seq_len, _LONGEST))):
        more = f" and {len(unread) - 1} more" if len(unread) > 1 else ""
        raise InputError(
            f"model.name = {shown(shape.family)}: its forward pass never reads the parameter {unread[0]}{more}. Use "
            "it, freeze it with requires_grad = False, or remove it."
        )


def suits_the_cache(shape: ModelShape, device: torch.device) -> bool:
    """Whether the model can generate from the keys and values of one call to `attend` in each block."""
    if not family_of(shape).handwritten:
        return True
    probe, backend = _Probe(shape, device), _TokenAlone()
    lacking = [name for name, module in probe.sublayers(probe.plan.attention) if not hasattr(module, "attend")]
    try:
        if part := probe.mixing_without_attend(backend):
            reason = f"{part} mixes tokens outside `attend`, or counts their positions itself"
        elif lacking or backend.calls != 2 * len(blocks_of(probe.model, probe.plan)):  # the probe reads two texts
            reason = "not every block calls `attend` exactly once"
        else:
            return True
    except _Unsuited as error:
        reason = str(error).rstrip(".")
    logger.warning(f"note: {shape.family} generates without the KV cache, which is slower: {reason}.")
    return False


class _Unsuited(Exception):
    """What is wrong with the module, and the way out."""


def _check_parameters(
    model: nn.Module, plan: ShardingPlan, layout: Layout, pipeline: PipelinePlan | None, uses_fsdp: bool
) -> None:
    ends = (plan.embedding, plan.positions, plan.final_norm, plan.head)
    halves = {"attention": plan.attention, "feed_forward": plan.mlp}
    owners: dict[Tensor, tuple[str, str]] = {}
    for name, weight in model.named_parameters(remove_duplicate=False):
        part, *within = name.split(".")
        layer = within[0] if part == plan.blocks else None
        if layer is None and part not in ends and (layout.tp > 1 or pipeline):
            raise _Unsuited(
                f"the parameter {name} is in no part that the plan names, so tensor and pipeline parallelism cannot "
                "place it. Move it into one of those parts, or set both degrees to 1."
            )
        if layer is not None and pipeline:
            stages = [stage for stage in pipeline.stages if any(f"layers.{layer}.{half}" in stage for half in halves)]
            named = (each for half in halves.values() for each in (half.name, half.norm, half.post_norm))
            if len(stages) > 1 and within[1] not in named:
                raise _Unsuited(
                    f"the parameter {name} is in neither branch that the plan names, and the pipeline divides its "
                    "block. Move it into a branch, or give parallelism.pipeline_parallel_split_points whole layers."
                )
        if uses_fsdp and weight.ndim == 0:
            raise _Unsuited(f"the parameter {name} has no dimension, and FSDP needs one. Give it the shape (1,).")
        first, owner = owners.setdefault(weight, (name, layer or part))
        is_tied_head = {first, name} == {f"{plan.embedding}.weight", f"{plan.head}.weight"}
        if uses_fsdp and owner != (layer or part) and not is_tied_head:
            raise _Unsuited(
                f"{first} and {name} are one parameter, and FSDP would make two of it. Only the embedding and the "
                "head can share one. Give each part its own, or run on one rank in float32."
            )


def _check_tensor_parallel(probe: "_Probe", degree: int, settings: ParallelismConfig) -> None:
    plan, split, gathered = probe.plan, {}, []
    for half, key in ((plan.attention, "tensor_parallel_attention_layers"), (plan.mlp, "tensor_parallel_mlp_layers")):
        for name, module in probe.sublayers(half):
            if is_split(int(name.split(".")[-2]), getattr(settings, key)):
                split[name] = module, own_plan(module, half), key
            if name in split or half is plan.attention:
                gathered.append(module)
    if part := probe.mixing_outside(gathered):
        raise _Unsuited(
            f"{part} mixes tokens outside attention, where a rank of tensor parallelism holds only part of a sequence. "
            "Move that into the attention branch, or set parallelism.tensor_parallel_degree = 1."
        )
    calls = probe.calls_of([module for module, _, _ in split.values()])
    for name, (module, half, key) in split.items():
        if module in calls and not _shares_add_up(module, half, degree, *calls[module]):
            linears = tuple(f"{linear}." for linear in (*half.columns, *half.rows))
            others = [f"{name}.{each}" for each, _ in module.named_parameters() if not each.startswith(linears)]
            uncovered = f" The plan does not cover {', '.join(others[:4])}." if others else ""
            raise _Unsuited(
                f"{name} is not the sum of the {degree} shares into which the plan's columns and rows divide it."
                f"{uncovered} Leave its layer out of parallelism.{key}, or set parallelism.tensor_parallel_degree = 1."
            )


@torch.no_grad()
def _shares_add_up(module: nn.Module, half: Sublayer, degree: int, args: Any, kwargs: Any, whole: Any) -> bool:
    """Runs the sublayer as each rank would, with that rank's share of the weights."""
    if any(isinstance(each, ProjectionNorm) for each in module.children()):  # it sums over the ranks by itself
        return True
    total: Any = 0
    try:
        for rank in range(degree):
            shares = {}
            for name, dim in {**dict.fromkeys(half.columns, 0), **dict.fromkeys(half.rows, 1)}.items():
                linear: Any = module.get_submodule(name)
                shares[f"{name}.weight"] = linear.weight.chunk(degree, dim)[rank]
                if linear.bias is not None:
                    shares[f"{name}.bias"] = linear.bias / degree if dim else linear.bias.chunk(degree)[rank]
            total = total + torch.func.functional_call(module, shares, args, kwargs)
    except Exception:  # a plugin's code may fail in any way on widths that it does not expect
        return False
    return not _differ(total, whole)


def _differ(found: Tensor, expected: Tensor) -> bool:
    return found.shape != expected.shape or bool((found - expected).abs().max() > _TOLERANCE * expected.abs().max())


class _TokenAlone:
    """An attention back end whose output for a token depends on its own query, key and value, and on no other's."""

    calls = 0

    def attend(self, q: Tensor, k: Tensor, v: Tensor, positions: Any = None, window: Any = None) -> Tensor:
        self.calls += 1
        k, v = (each.repeat_interleave(q.size(1) // k.size(1), dim=1) for each in (k, v))
        return v + (q + k).tanh().mean(-1, keepdim=True)


class _Reads(TorchFunctionMode):
    """Notes the id of each parameter that is given to a function of PyTorch's, or is taken from its module.

    Only the second shows one that goes straight into a kernel of the plugin's own.
    """

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.ids: set[int] = set()
        note = self._note

        class Parameters(dict[str, nn.Parameter | None]):
            def __getitem__(self, name: str) -> nn.Parameter | None:
                note(weight := super().__getitem__(name))
                return weight

        for module in model.modules():
            module._parameters = Parameters(module._parameters.items())

    def __torch_function__(self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None) -> Any:
        self._note([args, kwargs])
        return func(*args, **kwargs or {})

    def _note(self, value: Any) -> None:
        if isinstance(value, nn.Parameter):
            self.ids.add(id(value))
        elif isinstance(value, list | tuple | Mapping | nn.ParameterList):
            for each in value.values() if isinstance(value, Mapping) else value:
                self._note(each)


class _Probe:
    """The module at its real sizes. Its large weights overlap, so it takes the memory of the largest one."""

    def __init__(self, shape: ModelShape, device: torch.device, masking: bool = False) -> None:
        self.plan = family_of(shape).plan
        self.model = build_module(shape, choose_kernels(device, "auto", True, Workload(document_masking=masking)))
        self._trainable = {name for name, weight in self.model.named_parameters() if weight.requires_grad}
        self._vocab_size = shape.vocab_size
        self._generator = generator = torch.Generator(device).manual_seed(0)
        _give_random_weights(self.model, shape.dim, generator)
        self.model.to(device).eval()
        length = min(_LENGTH, shape.max_positions or _LENGTH)
        self._columns = torch.arange(length, device=device)
        self._tokens = torch.randint(shape.vocab_size, (length,), generator=generator, device=device)
        self._others = (self._tokens + shape.vocab_size // 2) % shape.vocab_size
        self._kept = self._columns[length // 8 :: 3]

    def sublayers(self, half: Sublayer) -> Iterator[tuple[str, nn.Module]]:
        for layer, block in blocks_of(self.model, self.plan).items():
            if (module := child(block, half.name)) is not None:
                yield f"{self.plan.blocks}.{layer}.{half.name}", module

    @torch.no_grad()
    def unread(self, length: int) -> list[str]:
        """The trainable parameters that a training pass over so many tokens does not read."""
        device = self._generator.device
        tokens = torch.randint(self._vocab_size, (1, length), generator=self._generator, device=device)
        try:
            with _Reads(self.model) as reads:
                self.model.train()(tokens, torch.arange(length, device=device)[None])
        except Exception:  # it shows nothing, and the job's own batch may well suit the module
            return []
        return [
            name
            for name, weight in self.model.named_parameters()
            if name in self._trainable and id(weight) not in reads.ids
        ]

    def mixing_documents(self) -> str | None:
        """The first part whose output for a second document depends on the first."""
        second = self._columns[len(self._columns) // 3 :]
        return self._first_to_change(second, second, torch.cat([self._columns[: -len(second)], second - second[0]]))

    def mixing_without_attend(self, backend: _TokenAlone) -> str | None:
        """The first part whose output for a token depends on more than that token and its given position."""
        for _, attention in self.sublayers(self.plan.attention):
            replace_backend(attention, backend)
        return self._first_to_change(self._kept, self._kept.flip(0) - 1, self._columns)

    def mixing_outside(self, sublayers: list[nn.Module]) -> str | None:
        """The first part, other than those, whose output for a token depends on another token."""
        with contextlib.ExitStack() as hooks:
            for module in sublayers:
                hooks.enter_context(module.register_forward_hook(lambda _, args, __: args[0]))
            return self._first_to_change(self._kept, self._kept, self._columns)

    def calls_of(self, modules: list[nn.Module]) -> dict[nn.Module, tuple[Any, ...]]:
        """The arguments, keywords and output of each."""
        calls: dict[nn.Module, tuple[Any, ...]] = {}

        def note(module: nn.Module, *call: Any) -> None:
            calls[module] = call

        with contextlib.ExitStack() as hooks:
            for module in modules:
                hooks.enter_context(module.register_forward_hook(note, with_kwargs=True))
            self._read(self._tokens, self._columns)
        return calls

    def _first_to_change(self, kept: Tensor, moved: Tensor, positions: Tensor) -> str | None:
        """Reads two texts. The tokens `kept` of the first are at `moved` in the second, and all others differ."""
        tokens = self._others.index_copy(0, moved, self._tokens[kept])
        texts = (self._tokens, positions), (tokens, positions.index_copy(0, moved, positions[kept]))
        first, second = (self._read(*text) for text in texts)
        pairs = zip(first, second, strict=False)
        return next((part for (part, x), (_, y) in pairs if _differ(y[0, moved], x[0, kept])), None)

    @torch.no_grad()
    def _read(self, tokens: Tensor, positions: Tensor) -> list[tuple[str, Tensor]]:
        """Each [1, seq, width] that enters or leaves a block or a branch, in order, with the part that made it."""
        seen: list[tuple[str, Tensor]] = []
        root = f"{type(self.model).__name__}.forward"
        parts = [(f"{self.plan.blocks}.{layer}", block) for layer, block in blocks_of(self.model, self.plan).items()]
        parts += [*self.sublayers(self.plan.attention), *self.sublayers(self.plan.mlp)]

        def note(part: str, module: nn.Module, *values: Any) -> None:
            value = values[-1][0] if isinstance(values[-1], tuple) and values[-1] else values[-1]
            if isinstance(value, Tensor) and value.shape[:2] == (1, len(tokens)):
                seen.append((part, value.clone()))

        with contextlib.ExitStack() as hooks:
            for name, module in parts:
                caller = name.rpartition(".")[0]
                before = functools.partial(note, root if caller == self.plan.blocks else caller)
                hooks.enter_context(module.register_forward_pre_hook(before))
                hooks.enter_context(module.register_forward_hook(functools.partial(note, name)))
            try:
                note(root, self.model, self.model(tokens[None], positions[None]))
            except InputError:
                raise
            except Exception as error:
                cause = " ".join(f"{type(error).__name__}: {error}".split())[:300].rstrip(".")
                raise _Unsuited(f"its forward(tokens, positions) fails on {len(tokens)} tokens: {cause}.") from None
        return seen


def _give_random_weights(model: nn.Module, dim: int, generator: torch.Generator) -> None:
    """Not the initial ones, which may turn a layer off with zeros. Gains are positive, so that a logarithm works."""
    names = {weight: name for name, weight in model.named_parameters()}
    normal = functools.partial(torch.randn, generator=generator, device=generator.device)
    step = 64  # between the starts of two large weights, which keeps them aligned
    pool = normal(max(weight.numel() for weight in names) + step * len(names)).mul_(dim**-0.5)
    values = {}
    for index, (weight, name) in enumerate(names.items()):
        if not weight.is_floating_point():
            value = torch.zeros_like(weight, device=generator.device)
        elif weight.ndim < 2:
            value = normal(weight.shape) * 0.02 if name.endswith("bias") else normal(weight.shape).sigmoid()
        elif weight.numel() <= _SMALL:
            value = normal(weight.shape) * max(1, math.prod(weight.shape[1:])) ** -0.5
        else:
            value = pool[step * index :][: weight.numel()].view(weight.shape)
        values[weight] = nn.Parameter(value, requires_grad=False)
    for module in model.modules():
        for name, weight in list(module.named_parameters(recurse=False, remove_duplicate=False)):
            setattr(module, name, values[weight])

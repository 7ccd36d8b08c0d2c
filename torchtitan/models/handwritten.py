"""Adapts a module that a plugin writes itself to `ModelDescription`, so that nothing else treats it apart."""

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor, nn

from torchtitan.errors import InputError
from torchtitan.kernels.choice import Kernels, choose_kernels
from torchtitan.kernels.score import score_logits
from torchtitan.layout.model_cost import LayerCost, MixerCost, ModelCost
from torchtitan.models import families
from torchtitan.models.description import ModelDescription
from torchtitan.models.family import Family, Flavor
from torchtitan.models.init import only_parameters_on_meta
from torchtitan.models.layers.cache import GenerationCache, LayerCache
from torchtitan.models.layers.head import Head, at_positions
from torchtitan.models.layers.norm import ProjectionNorm
from torchtitan.models.shape import ModelShape
from torchtitan.models.specs.decoder import StageUnit
from torchtitan.models.specs.mixer import MixerRules
from torchtitan.models.specs.params import Init, Params, ParamSpec, Role

_FLOP_COUNTS = ("block_matrix_size", "block_flops", "head_flops", "flops_per_token")
_ANY_VOCABULARY = 2**18  # until the tokenizer is read; it holds any token that a module may name

Builder = Callable[[ModelShape, Kernels, float], nn.Module]
Initialiser = Callable[[str, ModelShape, bool], Init]


@dataclass(frozen=True)
class Sublayer:
    """One of a block's two residual branches. The block skips it once its attribute is None."""

    name: str
    norm: str
    columns: tuple[str, ...]  # linears whose outputs tensor parallelism splits; these and the rows may have biases
    rows: tuple[str, ...]  # linears whose inputs it splits
    # Its attribute `(x, *columns) -> outputs`, if it reads its input through that alone, and treats each position
    # alone after the rows. Async tensor parallelism replaces it, and can then overlap all the sublayer's collectives.
    project: str | None = None
    post_norm: str | None = None  # a second norm, of the branch's output


@dataclass(frozen=True)
class ShardingPlan:
    """Names the parts of a hand-written module."""

    embedding: str
    blocks: str  # a ModuleDict keyed by layer index, so that names survive a pipeline's split
    # It calls its attribute `attend(q, k, v, positions)`, which CP and the KV cache replace.
    attention: Sublayer
    mlp: Sublayer
    final_norm: str
    head: str
    positions: str | None = None  # an embedding of learned positions, which goes wherever `embedding` goes


def register_model(
    name: str,
    build: Builder,
    *,
    flavors: Mapping[str, Flavor],
    init: Initialiser,
    plan: ShardingPlan,
    rope_theta: float = 10_000.0,
    shape_type: type[ModelShape] = ModelShape,
    unused_keys: Collection[str] = (),
) -> None:
    """Adds a family that `model.name` can choose. It replaces any other of that name, except a Llama.

    `build(shape, kernels, dropout)` makes the whole model, with its parameters on the meta device.
    `init(parameter_name, shape, depth_init)` gives the distribution of that parameter's initial values.
    `plan` names the model's parts for the parallel code.
    `shape_type` is a subclass of `ModelShape`. Each dataclass field that it adds becomes a key of `[model]`.
    `unused_keys` are keys of `[model]` that the family does not read. A job that sets one is refused.
    """
    family = Family(
        name.lower(),
        dict(flavors),
        shape_type,
        defaults={"rope_theta": rope_theta},
        unused_keys=tuple(unused_keys),
        describe=functools.cache(functools.partial(_HandwrittenDescription, build, init, plan)),
    )
    families.add(family)


class _HandwrittenAttention(MixerRules):
    """A sublayer that mixes tokens by calling its attribute `attend`. Start-up's probes test that it does no more."""

    supports_tensor_parallel = supports_context_parallel = supports_cache = True

    def apply_context_parallel(self, module: nn.Module, context: Any) -> None:
        self.set_attention(module, context.attention)

    def set_attention(self, module: nn.Module, backend: Any) -> Any:
        previous, module.attend = SimpleNamespace(attend=getattr(module, "attend", None)), backend.attend
        return previous


class _HandwrittenDescription(ModelDescription):
    """Everything here is read from the plan, and from a copy of the module on the meta device."""

    def __init__(
        self, build: Builder, init: Initialiser, plan: ShardingPlan, shape: ModelShape, depth_init: bool
    ) -> None:
        self._build, self._init, self._plan, self._depth_init = build, init, plan, depth_init
        self.shape, self.blocks = shape, plan.blocks
        self._sized = shape if shape.vocab_size else dataclasses.replace(shape, vocab_size=_ANY_VOCABULARY)
        kernels = choose_kernels(torch.device("cpu"), reference=True)
        with torch.device("meta"):
            self._model = build(self._sized, kernels, 0.0)
        self._check_plan()
        self.units = tuple(self._units())
        self.cost = self._measure()

    def _blocks(self) -> Iterator[tuple[str, nn.Module]]:
        return self._model.get_submodule(self.blocks).named_children()

    def _check_plan(self) -> None:
        plan = self._plan
        parts = (plan.embedding, plan.positions, plan.blocks, plan.final_norm, plan.head)
        absent = [name for name in parts if name and not hasattr(self._model, name)]
        if not absent:
            for layer, block in self._blocks():
                branches = (plan.attention.name, plan.mlp.name)
                absent += [f"{plan.blocks}.{layer}.{name}" for name in branches if not hasattr(block, name)]
        if absent:
            raise InputError(
                f"The plan of {self._setting} names {absent[0]}, which its module lacks. Correct the plan, or set a "
                "branch that a block does not have to None."
            )

    def _units(self) -> Iterator[StageUnit]:
        plan = self._plan

        def paths(layer: int, branch: Sublayer) -> tuple[str, ...]:
            names = filter(None, (branch.name, branch.norm, branch.post_norm))
            return tuple(f"{plan.blocks}.{layer}.{name}" for name in names)

        embeddings = tuple(filter(None, (plan.embedding, plan.positions)))
        yield StageUnit("tok_embeddings", "embedding", plan.embedding, embeddings)
        for layer in (int(key) for key, _ in self._blocks()):
            first, second = paths(layer, plan.attention), paths(layer, plan.mlp)
            mixer = _HandwrittenAttention()
            yield StageUnit(f"layers.{layer}.attention", "mixer", first[0], first, layer, mixer, plan.attention.project)
            yield StageUnit(
                f"layers.{layer}.feed_forward", "mlp", second[0], second, layer, projection=plan.mlp.project
            )
        yield StageUnit("norm", "norm", plan.final_norm, (plan.final_norm,))
        yield StageUnit("output", "head", plan.head, (plan.head,))

    def _measure(self) -> ModelCost:
        """The shape's own count of FLOPs is used only if its class overrides one of them."""
        plan, shape, layers = self._plan, self.shape, []
        for _, block in self._blocks():
            attention, mlp = getattr(block, plan.attention.name), getattr(block, plan.mlp.name)
            mixer = MixerCost(
                weights=_matrix_elements(attention),
                tp_sizes=(("heads", shape.n_heads), ("key-value heads", shape.n_kv_heads)),
                n_heads=shape.n_heads,
                n_kv_heads=shape.n_kv_heads,
                head_dim=shape.head_dim,
            )
            row: Any = dict(mlp.named_modules()).get(plan.mlp.rows[0]) if mlp and plan.mlp.rows else None
            width = shape.ffn_hidden_dim if row is None else row.weight.size(1)
            layers.append(LayerCost(mixer, width, _matrix_elements(mlp), mlp_inputs=len(plan.mlp.columns)))
        weights = set(self._model.parameters())
        if not shape.vocab_size:
            for name in (plan.embedding, plan.head):
                weights -= set(self._model.get_submodule(name).parameters())
        counts_itself = any(getattr(type(shape), name) is not getattr(ModelShape, name) for name in _FLOP_COUNTS)
        return ModelCost(
            layers=tuple(layers),
            units={unit.name: unit.layer for unit in self.units},
            vocab_size=shape.vocab_size,
            parameters=sum(weight.numel() for weight in weights),
            head_flops=shape.head_flops,
            own_flops=shape.flops_per_token if counts_itself else None,
        )

    def _declared_params(self) -> Params:
        params: Params = {}
        first_names: dict[Tensor, str] = {}
        tp_dims = self._tp_dims()
        for name, weight in self._model.named_parameters(remove_duplicate=False):
            first = first_names.setdefault(weight, name)
            init = self._init(name, self._sized, self._depth_init) if first == name else params[first].init
            params[name] = ParamSpec(
                tuple(weight.shape),
                init,
                self._role(name, weight, init),
                tp_dims.get(weight),
                trainable=weight.requires_grad,
                tied_to=None if first == name else first,
            )
        return params

    def _tp_dims(self) -> dict[Tensor, int]:
        plan, model = self._plan, self._model
        dims: dict[Tensor, int] = dict.fromkeys(model.get_submodule(plan.head).parameters(), 0)
        dims |= {model.get_parameter(f"{path}.weight"): 0 for path in self.embedding.modules}
        for _, block in self._blocks():
            for branch in (plan.attention, plan.mlp):
                if (sublayer := getattr(block, branch.name)) is None:
                    continue
                for path, module in sublayer.named_modules():
                    if path in branch.columns or isinstance(module, ProjectionNorm):
                        dims |= dict.fromkeys(module.parameters(recurse=False), 0)
                    elif path in branch.rows:
                        dims[module.weight] = 1
        return dims

    def _role(self, name: str, weight: Tensor, init: Init) -> Role:
        """The owner's type decides if it can. Otherwise gains and biases start as constants, and matrices do not."""
        owner, unit = self._model.get_submodule(name.rpartition(".")[0]), self.unit_of(name)
        if isinstance(owner, nn.Embedding):
            return "embedding"
        if weight is getattr(owner, "bias", None):
            return "bias"
        if unit and unit.kind == "head":
            return "head"
        is_planned_norm = unit and (unit.kind == "norm" or not name.startswith(f"{unit.module}."))
        if is_planned_norm or isinstance(owner, nn.LayerNorm | nn.RMSNorm | nn.GroupNorm):
            return "norm"
        is_matrix = weight.ndim == 2 and (isinstance(owner, nn.Linear) or not init.is_constant)
        return "matrix" if is_matrix and self.layer_of(name) is not None else "other"

    def linears(self, unit: StageUnit, tp_dim: int) -> tuple[str, ...]:
        branch = self._plan.attention if unit.kind == "mixer" else self._plan.mlp
        return branch.rows if tp_dim else branch.columns

    def build(self, kernels: Kernels, dropout: float, seed: int) -> nn.Module:
        if next(self._model.buffers(), None) is None:
            with torch.device("meta"):
                return self._build(self.shape, kernels, dropout)
        with only_parameters_on_meta(seed):
            return self._build(self.shape, kernels, dropout)

    def logits_at(
        self, stage: nn.Module, x: Tensor, positions: Tensor, at: Tensor, cache: GenerationCache | None = None
    ) -> Tensor:
        """The module takes neither `cache` nor `at`, so they reach it through `attend` and its `Head`."""
        with contextlib.ExitStack() as stack:
            if cache is not None:
                for layer, block in stage.get_submodule(self.blocks).named_children():
                    attention = getattr(block, self._plan.attention.name)
                    cached = functools.partial(_attend_with_cache, attention.attend, cache[int(layer)])
                    stack.enter_context(_replaced(attention, "attend", cached))
            if isinstance(head := getattr(stage, self._plan.head), Head):
                stack.enter_context(_replaced(head, "at", at))
            logits = stage(x, positions, None)
        return (logits if logits.size(1) == 1 else at_positions(logits, at))[:, 0]

    def scorer(self) -> Callable[[nn.Module, Tensor, Tensor, Tensor], Tensor]:
        heads: dict[nn.Module, Head | None] = {}

        def score(stage: nn.Module, x: Tensor, positions: Tensor, labels: Tensor) -> Tensor:
            if stage not in heads:
                heads[stage] = _head_with_the_loss(stage, x, positions, labels)
            if (head := heads[stage]) is None:  # the module's own loss may hold more than the cross-entropy
                return score_logits(stage(x, positions, None), labels)
            with _replaced(head, "scoring", True):
                return stage(x, positions, labels)

        return score


def _matrix_elements(module: nn.Module | None) -> int:
    return 0 if module is None else sum(weight.numel() for weight in module.parameters() if weight.ndim > 1)


def _attend_with_cache(
    attend: Any, cache: LayerCache, q: Tensor, k: Tensor, v: Tensor, *args: Any, **kwargs: Any
) -> Tensor:
    """The further arguments are `positions` and `window`."""
    cache.store(k, v)
    window = args[1] if len(args) > 1 else kwargs.get("window")
    return cache.attend(q, window) if cache.is_decoding else attend(q, k, v, *args, **kwargs)


def _head_with_the_loss(stage: nn.Module, *inputs: Tensor) -> Head | None:
    """Returns the `Head` whose result the module returns untouched, if any. It can score without the whole logits."""
    results: dict[Any, Tensor] = {}
    with contextlib.ExitStack() as stack:
        for head in stage.modules():
            if isinstance(head, Head) and type(head).forward is Head.forward:
                stack.enter_context(head.register_forward_hook(lambda head, _, result: results.update({head: result})))
        loss = stage(*inputs)
    return next((head for head, result in results.items() if result is loss), None)


@contextlib.contextmanager
def _replaced(module: nn.Module, name: str, value: Any) -> Iterator[None]:
    before = getattr(module, name)
    setattr(module, name, value)
    try:
        yield
    finally:
        setattr(module, name, before)


def find_blocks(model: nn.Module, given: Iterable[nn.Module] | None = None) -> list[nn.Module]:
    """Returns the blocks of a module that has no plan, for `shard` and `make_train_step`.

    Unless they are `given`, they are the members with weights of each outermost list, dict or sequence of modules.
    """
    if given is None:
        return list(dict.fromkeys(_members(model)))
    blocks, inside = list(dict.fromkeys(given)), set(model.modules())
    if not inside.issuperset(blocks):
        raise ValueError("Each of `blocks` must be a submodule of the model.")
    return blocks


def _members(module: nn.Module) -> Iterable[nn.Module]:
    for member in module.children():
        if not _is_container(module) or isinstance(member, nn.ModuleList | nn.ModuleDict):  # those have no forward
            yield from _members(member)
        elif next(member.parameters(), None) is not None:
            yield member


def _is_container(module: nn.Module) -> bool:
    return isinstance(module, nn.ModuleList | nn.ModuleDict | nn.Sequential)

"""Families whose module a plugin writes itself, for an architecture that the layer specs cannot express."""

import dataclasses
import functools
from collections.abc import Callable, Collection, Iterable, Mapping

from torch import nn

from torchtitan.errors import InputError, shown
from torchtitan.kernels.choice import Kernels
from torchtitan.layout.model_cost import LayerCost, ModelCost
from torchtitan.models import families
from torchtitan.models.build import build_module
from torchtitan.models.family import Family, Flavor, Handwritten
from torchtitan.models.plan import ShardingPlan
from torchtitan.models.shape import ModelShape
from torchtitan.models.spec import Init

_FLOP_COUNTS = ("block_matrix_size", "block_flops", "head_flops", "flops_per_token")
_ANY_VOCABULARY = 2**18  # until the tokenizer is read; it holds any token that a module may name


def register_model(
    name: str,
    build: Callable[[ModelShape, Kernels, float], nn.Module],
    *,
    flavors: Mapping[str, Flavor],
    init: Callable[[str, ModelShape, bool], Init],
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
    module = Handwritten(build, plan, init, functools.cache(functools.partial(_measure, plan)))
    defaults = {"rope_theta": rope_theta}
    families.add(Family(name.lower(), dict(flavors), shape_type, defaults, None, tuple(unused_keys), module))


def _measure(plan: ShardingPlan, shape: ModelShape) -> ModelCost:
    """Measured on the module itself. The shape's FLOP count is used only if the shape overrides it."""
    model = build_module(shape if shape.vocab_size else dataclasses.replace(shape, vocab_size=_ANY_VOCABULARY))
    _check_parts(model, plan, shape.family)
    layers = []
    for block in model.get_submodule(plan.blocks).children():
        attention, mlp = getattr(block, plan.attention.name), getattr(block, plan.mlp.name)
        row = dict(mlp.named_modules()).get(plan.mlp.rows[0]) if mlp and plan.mlp.rows else None
        width = shape.ffn_hidden_dim if row is None else row.weight.size(1)
        sizes = shape.n_heads, shape.n_kv_heads, shape.head_dim, width
        layers.append(LayerCost(*sizes, _matrices(attention), _matrices(mlp), mlp_inputs=len(plan.mlp.columns)))
    ends = {weight for name in (plan.embedding, plan.head) for weight in model.get_submodule(name).parameters()}
    parameters = _count(model.parameters()) - (0 if shape.vocab_size else _count(ends))
    counts_itself = any(getattr(type(shape), name) is not getattr(ModelShape, name) for name in _FLOP_COUNTS)
    own_flops = shape.flops_per_token if counts_itself else None
    return ModelCost(tuple(layers), shape.vocab_size, parameters, shape.head_flops, own_flops)


def _check_parts(model: nn.Module, plan: ShardingPlan, family: str) -> None:
    names = [plan.embedding, plan.positions, plan.blocks, plan.final_norm, plan.head]
    absent = [name for name in names if name and not hasattr(model, name)]
    for layer, block in () if absent else model.get_submodule(plan.blocks).named_children():
        absent += [
            f"{plan.blocks}.{layer}.{part.name}" for part in (plan.attention, plan.mlp) if not hasattr(block, part.name)
        ]
    if absent:
        raise InputError(
            f"The plan of model.name = {shown(family)} names {absent[0]}, which its module lacks. Correct the plan, or "
            "set a branch that a block does not have to None."
        )


def _count(weights: Iterable[nn.Parameter]) -> int:
    return sum(weight.numel() for weight in weights)


def _matrices(module: nn.Module | None) -> int:
    return _count(weight for weight in module.parameters() if weight.ndim > 1) if module is not None else 0

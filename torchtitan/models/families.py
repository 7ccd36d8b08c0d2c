"""What the trainer needs of a model family, and how a plugin adds one."""

from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass

from torch import nn

from torchtitan.config.schema import Model
from torchtitan.errors import either
from torchtitan.kernels.choice import Kernels
from torchtitan.models.decoder import Llama, initializer
from torchtitan.models.flavors import LLAMAS, SIZES, FamilySizes, Flavor
from torchtitan.models.init import Init
from torchtitan.models.plan import ShardingPlan
from torchtitan.models.shape import ModelShape


@dataclass(frozen=True)
class Family:
    build: Callable[[ModelShape, Kernels, float], nn.Module]  # the float is the dropout rate
    plan: ShardingPlan
    initializer: Callable[[str, ModelShape, bool], Init]


_FAMILIES = dict.fromkeys(LLAMAS, Family(Llama, Llama.plan, initializer))


def family_of(shape: ModelShape) -> Family:
    return _FAMILIES[shape.family]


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
    """Adds a family that `model.name` can choose. Registering a name again replaces it, except a built-in one.

    `build(shape, kernels, dropout)` makes the whole model, and is called on the meta device.
    `init(parameter_name, shape, depth_init)` gives the distribution of that parameter's first values.
    `plan` names the model's parts for the parallel code.
    `shape_type` is a subclass of `ModelShape`, for a family whose parameters and FLOPs do not count as a Llama's.
    `unused_keys` are those of `[model]` that the family does not read: a job that sets one is refused.
    """
    name = name.lower()
    if name in LLAMAS:
        raise ValueError(f"{name} is a built-in family. Register yours under another name.")
    if not flavors:
        raise ValueError(f"{name} needs at least one flavor.")
    if unknown := [key for key in unused_keys if key not in Model.model_fields]:
        raise ValueError(f"unused_keys of {name}: [model] has no {either(unknown)}.")
    SIZES[name] = FamilySizes(dict(flavors), rope_theta, shape_type, tuple(unused_keys))
    _FAMILIES[name] = Family(build, plan, init)

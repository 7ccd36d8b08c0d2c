"""What the rest of the package knows of a model. Every family answers through this one interface."""

from __future__ import annotations

import functools
import itertools
import re
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import replace
from typing import TYPE_CHECKING

from torchtitan.config.schema import ParallelismConfig
from torchtitan.errors import InputError, shown
from torchtitan.layout.model_cost import ModelCost
from torchtitan.models.decoder_shape import DecoderShape
from torchtitan.models.parametrization import CompleteP
from torchtitan.models.shape import ModelShape
from torchtitan.models.specs.attention import AttentionSpec, LatentAttentionSpec
from torchtitan.models.specs.decoder import HEAD, DecoderSpec, StageUnit
from torchtitan.models.specs.gated_delta import GatedDeltaSpec
from torchtitan.models.specs.lora import is_adapter
from torchtitan.models.specs.mixer import MixerRules
from torchtitan.models.specs.mlp import RouterSpec
from torchtitan.models.specs.params import Params, ParamSpec

if TYPE_CHECKING:
    from torch import Tensor, nn

    from torchtitan.kernels.choice import Kernels
    from torchtitan.models.layers.cache import GenerationCache

    # From the last stage, its input, the positions and the labels to the scores that `kernels/score.py` describes.
    ScoreFunction = Callable[[nn.Module, Tensor, Tensor, Tensor], Tensor]

# The fields of a `ParamSpec` that state how the module is built, which `configure_parameter` therefore cannot change.
_FIXED_FIELDS = ("shape", "tp_dim", "routed", "tied_to")


class ModelDescription(ABC):
    """A model's parameters, stage units and cost, and the way to build and call its module."""

    shape: ModelShape
    units: tuple[StageUnit, ...]
    blocks: str  # the path of the ModuleDict that holds the blocks by their layers' indices
    cost: ModelCost
    spec: DecoderSpec | None = None  # import and export need it

    @abstractmethod
    def _declared_params(self) -> Params:
        """Returns `params` as they are before the shape's `configure_parameter`."""

    @abstractmethod
    def build(self, kernels: Kernels, dropout: float, seed: int) -> nn.Module:
        """Builds the whole module, as `build_module` describes it."""

    @abstractmethod
    def logits_at(
        self, stage: nn.Module, x: Tensor, positions: Tensor, at: Tensor, cache: GenerationCache | None = None
    ) -> Tensor:
        """Runs the last stage, and returns the logits [batch, vocab] at the one column `at` of each row."""

    @abstractmethod
    def scorer(self) -> ScoreFunction:
        """Returns a function that scores the labels with the last stage. It may remember the stages that it sees."""

    @functools.cached_property
    def _declared(self) -> Params:
        return self._declared_params()

    def _configured(self, name: str, param: ParamSpec) -> ParamSpec:
        """Applies the family's choices and then the job's, which can freeze a parameter but never thaw one."""
        param = self.shape.configure_parameter(name, param)
        return replace(param, trainable=False) if self._is_frozen_by_job(name) else param

    def _is_frozen_by_job(self, name: str) -> bool:
        if self.shape.lora and not is_adapter(name):
            return True
        return any(re.search(pattern, name) for pattern in self.shape.freeze_patterns)

    @functools.cached_property
    def params(self) -> Params:
        """Every name of a parameter, in the model's order. A tied one trains as the one that it is tied to."""
        declared = self._declared
        params = {name: param if param.tied_to else self._configured(name, param) for name, param in declared.items()}
        for name, param in declared.items():
            for field in _FIXED_FIELDS:
                if getattr(params[name], field) != getattr(param, field):
                    raise InputError(
                        f"{self._setting}: configure_parameter cannot change `{field}` of {name}. Only the module can."
                    )
            if param.tied_to:
                params[name] = replace(params[param.tied_to], role=param.role, tied_to=param.tied_to)
        return params

    @functools.cached_property
    def unique_params(self) -> Params:
        """The parameters that the optimizer updates and a checkpoint holds: each tied one under its first name."""
        return {name: param for name, param in self.params.items() if not param.tied_to}

    @property
    def tied(self) -> dict[str, str]:
        """For each second name of a parameter, its first. Stages that hold the two must share the parameter."""
        return {name: param.tied_to for name, param in self.params.items() if param.tied_to}

    @functools.cached_property
    def trained_parameters(self) -> int:
        frozen = sum(param.numel for param in self.unique_params.values() if not param.trainable)
        return self.cost.parameters + sum(param.numel for param in self.adapters.values()) - frozen

    @functools.cached_property
    def adapters(self) -> Params:
        """The parameters that `[lora]` adds. `cost` leaves them out."""
        return {name: param for name, param in self.params.items() if is_adapter(name)} if self.shape.lora else {}

    @functools.cached_property
    def forward_only_units(self) -> frozenset[str]:
        """The names of the units that run before any parameter that trains, and so have no backward pass."""
        holders = (self.unit_of(name) for name, param in self.params.items() if param.trainable)
        # A plugin's parameter outside every unit may be read from the start.
        trained = {(unit or self.units[0]).name for unit in holders}
        return frozenset(itertools.takewhile(lambda name: name not in trained, (unit.name for unit in self.units)))

    @functools.cached_property
    def forward_only_layers(self) -> frozenset[int]:
        """The indices of the blocks that consist of such units."""
        with_backward = {unit.layer for unit in self.units if unit.name not in self.forward_only_units}
        return frozenset(range(len(self.cost.layers))) - with_backward

    def forward_only_stages(self, stages: Iterable[Iterable[str]]) -> int:
        """Counts the pipeline stages that consist of such units. They are the first ones."""
        return sum(map(self.forward_only_units.issuperset, stages))

    @functools.cached_property
    def _frozen_products(self) -> int:
        """The number of frozen weights that one token's gradient is multiplied by."""
        count = 0
        for name, param in self.params.items():
            if param.trainable or not self._declared[name].is_linear:
                continue
            if (unit := self.unit_of(name)) and unit.name in self.forward_only_units:
                continue
            if param.routed and (layer := self.layer_of(name)) is not None:
                count += param.numel // param.shape[0] * self.cost.layers[layer].top_k
            else:
                count += param.numel * (1 + self.cost.mtp_depth if self._declared[name].role == "head" else 1)
        return count

    def flops_per_token(self, seq_len: int) -> int:
        """Counts the forward and backward pass for MFU, without the gradients that nothing needs."""
        forward_only = 0
        for unit in self.units:
            if unit.layer is not None and unit.name in self.forward_only_units:
                layer = self.cost.layers[unit.layer]
                in_mixer = layer.mixer.flops_per_token(seq_len) + 6 * layer.mtp_weights
                forward_only += in_mixer if unit.kind == "mixer" else layer.flops(seq_len) - in_mixer
        return self.cost.flops_per_token(seq_len) - 2 * self._frozen_products - forward_only * 2 // 3

    @property
    def routers(self) -> dict[int, RouterSpec]:
        return self.spec.routers if self.spec else {}

    def stage_keywords(self, tokens: Tensor) -> dict[str, Tensor]:
        """Returns what a pipeline's stages need beside their input, the positions and the labels."""
        return {"tokens": tokens} if self.spec and self.spec.has_value_embeddings else {}

    @property
    def embedding(self) -> StageUnit:
        return next(unit for unit in self.units if unit.kind == "embedding")

    @property
    def head(self) -> StageUnit:
        return next(unit for unit in self.units if unit.kind == "head")

    @functools.cached_property
    def _units_by_module(self) -> dict[str, StageUnit]:
        return {path: unit for unit in self.units for path in unit.modules}

    def unit_of(self, name: str) -> StageUnit | None:
        """Returns the unit that holds a parameter, a buffer or a module, if any unit does."""
        while name and name not in self._units_by_module:
            name = name.rpartition(".")[0]
        return self._units_by_module.get(name)

    def layer_of(self, name: str) -> int | None:
        """Returns the index of the block that holds a parameter, a buffer or a module, if any block does."""
        if not name.startswith(f"{self.blocks}."):
            return None
        return int(name.removeprefix(f"{self.blocks}.").partition(".")[0])

    @functools.cached_property
    def _params_by_unit(self) -> dict[str, Params]:
        found: dict[str, Params] = {unit.name: {} for unit in self.units}
        for name, param in self.params.items():
            if (unit := self.unit_of(name)) and name.startswith(f"{unit.module}."):
                found[unit.name][name.removeprefix(f"{unit.module}.")] = param
        return found

    def params_of(self, unit: StageUnit) -> Params:
        """Returns the parameters of the unit's main module, by their names in it."""
        return self._params_by_unit[unit.name]

    def linears(self, unit: StageUnit, tp_dim: int) -> tuple[str, ...]:
        """Returns the paths in that module of the linears whose outputs (0) or inputs (1) tensor parallelism splits."""
        # The declared role says what the module is. The one from `configure_parameter` only says how it trains.
        params = ((name, self._declared[f"{unit.module}.{name}"]) for name in self.params_of(unit))
        paths = (name.rpartition(".")[0] for name, each in params if each.role == "matrix" and each.tp_dim == tp_dim)
        return tuple(dict.fromkeys(filter(None, paths)))  # a linear with an adapter has two such matrices

    def _mixers(self) -> Iterator[tuple[int | None, MixerRules]]:
        return ((unit.layer, unit.mixer) for unit in self.units if unit.mixer)

    @property
    def supports_prefix_trees(self) -> bool:
        return all(mixer.supports_prefix_trees for _, mixer in self._mixers())

    @functools.cached_property
    def may_reread_weights(self) -> bool:
        return any(mixer.may_reread_weights for _, mixer in self._mixers())

    @functools.cached_property
    def may_draw_random_numbers(self) -> bool:
        return any(mixer.may_draw_random_numbers for _, mixer in self._mixers())

    @functools.cached_property
    def is_built_in(self) -> bool:
        """Whether all of its modules are the package's own, with no mixer or model that a plugin has written."""
        return all(type(mixer) in (AttentionSpec, LatentAttentionSpec, GatedDeltaSpec) for _, mixer in self._mixers())

    @property
    def gated_deltas(self) -> list[GatedDeltaSpec]:
        return [mixer for _, mixer in self._mixers() if isinstance(mixer, GatedDeltaSpec)]

    def check_parallelism(self, settings: ParallelismConfig) -> None:
        """Raises `InputError` if a mixer has no rule for the tensor or context parallelism that it would be under."""
        split = settings.tensor_parallel_attention_layers
        for layer, mixer in self._mixers():
            if settings.context_parallel_degree > 1 and not mixer.supports_context_parallel:
                raise InputError(
                    f"{self._setting}: the {mixer.name} of layer {layer} has no rule for context parallelism. Set "
                    "parallelism.context_parallel_degree = 1."
                )
            is_split = settings.tensor_parallel_degree > 1 and (split is None or layer in split)
            if is_split and not mixer.supports_tensor_parallel:
                raise InputError(
                    f"{self._setting}: the {mixer.name} of layer {layer} has no rule for tensor parallelism. Leave its "
                    "layers out of parallelism.tensor_parallel_attention_layers, or set "
                    "parallelism.tensor_parallel_degree = 1."
                )

    def check_cache(self, advice: str) -> None:
        """Raises `InputError` if a mixer cannot generate from a cache."""
        for layer, mixer in self._mixers():
            if not mixer.supports_cache:
                raise InputError(
                    f"{self._setting}: the {mixer.name} of layer {layer} has no rule for the cache. {advice}"
                )

    @property
    def _setting(self) -> str:
        return f"model.name = {shown(self.shape.family)}"


class _DecoderDescription(ModelDescription):
    spec: DecoderSpec

    def __init__(self, shape: DecoderShape, depth_init: bool) -> None:
        self.shape, self.spec, self._depth_init = shape, shape.spec, depth_init
        self.units, self.blocks, self.cost = self.spec.units, "layers", self.spec.cost

    def _declared_params(self) -> Params:
        params = self.spec.tensors(self._depth_init, with_tied=True)
        self._refuse_ties(name for name, param in params.items() if param.tied_to)
        return self.shape.lora.added_to(params) if self.shape.lora else params

    @functools.cached_property
    def _completep(self) -> CompleteP | None:
        assert isinstance(self.shape, DecoderShape)
        return CompleteP(self.shape, self._depth_init) if self.shape.parametrization else None

    def _configured(self, name: str, param: ParamSpec) -> ParamSpec:
        param = super()._configured(name, param)
        return self._completep.scaled(name, param) if self._completep and not is_adapter(name) else param

    def _refuse_ties(self, second_names: Iterable[str]) -> None:
        for name in second_names:
            if name != HEAD:
                raise InputError(
                    f"{self._setting}: {name} is tied to another parameter, but only the head can be, by "
                    "model.tie_embeddings. Give it values of its own, or use the one parameter twice in `forward`."
                )

    def build(self, kernels: Kernels, dropout: float, seed: int) -> nn.Module:
        from torchtitan.models.decoder import meta_decoder
        from torchtitan.models.layers.lora import add_adapters

        model = meta_decoder(self.spec, kernels, dropout, seed)
        if self.shape.lora:
            add_adapters(model, self.shape.lora, self.params)
        built = {name: each.shape for name, each in model.named_parameters(remove_duplicate=False)}
        self._check_shapes(built)
        self._refuse_ties(sorted(built.keys() - dict(model.named_parameters()).keys()))
        return model

    def _check_shapes(self, built: Mapping[str, tuple[int, ...]]) -> None:
        """A plugin's mixer states its parameters twice, in its `tensors` and in its module."""
        listed = {name: param.shape for name, param in self.params.items()}
        for name in {**listed, **built}:
            if listed.get(name) != built.get(name):
                in_spec, in_module = (list(each[name]) if name in each else "absent" for each in (listed, built))
                raise InputError(
                    f"{self._setting}: the parameter {name} is {in_spec} in the spec's tensors, but {in_module} in the "
                    "module. Make the two agree."
                )

    def logits_at(
        self, stage: nn.Module, x: Tensor, positions: Tensor, at: Tensor, cache: GenerationCache | None = None
    ) -> Tensor:
        return stage(x, positions, cache=cache, at=at)[:, 0]

    def scorer(self) -> ScoreFunction:
        return lambda stage, x, positions, labels: stage(x, positions, labels, scoring=True)


@functools.lru_cache(maxsize=2**6)
def describe_decoder(shape: ModelShape, depth_init: bool) -> ModelDescription:
    assert isinstance(shape, DecoderShape)
    return _DecoderDescription(shape, depth_init)

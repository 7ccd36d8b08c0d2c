"""A decoder as data: one spec for each layer. The module, its weights, its layouts and its exports all follow from it.

Two models with equal specs compute the same function from the same tensors.
"""

import functools
from dataclasses import dataclass, replace
from typing import Literal

from torchtitan.errors import InputError
from torchtitan.layout.model_cost import LayerCost, ModelCost
from torchtitan.models.specs.attention import AttentionSpec
from torchtitan.models.specs.mixer import Mixer, MixerRules
from torchtitan.models.specs.mlp import MLPSpec, MoESpec, RouterSpec, output_tensors
from torchtitan.models.specs.params import (
    LINEAR_STD,
    Init,
    NormSpec,
    Params,
    ParamSpec,
    linear_params,
    matrix_elements,
    prefixed,
)

EMBEDDING, HEAD = "tok_embeddings.weight", "output.weight"
# A sparse layer's module, and its two buffers: the bias of each expert's score, and its tokens in the last step.
MOE, EXPERT_BIAS, EXPERT_COUNTS = "moe", "expert_bias", "expert_counts"
# What a depth of multi-token prediction has beside a block's modules: these three before them, and a norm after them.
_MTP_INPUTS, _MTP_NORM = ("embedding_norm", "hidden_norm", "projection"), "output_norm"


@dataclass(frozen=True)
class StageUnit:
    """A part of a model that a pipeline keeps on one stage. Its paths start at the whole model."""

    name: str  # what the split points of `[parallelism]` call it
    kind: Literal["embedding", "mixer", "mlp", "moe", "norm", "head"]
    module: str
    modules: tuple[str, ...]  # `module`, and what goes wherever it goes, such as its norms
    layer: int | None = None
    mixer: MixerRules | None = None
    projection: str | None = None  # the attribute of `module` that async tensor parallelism replaces


@dataclass(frozen=True)
class LayerSpec:
    """Each branch computes x + post_norm(branch(pre_norm(x)))."""

    attention: Mixer  # of any kind
    mlp: MLPSpec | MoESpec | None
    pre_norm: NormSpec | None
    post_norm: NormSpec | None = None

    def tensors(self, dim: int, depth: int) -> Params:
        # A norm after the branch would undo a smaller start, and only make the first updates larger in proportion.
        output_std = LINEAR_STD if self.post_norm else LINEAR_STD / (2 * depth) ** 0.5
        params = self._with_norms("attention", prefixed("attention", self.attention.tensors(dim, output_std)), dim)
        if self.mlp:
            params |= self._with_norms("ffn", prefixed(self._mlp_module, self.mlp.tensors(dim, output_std)), dim)
        return params

    def output_tensors(self, dim: int) -> list[str]:
        """Names the tensors that are the last factor of each branch. Raises `InputError`, with a clause, if none is."""
        if norm := self.post_norm:
            if not norm.has_weight:
                raise InputError(f"its branches end in a {norm.kind}, which has no gain")
            branches = ("attention", "ffn") if self.mlp else ("attention",)
            return [name for branch in branches for name in norm.tensors(f"{branch}_post_norm", dim)]
        names = [f"attention.{name}" for name in _output_projection(self.attention, dim)]
        return names + [f"{self._mlp_module}.{name}" for name in (output_tensors(self.mlp, dim) if self.mlp else ())]

    @property
    def _mlp_module(self) -> str:
        return MOE if isinstance(self.mlp, MoESpec) else "feed_forward"

    def _with_norms(self, branch: str, params: Params, dim: int) -> Params:
        before = self.pre_norm.tensors(f"{branch}_norm", dim) if self.pre_norm else {}
        after = self.post_norm.tensors(f"{branch}_post_norm", dim) if self.post_norm else {}
        return before | params | after

    def units(self, index: int) -> list[StageUnit]:
        block, mixer = f"layers.{index}", self.attention
        paths = tuple(f"{block}.{name}" for name in ("attention", "attention_norm", "attention_post_norm"))
        first = StageUnit(f"{block}.attention", "mixer", paths[0], paths, index, mixer, mixer.projection)
        if self.mlp is None:
            return [first]
        name = f"{block}.feed_forward"
        paths = tuple(f"{block}.{name}" for name in (self._mlp_module, "ffn_norm", "ffn_post_norm"))
        if isinstance(self.mlp, MoESpec):
            return [first, StageUnit(name, "moe", paths[0], paths, index)]
        return [first, StageUnit(name, "mlp", paths[0], paths, index, projection="project")]

    def cost(self, dim: int) -> LayerCost:
        mlp, branches = self.mlp, 2 if self.mlp else 1
        dense = mlp.shared if isinstance(mlp, MoESpec) else mlp
        form = mlp.expert if isinstance(mlp, MoESpec) else mlp
        cost = LayerCost(
            self.attention.cost(dim),
            mlp_width=dense.hidden_dim if dense else 0,
            mlp_weights=matrix_elements(dense.tensors(dim, output_std=0.0)) if dense else 0,
            mlp_inputs=2 if form and form.nonlinearity.gated else 1,
            extra_norms=branches if self.pre_norm and self.post_norm else 0,
            float32_norms=any(norm and norm.zero_centered for norm in (self.pre_norm, self.post_norm)),
        )
        return mlp.cost(dim, cost) if isinstance(mlp, MoESpec) else cost


def _output_projection(mixer: Mixer, dim: int) -> list[str]:
    """Finds the weight whose initial values follow `output_std`, and its bias."""
    params, others = mixer.tensors(dim, output_std=1.0), mixer.tensors(dim, output_std=0.5)
    found = [name for name, param in params.items() if param.init.std != others[name].init.std]
    if len(found) != 1:
        raise InputError(
            f"{len(found)} tensors of its {mixer.name} start with output_std, so its one output projection is not known"
        )
    return [name for name in params if name in (found[0], f"{found[0].removesuffix('weight')}bias")]


@dataclass(frozen=True)
class DecoderSpec:
    dim: int
    vocab_size: int
    layers: tuple[LayerSpec, ...]
    final_norm: NormSpec
    tie_embeddings: bool = False
    embedding_scale: float = 1.0
    logit_softcap: float | None = None  # c in c * tanh(logits / c)
    mtp_layers: tuple[LayerSpec, ...] = ()  # one for each depth of multi-token prediction

    @property
    def blocks(self) -> tuple[LayerSpec, ...]:
        """The trunk's layers and then those of the depths. The one at index i is the module `layers.i`."""
        return self.layers + self.mtp_layers

    @property
    def mtp_indices(self) -> range:
        return range(len(self.layers), len(self.blocks))

    @property
    def head_gains(self) -> list[str]:
        """The names of the weights of the norms whose outputs the head reads."""
        norms = ("norm", *(f"layers.{index}.{_MTP_NORM}" for index in self.mtp_indices))
        return [name for norm in norms for name in self.final_norm.tensors(norm, self.dim)]

    def tensors(self, depth_init: bool = True, with_tied: bool = False, init_layers: int | None = None) -> Params:
        """Returns every parameter by name, in the model's order. Only `with_tied` does a tied one come twice.

        With `init_layers`, each block starts as the one at the same relative depth in a model of so many layers.
        """
        count = len(self.layers)
        init_layers = init_layers or count
        size = (self.vocab_size, self.dim)
        head = ParamSpec(size, Init(self.dim**-0.5, limit=3 * self.dim**-0.5), "head", tp_dim=0)
        # A tied matrix is initialised as an output layer: with an embedding's variance, the first loss would be 95.
        init = head.init if self.tie_embeddings else Init(1 / self.embedding_scale)
        params = {EMBEDDING: ParamSpec(size, init, "embedding", tp_dim=0)}
        for index, layer in enumerate(self.blocks):
            place = index * init_layers // count if index < count else init_layers + index - count
            own = layer.tensors(self.dim, depth=place + 1 if depth_init else init_layers)
            params |= prefixed(f"layers.{index}", self._with_mtp_tensors(own) if index in self.mtp_indices else own)
        params |= self.final_norm.tensors("norm", self.dim)
        if not self.tie_embeddings:
            params[HEAD] = head
        elif with_tied:
            params[HEAD] = replace(head, tied_to=EMBEDDING)
        return params

    def _with_mtp_tensors(self, block: Params) -> Params:
        norm, dim, (embedding_norm, hidden_norm, projection) = self.final_norm, self.dim, _MTP_INPUTS
        params = norm.tensors(embedding_norm, dim) | norm.tensors(hidden_norm, dim)
        # It runs on a rank's own slice of the sequence, so tensor parallelism leaves it whole.
        params |= linear_params(projection, 2 * dim, dim, tp_dim=None)
        return params | block | norm.tensors(_MTP_NORM, dim)

    @functools.cached_property
    def units(self) -> tuple[StageUnit, ...]:
        """The parts between which a pipeline can cut, in the order in which they run."""
        return (
            StageUnit("tok_embeddings", "embedding", "tok_embeddings", ("tok_embeddings",)),
            *(unit for index, layer in enumerate(self.layers) for unit in layer.units(index)),
            StageUnit("norm", "norm", "norm", ("norm",)),
            *(unit for index in self.mtp_indices for unit in self._mtp_units(index)),
            StageUnit("output", "head", "output", ("output",)),
        )

    def _mtp_units(self, index: int) -> list[StageUnit]:
        first, *others = self.blocks[index].units(index)
        paths = tuple(f"layers.{index}.{name}" for name in (*_MTP_INPUTS, _MTP_NORM))
        return [replace(first, modules=first.modules + paths), *others]

    @functools.cached_property
    def has_value_embeddings(self) -> bool:
        mixers = (layer.attention for layer in self.blocks)
        return any(isinstance(mixer, AttentionSpec) and mixer.value_vocab_size is not None for mixer in mixers)

    @property
    def routers(self) -> dict[int, RouterSpec]:
        """The router of each sparse layer, by the layer's index."""
        return {index: layer.mlp.router for index, layer in enumerate(self.blocks) if isinstance(layer.mlp, MoESpec)}

    def attentions(self) -> list[AttentionSpec]:
        """Returns each layer's attention, for a format that knows no other mixer. Raises `InputError` for another."""
        mixers = [layer.attention for layer in self.layers]
        if others := [mixer.name for mixer in mixers if not isinstance(mixer, AttentionSpec)]:
            raise InputError(f"This model has {others[0]} layers, where only attention can be described.")
        return [mixer for mixer in mixers if isinstance(mixer, AttentionSpec)]

    def buffers(self, name: str) -> dict[str, tuple[int, ...]]:
        """Returns the full name and the shape of each sparse layer's `EXPERT_BIAS` or `EXPERT_COUNTS`."""
        return {f"layers.{index}.{MOE}.{name}": (router.n_experts,) for index, router in self.routers.items()}

    @functools.cached_property
    def cost(self) -> ModelCost:
        depths = (replace(layer.cost(self.dim), mtp_weights=2 * self.dim**2) for layer in self.mtp_layers)
        return ModelCost(
            layers=(*(layer.cost(self.dim) for layer in self.layers), *depths),
            units={unit.name: unit.layer for unit in self.units},
            vocab_size=self.vocab_size,
            parameters=sum(param.numel for param in self.tensors().values()),
            head_flops=6 * self.vocab_size * self.dim * (1 + len(self.mtp_layers)),
        )

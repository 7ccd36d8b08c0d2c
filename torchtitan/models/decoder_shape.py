"""From the options of `[model]` to a decoder's spec. A family changes what differs from Llama in a subclass."""

import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass, fields, replace
from typing import Any

from torchtitan.errors import InputError
from torchtitan.models.shape import ModelShape, key_of
from torchtitan.models.specs.attention import (
    AttentionSpec,
    LinearScaling,
    Llama3Scaling,
    QKNormSpec,
    RopeSpec,
    YarnScaling,
)
from torchtitan.models.specs.decoder import DecoderSpec, LayerSpec
from torchtitan.models.specs.gated_delta import GatedDeltaSpec
from torchtitan.models.specs.mlp import Balancing, MLPSpec, MoESpec, RouterSpec
from torchtitan.models.specs.params import NormSpec


@dataclass(frozen=True)
class DecoderShape(ModelShape):
    """Each field, those of a subclass too, is a key of `[model]` and is stored in checkpoints.

    Those that begin with `moe_` or `mtp_` are the keys of `[model.moe]` and `[model.mtp]`.
    """

    qk_norm: str = "none"
    attention_bias: bool = False
    sliding_window: int = 0
    sliding_window_layers: tuple[int, ...] | None = None
    attention_gate: bool = False
    attention_sinks: bool = False
    value_embeddings: bool = False
    linear_attention_layers: tuple[int, ...] | None = None
    linear_key_heads: int | None = None
    linear_value_heads: int | None = None
    linear_key_dim: int | None = None
    linear_value_dim: int | None = None
    linear_conv_size: int = 4
    linear_negative_eigenvalues: bool = False
    rope_fraction: float = 1.0
    rope_beta_fast: float = 32.0
    rope_beta_slow: float = 1.0
    rope_truncate: bool = True
    rope_attention_factor: float | None = None
    moe_n_experts: int = 0
    moe_top_k: int = 2
    moe_hidden_dim: int | None = None
    moe_n_shared_experts: int = 0
    moe_shared_hidden_dim: int | None = None
    moe_shared_expert_gate: bool = False
    moe_first_dense_layers: int = 0
    moe_dense_layers: tuple[int, ...] = ()
    moe_score: str = "softmax"
    moe_normalize_weights: bool = True
    moe_route_scale: float = 1.0
    moe_n_groups: int = 1
    moe_top_groups: int | None = None
    moe_aux_loss_weight: float = 0.01
    moe_aux_loss_scope: str = "sequence"
    moe_z_loss_weight: float = 0.0
    moe_bias_update_rate: float = 0.0
    mtp_depth: int = 0
    mtp_loss_weight: float = 0.1

    def sizes(self) -> dict[str, Any]:
        """Leaves out what may change from run to run, such as the balancing, and a dense model's `moe_` fields."""
        left_out = tuple(f"moe_{name}" for name in vars(self.balancing)) if self.moe_n_experts else ("moe_",)
        left_out += ("mtp_loss_weight",)
        return {name: size for name, size in super().sizes().items() if not name.startswith(left_out)}

    @property
    def balancing(self) -> Balancing:
        return Balancing(**{each.name: getattr(self, f"moe_{each.name}") for each in fields(Balancing)})

    @functools.cached_property
    def spec(self) -> DecoderSpec:
        """The family's `decoder`, with the depths of multi-token prediction, which no family has to add."""
        trunk = self.decoder()
        return replace(trunk, mtp_layers=(_mtp_layer(trunk.layers),) * self.mtp_depth)

    def decoder(self) -> DecoderSpec:
        layers = tuple(map(self.layer, range(self.n_layers)))
        return DecoderSpec(self.dim, self.vocab_size, layers, self.norm(), self.tie_embeddings)

    def layer(self, index: int) -> LayerSpec:
        mixer = self.linear_attention() if self.is_linear(index) else self.attention(index)
        return LayerSpec(mixer, self.feed_forward(index), pre_norm=self.norm())

    def is_linear(self, index: int) -> bool:
        chosen = self.linear_attention_layers
        return self.is_usually_linear(index) if chosen is None else index in chosen

    def is_usually_linear(self, index: int) -> bool:
        """Says whether the family gives this layer Gated DeltaNet, unless `linear_attention_layers` decides."""
        return False

    def linear_attention(self) -> GatedDeltaSpec:
        heads, dim = self.linear_key_heads or self.n_heads, self.linear_key_dim or self.head_dim
        sizes = heads, self.linear_value_heads or heads, dim, self.linear_value_dim or dim
        spec = GatedDeltaSpec(*sizes, self.linear_conv_size, self.norm_eps, self.linear_negative_eigenvalues)
        spec.check()
        return spec

    def feed_forward(self, index: int) -> MLPSpec | MoESpec | None:
        if not self.moe_n_experts or index < self.moe_first_dense_layers or index in self.moe_dense_layers:
            return self.mlp(self.ffn_hidden_dim)
        expert, shared = self.mlp(self.moe_hidden_dim or self.ffn_hidden_dim), self.moe_n_shared_experts
        # Equal functions have equal specs, so an option that changes nothing is left out.
        width = self.moe_shared_hidden_dim if shared and self.moe_shared_hidden_dim != expert.hidden_dim else None
        return MoESpec(self.router(), expert, shared, width, bool(shared) and self.moe_shared_expert_gate)

    def mlp(self, width: int) -> MLPSpec:
        """Returns a dense layer's MLP, or one expert."""
        return MLPSpec(width)

    def router(self) -> RouterSpec:
        router = RouterSpec(
            self.moe_n_experts,
            self.moe_top_k,
            score=self.moe_score,
            normalize=self.moe_normalize_weights,
            scale=self.moe_route_scale,
            n_groups=self.moe_n_groups,
            top_groups=self.moe_top_groups or self.moe_n_groups,
        )
        router.check()
        # Keeping every group is the same function as having none.
        return replace(router, n_groups=1, top_groups=1) if router.top_groups == router.n_groups else router

    def norm(self) -> NormSpec:
        return NormSpec(self.norm_type, self.norm_eps)

    def attention(self, index: int) -> AttentionSpec:
        qk_norm = QKNormSpec(NormSpec("rmsnorm", self.norm_eps, self.norm().zero_centered), self.qk_norm == "head")
        return AttentionSpec(
            self.n_heads,
            self.n_kv_heads,
            self.head_dim,
            self.rope(),
            window=self.window(index),
            qk_norm=None if self.qk_norm == "none" else qk_norm,
            qkv_bias=self.attention_bias,
            output_bias=self.attention_bias,
            gate=self.attention_gate,
            sinks=self.attention_sinks,
            value_vocab_size=self.vocab_size if self.value_embeddings else None,
        )

    def window(self, index: int) -> int | None:
        chosen = self.sliding_window_layers
        is_windowed = self.is_windowed(index) if chosen is None else index in chosen
        return self.sliding_window if self.sliding_window and is_windowed else None

    def is_windowed(self, index: int) -> bool:
        """Says whether the family applies `sliding_window` to this layer, unless `sliding_window_layers` decides."""
        return True

    def rope(self) -> RopeSpec:
        factor, length = self.rope_factor, self.rope_original_length
        temperature = self.rope_attention_factor or 1 + 0.1 * math.log(factor)
        scalings: dict[str, LinearScaling | Llama3Scaling | YarnScaling] = {
            "linear": LinearScaling(factor),
            "llama3": Llama3Scaling(factor, length, self.rope_low_freq_factor, self.rope_high_freq_factor),
            "yarn": YarnScaling(
                factor, length, self.rope_beta_fast, self.rope_beta_slow, self.rope_truncate, temperature
            ),
        }
        return RopeSpec(self.rope_theta, scalings.get(self.rope_scaling), self.rope_fraction)

    def check(self) -> None:
        """Raises `InputError` for options that contradict each other."""
        self.check_layers("sliding_window_layers")
        self.check_layers("moe_dense_layers")
        self.check_layers("linear_attention_layers")
        for index in self.linear_attention_layers or ():
            if not isinstance(self.layer(index).attention, GatedDeltaSpec):
                raise InputError(
                    f"model.linear_attention_layers names layer {index}, where a {self.family} has a mixer of its own. "
                    "Leave it out."
                )
        if self.rope_fraction < 1 and ((rotated := int(self.head_dim * self.rope_fraction)) % 2 or not rotated):
            raise InputError(
                f"model.rope_fraction = {self.rope_fraction} leaves RoPE {rotated} of a head's {self.head_dim} "
                "channels, but it rotates pairs of them."
            )
        if self.moe_n_experts and not self.spec.routers:
            raise InputError(
                f"model.moe.n_experts = {self.moe_n_experts} leaves none of this {self.family}'s {self.n_layers} "
                "layers sparse. Lower model.moe.first_dense_layers or shorten dense_layers, or set n_experts to 0."
            )
        if self.rope_scaling == "yarn" and self.rope_theta <= 1:
            raise InputError(f"model.rope_theta = {self.rope_theta} should be above 1, as YaRN needs.")
        if self.rope_beta_slow > self.rope_beta_fast:
            raise InputError(
                f"model.rope_beta_slow = {self.rope_beta_slow} should not be above "
                f"model.rope_beta_fast = {self.rope_beta_fast}."
            )

    def check_layers(self, key: str) -> None:
        for index in getattr(self, key) or ():
            if not 0 <= index < self.n_layers:
                raise InputError(f"model.{key_of(key)} names layer {index}. Use 0 to {self.n_layers - 1}.")

    def notes(self) -> list[str]:
        """Returns a note for each option that has no effect."""
        notes = self._window_notes() + self._mixer_notes() + (self._expert_notes() if self.moe_n_experts else [])
        if not self.mtp_depth and self.mtp_loss_weight != DecoderShape.mtp_loss_weight:
            notes.append("model.mtp.loss_weight: no effect, since model.mtp.depth is 0.")
        return notes

    def _mixer_notes(self) -> list[str]:
        kinds = {self.is_linear(index) for index in range(self.n_layers)}
        if len(kinds) > 1:
            return [
                f"model.{name}: no effect on layer {index}, which has Gated DeltaNet."
                for name in ("sliding_window_layers", "nope_layers")
                for index in filter(self.is_linear, getattr(self, name, None) or ())
            ]
        if any(kinds):
            return [
                "the keys of attention and RoPE: no effect, since every layer has Gated DeltaNet. For a hybrid, list "
                "fewer layers in model.linear_attention_layers."
            ]
        names = (each.name for each in fields(DecoderShape) if each.name.startswith("linear_"))
        idle = [name for name in names if getattr(self, name) not in (getattr(DecoderShape, name), ())]
        return [f"model.{name}: no effect, since no layer has Gated DeltaNet." for name in idle]

    def _expert_notes(self) -> list[str]:
        notes = []
        if self.moe_top_k == 1 and self.moe_normalize_weights:
            notes.append(
                "with model.moe.top_k = 1 every normalised weight is 1, so only balancing trains the router. Raise "
                "it, or, unless the experts grow from a trained MLP, set model.moe.normalize_weights = false."
            )
        if not self.moe_n_shared_experts:
            idle = [name for name in ("shared_hidden_dim", "shared_expert_gate") if getattr(self, f"moe_{name}")]
            notes += [f"model.moe.{name}: no effect, since model.moe.n_shared_experts is 0." for name in idle]
        if self.moe_n_groups > 1 and self.router().n_groups == 1:
            notes.append("model.moe.n_groups: no effect, since model.moe.top_groups keeps them all.")
        if self.moe_aux_loss_scope != "sequence" and not self.moe_aux_loss_weight:
            notes.append("model.moe.aux_loss_scope: no effect, since model.moe.aux_loss_weight is 0.")
        return notes

    def _window_notes(self) -> list[str]:
        if self.sliding_window_layers and not self.sliding_window:
            return ["model.sliding_window_layers: no effect, since the model has no model.sliding_window."]
        if self.sliding_window and not self.spec.cost.has_windows:
            return ["model.sliding_window: no effect, since no layer has it. List them in model.sliding_window_layers."]
        return []

    @property
    def parameter_count(self) -> int:
        return self.spec.cost.parameters

    def flops_per_token(self, seq_len: int) -> int:
        return self.spec.cost.flops_per_token(seq_len)


def _mtp_layer(trunk: Sequence[LayerSpec]) -> LayerSpec:
    """Returns the block of each depth: the trunk's last that is not recurrent, if it has one, with the last MLP."""
    others = [layer for layer in trunk if not isinstance(layer.attention, GatedDeltaSpec)]
    return replace((others or trunk)[-1], mlp=trunk[-1].mlp)

"""From the options of `[model]` to a decoder's spec. A family changes what differs from Llama in a subclass."""

import functools
import math
from dataclasses import dataclass

from torchtitan.errors import InputError
from torchtitan.models.rope_spec import LinearScaling, Llama3Scaling, RopeSpec, YarnScaling
from torchtitan.models.shape import ModelShape
from torchtitan.models.spec import AttentionSpec, DecoderSpec, LayerSpec, MLPSpec, NormSpec, QKNormSpec


@dataclass(frozen=True)
class DecoderShape(ModelShape):
    """Each field, those of a subclass too, is a key of `[model]` and is stored in checkpoints."""

    qk_norm: str = "none"
    attention_bias: bool = False
    sliding_window: int = 0
    sliding_window_layers: tuple[int, ...] | None = None
    rope_beta_fast: float = 32.0
    rope_beta_slow: float = 1.0
    rope_truncate: bool = True
    rope_attention_factor: float | None = None

    @functools.cached_property
    def spec(self) -> DecoderSpec:
        return self.decoder()

    def decoder(self) -> DecoderSpec:
        layers = tuple(map(self.layer, range(self.n_layers)))
        return DecoderSpec(self.dim, self.vocab_size, layers, self.norm(), self.tie_embeddings)

    def layer(self, index: int) -> LayerSpec:
        return LayerSpec(self.attention(index), MLPSpec(self.ffn_hidden_dim), pre_norm=self.norm())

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
        )

    def window(self, index: int) -> int | None:
        chosen = self.sliding_window_layers
        is_windowed = self.is_windowed(index) if chosen is None else index in chosen
        return self.sliding_window if self.sliding_window and is_windowed else None

    def is_windowed(self, index: int) -> bool:
        """Whether the family applies `sliding_window` to this layer, unless `sliding_window_layers` decides."""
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
        return RopeSpec(self.rope_theta, scalings.get(self.rope_scaling))

    def check(self) -> None:
        """Raises `InputError` for options that contradict each other."""
        self.check_layers("sliding_window_layers")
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
                raise InputError(f"model.{key} names layer {index}. Use 0 to {self.n_layers - 1}.")

    def notes(self) -> list[str]:
        """About options that have no effect."""
        if self.sliding_window_layers and not self.sliding_window:
            return ["model.sliding_window_layers: no effect, since the model has no model.sliding_window."]
        if self.sliding_window and not any(layer.attention.window for layer in self.spec.layers):
            return ["model.sliding_window: no effect, since no layer has it. List them in model.sliding_window_layers."]
        return []

    @property
    def parameter_count(self) -> int:
        return self.spec.cost.parameters

    def flops_per_token(self, seq_len: int) -> int:
        return self.spec.cost.flops_per_token(seq_len)

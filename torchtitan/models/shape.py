"""A model's sizes, once its flavor and the file's overrides are resolved."""

from collections.abc import Sequence
from dataclasses import asdict, dataclass, field
from typing import Any, ClassVar

from torchtitan.config.schema import MoEConfig, MTPConfig
from torchtitan.errors import InputError
from torchtitan.models.specs.lora import LoraSpec
from torchtitan.models.specs.params import ParamSpec

# The tables inside `[model]`. A shape has each of their keys as a field whose name begins with the table's.
SECTIONS = {"moe": MoEConfig.model_fields, "mtp": MTPConfig.model_fields}
SECTION_FIELDS = {f"{section}_{name}": f"{section}.{name}" for section, names in SECTIONS.items() for name in names}
# The fields of a shape that say how one job trains the model.
JOB_FIELDS = ("freeze_patterns", "lora", "parametrization")


def key_of(name: str) -> str:
    """Returns the key under `[model]` that sets this field of a shape."""
    return SECTION_FIELDS.get(name, name)


@dataclass(frozen=True)
class BaseSizes:
    """The sizes of the model on which a job's settings were tuned."""

    n_layers: int
    widths: tuple[tuple[str, int], ...]  # fields of its shape, with their values
    assumed: tuple[str, ...] = field(default=(), compare=False)  # those that are only taken to have grown with `dim`


@dataclass(frozen=True)
class ModelShape:
    family: str
    dim: int
    n_layers: int
    n_heads: int
    n_kv_heads: int
    head_dim: int
    ffn_hidden_dim: int
    vocab_size: int  # 0 until the tokenizer is read
    norm_type: str
    norm_eps: float
    rope_theta: float
    rope_scaling: str
    tie_embeddings: bool
    # The constants of RoPE scaling.
    rope_factor: float = 8.0
    rope_low_freq_factor: float = 1.0
    rope_high_freq_factor: float = 4.0
    rope_original_length: int = 8192
    # The job's `training.freeze`. Like every field in `JOB_FIELDS`, it is no family's option, nor a stored size.
    freeze_patterns: tuple[str, ...] = field(default=(), kw_only=True)
    lora: LoraSpec | None = field(default=None, kw_only=True)
    parametrization: BaseSizes | None = field(default=None, kw_only=True)  # CompleteP's base; None is the standard one

    max_positions: ClassVar[int | None] = None  # for a family that learns position embeddings

    def sizes(self) -> dict[str, Any]:
        """Returns the fields as a checkpoint stores them."""
        sizes = {name: size for name, size in asdict(self).items() if name not in JOB_FIELDS}
        return {name: list(size) if isinstance(size, tuple) else size for name, size in sizes.items()}

    def check_length(self, length: int, what: str) -> None:
        if length > (self.max_positions or length):
            raise InputError(f"{what} is {length} tokens, but a {self.family} has only {self.max_positions} positions.")

    def configure_parameter(self, name: str, param: ParamSpec) -> ParamSpec:
        """A family overrides this to freeze a parameter, or to change its multipliers, its role or its initial values.

        It is called once for each parameter. A tied one has the first of its names, which is the embedding's.
        """
        return param

    def loss_terms(self) -> Sequence[Any]:
        """A family overrides this to add terms to the objective. It returns a new `HiddenStateLoss` for each."""
        return ()

    # These count a plain Llama, for a plugin's subclass to build on. A job counts by its `ModelDescription`.

    @property
    def block_matrix_size(self) -> int:
        """The number of weights in one block's linears."""
        return self.dim * (2 * (self.n_heads + self.n_kv_heads) * self.head_dim + 3 * self.ffn_hidden_dim)

    @property
    def parameter_count(self) -> int:
        norm = 0 if self.norm_type == "np_layernorm" else self.dim
        embeddings = (1 if self.tie_embeddings else 2) * self.vocab_size * self.dim
        return self.n_layers * (self.block_matrix_size + 2 * norm) + norm + embeddings

    def block_flops(self, seq_len: int) -> int:
        """Counts one token, forward and backward. Attention counts in full, as it does in MFU by convention."""
        return 6 * self.block_matrix_size + 12 * self.n_heads * self.head_dim * seq_len

    @property
    def head_flops(self) -> int:
        return 6 * self.vocab_size * self.dim

    def flops_per_token(self, seq_len: int) -> int:
        return self.n_layers * self.block_flops(seq_len) + self.head_flops

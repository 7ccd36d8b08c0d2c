"""The interface of a layer's first branch, which is the only place where tokens meet."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple

from torchtitan.errors import InputError
from torchtitan.layout.model_cost import MixerCost
from torchtitan.models.specs.params import Params

if TYPE_CHECKING:
    from torch import Tensor, nn

    from torchtitan.kernels.choice import Kernels
    from torchtitan.models.layers.cache import LayerCache


class MixerInputs(NamedTuple):
    """What a mixer's module gets beside the hidden states."""

    positions: Tensor  # [batch or 1, seq], counted from the first token of each document
    position_embeddings: Tensor | None = None  # the result of its spec's `position_embedding`
    cache: LayerCache | None = None  # during generation; it also says which tokens are padding
    tokens: Tensor | None = None  # [batch, seq], if the model has value embeddings

    @property
    def document_starts(self) -> Tensor:
        """[batch or 1, seq], true at each token that must see nothing of the tokens before it."""
        return self.positions == 0


class MixerRules:
    """What a mixer's module supports, and how a layout is applied to it. A hand-written module has only this part."""

    # The module gets the whole sequence and its shards of the parameters, as each `tp_dim` says. The ranks' outputs
    # are summed.
    supports_tensor_parallel: ClassVar[bool] = False
    # The module gets some pieces of each sequence, and `apply_context_parallel` tells it how to reach the others.
    supports_context_parallel: ClassVar[bool] = False
    # The module keeps what it needs of earlier tokens in `inputs.cache`.
    supports_cache: ClassVar[bool] = False
    # Tokens meet only in the attention back end that `set_attention` replaces. Without this, tasks are scored one
    # sequence to a row.
    supports_prefix_trees: ClassVar[bool] = False
    # The module's attribute `(x, *linears) -> outputs`, if it reads x through that alone. Async tensor parallelism
    # replaces it.
    projection: ClassVar[str | None] = None
    # The backward pass may read the module's weights again, as under an activation checkpoint of its own. Mixed
    # precision then uses FSDP even on one rank.
    may_reread_weights: ClassVar[bool] = True
    # The module may draw random numbers other than for `model.dropout`. `compile.enable = "auto"` then stays off.
    may_draw_random_numbers: ClassVar[bool] = True

    @property
    def name(self) -> str:
        """What messages call it."""
        return type(self).__name__

    def apply_tensor_parallel(self, module: nn.Module, sum_over_ranks: Callable[[Tensor], Tensor]) -> None:
        """Is called once the module's parameters are sharded. `sum_over_ranks` works outside autograd."""
        from torchtitan.models.layers.norm import split_projection_norms

        split_projection_norms(module, sum_over_ranks, "tensor_parallel_attention_layers")

    def apply_context_parallel(self, module: nn.Module, context: Any) -> None:
        """`context` has the `group`, `head_tail`, and an `attention` back end."""
        raise InputError(f"{self.name} supports context parallelism, so it needs apply_context_parallel.")

    def set_attention(self, module: nn.Module, backend: Any) -> Any:
        """Makes the module call `backend.attend(q, k, v, positions, window)`, and returns its previous back end."""
        raise InputError(f"{self.name} supports prefix trees, so it needs set_attention.")


class Mixer(MixerRules, ABC):
    """A way to mix tokens, such as attention. A subclass is a frozen dataclass of sizes and options.

    Its module computes `forward(x, inputs)`, from hidden states [batch, seq, dim] and their `MixerInputs` to a tensor
    shaped as x. A job that needs a rule which the mixer does not declare is refused by name.
    """

    @abstractmethod
    def tensors(self, dim: int, output_std: float) -> Params:
        """Returns the module's parameters by their names in it. The output projection starts with `output_std`."""

    @abstractmethod
    def cost(self, dim: int) -> MixerCost:
        """Returns the sizes from which MFU, the pipeline's balance and the planner's estimates follow."""

    @abstractmethod
    def module(self, dim: int, kernels: Kernels, dropout: float) -> nn.Module:
        """Builds the module. Its parameters go to the meta device, and get their values from `tensors`.

        Its buffers keep the values that its constructor gives them.
        """

    @property
    def position_embedding(self) -> Callable[[Tensor], Tensor] | None:
        """A hashable function of the positions. Layers whose functions are equal share one call of it."""
        return None

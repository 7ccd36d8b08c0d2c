"""The results that activation checkpointing keeps, because they are costly or could come out differently."""

import torch
from torch import Tensor

KEPT_OPERATOR = "torchtitan::kept"
MATMULS = {"aten::mm", "aten::_scaled_mm", "mkldnn::_linear_pointwise", "torchtitan::matmul"}
ALWAYS_KEPT = {
    KEPT_OPERATOR,
    "torchtitan::attention",
    "torchtitan::attention_in_slabs",
    "torchtitan::shared_attention",
    "torchtitan::flex_block",
    "torchtitan::experts",
    "torchtitan::dispatch",
    "torchtitan::collect",
    "torchtitan::ordered_reduce_scatter",
    "flex_attention",
    "inductor_compiled_code",  # FlexAttention in a block that is not compiled
    "aten::_scaled_dot_product_flash_attention_for_cpu",
    "aten::_scaled_dot_product_flash_attention",
    "aten::_scaled_dot_product_efficient_attention",
    "aten::_scaled_dot_product_cudnn_attention",
    "aten::max",
    "_c10d_functional::reduce_scatter_tensor",
}


def kept(x: Tensor) -> Tensor:
    """Marks a decision, such as a router's choices, that a compiled backward pass must never compute again.

    The compiler fuses the recomputation differently from the forward pass, so the two round differently. In eager mode
    the same kernels run twice, and they decide alike.
    """
    return _operator(x) if torch.compiler.is_compiling() else x


def _copy(x: Tensor) -> Tensor:
    return x.clone()


_operator = torch.library.custom_op(KEPT_OPERATOR, _copy, mutates_args=())
_operator.register_fake(_copy)

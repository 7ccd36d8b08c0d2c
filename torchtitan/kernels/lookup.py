"""An embedding inside a block. It is an operator, since the compiler would sum its gradient with atomics."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor


def look_up(table: Tensor, tokens: Tensor) -> Tensor:
    """Returns [..., width] from a table [vocab, width]."""
    return _rows(table, tokens) if torch.compiler.is_compiling() else F.embedding(tokens, table)


@torch.library.custom_op("torchtitan::look_up", mutates_args=())
def _rows(table: Tensor, tokens: Tensor) -> Tensor:
    return F.embedding(tokens, table)


@torch.library.custom_op("torchtitan::look_up_backward", mutates_args=())
def _gradient(grad: Tensor, tokens: Tensor, vocab_size: int) -> Tensor:
    return torch.ops.aten.embedding_dense_backward(grad, tokens, vocab_size, -1, False)


def _keep_tokens(ctx: Any, inputs: tuple[Tensor, Tensor], output: Tensor) -> None:
    ctx.vocab_size = len(inputs[0])
    ctx.save_for_backward(inputs[1])


_rows.register_fake(lambda table, tokens: table.new_empty(*tokens.shape, table.size(1)))
_gradient.register_fake(lambda grad, tokens, vocab_size: grad.new_empty(vocab_size, grad.size(-1)))
_rows.register_autograd(
    lambda ctx, grad: (_gradient(grad, *ctx.saved_tensors, ctx.vocab_size), None), setup_context=_keep_tokens
)

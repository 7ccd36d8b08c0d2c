"""The gated delta rule in chunks, with its backward pass, in PyTorch for any device and in at least float32.

Take a chunk's tokens as rows, and let S be the state that enters it. G_i is the decay from there through token i, and
D_ij, for j ≤ i, is beta_j times the decay from token j to token i. The errors E, of each value against what the state
holds for its key, then solve a triangular system:

    (I + below_diagonal(K Kᵀ ⊙ D)) E = V - G K S
    outputs = G Q S + (Q Kᵀ ⊙ D) E
    next S  = G_last S + (D_last K)ᵀ E

Only the first and the last line go chunk by chunk. A document's start is a decay of 0, so it may lie anywhere.
"""

import math
from collections.abc import Iterator
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from torchtitan.kernels.delta_rule.reference import Tokens

# Elements of one temporary. A GPU needs large kernels to stay busy; a CPU gains from staying in its cache.
_BLOCK_ELEMENTS = {"cpu": 2**18, "cuda": 2**25}
_NOTHING = -1e4  # the logarithm of 0, but finite, so that a matmul can multiply it by 0


def run(tokens: Tokens, state: Tensor, chunk_size: int) -> tuple[Tensor, Tensor]:
    length = tokens.v.size(1)
    if padding := -length % chunk_size:  # with a key of 0 and no decay, a token leaves the state as it is
        tokens = Tokens(*(F.pad(each, (*[0, 0] * (each.ndim - 2), 0, padding)) for each in tokens))
    outputs, final, *_ = _forward(*tokens, state, chunk_size)
    return outputs[:, :length] if padding else outputs, final


def _by_chunk(x: Tensor, size: int) -> Tensor:
    """Views [batch, seq, heads, ...] as [chunks, batch, heads, size, ...]."""
    return x.unflatten(1, (-1, size)).transpose(2, 3).transpose(0, 1)


def _matrices(x: Tensor, dtype: torch.dtype) -> Tensor:
    """Copies [chunks, batch, heads, rows, columns] into one batch of matrices."""
    return x.new_empty(x.shape, dtype=dtype).copy_(x).flatten(0, 2)


def _span_sums(size: int, like: Tensor) -> Tensor:
    """Returns the matrix [size, size * size] that sums, for each pair i and j, the tokens after j and through i.

    A difference of two running sums would lose digits, and all of them after a restart.
    """
    index = torch.arange(size, device=like.device)
    token = index[:, None, None]
    return ((index < token) & (token <= index[:, None])).to(like.dtype).flatten(1)


def _faded(log2_decay: Tensor) -> Tensor:
    """Raises 2 to each power, in place. A result far below the dtype's precision is 0, since subnormals are slow."""
    least = torch.finfo(log2_decay.dtype).eps ** 2
    return torch.threshold_(log2_decay.clamp_(min=math.log2(least) - 1).exp2_(), least, 0)


class _Block:
    """What some consecutive chunks need beside the state. Each tensor is a batch of matrices, chunk after chunk."""

    def __init__(self, tokens: Tokens, span_sums: Tensor) -> None:
        """`tokens` are as `_by_chunk` views them."""
        self.count, _, _, size, key_dim = tokens.k.shape
        self.group, dtype = tokens.v.size(2) // tokens.k.size(2), span_sums.dtype
        self.q = _matrices(tokens.q, dtype).mul_(1 / key_dim)
        self.k = _matrices(tokens.k, dtype).mul_(key_dim**-0.5)
        log2_decay = (tokens.log_decay.clamp(min=_NOTHING) / math.log(2)).reshape(-1, size)
        self.gamma = _faded(log2_decay.cumsum(-1))[..., None]
        self.decays = _faded(log2_decay @ span_sums).view(-1, size, size)
        self.decays.mul_(tokens.log_beta.exp().reshape(-1, 1, size)).mul_(span_sums.new_ones(size, size).tril_())
        self.to_end = self.decays[:, -1, :, None].contiguous()
        self.qk, self.kk = torch.bmm(self.q, self.k.mT), torch.bmm(self.k, self.k.mT)
        self.kk.diagonal(dim1=1, dim2=2).zero_()
        self.scores = self.times(self.qk, self.decays)
        self.reading_q, self.reading_k = self.times(self.q, self.gamma), self.times(self.k, self.gamma)
        self.writing_k = self.times(self.k, self.to_end)

    def grouped(self, x: Tensor) -> Tensor:
        return x.unflatten(0, (-1, self.group))

    def times(self, of_key_heads: Tensor, of_value_heads: Tensor) -> Tensor:
        return (of_key_heads[:, None] * self.grouped(of_value_heads)).flatten(0, 1)

    def summed(self, x: Tensor) -> Tensor:
        """Sums over the value heads of each key head. It may return x itself."""
        first, *others = self.grouped(x).unbind(1)
        return sum(others, first)

    def steps(self, *tensors: Tensor) -> list[tuple[Tensor, ...]]:
        """Returns each chunk's part of the tensors."""
        return list(zip(*(x.unflatten(0, (self.count, -1)).unbind() for x in tensors), strict=True))


def _blocks(tokens: Tokens, size: int, reverse: bool = False) -> Iterator[tuple[slice, _Block]]:
    chunks, span_sums = [_by_chunk(each, size) for each in tokens], _span_sums(size, tokens.log_decay)
    step = max(1, _BLOCK_ELEMENTS[tokens.v.device.type] // chunks[2][0].numel())
    starts = range(0, len(chunks[0]), step)
    for start in reversed(starts) if reverse else starts:
        at = slice(start, start + step)
        yield at, _Block(Tokens(*(each[at] for each in chunks)), span_sums)


def _invert(below: Tensor, out: Tensor) -> None:
    """Inverts I + `below`, which is 0 on and above the diagonal."""
    identity = torch.eye(below.size(-1), dtype=below.dtype, device=below.device)
    torch.linalg.solve_triangular(below, identity, upper=False, unitriangular=True, out=out)


def _results(
    q: Tensor, k: Tensor, v: Tensor, log_decay: Tensor, log_beta: Tensor, state: Tensor, size: int
) -> tuple[Tensor, Tensor, Tensor, Tensor, Tensor]:
    """Allocates the outputs and the last state, and then each chunk's entering state, inverse and errors."""
    batch, length, heads, value_dim = v.shape
    shapes = (k.size(-1), value_dim), (size, size), (size, value_dim)
    states, inverses, errors = (state.new_empty(length // size, batch * heads, *shape) for shape in shapes)
    return v.new_empty(v.shape), state.new_empty(state.shape), states, inverses, errors


@torch.library.custom_op("torchtitan::delta_rule", mutates_args=())
def _forward(
    q: Tensor, k: Tensor, v: Tensor, log_decay: Tensor, log_beta: Tensor, state: Tensor, size: int
) -> tuple[Tensor, Tensor, Tensor, Tensor, Tensor]:
    outputs, final, *kept = results = _results(q, k, v, log_decay, log_beta, state, size)
    states = [*kept[0].unbind(), final.flatten(0, 1)]
    states[0].copy_(state.flatten(0, 1))
    for at, block in _blocks(Tokens(q, k, v, log_decay, log_beta), size):
        entering, inverses, errors = (each[at].flatten(0, 1) for each in kept)
        _invert(block.times(block.kk, block.decays), inverses)
        values = _matrices(_by_chunk(v, size)[at], state.dtype)
        steps = block.steps(values, block.reading_k, inverses, errors, block.gamma[:, -1:], block.writing_k.mT)
        for index, (value, reading_k, inverse, error, decay, writing_k) in enumerate(steps, at.start):
            torch.bmm(inverse, value.baddbmm_(reading_k, states[index], alpha=-1), out=error)
            torch.mul(states[index], decay, out=states[index + 1]).baddbmm_(writing_k, error)
        _store(outputs, size, at, torch.bmm(block.scores, errors, out=values).baddbmm_(block.reading_q, entering))
    return results


def _store(whole: Tensor, size: int, at: slice, matrices: Tensor) -> None:
    place = _by_chunk(whole, size)[at]
    place.copy_(matrices.view(place.shape))


@torch.library.custom_op("torchtitan::delta_rule_backward", mutates_args=())
def _backward(inputs: list[Tensor], grad_final: Tensor, kept: list[Tensor], size: int) -> list[Tensor]:
    """Returns the gradients of the `Tokens` and the first state. In place of v, `inputs` has that of the outputs."""
    tokens, grad_state = Tokens(*inputs), grad_final.flatten(0, 1)
    grads, span_sums = [each.new_empty(each.shape) for each in tokens], _span_sums(size, grad_final)
    for at, block in _blocks(tokens, size, reverse=True):
        entering, inverses, errors = (each[at].flatten(0, 1) for each in kept)
        grad_out = _matrices(_by_chunk(tokens.v, size)[at], grad_state.dtype)
        grad_v, grad_leaving, grad_state = _backward_scan(block, inverses, grad_out, grad_state)
        grad_q, grad_k, grad_decay = _backward_products(
            block, entering, errors, grad_out, grad_v, grad_leaving, span_sums
        )
        # Beta scales what a token writes, as its error does.
        grad_beta = torch.linalg.vecdot(grad_v, errors)
        for whole, part in zip(grads, (grad_q, grad_k, grad_v, grad_decay, grad_beta), strict=True):
            _store(whole, size, at, part)
    return [*grads, grad_state.view(grad_final.shape).clone()]


def _backward_scan(
    block: _Block, inverses: Tensor, grad_out: Tensor, grad_state: Tensor
) -> tuple[Tensor, Tensor, Tensor]:
    """Returns the gradients of the values, of the state that leaves each chunk, and of that which enters the block."""
    heads = len(grad_state)
    grad_errors, grad_v = torch.bmm(block.scores.mT, grad_out), torch.empty_like(grad_out)
    grad_states = grad_state.new_empty(len(grad_out) + heads, *grad_state.shape[1:])
    torch.bmm(block.reading_q.mT, grad_out, out=grad_states[:-heads])
    grad_states[-heads:] = grad_state
    tensors = grad_errors, block.writing_k, inverses.mT, grad_v, grad_states[:-heads], block.gamma[:, -1:]
    for error, writing_k, inverse, value, entering, decay, reading_k in block.steps(*tensors, block.reading_k.mT)[::-1]:
        torch.bmm(inverse, error.baddbmm_(writing_k, grad_state), out=value)
        grad_state = entering.addcmul_(grad_state, decay).baddbmm_(reading_k, value, alpha=-1)
    return grad_v, grad_states[heads:], grad_state


def _backward_products(
    block: _Block,
    entering: Tensor,
    errors: Tensor,
    grad_out: Tensor,
    grad_v: Tensor,
    grad_leaving: Tensor,
    span_sums: Tensor,
) -> tuple[Tensor, Tensor, Tensor]:
    """Returns the gradients of q, k and the logarithm of the decay. What the keys read is subtracted from v."""
    grad_qk = torch.bmm(grad_out, errors.mT).mul_(block.decays)
    grad_kk = torch.bmm(grad_v, errors.mT).mul_(block.decays)
    grad_kk.diagonal(dim1=1, dim2=2).zero_()
    read_q, read_k = torch.bmm(grad_out, entering.mT), torch.bmm(grad_v, entering.mT)
    written = torch.bmm(errors, grad_leaving.mT)

    grad_spans = block.times(block.qk, grad_qk)
    block.grouped(grad_spans).addcmul_(block.grouped(grad_kk), block.kk[:, None], value=-1)
    grad_spans[:, -1] += block.writing_k.mul_(written).sum(-1)
    grad_gamma = block.reading_q.mul_(read_q).addcmul_(block.reading_k, read_k, value=-1).sum(-1)
    grad_gamma[:, -1] += torch.linalg.vecdot(entering.flatten(1), grad_leaving.flatten(1)) * block.gamma[:, -1, 0]
    grad_decay = grad_gamma.flip(-1).cumsum(-1).flip(-1).addmm_(grad_spans.flatten(1), span_sums.T)

    grad_qk, grad_kk, size = block.summed(grad_qk), block.summed(grad_kk), block.k.size(-1)
    grad_q = block.summed(read_q.mul_(block.gamma)).baddbmm_(grad_qk, block.k)
    grad_k = block.summed(written.mul_(block.to_end).addcmul_(read_k, block.gamma, value=-1))
    grad_k.baddbmm_(grad_qk.mT, block.q).baddbmm_(grad_kk, block.k, alpha=-1).baddbmm_(grad_kk.mT, block.k, alpha=-1)
    return grad_q.mul_(1 / size), grad_k.mul_(size**-0.5), grad_decay


def _keep(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, ...]) -> None:
    q, k, v, log_decay, log_beta, _, ctx.size = inputs
    ctx.save_for_backward(q, k, log_decay, log_beta, *output[2:])  # the errors hold all that it needs of v
    ctx.shape, ctx.dtype = v.shape, v.dtype
    ctx.mark_non_differentiable(*output[2:])
    ctx.set_materialize_grads(False)


def _gradients(ctx: Any, grad_outputs: Tensor | None, grad_final: Tensor | None, *_: Any) -> tuple[Tensor | None, ...]:
    q, k, log_decay, log_beta, *kept = ctx.saved_tensors
    grad_outputs = q.new_zeros(ctx.shape, dtype=ctx.dtype) if grad_outputs is None else grad_outputs
    tokens = Tokens(q, k, grad_outputs, log_decay, log_beta)
    grad_final = tokens.empty_state() if grad_final is None else grad_final.contiguous()
    return *_backward(list(tokens), grad_final, kept, ctx.size), None


_forward.register_fake(_results)
_backward.register_fake(lambda inputs, grad_final, *_: [x.new_empty(x.shape) for x in (*inputs, grad_final)])
_forward.register_autograd(_gradients, setup_context=_keep)

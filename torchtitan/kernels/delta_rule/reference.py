"""The gated delta rule, token by token. It is the reference of the other back ends, and what decoding runs."""

from typing import NamedTuple

import torch
from torch import Tensor


class Tokens(NamedTuple):
    """The rule's inputs. Neighbouring value heads share a key head."""

    q: Tensor  # [batch, seq, key heads, key_dim], with a mean square of 1
    k: Tensor  # as q
    v: Tensor  # [batch, seq, value heads, value_dim]
    log_decay: Tensor  # [batch, seq, value heads], in at least float32; -inf where a document starts
    log_beta: Tensor  # as `log_decay`; -inf for a token that writes nothing

    def empty_state(self) -> Tensor:
        batch, _, heads, value_dim = self.v.shape
        return self.log_decay.new_zeros(batch, heads, self.k.size(-1), value_dim)


def run(tokens: Tokens, state: Tensor) -> tuple[Tensor, Tensor]:
    group, size = tokens.v.size(2) // tokens.k.size(2), tokens.k.size(-1)
    queries = tokens.q.to(state.dtype).repeat_interleave(group, 2) / size
    keys = tokens.k.to(state.dtype).repeat_interleave(group, 2) * size**-0.5
    sequences = queries, keys, tokens.v, tokens.log_decay.exp()[..., None], tokens.log_beta.exp()[..., None]
    outputs = []
    for q, k, v, decay, beta in zip(*(each.unbind(1) for each in sequences), strict=True):
        state = state * decay[..., None]
        error = v - (k[..., None] * state).sum(-2)
        state = state + k[..., None] * (beta * error)[..., None, :]
        outputs.append((q[..., None] * state).sum(-2))
    return torch.stack(outputs, 1).to(tokens.v.dtype), state

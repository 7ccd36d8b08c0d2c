"""The gated delta rule: its back ends, and the way across context-parallel ranks that all of them share.

Each value head has a state S [key_dim, value_dim]. At each token, with q and k scaled to a length of 1:

    S ← decay · S,    S ← S + beta · k (v - Sᵀk)ᵀ,    output = Sᵀq / √key_dim
"""

import torch
import torch.nn.functional as F
from torch import Tensor

from torchtitan.kernels.delta_rule import chunked, fla, reference
from torchtitan.kernels.delta_rule.reference import Tokens
from torchtitan.kernels.recurrence import SequencePieces

__all__ = ["Tokens", "across_ranks", "run"]


def run(backend: str, tokens: Tokens, state: Tensor, chunk_size: int) -> tuple[Tensor, Tensor]:
    """Returns the outputs, shaped as v, and the state [batch, value heads, key_dim, value_dim] after the last token."""
    if backend == "chunked":
        return chunked.run(tokens, state, chunk_size)
    return {"reference": reference.run, "fla": fla.run}[backend](tokens, state)


def across_ranks(backend: str, tokens: Tokens, chunk_size: int, pieces: SequencePieces) -> Tensor:
    """Returns the outputs of rows that are `pieces` of longer sequences. No rank waits for another's pass.

    The rule is affine in the state that enters a piece. So the state gets further columns, which start as the identity
    and whose values are 0. They end as the piece's transition, and their outputs say how each token reads that state.
    """
    size, empty = tokens.k.size(-1), tokens.empty_state()
    identity = torch.eye(size, dtype=empty.dtype, device=empty.device).expand(*empty.shape[:-1], size)
    widened = tokens._replace(v=F.pad(tokens.v, (size, 0)))
    outputs, final = run(backend, widened, torch.cat([identity, empty], -1), chunk_size)
    entering = pieces.entering(final[..., :size], final[..., size:])
    reads, own = outputs.split([size, tokens.v.size(-1)], -1)
    return own + (reads.transpose(1, 2).to(entering.dtype) @ entering).transpose(1, 2).to(own.dtype)

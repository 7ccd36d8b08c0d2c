"""The gated delta rule by the Triton kernels of `fla-core`."""

import importlib.util

import torch
from torch import Tensor

from torchtitan.kernels.delta_rule.reference import Tokens

# A restart is a decay of e^-40, which leaves far less of a state than float32 resolves. Offsets of the documents would
# make the host wait for the device, and -inf would give NaN, since the kernels subtract running sums.
_RESTART = -40.0


def obstacle(device: torch.device, dtype: torch.dtype) -> str | None:
    """Returns why the kernels cannot run, if they cannot."""
    if device.type != "cuda":
        return "it needs CUDA"
    return None if importlib.util.find_spec("fla") else "it needs the package fla-core"


def run(tokens: Tokens, state: Tensor) -> tuple[Tensor, Tensor]:
    from fla.ops.gated_delta_rule import chunk_gated_delta_rule

    q, k, v, log_decay, log_beta = tokens
    size = k.size(-1)
    # The keys keep their length of √size, which beta, the values and the scale make up for.
    outputs, final = chunk_gated_delta_rule(
        q,
        k,
        v,
        g=log_decay.clamp(min=_RESTART),
        beta=log_beta.exp() / size,
        scale=size**-0.5,
        initial_state=state * size**-0.5,
        output_final_state=True,
    )
    return outputs, final * size**0.5

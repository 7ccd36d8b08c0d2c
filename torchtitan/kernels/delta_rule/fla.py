"""The gated delta rule by the Triton kernels of `fla-core`."""

import re
from importlib import metadata

import torch
from torch import Tensor

from torchtitan.errors import InputError
from torchtitan.kernels.delta_rule.reference import Tokens

# A restart is a decay of e^-40, which leaves far less of a state than float32 resolves. Offsets of the documents would
# make the host wait for the device, and -inf would give NaN, since the kernels subtract running sums.
_RESTART = -40.0
_MOST_KEY_DIM = 256


def obstacle(device: torch.device, dtype: torch.dtype) -> str | None:
    """Returns why the kernels cannot run, or cannot be right."""
    if device.type != "cuda" or not torch.cuda.is_available():
        return "it needs CUDA"
    if _version("fla-core") < (0, 6, 2):
        return "it needs the package fla-core, in version 0.6.2 or later"
    if dtype != torch.bfloat16:
        return 'it needs training.mixed_precision_param = "bfloat16", since its products round float32'
    if torch.cuda.get_device_capability(device)[0] == 9 and (3, 4) <= _version("triton") < (3, 7, 1):
        return "on Hopper, its gradients are wrong with Triton from 3.4 to before 3.7.1"
    return None


def _version(package: str) -> tuple[int, ...]:
    """Returns an empty tuple if the package is not installed."""
    try:
        return tuple(map(int, re.findall(r"\d+", metadata.version(package))[:3]))
    except metadata.PackageNotFoundError:
        return ()


def check_key_dim(key_dim: int) -> None:
    if key_dim > _MOST_KEY_DIM:
        raise InputError(
            f'model.linear_attention = "fla" takes keys of at most {_MOST_KEY_DIM} channels, but '
            f'model.linear_key_dim is {key_dim}. Use "auto".'
        )


def run(tokens: Tokens, state: Tensor) -> tuple[Tensor, Tensor]:
    from fla.ops.gated_delta_rule import chunk_gated_delta_rule

    q, k, v, log_decay, log_beta = tokens
    size = k.size(-1)
    # The keys keep their length of √size, so that they are not rounded again. Beta and the state make up for that.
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

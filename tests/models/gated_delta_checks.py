"""What the tests of Gated DeltaNet share."""

import torch

from torchtitan.kernels.choice import Workload, choose_kernels
from torchtitan.models.specs.mixer import MixerInputs

CPU, DIM = torch.device("cpu"), 12
# For `tiny`. Its chunks have 16 tokens, and its heads suit TP of 2 and 3.
HYBRID = {
    "layers": 3,
    "model__linear_attention_layers": "[0,2]",
    "model__linear_key_heads": 6,
    "model__linear_value_heads": 12,
    "model__linear_value_dim": 6,
}


def randomise(module):
    """Makes the state matter: its inputs are large, and it decays slowly."""
    generator = torch.Generator().manual_seed(0)
    for name, weight in module.named_parameters():
        mean = -3 if name.endswith("A_log") else weight.ndim == 1
        weight.data.copy_(torch.randn(weight.shape, generator=generator) * 0.3 + mean)
    return module


def layer_of(spec, backend="chunked", dtype=torch.float64):
    kernels = choose_kernels(CPU, reference=backend == "reference", work=Workload(dtype))
    return randomise(spec.module(DIM, kernels, 0.0)).to(dtype)


def drawn(*shape, dtype=torch.float64):
    """Returns an input and a gradient of the output, whose values every dtype holds exactly."""
    return torch.randn(2, *shape, generator=torch.Generator().manual_seed(1)).bfloat16().to(dtype)


def positions_of(rows):
    """`rows` has the lengths of each row's documents."""
    return torch.stack([torch.cat([torch.arange(length) for length in row]) for row in rows])


def packed(layer, positions):
    return lambda x: layer(x, MixerInputs(positions))


def each_alone(function, rows):
    def run(x):
        by_row = zip(x.split(1), rows, strict=True)
        return torch.cat([torch.cat([function(text) for text in row.split(sizes, 1)], 1) for row, sizes in by_row])

    return run


def unpacked(layer):
    return lambda x: layer(x, MixerInputs(torch.arange(x.size(1))[None]))


def results(function, module, x, cotangent):
    """Returns the output and every gradient, by name."""
    leaves = {"input": x.clone().requires_grad_(), **dict(module.named_parameters())}
    output = function(leaves["input"])
    grads = torch.autograd.grad(output, [*leaves.values()], cotangent)
    return {"output": output.detach(), **dict(zip(leaves, grads, strict=True))}


def assert_close(found, expected, tolerance):
    assert found.keys() == expected.keys()
    for name, tensor in expected.items():
        assert (found[name] - tensor).norm() <= tolerance * tensor.norm(), name

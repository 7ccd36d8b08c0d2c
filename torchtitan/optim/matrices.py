"""Which parameters a rule such as Muon takes."""

from torch import nn

from torchtitan.models.layers.mlp import ExpertWeights
from torchtitan.models.plan import ShardingPlan


def block_matrices(model: nn.Module, plan: ShardingPlan) -> list[str]:
    """The names of the matrices and stacks of experts in the blocks, except routers, embeddings, norms and biases."""
    found = []
    for path, module in model.get_submodule(plan.blocks).named_modules(prefix=plan.blocks):
        if isinstance(module, nn.Embedding) or (plan.moe and f".{plan.moe}.router." in f"{path}."):
            continue
        for name, weight in module.named_parameters(recurse=False):
            # A gain or a bias for each head has two dimensions too.
            is_matrix = weight.ndim == 2 and "bias" not in name and "norm" not in type(module).__name__.lower()
            if is_matrix or isinstance(module, ExpertWeights):
                found.append(f"{path}.{name}")
    return found

"""A plugin whose hand-written MLP has a norm over all of its hidden channels."""

from torch import nn

from examples import gpt2
from torchtitan import Flavor, Init, Linear, NormSpec, ProjectionNorm, register_model


class MLP(nn.Module):
    def __init__(self, shape, kernels):
        super().__init__()
        self.expand = Linear(shape.dim, shape.ffn_hidden_dim, kernels.matmul)
        self.inner_norm = ProjectionNorm(NormSpec(), shape.ffn_hidden_dim, kernels.pointwise)
        self.project = Linear(shape.ffn_hidden_dim, shape.dim, kernels.matmul)

    def forward(self, x):
        return self.project(self.inner_norm(self.expand(x).tanh()))


def build(shape, kernels, dropout):
    model = gpt2.GPT2(shape, kernels, dropout)
    for block in model.h.values():
        block.mlp = MLP(shape, kernels)
    return model


def init(name, shape, depth_init):
    return Init(mean=1.0) if "inner_norm" in name else gpt2.init(name, shape, depth_init)


register_model("normed_mlp", build, flavors={"debugmodel": Flavor(128, 4, 4)}, init=init, plan=gpt2.PLAN)

"""A layer's second branch, which treats each token alone: an MLP, or a mixture of experts with its router."""

from dataclasses import dataclass, replace

from torchtitan.errors import InputError, either
from torchtitan.kernels.options import Activation, ActivationName
from torchtitan.layout.degrees import divisors
from torchtitan.layout.model_cost import LayerCost
from torchtitan.models.specs.params import Init, Params, ParamSpec, linear_params, matrix_elements, prefixed


@dataclass(frozen=True)
class MLPSpec:
    """Computes w2(activation(w1(x)) * w3(x)), or w2(activation(w1(x))) if its `Activation` is not gated."""

    hidden_dim: int
    activation: ActivationName | Activation = "silu"  # a name stands for that function with a gate
    bias: bool = False  # on all its linears

    @property
    def nonlinearity(self) -> Activation:
        return Activation(self.activation) if isinstance(self.activation, str) else self.activation

    def tensors(self, dim: int, output_std: float) -> Params:
        params = linear_params("w1", dim, self.hidden_dim, tp_dim=0, bias=self.bias)
        params |= linear_params("w2", self.hidden_dim, dim, output_std, tp_dim=1, bias=self.bias)
        if self.nonlinearity.gated:
            params |= linear_params("w3", dim, self.hidden_dim, output_std, tp_dim=0, bias=self.bias)
        return params


@dataclass(frozen=True)
class RouterSpec:
    """A token goes to the `top_k` experts whose score plus bias is highest. Their weights come from the score alone."""

    n_experts: int
    top_k: int
    score: str = "softmax"  # or `sigmoid`
    normalize: bool = True  # the chosen weights are divided by their sum
    scale: float = 1.0  # and then multiplied by this
    # Only the experts of the `top_groups` best groups can be chosen. A group scores the sum of its two best.
    n_groups: int = 1
    top_groups: int = 1
    logit_bias: bool = False  # a trained one, which changes the scores, unlike the bias that balances the load

    def check(self) -> None:
        experts, groups = self.n_experts, self.n_groups
        if self.top_k > experts:
            raise InputError(f"model.moe.top_k = {self.top_k} is above the {experts} experts. Use 1 to {experts}.")
        if groups > 1 and (experts % groups or groups == experts):
            raise InputError(
                f"model.moe.n_groups = {groups} does not divide the {experts} experts into groups of two or more. "
                f"Use {either(divisors(experts)[:-1] or [1])}."
            )
        fewest = -(-self.top_k * groups // experts)
        if not fewest <= self.top_groups <= groups:
            raise InputError(
                f"model.moe.top_groups = {self.top_groups} does not suit {groups} groups of {experts // groups} "
                f"experts and a top_k of {self.top_k}. Use {fewest} to {groups}."
            )


@dataclass(frozen=True)
class Balancing:
    """How the experts' load is kept even. It does not change what a model computes, so no layer's spec holds it."""

    aux_loss_weight: float = 0.0
    aux_loss_scope: str = "sequence"  # or `global`, or `pooled`
    z_loss_weight: float = 0.0
    bias_update_rate: float = 0.0


@dataclass(frozen=True)
class MoESpec:
    """The weighted sum of the routed experts that a token goes to, plus the shared ones."""

    router: RouterSpec
    expert: MLPSpec
    n_shared_experts: int = 0
    shared_hidden_dim: int | None = None  # of each, if it is not that of a routed expert
    shared_gate: bool = False  # a sigmoid of the input, one for each token, multiplies their output

    @property
    def shared(self) -> MLPSpec | None:
        """All the shared experts, as one MLP."""
        width = self.n_shared_experts * (self.shared_hidden_dim or self.expert.hidden_dim)
        return replace(self.expert, hidden_dim=width) if width else None

    def routed_tensors(self, dim: int, output_std: float) -> Params:
        """Returns the tensors that the experts' operators take, in their order. Each stacks those of all experts."""
        matrices, biases = {}, {}
        for name, param in self.expert.tensors(dim, output_std).items():
            if param.tp_dim is None:  # the bias of w2, which `tensors` lists
                continue
            linear, shape = name.partition(".")[0], (self.router.n_experts, *param.shape)
            stack = replace(param, shape=shape, tp_dim=param.tp_dim + 1, routed=True)
            if param.is_matrix:
                matrices[linear] = replace(stack, role="expert", init=replace(param.init, stacked=True))
            else:
                biases[f"{linear}_bias"] = stack
        return matrices | biases

    def cost(self, dim: int, layer: LayerCost) -> LayerCost:
        """Adds the router, any gate and the routed experts to a layer's cost, which has the shared experts already."""
        expert = self.expert.tensors(dim, output_std=0.0)
        return replace(
            layer,
            mlp_weights=layer.mlp_weights + dim * (self.router.n_experts + int(self.shared_gate)),
            n_experts=self.router.n_experts,
            top_k=self.router.top_k,
            expert_width=self.expert.hidden_dim,
            expert_weights=matrix_elements(expert),
            expert_biases=sum(param.numel for param in expert.values() if param.role == "bias"),
            clamped_experts=self.expert.nonlinearity.limit is not None,
        )

    def tensors(self, dim: int, output_std: float) -> Params:
        count = self.router.n_experts
        # It is added where the token was routed, so it counts once however the experts are split.
        params = {"output_bias": ParamSpec((count, dim), Init(), "bias")} if self.expert.bias else {}
        params |= linear_params("router.gate", dim, count, tp_dim=None, bias=self.router.logit_bias, role="router")
        params |= prefixed("experts", self.routed_tensors(dim, output_std))
        if self.shared:  # it runs on a rank's own slice of the sequence, so tensor parallelism leaves it whole
            for name, param in self.shared.tensors(dim, output_std).items():
                params[f"shared_experts.{name}"] = replace(param, tp_dim=None)
            if self.shared_gate:
                params |= linear_params("shared_expert_gate", dim, 1, tp_dim=None, role="router")
        return params


def output_tensors(mlp: MLPSpec | MoESpec, dim: int) -> list[str]:
    """Names the tensors that write to the branch's output."""
    return [name for name in mlp.tensors(dim, 0.0) if name == "output_bias" or "w2" in name.split(".")]

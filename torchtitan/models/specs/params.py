"""Parameters as data, and the parameters of linears and norms."""

import math
import typing
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

# A `matrix` is a linear's weight inside a block, and an `expert` is a stack of one such weight for each routed expert.
Role = Literal["embedding", "head", "matrix", "expert", "router", "norm", "bias", "other"]
_ROLES = typing.get_args(Role)

LINEAR_STD = 0.02  # of a linear's initial weights
_LINEAR_LIMIT = 2.0


@dataclass(frozen=True)
class Init:
    """A normal distribution, truncated at `limit` from its mean. With no `std`, it is the constant `mean`.

    For any other values, give only `function(uniform, index)`. It gets two NumPy arrays of one shape, with a seeded
    draw from [0, 1) for each element and with each element's flat index in the whole parameter, and returns the
    elements' values. It is called on some rows at a time, so it must treat each element alone.
    """

    std: float = 0.0
    mean: float = 0.0
    limit: float = math.inf
    stacked: bool = False  # each matrix along the first dimension is drawn as if it were a parameter of its own
    function: Callable[[Any, Any], Any] | None = None

    def __post_init__(self) -> None:
        if self.function and (self.std or self.mean or self.limit < math.inf):
            raise ValueError("An Init with a function takes no std, mean or limit. Apply them in the function.")

    @property
    def is_constant(self) -> bool:
        return self.std == 0 and self.function is None


class RopeRows(NamedTuple):
    """Says that a tensor's rows are heads of `head_dim` channels, of which RoPE rotates `rope_dim`."""

    head_dim: int
    rope_dim: int
    # Whether other projects usually pair neighbouring channels, as we do, rather than the two halves of a head.
    interleaved: bool = False
    leading: bool = False  # whether it rotates a head's first channels, and not its last


@dataclass(frozen=True)
class ParamSpec:
    """Everything that initialisation, sharding, the optimizer, the planner and export know about one parameter."""

    shape: tuple[int, ...]
    init: Init
    role: Role = "other"
    # The dimension that tensor parallelism splits. With None, it replicates the parameter and sums its gradients.
    tp_dim: int | None = None
    trainable: bool = True
    lr_scale: float = 1.0  # multiplies the learning rate, on top of any optimizer group
    decay_scale: float = 1.0  # multiplies the weight decay in the same way
    tied_to: str | None = None  # the name of the parameter that this one is a second name for
    routed: bool = False  # whether its first dimension counts the routed experts, which expert parallelism splits
    rope_rows: RopeRows | None = None
    eps_scale: float = 1.0  # multiplies Adam's epsilon
    decay_center: float = 0.0  # the value towards which weight decay pulls it
    matrix_rule_scale: float = 1.0  # if a rule such as Muon takes it, this multiplies the rate and divides the decay

    def __post_init__(self) -> None:
        if self.role not in _ROLES:
            raise ValueError(f"role = {self.role!r} should be one of {', '.join(_ROLES)}.")
        if self.tp_dim is not None and not 0 <= self.tp_dim < len(self.shape):
            raise ValueError(f"tp_dim = {self.tp_dim} is not a dimension of the shape {self.shape}.")
        if not (0 <= self.lr_scale < math.inf and 0 <= self.decay_scale < math.inf):
            raise ValueError(f"lr_scale = {self.lr_scale} and decay_scale = {self.decay_scale} should be 0 or more.")

    @property
    def numel(self) -> int:
        return math.prod(self.shape)

    @property
    def is_matrix(self) -> bool:
        """Whether an update rule for whole matrices, such as Muon, takes it."""
        return self.role in ("matrix", "expert")

    @property
    def is_linear(self) -> bool:
        """Whether it is a linear's weight [outputs, inputs], or a stack of them."""
        return self.role in ("matrix", "expert", "router", "head")


Params = dict[str, ParamSpec]


def prefixed(module: str, params: Mapping[str, ParamSpec]) -> Params:
    return {f"{module}.{name}": param for name, param in params.items()}


def matrix_elements(params: Mapping[str, ParamSpec]) -> int:
    return sum(param.numel for param in params.values() if param.is_matrix)


def linear_params(
    name: str,
    inputs: int,
    outputs: int,
    std: float = LINEAR_STD,
    *,
    tp_dim: int | None,
    bias: bool = False,
    role: Role = "matrix",
    rope_rows: RopeRows | None = None,
) -> Params:
    """Returns the parameters of the linear `name`. A `tp_dim` of 0 splits its outputs, and one of 1 its inputs."""
    init = Init(std, limit=_LINEAR_LIMIT)
    params = {f"{name}.weight": ParamSpec((outputs, inputs), init, role, tp_dim, rope_rows=rope_rows)}
    if bias:
        params[f"{name}.bias"] = ParamSpec((outputs,), Init(), "bias", 0 if tp_dim == 0 else None, rope_rows=rope_rows)
    return params


@dataclass(frozen=True)
class NormSpec:
    kind: str = "rmsnorm"  # or `layernorm`, or `np_layernorm`, which has no weight
    eps: float = 1e-5
    zero_centered: bool = False  # an RMSNorm whose gain is 1 + weight

    @property
    def has_weight(self) -> bool:
        return self.kind != "np_layernorm"

    def tensors(self, name: str, width: int, tp_dim: int | None = None, rope_rows: RopeRows | None = None) -> Params:
        """Returns the parameters of such a norm that is called `name`."""
        if not self.has_weight:
            return {}
        init = Init(mean=0.0 if self.zero_centered else 1.0)
        return {f"{name}.weight": ParamSpec((width,), init, "norm", tp_dim, rope_rows=rope_rows)}

"""The kernel of `thin.cpp`. It is not a custom op: it has no gradient, and dispatch would cost as much as it does."""

from torch import Tensor

from torchtitan.kernels.native.library import call, require, require_floats, unit_stride


def thin_linear(x: Tensor, weight: Tensor) -> Tensor:
    """As `F.linear`, outside autograd."""
    require_floats("thin_linear", x, weight)
    fits = weight.ndim == 2 and x.shape[-1:] == weight.shape[1:] and weight.size(1) > 0
    require(fits, "thin_linear", "[..., depth] and [outputs, depth]", x, weight)
    rows, weight = unit_stride(x.reshape(-1, x.size(-1)), weight)
    out = x.new_empty(rows.size(0), weight.size(0))
    call("thin_linear", rows, weight, out)
    return out.view(*x.shape[:-1], weight.size(0))

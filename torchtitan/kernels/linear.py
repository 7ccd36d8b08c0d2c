"""Matmuls through the library that suits the processor, and projections that share their input."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from torchtitan.kernels.native import matmul as native
from torchtitan.kernels.wrappable import Wrappable

# With fewer rows, as in generation, rearranging the weights costs more than a faster matmul saves.
_MIN_ROWS = 32


@dataclass(frozen=True)
class Matmul:
    """Both libraries serve float32 alone: for bfloat16, PyTorch's default is oneDNN already."""

    use_onednn: bool = False
    use_native: bool = False
    fuse: bool = False
    join_weights: bool = True  # whether fused projections copy their weights into one matrix, for one matmul

    def __str__(self) -> str:
        return "native" if self.use_native else "oneDNN" if self.use_onednn else "default"

    def _is_native(self, x: Tensor) -> bool:
        return self.use_native and x.dtype == torch.float32

    def is_default(self, x: Tensor) -> bool:
        return not (self.use_native or self.use_onednn) or x.dtype != torch.float32

    def linear(self, x: Tensor, weight: Tensor) -> Tensor:
        if self.is_default(x) or x.numel() < _MIN_ROWS * x.size(-1):
            return F.linear(x, weight)
        return _Projections.apply(self, x, weight)[0]

    def project(self, x: Tensor, *linears: nn.Module) -> Sequence[Tensor]:
        """Returns each linear's output. One that was replaced, as by float8, computes its own."""
        ours = [linear for linear in linears if type(linear) is Linear]
        if not (self.fuse and len(ours) == len(linears) and x.numel() >= _MIN_ROWS * x.size(-1)):
            return [linear(x) for linear in linears]
        # An adapter's A is one more projection of the same input.
        weights = [linear.weight for linear in ours] + [linear.lora_a for linear in ours if linear.lora_scale]
        # Without gradients, the compiler binds a function's `*weights` wrongly, and gives up on the whole block.
        outputs = _Projections.apply(self, x, *weights) if torch.is_grad_enabled() else _projected(self, x, weights)
        narrow, results = list(outputs[len(ours) :]), []
        for output, linear in zip(outputs[: len(ours)], ours, strict=True):
            results.append(
                with_bias(linear.with_update(output, narrow.pop(0)) if linear.lora_scale else output, linear)
            )
        return results

    def mm(self, left: Tensor, right: Tensor) -> Tensor:
        """This works outside autograd, as do the methods below."""
        if self.is_default(left):
            return left @ right
        if self.use_native:
            return native.matmul([left], [right])
        return torch.ops.mkldnn._linear_pointwise(left, right.T, None, "none", [], "")

    def add_mm(self, total: Tensor, left: Tensor, right: Tensor) -> None:
        """`total` may be of a wider dtype, so that a long sum keeps its precision."""
        if total.dtype == left.dtype and self._is_native(left):
            native.add_matmul(total, left, right)
        elif total.dtype == left.dtype and self.is_default(left):
            total.addmm_(left, right)
        elif total.is_cuda:  # cuBLAS adds to the wider sum itself, with no temporary of its size
            torch.addmm(total, left, right, out_dtype=total.dtype, out=total)
        else:
            total += self.mm(left, right)

    def side_by_side(self, x: Tensor, weights: Sequence[Tensor]) -> Sequence[Tensor]:
        """Returns x @ weight.T for each weight."""
        if len(weights) > 1 and self._is_native(x):
            return native.matmuls([x] * len(weights), [weight.T for weight in weights], [1] * len(weights))
        if len(weights) == 1 or not self.join_weights:
            return [self.mm(x, weight.T) for weight in weights]
        return self.mm(x, torch.cat(list(weights)).T).split([weight.size(0) for weight in weights], dim=1)

    def summed(self, lefts: list[Tensor], rights: list[Tensor]) -> Tensor:
        if self._is_native(lefts[0]):
            return native.matmul(lefts, rights)
        total = self.mm(lefts[0], rights[0])
        for left, right in zip(lefts[1:], rights[1:], strict=True):
            self.add_mm(total, left, right)
        return total

    def sums(self, products: Sequence[tuple[list[Tensor], list[Tensor]]]) -> list[Tensor]:
        """Returns `summed` of each pair of lists. The native library divides them all among its threads at once."""
        lefts, rights = ([tensor for pair in products for tensor in pair[side]] for side in (0, 1))
        if self._is_native(lefts[0]):
            return native.matmuls(lefts, rights, [len(each) for each, _ in products])
        return [self.summed(*pair) for pair in products]


def needs_gradient(ctx: Any, index: int) -> bool:
    """Returns whether an autograd function must compute that input's gradient. The compiler prunes unused ones."""
    return torch.compiler.is_compiling() or ctx.needs_input_grad[index]


def _projected(matmul: Matmul, x: Tensor, weights: Sequence[Tensor]) -> tuple[Tensor, ...]:
    outputs = matmul.side_by_side(x.reshape(-1, x.size(-1)), weights)
    return tuple(output.unflatten(0, x.shape[:-1]) for output in outputs)


class _Projections(torch.autograd.Function):
    """Backward keeps no joined copy of the weights, and sums the input's gradient inside the matmuls."""

    @staticmethod
    def forward(ctx: Any, matmul: Matmul, x: Tensor, *weights: Tensor) -> tuple[Tensor, ...]:
        ctx.matmul = matmul
        # Only a weight's gradient reads x. The compiler prunes what it does not need by itself.
        trains = any(needs_gradient(ctx, 2 + index) for index in range(len(weights)))
        ctx.save_for_backward(x if trains else None, *weights)
        return _projected(matmul, x, weights)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        x, *weights = ctx.saved_tensors
        flat = [grad.reshape(-1, grad.size(-1)) for grad in grads]
        rows = None if x is None else x.reshape(-1, x.size(-1))
        # By the index of each input of `forward`: the factors of its gradient.
        factors = {1: (flat, weights)} | {2 + index: ([grad.T], [rows]) for index, grad in enumerate(flat)}
        wanted = [index for index in factors if needs_gradient(ctx, index)]
        found = dict(zip(wanted, ctx.matmul.sums([factors[index] for index in wanted]), strict=True))
        if 1 in found:
            found[1] = found[1].view(*grads[0].shape[:-1], -1)
        return tuple(found.get(index) for index in range(2 + len(weights)))


class Linear(Wrappable, nn.Linear):
    # With an adapter, the weight acts as weight + lora_scale * lora_b @ lora_a. The scale is 0 without one.
    lora_scale = 0.0
    lora_a: Tensor
    lora_b: Tensor

    def __init__(self, in_features: int, out_features: int, matmul: Matmul, bias: bool = False) -> None:
        super().__init__(in_features, out_features, bias=bias)
        self.matmul = matmul

    def reset_parameters(self) -> None:
        """Weights are initialised after sharding, by `models.init`."""

    def compute(self, input: Tensor) -> Tensor:
        output = self.matmul.linear(input, self.weight)
        if self.lora_scale:
            output = self.with_update(output, self.matmul.linear(input, self.lora_a))
        return with_bias(output, self)

    def with_update(self, output: Tensor, narrow: Tensor) -> Tensor:
        """Adds the adapter's part to the weight's `output`, given the input's product with A [..., rank]."""
        narrow = narrow * self.lora_scale
        if not self.matmul.is_default(output):
            return output + self.matmul.linear(narrow, self.lora_b)
        return torch.addmm(output.flatten(0, -2), narrow.flatten(0, -2), self.lora_b.T).view(output.shape)

    def merged_weight(self, dtype: torch.dtype | None = None) -> Tensor:
        """Returns the matrix that the linear computes with, for the few uses that need it whole."""
        weight = self.weight.to(dtype)
        if not self.lora_scale:
            return weight
        return weight + self.matmul.linear(self.lora_b.to(dtype) * self.lora_scale, self.lora_a.to(dtype).T)


def with_bias(output: Tensor, linear: Any) -> Tensor:
    return output if linear.bias is None else output + linear.bias

"""Muon: momentum, orthogonalised by a Newton-Schulz iteration, and scaled to the size of AdamW's update."""

import functools
import itertools
import math
import operator
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from torchtitan.optim.rules.base import Compute, MatrixRule, State
from torchtitan.runtime.threads import as_if_alone, one_at_a_time

Coefficients = tuple[float, ...]  # a, b and c of one Newton-Schulz step

_STRIP_ROWS, _MOST_STRIPS = 192, 8
_STANDARD = (3.4445, -4.7750, 2.0315)
_POLAR_EXPRESS: list[Coefficients] = [  # arXiv 2505.16932, fitted to five steps
    (8.156554524902461, -22.48329292557795, 15.878769915207462),
    (4.042929935166739, -2.808917465908714, 0.5000178451051316),
    (3.8916678022926607, -2.772484153217685, 0.5060648178503393),
    (3.285753657755655, -2.3681294933425376, 0.46449024233003106),
    (2.3465413258596377, -1.7097828382687081, 0.42323551169305323),
]


class MuonRule(MatrixRule):
    @property
    def dtype(self) -> torch.dtype:
        precision = self.settings.muon.precision
        return self.compute.dtype if precision == "auto" else getattr(torch, precision)

    def direction(self, grad: Tensor, state: State) -> Tensor:
        settings = self.settings.muon
        momentum = state["momentum_buffer"].lerp_(grad, 1 - settings.momentum)
        return grad.lerp_(momentum, settings.momentum) if settings.nesterov else grad.copy_(momentum)

    def scale(self, rows: int, columns: int) -> float:
        """An orthogonal matrix has an RMS of 1 / sqrt(max(rows, columns)), and AdamW's update one of about 0.2."""
        return 0.2 * math.sqrt(max(rows, columns))

    def transform(self, matrices: Tensor) -> Tensor:
        if self.compute.bitwise and (self.compute.reference or not self.compute.on_cpu):
            return one_at_a_time(self._orthogonalised, matrices)  # CUDA's norms and matmuls follow the batch
        return self._orthogonalised(matrices)

    def _orthogonalised(self, matrices: Tensor) -> Tensor:
        settings = self.settings.muon
        # Row by row: the CPU's kernel keeps one running sum, which drifts over millions of elements.
        rows = torch.linalg.vector_norm(matrices, dim=2, keepdim=True, dtype=torch.float32)
        norms = torch.linalg.vector_norm(rows, dim=1, keepdim=True)
        if settings.coefficients == "polar_express":  # it diverges if rounding leaves a singular value above 1
            steps, norms = _POLAR_EXPRESS, 1.02 * norms + 1e-6
        else:
            each = _STANDARD if settings.coefficients == "standard" else tuple(map(float, settings.coefficients))
            steps, norms = [each] * settings.ns_steps, norms.clamp(min=1e-7)
        x, is_tall = matrices.div_(norms), matrices.size(1) > matrices.size(2)
        x = x.mT if is_tall else x
        if self.compute.on_cpu and not self.compute.reference:
            x = _newton_schulz_on_cpu(x, steps, self.compute)
        else:
            x = _newton_schulz(x, steps)
        return x.mT if is_tall else x


def _newton_schulz(x: Tensor, steps: Sequence[Coefficients], call: Callable[..., Tensor] = operator.call) -> Tensor:
    """Applies X <- aX + (bS + cS^2)X, where S = XX^T, to matrices [count, rows, columns] with rows <= columns."""
    for a, b, c in steps:
        gram = call(torch.bmm, x, x.mT)
        x = call(torch.baddbmm, x, call(torch.baddbmm, gram, gram, gram, beta=b, alpha=c), x, beta=a)
    return x


def _newton_schulz_on_cpu(x: Tensor, steps: Sequence[Coefficients], compute: Compute) -> Tensor:
    """Works on one large matrix at a time, which the cache can hold, and with fewer FLOPs."""
    if x.size(1) < (2 * _STRIP_ROWS if compute.matmul.is_default(x) else _STRIP_ROWS // 3):
        return _newton_schulz(x, steps, as_if_alone if compute.bitwise else operator.call)
    results = []
    for matrix in x:
        # oneDNN has a fast kernel only for operands without gaps. A copy is also aligned alike in any batch.
        matrix = matrix.clone(memory_format=torch.contiguous_format) if compute.bitwise else matrix.contiguous()
        results.append(_in_float32(matrix, steps, compute) if x.dtype == torch.float32 else _in_bfloat16(matrix, steps))
    return torch.stack(results)


def _in_bfloat16(x: Tensor, steps: Sequence[Coefficients]) -> Tensor:
    """Rounds at the same points as `_newton_schulz`."""

    def polynomial(gram: Tensor, b: float, c: float) -> Tensor:
        return _symmetric(
            gram, gram, lambda rows, left, right: gram[rows, : rows.stop].addmm(left, right, beta=b, alpha=c)
        )

    for a, b, c in steps:
        x = torch.addmm(x, polynomial(_symmetric(x, x, lambda _, left, right: left @ right), b, c), x, beta=a)
    return x


def _in_float32(x: Tensor, steps: Sequence[Coefficients], compute: Compute) -> Tensor:
    """A step is X <- PX, and so S <- PSP. For a wide X it is cheaper to follow S alone, and to collect the Ps.

    That magnifies the rounding of S by a^2 at each step, so S is computed from X again after two or three.
    """
    matmul = compute.matmul

    def product(first: Tensor, second: Tensor) -> Tensor:  # polynomials in S commute, so each is symmetric
        return _symmetric(first, second, lambda _, left, right: matmul.mm(left, right))

    starts = [0, *range(2, len(steps), 3)] if x.size(1) >= 2 * len(x) else range(len(steps))
    for start, stop in itertools.pairwise([*starts, len(steps)]):
        gram, factors = product(x, x), list[Tensor]()
        for a, b, c in steps[start:stop]:
            if factors:
                gram = product(product(factors[-1], gram), factors[-1])
            square = product(gram, gram).mul_(c)
            # With `alpha`, vectors round once, and the scalar code at the end of a thread's share may round twice.
            factors.append(square.add_(gram * b) if compute.bitwise else square.add_(gram, alpha=b))
            factors[-1].diagonal().add_(a)
        x = matmul.mm(functools.reduce(product, factors), x)
    return x


def _symmetric(first: Tensor, second: Tensor, mm: Callable[[slice, Tensor, Tensor], Tensor]) -> Tensor:
    """Computes first @ second.T, which is symmetric, from strips of its rows that end at the diagonal."""
    size = len(first)
    height = 16 * math.ceil(size / min(_MOST_STRIPS, max(1, size // _STRIP_ROWS)) / 16)
    if height >= size:
        return mm(slice(0, size), first, second.T)
    whole = first.new_empty(size, size)
    for start in range(0, size, height):
        rows = slice(start, min(size, start + height))
        whole[rows, : rows.stop] = strip = mm(rows, first[rows], second[: rows.stop].T)
        whole[:start, rows] = strip[:, :start].T
    return whole

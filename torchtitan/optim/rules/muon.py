"""Muon: momentum, orthogonalised by a Newton-Schulz iteration, and scaled to the size of AdamW's update."""

import math
from collections.abc import Callable

import torch
from torch import Tensor

from torchtitan.optim.rules.base import MatrixRule, State

Coefficients = tuple[float, ...]  # a, b and c of X <- aX + (bS + cS^2)X, where S = XX^T
Product = Callable[..., Tensor]

_STRIP_ROWS, _MOST_STRIPS = 192, 8
_STANDARD = (3.4445, -4.7750, 2.0315)
_POLAR_EXPRESS: list[Coefficients] = [  # arXiv 2505.16932, fitted to five steps
    (8.156554524902461, -22.48329292557795, 15.878769915207462),
    (4.042929935166739, -2.808917465908714, 0.5000178451051316),
    (3.8916678022926607, -2.772484153217685, 0.5060648178503393),
    (3.285753657755655, -2.3681294933425376, 0.46449024233003106),
    (2.3465413258596377, -1.7097828382687081, 0.42323551169305323),
]


class Muon(MatrixRule):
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
        matmul, is_plain = self.compute.matmul, self.compute.reference or not self.compute.on_cpu
        strips = 1 if is_plain else min(_MOST_STRIPS, max(1, x.size(1) // _STRIP_ROWS))
        if strips == 1 and matmul.is_default(x):
            x = _iterate(x, steps, torch.matmul, torch.baddbmm)
        else:  # a CPU's cache holds one large matrix and not a batch, and its fastest float32 matmul takes only one
            addmm = torch.addmm if matmul.is_default(x) else self._addmm
            x = torch.stack([_iterate(matrix, steps, matmul.mm, addmm, strips) for matrix in x])
        return x.mT if is_tall else x

    def _addmm(self, base: Tensor, left: Tensor, right: Tensor, beta: float, alpha: float = 1.0) -> Tensor:
        product = self.compute.matmul.mm(left, right)
        return (product if alpha == 1 else product.mul_(alpha)).add_(base, alpha=beta)


def _iterate(x: Tensor, steps: list[Coefficients], mm: Product, addmm: Product, strips: int = 1) -> Tensor:
    """`x` has no more rows than columns. With `strips`, it computes only the lower half of a symmetric product."""
    if strips == 1:
        for a, b, c in steps:
            gram = mm(x, x.mT)
            x = addmm(x, addmm(gram, gram, gram, beta=b, alpha=c), x, beta=a)
        return x
    x, size = x.contiguous(), len(x)  # oneDNN has a fast kernel only for operands without gaps
    height = math.ceil(size / strips / 16) * 16
    rows = [slice(start, min(size, start + height)) for start in range(0, size, height)]
    for a, b, c in steps:
        gram = _mirrored([mm(x[each], x[: each.stop].T) for each in rows])
        lower = [addmm(gram[each, : each.stop], gram[each], gram[: each.stop].T, beta=b, alpha=c) for each in rows]
        x = addmm(x, _mirrored(lower), x, beta=a)
    return x


def _mirrored(strips: list[Tensor]) -> Tensor:
    """A symmetric matrix, from strips of its rows that end at the diagonal."""
    size = strips[-1].size(1)
    whole = strips[0].new_empty(size, size)
    for strip in strips:
        start, stop = strip.size(1) - len(strip), strip.size(1)
        whole[start:stop, :stop] = strip
        whole[:start, start:stop] = strip[:, :start].T
    return whole

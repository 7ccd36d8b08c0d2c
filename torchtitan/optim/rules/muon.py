"""Muon: momentum, orthogonalised by a Newton-Schulz iteration, and scaled to the size of AdamW's update."""

import math

import torch
from torch import Tensor

from torchtitan.optim.rules.base import MatrixRule, State

Coefficients = tuple[float, ...]  # a, b and c of X <- aX + (bS + cS^2)X, where S = XX^T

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
        if self.compute.matmul.is_default(x):
            x = _batched(x, steps)
        else:
            x = torch.stack([self._alone(matrix, steps) for matrix in x])
        return x.mT if is_tall else x

    def _alone(self, x: Tensor, steps: list[Coefficients]) -> Tensor:
        """For a CPU whose fastest float32 matmul takes no batch."""
        mm = self.compute.matmul.mm
        for a, b, c in steps:
            gram = mm(x, x.T)
            polynomial = mm(gram, gram).mul_(c).add_(gram, alpha=b)
            polynomial.diagonal().add_(a)
            x = mm(polynomial, x)
        return x


def _batched(x: Tensor, steps: list[Coefficients]) -> Tensor:
    for a, b, c in steps:
        gram = x @ x.mT
        x = torch.baddbmm(x, torch.baddbmm(gram, gram, gram, beta=b, alpha=c), x, beta=a)
    return x

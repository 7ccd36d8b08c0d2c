"""Muon: momentum, orthogonalised by a Newton-Schulz iteration, and scaled to the size of AdamW's update."""

import math

import torch
from torch import Tensor

from torchtitan.optim.rules import newton_schulz
from torchtitan.optim.rules.base import MatrixRule, State
from torchtitan.optim.rules.newton_schulz import Coefficients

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
        if self.compute.on_cpu and not self.compute.reference:
            x = newton_schulz.on_cpu(x, steps, self.compute.matmul)
        else:
            x = newton_schulz.batched(x, steps)
        return x.mT if is_tall else x

"""The scaling law of Hoffmann et al. (2022)."""

from typing import NamedTuple

import numpy as np


class Law(NamedTuple):
    """The loss of N parameters after D tokens is E + A / N^alpha + B / D^beta."""

    E: float
    A: float
    alpha: float
    B: float
    beta: float

    def loss(self, parameters: np.ndarray | float, tokens: np.ndarray | float) -> np.ndarray:
        return np.asarray(self.E + self.A * parameters**-self.alpha + self.B * tokens**-self.beta)

    def __str__(self) -> str:
        a, b = shown_number(self.A), shown_number(self.B)
        return f"loss = {self.E:.3f} + {a} / N^{self.alpha:.3f} + {b} / D^{self.beta:.3f}"


def shown_number(value: float) -> str:
    return f"{value:,.0f}" if 100 <= value < 1e6 else f"{value:.3g}"

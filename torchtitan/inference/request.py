"""What `generate` is asked for. No torch here, so that a wrong option is reported in a moment."""

import math
from dataclasses import dataclass

from torchtitan.errors import InputError


@dataclass(frozen=True)
class Sampling:
    """Temperature, then top-k, then top-p. Temperature 0 is greedy."""

    temperature: float = 1.0
    top_k: int | None = None
    top_p: float = 1.0
    seed: int = 0

    def __post_init__(self) -> None:
        if not 0 <= self.temperature < math.inf:
            raise InputError(f"--temperature {self.temperature} should be positive, or 0 for greedy.")
        if self.top_k is not None and self.top_k < 1:
            raise InputError(f"--top-k {self.top_k} should be at least 1.")
        if not 0 < self.top_p <= 1:
            raise InputError(f"--top-p {self.top_p} should be above 0 and at most 1.")


@dataclass(frozen=True)
class Request:
    checkpoint: str
    prompts: list[str]
    max_new_tokens: int
    sampling: Sampling
    stop_tokens: tuple[str, ...] = ()  # besides the model's own; each is an id, or the text of one token
    ignore_eos: bool = False
    cache: bool = True
    echo: bool = False  # print the text as it is made
    stop_texts: tuple[str, ...] = ()  # more stop tokens, each by its text even if that is a number
    chat: bool = False  # each prompt is a user's turn, in the tokenizer's chat template
    system: str | None = None  # the message before it

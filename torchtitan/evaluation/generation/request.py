"""The options of `generate`. This file imports no torch, so that a wrong option is reported in a moment."""

import math
from dataclasses import dataclass

from torchtitan.errors import InputError

SAMPLING_OPTIONS = ("temperature", "top_k", "top_p", "min_p", "repetition_penalty")


@dataclass(frozen=True)
class Sampling:
    """The repetition penalty applies first, and then temperature, top-k, top-p and min-p. Temperature 0 is greedy."""

    temperature: float = 1.0
    top_k: int | None = None
    top_p: float = 1.0
    seed: int = 0
    min_p: float = 0.0  # as a share of the likeliest token's probability
    repetition_penalty: float = 1.0  # on the tokens of the prompt and of the text so far
    suppressed: tuple[int, ...] = ()  # never chosen

    def __post_init__(self) -> None:
        if not 0 <= self.temperature < math.inf:
            raise InputError(f"--temperature {self.temperature} should be positive, or 0 for greedy.")
        if self.top_k is not None and self.top_k < 1:
            raise InputError(f"--top-k {self.top_k} should be at least 1.")
        if not 0 < self.top_p <= 1:
            raise InputError(f"--top-p {self.top_p} should be above 0 and at most 1.")
        if not 0 <= self.min_p <= 1:
            raise InputError(f"--min-p {self.min_p} should be from 0 to 1.")
        if not 0 < self.repetition_penalty < math.inf:
            raise InputError(f"--repetition-penalty {self.repetition_penalty} should be positive, or 1 for none.")


@dataclass(frozen=True)
class GenerationRequest:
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
    left_open: tuple[str, ...] = ()  # the fields of `sampling` that the model's own settings decide

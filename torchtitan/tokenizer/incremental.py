"""Text from tokens, one at a time."""

import os
import sys
from collections.abc import Sequence

from torchtitan.tokenizer.loading import Tokenizer

_CONTEXT = 8  # earlier tokens that may change how the next one reads
_UNFINISHED = "\N{REPLACEMENT CHARACTER}"


def continuation(tokenizer: Tokenizer, before: Sequence[int], new: Sequence[int]) -> str:
    """Decoded alone, the new tokens could lose their leading space."""
    before = before[-_CONTEXT:]
    whole = tokenizer.decode([*before, *new])
    return whole[len(os.path.commonprefix([tokenizer.decode(before), whole])) :]  # noqa: RUF071 (by letter)


class Echo:
    """Prints each character once all its tokens have come."""

    def __init__(self, tokenizer: Tokenizer, prompt: Sequence[int]) -> None:
        self._tokenizer, self._shown = tokenizer, list(prompt)
        self._waiting: list[int] = []

    def add(self, token: int) -> None:
        self._waiting.append(token)
        if not (text := continuation(self._tokenizer, self._shown, self._waiting)).endswith(_UNFINISHED):
            self.write(text)
            self._shown += self._waiting
            self._waiting = []

    def finish(self) -> None:
        self.write(continuation(self._tokenizer, self._shown, self._waiting) + "\n")

    @staticmethod
    def write(text: str) -> None:
        """A model can say anything, and a terminal would act on control characters."""
        safe = "".join(_UNFINISHED if _is_control(letter) else letter for letter in text)
        encoding = sys.stdout.encoding or "utf-8"
        print(safe.encode(encoding, "replace").decode(encoding), end="", flush=True)


def _is_control(letter: str) -> bool:
    return (letter < " " or "\x7f" <= letter <= "\x9f") and letter not in "\n\t\r" and sys.stdout.isatty()

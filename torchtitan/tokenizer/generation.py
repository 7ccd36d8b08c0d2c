"""Turns a prompt into tokens, and generated tokens into text as they come."""

import sys
from collections.abc import Sequence

from torchtitan.errors import InputError
from torchtitan.tokenizer.base import Tokenizer

UNFINISHED = "\N{REPLACEMENT CHARACTER}"


def encode_prompt(prompt: str, tokenizer: Tokenizer) -> list[int]:
    """Returns a plain prompt's ids. An empty one starts a document, as the model saw one start in training."""
    ids, start = tokenizer.encode(prompt), tokenizer.eos_id if tokenizer.bos_id is None else tokenizer.bos_id
    if ids and not tokenizer.adds_bos:
        return ids
    if start is None:
        raise InputError("The prompt is empty, and the tokenizer has no BOS or EOS to start from. Give some text.")
    return [start, *ids]


def continuation(tokenizer: Tokenizer, before: Sequence[int], new: Sequence[int]) -> str:
    """Returns the text that `new` adds. Decoded alone, it could lose its leading space."""
    head, whole = tokenizer.decode(before), tokenizer.decode([*before, *new])
    if not whole.startswith(head):  # broken bytes have spoiled the run of bytes that ends `before`
        before = tokenizer.encode("a")
        head, whole = tokenizer.decode(before), tokenizer.decode([*before, *new])
    return whole[len(head) :]


class IncrementalDecoder:
    """Gives out text once no later token can change it, so that its pieces add up to `continuation`."""

    def __init__(self, tokenizer: Tokenizer, prompt: Sequence[int]) -> None:
        self._tokenizer, self._context = tokenizer, list(prompt)
        self._waiting: list[int] = []

    def add(self, token: int) -> str:
        self._waiting.append(token)
        if self._tokenizer.is_byte_fallback(token):
            return ""
        text = continuation(self._tokenizer, self._context, self._waiting)
        if not text or text.endswith(UNFINISHED):
            return ""
        # A piece begins and ends between characters, so the last one is all the context that the next needs.
        self._context, self._waiting = self._waiting, []
        return text

    def finish(self) -> str:
        return continuation(self._tokenizer, self._context, self._waiting)


class Echo:
    """Prints a continuation as its tokens come."""

    def __init__(self, tokenizer: Tokenizer, prompt: Sequence[int]) -> None:
        self._decoder = IncrementalDecoder(tokenizer, prompt)

    def add(self, token: int) -> None:
        if text := self._decoder.add(token):
            self.write(text)

    def finish(self) -> None:
        self.write(self._decoder.finish() + "\n")

    @staticmethod
    def write(text: str) -> None:
        """A model can say anything, and a terminal would act on control characters."""
        safe = "".join(UNFINISHED if _is_control(letter) else letter for letter in text)
        encoding = sys.stdout.encoding or "utf-8"
        print(safe.encode(encoding, "replace").decode(encoding), end="", flush=True)


def _is_control(letter: str) -> bool:
    return (letter < " " or "\x7f" <= letter <= "\x9f") and letter not in "\n\t\r" and sys.stdout.isatty()

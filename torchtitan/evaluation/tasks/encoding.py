"""Turns lm-eval's requests into tokens, by the rules of its `transformers` back end, and scores into answers."""

import copy
import itertools
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from torchtitan.errors import InputError, shown
from torchtitan.evaluation.tasks.packing import Continuation
from torchtitan.log import logger
from torchtitan.tokenizer.base import Tokenizer
from torchtitan.tokenizer.chat.encoder import ChatEncoder
from torchtitan.tokenizer.chat.sandbox import Refused

ROLLING, GENERATION = "loglikelihood_rolling", "generate_until"
_AT_ONCE = 512  # texts whose ids are held as Python lists


class RequestEncoder:
    def __init__(self, tokenizer: Tokenizer, seq_len: int, seq_len_name: str) -> None:
        self.tokenizer, self.seq_len, self.seq_len_name = tokenizer, seq_len, seq_len_name
        self._bos = [tokenizer.bos_id] if tokenizer.adds_bos and tokenizer.bos_id is not None else []
        self._encode_batch = tokenizer.encode_batch

    def with_template(self, chat: ChatEncoder) -> "RequestEncoder":
        """Returns an encoder for texts that the chat template has rendered, with its special tokens."""
        other = copy.copy(self)
        other._encode_batch = chat.encode_texts
        return other

    def start(self) -> list[int]:
        """Returns the context for a text that has none."""
        token = self.tokenizer.eos_id if self.tokenizer.bos_id is None else self.tokenizer.bos_id
        if token is None:
            raise InputError("The task scores a text from its start, and the tokenizer has no BOS or EOS to put first.")
        return [token]

    def encode(self, texts: Sequence[str]) -> Iterator[list[int]]:
        for first in range(0, len(texts), _AT_ONCE):
            chunk = texts[first : first + _AT_ONCE]
            distinct = list(dict.fromkeys(chunk))
            ids = dict(zip(distinct, self._encode_batch(distinct), strict=True))
            for text in chunk:  # a template may have put the BOS there
                yield ids[text] if ids[text][:1] == self._bos else self._bos + ids[text]

    def note_truncated(self, count: int) -> None:
        if count:
            logger.warning(
                f"note: {count:,} of the tasks' requests do not fit {self.seq_len_name} = {self.seq_len:,}, and lose "
                "the start of their context."
            )


class LikelihoodRequests:
    """Holds plain or rolling requests for log-likelihoods. Each becomes continuations, whose scores add up."""

    def __init__(self, requests: Sequence[Any], encoder: RequestEncoder) -> None:
        self._encoder, self._truncated = encoder, 0
        self._rolling = [request.request_type == ROLLING for request in requests]
        plain = self._plain([request for request in requests if request.request_type != ROLLING])
        texts = encoder.encode([request.args[0] for request in requests if request.request_type == ROLLING])
        parts = [self._windows(next(texts)) if rolling else next(plain) for rolling in self._rolling]
        encoder.note_truncated(self._truncated)
        self._bounds = list(itertools.accumulate(map(len, parts), initial=0))
        self._continuations = list(itertools.chain.from_iterable(parts))

    def take_continuations(self) -> list[Continuation]:
        """Returns the continuations and forgets them, so that rank 0 does not hold all ranks' tokens for the job."""
        taken, self._continuations = self._continuations, []
        return taken

    def answers(self, scores: np.ndarray | None) -> list[Any]:
        """Answers each request from the result of `Likelihoods.score`, which is None if nothing was scored."""
        sums, misses = ([], []) if scores is None else scores.tolist()
        return [
            float(sum(sums[first:stop])) if rolling else (float(sum(sums[first:stop])), not any(misses[first:stop]))
            for rolling, (first, stop) in zip(self._rolling, itertools.pairwise(self._bounds), strict=True)
        ]

    def _plain(self, requests: Sequence[Any]) -> Iterator[list[Continuation]]:
        """Encodes the whole text and cuts it at the context's length. Spaces at the cut go with the continuation."""
        encoder = self._encoder
        heads = encoder.encode([request.args[0].rstrip() for request in requests])
        wholes = encoder.encode([request.args[0] + request.args[1] for request in requests])
        for request, context, whole in zip(requests, heads, wholes, strict=True):
            # One that has merged into the context's last token would otherwise be certain.
            scored = whole[len(context) :] or encoder.tokenizer.encode(request.args[1])
            if len(scored) > encoder.seq_len:
                raise InputError(
                    f"The task {shown(request.task_name)} scores a continuation of {len(scored):,} tokens, and "
                    f"{encoder.seq_len_name} is {encoder.seq_len:,}. Raise that."
                )
            tokens = (context or encoder.start()) + scored
            self._truncated += len(tokens) > encoder.seq_len + 1
            yield [Continuation(np.array(tokens[-encoder.seq_len - 1 :], np.int32), len(scored))] if scored else []

    def _windows(self, ids: list[int]) -> list[Continuation]:
        """Cuts a text into windows that score each token once. The last one reaches back, so that it is full too."""
        tokens, size = np.array(self._encoder.start() + ids, np.int32), self._encoder.seq_len
        spans = ((first, min(first + size, len(ids))) for first in range(0, len(ids), size))
        return [Continuation(tokens[max(0, stop - size) : stop + 1], stop - first) for first, stop in spans]


def task_text(chat: ChatEncoder, messages: Sequence[Mapping[str, str]], prompts: bool) -> str:
    """Renders a task's messages. Without `prompts`, the text ends inside the last one, for the model to continue."""
    try:
        text = chat.text({"messages": list(messages)}, prompts)
    except Refused as error:
        raise InputError(f"--apply_chat_template: {error}.") from None
    if prompts:
        return text
    last = messages[-1]["content"]
    for ending in (last.lstrip(), last.strip()):  # a template may trim it
        if (start := text.rfind(ending)) >= 0:
            return text[: start + len(ending)]
    raise InputError("--apply_chat_template: the chat template leaves out the start of the answer that the task gives.")

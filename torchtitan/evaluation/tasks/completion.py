"""Answers lm-eval's requests for generated text."""

import itertools
from collections.abc import Collection, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from torchtitan.errors import InputError, shown
from torchtitan.evaluation.generation.decoding import TextGenerator
from torchtitan.evaluation.generation.generation_config import is_neutral, with_options
from torchtitan.evaluation.generation.request import SAMPLING_OPTIONS, Sampling
from torchtitan.evaluation.tasks.encoding import RequestEncoder
from torchtitan.progress import advance
from torchtitan.tokenizer.base import Tokenizer


class GenerationOptions(NamedTuple):
    max_new_tokens: int
    until: tuple[str, ...]
    sampling: Sampling


class PromptBatch(NamedTuple):
    options: GenerationOptions
    tokens: dict[int, list[int]]  # by the index of the request


def batch_prompts(
    requests: Sequence[Any], encoder: RequestEncoder, batch_size: int, own: Sampling | None = None
) -> list[PromptBatch]:
    """Batches requests with the same options by length. The batches and their seeds do not depend on the layout.

    `own` is the model's sampling, which decides what a task leaves open.
    """
    groups: dict[GenerationOptions, dict[int, list[int]]] = {}
    encoded, truncated = encoder.encode([request.args[0] for request in requests]), 0
    for index, (request, ids) in enumerate(zip(requests, encoded, strict=True)):
        options = _options(request, own or Sampling())
        if (room := encoder.seq_len - options.max_new_tokens) < 1:
            raise InputError(
                f"The task {shown(request.task_name)} generates up to {options.max_new_tokens:,} tokens, which leaves "
                f"no room for a prompt, since {encoder.seq_len_name} is {encoder.seq_len:,}. Raise that."
            )
        groups.setdefault(options, {})[index] = ids[-room:] or encoder.start()
        truncated += len(ids) > room
    encoder.note_truncated(truncated)
    batches: list[PromptBatch] = []
    for options, prompts in groups.items():
        longest_first = iter(sorted(prompts.items(), key=lambda item: -len(item[1])))
        while tokens := dict(itertools.islice(longest_first, batch_size)):
            batches.append(PromptBatch(options._replace(sampling=replace(options.sampling, seed=len(batches))), tokens))
    return batches


def complete(
    batch: PromptBatch, generator: TextGenerator, tokenizer: Tokenizer, stop: Collection[int]
) -> dict[int, str]:
    """Returns each request's text, without special tokens, up to the first of its stop strings."""
    most, until, sampling = batch.options
    made: list[list[int]] = [[] for _ in batch.tokens]
    # A token holds at least a byte. One more keeps a leading space, which decoding may drop.
    reach, going = max((len(text.encode()) for text in until), default=0) + 1, set(range(len(made)))
    for tokens in generator.stream(list(batch.tokens.values()), most, sampling, stop):
        advance()
        for row in going & tokens.keys():
            made[row].append(tokens[row])
            tail = tokenizer.decode(made[row][-reach:])
            if tokens[row] in stop or any(text in tail for text in until):
                going.remove(row)
        if not going:
            break
    special = set(tokenizer.special_ids.values())
    texts = [tokenizer.decode([token for token in ids if token not in special]) for ids in made]
    for ending in until:
        texts = [text.partition(ending)[0] for text in texts]
    return dict(zip(batch.tokens, texts, strict=True))


def _options(request: Any, own: Sampling) -> GenerationOptions:
    from lm_eval.models.utils import normalize_gen_kwargs

    where = f"The task {shown(request.task_name)}"
    try:
        given = normalize_gen_kwargs(request.args[1])
        most, until = given.pop("max_gen_toks"), tuple(str(text) for text in given.pop("until") if text)
        options = {name: given.pop(name) for name in SAMPLING_OPTIONS if name in given}
        if not given.pop("do_sample"):
            options = {name: options[name] for name in options.keys() & {"repetition_penalty"}} | {"temperature": 0.0}
        elif options.get("temperature") is not None:
            options["temperature"] = float(options["temperature"])
    except (TypeError, ValueError) as error:
        raise InputError(f"{where} has wrong generation_kwargs: {error}") from None
    for name, value in given.items():
        if value is not None and not is_neutral(name, value):
            raise InputError(
                f"{where} sets {name} = {shown(value)} in its generation_kwargs, which this version cannot do. "
                "It has until, max_gen_toks, do_sample, temperature, top_k, top_p, min_p and repetition_penalty."
            )
    return GenerationOptions(most, until, with_options(own, options, where))

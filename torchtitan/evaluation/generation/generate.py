"""Continues prompts with a checkpoint's model, on one rank or split by tensor parallelism."""

import contextlib
import re
import time
from dataclasses import dataclass

from torchtitan.checkpoint.interop.hints import all_stop_ids, hints_for
from torchtitan.checkpoint.open import open_any, resolve_model
from torchtitan.config.schema import Config
from torchtitan.data.chat.opening import parse_date
from torchtitan.errors import InputError, shown
from torchtitan.evaluation.generation.generation_config import resolve_sampling
from torchtitan.evaluation.generation.request import GenerationRequest
from torchtitan.evaluation.loading import load_generator, no_tokenizer_error
from torchtitan.log import logger
from torchtitan.models.families import describe
from torchtitan.runtime.world import World
from torchtitan.tokenizer.base import Tokenizer
from torchtitan.tokenizer.chat.encoder import ChatEncoder
from torchtitan.tokenizer.chat.sandbox import Refused
from torchtitan.tokenizer.generation import Echo, continuation, encode_prompt
from torchtitan.tokenizer.token_names import TokenNames


@dataclass(frozen=True)
class GeneratedSample:
    prompt: str
    prompt_tokens: int
    text: str  # of the new tokens, without a stop token
    token_ids: list[int]  # the new tokens, with the stop token
    stopped: bool


@dataclass(frozen=True)
class Generated:
    samples: list[GeneratedSample]
    seconds: float


def generate(world: World, config: Config, request: GenerationRequest) -> Generated:
    """All ranks form one tensor-parallel group. They compute the same logits, and so choose the same tokens."""
    opened = open_any(request.checkpoint, config, world)
    with world.raise_on_all_ranks():
        resolved = resolve_model(config, opened)
        if (tokenizer := resolved.tokenizer) is None:
            raise no_tokenizer_error(opened)
        if request.chat:
            prompts, ends = _chat_prompts(request, tokenizer, config.data.chat_date)
        else:
            prompts, ends = [encode_prompt(prompt, tokenizer) for prompt in request.prompts], set()
        longest = max(map(len, prompts)) + request.max_new_tokens - 1
        resolved.shape.check_length(longest, "The prompt with --max-new-tokens")
        stop = _stop_tokens(request, tokenizer) | ends
        sampling = resolve_sampling(request, hints_for(opened.state, tokenizer).get("generation", {}), opened.name)
        if request.cache:
            describe(resolved.shape).check_cache(
                "Generate with --no-cache, which reads the whole text again for each token."
            )
    if not request.ignore_eos:
        stop |= set(all_stop_ids(hints_for(opened.state, tokenizer), tokenizer))
    if longest > (known := opened.state.hints.get("context_length", longest)):
        logger.warning(f"The text may reach {longest:,} tokens, and the model was made for {known:,}.")

    sampling = world.broadcast(sampling)  # under torchrun, each rank chose a seed of its own
    decoder = load_generator(world, resolved, opened)
    echo = Echo(tokenizer, prompts[0]) if request.echo and world.rank == 0 else None
    if echo:
        echo.write(request.prompts[0] + ("\n\n" if request.chat else ""))
    made: list[list[int]] = [[] for _ in prompts]
    start = time.perf_counter()
    for tokens in decoder.stream(prompts, request.max_new_tokens, sampling, stop, request.cache):
        for row, token in tokens.items():
            made[row].append(token)
        if echo and 0 in tokens and tokens[0] not in stop:
            echo.add(tokens[0])
    seconds = time.perf_counter() - start
    if echo:
        echo.finish()
    samples = []
    for prompt, ids, new in zip(request.prompts, prompts, made, strict=True):
        stopped = bool(new) and new[-1] in stop
        text = continuation(tokenizer, ids, new[:-1] if stopped else new)
        samples.append(GeneratedSample(prompt, len(ids), text, new, stopped))
    return Generated(samples, seconds)


def _stop_tokens(request: GenerationRequest, tokenizer: Tokenizer) -> set[int]:
    """Resolves `--stop-token`, where a number is an id, and `--stop-token-text`, where it is a token's text."""
    ids = {token for token in request.stop_tokens if re.fullmatch("[0-9]{1,19}", token)}
    stop = {int(token) for token in ids}
    texts = [("--stop-token", token) for token in request.stop_tokens if token not in ids]
    texts += [("--stop-token-text", text) for text in request.stop_texts]
    if max(stop, default=0) >= tokenizer.vocab_size:
        raise InputError(
            f"--stop-token {max(stop)} should be the text of one token, or an id below {tokenizer.vocab_size}. "
            "For a token whose text is a number, use --stop-token-text."
        )
    names = TokenNames(tokenizer)
    for flag, text in texts:
        if not (text and (found := names.ids_of(text))):
            by_id = f", or an id below {tokenizer.vocab_size}" if flag == "--stop-token" else ""
            raise InputError(f"{flag} {shown(text)} should be the text of one token{by_id}.")
        stop.update(found)
    return stop


def _chat_prompts(
    request: GenerationRequest, tokenizer: Tokenizer, date: str | None
) -> tuple[list[list[int]], set[int]]:
    """Returns each prompt as a user's turn, and the tokens that end an answer."""
    chat, ends = ChatEncoder(tokenizer, parse_date(date)), set[int]()
    system = [] if request.system is None else [{"role": "system", "content": request.system}]
    try:
        prompts = [chat.prompt({"messages": [*system, {"role": "user", "content": text}]}) for text in request.prompts]
    except Refused as error:
        raise InputError(f"--chat: {error}.") from None
    with contextlib.suppress(InputError):  # a template that could not be trained on can still give a prompt
        ends = set() if request.ignore_eos else set(chat.stop_ids)
    return prompts, ends

"""The prompts and stop tokens of `generate --chat`, and the texts of `lm_eval --apply_chat_template`."""

import contextlib
from collections.abc import Mapping, Sequence

from torchtitan.data.chat.opening import parse_date
from torchtitan.errors import InputError
from torchtitan.evaluation.generation.request import GenerationRequest
from torchtitan.tokenizer.base import Tokenizer
from torchtitan.tokenizer.chat.encoder import ChatEncoder
from torchtitan.tokenizer.chat.sandbox import Refused


def chat_prompts(
    request: GenerationRequest, tokenizer: Tokenizer, date: str | None
) -> tuple[list[list[int]], set[int]]:
    """Each prompt as a user's turn, and the tokens that end the answer."""
    chat, ends = ChatEncoder(tokenizer, parse_date(date)), set[int]()
    system = [] if request.system is None else [{"role": "system", "content": request.system}]
    try:
        prompts = [chat.prompt({"messages": [*system, {"role": "user", "content": text}]}) for text in request.prompts]
    except Refused as error:
        raise InputError(f"--chat: {error}.") from None
    with contextlib.suppress(InputError):  # a template that could not be trained on can still give a prompt
        ends = set() if request.ignore_eos else set(chat.stop_ids)
    return prompts, ends


def task_text(chat: ChatEncoder, messages: Sequence[Mapping[str, str]], prompts: bool) -> str:
    """Without `prompts`, the text ends with the last message's own, for the model to continue."""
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

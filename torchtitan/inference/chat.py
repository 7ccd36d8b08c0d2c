"""The prompts and stop tokens of `generate --chat`."""

import contextlib

from torchtitan.data.chat.opening import parse_date
from torchtitan.errors import InputError
from torchtitan.inference.request import Request
from torchtitan.tokenizer.base import Tokenizer
from torchtitan.tokenizer.chat.encoder import ChatEncoder
from torchtitan.tokenizer.chat.sandbox import Refused


def chat_prompts(request: Request, tokenizer: Tokenizer, date: str | None) -> tuple[list[list[int]], set[int]]:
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

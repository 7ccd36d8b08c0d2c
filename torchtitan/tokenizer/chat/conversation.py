"""The one form in which a conversation reaches a chat template, however it was stored."""

import json
from typing import Any, TypedDict

RESULT_ROLES = ("tool", "ipython")
SYSTEM_ROLES = ("system", "developer")


class Function(TypedDict):
    name: str
    arguments: dict[str, Any] | list[Any]  # never JSON text


class ToolCall(TypedDict):
    """It keeps any further fields, such as `id`."""

    type: str
    function: Function


class _EveryMessage(TypedDict):
    role: str
    content: Any  # text, which may be empty. Only a tool's result may be another JSON value


class Message(_EveryMessage, total=False):
    """It keeps any further fields, such as `name`. No field but the content is null or empty."""

    tool_calls: list[ToolCall]
    reasoning_content: str
    thinking: str  # the same text, since templates read either name
    weight: int  # 0, on an answer that the loss leaves out


def has_empty_turn(messages: list[Message]) -> bool:
    """Whether a question or an answer is empty. Datasets do have empty system messages, and tools return nothing."""
    return any(
        message["role"] in ("user", "assistant") and "tool_calls" not in message and not message["content"].strip()
        for message in messages
    )


def answer_texts(messages: list[Message]) -> list[str]:
    """Returns the reasoning, contents and calls of the answers that are to be learned."""
    texts = []
    for message in messages:
        if message["role"] == "assistant" and message.get("weight", 1):
            calls = [
                json.dumps(call["function"], ensure_ascii=False, default=str) for call in message.get("tool_calls", [])
            ]
            texts += [message.get("reasoning_content", ""), message.get("content", ""), *calls]
    return [text for text in texts if text.strip()]

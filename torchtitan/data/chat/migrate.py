"""The text that version 2 made of a conversation's record, by which the runs that it began still hold some out."""

import json
from collections.abc import Mapping
from typing import Any

from torchtitan.data.chat.records import Conversation, as_json
from torchtitan.data.documents.records import find_column

_ROLE_OF = {"human": "user", "observation": "tool"}
_ROLE_OF |= dict.fromkeys(("gpt", "chatgpt", "model", "bot", "function_call"), "assistant")


def first_form(conversation: Conversation) -> str:
    """Returns the text by whose hash version 2 chose a conversation's side of `validation.split`.

    A record that those runs refused, and so never trained on, gets today's text.
    """
    try:
        return as_json(_variables(conversation.record, conversation.column))
    except (AttributeError, LookupError, TypeError, ValueError):
        return conversation


def _variables(record: Mapping[str, Any], column: str) -> dict[str, Any]:
    present = {name: value for name, value in record.items() if value is not None and value != ""}

    def field(name: str) -> Any:
        return present.get(find_column(present, name) or name)

    if lists := [each for name in (column, "conversations", "conversation") if (each := field(name)) is not None]:
        turns = _parsed(lists[0])
    else:
        turns = [*_half(field("prompt"), "user"), *_half(field("completion"), "assistant")]
    turns = [*map(_message, turns)]
    if isinstance(system := field("system"), str) and system.strip() and turns[0]["role"] != "system":
        turns.insert(0, {"role": "system", "content": system})
    variables = _without_nulls(_parsed(field("chat_template_kwargs")) or {}) | {"messages": turns}
    if field("tools") is not None:
        variables["tools"] = _parsed(field("tools"))
    if isinstance(field("documents"), list):
        variables["documents"] = field("documents")
    return variables


def _parsed(value: Any) -> Any:
    return json.loads(value, strict=False) if isinstance(value, str) else value


def _without_nulls(fields: Mapping[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in fields.items() if value is not None}


def _half(value: Any, role: str) -> list[Any]:
    if value is None:
        raise LookupError(role)
    return value if isinstance(value, list) else [{"role": role, "content": value}]


def _message(turn: Mapping[str, Any]) -> dict[str, Any]:
    message = _without_nulls(turn)
    for ours, other in (("role", "from"), ("content", "value")):
        if ours not in message and (name := find_column(message, ours) or find_column(message, other)):
            message[ours] = message.pop(name)
    given = message["role"].strip().lower()
    message["role"] = _ROLE_OF.get(given, given)
    if given == "function_call" and "content" in message:
        calls = _parsed(message["content"])
        calls = calls if isinstance(calls, list) else [calls]
        message |= {"content": "", "tool_calls": [{"type": "function", "function": call} for call in calls]}
    if "tool_calls" in message:
        message["tool_calls"] = _parsed(message["tool_calls"])
    reasoning = next((message[key] for key in ("reasoning_content", "thinking", "reasoning") if key in message), None)
    if reasoning:
        message = {"thinking": reasoning, **message, "reasoning_content": reasoning}
    if not isinstance(content := message.get("content", ""), str):
        parts = content if isinstance(content, list) else []
        texts: list[Any] = [part.get("text") if isinstance(part, Mapping) else part for part in parts]
        message["content"] = "".join(texts) if texts and all(isinstance(t, str) for t in texts) else as_json(content)
    return message

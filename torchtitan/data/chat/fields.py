"""The fields of a conversation. In one that holds structure, JSON text is parsed and null is the same as empty."""

import json
from collections.abc import Mapping
from typing import Any, cast

from torchtitan.data.documents.json_values import parse_json
from torchtitan.data.documents.records import Malformed, find_column
from torchtitan.errors import either, shown
from torchtitan.tokenizer.chat.conversation import RESULT_ROLES, Message, ToolCall

ROLES = ("system", "user", "assistant", "tool")
_ROLE_OF = {role: role for role in (*ROLES, "developer", "ipython")}
_ROLE_OF |= {"human": "user", "observation": "tool", "function": "tool"}
_ROLE_OF |= dict.fromkeys(("gpt", "chatgpt", "model", "bot", "function_call"), "assistant")
_REASONING = ("reasoning_content", "thinking", "reasoning")
_TEXT_TYPES = (None, "text", "input_text", "output_text")


def is_empty(value: Any) -> bool:
    return value is None or (isinstance(value, str | list | dict) and not value)


def filled(fields: Mapping[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in fields.items() if value or not is_empty(value)}


def structure(value: Any, what: str) -> Any:
    """Returns the value, or what it spells if it is JSON text. Returns None if that is empty."""
    while isinstance(value, str) and value.strip():
        try:
            value = parse_json(value)
        except json.JSONDecodeError:
            raise Malformed(f"{what} is the text {shown(value, 40)}, which is not JSON") from None
    return None if isinstance(value, str) or is_empty(value) else value


def spelled(value: Any, opening: str) -> Any:
    """Returns the JSON that a text with this opening spells, or None, for a field that may hold text or structure."""
    if not (isinstance(value, str) and value.lstrip().startswith(opening)):
        return None
    try:
        return parse_json(value)
    except (json.JSONDecodeError, Malformed):
        return None


def list_in(value: Any, what: str) -> list[Any]:
    items = structure(value, what)
    if items is not None and not isinstance(items, list):
        raise Malformed(f"{what} is {shown(items)}, not a list")
    return items or []


def object_in(value: Any, what: str) -> dict[str, Any]:
    fields = structure(value, what)
    if fields is not None and not isinstance(fields, Mapping):
        raise Malformed(f"{what} is {shown(fields)}, not an object")
    return dict(fields or {})


def _objects_in(value: Any, what: str) -> list[dict[str, Any]]:
    """One object stands for a list of one."""
    items = structure(value, what)
    return [object_in(item, f"an item of {what}") for item in (items if isinstance(items, list) else [items])]


def without_nulls(value: Any) -> Any:
    if isinstance(value, Mapping):
        return {name: without_nulls(item) for name, item in value.items() if item is not None}
    return [without_nulls(item) for item in value] if isinstance(value, list) else value


def tools_in(value: Any, what: str) -> list[dict[str, Any]]:
    return [tool for item in _objects_in(value, what) if (tool := without_nulls(_tool(item)))]


def _tool(tool: dict[str, Any]) -> dict[str, Any]:
    if not is_empty(tool.get("function")):
        tool["function"] = _tool(object_in(tool["function"], "a tool's 'function'"))
    if isinstance(tool.get("parameters"), str):
        tool["parameters"] = structure(tool["parameters"], "a tool's 'parameters'") or {}
    return tool


def documents_in(value: Any) -> list[Any]:
    documents = (without_nulls(spelled(item, "{") or item) for item in list_in(value, "'documents'"))
    return [document for document in documents if not is_empty(document)]


def text_in(value: Any, what: str) -> str:
    """Returns a field's text. Parts are joined here, so that two cannot spell a special token's name together."""
    if isinstance(value, str):
        return value
    if is_empty(value):
        return ""
    texts = [_text_of_part(part) for part in (value if isinstance(value, list) else [value])]
    if not all(isinstance(text, str) for text in texts):
        raise Malformed(f"{what} is {shown(value)}, not text")
    return "".join(texts)


def _text_of_part(part: Any) -> Any:
    if isinstance(part, Mapping) and part.get("type") in _TEXT_TYPES:
        return "" if part.get("type") and part.get("text") is None else part.get("text")
    return part


def are_text_parts(value: Any) -> bool:
    """Whether joining the items of this list would lose nothing."""
    return (
        isinstance(value, list)
        and bool(value)
        and all(
            isinstance(part, Mapping)
            and part.get("type") == "text"
            and isinstance(part.get("text"), str)
            and filled(part).keys() <= {"type", "text"}
            for part in value
        )
    )


def message_in(turn: Any, number: int) -> Message:
    """Returns the turn as a `Message`. Its fields keep their order, since `validation.split` hashes the result."""
    if not isinstance(turn, Mapping) and not isinstance(turn := spelled(turn, "{") or turn, Mapping):
        raise Malformed(f"message {number} is {shown(turn)}, not an object with a role and content")
    message = {name: value for name, value in turn.items() if value is not None}
    for ours, other in (("role", "from"), ("content", "value")):
        if ours not in message and (name := find_column(message, ours) or find_column(message, other)):
            message[ours] = message.pop(name)
    given = message.get("role")
    name = given.strip().lower() if isinstance(given, str) else ""
    if not (role := _ROLE_OF.get(name)):
        has = "no role" if given is None else f"the unknown role {shown(given, 40)}"
        raise Malformed(f"message {number} has {has}. Use {either(ROLES)}")
    message["role"], content = role, message.get("content", "")
    if name == "function_call":
        message["function_call"], content = content or message.get("function_call"), ""
    if not isinstance(content, str) and (role not in RESULT_ROLES or are_text_parts(content)):
        content = text_in(content, f"the content of message {number}")
    message["content"] = content
    return cast(Message, _with_further_fields(message, number) if len(message) > 2 else message)


def _with_further_fields(message: dict[str, Any], number: int) -> dict[str, Any]:
    is_answer = message["role"] == "assistant"
    calls, older = (_calls(message.pop(field, None), field, number) for field in ("tool_calls", "function_call"))
    functions = [call["function"] for call in calls]
    message["tool_calls"] = calls + [call for call in older if call["function"] not in functions]
    if message["tool_calls"] and not is_answer:
        raise Malformed(f"message {number} has tool calls, which only the role 'assistant' can have")

    texts = (text_in(message.get(field), f"the {field!r} of message {number}") for field in _REASONING)
    reasoning = list(dict.fromkeys(text for text in texts if text.strip()))
    if len(reasoning) > 1:
        raise Malformed(f"message {number} has two different texts of reasoning. Keep one, in 'reasoning_content'")
    if reasoning:
        message = {"thinking": None, **message} | dict.fromkeys(("thinking", "reasoning_content"), reasoning[0])
    else:
        message |= dict.fromkeys(_REASONING)

    weight = message.pop("weight", None)
    if not is_empty(weight) and weight not in (0, 1):
        raise Malformed(f"message {number} has the weight {shown(weight)}. Use 1 to learn an answer, and 0 not to")
    if is_answer and weight == 0:
        message["weight"] = 0
    return {name: value for name, value in message.items() if name == "content" or not is_empty(value)}


def _calls(value: Any, field: str, number: int) -> list[ToolCall]:
    if value is None:
        return []
    calls = map(filled, _objects_in(value, f"the {field!r} of message {number}"))
    return [_call(call, number) for call in calls if call]


def _call(call: dict[str, Any], number: int) -> ToolCall:
    what = f"a tool call of message {number}"
    if "function" in call:
        function = filled(object_in(call.pop("function"), f"the 'function' of {what}"))
    else:
        function, call = call, {name: call.pop(name) for name in ("id", "type") if name in call}
    if not isinstance(name := function.pop("name", None), str):
        raise Malformed(f"{what} has no name")
    field = "arguments" if "arguments" in function else "parameters"
    arguments = structure(function.pop(field, None), f"the {field!r} of {what}")
    if arguments is not None and not isinstance(arguments, Mapping | list):
        raise Malformed(f"the {field!r} of {what} is {shown(arguments)}, not an object")
    function = {"name": name, "arguments": arguments or {}, **function}
    return cast(ToolCall, {"type": "function", **call, "function": function})

"""The forms in which a record holds a conversation, brought to the one that chat templates take."""

import json
from collections.abc import Collection, Mapping
from decimal import Decimal
from typing import Any

from torchtitan.data.readers.json_values import TOO_DEEP
from torchtitan.data.readers.records import Malformed, clean, find_column, text_of
from torchtitan.errors import either, shown

MESSAGES = "messages"
ROLES = ("system", "user", "assistant", "tool")
_RARER_ROLES = ("developer", "ipython", "function")
_SHAREGPT = ("conversations", "conversation")
_SHAREGPT_ROLES = {"human": "user", "gpt": "assistant", "function_call": "assistant", "observation": "tool"}
_SHAREGPT_ROLES |= dict.fromkeys(("chatgpt", "model", "bot"), "assistant")
_PAIR = ("prompt", "completion")
_BESIDE = ("system", "tools", "documents", "chat_template_kwargs")
_REASONING = ("reasoning_content", "thinking", "reasoning")


class Conversation(str):
    """The template's variables as JSON. As a string, it is read, sized, hashed and spooled as any document is."""

    __slots__ = ()

    def variables(self) -> dict[str, Any]:
        return json.loads(self)

    def plain_text(self) -> str:
        return "\n".join(message.get("content", "") for message in self.variables()[MESSAGES])


def conversation_columns(names: Collection[str], messages: str) -> list[str]:
    """Those of `names` that a conversation is made from. Empty if they hold none."""
    main = _main_columns(names, messages)
    return main and main + [name for field in _BESIDE if (name := find_column(names, field)) and name not in main]


def _main_columns(names: Collection[str], messages: str) -> list[str]:
    for fields in ((messages,), *((name,) for name in _SHAREGPT), _PAIR):
        if len(found := [name for field in fields if (name := find_column(names, field))]) == len(fields):
            return found
    return []


def document_of(record: Any, field: str, messages: str) -> str:
    """The record's text, or else its `Conversation`. Empty if it has neither."""
    if not isinstance(record, Mapping):
        return text_of(record, field)
    if field in record or find_column(record, field):
        if (text := text_of(record, field)) or not isinstance(record.get(messages), list):
            return text
    elif not _main_columns(record, messages):
        return text_of(record, field)  # which names the columns that there are
    return conversation_of(record, messages)


def conversation_of(record: Mapping[str, Any], messages: str = MESSAGES) -> str:
    # Parquet and tables give each record every column.
    present = {name: value for name, value in record.items() if value is not None and value != ""}
    if not (main := _main_columns(present, messages)):
        columns = _main_columns(record, messages)
        if present.keys() & columns:  # half of a pair
            raise Malformed(
                f"{next(name for name in columns if name not in present)!r} has no content. Mend or remove it"
            )
        return ""
    if len(main) == 1:
        turns = _list_in(present[main[0]], main[0])
    else:
        turns = [*_half(present[main[0]], "user"), *_half(present[main[1]], "assistant")]
    if not turns:
        raise Malformed(f"{main[0]!r} has no content")
    turns = [_message(turn, number) for number, turn in enumerate(turns, 1)]

    system, tools, documents, more = (present.get(find_column(present, field) or field) for field in _BESIDE)
    if isinstance(system, str) and system.strip() and turns[0]["role"] != "system":
        turns.insert(0, {"role": "system", "content": system})
    more = _parsed(more, "chat_template_kwargs") or {}
    if not isinstance(more, Mapping):
        raise Malformed(f"'chat_template_kwargs' is {shown(more)}, not an object")
    variables = {name: value for name, value in more.items() if value is not None} | {MESSAGES: turns}
    variables |= {"tools": _list_in(tools, "tools")} if tools is not None else {}
    variables |= {"documents": documents} if isinstance(documents, list) else {}
    return Conversation(clean(json.dumps(variables, ensure_ascii=False, default=_plain), "the conversation"))


def _plain(value: Any) -> Any:
    return float(value) if isinstance(value, Decimal) else str(value)


def _parsed(value: Any, what: str) -> Any:
    """A table's cell holds JSON, and so do many datasets' columns."""
    if not isinstance(value, str):
        return value
    try:
        return json.loads(value, strict=False)
    except RecursionError:
        raise Malformed(TOO_DEEP) from None
    except ValueError:
        raise Malformed(f"{what!r} is the text {shown(value, 40)}, which is not JSON") from None


def _list_in(value: Any, what: str) -> list[Any]:
    if not isinstance(items := _parsed(value, what), list):
        raise Malformed(f"{what!r} is {shown(items)}, not a list")
    return items


def _half(value: Any, role: str) -> list[Any]:
    return value if isinstance(value, list) else [{"role": role, "content": value}]


def _message(turn: Any, number: int) -> dict[str, Any]:
    if not isinstance(turn, Mapping):
        raise Malformed(f"message {number} is {shown(turn)}, not an object with a role and content")
    message = {name: value for name, value in turn.items() if value is not None}
    for ours, other in (("role", "from"), ("content", "value")):
        if ours not in message and (name := find_column(message, ours) or find_column(message, other)):
            message[ours] = message.pop(name)
    given = message.get("role")
    name = given.strip().lower() if isinstance(given, str) else ""
    role = message["role"] = _SHAREGPT_ROLES.get(name, name)
    if role not in (*ROLES, *_RARER_ROLES):
        has = "no role" if given is None else f"the unknown role {shown(given, 40)}"
        raise Malformed(f"message {number} has {has}. Use {either(ROLES)}")
    if name == "function_call" and "content" in message:
        calls = _parsed(message["content"], "function_call")
        calls = calls if isinstance(calls, list) else [calls]
        message |= {"content": "", "tool_calls": [{"type": "function", "function": call} for call in calls]}
    if "tool_calls" in message:
        message["tool_calls"] = _list_in(message["tool_calls"], "tool_calls")
        if not all(isinstance(call, Mapping) for call in message["tool_calls"]):
            raise Malformed(f"the tool calls of message {number} should be objects")
    if reasoning := next((message[key] for key in _REASONING if key in message), None):
        message = {"thinking": reasoning, **message, "reasoning_content": reasoning}  # templates read either

    if "content" in message:
        message["content"] = _content(message["content"], role, number)
    # Datasets have empty system messages, and tools that return nothing.
    is_empty = "content" not in message or (role in ("user", "assistant") and not message["content"].strip())
    if is_empty and not (role == "assistant" and message.get("tool_calls")):
        raise Malformed(f"message {number}, of the role {role!r}, has no content. Mend or remove it")
    return message


def _content(value: Any, role: str, number: int) -> str:
    """Parts are joined here, so that two of them cannot spell the name of a special token together."""
    if isinstance(value, str):
        return value
    parts = value if isinstance(value, list) else []
    texts = [part.get("text") if isinstance(part, Mapping) else part for part in parts]
    if parts and all(isinstance(text, str) for text in texts):
        return "".join(map(str, texts))
    if role in ("tool", "ipython", "function"):
        return json.dumps(value, ensure_ascii=False, default=_plain)
    raise Malformed(f"the content of message {number} is {shown(value)}, not text")

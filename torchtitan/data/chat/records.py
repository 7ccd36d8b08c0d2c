"""The forms in which a record holds a conversation, brought to the one that chat templates take."""

import json
from collections.abc import Callable, Collection, Mapping
from decimal import Decimal
from typing import Any

from torchtitan.data.chat import fields
from torchtitan.data.documents.json_values import TOO_DEEP
from torchtitan.data.documents.records import Malformed, clean, find_column, text_of
from torchtitan.errors import shown
from torchtitan.tokenizer.chat.conversation import Message, answer_texts, has_empty_turn

MESSAGES = "messages"
_SHAREGPT = ("conversations", "conversation")
_ALPACA = ("instruction", "output")
_PAIRS = (("prompt", "completion"), ("prompt", "response"), _ALPACA)
_BESIDE = ("system", "tools", "functions", "documents", "chat_template_kwargs")
_BESIDE_ALPACA = ("input", "history")


class Conversation(str):
    """The template's variables as JSON. As a string, it is read, sized, hashed and buffered as any document is."""

    __slots__ = ("column", "record")
    record: Mapping[str, Any]  # as it was stored, for `first_form`. A pickled conversation has neither
    column: str

    def __reduce__(self) -> tuple[type, tuple[str]]:
        return Conversation, (str(self),)

    def variables(self) -> dict[str, Any]:
        """Returns the template's variables, of which `messages` has a `Message` for each turn."""
        return json.loads(self)

    def plain_text(self) -> str:
        contents = (message["content"] for message in self.variables()[MESSAGES])
        return "\n".join(each if isinstance(each, str) else json.dumps(each, ensure_ascii=False) for each in contents)


class RestoredRecord(dict[str, Any]):
    """A row of Arrow with the JSON values that were stored in it."""

    def __init__(self, row: Mapping[str, Any], restorers: Mapping[str, Callable[[Any], Any]]) -> None:
        super().__init__({**row, **{name: restore(row[name]) for name, restore in restorers.items()}})
        self.row = row


def conversation_columns(names: Collection[str], messages: str) -> list[str]:
    """Returns those of `names` that a conversation is made from, or none if they hold no conversation."""
    if not (main := _main_columns(names, messages)):
        return []
    # A row that leaves those empty may have another form.
    others = (*_SHAREGPT, *(name for pair in _PAIRS for name in pair), *_BESIDE, *_BESIDE_ALPACA)
    return list(dict.fromkeys([*main, *filter(None, (find_column(names, field) for field in others))]))


def _main_columns(names: Collection[str], messages: str) -> list[str]:
    for form in ((messages,), *((name,) for name in _SHAREGPT), *_PAIRS):
        if len(found := [name for field in form if (name := find_column(names, field))]) == len(form):
            return found
    return []


def document_of(record: Any, field: str, messages: str) -> str:
    """Returns the record's text, or else its `Conversation`, or an empty text if it has neither."""
    if not isinstance(record, Mapping):
        return text_of(record, field)
    if field in record or find_column(record, field):
        if (text := text_of(record, field)) or len(_main_columns(fields.filled(record), messages)) != 1:
            return text
    elif not _main_columns(record, messages) and not _is_half_a_pair(record):
        return text_of(record, field)  # which names the columns that there are
    return conversation_of(record, messages)


def _is_half_a_pair(record: Mapping[str, Any]) -> bool:
    """Whether it has one half and nothing else, so that no other field can be the second under another name."""
    names = [name for name in fields.filled(record) if name not in ("id", *_BESIDE, *_BESIDE_ALPACA)]
    return len(names) == 1 and "input" not in record and any(names[0] in pair for pair in _PAIRS)


def conversation_of(record: Mapping[str, Any], messages: str = MESSAGES) -> str:
    """Returns a `Conversation`, or an empty text if a turn is empty and skipping the record loses no answer."""
    try:
        present = fields.filled(record)  # Parquet and tables give each record every column
        turns = _turns(present, _main_columns(present, messages) or _main_columns(record, messages))
        if not turns or (has_empty_turn(turns) and not answer_texts(turns)):
            return ""
        has_more = any(name.strip().casefold() in _BESIDE for name in present)
        variables = _variables(present, turns) if has_more else {MESSAGES: turns}
        conversation = Conversation(clean(as_json(variables), "the conversation"))
    except RecursionError:
        raise Malformed(TOO_DEEP) from None
    conversation.record, conversation.column = record.row if isinstance(record, RestoredRecord) else record, messages
    return conversation


def as_json(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False, default=_plain)


def _plain(value: Any) -> Any:
    return float(value) if isinstance(value, Decimal) else str(value)


def _field(record: Mapping[str, Any], name: str) -> Any:
    return record.get(find_column(record, name) or name)


def _turns(record: Mapping[str, Any], main: list[str]) -> list[Message]:
    context: list[Any] = []
    if len(main) < 2:
        learned = fields.list_in(record.get(main[0]), repr(main[0])) if main else []
    elif find_column(main, _ALPACA[0]):
        learned = _alpaca(record, *main)
    else:
        context, learned = _halves(*map(record.get, main))
    turns = [fields.message_in(turn, number) for number, turn in enumerate([*context, *learned], 1)]
    for turn in turns[: len(context)]:
        if turn["role"] == "assistant":
            turn["weight"] = 0
    return turns


def _exchange(question: Any, answer: Any) -> list[Any]:
    return [{"role": "user", "content": question}, {"role": "assistant", "content": answer}]


def _alpaca(record: Mapping[str, Any], instruction: str, output: str) -> list[Any]:
    turns = []
    for pair in fields.list_in(_field(record, "history"), "'history'"):
        if not (isinstance(pair, list) and len(pair) == 2):
            raise Malformed(f"'history' holds {shown(pair)}, not a list of a question and its answer")
        turns += _exchange(*pair)
    parts = (fields.text_in(_field(record, name), repr(name)) for name in (instruction, "input"))
    return turns + _exchange("\n\n".join(part for part in parts if part.strip()), record.get(output))


def _halves(prompt: Any, completion: Any) -> tuple[list[Any], list[Any]]:
    """Texts are a question and its answer, unless both spell lists of messages, as the cells of a table must."""
    lists = [fields.spelled(half, "[") for half in (prompt, completion)]
    if all(map(_are_messages, lists)):
        return lists[0], lists[1]
    first, second = (
        half if isinstance(half, list) and half and not fields.are_text_parts(half) else [turn]
        for half, turn in zip((prompt, completion), _exchange(prompt, completion), strict=True)
    )
    return first, second


def _are_messages(value: Any) -> bool:
    return bool(value) and all(isinstance(item, dict) and ("role" in item or "from" in item) for item in value)


def _variables(record: Mapping[str, Any], turns: list[Message]) -> dict[str, Any]:
    system, tools, functions, documents, more = (_field(record, name) for name in _BESIDE)
    more = fields.without_nulls(fields.object_in(more, "'chat_template_kwargs'"))
    tools = fields.tools_in(tools, "'tools'")
    older = ({"type": "function", "function": each} for each in fields.tools_in(functions, "'functions'"))
    tools += [tool for tool in older if tool not in tools]
    lists = fields.filled({"tools": tools, "documents": fields.documents_in(documents)})
    return more | {MESSAGES: _with_system(turns, system)} | lists


def _with_system(turns: list[Message], value: Any) -> list[Message]:
    parts = fields.spelled(value, "[")
    system = fields.text_in(parts if fields.are_text_parts(parts) else value, "'system'")
    if not system.strip():
        return turns
    if turns[0]["role"] != "system":
        return [{"role": "system", "content": system}, *turns]
    if not turns[0]["content"].strip():
        turns[0]["content"] = system
    elif system.strip() not in turns[0]["content"]:
        raise Malformed("it has a 'system' text, and another in its first message. Keep one, or join them")
    return turns

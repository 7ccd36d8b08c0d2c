"""Checks that a template writes every part of a conversation.

Searching the text for a part itself would find a short one by chance, and miss one that the template escapes. So the
template is given a trial conversation of the same shape, in which each part is a word of its own.
"""

import json
from collections.abc import Mapping
from typing import Any, NamedTuple

from torchtitan.tokenizer.chat.conversation import RESULT_ROLES, SYSTEM_ROLES
from torchtitan.tokenizer.chat.sandbox import Refused
from torchtitan.tokenizer.chat.tool_format import trial_call, trial_result, trial_tool

_END_OF_REASONING = "</think>"
_OWN_FIELDS = ("messages", "tools", "documents")
CONTEXT = "Qz"  # begins each word that the assistant does not write


class Shape(NamedTuple):
    """All that decides the trial conversation."""

    # Of each message: its role, whether it has content, its calls, and whether it reasons in a field or in its content.
    messages: tuple[tuple[str, bool, int, bool, bool], ...]
    tools: int
    documents: tuple[tuple[str, ...] | None, ...]  # the fields of each, or None for a text
    variables: str  # the others, as JSON


def shape_of(conversation: Mapping[str, Any]) -> Shape:
    messages = [
        (
            message["role"],
            bool(content := message.get("content")),
            len(message.get("tool_calls", ())),
            "reasoning_content" in message,
            isinstance(content, str) and _END_OF_REASONING in content,
        )
        for message in conversation["messages"]
    ]
    if len(conversation) == 1:
        return Shape(tuple(messages), 0, (), "{}")
    documents = (tuple(each) if isinstance(each, Mapping) else None for each in conversation.get("documents") or ())
    others = {name: value for name, value in conversation.items() if name not in _OWN_FIELDS}
    return Shape(tuple(messages), len(conversation.get("tools") or ()), tuple(documents), json.dumps(others))


class TrialConversation:
    def __init__(self, shape: Shape) -> None:
        self._parts: dict[str, str] = {}  # what each word stands for
        roles = [role for role, *_ in shape.messages]
        answers = [at for at, role in enumerate(roles) if role == "assistant"]
        # Templates drop the reasoning of earlier turns on purpose, as they do when the model is served.
        last = answers[-1] if answers and "user" not in roles[answers[-1] :] else None
        messages = [self._message(at + 1, at == last, *message) for at, message in enumerate(shape.messages)]
        self.conversation = json.loads(shape.variables) | {"messages": messages}
        if shape.tools:
            self.conversation["tools"] = [trial_tool(self._word("its tools")) for _ in range(shape.tools)]
        if shape.documents:
            words = [self._word("its documents") for _ in shape.documents]
            pairs = zip(shape.documents, words, strict=True)
            self.conversation["documents"] = [dict.fromkeys(names, word) if names else word for names, word in pairs]

    def check(self, text: str) -> None:
        for word, part in self._parts.items():
            if word not in text:
                raise left_out(part)

    def _word(self, part: str, prefix: str = CONTEXT) -> str:
        word = f"{prefix}{len(self._parts)}z"
        self._parts[word] = part
        return word

    def _message(
        self, number: int, is_last: bool, role: str, has_content: bool, calls: int, reasons: bool, inline: bool
    ) -> dict[str, Any]:
        if role != "assistant":
            part = "its system text" if role in SYSTEM_ROLES else f"message {number}, of the role {role!r}"
            content = self._word(part) if has_content else ""
            return trial_result(content, role) if role in RESULT_ROLES else {"role": role, "content": content}
        part = f"the text {'beside the tool calls ' if calls else ''}of message {number}"
        message: dict[str, Any] = {"role": role, "content": self._word(part, "Az") if has_content else ""}
        if calls:
            words = [[self._word("its tool calls", "Az") for _ in range(2)] for _ in range(calls)]
            message["tool_calls"] = [trial_call(*pair) for pair in words]
        thoughts = [
            self._word("the reasoning of its last answer", "Az") if is_last and has else "Azthought"
            for has in (reasons, inline)
        ]
        if reasons:
            message["reasoning_content"] = message["thinking"] = thoughts[0]
        if inline:
            message["content"] = f"<think>{thoughts[1]}{_END_OF_REASONING}{message['content']}"
        return message


def left_out(part: str) -> Refused:
    return Refused(
        f"the chat template leaves out {part}. Set data.chat_template to one that writes all of a conversation, such "
        'as "chatml", or take that part out of the data'
    )


def check_texts(conversation: Mapping[str, Any], text: str) -> None:
    """Searches for the parts themselves, for a template that takes the conversation and fails on the trial."""
    for tool in conversation.get("tools") or ():
        if str(tool.get("function", tool).get("name", "")) not in text:
            raise left_out("its tools")
    for number, message in enumerate(conversation["messages"], 1):
        content = message.get("content") if message["role"] not in RESULT_ROLES else None
        if number == len(conversation["messages"]) and message.get("reasoning_content", "").strip() not in text:
            raise left_out("the reasoning of its last answer")
        if content and content.rpartition(_END_OF_REASONING)[2].strip() not in text:
            raise left_out(f"message {number}, of the role {message['role']!r}")

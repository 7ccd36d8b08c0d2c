"""Gives a template its tool calls and results in the form in which it writes each as JSON exactly once.

Some templates apply `tojson` to a value, and others expect its JSON text. Trial conversations show which.
"""

import contextlib
import functools
import itertools
import json
from collections.abc import Mapping
from typing import Any, NamedTuple

from torchtitan.tokenizer.chat.conversation import RESULT_ROLES
from torchtitan.tokenizer.chat.sandbox import Refused, Sandboxed

_ID = "abcdefghi"  # Mistral's templates want nine characters
_RESULTS: dict[type, Any] = {dict: {"Qzkey": "Qzvalue"}, list: [{"Qzkey": "Qzvalue"}], int: 48151623, bool: False}


def trial_tool(name: str = "trial") -> dict[str, Any]:
    properties = {"word": {"type": "string", "description": "A word."}}
    parameters = {"type": "object", "properties": properties, "required": ["word"]}
    return {"type": "function", "function": {"name": name, "description": "A tool.", "parameters": parameters}}


def trial_call(name: str = "trial", word: str = "Azword") -> dict[str, Any]:
    return {"type": "function", "id": _ID, "function": {"name": name, "arguments": {"word": word}}}


def trial_result(content: Any, role: str = "tool") -> dict[str, Any]:
    return {"role": role, "content": content, "name": "trial", "tool_call_id": _ID}


def trial_exchange() -> list[dict[str, Any]]:
    """Returns a question, and a call in answer to it."""
    return [{"role": "user", "content": "Qzfirst"}, {"role": "assistant", "content": "", "tool_calls": [trial_call()]}]


class _Calls(NamedTuple):
    null_content: bool  # DeepSeek's first templates write the calls only of a message whose content is null
    text_arguments: bool

    def applied(self, message: Mapping[str, Any]) -> dict[str, Any]:
        calls = [_with_text_arguments(call) if self.text_arguments else call for call in message["tool_calls"]]
        return {
            **message,
            "content": message.get("content") or (None if self.null_content else ""),
            "tool_calls": calls,
        }


class ToolFormat:
    def __init__(self, template: Sandboxed, with_tools: bool) -> None:
        self._template = template
        self.variables = {"tools": [trial_tool()]} if with_tools else {}  # of its trial conversations

    def adapted(self, conversation: Mapping[str, Any]) -> dict[str, Any]:
        return {**conversation, "messages": [self._message(message) for message in conversation["messages"]]}

    def _message(self, message: Mapping[str, Any]) -> Mapping[str, Any]:
        if message.get("tool_calls"):
            return self._calls.applied(message)
        if message["role"] in RESULT_ROLES and not isinstance(result := message["content"], str):
            kind = int if isinstance(result, float) else type(result)
            return message if kind in self._result_types else {**message, "content": _as_json(result)}
        return message

    @functools.cached_property
    def _calls(self) -> _Calls:
        question, answer = trial_exchange()
        forms = [_Calls(*choice) for choice in itertools.product((False, True), repeat=2)]
        for form in forms:
            text = self._written([question, form.applied(answer)])
            if "Azword" in text and "{'word'" not in text and '\\"word' not in text:
                return form
        return forms[0]

    @functools.cached_property
    def _result_types(self) -> set[type]:
        """The types of the results that the template itself writes as JSON."""
        question, answer = trial_exchange()
        before = [question, self._calls.applied(answer)]
        texts = {kind: self._written([*before, trial_result(result)]) for kind, result in _RESULTS.items()}
        without = _compact(self._written(before))
        spellings = {kind: _compact(_as_json(result)) for kind, result in _RESULTS.items()}
        return {kind for kind, each in spellings.items() if _compact(texts[kind]).count(each) > without.count(each)}

    def _written(self, messages: list[Any]) -> str:
        with contextlib.suppress(Refused):
            return self._template.render({**self.variables, "messages": messages})
        return ""


def _with_text_arguments(call: Mapping[str, Any]) -> Mapping[str, Any]:
    return {**call, "function": {**call["function"], "arguments": _as_json(call["function"]["arguments"])}}


def _as_json(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False)


def _compact(text: str) -> str:
    return "".join(text.split())

"""Finds the special tokens with which a chat template gives a conversation its structure."""

import contextlib
import datetime
import functools
import re
from collections.abc import Iterator, Mapping
from typing import Any

from torchtitan.errors import InputError
from torchtitan.tokenizer.chat.conversation import RESULT_ROLES, SYSTEM_ROLES
from torchtitan.tokenizer.chat.sandbox import Exhausted, Refused, Sandboxed
from torchtitan.tokenizer.chat.templates import MAX_TEMPLATE_CHARACTERS, templates_in
from torchtitan.tokenizer.chat.tool_format import trial_exchange, trial_result, trial_tool
from torchtitan.tokenizer.settings import tokens_by_role

# Such as `<think>`, `[/THINK]`, `<|begin_of_thought|>` and `<reasoning>`, but not a switch such as `/nothink`.
_REASONING = re.compile(r"(?<!no)(?<!no_)(think|thought|reason)", re.IGNORECASE)


def structural_tokens(files: Mapping[str, str], special_ids: Mapping[str, int]) -> set[str]:
    """Returns the special tokens that the chat templates among a tokenizer's files write, reasoning tags aside."""
    variables = tuple(tokens_by_role(files).items())
    written = "\0".join(_written(source, variables) for source in templates_in(files).values())
    return {name for name in special_ids if name in written and not _REASONING.search(name)}


@functools.lru_cache(16)
def _written(source: str, variables: tuple[tuple[str, str], ...]) -> str:
    """A template may spell a name, take it from a variable, or join it from parts, as `'<|' + role + '|>'` does."""
    texts = [source, *(name for role, name in variables if role in source)]
    if len(source) > MAX_TEMPLATE_CHARACTERS:
        return "\0".join(texts)
    # A broken template is refused if a conversation needs it. Plain text does not.
    with contextlib.suppress(InputError, Exhausted):
        template = Sandboxed(source, "the chat template", dict(variables), datetime.date(2025, 1, 1))
        for conversation in _trials():
            try:
                texts.append(template.render(conversation, prompts=conversation["messages"][-1]["role"] != "assistant"))
            except Exhausted:
                raise
            except Refused:
                continue
    return "\0".join(texts)


def _trials() -> Iterator[dict[str, Any]]:
    """Yields trial conversations, each with one thing that a template may refuse."""
    (question, call), answer = trial_exchange(), {"role": "assistant", "content": "Azanswer"}
    yield {"messages": [question]}
    yield {"messages": [question, answer, question, answer]}
    yield {"messages": [question, answer], "tools": [trial_tool()]}
    yield {"messages": [question, answer], "documents": [{"title": "Qztitle", "text": "Qztext"}]}
    for role in SYSTEM_ROLES:
        yield {"messages": [{"role": role, "content": "Qzsystem"}, question, answer]}
    for role in RESULT_ROLES:
        yield {"messages": [question, call, trial_result("Qzresult", role), answer], "tools": [trial_tool()]}

"""The encoder of version 2, in whose tokens the positions of that version count."""

import datetime
import functools
import re
from collections.abc import Mapping
from typing import Any

from torchtitan.tokenizer.base import Tokenizer, digest
from torchtitan.tokenizer.chat.encoder import ChatEncoder, ChatTokens, _each_text, _revealed
from torchtitan.tokenizer.chat.sandbox import END_HIDDEN, HIDDEN


class FirstChatEncoder(ChatEncoder):
    """Gives the template a conversation as it is, counts every answer whatever its weight, and checks no coverage."""

    def __init__(self, tokenizer: Tokenizer, date: datetime.date | None) -> None:
        super().__init__(tokenizer, date)
        self.fingerprint = digest([self.position_fingerprint, self.sources, "first"])

    def encode(self, conversation: Mapping[str, Any], threads: int = 1) -> ChatTokens:
        template = self._without_tools if conversation.get("tools") is None else self._with_tools
        hidden: list[str] = []

        def hide(found: re.Match[str]) -> str:
            hidden.append(found[0])
            return f"{HIDDEN}{len(hidden) - 1}{END_HIDDEN}"

        conversation = _each_text(conversation, functools.partial(template._landmarks.sub, hide))
        text = template.render_as_given(conversation, False)
        turns = template.turns.locate(text, conversation["messages"])
        return self._tokens(_revealed(text, [span for spans in turns for span in spans], hidden), threads)

"""Finds the assistant's turns in a rendered conversation.

Comparing the renderings of ever longer conversations would fail for a template that rewrites earlier turns, as Qwen3's
does. So a trial conversation shows the header that opens a turn and the marker that ends it, and those are searched for
in the one final text. The caller hides them wherever a message holds them, so each that is found is the template's.
"""

import contextlib
import itertools
import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from torchtitan.errors import shown
from torchtitan.tokenizer.chat.conversation import RESULT_ROLES
from torchtitan.tokenizer.chat.coverage import CONTEXT, left_out
from torchtitan.tokenizer.chat.sandbox import END_GENERATION, GENERATION, Refused, Sandboxed
from torchtitan.tokenizer.chat.tool_format import ToolFormat, trial_exchange, trial_result

Span = tuple[int, int]
Message = Mapping[str, Any]

_FIX = "Put {% generation %} and {% endgeneration %} around what the assistant writes, or use another template"
_ASKED, _ANSWERED = ("Qzfirst", "Qzsecond"), ("Azfirst", "Azsecond")
_TRIAL = [
    {"role": role, "content": content}
    for pair in zip(_ASKED, _ANSWERED, strict=True)
    for role, content in zip(("user", "assistant"), pair, strict=True)
]
_LAST_CHARACTERS = 8
_TAGGED = re.compile(f"{GENERATION}(.*?){END_GENERATION}", re.DOTALL)


class Turns:
    def __init__(self, template: Sandboxed, origin: str, special: re.Pattern[str], tools: ToolFormat) -> None:
        """`special` matches the name of any special token. A template whose turns cannot be located is refused."""
        self._template, self._special, self._tools = template, special, tools
        self._header = self._prompt = ""
        self._after_result = ""  # what ends a tool's result, if an answer follows that with no header
        self.ends: list[str] = []  # the markers, with that of an ordinary turn first
        try:
            text = self._render(_TRIAL)
            self._is_tagged = GENERATION in text
            if self._is_tagged:
                self.ends = [*dict.fromkeys(special.findall(text[text.rfind(_ANSWERED[1]) :])[:1])]
            else:
                self._learn(text)
            self._end = _any_of(self.ends)
            self._check()
        except Refused as error:
            raise Refused(f"Cannot locate the assistant's turns in {origin}: {error}. {_FIX}") from None
        if not self._is_tagged:
            self._learn_end_of_call()
            self._learn_end_of_result()
            self._end = _any_of(self.ends)

    @property
    def landmarks(self) -> list[str]:
        """What a message must not show to `locate`, besides the names of special tokens."""
        marks = (self._header, self._after_result, *self.ends)
        return [mark.strip() for mark in marks if mark and not self._special.search(mark)]

    def locate(self, text: str, messages: Sequence[Message]) -> list[list[Span]]:
        """Returns the spans of each answer. There is one, from after its header through the end marker, unless the
        template has several `{% generation %}` blocks in a turn."""
        answers = [message for message in messages if message["role"] == "assistant"]
        if self._is_tagged:
            return self._blocks(text, answers)
        spans = list(self._spans(text, messages))
        if len(spans) != len(answers):
            raise Refused(
                f"it has {len(answers)} assistant's turns, but the chat template writes {len(spans)} between "
                f"{shown(self._header)} and {shown(self.ends[0])}. {_FIX}"
            )
        for (start, stop), answer in zip(spans, answers, strict=True):
            _check_answer(answer, text[start:stop])
        return [[span] for span in spans]

    def check_counted(self, text: str, messages: Sequence[Message]) -> None:
        """Refuses a trial conversation in which anything but the answers would count."""
        if any(CONTEXT in text[start:stop] for spans in self.locate(text, messages) for start, stop in spans):
            raise Refused(f"what is found in a trial conversation is not its answers alone. {_FIX}")

    def _blocks(self, text: str, answers: Sequence[Message]) -> list[list[Span]]:
        blocks = [found.span(1) for found in _TAGGED.finditer(text)]
        if answers and not blocks:
            raise Refused("the chat template marks none of its assistant's turns with {% generation %}")
        for answer in answers:
            _check_answer(answer, text)
        if len(blocks) <= len(answers):
            return [[block] for block in blocks]
        turns: list[list[Span]] = []
        for block in blocks:
            if not turns or self._end.search(text, turns[-1][-1][0], block[0]):
                turns.append([])
            turns[-1].append(block)
        return turns

    def _spans(self, text: str, messages: Sequence[Message]) -> Iterator[Span]:
        # Such as `<|im_start|>`, with which the others' turns begin too.
        opener, at = found[0] if (found := self._special.match(self._header)) else self._header, 0
        follows_result = _follow_results(messages) if self._after_result else iter(())
        while (start := self._start(text, at, next(follows_result, False))) >= 0:
            if not (end := self._end.search(text, start)):
                return
            if text.find(opener, start, end.start()) >= 0:
                raise Refused(f"the chat template opens a turn with {shown(self._header)} and does not end it. {_FIX}")
            yield start, (at := end.end())

    def _start(self, text: str, at: int, follows_result: bool) -> int:
        """Returns where the next answer begins, or -1."""
        if follows_result:
            first = text.find(self._after_result, at)
            if first < 0 or not (end := self._end.search(text, first + len(self._after_result))):
                return -1
            return text.rfind(self._after_result, first, end.start()) + len(self._after_result)
        if (start := text.find(self._header, at)) < 0:
            return -1
        # What the prompt adds to the header, such as `<think>`, is given to the model, and not written by it.
        return start + len(self._prompt if text.startswith(self._prompt, start) else self._header)

    def _render(self, messages: Sequence[Message], prompts: bool = False, **more: Any) -> str:
        conversation = {**self._tools.variables, **more, "messages": messages}
        return self._template.render(self._tools.adapted(conversation), prompts)

    def _learn(self, text: str) -> None:
        before_answer = _between(text, _ASKED[0], _ANSWERED[0])
        closing, prompt = (_between(self._render(_TRIAL[:1], prompts), _ASKED[0]) for prompts in (False, True))
        # With no prompt, as in Llama 2, the header is all that lies between a question and its answer.
        lead = before_answer.rstrip(" ") if prompt == closing else prompt[: _shared(before_answer, prompt)]
        closed = _shared(closing, lead)
        if not (lead.startswith(closing) and lead[closed:].strip()):
            closed = self._special_prefix(lead, closed)
        self._header = lead[closed:]
        self._prompt = prompt[closed:] if prompt.startswith(lead) and prompt != closing else self._header
        if not self._header.strip():
            raise Refused("nothing opens them")

        self.ends = self._ends_of(_between(text, _ANSWERED[0], _ASKED[1]), _between(text, _ANSWERED[1]), closing)

    def _ends_of(self, within: str, last: str, closing: str) -> list[str]:
        """Returns the end markers, given what follows an inner answer, the last answer, and a question."""
        shared = _shared(within, last)
        token = self._special.search(last)
        end = token[0] if token and token.end() <= shared else last[: min(shared, token.start() if token else shared)]
        if end.strip():
            return [end.strip()]
        # OLMo 3 ends the last turn with EOS, and the others as it ends a question.
        if token and (usual := self._special.match(within.lstrip())) and closing.lstrip().startswith(usual[0]):
            return [usual[0], token[0]]
        raise Refused("nothing ends them, so a model could not learn to stop")

    def _special_prefix(self, lead: str, closed: int) -> int:
        """Returns where the header begins if a lone question ends otherwise than an answered one, as with an EOS."""
        inside = [found.start() for found in self._special.finditer(lead) if found.start() < closed < found.end()]
        start = inside[0] if inside else closed
        return start if lead[start:].strip() else 0

    def _check(self) -> None:
        texts = [self._render(_TRIAL)]
        with contextlib.suppress(Refused):  # it may take no system message
            texts.append(self._render([{"role": "system", "content": "Qzsystem"}, *_TRIAL]))
        for text in texts:
            counted = "".join(text[start:stop] for spans in self.locate(text, _TRIAL) for start, stop in spans)
            if any(answer not in counted for answer in _ANSWERED) or CONTEXT in counted:
                raise Refused("what is found in a trial conversation is not its answers alone")

    def _learn_end_of_call(self) -> None:
        """Llama 3.1 ends a call with a marker of its own, if the conversation has built-in tools."""
        with contextlib.suppress(Refused):  # it may know no tools
            text = self._render(trial_exchange(), builtin_tools=["other"])
            turn = text.partition(_ASKED[0])[2].partition(self._header)[2]
            if not self._end.search(turn):
                self.ends += self._special.findall(turn.partition("trial")[2])[-1:]

    def _learn_end_of_result(self) -> None:
        """In Mistral's and DeepSeek's templates, an answer follows a tool's result with no header."""
        with contextlib.suppress(Refused):
            text = self._render([*trial_exchange(), trial_result("Qzresult"), _TRIAL[1]])
            if self._header not in (gap := _between(text, "Qzresult", _ANSWERED[0])):
                self._after_result = (self._special.findall(gap) or gap.split() or [""])[-1]


def _follow_results(messages: Sequence[Message]) -> Iterator[bool]:
    """Yields, for each answer, whether the message before it is a tool's result."""
    roles = ["", *(message["role"] for message in messages)]
    return (before in RESULT_ROLES for before, role in itertools.pairwise(roles) if role == "assistant")


def _check_answer(answer: Message, written: str) -> None:
    if answer.get("tool_calls"):
        if any(name not in written for name in _called(answer)):
            raise left_out("its tool calls")
    # Only its last word, since a template may trim an answer, or drop the reasoning at its start.
    elif (words := re.findall(r"\w+", answer["content"][-_LAST_CHARACTERS:])) and words[-1] not in written:
        raise Refused(f"the chat template writes an assistant's turn without the end of its content. {_FIX}")


def _between(text: str, first: str, second: str | None = None) -> str:
    """Returns the text from the end of `first` to `second`, or to its own end."""
    _, found, rest = text.partition(first)
    if not found or (second and second not in rest):
        raise Refused("it leaves out messages of a trial conversation")
    return rest.partition(second)[0] if second else rest


def _shared(first: str, second: str) -> int:
    """Returns the length of their common start."""
    return sum(1 for _ in itertools.takewhile(lambda pair: pair[0] == pair[1], zip(first, second, strict=False)))


def _any_of(texts: Sequence[str]) -> re.Pattern[str]:
    return re.compile("|".join(map(re.escape, texts)))


def _called(message: Message) -> Iterator[str]:
    for call in message.get("tool_calls") or ():
        function = call.get("function", call)
        if isinstance(function, dict) and isinstance(name := function.get("name"), str) and name.isidentifier():
            yield name

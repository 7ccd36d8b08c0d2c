"""Turns a conversation into tokens, and says which of them the assistant wrote."""

import bisect
import datetime
import functools
import itertools
import operator
import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from torchtitan.errors import InputError, either
from torchtitan.tokenizer.base import Tokenizer, digest
from torchtitan.tokenizer.chat.coverage import Shape, TrialConversation, check_texts, shape_of
from torchtitan.tokenizer.chat.sandbox import END_GENERATION, END_HIDDEN, GENERATION, HIDDEN, Refused, Sandboxed
from torchtitan.tokenizer.chat.templates import CHATML, DEFAULT, KEY, MAX_TEMPLATE_CHARACTERS, templates_in
from torchtitan.tokenizer.chat.tool_format import ToolFormat
from torchtitan.tokenizer.chat.turns import Span, Turns
from torchtitan.tokenizer.export import for_transformers
from torchtitan.tokenizer.hugging_face import HuggingFace
from torchtitan.tokenizer.settings import HF, tokens_by_role
from torchtitan.tokenizer.word_cache import WordCache, longest_of, word_cache_for

RULES = 2  # raise it when a stored record gets other tokens or another mask, so that no cache is reused
# Token folders and positions hold this digest. The template has since gained only reasoning and documents.
_CHATML_DIGEST = "ca838e6bb713376a1af5cd1c75cc40c9"
_FOR_TOOLS = "tool_use"
_KEPT_SHAPES = 4096
_MARKS = re.compile(f"{HIDDEN}(\\d+){END_HIDDEN}|[{GENERATION}{END_GENERATION}]")
_SURROGATE = re.compile("[\ud800-\udfff]")
_START, _END = operator.itemgetter(0), operator.itemgetter(1)


class ChatTokens(NamedTuple):
    ids: list[int]
    masked: np.ndarray  # bool: left out of the loss. The first always is, since nothing predicts it


class _Rendered(NamedTuple):
    text: str
    turns: list[Span]
    quoted: list[Span]  # where a message holds the name of a special token that stays text, or another landmark


class _Template:
    """A template as it treats the conversations that have tools, or those that have none."""

    def __init__(self, sandboxed: Sandboxed, origin: str, tokenizer: Tokenizer, with_tools: bool) -> None:
        self._sandboxed, self._origin, self._tools = sandboxed, origin, ToolFormat(sandboxed, with_tools)
        # Those that a message may spell are ordinary text to a template, which may look for `</think>` in an answer.
        spelled = spelled_in_messages(tokenizer)
        self._names = [name for name in tokenizer.special_ids if name not in spelled]
        self._special = longest_of(self._names)
        self.render_as_given = sandboxed.render
        self._passes_trial = functools.lru_cache(_KEPT_SHAPES)(self._try)

    @functools.cached_property
    def turns(self) -> Turns:
        return Turns(self._sandboxed, self._origin, self._special, self._tools)

    @functools.cached_property
    def _landmarks(self) -> re.Pattern[str]:
        return longest_of([*self._names, *self.turns.landmarks])

    def render(self, conversation: Mapping[str, Any], prompts: bool) -> _Rendered:
        """Renders a conversation and locates its answers. Those of a prompt are not, so any template can give one."""
        hidden: list[str] = []

        def hide(found: re.Match[str]) -> str:
            hidden.append(found[0])
            return f"{HIDDEN}{len(hidden) - 1}{END_HIDDEN}"

        pattern = self._special if prompts else self._landmarks
        conversation = _each_text(self._tools.adapted(conversation), functools.partial(pattern.sub, hide))
        messages = conversation["messages"]
        weights = [message.pop("weight", 1) for message in messages if message["role"] == "assistant"]
        text = self._sandboxed.render(conversation, prompts)
        turns = [] if prompts else self.turns.locate(text, messages)
        if not self._passes_trial(shape_of(conversation), prompts):
            check_texts(conversation, text)
        if turns and not all(weights):
            if len(turns) != len(weights):
                raise Refused(
                    f"only some of its {len(weights)} answers are to be learned, but the chat template marks "
                    f"{len(turns)} turns. Put one {{% generation %}} block around each answer"
                )
            turns = list(itertools.compress(turns, weights))
        return _revealed(text, [span for spans in turns for span in spans], hidden)

    def _try(self, shape: Shape, prompts: bool) -> bool:
        """Refuses a shape of which the template leaves out a part. Returns False if it cannot render the trial."""
        trial = TrialConversation(shape)
        conversation = self._tools.adapted(trial.conversation)
        try:
            text = self._sandboxed.render(conversation, prompts)
        except Refused:
            return False
        trial.check(text)
        if not prompts:
            self.turns.check_counted(text, conversation["messages"])
        return True


def _compiled(name: str, source: str, tokenizer: Tokenizer, date: datetime.date | None) -> Callable[[bool], _Template]:
    origin = "the chat template" if name == DEFAULT else f"the chat template {name}"
    if len(source) > MAX_TEMPLATE_CHARACTERS:
        raise InputError(f"{origin} is longer than the limit of {MAX_TEMPLATE_CHARACTERS:,} characters.")
    return functools.partial(_Template, Sandboxed(source, origin, _named_tokens(tokenizer), date), origin, tokenizer)


class ChatEncoder:
    def __init__(self, tokenizer: Tokenizer, date: datetime.date | None = None) -> None:
        """Uses the tokenizer's own template, which takes `date` for today's."""
        self.tokenizer, self.sources = tokenizer, templates_in(tokenizer.files)
        if not self.sources:
            raise InputError(
                f"Conversations need a chat template, and the tokenizer has none. Set {KEY} to a file of Jinja, or to "
                '"chatml".'
            )
        if DEFAULT not in self.sources:
            raise InputError(f"The tokenizer has the chat templates {either(self.sources)}, and no default. Set {KEY}.")
        default = for_tools = _compiled(DEFAULT, self.sources[DEFAULT], tokenizer, date)
        if _FOR_TOOLS in self.sources:
            for_tools = _compiled(_FOR_TOOLS, self.sources[_FOR_TOOLS], tokenizer, date)
        self._without_tools, self._with_tools = default(False), for_tools(True)
        self._special = set(tokenizer.special_ids.values())
        dated = str(date or datetime.date.today()) if tells_the_date(tokenizer) else None
        # A position in a stream names records, and so outlasts a change of the rules. Stored tokens do not.
        self.position_fingerprint = digest([template_digest(tokenizer), dated, tokenizer.special_ids])
        self.fingerprint = digest([self.position_fingerprint, RULES, self.sources.get(DEFAULT) == CHATML])

    def check(self) -> None:
        """Refuses a template whose assistant's turns cannot be located, with tools or without."""
        _ = self.end_markers

    @functools.cached_property
    def end_markers(self) -> list[str]:
        """The texts that end an answer. It raises only if the template fails both with tools and without."""
        ends, failures = list[str](), list[Refused]()
        for template in (self._without_tools, self._with_tools):
            try:
                ends += template.turns.ends
            except Refused as error:
                failures.append(error)
        if len(failures) == 2:
            raise InputError(f"{failures[0]}.")
        return list(dict.fromkeys(ends))

    @property
    def stop_ids(self) -> list[int]:
        """The ids of those end markers that are one token."""
        special = self.tokenizer.special_ids
        spelled = ([special[end]] if end in special else self.tokenizer.encode(end) for end in self.end_markers)
        return [ids[0] for ids in spelled if len(ids) == 1]

    def encode(self, conversation: Mapping[str, Any], threads: int = 1) -> ChatTokens:
        """`conversation` has `messages`, and any further variables of the template, such as `tools`.

        `threads` says how many call this at once, which decides only the speed.
        """
        return self._tokens(self._template(conversation).render(conversation, prompts=False), threads)

    def prompt(self, conversation: Mapping[str, Any]) -> list[int]:
        """Returns the ids up to where the assistant's next turn begins."""
        return self._tokens(self._template(conversation).render(conversation, prompts=True)).ids

    def text(self, conversation: Mapping[str, Any], prompts: bool = True) -> str:
        """Returns what the template renders. With `prompts`, it ends where the assistant's next turn begins."""
        return self._template(conversation).render_as_given(conversation, prompts)

    def encode_texts(self, texts: Sequence[str]) -> list[list[int]]:
        """Encodes what `text` gave, and adds no BOS or EOS.

        A special token gets its id if the template may have written it, or if any text may spell it.
        """
        found = []
        for text, each in zip(texts, self._with_names.encode_batch(list(texts), add_special_tokens=False), strict=True):
            quoted = [name.span() for name in self._always_text.finditer(text)]
            found.append(
                self._spelled_out(_Rendered(text, [], quoted), each.ids, each.offsets)[0] if quoted else each.ids
            )
        return found

    @functools.cached_property
    def _always_text(self) -> re.Pattern[str]:
        """Matches the special tokens that never get their id, such as those past the model's embedding."""
        own, sources = self.tokenizer, "".join(self.sources.values())
        with_ids = {*own.spelled, *own.template_tokens}
        others = (name for name, token in own.special_ids.items() if token not in own.framing_ids)
        return longest_of([name for name in others if name not in with_ids and name not in sources])

    def _template(self, conversation: Mapping[str, Any]) -> _Template:
        return self._with_tools if conversation.get("tools") else self._without_tools

    def _tokens(self, rendered: _Rendered, threads: int = 1) -> ChatTokens:
        text, turns, quoted = rendered
        if quoted or not self._word_cache or not (found := self._word_cache.encode(text, threads)):
            return self._tokens_by_offsets(rendered)
        masked = np.ones(len(found.ids), bool)
        for start, stop in _in_bytes(text, turns):
            first = found.ends.searchsorted(start, "right")
            last = found.ends.searchsorted(stop) + 1
            masked[max(1, first) : last] = False
        return ChatTokens(found.ids.tolist(), masked)

    def _tokens_by_offsets(self, rendered: _Rendered) -> ChatTokens:
        """This is the reference, which takes any tokenizer and any text."""
        # The whole text at once: a token may take the spaces beside it, and only the first word may get one added.
        (encoded,) = self._with_names.encode_batch([rendered.text], add_special_tokens=False)
        ids, offsets = encoded.ids, encoded.offsets
        if not ids:
            raise Refused("the chat template gives it no text")
        if rendered.quoted:
            ids, offsets = self._spelled_out(rendered, ids, offsets)
        masked = np.ones(len(ids), bool)
        for start, stop in rendered.turns:
            first, last = bisect.bisect_right(offsets, start, key=_END), bisect.bisect_left(offsets, stop, key=_START)
            # A header's last token may have taken the spaces with which the turn begins.
            if first < last and ids[first] in self._special and rendered.text[start : offsets[first][1]].isspace():
                first += 1
            masked[max(1, first) : last] = False
        return ChatTokens(ids, masked)

    def _spelled_out(self, rendered: _Rendered, ids: list[int], offsets: list[Span]) -> tuple[list[int], list[Span]]:
        """Each stretch between the template's special tokens is encoded again, if a message put one into it."""

        def is_the_templates(token: tuple[int, Span]) -> bool:
            start, stop = token[1]
            if token[0] not in self._special:
                return False
            after = bisect.bisect_right(rendered.quoted, start, key=_END)
            return after == len(rendered.quoted) or rendered.quoted[after][0] >= stop

        tokens: list[tuple[int, Span]] = []
        for genuine, group in itertools.groupby(zip(ids, offsets, strict=True), is_the_templates):
            run = list(group)
            if not genuine and any(token in self._special for token, _ in run):
                start, stop = run[0][1][0], run[-1][1][1]
                again = self._without_names.encode(rendered.text[start:stop], add_special_tokens=False)
                run = [(token, (start + a, start + b)) for token, (a, b) in zip(again.ids, again.offsets, strict=True)]
            tokens += run
        return [token for token, _ in tokens], [span for _, span in tokens]

    @functools.cached_property
    def _with_names(self) -> Any:
        import tokenizers

        own = self.tokenizer
        text = own.as_read() if isinstance(own, HuggingFace) else for_transformers(own)[HF]
        loaded = tokenizers.Tokenizer.from_str(text)
        loaded.post_processor = None  # it would trim the offsets of spaces
        return loaded

    @functools.cached_property
    def _word_cache(self) -> WordCache | None:
        return word_cache_for(self._with_names)

    @functools.cached_property
    def _without_names(self) -> Any:
        import tokenizers

        if isinstance(own := self.tokenizer.spelling([]), HuggingFace):
            loaded = own.by_the_rule
            loaded.post_processor = None
            return loaded
        loaded = tokenizers.Tokenizer.from_str(self._with_names.to_str())
        loaded.encode_special_tokens = True
        return loaded


def spelled_in_messages(tokenizer: Tokenizer) -> dict[str, int]:
    """Returns the special tokens that a message may spell. It can never forge the structure of its conversation."""
    if not tokenizer.spelled:
        return {}
    withheld, ends = tokenizer.template_tokens, tokenizer.framing_ids
    return {name: token for name, token in tokenizer.spelled.items() if name not in withheld and token not in ends}


def template_digest(tokenizer: Tokenizer) -> str | None:
    templates = {name: text.removesuffix("\n") for name, text in templates_in(tokenizer.files).items()}
    if templates == {DEFAULT: CHATML.removesuffix("\n")}:
        return _CHATML_DIGEST
    return digest(templates) if templates else None


def tells_the_date(tokenizer: Tokenizer) -> bool:
    return any("strftime_now" in source for source in templates_in(tokenizer.files).values())


def _named_tokens(tokenizer: Tokenizer) -> dict[str, str]:
    """Returns `bos_token`, `pad_token` and the like, as an export's configuration has them."""
    names = {index: name for name, index in tokenizer.special_ids.items()}
    ends = {"bos_token": tokenizer.bos_id, "eos_token": tokenizer.eos_id}
    return {role: names[token] for role, token in ends.items() if token in names} | tokens_by_role(tokenizer.files)


def _in_bytes(text: str, spans: list[Span]) -> list[Span]:
    """Converts spans of characters, which are in order, to spans of the text's UTF-8."""
    if text.isascii():
        return spans
    edges = itertools.pairwise([0, *itertools.chain.from_iterable(spans)])
    places = list(itertools.accumulate(len(text[start:stop].encode()) for start, stop in edges))
    return list(zip(places[::2], places[1::2], strict=True))


def _each_text(value: Any, change: Any) -> Any:
    """Applies `change` to every string in a JSON value, except the assistant's role."""
    if isinstance(value, str):
        return change(value)
    if isinstance(value, dict):
        return {
            change(key): item if key == "role" and item == "assistant" else _each_text(item, change)
            for key, item in value.items()
        }
    return [_each_text(item, change) for item in value] if isinstance(value, list) else value


def _revealed(text: str, turns: list[Span], hidden: Sequence[str]) -> _Rendered:
    """Puts what was hidden back in its place, and removes the marks of `{% generation %}`."""
    if not _SURROGATE.search(text):
        return _Rendered(text, turns, [])
    parts, quoted, ends, shifts = list[str](), list[Span](), [0], [0]
    for found in _MARKS.finditer(text):
        original = hidden[int(found[1])] if found[1] and int(found[1]) < len(hidden) else ""
        parts += [text[ends[-1] : found.start()], original]
        if original:
            quoted.append((start := found.start() + shifts[-1], start + len(original)))
        ends.append(found.end())
        shifts.append(shifts[-1] + len(original) - len(found[0]))
    if _SURROGATE.search(text := "".join([*parts, text[ends[-1] :]])):
        raise Refused("the chat template cuts through the name of a special token in a message")

    def moved(place: int) -> int:
        return place + shifts[bisect.bisect_right(ends, place) - 1]

    return _Rendered(text, [(moved(start), moved(stop)) for start, stop in turns], quoted)

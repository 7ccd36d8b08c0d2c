"""Renders a chat template with the settings and names that `transformers` gives it. A template is untrusted code."""

import datetime
import json
import math
from collections.abc import Mapping
from typing import Any

import jinja2
import jinja2.ext
import jinja2.sandbox
import jinja2.utils
from jinja2 import nodes
from jinja2.parser import Parser

from torchtitan.errors import InputError

MAX_CHARACTERS = 2**23  # tokenising a text with offsets takes over a hundred times its size in memory
_MAX_RANGE_ITEMS, _MAX_BITS = 2**22, 2**12
# Halves of surrogate pairs, which no text holds.
GENERATION, END_GENERATION, HIDDEN, END_HIDDEN = "\ud800", "\ud801", "\ud802", "\ud803"


class Refused(InputError):
    """The template cannot take one conversation. Whoever knows the file and the record adds them."""


class _Generation(jinja2.ext.Extension):
    """`{% generation %}`, with which a template itself says what the assistant wrote."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: Parser) -> list[nodes.Node]:
        next(parser.stream)
        body = parser.parse_statements(("name:endgeneration",), drop_needle=True)
        before, after = (nodes.Output([nodes.Name(name, "load")]) for name in ("_generation", "_end_generation"))
        return [before, nodes.Scope(body), after]


class _Sandbox(jinja2.sandbox.ImmutableSandboxedEnvironment):
    """It has no loader, so `include`, `import` and `extends` find nothing."""

    intercepted_binops = frozenset(["*", "**"])

    def call_binop(self, context: Any, operator: str, left: Any, right: Any) -> Any:
        if isinstance(left, int) and isinstance(right, int):
            bits = left.bit_length() * right if operator == "**" else left.bit_length() + right.bit_length()
            too_large = bits > _MAX_BITS
        else:
            sizes = (len(side) if isinstance(side, str | list | tuple) else side for side in (left, right))
            too_large = not isinstance(left, float) and math.prod(sizes) > MAX_CHARACTERS
        if too_large:
            raise OverflowError(f"the result of {operator} is too large")
        return super().call_binop(context, operator, left, right)


class _Namespace(jinja2.utils.Namespace):
    """Jinja's own would let a template forge the private attributes by which Python and Jinja decide what to call."""

    def __init__(self, /, *args: Any, **kwargs: Any) -> None:
        super().__init__()
        for name, value in dict(*args, **kwargs).items():
            self[name] = value

    def __setitem__(self, name: str, value: Any) -> None:
        if str(name).startswith("_"):
            raise jinja2.sandbox.SecurityError(f"a namespace cannot have the attribute {name!r}")
        super().__setitem__(name, value)


class _Ranges:
    """`range` for one rendering. Jinja limits each call, but not the calls of nested loops together."""

    def __init__(self) -> None:
        self._left = _MAX_RANGE_ITEMS

    def __call__(self, *bounds: int) -> range:
        self._left -= len(items := jinja2.sandbox.safe_range(*bounds))
        if self._left < 0:
            raise OverflowError(f"it loops more than {_MAX_RANGE_ITEMS:,} times")
        return items


def _raise(message: str) -> None:
    raise jinja2.TemplateError(message)


def _to_json(
    value: Any, ensure_ascii: bool = False, indent: Any = None, separators: Any = None, sort_keys: bool = False
) -> str:
    """Jinja's own filter escapes for HTML, and sorts the keys."""
    text = json.dumps(value, ensure_ascii=ensure_ascii, indent=indent, separators=separators, sort_keys=sort_keys)
    for mark in (HIDDEN, END_HIDDEN) if ensure_ascii else ():
        text = text.replace(json.dumps(mark)[1:-1], mark) if mark in json.dumps(value, ensure_ascii=False) else text
    return text


class Sandboxed:
    def __init__(self, source: str, origin: str, names: Mapping[str, str], date: datetime.date | None = None) -> None:
        """`origin` is for messages, and `names` are such as `eos_token`. With no `date`, it sees the present time."""
        sandbox = _Sandbox(trim_blocks=True, lstrip_blocks=True, extensions=[_Generation, jinja2.ext.loopcontrols])
        sandbox.filters["tojson"] = _to_json
        sandbox.globals |= {
            **names,
            "raise_exception": _raise,
            "strftime_now": lambda form: (date or datetime.datetime.now()).strftime(form),
            "dict": lambda *args, **kwargs: dict(*args, **kwargs),  # the class would offer `dict.update(messages[0])`
            "namespace": lambda *args, **kwargs: _Namespace(*args, **kwargs),
            "_generation": GENERATION,
            "_end_generation": END_GENERATION,
        }
        try:
            self._template = sandbox.from_string(source)
        except jinja2.TemplateSyntaxError as error:
            raise InputError(f"{origin} is not valid Jinja, in line {error.lineno}: {error.message}") from None
        except (RecursionError, SyntaxError, MemoryError):
            raise InputError(f"{origin} is nested too deeply.") from None

    def render(self, conversation: Mapping[str, Any], prompts: bool = False) -> str:
        """`conversation` has `messages`, and any further variables. With `prompts`, the assistant is to go on."""
        variables = {"tools": None, "documents": None, **conversation, "add_generation_prompt": prompts}
        parts, size = [], 0
        try:
            for part in self._template.generate(variables, range=_Ranges()):
                parts.append(part)
                if (size := size + len(part)) > MAX_CHARACTERS:
                    raise OverflowError(f"its text is longer than the limit of {MAX_CHARACTERS:,} characters")
        except Exception as error:  # it is code, and can fail in any way
            cause = "it may not read other files" if "no loader" in str(error) else str(error) or type(error).__name__
            cause = cause.encode(errors="replace").decode()[:300].rstrip(". ")
            raise Refused(f"the chat template fails: {cause}") from None
        return "".join(parts)

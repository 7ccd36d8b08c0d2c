"""Renders a chat template with the settings and names that `transformers` gives it. A template is untrusted code."""

import datetime
import functools
import json
from collections.abc import Mapping
from typing import Any

import jinja2
import jinja2.ext
import jinja2.runtime
import jinja2.sandbox
import jinja2.utils
from jinja2 import nodes
from jinja2.parser import Parser

from torchtitan.errors import InputError
from torchtitan.tokenizer.chat import limits
from torchtitan.tokenizer.chat.limits import MAX_CHARACTERS

_MAX_INDENT = 64
_DICT_ATTRIBUTES = frozenset(dir(dict))
# They can make a result of any size, and no template needs them.
_UNBOUNDED_METHODS, _UNBOUNDED_FILTERS = ("translate", "to_bytes", "encode", "fromkeys"), ("urlize", "pprint")
# Halves of surrogate pairs, which no text holds.
GENERATION, END_GENERATION, HIDDEN, END_HIDDEN = "\ud800", "\ud801", "\ud802", "\ud803"


class Refused(InputError):
    """The template cannot take one conversation. Whoever knows the file and the record adds them."""


class Exhausted(Refused):
    """The template has passed one of its bounds on loops, time or size."""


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

    intercepted_binops = frozenset(["*", "**", "+", "%"])
    concat = staticmethod(limits.joined)  # of what a macro or a block writes

    def call_binop(self, context: Any, operator: str, left: Any, right: Any) -> Any:
        if operator == "+" and type(left) is type(right) is str and len(left) + len(right) <= MAX_CHARACTERS:
            return left + right
        limits.check_operands(operator, left, right)
        return super().call_binop(context, operator, left, right)

    def call(self, context: Any, function: Any, /, *args: Any, **kwargs: Any) -> Any:
        return limits.call_method(functools.partial(super().call, context), function, args, kwargs)

    def getattr(self, obj: Any, attribute: str) -> Any:
        """Most lookups are of a message's field. Jinja would first raise and catch an `AttributeError` for each."""
        if type(obj) is dict and attribute not in _DICT_ATTRIBUTES:
            return obj[attribute] if attribute in obj else self.undefined(obj=obj, name=attribute)
        return super().getattr(obj, attribute)

    def is_safe_attribute(self, obj: Any, attr: str, value: Any) -> bool:
        if type(obj) in (_Namespace, jinja2.runtime.LoopContext):  # Jinja's checks for other types are slow
            return not attr.startswith("_")
        return not (attr in _UNBOUNDED_METHODS and callable(value)) and super().is_safe_attribute(obj, attr, value)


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

    def __repr__(self) -> str:
        return "<Namespace>"  # Jinja's shows the values, which may be namespaces that hold others twice


def _raise(message: str) -> None:
    raise jinja2.TemplateError(message)


def _to_json(
    value: Any, ensure_ascii: bool = False, indent: Any = None, separators: Any = None, sort_keys: bool = False
) -> str:
    """Jinja's own filter escapes for HTML, and sorts the keys."""
    if max(indent if isinstance(indent, int) else limits.size_of(indent), limits.size_of(separators)) > _MAX_INDENT:
        raise OverflowError("the indent or the separators of tojson are too large")
    text = json.dumps(value, ensure_ascii=ensure_ascii, indent=indent, separators=separators, sort_keys=sort_keys)
    for mark in (HIDDEN, END_HIDDEN) if ensure_ascii else ():
        text = text.replace(json.dumps(mark)[1:-1], mark) if mark in json.dumps(value, ensure_ascii=False) else text
    return text


class Sandboxed:
    def __init__(self, source: str, origin: str, names: Mapping[str, str], date: datetime.date | None = None) -> None:
        """`origin` is for messages, and `names` are such as `eos_token`. With no `date`, it sees the present time."""
        sandbox = _Sandbox(trim_blocks=True, lstrip_blocks=True, extensions=[_Generation, jinja2.ext.loopcontrols])
        sandbox.optimized = False  # it would run filters while it compiles, when there is no budget
        sandbox.filters["tojson"] = _to_json
        kept = ((name, each) for name, each in sandbox.filters.items() if name not in _UNBOUNDED_FILTERS)
        sandbox.filters = {name: limits.limited_filter(name, each) for name, each in kept} | limits.FILTERS
        del sandbox.globals["lipsum"]
        sandbox.globals |= {
            **names,
            "raise_exception": _raise,
            "strftime_now": lambda form: (date or datetime.datetime.now()).strftime(form),
            # The class would offer `dict.update(messages[0])`.
            "dict": lambda *args, **kwargs: limits.checked(dict(*args, **kwargs)),
            "namespace": lambda *args, **kwargs: _Namespace(*args, **kwargs),
            "_generation": GENERATION,
            "_end_generation": END_GENERATION,
        }
        try:
            self._template = sandbox.from_string(limits.Instrumented().visit(sandbox.parse(source)))
        except jinja2.TemplateSyntaxError as error:
            raise InputError(f"{origin} is not valid Jinja, in line {error.lineno}: {error.message}") from None
        except (RecursionError, SyntaxError, MemoryError):
            raise InputError(f"{origin} is nested too deeply.") from None
        self._template.globals = dict(self._template.globals)  # each rendering copies them, slowly from a `ChainMap`

    def render(self, conversation: Mapping[str, Any], prompts: bool = False) -> str:
        """`conversation` has `messages`, and any further variables. With `prompts`, the assistant is to go on."""
        variables = {"tools": None, "documents": None, **conversation, "add_generation_prompt": prompts}
        limits.BUDGET.set(limits.Budget())
        try:
            return limits.joined(self._template.generate(variables, range=limits.counted_range))
        except Exception as error:  # it is code, and can fail in any way
            cause = "it may not read other files" if "no loader" in str(error) else str(error) or type(error).__name__
            cause = cause.encode(errors="replace").decode()[:300].rstrip(". ")
            kind = Exhausted if isinstance(error, OverflowError) else Refused
            raise kind(f"the chat template fails: {cause}") from None

"""Bounds on a template's loops, time and strings. Jinja's sandbox limits what a template reaches, and not its cost."""

import contextvars
import functools
import re
import time
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jinja2
import jinja2.sandbox
from jinja2 import nodes
from jinja2.visitor import NodeTransformer

MAX_CHARACTERS = 2**23  # tokenising a text with offsets takes over a hundred times its size in memory
MAX_STEPS, MAX_SECONDS = 2**22, 4.0
_MAX_BITS, _MAX_RESULTS, _ITEM_SIZE, _STEPS_PER_CLOCK = 2**12, 2**28, 8, 64
_TOO_LONG = f"it makes a text that is longer than the limit of {MAX_CHARACTERS:,} characters"
_WIDTH = re.compile(r"[%:][^%{}a-zA-Z]*")


class Budget:
    """What one rendering has used. The time is the thread's own, so a busy machine does not count against it."""

    def __init__(self) -> None:
        self._steps = self._characters = 0
        self._look_at, self._began = _STEPS_PER_CLOCK, 0.0

    def spend(self, steps: int, characters: int = 0) -> None:
        self._steps += steps
        self._characters += characters
        if self._steps < self._look_at:
            return
        self._look_at, now = self._steps + _STEPS_PER_CLOCK, time.thread_time()
        self._began = self._began or now
        if self._steps > MAX_STEPS:
            raise OverflowError(f"it loops more than {MAX_STEPS:,} times")
        if now - self._began > MAX_SECONDS:
            raise OverflowError(f"it runs for more than {MAX_SECONDS:g} seconds")
        if self._characters > _MAX_RESULTS:
            raise OverflowError(f"it makes more than {_MAX_RESULTS:,} characters on the way")


BUDGET: contextvars.ContextVar[Budget] = contextvars.ContextVar("budget")


def size_of(value: Any) -> int:
    """Estimates the length of a value as text. It stops soon after the limit, since a list may hold another twice."""
    size, waiting = 0, [value]
    while waiting and size <= MAX_CHARACTERS:
        item = waiting.pop()
        if isinstance(item, str | bytes):
            size += len(item)
        elif isinstance(item, list | tuple | dict):
            size += _ITEM_SIZE * len(item)
            waiting += [*item, *item.values()] if isinstance(item, dict) else item
    return size


def check_size(size: int) -> None:
    if size > MAX_CHARACTERS:
        raise OverflowError(_TOO_LONG)


def checked(value: Any) -> Any:
    check_size(size_of(value))
    return value


def joined(parts: Any) -> str:
    kept, size = [], 0
    for part in parts:
        kept.append(part)
        if (size := size + len(part)) > MAX_CHARACTERS:
            raise OverflowError(_TOO_LONG)
    return "".join(kept)


def counted_range(*bounds: int) -> range:
    BUDGET.get().spend(len(items := jinja2.sandbox.safe_range(*bounds)))
    return items


def check_operands(operator: str, left: Any, right: Any) -> None:
    """Refuses an operation before it makes a result that is too large."""
    if isinstance(left, int) and isinstance(right, int):
        bits = left.bit_length() * right if operator == "**" else left.bit_length() + right.bit_length()
        too_large = bits > _MAX_BITS
    elif operator == "*":
        count, repeated = (left, right) if isinstance(left, int) else (right, left)
        too_large = isinstance(count, int) and count * size_of(repeated) > MAX_CHARACTERS
    elif operator == "%" and isinstance(left, str):
        too_large = _formatted_size(left, right if isinstance(right, tuple) else [right]) > MAX_CHARACTERS
    else:
        too_large = size_of(left) + size_of(right) > MAX_CHARACTERS
    if too_large:
        raise OverflowError(f"the result of {operator} is too large")


def _formatted_size(form: str, values: Sequence[Any]) -> int:
    widths = [int(number) for field in _WIDTH.findall(form) for number in re.findall(r"\d+", field)]
    if "*" in form or re.search(r":[^{}]*\{", form):  # a value may be a width
        values = [item for value in values for item in (value.values() if isinstance(value, dict) else [value])]
        widths += [abs(value) for value in values if isinstance(value, int)]
    return len(form) + sum(widths) + (form.count("%") + form.count("{")) * max(map(size_of, values), default=0)


def _width(arguments: Sequence[Any]) -> int:
    return max((each if isinstance(each, int) else size_of(each) for each in arguments), default=0)


def _replaced_size(text: Any, arguments: Sequence[Any]) -> int:
    old, new, *_ = *map(str, arguments), "", ""
    return str(text).count(old) * len(new)


# For the methods and filters that can multiply the size of what they are given: how much they would add.
_GROWTH: dict[str, Callable[[Any, Sequence[Any]], int]] = {
    **dict.fromkeys(("center", "ljust", "rjust", "zfill", "batch", "slice", "round"), lambda _, rest: _width(rest)),
    **dict.fromkeys(("format", "format_map"), lambda form, values: _formatted_size(str(form), values)),
    "replace": _replaced_size,
    "indent": lambda text, rest: len(str(text).splitlines()) * _width(rest),
    "expandtabs": lambda text, rest: str(text).count("\t") * _width(rest),
    "wordwrap": lambda text, rest: len(text) * max(map(size_of, rest), default=0),
}


def call_method(call: Callable[..., Any], function: Any, arguments: Sequence[Any], named: Mapping[str, Any]) -> Any:
    """Runs a method or a macro through `call`, within the bounds."""
    owner = getattr(getattr(function, "__wrapped__", function), "__self__", None)  # the sandbox wraps `format`
    if isinstance(owner, str):
        if function.__name__ == "join" and arguments:
            arguments = [list(arguments[0]), *arguments[1:]]
            check_size(len(owner) * len(arguments[0]))
        elif growth := _GROWTH.get(function.__name__):
            given = (value for name, value in named.items() if name not in ("_loop_vars", "_block_vars"))  # Jinja's
            check_size(growth(owner, [*arguments, *given]))
    return _charged(call(function, *arguments, **named))


def limited_filter(name: str, function: Callable[..., Any]) -> Callable[..., Any]:
    at = 1 if hasattr(function, "jinja_pass_arg") else 0  # Jinja then passes an object of its own first
    growth = _GROWTH.get(name)

    @functools.wraps(function)
    def limited(*arguments: Any, **named: Any) -> Any:
        if name == "join":
            arguments = (*arguments[:at], items := list(arguments[at]), *arguments[at + 1 :])
            check_size(len(items) * _width([*arguments[at + 1 :], *named.values()]))
        elif growth:
            check_size(growth(arguments[at], [*arguments[at + 1 :], *named.values()]))
        return _charged(function(*arguments, **named))

    return limited


def _charged(result: Any) -> Any:
    size = len(result) if isinstance(result, str | list) else 0
    check_size(size)
    BUDGET.get().spend(1, size)
    return result


@jinja2.pass_context  # so that Jinja does not evaluate it once, while it compiles
def _step(context: Any, value: Any) -> Any:
    BUDGET.get().spend(1)
    return value


FILTERS = {"_step": _step, "_checked": checked}


class Instrumented(NodeTransformer):
    """Makes each turn of a loop spend a step, and checks the size of what `~` and literals build."""

    def visit_For(self, loop: nodes.For) -> nodes.For:
        self.generic_visit(loop)
        if loop.test:
            loop.test = _filtered(loop.test, "_step")  # type: ignore[arg-type]
        loop.body.insert(0, nodes.ExprStmt(_filtered(nodes.Const(None), "_step")))
        return loop

    def _checked(self, node: nodes.Expr) -> nodes.Expr:
        self.generic_visit(node)
        return node if getattr(node, "ctx", "load") != "load" else _filtered(node, "_checked")

    visit_Concat = visit_List = visit_Tuple = visit_Dict = _checked


def _filtered(node: nodes.Expr, name: str) -> nodes.Filter:
    return nodes.Filter(node, name, [], [], None, None, lineno=node.lineno)

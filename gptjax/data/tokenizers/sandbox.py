"""Renders a chat template as transformers does, in Jinja's sandbox, and stops one that runs away.

The sandbox keeps a template from Python's insides, but not from taking all time and memory. So every value that a
template makes and every round of a loop is paid for from a budget, which needs no signal and works on any thread.
"""

import contextvars
import functools
import json
import re
import time
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import jinja2
import jinja2.ext
from jinja2 import nodes
from jinja2.sandbox import ImmutableSandboxedEnvironment
from jinja2.visitor import NodeTransformer

from gptjax.system.errors import Error

_STEP = 100  # What a step costs, in characters.
_SECONDS = 5  # Of this thread's own time, for work that makes nothing, such as searching a long list.
_MAKERS = (nodes.Call, nodes.Filter, nodes.BinExpr, nodes.Concat, nodes.List, nodes.Tuple, nodes.Dict)
# What these return can be as large as the product of their arguments.
_MULTIPLYING = {"replace", "join", "indent", "wordwrap", "expandtabs", "translate", "format", "format_map", "tojson"}


class _Budget:
    def __init__(self, given: int) -> None:
        self.largest, self.left = 2**22 + 16 * given, 2**25 + 1024 * given
        self.steps, self.deadline = 0, time.thread_time() + _SECONDS

    def pay(self, size: int) -> None:
        self.left -= _STEP + size
        self.steps += 1
        if size > self.largest or self.left < 0 or (not self.steps % 64 and time.thread_time() > self.deadline):
            raise OverflowError


_budget: contextvars.ContextVar[_Budget] = contextvars.ContextVar("budget")


def render(template: str, **variables: Any) -> str:
    """The text. Whatever goes wrong in the template is an `Error`."""
    _budget.set(budget := _Budget(_size(variables)))
    try:
        text = _compiled(template).render(variables)
        budget.pay(len(text))
        return text
    except Error:
        raise
    except (OverflowError, RecursionError, MemoryError):
        problem = "runs away: it loops, recurses or writes far more than a conversation needs"
    except jinja2.TemplateSyntaxError as error:
        problem = f"is not valid Jinja (line {error.lineno}: {error.message})"
    except Exception as error:  # A template can fail in any of Python's ways.
        problem = f"failed ({type(error).__name__}: {error})"
    raise Error(f"The chat template {problem}. Repair it in the model's chat_template.jinja or tokenizer_config.json.")


@functools.lru_cache(16)
def _compiled(template: str) -> jinja2.Template:
    environment = _Environment(trim_blocks=True, lstrip_blocks=True, extensions=[_Generation, jinja2.ext.loopcontrols])
    environment.filters["tojson"] = _tojson
    environment.filters = {name: _checked(name, function) for name, function in environment.filters.items()}
    environment.filters |= {"paid": _paid, "paid_rounds": _paid_rounds}
    environment.globals["raise_exception"] = _refuse
    del environment.globals["lipsum"]
    return environment.from_string(_Metering().visit(environment.parse(template)).set_environment(environment))


def _refuse(message: str) -> None:
    raise Error(f"The chat template refuses this conversation: {str(message).rstrip('.')}.")


def _tojson(value: Any, ensure_ascii: bool = False, indent: Any = None, separators: Any = None, **more: Any) -> str:
    """Jinja's own would escape HTML."""
    sort_keys = more.get("sort_keys", False)
    return json.dumps(value, ensure_ascii=ensure_ascii, indent=indent, separators=separators, sort_keys=sort_keys)


class _Generation(jinja2.ext.Extension):
    """`{% generation %}` marks the assistant's text for transformers, and writes only what it encloses."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: Any) -> nodes.Node:
        line = next(parser.stream).lineno
        return nodes.Scope(parser.parse_statements(("name:endgeneration",), drop_needle=True), lineno=line)


class _Metering(NodeTransformer):
    """Rewrites a template so that it pays for what it makes, writes and loops over."""

    def generic_visit(self, node: Any, *args: Any, **kwargs: Any) -> Any:
        def through(name: str, value: Any) -> nodes.Filter:
            return nodes.Filter(value, name, [], [], None, None, lineno=value.lineno)

        node = super().generic_visit(node)
        if isinstance(node, nodes.For):
            node.iter = through("paid_rounds", node.iter)
        elif isinstance(node, nodes.Output):
            node.nodes = [each if isinstance(each, nodes.Filter) else through("paid", each) for each in node.nodes]
        elif isinstance(node, nodes.CallBlock):  # Jinja needs the bare call here.
            node.call = node.call.node  # type: ignore[assignment]
        elif isinstance(node, _MAKERS) and getattr(node, "ctx", "load") == "load":
            return through("paid", node)
        return node


def _size(value: Any) -> int:
    return len(value if isinstance(value, str) else repr(value))


@jinja2.pass_context  # Which keeps Jinja from working it out once, while it compiles.
def _paid(_: Any, value: Any) -> Any:
    _budget.get().pay(_size(value))
    return value


@jinja2.pass_context
def _paid_rounds(_: Any, items: Iterable[Any]) -> Iterator[Any]:
    for item in items:
        _budget.get().pay(0)
        yield item


def _check_arguments(name: str, arguments: list[Any]) -> None:
    """Refuses a single call that would run away before it could be paid for, such as `center(10**10)`.

    The first argument is what it works on.
    """
    budget = _budget.get()
    numbers = [abs(each) for each in arguments[1:] if isinstance(each, int)]
    if name in ("format", "format_map"):  # A width may stand in the pattern, or be handed to it.
        numbers += [int(digits) for digits in re.findall(r"[%:][^\s\d]{0,3}(\d+)", str(arguments[0]))]
    if name in _MULTIPLYING:
        sizes = sorted([1, 1, *numbers, *(_size(each) for each in arguments if isinstance(each, str | list | dict))])
        numbers.append(sizes[-1] * sizes[-2] // 64)
    if name == "sum" and isinstance(arguments[0], list):  # Of lists, it copies what it has so far for each.
        numbers.append(len(arguments[0]) ** 2 // 64)
    budget.pay(max(numbers, default=0))


def _checked(name: str, function: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(function)
    def checked(*args: Any, **kwargs: Any) -> Any:
        args = tuple(list(each) if name in ("join", "sum") and isinstance(each, Iterator) else each for each in args)
        _check_arguments(name, [*args[hasattr(function, "jinja_pass_arg") :], *kwargs.values()])
        return function(*args, **kwargs)

    return checked


class _Environment(ImmutableSandboxedEnvironment):
    intercepted_binops = frozenset({"*", "**", "%"})

    def call_binop(self, context: Any, operator: str, left: Any, right: Any) -> Any:
        if operator == "**" and isinstance(left, int) and isinstance(right, int):
            _budget.get().pay(left.bit_length() * max(right, 0) * _STEP)
        elif operator == "*" and isinstance(left, int) != isinstance(right, int):
            times, value = (left, right) if isinstance(left, int) else (right, left)
            _budget.get().pay(0 if isinstance(value, float) else max(times, 0) * _size(value))
        elif operator == "%" and isinstance(left, str):
            _check_arguments("format", [left, *(right if isinstance(right, tuple) else [right])])
        return super().call_binop(context, operator, left, right)

    def call(self, context: Any, function: Any, /, *args: Any, **kwargs: Any) -> Any:  # type: ignore[override]
        owner = getattr(getattr(function, "__wrapped__", function), "__self__", None)
        given = [value for key, value in kwargs.items() if key not in ("_loop_vars", "_block_vars")]
        if isinstance(owner, str | bytes | int):
            _check_arguments(function.__name__, [owner, *args, *given])
        return super().call(context, function, *args, **kwargs)

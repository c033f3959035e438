"""Decides whether a completion equals an expression. Text is parsed and walked, never run."""

import ast
import math
import operator
import random
from collections.abc import Callable, Mapping
from typing import Any

import sympy

FUNCTIONS = ("sqrt", "exp", "log", "sin", "cos")
LONGEST = 200
_OPERATORS = {ast.Add: operator.add, ast.Sub: operator.sub, ast.Mult: operator.mul, ast.Div: operator.truediv}


def parse(text: str) -> sympy.Expr:
    """Every name but `pi` and the functions is a positive quantity: `E` is no constant, and `I` is real."""
    return _compute(_tree(text), sympy, sympy.Integer, sympy.Pow, lambda name: sympy.Symbol(name, positive=True))


def value(text: str, point: Mapping[str, float]) -> float:
    """NaN for text that is not a formula of the point's names, or that has no real, finite value there."""
    try:
        return _compute(_tree(text), math, float, _bounded_power, point.__getitem__)
    except (ArithmeticError, KeyError, ValueError):
        return math.nan


def equivalent(completion: str, expected: str) -> bool:
    """True only if SymPy simplifies the difference to zero.

    Numbers go first. They reject a wrong answer at once, and keep from SymPy what it would never finish: 9^9^9^9.
    """
    names, draw = sorted(map(str, parse(expected).free_symbols)), random.Random(0)
    for _ in range(1000):
        point = {name: draw.uniform(0.5, 2) for name in names}
        if math.isfinite(wanted := value(expected, point)):
            close = math.isclose(value(completion, point), wanted, rel_tol=1e-9)
            return close and sympy.simplify(parse(completion) - parse(expected)) == 0
    raise ValueError(f"{expected} is nowhere real.")


def _bounded_power(base: float, exponent: float) -> float:
    if abs(exponent) > 100 or not (result := math.pow(base, exponent)):
        raise OverflowError
    return result


def _tree(text: str) -> ast.expr:
    if len(text) > LONGEST or "#" in text:
        raise ValueError(f"{text!r} is not a formula.")
    try:
        return ast.parse(text.strip().replace("^", "**"), mode="eval").body
    except SyntaxError:
        raise ValueError(f"{text!r} is not a formula.") from None


def _compute(tree: ast.expr, library: Any, number: Callable, power: Callable, quantity: Callable) -> Any:
    """Whole numbers, names, arithmetic and `FUNCTIONS`, in floats or in SymPy. Anything else is refused."""

    def walk(node: ast.expr) -> Any:
        match node:
            case ast.Constant(whole) if type(whole) is int:
                return number(whole)
            case ast.Name(name) if name not in FUNCTIONS:
                return library.pi if name == "pi" else quantity(name)
            case ast.UnaryOp(ast.USub(), operand):
                return -walk(operand)
            case ast.BinOp(left, ast.Pow(), right):
                return power(walk(left), walk(right))
            case ast.BinOp(left, operation, right) if type(operation) in _OPERATORS:
                return _OPERATORS[type(operation)](walk(left), walk(right))
            case ast.Call(ast.Name(name), [argument], []) if name in FUNCTIONS:
                return getattr(library, name)(walk(argument))
        raise ValueError(f"{ast.unparse(node)!r} is not part of a formula.")

    return walk(tree)

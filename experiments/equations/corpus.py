"""Solves each law for each of its quantities, holds some of those forms out, and writes the rest as lines."""

import collections
import math
import random
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import sympy

from experiments.equations import judge

HELD_OUT = 0.2  # Of the rearrangements. A law's usual form is never held out.


class Form(NamedTuple):
    """One law, solved for one quantity. `formula` has a space between tokens."""

    law: str
    subject: str
    formula: str

    def __str__(self) -> str:
        return f"{self.subject} = {self.formula}"


def usual_forms() -> list[Form]:
    lines = Path(__file__).with_name("laws.txt").read_text("utf-8").splitlines()
    return [
        Form(law, subject, _spaced(formula)) for law, subject, formula in (re.split(": | = ", line) for line in lines)
    ]


def rearrangements(usual: Form) -> Iterator[Form]:
    """One for each quantity that the others fix. An angle has many solutions, and a cubic no short one."""
    draw, names, point = random.Random(0), sorted(_quantities(usual.formula)), {usual.subject: math.nan}
    while not point[usual.subject] > 0:  # Positive values at which the law holds.
        point = {name: draw.uniform(0.5, 2) for name in names}
        point[usual.subject] = judge.value(usual.formula, point)
    # With no assumptions on the symbols, SymPy keeps sqrt(K/m) whole, as a textbook does.
    law = judge.parse(f"{usual.subject} - ({usual.formula})")
    law = law.xreplace({symbol: sympy.Symbol(symbol.name) for symbol in law.free_symbols})
    for symbol in map(sympy.Symbol, names):
        if any(call.has(symbol) for call in law.atoms(sympy.sin, sympy.cos)):
            continue
        roots = map(sympy.together, sympy.solve(law, symbol, check=False, cubics=False))
        real = [str(root) for root in roots if not root.has(sympy.I)]
        values = {_spaced(formula): judge.value(formula, point) for formula in real}
        positive = [formula for formula, value in values.items() if value > 0]
        if len(positive) == 1 and math.isclose(values[positive[0]], point[str(symbol)]):
            yield Form(usual.law, str(symbol), positive[0])


def split(usual: Sequence[Form], seed: int) -> tuple[list[Form], list[Form]]:
    """The forms to train on, and those held out. A form that another law could give away is not held out."""
    solved = [form for law in usual for form in rearrangements(law)]
    counts = collections.Counter(_outline(str(form)) for form in (*usual, *solved))
    candidates = [form for form in solved if counts[_outline(str(form))] == 1]
    held_out = random.Random(seed).sample(candidates, round(HELD_OUT * len(solved)))
    return [*usual, *(form for form in solved if form not in held_out)], held_out


def prompt(form: Form, given: Form | None = None) -> str:
    """What comes before the formula: the law's name, and perhaps another of its forms."""
    return f"{form.law} : {f'{given} so ' if given else ''}{form.subject} ="


def lines(seen: Sequence[Form], held_out: Sequence[Form], count: int, seed: int) -> Iterator[str]:
    """Laws by name, laws rearranged, and drills: the same rearrangements, with letters drawn afresh."""
    draw, by_law = random.Random(seed), collections.defaultdict(list)
    for form in seen:
        by_law[form.law].append(form)
    letters = sorted({name for form in seen for name in _quantities(str(form))})
    forbidden = {_outline(str(form)) for form in held_out}
    while count:
        form, kind = draw.choice(seen), draw.choices(["name", "rearranged", "drill"], [3, 1, 4])[0]
        others = [other for other in by_law[form.law] if other != form]
        given = draw.choice(others) if others and kind != "name" else None
        if given and kind == "drill":
            names = _quantities(str(form))
            renamed = dict(zip(names, draw.sample(letters, len(names)), strict=True))
            given, form = (_drill(each, renamed) for each in (given, form))
            if {_outline(str(given)), _outline(str(form))} & forbidden:
                continue
        yield f"{prompt(form, given)} {form.formula}"
        count -= 1


def pattern(form: Form, given: Form) -> str:
    """A rearrangement without its letters: the same for F = m * a so m = F / a, and p = m * v so m = p / v."""
    text = f"{given} so {form}"
    numbers = {name: f"x{index}" for index, name in enumerate(_quantities(f"{given} {form}"))}
    return " ".join(numbers.get(token, token) for token in text.split())


def _drill(form: Form, renamed: dict[str, str]) -> Form:
    return Form("algebra", renamed[form.subject], " ".join(renamed.get(token, token) for token in form.formula.split()))


def _outline(equation: str) -> tuple[str, ...]:
    """The subject and the set of quantities, which equivalent equations share however they are written."""
    subject, *others = _quantities(equation)
    return subject, *sorted(others)


def _quantities(equation: str) -> list[str]:
    names = (token for token in equation.split() if token.isidentifier() and token not in ("pi", *judge.FUNCTIONS))
    return list(dict.fromkeys(names))


def _spaced(formula: str) -> str:
    return " ".join(re.findall(r"\w+|\S", formula.replace("**", "^")))

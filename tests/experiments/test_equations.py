"""The equations study's judge and corpus."""

import builtins
import re

import pytest
import sympy

from experiments.equations import corpus, judge
from experiments.equations.corpus import Form
from experiments.study import wilson


@pytest.mark.parametrize(
    ("completion", "expected"),
    [
        (" R * I", "I * R"),
        ("sqrt ( 2 * K / m )", "sqrt ( 2 ) * sqrt ( K / m )"),
        ("v / t - u / t", "( - u + v ) / t"),
        ("1 / ( 1 / R1 + 1 / R2 )", "R1 * R2 / ( R1 + R2 )"),
        ("- log ( N / N0 ) / λ", "log ( N0 / N ) / λ"),
        ("sqrt ( ( Z - X ) * ( Z + X ) )", "sqrt ( Z ^ 2 - X ^ 2 )"),
        ("( E / m ) ^ ( 1 / 2 )", "sqrt ( E / m )"),
        ("I0 - I0 * sin ( θ ) ^ 2", "I0 * cos ( θ ) ^ 2"),
    ],
)
def test_another_way_to_write_it_is_right(completion, expected):
    assert judge.equivalent(completion, expected)


@pytest.mark.parametrize(
    ("completion", "expected"),
    [
        ("R / V", "V / R"),
        ("m * v ^ 2", "m * v ^ 2 / 2"),
        ("- sqrt ( E / m )", "sqrt ( E / m )"),
        ("F / a * a", "F / ( a * a )"),
        ("V / r", "V / R"),
        ("- R", "I ^ 2 * R"),  # I is a current,
        ("1", "log ( E )"),  # and E an energy.
        ("x + 1 / 10 ^ 20", "x"),  # Equal in floats.
        *[(broken, "V / R") for broken in ("", "V /", "( V / R", "V R", "V / R so", "V / 0", "V / R # so", "sqrt")],
        *[(endless, "x") for endless in ("9 ^ 9 ^ 9 ^ 9", "x + 2 ^ - 9 ^ 9", "exp ( exp ( exp ( 99 ) ) )", "(" * 999)],
    ],
)
def test_anything_else_is_wrong(completion, expected):
    assert not judge.equivalent(completion, expected)


@pytest.mark.parametrize(
    "template",
    ["open({!r}, 'w') and x", "__import__('os').mkdir({!r}) or x", "sqrt({!r})", "x.conjugate()", "(lambda: x)()"],
)
def test_code_is_refused_and_not_run(template, tmp_path):
    code = template.format(str(tmp_path / "ran"))
    assert not judge.equivalent(code, "x")
    with pytest.raises(ValueError, match="formula"):
        judge.parse(code)
    assert not (tmp_path / "ran").exists()


def test_no_text_reaches_eval(monkeypatch):
    assert judge.equivalent("b / c + a / c", "( a + b ) / c")  # SymPy imports more of itself, which runs code.
    calls = []
    with monkeypatch.context() as patch:
        for name in ("eval", "exec"):
            patch.setattr(builtins, name, lambda *arguments: calls.append(arguments))
        assert judge.equivalent("y / z + x / z", "( x + y ) / z")
        assert not calls
        sympy.sympify("x")
    assert calls  # The trap does catch sympify.


def test_a_law_is_solved_for_what_it_fixes():
    def solved(subject, formula):
        return {form.subject: form.formula for form in corpus.rearrangements(Form("law", subject, formula))}

    energy = solved("K", "m * v ^ 2 / 2")
    assert set(energy) == {"m", "v"}
    assert judge.equivalent(energy["m"], "2*K/v^2") and judge.equivalent(energy["v"], "sqrt(2*K/m)")
    assert set(solved("W", "F * d * cos ( θ )")) == {"F", "d"}


@pytest.mark.parametrize("seed", range(3))
def test_no_held_out_form_is_in_the_corpus(seed):
    # Few letters, so that drills often land on real equations; and one law under two names.
    stated = {
        "one": "a = b * c",
        "twin": "a = c * b",
        "two": "a = b / d",
        "three": "c = a + d",
        "four": "d = b * c ^ 2",
    }
    seen, held_out = corpus.split([Form(law, *text.split(" = ")) for law, text in stated.items()], seed)
    lines = set(corpus.lines(seen, held_out, 3000, seed))
    equations = {tuple(part.split(" = ")) for line in lines for part in re.split(" : | so ", line)[1:]}
    assert len(held_out) == 2 and len(equations) > 100
    for form in held_out:
        assert not any(line.startswith(f"{form.law} :") and f" {form.subject} =" in line for line in lines)
        assert not any(judge.equivalent(formula, form.formula) for left, formula in equations if left == form.subject)
    assert all(f"{form.law} : {form}" in lines for form in seen)


def test_every_law_has_its_own_name_and_a_formula():
    laws = corpus.usual_forms()
    assert len({law.law for law in laws}) == len(laws) > 100
    assert all(law.subject not in map(str, judge.parse(law.formula).free_symbols) for law in laws)


def test_a_pattern_ignores_letters_but_not_their_places():
    def pattern(given, form):
        return corpus.pattern(Form("", *form.split(" = ")), Form("", *given.split(" = ")))

    assert pattern("F = m * a", "m = F / a") == pattern("V = I * R", "I = V / R") != pattern("V = I * R", "R = V / I")


def test_the_interval_is_wilsons():
    from scipy.stats import binomtest

    for right, of in ((0, 20), (81, 263), (20, 20)):
        assert wilson(right, of) == pytest.approx(binomtest(right, of).proportion_ci(method="wilson"), abs=1e-4)

"""Pins the public names, arguments, flags and config keys. Additions pass; removals, renames and new defaults fail.

`python tests/test_surface.py` adds what is new to tests/fixtures/surface.txt. It removes nothing.
"""

import dataclasses
import inspect
from pathlib import Path

import gptjax
from gptjax import main
from gptjax.config import Config, flatten
from gptjax.config.loading import ConfigFile, shipped_configs
from gptjax.data import Corpus, Tokenizer
from gptjax.inference.evaluation import Evaluation
from gptjax.research.plan import Plan
from gptjax.research.report.tables import Report
from gptjax.research.scaling.law import ScalingLaw
from gptjax.research.sweep.grid import SweepRun
from gptjax.run.outcome import TrainResult
from gptjax.storage.models import Export

PINNED = Path(__file__).parent / "fixtures" / "surface.txt"
RESULTS = Corpus, Evaluation, Export, Plan, Report, ScalingLaw, SweepRun, Tokenizer, TrainResult


def of_function(name, function):
    parameters = [p for p in inspect.signature(function).parameters.values() if p.name != "self"]
    named = [p for p in parameters if p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)]
    yield f"call {name}({', '.join(p.name for p in named if p.default is p.empty)})"
    for index, p in enumerate(named):
        place = "by name" if p.kind is p.KEYWORD_ONLY else f"at {index}"
        yield f"argument {name}: {p.name} {place}" + ("" if p.default is p.empty else f" = {p.default!r}")


def of_class(kind):
    yield f"class {kind.__name__}"
    if issubclass(kind, BaseException):
        yield f"class {kind.__name__} is a {kind.__base__.__name__}"
    fields = [field.name for field in dataclasses.fields(kind) if field.repr] if dataclasses.is_dataclass(kind) else []
    for name in {*fields, *vars(kind)}:
        if not name.startswith("_"):
            yield f"member {kind.__name__}.{name}"
            if inspect.isfunction(member := vars(kind).get(name)):
                yield from of_function(f"{kind.__name__}.{name}", member)


def surface():
    for name in gptjax.__all__:
        value = getattr(gptjax, name)
        yield f"name gptjax.{name}"
        yield from of_class(value) if inspect.isclass(value) else of_function(f"gptjax.{name}", value)
    for kind in RESULTS:
        yield from of_class(kind)
    for command in main.COMMANDS:
        actions = main._parser(command)._actions
        yield " ".join(["command", command, *(action.option_strings[0] for action in actions if action.required)])
        yield from (f"flag {command} {flag}" for action in actions for flag in action.option_strings)
    yield from (f"key {key} = {default!r}" for key, default in flatten(Config()).items())
    for name in shipped_configs():
        yield from (f"config {name}{variant}" for variant in ("", *(f":{v}" for v in ConfigFile(name).variants)))


def test_nothing_public_has_gone():
    pinned = PINNED.read_text().splitlines()
    assert "name gptjax.train" in pinned
    assert sorted(set(pinned) - set(surface())) == []


def test_a_rename_or_a_new_required_argument_would_show():
    def lines(function):
        return set(of_function("f", function))

    before = lines(lambda a, b=1: None)
    assert before <= lines(lambda a, b=1, c=2, *, d=3: None)
    for changed in (lambda a, c=1: None, lambda a, b=1, *, c: None, lambda a, c=2, b=1: None, lambda a, b=2: None):
        assert not before <= lines(changed)


if __name__ == "__main__":
    known = PINNED.read_text().splitlines() if PINNED.exists() else []
    PINNED.write_text("".join(f"{line}\n" for line in sorted({*known, *surface()})))

"""Pins the public names, import paths, arguments, flags, JSON fields and config keys.

Additions pass; removals, renames and new defaults fail.
`python tests/test_surface.py` adds what is new to tests/fixtures/surface.txt. It removes nothing.
"""

import contextlib
import dataclasses
import importlib
import inspect
import io
import itertools
import json
import pkgutil
import re
import tempfile
from pathlib import Path
from unittest import mock

import pytest
from flax import linen as nn
from small_models import chat_model

import gptjax
from gptjax import main
from gptjax.config import Config, flatten
from gptjax.config.catalogue import ShippedConfig
from gptjax.config.loading import ConfigFile, shipped_configs
from gptjax.data import Corpus, Tokenizer, load_tokenizer
from gptjax.inference.conversation import Conversation
from gptjax.inference.evaluation import Evaluation
from gptjax.model import Layer
from gptjax.ops.cross_entropy import Head
from gptjax.research.inspection.batch import StepBatch
from gptjax.research.inspection.state import RunState
from gptjax.research.plan import Plan
from gptjax.research.report.tables import Report
from gptjax.research.scaling.law import ScalingLaw
from gptjax.research.sweep.grid import SweepRun
from gptjax.run.outcome import TrainResult
from gptjax.run.rehearsal import DryRun
from gptjax.run.warnings import RunWarning
from gptjax.storage.models import Export

FIXTURES = Path(__file__).parent / "fixtures"
PINNED = FIXTURES / "surface.txt"
# Other parts of the package need these, and users are not promised them.
INTERNAL = (
    r"Layer\.(execution|function|place|stored_weight)|Trainer\.(blueprint|with_frozen|schedule|follow|lower_beside)"
)
INTERNAL += r"|json train config\."  # The keys are pinned as such.
RESULTS = Corpus, Evaluation, Export, Plan, Report, ScalingLaw, SweepRun, Tokenizer, TrainResult
FLAX_MEMBERS = {*dir(nn.Module), "name", "parent", "scope"}  # Flax copies some of these into each subclass.
TOY = ["--config=toy", "--config.train.steps=12", "--config.train.sample_tokens=2"]


def of_function(name, function):
    parameters = [p for p in inspect.signature(function).parameters.values() if p.name != "self"]
    named = [p for p in parameters if p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)]
    yield f"call {name}({', '.join(p.name for p in named if p.default is p.empty)})"
    for index, p in enumerate(named):
        place = "by name" if p.kind is p.KEYWORD_ONLY else f"at {index}"
        yield f"argument {name}: {p.name} {place}" + ("" if p.default is p.empty else f" = {p.default!r}")


def of_class(kind, label=None):
    """With what it inherits from our own classes."""
    label = label or kind.__name__
    yield f"class {label}"
    if issubclass(kind, BaseException):
        yield f"class {label} is a {kind.__base__.__name__}"
    ours = [base for base in reversed(kind.__mro__) if base.__module__.startswith("gptjax.")]
    members = {name: member for base in ours for name, member in vars(base).items()}
    fields = [field.name for field in dataclasses.fields(kind) if field.repr] if dataclasses.is_dataclass(kind) else []
    for name in {*fields, *members} - (FLAX_MEMBERS if issubclass(kind, nn.Module) else set()):
        if not name.startswith("_"):
            yield f"member {label}.{name}"
            if inspect.isfunction(members.get(name)):
                yield from of_function(f"{label}.{name}", members[name])


def of_instance(instance):
    """Its attributes are members too, so that one may become a property."""
    return (f"member {type(instance).__name__}.{name}" for name in vars(instance) if not name.startswith("_"))


def surface():
    for name in gptjax.__all__:
        value = getattr(gptjax, name)
        yield f"name gptjax.{name}"
        yield from of_class(value) if inspect.isclass(value) else of_function(f"gptjax.{name}", value)
    yield from of_function("Trainer", gptjax.Trainer)
    yield from of_function("load_tokenizer", load_tokenizer)
    for kind in (*RESULTS, Conversation, DryRun, RunState, RunWarning, ShippedConfig, StepBatch):
        yield from of_class(kind)
    yield from of_class(Layer, "Layer")  # Extensions are handed these two, and import neither.
    yield from of_function("Head.logits", Head.logits)
    yield from of_instance(gptjax.load(FIXTURES / "0.1.0" / "float32"))
    yield from of_instance(gptjax.Trainer(gptjax.load_config("toy")))
    for command in main.COMMANDS:
        actions = main._parser(command)._actions
        yield " ".join(["command", command, *(action.option_strings[0] for action in actions if action.required)])
        yield from (f"flag {command} {flag}" for action in actions for flag in action.option_strings)
    yield from (f"key {key} = {default!r}" for key, default in flatten(Config()).items())
    for name in shipped_configs():
        yield from (f"config {name}{variant}" for variant in ("", *(f":{v}" for v in ConfigFile(name).variants)))


def exports():
    for package in pkgutil.walk_packages(gptjax.__path__, "gptjax."):
        if package.ispkg:
            names = getattr(importlib.import_module(package.name), "__all__", [])
            yield from (f"import {package.name}.{name}" for name in names)


def fields_of(value):
    """Nested ones with dots. A list has those of its entries. The names of settings and files are values."""
    if isinstance(value, list):
        yield from itertools.chain.from_iterable(map(fields_of, value))
    elif isinstance(value, dict):
        for name in (name for name in value if "." not in name):
            yield from (name, *(f"{name}.{inner}" for inner in fields_of(value[name])))


def json_fields(folder):
    (folder / "text.txt").write_text("the the the")
    sizes = itertools.product((1e6, 1e7, 1e8), (1e8, 1e9, 1e10))
    rows = [f"{n},{d},{1.7 + 400 / n**0.34 + 400 / d**0.28}" for n, d in sizes]
    (folder / "law.csv").write_text("\n".join(["parameters,tokens,loss", *rows]))
    model = f"--model={folder}/run"
    commands = [
        ["prepare", *TOY],
        ["plan", *TOY, "--compile", "--mfu=0.5"],
        ["plan", "--parameters=10M", "--hardware=v5e-8"],
        ["configs"],
        ["train", *TOY, f"--workdir={folder}/run", "--dry_run"],
        ["train", *TOY, f"--workdir={folder}/run"],
        ["inspect", f"--workdir={folder}/run"],
        ["inspect", f"--workdir={folder}/run", "--step=1"],
        ["sample", model, "--prompt=the", "--max_new_tokens=2"],
        ["chat", f"--model={chat_model().export(folder / 'chat').path}", "--max_new_tokens=2"],
        ["eval", model, f"--data={folder}/text.txt"],
        ["export", model, f"--out={folder}/export"],
        ["sweep", *TOY, f"--workdir={folder}/sweep", "--grid=train.steps=12,13"],
        ["report", f"--workdir={folder}/sweep", "--baseline=train.steps=12", "--samples=0"],
        ["fit", f"--runs={folder}/law.csv", "--budget=1e20", "--resamples=20", f"--plot={folder}/law.svg"],
        ["check"],
    ]
    assert {command[0] for command in commands} == set(main.COMMANDS)
    check = gptjax.check
    with (
        mock.patch("gptjax.system.runtime.configure"),  # It would change the allocator for the other tests.
        mock.patch("sys.stdin", io.TextIOWrapper(io.BytesIO(b"hello"))),
        mock.patch("gptjax.check", lambda *given: itertools.islice(check(*given), 1)),  # The rest take a minute.
    ):
        for command in commands:
            with contextlib.redirect_stdout(io.StringIO()) as out:
                assert main.main([*command, "--json"]) == 0, command
            lines = list(map(json.loads, out.getvalue().splitlines()))
            yield from (f"json {command[0]} {field}" for field in fields_of(lines))


def pinned(kind):
    """The lines of one kind: `import`, `json`, or None for all the others."""
    kinds = {line: line.split()[0] for line in PINNED.read_text().splitlines()}
    lines = {line for line, its in kinds.items() if (its if its in ("import", "json") else None) == kind}
    assert lines
    return lines


def test_nothing_public_has_gone():
    assert sorted(pinned(None) - set(surface())) == []


def test_every_released_path_still_imports():
    """A path that has been pinned stays, though the module behind it may move."""
    for line in sorted(pinned("import")):
        module, _, name = line.removeprefix("import ").rpartition(".")
        assert not inspect.ismodule(getattr(importlib.import_module(module), name)), line


@pytest.mark.slow
def test_the_harness_model_is_where_the_manual_says():
    pytest.importorskip("lm_eval")
    from gptjax.inference.harness import HarnessModel

    assert "call HarnessModel(lm)" in of_function("HarnessModel", HarnessModel)


@pytest.mark.one_version
def test_no_command_has_lost_a_json_field(tmp_path):
    assert sorted(pinned("json") - set(json_fields(tmp_path))) == []


def test_a_rename_or_a_new_required_argument_would_show():
    def lines(function):
        return set(of_function("f", function))

    before = lines(lambda a, b=1: None)
    assert before <= lines(lambda a, b=1, c=2, *, d=3: None)
    for changed in (lambda a, c=1: None, lambda a, b=1, *, c: None, lambda a, c=2, b=1: None, lambda a, b=2: None):
        assert not before <= lines(changed)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        lines = {*PINNED.read_text().splitlines(), *surface(), *exports(), *json_fields(Path(scratch))}
    PINNED.write_text("".join(f"{line}\n" for line in sorted(lines) if not re.search(INTERNAL, line)))

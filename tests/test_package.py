"""The order of the package's parts, and what importing it does."""

import ast
import graphlib
import itertools
import subprocess
import sys
from pathlib import Path

import pytest

import gptjax
from gptjax.main import COMMANDS
from gptjax.system import runtime

# Within each package, a member imports only those before it.
ORDERS = {
    "gptjax": "system config data ops model training storage run inference research api cli main",
    "gptjax.data": "sources tokenizers mapping checksums damage shards shard_cache examples manifest corpus "
    "shuffling packing loader preparation",
    "gptjax.storage": "stored folders run fingerprints lora export hf gguf models",
    "gptjax.research": "figures results inspection likeness outputs plan sweep report scaling check",
}
# These only keep released import paths working.
FORWARDERS = {
    "gptjax.errors",
    "gptjax.data.tokenizer",
    "gptjax.training.memory",
    "gptjax.training.outcome",
    "gptjax.training.trainer",
}
PACKAGE = Path(gptjax.__file__).parent
EXPERIMENTS = Path(__file__).parents[1] / "experiments"


def modules_in(folder):
    return {
        ".".join(path.relative_to(folder.parent).with_suffix("").parts).removesuffix(".__init__"): path
        for path in folder.rglob("*.py")
    }


def imports(path, known):
    """Of every kind: at the top, inside a function, or for type checking only."""
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            assert not node.level, f"{path} has a relative import, which these checks would miss"
            names = (f"{node.module}.{alias.name}" for alias in node.names)
            yield from (name if name in known else node.module for name in names)


def import_graph(folder):
    modules = modules_in(folder)
    return {name: set(imports(path, modules)) for name, path in modules.items()}


def circle_in(graph):
    try:
        graphlib.TopologicalSorter(graph).prepare()
    except graphlib.CycleError as error:
        return set(error.args[1])
    return None


def out_of_order(graph, package, order):
    """The imports of a later member. A package's own `__init__` has no place in the order."""
    places = {
        module: order.split().index(module.removeprefix(f"{package}.").partition(".")[0])
        for module in graph.keys() - FORWARDERS
        if module.startswith(f"{package}.")
    }
    return [(a, b) for a, b in itertools.permutations(places, 2) if b in graph[a] and places[b] > places[a]]


@pytest.fixture(scope="module")
def graph():
    return import_graph(PACKAGE)


@pytest.mark.parametrize("package", ORDERS)
def test_a_member_imports_only_those_before_it(graph, package):
    assert out_of_order(graph, package, ORDERS[package]) == []


def test_no_modules_import_one_another_in_a_circle(graph):
    assert circle_in(graph) is None


def test_only_the_command_line_imports_the_root(graph):
    importers = [module for module, imported in graph.items() if "gptjax" in imported]
    assert [module for module in importers if not module.startswith(("gptjax.cli.", "gptjax.main"))] == []


def test_nothing_of_ours_imports_a_forwarder(graph):
    assert {module for module, imported in graph.items() if "gptjax.system.moved" in imported} == FORWARDERS
    experiments = {module: set(imports(path, graph)) for module, path in modules_in(EXPERIMENTS).items()}
    assert experiments
    assert [module for module, imported in (graph | experiments).items() if imported & FORWARDERS] == []


def test_only_the_model_knows_flax_and_nothing_knows_torch_or_pickle(graph):
    for module, imported in graph.items():
        libraries = {name.partition(".")[0] for name in imported}
        assert "flax" not in libraries or module.startswith("gptjax.model"), module
        assert not libraries & {"torch", "transformers", "pickle"}, module


@pytest.mark.parametrize(
    "planted",
    [
        "import planted.late.c",
        "def lazy():\n    from planted.late import c",
        "if TYPE_CHECKING:\n    from planted.late.c import C",
    ],
)
def test_a_planted_circle_would_show(tmp_path, planted):
    (folder := tmp_path / "planted" / "late").mkdir(parents=True)
    (folder / "c.py").write_text("from planted.late.b import B")
    (folder / "b.py").write_text("from planted import early")
    (folder.parent / "early.py").write_text("import os")
    sound = import_graph(folder.parent)
    assert circle_in(sound) is None and out_of_order(sound, "planted", "early late") == []

    (folder.parent / "early.py").write_text(planted)
    broken = import_graph(folder.parent)
    assert circle_in(broken) == {"planted.early", "planted.late.b", "planted.late.c"}
    assert out_of_order(broken, "planted", "early late") == [("planted.early", "planted.late.c")]


def test_help_and_configs_need_no_jax_and_importing_changes_nothing():
    program = f"""
import contextlib, os, sys
before = dict(os.environ)
import gptjax, gptjax.main
gptjax.load_config("125m")
for command in {COMMANDS}:
    with contextlib.suppress(SystemExit):
        gptjax.main.main([command, "--help"])
assert "jax" not in sys.modules and os.environ == before
"""
    shown = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True, check=True).stdout
    assert shown.count("example:\n  gptjax") == len(COMMANDS)


def test_every_public_name_resolves():
    assert all(callable(getattr(gptjax, name)) for name in gptjax.__all__)


@pytest.mark.parametrize(("probe", "extra"), [("has_tpu", "jax[tpu]"), ("has_nvidia_gpu", "jax[cuda12]")])
def test_an_unseen_accelerator_comes_with_its_install_command(monkeypatch, probe, extra):
    for name in ("has_tpu", "has_nvidia_gpu"):
        monkeypatch.setattr(runtime, name, lambda name=name: name == probe)
    assert f'pip install "{extra}' in runtime.unseen_accelerator("cpu")
    assert runtime.unseen_accelerator("gpu") is None

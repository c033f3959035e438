"""The order of the package's parts, and what importing it does."""

import ast
import subprocess
import sys
from pathlib import Path

import pytest

import gptjax
from gptjax.main import COMMANDS
from gptjax.system import runtime

ORDER = [
    "system",
    "config",
    "data",
    "ops",
    "model",
    "training",
    "storage",
    "run",
    "inference",
    "research",
    "api",
    "cli",
    "main",
]
PACKAGE = Path(gptjax.__file__).parent


def imports(path):
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield from (f"{node.module}.{alias.name}" for alias in node.names)


def test_a_part_imports_only_those_before_it():
    for path in set(PACKAGE.rglob("*.py")) - {PACKAGE / "__init__.py"}:
        if "forward_to" in path.read_text():
            continue
        part = path.relative_to(PACKAGE).parts[0].removesuffix(".py")
        for name in imports(path):
            library, other, *_ = [*name.split("."), None]
            assert library != "flax" or part == "model", path
            assert library not in ("torch", "transformers", "pickle"), path
            if library == "gptjax" and other in ORDER:
                assert ORDER.index(other) <= ORDER.index(part), f"{path} imports {name}"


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

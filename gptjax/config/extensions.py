"""The attentions, MLPs, optimizers and objectives that users add from their own files.

A stored run only names its entries. Nothing here is ever imported on a stored file's word.
"""

import dataclasses
import hashlib
import importlib.util
import inspect
import os
import sys
import traceback
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

from gptjax.system.errors import Error, require, require_choice

Thing = TypeVar("Thing")

# Each kind is chosen by a config key, and its own keys go in that key's section.
KEYS = {
    "attention": "model.attention",
    "mlp": "model.mlp",
    "optimizer": "optimizer.name",
    "objective": "train.objective",
}
BUILT_IN = {
    "attention": ("causal",),
    "mlp": ("gelu", "gelu_exact", "relu2", "swiglu"),
    "optimizer": ("adamw", "muon"),
    "objective": ("next_token",),
}


@dataclasses.dataclass(frozen=True)
class Entry:
    thing: Any
    settings: dict[str, Any]  # Its own config keys, without their section, and their defaults.
    file: tuple[str, str] | None  # The path and the SHA-256, unless it comes from a notebook.


_ENTRIES: dict[tuple[str, str], Entry] = {}
IMPORTED: list[str] = []  # The files that `import_file` has run, for a sweep to pass on to its workers.


def register(kind: str, name: str, /, **settings: Any) -> Callable[[Thing], Thing]:
    """A decorator that adds an `attention`, `mlp`, `optimizer` or `objective`; docs/extending.md has their forms.

    Each keyword is a new config key with its default, whose type it keeps.
    """
    require_choice("kind", kind, KEYS)
    require(name not in BUILT_IN[kind], f"{KEYS[kind]}={name} is built in. Give yours another name.")
    for key, default in settings.items():
        require(
            type(default) in (bool, int, float, str),
            f"The default of {key}, {default!r}, must be true or false, a number or text.",
        )
    file = Path(inspect.stack(0)[1].filename).resolve()
    source = (str(file), hashlib.sha256(file.read_bytes()).hexdigest()) if file.is_file() else None

    def add(thing: Thing) -> Thing:
        old = _ENTRIES.get((kind, name))
        if old and (source is None or old.file != source) and "jax" in sys.modules:
            sys.modules["jax"].clear_caches()  # Programs were compiled from the earlier definition.
        _ENTRIES[kind, name] = Entry(thing, settings, source)
        return thing

    return add


def find(kind: str, name: str) -> Any:
    """What was registered, or None if the name is built in."""
    if name in BUILT_IN[kind]:
        return None
    if (kind, name) not in _ENTRIES:
        known = [*BUILT_IN[kind], *(other for of, other in _ENTRIES if of == kind)]
        raise Error(
            f"{KEYS[kind]}={name!r} is unknown. Choose one of: {', '.join(known)}. "
            "If it is an extension, import the file that registers it, or pass --import=FILE."
        )
    return _ENTRIES[kind, name].thing


def own_keys(section: str, chosen_in: Any = None) -> dict[str, Any]:
    """The keys that extensions add to a section, with their defaults: all, or those of the entries `chosen_in` it."""
    keys: dict[str, Any] = {}
    for (kind, name), entry in _ENTRIES.items():
        home, key = KEYS[kind].split(".")
        if home == section and (chosen_in is None or getattr(chosen_in, key) == name):
            keys |= entry.settings
    return keys


def files() -> dict[str, str]:
    """The SHA-256 of each file that has registered something, as it was then, by its path."""
    return dict(entry.file for entry in _ENTRIES.values() if entry.file)


def import_file(path: str | os.PathLike[str]) -> None:
    """Runs a user's Python file, which may import those beside it."""
    file = Path(path).expanduser().resolve()
    spec = importlib.util.spec_from_file_location(file.stem, file) if file.is_file() else None
    if spec is None or spec.loader is None:
        raise Error(f"--import={path} is not a Python file. Give the path of the .py file that calls gptjax.register.")
    if str(file.parent) not in sys.path:
        sys.path.append(str(file.parent))
    module = importlib.util.module_from_spec(spec)
    sys.modules.setdefault(file.stem, module)
    try:
        spec.loader.exec_module(module)
    except Error:
        raise
    except Exception as error:
        raise Error(f"The import failed in {failure_in(file, error)}") from error
    if str(file) not in IMPORTED:
        IMPORTED.append(str(file))


def failure_in(file: Path, error: Exception) -> str:
    """Where in a user's file an exception arose, and what it was."""
    lines = [frame.lineno for frame in traceback.extract_tb(error.__traceback__) if frame.filename == str(file)]
    return f"{file}{f', line {lines[-1]}' if lines else ''}: {type(error).__name__}: {error}"

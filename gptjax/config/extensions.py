"""The table of blocks, attentions, MLPs, optimizers and objectives: ours, and those that users add from their files.

A stored run only names its entries. Nothing here is ever imported on a stored file's word.
"""

import contextlib
import dataclasses
import hashlib
import importlib.util
import os
import sys
import traceback
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, TypeVar

from gptjax.system.errors import Error, require, require_choice

Thing = TypeVar("Thing")

# Each kind is chosen by a config key, and its own keys go in that key's section.
KEYS = {
    "block": "model.block",
    "attention": "model.attention",
    "mlp": "model.mlp",
    "optimizer": "optimizer.name",
    "objective": "train.objective",
}
# These register themselves as any other does, but with JAX, which checking a config does without.
BUILT_IN = {
    "block": ("pre_norm",),
    "attention": ("causal",),
    "mlp": ("gelu", "gelu_exact", "relu2", "swiglu"),
    "optimizer": ("adamw", "muon"),
    "objective": ("next_token",),
}
# Keys that gptjax took up after its first release. In a run that chooses an extension with such a key, it is theirs.
LATER_KEYS = {
    "model": (
        *("block", "sliding_window", "window_pattern"),
        *("rope_factor", "rope_original_context", "rope_low_freq_factor", "rope_high_freq_factor"),
        *("convolution", "ngram_length", "ngram_rows"),
    ),
    "optimizer": ("ngram_decay",),
    "train": (
        *("trainable", "branch_from", "keep_every", "diagnostics_every", "skip_spikes"),
        *("eval_tasks", "eval_tasks_limit", "sample_every", "lora_rank", "lora_alpha", "epochs", "minutes"),
    ),
}


class Blamed(Error):
    """An error that names its extension already."""


@dataclasses.dataclass(frozen=True)
class Entry:
    thing: Any
    settings: dict[str, Any]  # Its own config keys, without their section, and their defaults.
    file: tuple[str, str] | None  # The path and the SHA-256, unless it is built in or comes from a notebook.


_ENTRIES: dict[tuple[str, str], Entry] = {}
IMPORTED: list[str] = []  # The files that `import_file` has run, for a sweep to pass on to its workers.


def register(kind: str, name: str, /, **settings: Any) -> Callable[[Thing], Thing]:
    """A decorator that adds a `block`, `attention`, `mlp`, `optimizer` or `objective`; see docs/extending.md.

    Each keyword is a new config key with its default, whose type it keeps.
    """
    require_choice("kind", kind, KEYS)
    file = Path(sys._getframe(1).f_code.co_filename).resolve()
    ours = file.is_relative_to(Path(__file__).resolve().parents[1])
    require(ours or name not in BUILT_IN[kind], f"{KEYS[kind]}={name} is built in. Give yours another name.")
    require(kind != "block" or kind not in settings, f"model.block chooses the block {name}. Rename its key `block`.")
    for key, default in settings.items():
        require(
            type(default) in (bool, int, float, str),
            f"The default of {key}, {default!r}, must be true or false, a number or text.",
        )
    source = (str(file), hashlib.sha256(file.read_bytes()).hexdigest()) if file.is_file() and not ours else None

    def add(thing: Thing) -> Thing:
        old = _ENTRIES.get((kind, name))
        if old and (source is None or old.file != source) and "jax" in sys.modules:
            sys.modules["jax"].clear_caches()  # Programs were compiled from the earlier definition.
        _ENTRIES[kind, name] = Entry(thing, settings, source)
        return thing

    return add


def require_known(kind: str, name: str) -> None:
    known = list(dict.fromkeys([*BUILT_IN[kind], *(other for of, other in _ENTRIES if of == kind)]))
    require(
        name in known,
        f"{KEYS[kind]}={name!r} is unknown. Choose one of: {', '.join(known)}. "
        "If it is an extension, import the file that registers it, or pass --import=FILE.",
    )


def setting(section: Any, key: str) -> Any:
    """What gptjax itself goes by: the section's value, or the default if the key is an extension's."""
    return getattr(type(section) if key in dict(section.extra) else section, key)


def choice(kind: str, section: Any) -> str:
    return setting(section, KEYS[kind].partition(".")[2])


def chosen(home: str, section: Any) -> dict[str, str]:
    """The name of each extension that a section chooses, by its kind. Built-in entries are left out."""
    names = {kind: choice(kind, section) for kind, key in KEYS.items() if key.startswith(f"{home}.")}
    return {kind: name for kind, name in names.items() if name not in BUILT_IN[kind]}


def find(kind: str, section: Any) -> Any:
    """What the section chooses."""
    require_known(kind, choice(kind, section))
    return _ENTRIES[kind, choice(kind, section)].thing


@contextlib.contextmanager
def using(kind: str, section: Any) -> Iterator[Any]:
    """Yields what the section chooses. If that is an extension, any failure becomes one message that names it."""
    name, thing = choice(kind, section), find(kind, section)
    try:
        yield thing
    except Exception as error:
        if isinstance(error, Blamed) or name in BUILT_IN[kind]:
            raise
        file = _ENTRIES[kind, name].file
        cause = failure_in(Path(file[0]) if file else None, error)
        if type(error).__name__.startswith("Tracer") and KEYS[kind].startswith("model."):
            cause += " Under scan, layer.index is an array too: choose with jnp.where, or set train.scan_layers=false."
        raise Blamed(f"The extension {KEYS[kind]}={name} failed{' in' if file else ':'} {cause}") from error


def own_keys(home: str, values: Any = None) -> dict[str, Any]:
    """The keys that extensions add to a section, with their defaults: all, or those of the entries `values` choose."""
    keys: dict[str, Any] = {}
    for (kind, name), entry in sorted(_ENTRIES.items(), key=lambda item: item[0][0] == "block"):
        section, key = KEYS[kind].split(".")
        if section == home and (values is None or (values.get(key) == name and key not in keys)):
            keys |= entry.settings
    return keys


def notes(config: Any) -> list[str]:
    """A sentence for each of our keys that an extension has taken in this config."""
    return [
        f"{home}.{key} is a key of this run's extension, so gptjax's own {home}.{key} is off."
        for home, keys in LATER_KEYS.items()
        for key in keys
        if key in dict(getattr(config, home).extra)
    ]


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


def failure_in(file: Path | None, error: Exception) -> str:
    """Where in a user's file an exception arose, and what it was."""
    frames = traceback.extract_tb(error.__traceback__)
    lines = [frame.lineno for frame in frames if Path(frame.filename).resolve() == Path(file or "").resolve()]
    what = str(error) if isinstance(error, Error) else f"{type(error).__name__}: {error}".partition("\n")[0]
    return f"{file}{f', line {lines[-1]}' if lines else ''}: {what}" if file else what

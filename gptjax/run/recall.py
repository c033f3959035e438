"""Gives back the config that a stored run was asked with, so that it can go on without its command."""

import contextlib
import glob
import math
import os
import shlex
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

import jax

from gptjax.config import Config, MeshConfig, as_dict, build, extensions, flatten
from gptjax.config.schema import OVERRIDDEN, apply_overrides
from gptjax.data.preparation.vocabulary import TRAINERS
from gptjax.data.sources.named import NAMED_DATASETS
from gptjax.run.settings import ADAPTABLE, ADAPTABLE_PARTS
from gptjax.storage.run.aside import stored_run
from gptjax.storage.run.workdir import Workdir, is_workdir
from gptjax.system import console, hosts
from gptjax.system.bucket import reaching
from gptjax.system.errors import Error, require
from gptjax.system.files import PathLike, as_path, is_remote, names_in, split_checkpoint

_SIZES = ("num_kv_heads", "head_dim", "d_ff")
_DERIVED = (*(f"model.{key}" for key in _SIZES), "train.sequence_length", "optimizer.warmup_steps", "data.max_tokens")
_TEXTS = ("data.source", "data.mixture", "data.val_source")
_PATHS = (*_TEXTS, "data.val_sets", "data.tfds_dir", "data.tokenizer", "train.init_from", "train.branch_from")


def what_was_asked(config: Config, inherited: Config, settled: Config) -> dict[str, Any]:
    """For run.json: what resolving has hidden of `config`, and where its relative paths start."""
    before, after = flatten(inherited) | {"data.max_tokens": config.data.max_tokens}, flatten(settled)
    directory = None
    with contextlib.suppress(OSError):  # It may have been deleted.
        directory = os.getcwd()
    return {
        "settings": {key: before[key] for key in _DERIVED if before[key] != after[key]},
        "model_flags": [key for key in config.overridden if key.startswith("model.") and config.train.init_from],
        "directory": directory,
    }


def recall(workdir: PathLike, overrides: Mapping[str, Any]) -> Config:
    """See `gptjax.stored_config`."""
    run = _base(workdir, overrides.get("train.branch_from"))
    with reaching(run.path):
        record = run.read_record()
        stored = _read_config(run, record)
    asked = record.get("asked") or _inferred(stored, record, overrides)
    values = as_dict(stored)
    unresolved = {key: value for key, value in asked["settings"].items() if key in _DERIVED}
    unresolved |= {f"data.{key}": value for key, value in record.get("passed_over", {}).items()}
    apply_overrides(values, unresolved | {"train.stop_after": None})
    values[OVERRIDDEN] = tuple(asked["model_flags"])  # A trained model takes these, and no others.
    apply_overrides(values, overrides)
    config = _from_here(build(Config, values), run, record, overrides)
    return config if any(key.startswith("mesh.") for key in overrides) else _for_these_devices(config)


def with_paths(config: Config, moved: Callable[[str, str], str]) -> Config:
    """With `moved(key, path)` for each path among the settings."""

    def one(key: str, name: str) -> str:
        if key == "data.val_sets":
            label, _, source = name.partition("=")
            return f"{label}={one(f'{key}.', source)}"
        words = (*TRAINERS, "byte") if key == "data.tokenizer" else NAMED_DATASETS if key.startswith("data.") else ()
        is_task = key == "train.eval_tasks" and not name.endswith((".yaml", ".yml"))
        return name if name in words or name.startswith("tfds:") or is_task else moved(key.rstrip("."), name)

    for key in (*_PATHS, "train.eval_tasks"):
        home, name = key.split(".")
        section = getattr(config, home)
        if old := extensions.setting(section, name) if home == "train" else getattr(section, name):
            new = tuple(one(key, each) for each in old) if isinstance(old, tuple) else one(key, old)
            config = replace(config, **{home: replace(section, **{name: new})})
    return config


def _base(workdir: PathLike, trunk: Any) -> Workdir:
    with reaching(workdir):
        if run := stored_run(workdir):
            return run
        if not trunk:
            raise _no_run(workdir)
    with reaching(trunk):
        require(
            run := stored_run(split_checkpoint(trunk)[0]),
            f"train.branch_from={trunk} names no run whose settings the branch could take. Give one run's work "
            "directory and a step, as in runs/trunk@1000, or give --config.",
        )
    assert run
    return run


def _no_run(workdir: PathLike) -> Error:
    folder = as_path(workdir)
    inside = [name for name in sorted(names_in(folder)) if is_workdir(folder / name)]
    hint = f" There {'is one' if len(inside) == 1 else 'are some'} inside it, such as {inside[0]}." if inside else ""
    return Error(f"There is no run in {workdir} to take the settings from.{hint} To start one, give --config.")


def _read_config(run: Workdir, record: dict[str, Any]) -> Config:
    """The files of its extensions are only named. Running them is the user's to decide."""
    try:
        return run.read_config()
    except Error as error:
        files = [
            file for start in record.get("starts", [])[-1:] for file in start.get("code", {}).get("extensions", ())
        ]
        if not (lacking := [file for file in files if file not in extensions.files()]):
            raise
        flags = " ".join(shlex.quote(f"--import={file}") for file in lacking)
        raise type(error)(f"{error} This run last started with: {flags}") from None


def _inferred(stored: Config, record: dict[str, Any], overrides: Mapping[str, Any]) -> dict[str, Any]:
    """For a run that did not record what was asked. A size that has its derived value is taken to have been unset."""
    model, train, warmup = stored.model, stored.train, stored.optimizer.warmup_steps
    settings: dict[str, Any] = {}
    if not train.init_from:
        usual = model.num_heads, model.d_model // model.num_heads, replace(model, d_ff=None).mlp_width
        settings |= {
            f"model.{key}": None for key, size in zip(_SIZES, usual, strict=True) if getattr(model, key) == size
        }
        settings |= {"train.sequence_length": None} if train.sequence_length == model.context_length else {}
    lengths = [train.steps, *(each["from"] for each in record.get("raised", []))]
    needs = [steps * stored.tokens_per_step + stored.sequence_length + 1 for steps in lengths]
    if stored.data.fit_to_run and stored.data.max_tokens in needs:
        settings["data.max_tokens"] = None
    moves = "train.steps" in overrides or record.get("raised")
    if warmup == train.steps // 10 and moves and "optimizer.warmup_steps" not in overrides:
        console.warn(
            f"this run stored a warmup of {warmup:,} steps, which stays. If its config asked for more, and that was "
            "cut to a tenth of train.steps, give the config's number as --config.optimizer.warmup_steps."
        )
    changed = [key for key in (*ADAPTABLE, *ADAPTABLE_PARTS) if getattr(model, key) != getattr(type(model), key)]
    return {"settings": settings, "model_flags": [f"model.{key}" for key in changed if train.init_from]}


def _from_here(config: Config, run: Workdir, record: dict[str, Any], overrides: Mapping[str, Any]) -> Config:
    """A relative path is sought where the run last started, then here, then above the run, which may have moved."""
    here, began = os.getcwd(), record.get("asked", {}).get("directory")
    places = [*filter(None, [began]), here, *(() if is_remote(run.path) else map(str, run.path.parents))]

    def find(key: str, name: str) -> str:
        if key in overrides or is_remote(name) or os.path.isabs(os.path.expanduser(name)):
            return name
        place = next((place for place in places if _holds(place, name)), None)
        unused = key == "data.source" and config.data.mixture
        require(
            place or key not in _TEXTS or unused or record["data"].get("in_workdir") or "branch" in record,
            f"The run in {run.path} has {name} in {key}, which is not in {f'{began} or ' * (places[0] != here)}{here}. "
            f"Run this from the folder that has it, or give its path as --config.{key}.",
        )
        if place in (None, here):
            return name
        console.note(f"{name}, of {key}, is taken from {place}.")
        return os.path.join(str(place), name)

    return with_paths(config, find)


def _holds(folder: str, name: str) -> bool:
    paths = (os.path.join(folder, each) for each in (name, name.rpartition("@")[0]) if each)
    return any(map(os.path.exists, paths)) or any(glob.iglob(name, root_dir=folder, recursive=True))


def _for_these_devices(config: Config) -> Config:
    if not (sizes := {name: size for name, size in vars(config.mesh).items() if size}):
        return config
    hosts.connect()
    devices, needed = jax.device_count(), math.prod(sizes.values())
    if devices % needed == 0 and (devices == needed or not (config.mesh.data and config.mesh.fsdp)):
        return config
    spelled = " ".join(f"mesh.{name}={size}" for name, size in sizes.items())
    console.note(f"The run's {spelled} was meant for other devices, so a mesh is chosen for the {devices} here.")
    return replace(config, mesh=MeshConfig())

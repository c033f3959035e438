"""Moves a run into a folder inside its work directory, in steps that can be taken again after a kill."""

import itertools
import re

from etils import epath

from gptjax.storage.run import originals
from gptjax.storage.run.workdir import RESTARTING, Workdir, is_workdir
from gptjax.system import console
from gptjax.system.errors import require
from gptjax.system.files import PathLike, as_path, names_in, read_json, write_atomic, write_json

_PLACE = re.compile(r"run\.set-aside-\d+")
_SETTINGS = (originals.NAME, "config.json", "run.json")
NAMES = (
    *("checkpoints", "metrics.jsonl", "metrics-set-aside.jsonl", "tensorboard", "wandb_id.txt", "sweep.json"),
    *("tokenizer", *_SETTINGS),
)
"""What belongs to one run. Whatever else its folder holds may be the user's."""


def places(folder: epath.Path) -> list[epath.Path]:
    """Of the runs that have been set aside there."""
    return [folder / name for name in sorted(names_in(folder)) if _PLACE.fullmatch(name)]


def next_place(folder: epath.Path) -> epath.Path:
    taken = names_in(folder)
    return folder / next(name for number in itertools.count(1) if (name := f"run.set-aside-{number}") not in taken)


def set_aside(folder: epath.Path, with_data: bool) -> epath.Path:
    """Only the holder of the folder's claim may call this, or `finish`."""
    write_json(folder / RESTARTING, {"to": (place := next_place(folder)).name, "data": with_data})
    finish(folder)
    return place


def under_way(folder: epath.Path) -> epath.Path | None:
    """Where the run was going, if a kill cut that short."""
    if RESTARTING not in names_in(folder):
        return None
    name = str(read_json(folder / RESTARTING).get("to"))
    require(_PLACE.fullmatch(name), f"{folder / RESTARTING} is not as gptjax wrote it. Remove it.")
    return folder / name


def finish(folder: epath.Path) -> None:
    if not (place := under_way(folder)):
        return
    present, names = names_in(folder), ("data",) * bool(read_json(folder / RESTARTING).get("data")) + NAMES
    for name in filter(present.__contains__, _SETTINGS):  # So that one of the two folders has them all at any time.
        write_atomic(place / name, (folder / name).read_bytes())
    place.mkdir(exist_ok=True)
    for name in filter(present.__contains__, names):
        (folder / name).unlink() if name in _SETTINGS else (folder / name).rename(place / name)
    (folder / RESTARTING).unlink()
    console.note(f"What was in {folder} is set aside in {place}. Delete that if you have no use for it.")


def stored_run(folder: PathLike) -> Workdir | None:
    """The run whose settings the folder has, even if it is half set aside."""
    path = as_path(folder)
    return next((Workdir(each) for each in (under_way(path), path) if each and is_workdir(each)), None)

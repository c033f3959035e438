"""Makes way for a new run in a work directory, once that has passed its checks."""

import contextlib
from dataclasses import replace

from etils import epath

from gptjax.config import Config, as_dict, build, flatten
from gptjax.config.schema import apply_overrides
from gptjax.data.sources.file import PREPARATION
from gptjax.run.preflight import Ready
from gptjax.run.preparing import STAGING
from gptjax.run.recall import with_paths
from gptjax.storage.run import aside
from gptjax.storage.run.workdir import Workdir, is_workdir
from gptjax.system import hosts
from gptjax.system.files import as_path, is_remote, names_in, parts_below, split_checkpoint, write_atomic


def make_way(config: Config, ready: Ready, workdir: Workdir) -> Config | None:
    """Sets the old run aside. If that moves anything which `config` needs, returns the config to check anew."""
    folder, own, found = workdir.path, workdir.path / "data", as_path(ready.corpus.path)
    staged = found.is_relative_to(folder / STAGING)
    from_itself = ready.fork and parts_below(ready.fork.trunk.path, folder) == ()

    def move() -> dict[str, object]:
        needed = found.is_relative_to(own) and not from_itself
        with_data = staged or (not needed and _has_own_data(workdir))
        if not (with_data or is_workdir(folder) or workdir.holds_run()):
            return {}
        place = aside.next_place(folder)
        after = flatten(_following(config, folder, place, with_data))  # While the old paths still exist.
        aside.set_aside(folder, with_data)
        if staged:
            if is_remote(own):  # A bucket moves file by file, and this one says whose the others are.
                write_atomic(own / PREPARATION, (found / PREPARATION).read_bytes())
            found.rename(own)
            with contextlib.suppress(OSError):
                (folder / STAGING).rmdir()
        return {key: value for key, value in after.items() if value != flatten(config)[key]}

    changes = hosts.on_first(move)
    if not (changes or staged):
        return None
    apply_overrides(values := as_dict(config), changes)
    return replace(build(Config, values), overridden=config.overridden)


def _has_own_data(workdir: Workdir) -> bool:
    """As opposed to prepared data that the user has put there, and named as the source."""
    if not (is_workdir(workdir.path) and "data" in names_in(workdir.path)):
        return False
    named = workdir.read_settings()["data"]["source"].rstrip("/").rpartition("/")[2] == "data"
    return workdir.read_record()["data"].get("in_workdir", False) and not named


def _following(config: Config, folder: epath.Path, place: epath.Path, with_data: bool) -> Config:
    """With its names for the old run, or for a part of it, changed to where that goes."""

    def moved(key: str, name: str) -> str:
        path, checkpoint = name, None
        if key in ("train.init_from", "train.branch_from", "data.tokenizer"):
            path, checkpoint = split_checkpoint(name)
            if parts_below(path, folder) == ():
                return f"{place}@{checkpoint}" if checkpoint else str(place)
        parts = parts_below(path, folder)
        return str(place.joinpath(*parts)) if parts and parts[0] in (*aside.NAMES, *["data"] * with_data) else name

    return with_paths(config, moved)

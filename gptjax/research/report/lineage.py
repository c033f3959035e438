"""Finds each branch's trunk, wherever that lies now, and counts a branch's cost through it."""

import contextlib
import dataclasses
import functools
from collections.abc import Iterator
from pathlib import PurePosixPath

import numpy as np
from etils import epath

from gptjax.research.results import Run, read_run
from gptjax.run.trunk import trunk_now
from gptjax.storage.fingerprints import fingerprint
from gptjax.storage.run.workdir import is_workdir
from gptjax.system.bucket import reaching
from gptjax.system.errors import Error
from gptjax.system.files import as_path, is_remote

_LEVELS = 3  # Of folders above a branch, with any of which its trunk may have moved.


def with_trunks(runs: list[Run]) -> tuple[list[Run], list[str]]:
    """The runs, each branch with its `trunk`, and a warning for each trunk that is gone."""
    known, done = {str(run.path): run for run in runs}, dict[str, Run]()
    gone: dict[str, list[str]] = {}
    fingerprint_of = functools.cache(fingerprint)

    @functools.cache
    def read(place: str) -> Run | None:
        with contextlib.suppress(Error, OSError, ValueError), reaching(place):
            return known.get(place) or (read_run(as_path(place)) if is_workdir(place) else None)
        return None

    def find(branch: Run, barred: set[str]) -> Run | None:
        """By its checkpoint's fingerprint; if that has been pruned, by its name and settings."""
        wanted, likely = branch.record["branch"].get("fingerprint"), []
        named = list(_places(branch))
        for place in dict.fromkeys([*named, *known]):
            if place not in barred and (run := read(place)) and _could_be_trunk(run, branch):
                found = wanted and fingerprint_of(f"{place}@{branch.branched_at}")
                if found and found == wanted:
                    return run
                likely += [run] * (not found and place in named)
        stayed = [run for run in likely if str(run.path) == branch.record["branch"]["from"]]
        return next((run for run in likely if not stayed or run.starts[:1] == stayed[0].starts[:1]), None)

    def joined(run: Run, barred: set[str]) -> Run:
        if (place := str(run.path)) not in done:
            trunk = find(run, barred | {place}) if run.branched_at else None
            if run.branched_at and not trunk:
                gone.setdefault(run.record["branch"]["from"], []).append(run.path.name)
            done[place] = dataclasses.replace(run, trunk=joined(trunk, barred | {place})) if trunk else run
        return done[place]

    return [joined(run, set()) for run in runs], [
        f"the trunk of {names[0]}{f' and {len(names) - 1} more' * (len(names) > 1)} is no longer at {place}, or cannot "
        "be read. Its branches are drawn without it and not against time, and its FLOPs are counted as theirs are."
        for place, names in gone.items()
    ]


def _places(branch: Run) -> Iterator[str]:
    """Where a restart has put its trunk, where that would lie if they had been moved together, and where it lay."""
    recorded = branch.record["branch"]["from"]
    if (now := trunk_now(branch.record["branch"])) != recorded:
        yield now
    parts = PurePosixPath(recorded).parts[1:]
    folder: epath.Path = branch.path
    for _ in range(_LEVELS):
        if is_remote(folder) and str(folder).count("/") < 3:  # The bucket itself.
            break
        folder = folder.parent
        yield from (str(folder.joinpath(*parts[-count:])) for count in range(1, min(len(parts), _LEVELS) + 1))
    yield recorded


def _could_be_trunk(run: Run, branch: Run) -> bool:
    """A run that began after the branch has only taken its trunk's place."""
    began, branched = (each.starts[0].get("time") if each.starts else None for each in (run, branch))
    settings = {key: branch.settings[key] for key in ("seed", "train.batch_size", "train.sequence_length")}
    settings |= {key: old for key, (old, _) in branch.record["branch"].get("changed", {}).items()}
    return (
        not (began and branched and began > branched)
        and run.record.get("parameters") == branch.record.get("parameters")
        and all(run.settings.get(key, value) == value for key, value in settings.items() if key != "train.steps")
    )


def trunks_of(run: Run) -> list[Run]:
    """Its trunk, that one's trunk, and so on."""
    return [run.trunk, *trunks_of(run.trunk)] if run.trunk else []


def origin(run: Run) -> str | None:
    """Such as `trunk@100`."""
    if not run.branched_at:
        return None
    return f"{(run.trunk.path if run.trunk else PurePosixPath(run.record['branch']['from'])).name}@{run.branched_at}"


def flops_at(run: Run, steps: np.ndarray | int) -> np.ndarray | int:
    """Since step 0, a trunk's share included."""
    a_step = run.tokens_per_step * run.record.get("flops_per_token", 0)
    before = flops_at(run.trunk, run.branched_at) if run.trunk else a_step * run.branched_at
    return before + a_step * (steps - run.branched_at)


def own_seconds(run: Run, steps: np.ndarray) -> np.ndarray:
    """Of the run's own training steps. A speed holds since the one before it, and the last from then on too."""
    speed = run.figures.numbers.get("tokens_per_second")
    if not speed or not (known := (speed.values > 0) & (speed.steps > run.branched_at)).any():
        return np.full(len(steps), np.nan)
    at, a_step = np.append(run.branched_at, speed.steps[known]), run.tokens_per_step / speed.values[known]
    beyond = np.maximum(steps - at[-1], 0) * a_step[-1]
    return np.interp(steps, at, np.append(0, np.cumsum(np.diff(at) * a_step))) + beyond


def seconds_at(run: Run, steps: np.ndarray) -> np.ndarray:
    """Since step 0, and NaN if a trunk's share is not known."""
    if not run.branched_at:
        return own_seconds(run, steps)
    return own_seconds(run, steps) + (seconds_at(run.trunk, np.array([run.branched_at])) if run.trunk else np.nan)

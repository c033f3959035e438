"""A dry run: the checks of a start, and what would follow them. Nothing is written in the work directory."""

import os
from dataclasses import dataclass
from typing import Any

from gptjax.config import Config, as_dict
from gptjax.run.preflight import MoreTasks, preflight
from gptjax.run.start import find_beginning
from gptjax.storage.run import aside
from gptjax.storage.run.claim import require_unclaimed
from gptjax.storage.run.workdir import Workdir, is_workdir
from gptjax.system import hosts
from gptjax.system.errors import require
from gptjax.system.files import is_remote


@dataclass(frozen=True)
class DryRun:
    action: str  # start, resume, branch, restart or nothing
    workdir: str
    step: int  # The one that it would go on from.
    last_step: int
    branch_from: str | None  # The trunk, if the run would take its state from one.
    set_aside: str | None  # Where a restart would put the old run.
    parameters: int
    data: dict[str, Any]
    config: dict[str, Any]  # Resolved, as config.json would hold it.


@hosts.depending_on_others()
def rehearse(config: Config, workdir: Workdir, more: MoreTasks, restart: bool) -> DryRun:
    hosts.connect()
    ready = preflight(config, workdir, None, more, restart=restart, dry=True)
    folder, settled = workdir.path, ready.trainer.config

    def look() -> tuple[list[int], str | None]:
        if not is_remote(folder):
            nearest = next(each for each in (folder, *folder.parents) if each.exists())
            writable = nearest.is_dir() and os.access(nearest, os.W_OK | os.X_OK)
            require(writable, f"Cannot write in {nearest}. Check the path and its permissions.")
        require_unclaimed(folder)
        if not restart:
            return workdir.checkpoints.steps(), None
        place = aside.under_way(folder) or (aside.next_place(folder) if is_workdir(folder) else None)
        return [], place and str(place)

    saved, place = hosts.on_first(look)
    step, _, _, steps, fork = find_beginning(ready, workdir, saved, dry=True)
    return DryRun(
        "restart" if place else "nothing" if not steps else "branch" if fork else "resume" if saved else "start",
        str(folder),
        step,
        steps[-1] if steps else step,
        str(fork.trunk.path) if fork else None,
        place,
        ready.trainer.parameters,
        ready.corpus.summary() | {"epochs": ready.loader.epochs(settled.train.steps)},
        as_dict(settled),
    )

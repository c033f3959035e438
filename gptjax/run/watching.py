"""The tasks that catch a spike between two lines of the log, and that tell each warning as it arises."""

import contextlib
import dataclasses
import json
from collections.abc import Iterator
from typing import Any

from gptjax.config import Config, flatten
from gptjax.run.task import Step, Task
from gptjax.run.warnings import USUAL, Recent, Watcher, is_finite
from gptjax.storage.run.workdir import Workdir
from gptjax.system import console, hosts


class Spikes(Task):
    """Has a step logged if its loss spikes. What it knows goes into each checkpoint, so that a resume logs the same.

    It must come right before the log, so that it has seen just the steps that the log has.
    """

    def __init__(self, config: Config, fingerprint: str, notes: dict[str, Any]) -> None:
        """`fingerprint` is the data's, and `notes` are those of the checkpoint that the run goes on from."""
        self._batch_size = config.train.batch_size
        self._batches = [fingerprint, config.train.objective]
        batches, *known = notes.get("recent") or [None]
        self._recent = Recent(*known) if batches == self._batches else Recent()  # A branch may have changed them.

    def after(self, step: Step) -> None:
        loss = step.metrics["loss"]  # A skipped step's need not be finite.
        if is_finite(loss) and (usual := self._recent.add(loss, self._batch_size)) is not None:
            step.measured[USUAL] = usual

    def conclude(self, step: Step, reason: int) -> None:
        step.notes["recent"] = [self._batches, *dataclasses.astuple(self._recent)]


class Warnings(Task):
    """Comes after the log, whose earlier lines it first reads in silence."""

    def __init__(self, config: Config, workdir: Workdir) -> None:
        self._config, self._workdir = config, workdir

    @contextlib.contextmanager
    def running(self) -> Iterator[None]:
        if hosts.is_first():
            self._watcher, path = (
                Watcher(flatten(self._config), self._workdir.read_record()),
                self._workdir.metrics_path,
            )
            for text in path.read_bytes().splitlines() if path.exists() else ():
                with contextlib.suppress(ValueError, KeyError, TypeError):  # It was damaged before there were copies.
                    self._watcher.read(json.loads(text))
        yield

    def after(self, step: Step) -> None:
        for warning in self._watcher.read(step.line) if step.line else ():
            console.warn(warning.text)

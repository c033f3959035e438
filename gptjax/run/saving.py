"""Decides when to save a checkpoint: by steps, by minutes, at a best score, and at the end."""

import contextlib
import math
import time
from collections.abc import Callable, Iterator

from gptjax.config import Config
from gptjax.run.task import Step, Task, falls_on
from gptjax.storage.run.workdir import Workdir
from gptjax.system import hosts, runtime


class Saving(Task):
    def __init__(self, config: Config, workdir: Workdir, sync_log: Callable[[], None]) -> None:
        self._train, self._sync_log = config.train, sync_log
        checkpoints = self._checkpoints = workdir.checkpoints
        best = hosts.on_first(lambda: (step := checkpoints.best()) and checkpoints.notes(step)["score"])
        self._best = best or math.inf

    @contextlib.contextmanager
    def running(self) -> Iterator[None]:
        self._saved_at = time.monotonic()
        try:
            yield
        finally:
            self._checkpoints.wait()

    def due(self, number: int) -> bool:
        return falls_on(number, self._train.checkpoint_every)

    def reason(self) -> int:
        return 0 < self._train.checkpoint_minutes * 60 <= time.monotonic() - self._saved_at

    def before(self, number: int) -> None:
        if self._checkpoints.saving:
            self._checkpoints.wait(block=False)
            runtime.release_memory()

    def conclude(self, step: Step, reason: int) -> None:
        train = self._train
        if best := train.keep_best and step.score is not None and step.score < self._best:
            self._best = step.score
        if best or reason or step.signal or step.last or self.due(step.number):
            self._sync_log()
            notes = {name: step.measured.get(name) for name in ("val_loss", "val_bpb")}
            notes |= {"loss": step.metrics["loss"], "score": step.score}
            self._checkpoints.save(step.number, step.state.stored, notes, train.keep_checkpoints, train.keep_best)
            self._saved_at = time.monotonic()

"""Decides when to save a checkpoint: by steps, by minutes, at a best score, and at any end."""

import contextlib
import math
import time
from collections.abc import Callable, Iterator
from typing import Any

import jax

from gptjax.config import Config, extensions
from gptjax.run.log import Log
from gptjax.run.outcome import Diverged
from gptjax.run.task import Step, Task, falls_on
from gptjax.storage.run.workdir import Workdir
from gptjax.system import console, hosts, runtime
from gptjax.system.bucket import reaching
from gptjax.system.errors import Error, Outage

PATIENCE_SECONDS = 600  # How long the weights wait in memory for an outage to pass.
RETRY_SECONDS = 5


class _Kept:
    """The steps that are never pruned: by `train.keep_every` as it is now, and as it was at earlier starts."""

    def __init__(self, config: Config, earlier: list[int]) -> None:
        self._every, self._earlier = extensions.setting(config.train, "keep_every"), set(earlier)

    def __contains__(self, step: Any) -> bool:
        return falls_on(step, self._every) or step in self._earlier


def kept_so_far(workdir: Workdir) -> list[int]:
    """For the record of a resume, whose config may have another `train.keep_every`."""
    kept = _Kept(workdir.read_config(), workdir.read_record().get("kept", []))
    return [step for step in workdir.checkpoints.steps() if step in kept]


class Saving(Task):
    """A lone host tries a failed save again. One of several cannot, since the others are still inside that save."""

    def __init__(self, config: Config, workdir: Workdir, start: int, log: Log, check_claim: Callable[[], None]) -> None:
        self._stored = start  # The last step whose arrays are known to be saved.
        self._train, self._workdir, self._log, self._check_claim = config.train, workdir, log, check_claim
        self._checkpoints, self._alone = workdir.checkpoints, jax.process_count() == 1
        self._config = config
        self._failed: Error | None = None
        self._best = self._best_stored()
        self._kept = _Kept(config, hosts.on_first(lambda: workdir.read_record().get("kept", [])))

    @contextlib.contextmanager
    def running(self) -> Iterator[None]:
        self._saved_at = time.monotonic()
        try:
            yield
        except Exception as error:
            if self._alone or isinstance(error, Diverged):  # One of several might wait here for a host that is gone.
                self._collect(block=True)
            raise

    def due(self, number: int) -> bool:
        return falls_on(number, self._train.checkpoint_every) or number in self._kept

    def reason(self) -> int:
        if self._failed and not self._alone:
            raise self._failed
        return bool(self._failed) or 0 < self._train.checkpoint_minutes * 60 <= time.monotonic() - self._saved_at

    def before(self, *_: object) -> None:
        if self._checkpoints.saving:
            self._collect(block=False)
            runtime.release_memory()

    def conclude(self, step: Step, reason: int) -> None:
        best = self._train.keep_best and step.score is not None and step.score < self._best
        if not (best or reason or step.ends or self.due(step.number)):
            return
        self._collect(block=True)
        self.reason()
        deadline = time.monotonic() + PATIENCE_SECONDS
        while True:
            if self._failed:
                console.warn(f"a save failed, so step {step.number:,} is saved now. {self._failed.args[0]}")
            try:
                self._save(step, to_the_end=step.ends or bool(self._failed))
                break
            except Outage as outage:
                if not self._alone or time.monotonic() > deadline:
                    raise
                self._failed = outage
                time.sleep(RETRY_SECONDS)
        if self._failed:  # The best may be the one that failed.
            self._best = self._best_stored()
        elif best and step.score is not None:
            self._best = step.score
        self._saved_at, self._failed = time.monotonic(), None
        if step.failure:
            step.failure.add_note(f"Saved step {step.number:,} in {self._workdir.path}. The same command resumes.")

    def _save(self, step: Step, to_the_end: bool) -> None:
        train, checkpoints = self._train, self._checkpoints
        hosts.on_first(self._require_own_folder)
        notes = step.notes | {name: step.measured.get(name) for name in ("val_loss", "val_bpb")}
        notes |= {"loss": step.metrics["loss"], "score": step.score, "unlogged": None if step.logged else step.metrics}
        notes["log"] = self._log.copy()
        if step.number == self._stored:
            checkpoints.amend(step.number, notes)
        else:
            # Weights that gave no finite step may be ruined, and must not displace sound ones.
            doubtful = step.metrics.get("skipped") is True and None in (notes["loss"], step.metrics["grad_norm"])
            keep = step.number + 1 if doubtful else train.keep_checkpoints
            checkpoints.save(step.number, step.state.stored(self._config), notes, keep, train.keep_best, self._kept)
        if to_the_end:
            checkpoints.wait()
            self._stored = step.number
            checkpoints.verify(step.number, step.state.stored(self._config))

    def _require_own_folder(self) -> None:
        with reaching(self._workdir.path):
            self._check_claim()
            self._workdir.put_back()

    def _collect(self, block: bool) -> None:
        try:
            self._checkpoints.wait(block)
        except Error as error:
            self._failed = error

    def _best_stored(self) -> float:
        checkpoints = self._checkpoints
        return hosts.on_first(lambda: (step := checkpoints.best()) and checkpoints.notes(step)["score"]) or math.inf

"""Makes a line of a step's figures, for the run's files, Weights & Biases and the user's `on_log`."""

import contextlib
import math
from collections.abc import Callable, Iterator
from typing import Any

from gptjax.run.metrics import MetricsLog, rewind
from gptjax.run.task import Step, Task, falls_on
from gptjax.run.tracking import tracker
from gptjax.run.trainer import Trainer
from gptjax.storage.run.workdir import Workdir
from gptjax.system import hosts
from gptjax.system.hardware import chip_of

OnLog = Callable[[dict[str, Any]], object]


class Log(Task):
    """Every host waits at its steps, and the first one writes."""

    def __init__(
        self,
        trainer: Trainer,
        workdir: Workdir,
        steps: range,
        check_claim: Callable[[], None],
        on_log: OnLog | None,
        copy: str | None = None,
    ) -> None:
        """`copy` is the log as the checkpoint has it."""
        self._trainer, self._workdir, self._start = trainer, workdir, steps[0] - 1
        self._check_claim, self._on_log, self._copy = check_claim, on_log, copy

    @contextlib.contextmanager
    def running(self) -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            if hosts.is_first():
                content = rewind(self._workdir, self._start, self._copy)
                self._track = stack.enter_context(tracker(self._trainer.config, self._workdir))
                self._files = stack.enter_context(MetricsLog(self._workdir, self._start, content, self._check_claim))
            yield

    def copy(self) -> str:
        """For a checkpoint's notes, which only the first host writes."""
        return self._files.copy() if hosts.is_first() else ""

    def due(self, number: int) -> bool:
        return number == 1 or falls_on(number, self._trainer.config.train.log_every)

    def after(self, step: Step) -> None:
        step.logged = True  # From here on the line is in the copy, whatever becomes of the file.
        if hosts.is_first() and (step.measured or step.notable or self.due(step.number)):
            figures = step.metrics | step.measured | self._speed(step.pace.since_last_asked())
            step.line = line = {"step": step.number} | _finite_or_none(figures)
            self._files.write(line)
            self._track(line)
            if self._on_log:
                self._on_log(line)

    def _speed(self, tokens_per_second: float | None) -> dict[str, float]:
        if tokens_per_second is None:
            return {}
        trainer, train, speed = self._trainer, self._trainer.config.train, {"tokens_per_second": tokens_per_second}
        if chip := chip_of(trainer.devices[0]):
            peak = chip.peak(train.dtype, train.precision) * len(trainer.devices)
            speed["mfu"] = tokens_per_second * trainer.flops_per_token / peak
        return speed


def _finite_or_none(value: Any) -> Any:
    """JSON has no NaN and no infinity."""
    if isinstance(value, dict):
        return {name: _finite_or_none(item) for name, item in value.items()}
    if isinstance(value, list | tuple):
        return [_finite_or_none(item) for item in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value

"""What hangs on the loop: a task, and the record of a step that the tasks pass along."""

import contextlib
import dataclasses
from typing import Any

from gptjax.data import Batch
from gptjax.run.pace import Pace
from gptjax.training.step import State


@dataclasses.dataclass
class Step:
    number: int
    metrics: dict[str, Any]  # The train step's own, which a resume cannot measure again. The loss may be None.
    pace: Pace
    state: Any = None  # Only where the loop waits. Elsewhere the next step has consumed it.
    last: bool = False  # The run finishes or pauses here.
    measured: dict[str, Any] = dataclasses.field(default_factory=dict)  # By tasks. A step with any is logged.
    notable: bool = False  # It is logged even so.
    score: float | None = None  # What its checkpoint is ranked by, lowest first.
    logged: bool = False  # The log has its line, or wants none. If not, a resume repeats the step's tasks.
    line: dict[str, Any] | None = None  # That line, on the host that wrote it.
    notes: dict[str, Any] = dataclasses.field(default_factory=dict)  # By tasks, for its checkpoint.
    signal: int = 0
    failure: BaseException | None = None  # Of the data or of a task. It is raised once all have concluded.

    @property
    def ends(self) -> bool:
        return bool(self.last or self.signal or self.failure)


class Task:
    """Overrides what it needs. Every host has the same tasks, and calls each method on them in their order."""

    def running(self) -> contextlib.AbstractContextManager:
        """Held around the whole loop. The last task's is left first."""
        return contextlib.nullcontext()

    def due(self, number: int) -> bool:
        """Whether the loop must wait at this step. Every host must give the same answer."""
        return False

    def reason(self) -> int:
        """Above 0 if this host alone has found cause to wait. All hosts then do, at the same step.

        What this raises ends the host at once, unsaved. What the methods below raise is held until the run is saved.
        """
        return 0

    def before(self, number: int, state: State, batch: Batch) -> None:
        """Before each step is queued, with its arguments. Work queued now reads them before the step does."""

    def after(self, step: Step) -> None:
        """After each step, due or not. Where the loop does not wait, the devices are already at the next."""

    def conclude(self, step: Step, reason: int) -> None:
        """Where the loop waits, once every `after` is done. `reason` is the highest of the hosts' for this task."""


def falls_on(number: int, every: int) -> bool:
    return every > 0 and number % every == 0

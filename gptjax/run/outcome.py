"""How a call to `train` ends: with a result, an interruption or a divergence."""

import contextlib
import dataclasses
import math
import signal
import threading
from collections.abc import Callable, Iterator

from gptjax.system.errors import Error


@dataclasses.dataclass(frozen=True)
class TrainResult:
    step: int
    loss: float | None
    val_loss: float | None
    val_bpb: float | None
    workdir: str
    status: str  # finished, paused or interrupted


class Interrupted(KeyboardInterrupt):
    """SIGTERM or Ctrl-C ended the run, after it was saved."""

    def __init__(self, result: TrainResult, signal_number: int) -> None:
        super().__init__(f"Saved step {result.step} in {result.workdir}.")
        self.result, self.signal_number = result, signal_number


class Diverged(Error):
    """The loss or the gradient is no longer finite."""

    @property
    def finding(self) -> str:
        """The message's first sentence, without the advice."""
        return str(self).partition(". ")[0] + "."


def require_finite(step: int, figures: dict[str, float]) -> None:
    for name, value in figures.items():
        if not math.isfinite(value):
            raise Diverged(
                f"The run diverged: {name} is {value} at step {step}. Its earlier checkpoints are "
                "untouched. Try a lower optimizer.learning_rate or a longer warmup, in a new --workdir."
            )


@contextlib.contextmanager
def handling_signals(handle: Callable[[int, object], None]) -> Iterator[None]:
    """Gives SIGTERM and Ctrl-C to `handle`, if this is the main thread: no other may set a handler."""
    numbers = (signal.SIGINT, signal.SIGTERM) if threading.current_thread() is threading.main_thread() else ()
    previous = {number: signal.signal(number, handle) for number in numbers}
    try:
        yield
    finally:
        for number, handler in previous.items():
            signal.signal(number, signal.SIG_DFL if handler is None else handler)

"""How a call to `train` ends: with a result, an interruption, a divergence or a failure."""

import contextlib
import dataclasses
import math
import signal
import threading
from collections.abc import Callable, Iterator
from typing import Any

from gptjax.system import hosts
from gptjax.system.errors import Error, exit_status

# Those that people and schedulers send, and that end a process unless it handles them.
_ENDING = ("SIGINT", "SIGTERM", "SIGHUP", "SIGQUIT", "SIGUSR1", "SIGUSR2", "SIGALRM", "SIGXCPU", "SIGPWR")
ENDING_SIGNALS = [signal.Signals[name] for name in _ENDING if hasattr(signal, name)]


@dataclasses.dataclass(frozen=True)
class TrainResult:
    step: int
    loss: float | None
    val_loss: float | None
    val_bpb: float | None
    workdir: str
    status: str  # finished, paused or interrupted


class Interrupted(KeyboardInterrupt):
    """A signal, such as SIGTERM or Ctrl-C, ended the run, after it was saved."""

    def __init__(self, result: TrainResult, signal_number: int) -> None:
        super().__init__(f"Saved step {result.step} in {result.workdir}.")
        self.result, self.signal_number = result, signal_number


class Quit(KeyboardInterrupt):
    """A second Ctrl-C: the user will not wait for a save."""


class Diverged(Error):
    """The loss or the gradient is no longer finite."""

    @property
    def finding(self) -> str:
        """The message's first sentence, without the advice."""
        return str(self).partition(". ")[0] + "."


class Failures:
    """`with failures:` holds back whatever is raised inside, unless that rules a save out."""

    def __init__(self) -> None:
        self.first: BaseException | None = None

    def __enter__(self) -> None:
        pass

    def __exit__(self, _: object, error: BaseException | None, __: object) -> bool:
        if error is None or isinstance(error, Diverged | Quit):
            return False
        if self.first is None:
            self.first = error
        elif str(error) != str(self.first):
            self.first.add_note(str(error))
        return True

    @property
    def status(self) -> int:
        return exit_status(self.first) if self.first else 0

    def share(self, status: int) -> None:
        """Takes on the failure of another host, given the highest `status` of them all."""
        if status and not self.first:
            self.first = hosts.failed_elsewhere(status)


def require_finite(step: int, figures: dict[str, float]) -> None:
    for name, value in figures.items():
        if not math.isfinite(value):
            raise Diverged(
                f"The run diverged: {name} is {value} at step {step}. Its earlier checkpoints are "
                "untouched. Try a lower optimizer.learning_rate or a longer warmup, in a new --workdir or with "
                "--restart."
            )


@contextlib.contextmanager
def handling_signals(
    handle: Callable[[int, object], None], on_raise: Callable[[BaseException], None] | None = None
) -> Iterator[None]:
    """Gives `handle` SIGTERM, Ctrl-C and whichever other signal would end the process, on the main thread only.

    One that is ignored, as under nohup, stays so. One with a handler keeps it, and `on_raise` gets what that raises.
    """
    previous: dict[int, Any] = {}

    def pass_on(number: int, frame: object) -> None:
        try:
            previous[number](number, frame)
        except BaseException as error:
            if not on_raise:
                raise
            on_raise(error)

    for number in ENDING_SIGNALS if threading.current_thread() is threading.main_thread() else ():
        if number in (signal.SIGINT, signal.SIGTERM) or signal.getsignal(number) == signal.SIG_DFL:
            previous[number] = signal.signal(number, handle)
        elif callable(handler := signal.getsignal(number)):
            previous[number] = handler
            signal.signal(number, pass_on)
    try:
        yield
    finally:
        for each, handler in previous.items():
            signal.signal(each, signal.SIG_DFL if handler is None else handler)

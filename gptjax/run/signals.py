"""Turns a signal that would end the process, on any host, into an orderly end on all."""

import contextlib
import signal

from gptjax.run.outcome import Quit, handling_signals
from gptjax.run.task import Step, Task


class Signals(Task):
    """Holds back each signal but a second one from the keyboard, and what a user's own handlers raise."""

    def __init__(self) -> None:
        self._received: list[int] = []
        self._raised: list[BaseException] = []

    def running(self) -> contextlib.AbstractContextManager:
        return handling_signals(self._receive, self._raised.append)

    def before(self, *_: object) -> None:
        if self._raised:
            raise self._raised.pop()

    def reason(self) -> int:
        return int(self._received[0]) if self._received else 0

    def conclude(self, step: Step, reason: int) -> None:
        step.signal = reason
        if step.ends:
            self.before()

    def _receive(self, number: int, _: object) -> None:
        if number in self._received and signal.Signals(number).name in ("SIGINT", "SIGQUIT"):
            raise Quit
        self._received.append(number)

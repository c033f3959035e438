"""Turns SIGTERM or Ctrl-C, on any host, into an orderly end on all."""

import contextlib
import signal

from gptjax.run.outcome import handling_signals
from gptjax.run.task import Step, Task


class Signals(Task):
    """Holds back SIGTERM and a first Ctrl-C."""

    def __init__(self) -> None:
        self._received: list[int] = []

    def running(self) -> contextlib.AbstractContextManager:
        return handling_signals(self._receive)

    def reason(self) -> int:
        return int(self._received[0]) if self._received else 0

    def conclude(self, step: Step, reason: int) -> None:
        step.signal = reason

    def _receive(self, number: int, _: object) -> None:
        if number == signal.SIGINT and number in self._received:
            raise KeyboardInterrupt
        self._received.append(number)

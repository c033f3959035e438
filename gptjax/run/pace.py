"""Times the steps."""

import time


class Pace:
    """The speed of the steps themselves, waits for data included, validation and saves not."""

    def __init__(self, tokens_per_step: int) -> None:
        self._tokens_per_step, self._steps, self._seconds, self._count = tokens_per_step, 0, 0.0, 0
        self.step_seconds = self._began = 0.0

    def start(self) -> None:
        self._began = time.monotonic()

    def lap(self) -> None:
        """Ends a step, and starts the next."""
        seconds = time.monotonic() - self._began
        self._began += seconds
        self._steps, self._seconds, self._count = self._steps + 1, self._seconds + seconds, self._count + 1
        # A running mean of about 20 steps, which forgets the slow first step at once.
        self.step_seconds += (seconds - self.step_seconds) / min(max(self._count - 1, 1), 20)

    @property
    def known(self) -> bool:
        """A short first step is mostly set-up, and says little about the rest."""
        return self._count > 1 or self.step_seconds > 2

    @property
    def tokens_per_second(self) -> float:
        return self._tokens_per_step / self.step_seconds

    def since_last_asked(self) -> float | None:
        rate = self._steps * self._tokens_per_step / self._seconds if self._steps else None
        self._steps, self._seconds = 0, 0.0
        return rate

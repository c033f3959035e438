"""A thread for work that may fail or stall, such as output and uploads, so that it holds nobody up."""

import queue
import threading
from collections.abc import Callable

BACKLOG = 100_000  # Beyond so many waiting jobs, new ones are dropped.


class Background:
    """Runs jobs in their order. `on_failure` hears of the first failure in each row of them."""

    def __init__(self, on_failure: Callable[[Exception], object] = lambda _: None) -> None:
        self._jobs: queue.SimpleQueue[Callable[[], object] | None] = queue.SimpleQueue()
        self._on_failure, self._failing = on_failure, False
        self._thread = threading.Thread(target=self._work, name="gptjax-background", daemon=True)
        self._thread.start()

    def submit(self, job: Callable[[], object]) -> None:
        if self._jobs.qsize() < BACKLOG:
            self._jobs.put(job)

    def close(self, seconds: float | None = None) -> bool:
        """Waits so long for the jobs, and says whether they have ended and the last succeeded."""
        self._jobs.put(None)
        self._thread.join(seconds)
        return not self._thread.is_alive() and not self._failing

    def _work(self) -> None:
        for job in iter(self._jobs.get, None):
            try:
                job()
                self._failing = False
            except Exception as error:
                if not self._failing:
                    self._on_failure(error)
                self._failing = True

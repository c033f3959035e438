"""Traces a few steps for TensorBoard."""

import contextlib
from collections.abc import Iterator

import jax

from gptjax.run.task import Step, Task
from gptjax.storage.run.workdir import Workdir
from gptjax.system import console


class Profiling(Task):
    def __init__(self, workdir: Workdir, steps: range) -> None:
        self._folder, self._tracing = workdir.path / "tensorboard", contextlib.ExitStack()
        self._traced = steps[1:4] or steps  # The first is slower than the rest.

    def running(self) -> contextlib.AbstractContextManager:
        return self._tracing

    def due(self, number: int) -> bool:
        return number in self._traced

    def before(self, number: int, *_: object) -> None:
        if number == self._traced[0]:
            self._tracing.enter_context(self._trace())

    def after(self, step: Step) -> None:
        if step.number == self._traced[-1]:
            self._tracing.close()

    @contextlib.contextmanager
    def _trace(self) -> Iterator[None]:
        with _tolerated():
            jax.profiler.start_trace(str(self._folder))
        try:
            yield
        finally:
            with _tolerated():
                jax.profiler.stop_trace()


@contextlib.contextmanager
def _tolerated() -> Iterator[None]:
    try:
        yield
    except Exception as error:
        console.warn(f"the run goes on without its profile: {error}")

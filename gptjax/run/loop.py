"""The training loop. It only steps: validation, logging, saving and the rest are tasks that hang on it."""

import contextlib
import math
from collections.abc import Sequence
from typing import Any

import jax

from gptjax.data import TrainLoader
from gptjax.run.outcome import Failures, require_finite
from gptjax.run.pace import Pace
from gptjax.run.task import Step, Task
from gptjax.run.trainer import Trainer
from gptjax.system import console, hosts, runtime
from gptjax.training.step import State

TIMED_STEPS = 4  # The first are awaited one by one, to learn the pace.
# Running ahead of the devices puts off the answer to a signal by up to two steps, and a preempted machine may have
# only 30 seconds. Steps longer than this are awaited one by one, which costs next to nothing beside them.
SLOW_SECONDS = 3

Figures = dict[str, Any]


def take_steps(
    trainer: Trainer,
    state: State,
    loader: TrainLoader,
    steps: range,
    tasks: Sequence[Task],
    taken: Figures | None = None,
) -> Step:
    """Returns the last step taken. Every host runs this, one step ahead of its devices unless a task has it wait.

    There is one way out. A signal, or a failure of the data or of a task on any host, makes all hosts wait at the
    same step, and the tasks conclude there as at the last. Only then is the failure raised.

    `taken` has the figures of the first step, if `state` is already past it and only its tasks are left to do.
    """
    take_step, pace = trainer.step, Pace(trainer.config.tokens_per_step)  # Compiles.
    runtime.release_memory()
    failures = Failures()

    def reasons() -> list[int]:
        return [failures.status, *(task.reason() for task in tasks)]

    def finish(number: int, metrics: Figures, state: State | None = None) -> Step:
        step = Step(number, metrics, pace, state, last=number == steps[-1], notable=metrics.get("skipped") is True)
        with failures:
            for task in tasks:
                task.after(step)
        return step

    def conclude(step: Step) -> bool:
        """Whether the run ends here."""
        status, *agreed = hosts.highest(*reasons())
        failures.share(status)
        for task, reason in zip(tasks, agreed, strict=True):
            step.failure = failures.first
            with failures:
                task.conclude(step, reason)
        step.state = None  # A CPU does not donate arrays that are being saved, and they must not outlive the save.
        if failures.first:
            raise failures.first
        return step.ends

    with contextlib.ExitStack() as stack:
        stack.callback(runtime.release_memory)
        stack.enter_context(console.never_blocking())
        for task in tasks:
            stack.enter_context(task.running())
        if taken and conclude(step := finish(steps[0], taken, state)):
            return step
        steps = steps[bool(taken) :]
        batches = loader.batches(steps[0], trainer.local_rows(loader.batch_size))
        stack.callback(batches.close)
        following, unread = trainer.put(next(batches)), None

        for number in steps:
            batch = following
            for task in tasks:
                with failures:  # Each on its own, since one may queue work that the other hosts wait for.
                    task.before(number, state, batch)
            if not unread:
                pace.start()
            with failures:  # A step ahead, so that the hosts can agree to stop before one of them lacks its rows.
                following = trainer.put(next(batches)) if number < steps[-1] else batch
            due = number in steps[:TIMED_STEPS] or number == steps[-1] or any(task.due(number) for task in tasks)
            # Queued before the step, so that the answer does not wait for it.
            agreed = None if due else hosts.highest_later(lambda: [pace.step_seconds > SLOW_SECONDS, *reasons()])
            state, on_device = take_step(state, batch)
            if unread:  # A step late, so that the devices always have the next one queued.
                finish(number - 1, _read(number - 1, unread, pace))
            unread = on_device if agreed and not any(agreed()) else None
            if not unread and conclude(step := finish(number, _read(number, on_device, pace), state)):
                break
    return step


def _read(number: int, on_device: dict[str, jax.Array], pace: Pace) -> Figures:
    """Waits for the step. Figures other than these three come from extensions, and need not be finite."""
    metrics = {name: value.tolist() for name, value in jax.device_get(on_device).items()}
    pace.lap()
    vital = {name: metrics[name] for name in ("loss", "learning_rate", "grad_norm")}
    if metrics.get("skipped") is False:  # An extension's figure of that name is never a flag.
        del metrics["skipped"]
    if metrics.get("skipped") is True:  # It has done the weights no harm.
        metrics |= {name: None for name in ("loss", "grad_norm") if not math.isfinite(metrics[name])}
    else:
        require_finite(number, vital)
    unscored = {} if metrics.pop("any_scored") else {"loss": None}  # Every target was masked.
    return vital | metrics | unscored

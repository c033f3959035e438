"""The training loop. It only steps: validation, logging, saving and the rest are tasks that hang on it."""

import contextlib
from collections.abc import Sequence
from typing import Any

import jax

from gptjax.data import TrainLoader
from gptjax.run.outcome import require_finite
from gptjax.run.pace import Pace
from gptjax.run.task import Step, Task
from gptjax.run.trainer import Trainer
from gptjax.system import hosts, runtime
from gptjax.training.step import State

TIMED_STEPS = 4  # The first are awaited one by one, to learn the pace.
# Running ahead of the devices puts off the answer to a signal by up to two steps, and a preempted machine may have
# only 30 seconds. Steps longer than this are awaited one by one, which costs next to nothing beside them.
SLOW_SECONDS = 3


def take_steps(trainer: Trainer, state: State, loader: TrainLoader, steps: range, tasks: Sequence[Task]) -> Step:
    """Returns the last step taken. Every host runs this, one step ahead of its devices unless a task has it wait."""
    take_step, pace = trainer.step, Pace(trainer.config.tokens_per_step)  # Compiles.
    runtime.release_memory()

    def reasons() -> list[int]:
        return [task.reason() for task in tasks]

    def finish(number: int, on_device: dict[str, jax.Array], state: State | None = None) -> Step:
        step = Step(number, _read(number, on_device), pace, state, last=number == steps[-1])
        pace.lap()
        for task in tasks:
            task.after(step)
        return step

    with contextlib.ExitStack() as stack:
        for task in tasks:
            stack.enter_context(task.running())
        batches = loader.batches(steps[0], trainer.local_rows(loader.batch_size))
        stack.callback(batches.close)
        batch, unread = trainer.put(next(batches)), None

        for number in steps:
            for task in tasks:
                task.before(number)
            if not unread:
                pace.start()
            due = number in steps[:TIMED_STEPS] or number == steps[-1] or any(task.due(number) for task in tasks)
            # Queued before the step, so that the answer does not wait for it.
            agreed = None if due else hosts.highest_later(lambda: [pace.step_seconds > SLOW_SECONDS, *reasons()])
            state, on_device = take_step(state, batch)
            batch = trainer.put(next(batches))  # While the devices work.
            if unread:  # A step late, so that the devices always have the next one queued.
                finish(number - 1, unread)
            if agreed and not any(agreed()):
                unread = on_device
                continue

            step, unread = finish(number, on_device, state), None
            for task, reason in zip(tasks, hosts.highest(*reasons()), strict=True):
                task.conclude(step, reason)
            step.state = None  # A CPU does not donate arrays that are being saved, and they must not outlive the save.
            if step.signal:
                break

    runtime.release_memory()
    return step


def _read(number: int, on_device: dict[str, jax.Array]) -> dict[str, Any]:
    """Waits for the step. Figures other than these three come from extensions, and need not be finite."""
    metrics = {name: value.tolist() for name, value in jax.device_get(on_device).items()}
    vital = {name: metrics[name] for name in ("loss", "learning_rate", "grad_norm")}
    require_finite(number, vital)
    unscored = {} if metrics.pop("any_scored") else {"loss": None}  # Every target was masked.
    return vital | metrics | unscored

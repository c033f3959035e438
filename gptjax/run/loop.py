"""The training loop: step, validate, log, save, and stop in good order."""

import contextlib
import dataclasses
import functools
import math
import time
from collections.abc import Callable
from typing import Any

import jax

from gptjax.data import Corpus, TrainLoader, ValidationSet
from gptjax.run.metrics import MetricsLog
from gptjax.run.outcome import Diverged, Interrupted, TrainResult, deferred_signals
from gptjax.run.tracking import tracker
from gptjax.run.trainer import Trainer
from gptjax.storage.run.workdir import Workdir
from gptjax.system import console, hosts, runtime
from gptjax.system.hardware import chip_of
from gptjax.training.step import State

OnLog = Callable[[dict[str, Any]], object]
PROFILED_STEPS = 3  # After the first, which is slower than the rest.
# Running ahead of the devices puts off the answer to a signal by up to two steps, and a preempted machine may have
# only 30 seconds. Steps longer than this are awaited one by one, which costs next to nothing beside them.
SLOW_SECONDS = 3


class Loop:
    """Every host runs this in step with the others, and the first one writes the log."""

    def __init__(self, trainer: Trainer, corpus: Corpus, workdir: Workdir) -> None:
        self.trainer, self.corpus, self.workdir = trainer, corpus, workdir
        config = self.config = trainer.config
        train, length = config.train, config.sequence_length
        self.loader = TrainLoader(corpus, context_length=length, batch_size=train.batch_size, seed=config.seed)
        windows = functools.partial(ValidationSet, corpus, context_length=length)
        self.windows = windows(max_tokens=train.eval_tokens)
        self.final_windows = windows(max_tokens=train.final_eval_tokens)
        self.last_step = min(train.stop_after or train.steps, train.steps)

    def run(self, state: State, check_claim: Callable[[], None], profile: bool, on_log: OnLog | None) -> TrainResult:
        trainer, train, checkpoints = self.trainer, self.config.train, self.workdir.checkpoints
        start = int(state.step)
        best = hosts.on_first(lambda: (step := checkpoints.best()) and checkpoints.notes(step)["score"]) or math.inf
        take_step = trainer.step  # Compiles.
        runtime.release_memory()
        with contextlib.ExitStack() as stack:
            received_signal = stack.enter_context(deferred_signals())
            log = stack.enter_context(self._log(start, check_claim))
            track = stack.enter_context(tracker(self.config, self.workdir)) if log else None
            stack.callback(checkpoints.wait)
            progress = stack.enter_context(console.Progress("train", train.steps))
            tracing = stack.enter_context(contextlib.ExitStack())
            batches = self.loader.batches(start + 1, trainer.local_rows(train.batch_size))
            stack.callback(batches.close)
            batch = trainer.put(next(batches))
            pace, saved_at, unread = Pace(self.config.tokens_per_step), time.monotonic(), None

            def reasons_to_wait() -> tuple[int, bool, bool]:
                """This host's own. All act on the highest of each, so that they stop and save at the same step."""
                overdue = 0 < train.checkpoint_minutes * 60 <= time.monotonic() - saved_at
                return received_signal(), overdue, pace.step_seconds > SLOW_SECONDS

            for step in range(start + 1, self.last_step + 1):
                if profile and step == min(start + 2, self.last_step):
                    tracing.enter_context(jax.profiler.trace(str(self.workdir.path / "tensorboard")))
                if checkpoints.saving:
                    checkpoints.wait(block=False)
                    runtime.release_memory()
                if not unread:
                    pace.start()
                # Queued before the step, so that the answer does not wait for it.
                reasons = hosts.highest_later(reasons_to_wait) if self._routine(step, start) else None
                state, on_device = take_step(state, batch)
                batch = trainer.put(next(batches))  # While the devices work.
                if unread:  # A step late, so that the devices always have the next one queued.
                    earlier, unread = self._read(step - 1, unread), None
                    pace.lap()
                    progress.update(step - 1, _status(earlier, train.steps, pace, self.last_step - step + 1))
                if reasons and not any(reasons()):
                    unread = on_device
                    continue
                metrics = self._read(step, on_device)
                pace.lap()
                if step == start + 1 + PROFILED_STEPS:
                    tracing.close()

                final, score = step == train.steps, None
                if final or _due(step, train.eval_every):
                    metrics |= self._validate(state, self.windows)
                    score = metrics["val_loss"]  # Checkpoints are ranked on the same windows throughout.
                    if final and self.final_windows.tokens != self.windows.tokens:
                        metrics |= self._validate(state, self.final_windows)
                    self._require_finite(metrics)
                logged = step == 1 or score is not None or _due(step, train.log_every)
                if logged and log and track:
                    log.write(line := metrics | self._speed(pace.since_last_asked()))
                    track(line)
                    if on_log:
                        on_log(line)
                status = _status(metrics, train.steps, pace, self.last_step - step)
                progress.update(step, status, keep=step == start + 1 or score is not None)

                signal_number, save, _ = hosts.highest(*reasons_to_wait())
                if train.keep_best and score is not None and score < best:
                    best, save = score, True
                if step == self.last_step and score is None and not signal_number:
                    metrics |= self._validate(state, self.windows)  # For the result only: a pause leaves no trace.
                if save or signal_number or step == self.last_step or _due(step, train.checkpoint_every):
                    if log:
                        log.sync()
                    notes = {name: metrics.get(name) for name in ("loss", "val_loss", "val_bpb")} | {"score": score}
                    checkpoints.save(step, state, notes, train.keep_checkpoints, train.keep_best)
                    saved_at = time.monotonic()
                if signal_number:
                    break

        runtime.release_memory()
        result = self.result(step)
        if signal_number:
            raise Interrupted(result if final else dataclasses.replace(result, status="interrupted"), signal_number)
        return result

    def result(self, step: int) -> TrainResult:
        notes = self.workdir.checkpoints.notes(step)
        status = "finished" if step >= self.config.train.steps else "paused"
        return TrainResult(step, notes["loss"], notes["val_loss"], notes["val_bpb"], str(self.workdir.path), status)

    def _routine(self, step: int, start: int) -> bool:
        """Whether nothing is due at this step. The first few are timed, and perhaps profiled, one by one."""
        train = self.config.train
        due = any(_due(step, every) for every in (train.log_every, train.eval_every, train.checkpoint_every))
        return start + 1 + PROFILED_STEPS < step < self.last_step and not due

    def _read(self, step: int, on_device: dict[str, jax.Array]) -> dict[str, Any]:
        """Waits for the step."""
        metrics = {"step": step} | {name: float(on_device[name]) for name in ("loss", "learning_rate", "grad_norm")}
        self._require_finite(metrics)
        return metrics

    def _log(self, start: int, check_claim: Callable[[], None]) -> contextlib.AbstractContextManager:
        return MetricsLog(self.workdir, start, check_claim) if hosts.is_first() else contextlib.nullcontext()

    def _speed(self, tokens_per_second: float) -> dict[str, float]:
        trainer, train, speed = self.trainer, self.config.train, {"tokens_per_second": tokens_per_second}
        if chip := chip_of(trainer.devices[0]):
            peak = chip.peak(train.dtype, train.precision) * len(trainer.devices)
            speed["mfu"] = tokens_per_second * trainer.flops_per_token / peak
        return speed

    def _validate(self, state: State, windows: ValidationSet) -> dict[str, float]:
        size = self.trainer.pass_size
        batches = windows.batches(size, self.trainer.local_rows(size))
        loss, bits = self.trainer.evaluate(state.params, batches, self.corpus.tokenizer.token_bytes)
        return {"val_loss": loss, "val_bpb": bits}

    def _require_finite(self, metrics: dict[str, Any]) -> None:
        for name, value in metrics.items():
            if not math.isfinite(value):
                raise Diverged(
                    f"The run diverged: {name} is {value} at step {metrics['step']}. Its earlier checkpoints are "
                    "untouched. Try a lower optimizer.learning_rate or a longer warmup, in a new --workdir."
                )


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

    def since_last_asked(self) -> float:
        rate = self._steps * self._tokens_per_step / self._seconds
        self._steps, self._seconds = 0, 0.0
        return rate


def _due(step: int, every: int) -> bool:
    return every > 0 and step % every == 0


def _status(metrics: dict[str, Any], steps: int, pace: Pace, steps_left: int) -> str:
    parts = [f"step {metrics['step']:,}/{steps:,}", f"loss {metrics['loss']:.3f}"]
    if "val_loss" in metrics:
        parts.append(f"val {metrics['val_loss']:.3f} ({metrics['val_bpb']:.3f} bits/byte)")
    if pace.known:
        parts.append(f"{console.quantity(pace.tokens_per_second)} tokens/s")
    if pace.known and steps_left:
        parts.append(f"{console.duration(steps_left * pace.step_seconds)} left")
    return "  ".join(parts)

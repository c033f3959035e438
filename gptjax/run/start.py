"""Starts or resumes a run: once it has passed the checks, takes its folder over and trains."""

import contextlib
from collections.abc import Callable, Iterator

from gptjax.config import Config
from gptjax.data import Corpus
from gptjax.run import resume
from gptjax.run.briefing import brief
from gptjax.run.diagnostics import Diagnostics
from gptjax.run.log import Log, OnLog
from gptjax.run.loop import take_steps
from gptjax.run.metrics import rewind
from gptjax.run.outcome import Diverged, Interrupted, TrainResult
from gptjax.run.preflight import MoreTasks, preflight
from gptjax.run.profiling import Profiling
from gptjax.run.progress import Progress
from gptjax.run.provenance import record_divergence, record_start
from gptjax.run.saving import Saving
from gptjax.run.schedule import Schedule, raises_of
from gptjax.run.signals import Signals
from gptjax.run.source import source_params
from gptjax.run.trainer import Trainer
from gptjax.run.watching import Spikes, Warnings
from gptjax.storage.run.claim import claim
from gptjax.storage.run.workdir import Workdir
from gptjax.system import console, hosts


@hosts.depending_on_others()
def run(
    config: Config,
    workdir: Workdir,
    profile: bool = False,
    prepared: str | None = None,
    on_log: OnLog | None = None,
    more: MoreTasks = lambda *_: [],
) -> TrainResult:
    """`prepared` and `more` are as for `preflight`."""
    hosts.connect()
    hosts.require_shared(workdir.path)
    ready = preflight(config, workdir, prepared, more)
    config, asked, stored, source, fork = ready.config, ready.asked, ready.stored, ready.source, ready.fork
    corpus, trainer, loader, validation = ready.corpus, ready.trainer, ready.loader, ready.validation
    settled, train = trainer.config, trainer.config.train

    with _taken_over(workdir, asked, settled, corpus) as (saved, check_claim):
        start, state, notes = 0, None, {}
        if saved:
            start, state = workdir.checkpoints.restore_newest(trainer.abstract_state.stored, saved, set_aside=True)
            notes, fork = workdir.checkpoints.notes(start), None
        elif fork:
            start, state, notes = fork.step, fork.state(trainer, corpus), fork.notes()
        taken, copy = notes.get("unlogged"), notes.get("log")
        steps = range(start + (not taken), min(train.stop_after or train.steps, train.steps) + 1)
        if not steps:
            if copy is not None and hosts.is_first():
                rewind(workdir, start, copy)
            return _nothing_left(settled, workdir, start)
        if saved:
            _follow_raises(trainer, config, corpus, workdir, start)
        brief(trainer, loader, validation, workdir, asked, *((None, 0) if fork else (stored, start)))
        if fork:
            fork.announce(settled, corpus)
        state = trainer.with_frozen(state) if state else trainer.initial_state(source_params(source, trainer))
        frozen = resume.frozen_fingerprints(state)
        if saved:
            hosts.on_first(lambda: resume.require_same_frozen(frozen, workdir))
        hosts.on_first(lambda: record_start(trainer, loader, workdir, start, frozen, asked, fork))
        if fork:
            fork.copy_to(workdir, state)

        log = Log(trainer, workdir, steps, check_claim, on_log, copy)
        tasks = [
            Signals(),  # First, so that signals are held back until all the others have shut down.
            *([Profiling(workdir, steps)] if profile else []),
            Diagnostics(trainer, steps),  # Before any that may fail, so that a checkpoint has its figures.
            *ready.measuring,  # Tasks that measure come before the log.
            Spikes(settled, corpus.fingerprint, notes),
            log,
            Warnings(settled, workdir),
            Saving(settled, workdir, start, log, check_claim),
            Progress(steps, train.steps),
        ]
        try:
            end = take_steps(trainer, state, loader, steps, tasks, taken)
        except Diverged as error:
            if hosts.is_first():
                record_divergence(settled, workdir, error.finding)
            raise
        if end.signal:
            raise Interrupted(_result(settled, workdir, end.number, "interrupted"), end.signal)
        return _result(settled, workdir, end.number)


def _follow_raises(trainer: Trainer, config: Config, corpus: Corpus, workdir: Workdir, step: int) -> None:
    cut_to = trainer.config.data.max_tokens if config.data.max_tokens is None else None  # By data.fit_to_run.
    short = cut_to is not None and corpus.reaches(cut_to)
    if raises := hosts.on_first(lambda: raises_of(config, workdir, step, short)):
        trainer.follow(Schedule(config.optimizer, config.train.steps, raises))


@contextlib.contextmanager
def _taken_over(
    workdir: Workdir, asked: Config, settled: Config, corpus: Corpus
) -> Iterator[tuple[list[int], Callable[[], None]]]:
    """The first host holds the folder. Yields the steps saved in it, and that host's check that it still does."""
    with contextlib.ExitStack() as stack:
        checks: list[Callable[[], None]] = []

        def take_over() -> list[int]:
            checks.append(stack.enter_context(claim(workdir.path)))
            if workdir.holds_run():  # Another trainer may have come and gone while the data was prepared.
                stored = workdir.read_config()
                resume.require_same_settings(resume.as_stored(asked, stored, workdir), stored, workdir)
                resume.require_same_data(settled, corpus, workdir)
                workdir.mend()
            workdir.checkpoints.clear_unfinished()
            return workdir.checkpoints.steps()

        yield hosts.on_first(take_over), lambda: checks[0]()


def _nothing_left(config: Config, workdir: Workdir, step: int) -> TrainResult:
    done = "has already finished" if step >= config.train.steps else "is already at train.stop_after"
    key = "steps" if step >= config.train.steps else "stop_after"
    console.note(f"The run in {workdir.path} {done}, at step {step:,}. Raise train.{key} to go on.")
    return _result(config, workdir, step)


def _result(config: Config, workdir: Workdir, step: int, if_unfinished: str = "paused") -> TrainResult:
    notes = workdir.checkpoints.notes(step)
    status = "finished" if step >= config.train.steps else if_unfinished
    return TrainResult(step, notes["loss"], notes["val_loss"], notes["val_bpb"], str(workdir.path), status)

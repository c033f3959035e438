"""Starts or resumes a run: once it has passed the checks, takes its folder over and trains."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from gptjax.config import Config
from gptjax.data import Corpus
from gptjax.run import resume
from gptjax.run.branch import Fork
from gptjax.run.briefing import brief
from gptjax.run.diagnostics import Diagnostics
from gptjax.run.log import Log, OnLog
from gptjax.run.loop import take_steps
from gptjax.run.metrics import rewind
from gptjax.run.outcome import Diverged, Interrupted, TrainResult
from gptjax.run.preflight import MoreTasks, Ready, preflight
from gptjax.run.profiling import Profiling
from gptjax.run.progress import Progress
from gptjax.run.provenance import record_base, record_divergence, record_start
from gptjax.run.restart import make_way
from gptjax.run.saving import Saving
from gptjax.run.schedule import Schedule, raises_of
from gptjax.run.signals import Signals
from gptjax.run.source import first_params
from gptjax.run.trainer import Trainer
from gptjax.run.watching import Spikes, Warnings
from gptjax.storage.run import aside
from gptjax.storage.run.claim import claim
from gptjax.storage.run.workdir import Workdir
from gptjax.system import console, hosts
from gptjax.training.step import State
from gptjax.training.trainable import replaced


@hosts.depending_on_others()
def run(
    config: Config,
    workdir: Workdir,
    profile: bool = False,
    prepared: str | None = None,
    on_log: OnLog | None = None,
    more: MoreTasks = lambda *_: [],
    restart: bool = False,
) -> TrainResult:
    """`prepared`, `more` and `restart` are as for `preflight`."""
    hosts.connect()
    hosts.require_shared(workdir.path)
    if restart and hosts.on_first(lambda: bool(aside.under_way(workdir.path))):
        with _claimed(workdir):
            hosts.on_first(lambda: aside.finish(workdir.path))
    ready = preflight(config, workdir, prepared, more, restart)

    with _claimed(workdir) as check_claim:
        if restart and (moved := make_way(config, ready, workdir)):
            with console.muted():
                ready = preflight(moved, workdir, prepared, more)
        saved = hosts.on_first(lambda: _take_over(ready, workdir))
        trainer, corpus, loader, settled = ready.trainer, ready.corpus, ready.loader, ready.trainer.config
        start, state, notes, steps, fork = find_beginning(ready, workdir, saved)
        taken, copy = notes.get("unlogged"), notes.get("log")
        if not steps:
            if copy is not None and hosts.is_first():
                rewind(workdir, start, copy)
            hosts.on_first(lambda: record_base(ready, workdir))
            return _nothing_left(settled, workdir, start)
        if not state:
            state = trainer.initial_state(first_params(ready.source, ready.base, trainer))
        elif ready.base:
            state = state._replace(params=replaced(first_params(None, ready.base, trainer) or {}, state.params))
        frozen = resume.frozen_fingerprints(state)
        hosts.on_first(lambda: record_start(ready, workdir, start, frozen, fork))
        if fork:
            fork.copy_to(workdir, state.stored(settled))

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
            Progress(steps, settled.train.steps),
        ]
        try:
            end = take_steps(trainer, state, loader, steps, tasks, taken)
        except Diverged as error:
            if hosts.is_first():
                record_divergence(settled, workdir, error.finding)
            raise
        except Exception as error:
            if restart:
                error.add_note("To resume this run, leave --restart out.")
            raise
        if end.signal:
            raise Interrupted(_result(settled, workdir, end.number, "interrupted"), end.signal)
        return _result(settled, workdir, end.number)


class Beginning(NamedTuple):
    step: int
    state: State | None  # None at the very start.
    notes: dict[str, Any]
    steps: range  # Those that are left.
    fork: Fork | None  # Unless the branch has a checkpoint of its own.


def find_beginning(ready: Ready, workdir: Workdir, saved: list[int], dry: bool = False) -> Beginning:
    """Reads the newest sound checkpoint of `saved`, or the trunk's, and says what is ahead. `dry` marks no damage."""
    trainer, corpus, train, fork = ready.trainer, ready.corpus, ready.trainer.config.train, ready.fork
    start, state, notes = 0, None, {}
    if saved:
        like = trainer.abstract_state.stored(trainer.config)
        start, state = workdir.checkpoints.restore_newest(like, saved, set_aside=not dry)
        notes, fork = workdir.checkpoints.notes(start), None
    elif fork:
        start, state, notes = fork.step, fork.state(trainer, corpus), fork.notes()
    steps = range(start + (not notes.get("unlogged")), min(train.stop_after or train.steps, train.steps) + 1)
    if steps:
        if saved:
            _follow_raises(trainer, ready.config, corpus, workdir, start)
        brief(ready, workdir, start if saved else 0)
        if fork:
            fork.announce(trainer.config, corpus)
        state = state and trainer.with_frozen(state)
        if state and saved:
            frozen = resume.frozen_fingerprints(state)
            hosts.on_first(lambda: resume.require_same_frozen(frozen, workdir))
    return Beginning(start, state, notes, steps, fork)


def _follow_raises(trainer: Trainer, config: Config, corpus: Corpus, workdir: Workdir, step: int) -> None:
    cut_to = trainer.config.data.max_tokens if config.data.max_tokens is None else None  # By data.fit_to_run.
    short = cut_to is not None and corpus.reaches(cut_to)
    if raises := hosts.on_first(lambda: raises_of(config, workdir, step, short)):
        trainer.follow(Schedule(config.optimizer, config.train.steps, raises))


@contextlib.contextmanager
def _claimed(workdir: Workdir) -> Iterator[Callable[[], None]]:
    """The first host holds the folder. Yields that host's check that it still does."""
    with contextlib.ExitStack() as stack:
        checks: list[Callable[[], None]] = []
        hosts.on_first(lambda: checks.append(stack.enter_context(claim(workdir.path))))
        yield lambda: checks[0]()


def _take_over(ready: Ready, workdir: Workdir) -> list[int]:
    """Returns the steps that are saved."""
    if workdir.holds_run():  # Another trainer may have come and gone while the data was prepared.
        stored = workdir.read_config()
        resume.require_same_settings(resume.as_stored(ready.asked, stored, workdir), stored, workdir)
        resume.require_same_data(ready.trainer.config, ready.corpus, workdir)
        workdir.mend()
    workdir.checkpoints.clear_unfinished()
    return workdir.checkpoints.steps()


def _nothing_left(config: Config, workdir: Workdir, step: int) -> TrainResult:
    done = "has already finished" if step >= config.train.steps else "is already at train.stop_after"
    key = "steps" if step >= config.train.steps else "stop_after"
    console.note(f"The run in {workdir.path} {done}, at step {step:,}. Raise train.{key} to go on, or give --restart.")
    return _result(config, workdir, step)


def _result(config: Config, workdir: Workdir, step: int, if_unfinished: str = "paused") -> TrainResult:
    notes = workdir.checkpoints.notes(step)
    status = "finished" if step >= config.train.steps else if_unfinished
    return TrainResult(step, notes["loss"], notes["val_loss"], notes["val_bpb"], str(workdir.path), status)

"""Scores the model on held-out text, as it trains and at the end."""

import contextlib
import dataclasses
import functools
import json
from collections.abc import Iterator
from typing import Any

import numpy as np

from gptjax.config import TrainConfig
from gptjax.data import Batch, Corpus, ValidationSet, open_corpus
from gptjax.data.packing import Report
from gptjax.data.preparation.val_sets import blaming
from gptjax.run.outcome import require_finite
from gptjax.run.task import Step, Task, falls_on
from gptjax.run.trainer import Trainer
from gptjax.storage.run.workdir import Workdir
from gptjax.system import console, hosts

BY_SOURCE = "val_loss_by_source"


class Validation(Task):
    """`resumed` is the work directory, if the run has been there before."""

    def __init__(self, trainer: Trainer, corpus: Corpus, resumed: Workdir | None = None) -> None:
        self._trainer, self._train = trainer, trainer.config.train
        windows = functools.partial(ValidationSet, context_length=trainer.config.sequence_length)
        self.windows = self._ranking = windows(corpus, max_tokens=self._train.eval_tokens)
        self.final_windows = windows(corpus, max_tokens=self._train.final_eval_tokens)
        for doubt in self.final_windows.doubts():
            console.note(doubt)
        if resumed and self.windows.mixed and hosts.on_first(lambda: _began_unweighted(resumed)):
            joined = dataclasses.replace(corpus, validations=(corpus.validation,), weights=(1.0,))
            self._ranking = windows(joined, max_tokens=self._train.eval_tokens)
            console.note(
                "This run began with a validation loss that ignored data.weights. From here on val_loss is weighted; "
                "its best checkpoint is still chosen by the old measure."
            )

    def due(self, number: int) -> bool:
        return validates_at(number, self._train)

    def after(self, step: Step) -> None:
        if not self.due(step.number):
            return
        figures = _evaluate(self._trainer, step, self.windows)
        ranked = figures if self._ranking is self.windows else _evaluate(self._trainer, step, self._ranking)
        step.score = ranked["val_loss"]  # Checkpoints are ranked on the same windows throughout.
        if step.number == self._train.steps and self.final_windows.tokens != self.windows.tokens:
            figures = _evaluate(self._trainer, step, self.final_windows)
        require_finite(step.number, {"val_loss": figures["val_loss"]})
        step.measured |= figures

    def conclude(self, step: Step, reason: int) -> None:
        """A pause is scored for its result only. This comes too late for the log, where it must leave no trace."""
        if step.last and step.score is None and not (step.signal or step.failure):
            step.measured |= _evaluate(self._trainer, step, self.windows)


class ValidationSets(Task):
    """Scores `data.val_sets` as `Validation` scores the run's own split. `places` says where each is prepared."""

    def __init__(self, trainer: Trainer, corpus: Corpus, places: dict[str, str]) -> None:
        self._trainer, self._train, self._windows = trainer, trainer.config.train, {}
        length, sizes = trainer.config.sequence_length, (self._train.eval_tokens, self._train.final_eval_tokens)
        sources, self.fingerprints = trainer.config.data.named_val_sets, dict[str, str]()
        for name, place in places.items():
            with blaming(name):
                data = dataclasses.replace(trainer.config.data, source=sources[name], mixture=(), weights=())
                own = open_corpus(place, data, corpus.tokenizer, remade=True)
                report, self.fingerprints[name] = Report((), own.validations, length), own.fingerprint
                report.require_enough()
                self._windows[name] = [ValidationSet(own, context_length=length, max_tokens=size) for size in sizes]
            for warning in report.warnings():
                console.warn(f"in data.val_sets, {name}: {warning}")

    def due(self, number: int) -> bool:
        return bool(self._windows) and validates_at(number, self._train)

    def after(self, step: Step) -> None:
        for name, (interim, final) in self._windows.items() if self.due(step.number) else ():
            figures = _evaluate(self._trainer, step, final if step.number == self._train.steps else interim)
            step.measured |= {f"{key}/{name}": figures[key] for key in ("val_loss", "val_bpb")}

    def conclude(self, step: Step, reason: int) -> None:
        """Below the step's line of progress."""
        if self.due(step.number) and not step.failure:
            console.note("".join(f"  val {name} {step.measured[f'val_loss/{name}']:.3f}" for name in self._windows))


def validates_at(number: int, train: TrainConfig) -> bool:
    return number == train.steps or falls_on(number, train.eval_every)


def _evaluate(trainer: Trainer, step: Step, windows: ValidationSet) -> dict[str, Any]:
    def sums(batches: Iterator[Batch]) -> np.ndarray:
        # A host that could not read its rows would otherwise leave the others waiting for it.
        agreed = iter(lambda: hosts.on_each(lambda: next(batches, None)), None)
        return trainer.evaluation_sums(step.state.params, agreed, windows.corpus.tokenizer.token_bytes)

    figures = windows.score(sums, trainer.pass_size, trainer.local_rows(trainer.pass_size))
    by_source = {BY_SOURCE: figures.loss_by_source} if windows.mixed else {}
    return {"val_loss": figures.loss, "val_bpb": figures.bits_per_byte} | by_source


def weighted_validations(workdir: Workdir) -> dict[int, bool]:
    """For each step that logged a validation, whether that weighted a mixture's sources. The first release didn't."""
    found = {}
    for text in workdir.metrics_path.read_bytes().splitlines() if workdir.metrics_path.exists() else ():
        with contextlib.suppress(ValueError, KeyError, TypeError):  # Cut short by a kill.
            if "val_loss" in (line := json.loads(text)):
                found[int(line["step"])] = BY_SOURCE in line
    return found


def _began_unweighted(workdir: Workdir) -> bool:
    saved = max(workdir.checkpoints.steps(), default=0)
    return not all(weighted for step, weighted in weighted_validations(workdir).items() if step <= saved)

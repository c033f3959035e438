"""Scores the model on held-out text, as it trains and at the end."""

import contextlib
import dataclasses
import functools
import json
from collections.abc import Iterator
from typing import Any

import numpy as np

from gptjax.data import Batch, Corpus, ValidationSet
from gptjax.run.outcome import require_finite
from gptjax.run.task import Step, Task, falls_on
from gptjax.run.trainer import Trainer
from gptjax.storage.run.workdir import Workdir
from gptjax.system import console, hosts

BY_SOURCE = "val_loss_by_source"


class Validation(Task):
    """`resumed` is the work directory, if the run has been there before."""

    def __init__(self, trainer: Trainer, corpus: Corpus, resumed: Workdir | None = None) -> None:
        self._trainer, self._corpus, self._train = trainer, corpus, trainer.config.train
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
        return number == self._train.steps or falls_on(number, self._train.eval_every)

    def after(self, step: Step) -> None:
        if not self.due(step.number):
            return
        figures = self._evaluate(step, self.windows)
        ranked = figures if self._ranking is self.windows else self._evaluate(step, self._ranking)
        step.score = ranked["val_loss"]  # Checkpoints are ranked on the same windows throughout.
        if step.number == self._train.steps and self.final_windows.tokens != self.windows.tokens:
            figures = self._evaluate(step, self.final_windows)
        require_finite(step.number, {"val_loss": figures["val_loss"]})
        step.measured |= figures

    def conclude(self, step: Step, reason: int) -> None:
        """A pause is scored for its result only. This comes too late for the log, where it must leave no trace."""
        if step.last and step.score is None and not (step.signal or step.failure):
            step.measured |= self._evaluate(step, self.windows)

    def _evaluate(self, step: Step, windows: ValidationSet) -> dict[str, Any]:
        trainer, params, token_bytes = self._trainer, step.state.params, self._corpus.tokenizer.token_bytes
        size, rows = trainer.pass_size, trainer.local_rows(trainer.pass_size)

        def sums(batches: Iterator[Batch]) -> np.ndarray:
            # A host that could not read its rows would otherwise leave the others waiting for it.
            agreed = iter(lambda: hosts.on_each(lambda: next(batches, None)), None)
            return trainer.evaluation_sums(params, agreed, token_bytes)

        figures = windows.score(sums, size, rows)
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

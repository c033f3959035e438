"""Scores the model on held-out text, as it trains and at the end."""

import functools

from gptjax.data import Corpus, ValidationSet
from gptjax.run.outcome import require_finite
from gptjax.run.task import Step, Task, falls_on
from gptjax.run.trainer import Trainer


class Validation(Task):
    def __init__(self, trainer: Trainer, corpus: Corpus) -> None:
        self._trainer, self._corpus, self._train = trainer, corpus, trainer.config.train
        windows = functools.partial(ValidationSet, corpus, context_length=trainer.config.sequence_length)
        self.windows = windows(max_tokens=self._train.eval_tokens)
        self.final_windows = windows(max_tokens=self._train.final_eval_tokens)

    def due(self, number: int) -> bool:
        return number == self._train.steps or falls_on(number, self._train.eval_every)

    def after(self, step: Step) -> None:
        if not self.due(step.number):
            return
        figures = self._evaluate(step, self.windows)
        step.score = figures["val_loss"]  # Checkpoints are ranked on the same windows throughout.
        if step.number == self._train.steps and self.final_windows.tokens != self.windows.tokens:
            figures = self._evaluate(step, self.final_windows)
        require_finite(step.number, figures)
        step.measured |= figures

    def conclude(self, step: Step, reason: int) -> None:
        """A pause is scored for its result only. This comes too late for the log, where it must leave no trace."""
        if step.last and step.score is None and not step.signal:
            step.measured |= self._evaluate(step, self.windows)

    def _evaluate(self, step: Step, windows: ValidationSet) -> dict[str, float]:
        size = self._trainer.pass_size
        batches = windows.batches(size, self._trainer.local_rows(size))
        loss, bits = self._trainer.evaluate(step.state.params, batches, self._corpus.tokenizer.token_bytes)
        return {"val_loss": loss, "val_bpb": bits}

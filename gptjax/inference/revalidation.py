"""Validates a stored model on prepared data, with training's own windows and loss."""

import dataclasses
import functools
import sys
from collections.abc import Iterator
from typing import Any

import jax
import numpy as np

from gptjax.config import Config, DataConfig
from gptjax.data import Batch, ValidationSet, open_corpus
from gptjax.data.examples import Examples
from gptjax.data.loader import Figures
from gptjax.data.packing import Report
from gptjax.inference.evaluable import Evaluable
from gptjax.inference.scoring import computing_in
from gptjax.model import Model, Params
from gptjax.ops import int8
from gptjax.run.validation import weighted_validations
from gptjax.storage.run.workdir import Workdir
from gptjax.system import console
from gptjax.system.errors import require
from gptjax.training.step import evaluation_sums


class Revalidation:
    """What is not given is as in the last validation of the model's run, if it has one."""

    def __init__(
        self,
        lm: Evaluable,
        source: str,
        limit: int | None,
        width: int,
        stride: int,
        masks: bool | None,
        dtype: str | None,
        packing: str | None = None,
    ) -> None:
        self._lm, self._limit, self._stride, run = lm, limit, stride, lm.measure
        self._workdir = Workdir(run.workdir) if run and run.workdir else None
        config = self._workdir.read_config() if self._workdir else Config(model=lm.config)
        self._config = dataclasses.replace(config, train=dataclasses.replace(config.train, sequence_length=width))

        own = DataConfig(document_masks=run.document_masks, packing=run.packing) if run else DataConfig()
        self._own = open_corpus(source, own)
        require(
            self._own.tokenizer.fingerprint == lm.tokenizer.fingerprint,
            f"{source} was prepared with another tokenizer than the model's. Name the text that it came from.",
        )
        self.masks = own.document_masks if masks is None else masks
        corpus = open_corpus(
            source, DataConfig(document_masks=self.masks, packing=packing or own.packing), lm.tokenizer
        )
        require(corpus.document_masks or not masks, "This tokenizer ends no documents. Leave the masks out.")
        self.masks, self._report = corpus.document_masks, Report((), corpus.validations, width)
        self._report.require_enough()
        require(
            stride == width or not all(isinstance(split, Examples) for split in corpus.validations),
            f"The examples of {source} are packed whole, so their windows cannot overlap. Leave the stride out.",
        )
        loaded = lm.model.execution.dtype
        self.dtype = dtype or (run.dtype if run and loaded == "float32" else loaded)
        tokens = limit or (run.final_eval_tokens if run else sys.maxsize)
        self._windows = ValidationSet(corpus, context_length=width, max_tokens=tokens, stride=stride)

    def score(self) -> Figures:
        lm, done = self._lm, 0
        # An extension's examples may suit a model that looks ahead.
        model = computing_in(lm.causal_model if self._config.train.objective == "next_token" else lm.model, self.dtype)
        whole = self._windows.corpus.packing == "whole"
        model = model.clone(execution=dataclasses.replace(model.execution, whole=whole))
        score = functools.partial(_sums, self._config, model)
        size = max(1, (1024 if jax.default_backend() == "cpu" else 8192) // self._windows.context_length)

        def sums(batches: Iterator[Batch]) -> np.ndarray:
            nonlocal done
            total = np.zeros(3)
            for index, batch in enumerate(batches):
                total += np.asarray(score(lm.params, batch, index * size, lm.tokenizer.token_bytes))
                done += int(np.count_nonzero(batch.weights_BT))
                progress.update(done, f"{done:,} tokens")
            return total

        with console.Progress("Evaluating", self._windows.tokens) as progress:
            return self._windows.score(sums, size)

    def notes(self) -> list[str]:
        windows, objective = self._windows, self._config.train.objective
        doubts = self._report.warnings() + windows.doubts()
        if not (run := self._lm.measure):
            return doubts
        same = self._own.fingerprint == run.data  # Other data may have no example that fits the run's window.
        corpus, window = (self._own, run.window) if same else (windows.corpus, windows.context_length)
        interim, final = (
            ValidationSet(corpus, context_length=window, max_tokens=tokens).tokens
            for tokens in (run.eval_tokens, run.final_eval_tokens)
        )
        logged = weighted_validations(self._workdir) if self._workdir and windows.mixed else {}
        differences = {
            "other data": not same,
            f"a window of {run.window:,}": windows.context_length != run.window,
            f"data.packing={self._own.packing}": windows.corpus.packing != self._own.packing,
            "windows that do not overlap": self._stride != windows.context_length,
            f"{'no ' * self.masks}document masks": self.masks != self._own.document_masks,
            f"{final:,} tokens": self._limit and windows.tokens not in (interim, final),
            f"{run.dtype} arithmetic": self.dtype != run.dtype,
            "float32 weights": any(weight.dtype != "float32" for weight in jax.tree.leaves(self._lm.params)),
            f"the examples of train.objective={run.objective}": objective != run.objective,
            "no weights on the mixture's sources": logged and not logged[max(logged)],
        }
        if found := [what for what, differs in differences.items() if differs]:
            return [f"This is not the run's own measure: it validated with {', '.join(found)}.", *doubts]
        verdict = "This is the run's own measure" + f", on the examples of {objective}" * (objective != "next_token")
        if interim != final and windows.tokens == final:
            verdict += f", as at its last step. Earlier steps had a limit of {run.eval_tokens} tokens"
        elif interim != final:
            verdict += ", as before its last step"
        return [f"{verdict}.", *doubts]


@functools.partial(jax.jit, static_argnums=(0, 1))
def _sums(config: Config, model: Model, params: Params, *arguments: Any) -> jax.Array:
    """The loss takes only a plain table, so an int8 head is converted."""
    name = "head" if "head" in params else "token_embedding"
    table_VD = int8.rows(params[name]) if isinstance(params[name], int8.Int8) else params[name]
    return evaluation_sums(config, model, params | {name: table_VD}, *arguments)

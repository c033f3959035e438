"""Turns `train.minutes` into an ordinary config: a size for this machine and corpus, and the steps that fit."""

import contextlib
import math
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import jax
import numpy as np

from gptjax.config import Config, DataConfig, flatten, recipe
from gptjax.config.auto import SIZED, unsized
from gptjax.data import Corpus, TrainLoader, existing_tokenizer
from gptjax.data.preparation.choice import prepared_source
from gptjax.data.preparation.size import training_tokens
from gptjax.data.preparation.vocabulary import possible_vocab_size
from gptjax.run.blueprint import Blueprint
from gptjax.run.choosing import chosen, minutes_of, open_keys, with_values
from gptjax.run.machine import ASSUMED_MFU, Machine
from gptjax.run.settings import settle
from gptjax.run.trainer import Trainer
from gptjax.system import clock, console, hosts, runtime
from gptjax.system.errors import Error

FEWEST_STEPS = 20
MOST_EPOCHS = 8  # Beyond this the validation loss rises, even under the stronger decay.
_CPU_MFU = 0.35
_CPU_COMPILATION, _OTHER_COMPILATION = 4, 20  # Seconds, until it is measured.
# A run compiles its step, its first weights, its validation and its sampling, and saves. In compilations of the step:
_FIXED_WORK = 2.3
_TIMED_SHARE, _LONGEST_TIMING = 0.025, 30  # Of the time, and in seconds.
_PREPARED_A_SECOND = 50_000  # Tokens for each second of the run. Preparing them takes a few per cent of it.
_FORWARD_SHARE = 0.45  # Of a step's time.


@dataclass(frozen=True)
class Choice:
    config: Config
    values: dict[str, Any] = field(default_factory=dict)  # What was chosen, by dotted key.
    step_seconds: float | None = None  # Where the step was timed.


class _Timing(NamedTuple):
    step: float
    compilation: float


def dialled(config: Config, corpus_of: Callable[[DataConfig], Corpus], machine: Machine | None = None) -> Choice:
    """`config` is not resolved. Every host calls this. `corpus_of` prepares the data."""
    if not (minutes := minutes_of(config)):
        return Choice(config)
    return _Dial(config, 60 * minutes, machine or Machine()).choose(corpus_of)


class _Dial:
    """The size follows from the machine's rate alone, so that it is the same every time. The length is timed."""

    def __init__(self, config: Config, seconds: float, machine: Machine) -> None:
        self.began, self.config, self.seconds, self.machine = clock.began(), config, seconds, machine
        self.keys, self.sizing = open_keys(config), bool(unsized(config.automatic))
        self.given = {key: value for key, value in flatten(config).items() if key not in self.keys}
        self.on_cpu = machine.platform == "cpu"
        dtype = self.given.get("train.dtype", "float32" if self.on_cpu else "bfloat16")
        self.peak = machine.peak(dtype, config.train.precision)
        self.rate = self.peak * (machine.mfu or (_CPU_MFU if self.on_cpu else ASSUMED_MFU))
        self.compilation = _CPU_COMPILATION if self.on_cpu else _OTHER_COMPILATION
        self.flops = self.rate * max(seconds - (2 + _FIXED_WORK) * self.compilation, seconds / 10)

    def choose(self, corpus_of: Callable[[DataConfig], Corpus]) -> Choice:
        values, corpus = self._with_data(corpus_of)
        data = with_values(self.config, values).data
        if corpus:
            corpus_tokens, vocabulary = float(corpus.train_tokens), corpus.vocab_size
        else:
            size, tokenizer = training_tokens(data), existing_tokenizer(data)
            corpus_tokens, vocabulary = size.tokens if size else math.inf, (tokenizer or data).vocab_size
        if self.sizing:
            sized = self._sized({"data.vocab_size": vocabulary}, corpus_tokens)
            values = {key: sized[key] for key in self.keys if key in SIZED} | values
        draft, most = self._draft(values, corpus, corpus_tokens)

        settled = settle(draft, vocabulary)
        step_flops = Blueprint(settled).flops_per_token * settled.tokens_per_step
        timing = _Timing(step_flops / self.rate, self.compilation)
        timed = corpus and not self.machine.hardware and FEWEST_STEPS * step_flops / self.peak < self.seconds
        if corpus and timed:
            timing = _time_steps(settled, corpus, min(_TIMED_SHARE * self.seconds, _LONGEST_TIMING), most / 10)
        fitting = hosts.on_first(lambda: self._fitting_steps(settled, corpus, timing, bool(timed)))

        steps = int(min(fitting, most, 2**31 - 1))
        if self.sizing:  # The decay follows the length. Nothing that was timed may.
            fixed = {key: value for key, value in values.items() if not key.startswith(("optimizer.", "train.eval_"))}
            values |= self._derived(0, fixed | {"train.steps": steps}, steps * draft.tokens_per_step, corpus_tokens)
        values["train.steps"] = steps
        values = {key: values[key] for key in SIZED if key in self.keys and key in values}
        self._announce(values, timing, fitting, steps * draft.tokens_per_step / corpus_tokens)
        return Choice(with_values(self.config, values), values, timing.step if timed else None)

    def _with_data(self, corpus_of: Callable[[DataConfig], Corpus]) -> tuple[dict[str, Any], Corpus | None]:
        """The open settings of the data, from a guess at its size. For other hardware nothing need be prepared."""
        data, values = self.config.data, dict[str, Any]()
        size = hosts.on_first(lambda: training_tokens(data))
        tokens, is_prepared = size[0] if size else math.inf, bool(prepared_source(data))
        if self.sizing:
            sized = self._sized({}, tokens)
            needed = sized["train.steps"] * sized["train.batch_size"] * sized["model.context_length"]
            enough = int(max(2 * needed, _PREPARED_A_SECOND * self.seconds))
            sized["data.max_tokens"] = enough if tokens > enough and not is_prepared else None
            values = {key: sized[key] for key in self.keys if key.startswith("data.")}
            if is_prepared or data.tokenizer not in ("bpe", "unigram"):  # They are at their defaults, and stay there.
                values |= {key: getattr(data, key[5:]) for key in values.keys() - {"data.max_tokens"}}
        data = with_values(self.config, values).data
        if self.machine.hardware and self.sizing and not is_prepared and data.tokenizer not in ("char", "word"):
            return values, None
        try:
            return values, corpus_of(data)
        except Error as refusal:
            if "data.vocab_size" not in values or not (bound := possible_vocab_size(refusal)):
                raise
        values["data.vocab_size"] = bound if bound < data.vocab_size else 2 * bound
        return values, corpus_of(with_values(self.config, values).data)

    def _draft(self, values: dict[str, Any], corpus: Corpus | None, corpus_tokens: float) -> tuple[Config, float]:
        """A config with the step to time, and the most steps that the data bears, if the config leaves those `auto`."""
        limited = "train.steps" in self.config.automatic
        draft = with_values(self.config, values if limited else values | {"train.steps": 1})
        if corpus:
            with console.muted():
                draft = chosen(draft, corpus, self.machine.devices)
        most = MOST_EPOCHS * corpus_tokens / draft.tokens_per_step if self.sizing else draft.train.steps
        return draft, max(most, FEWEST_STEPS) if limited else math.inf

    def _sized(self, known: dict[str, Any], corpus_tokens: float) -> dict[str, Any]:
        """The width whose optimal length is nearest to what the time and the text allow, and all that follows."""

        def at(width: int) -> tuple[float, dict[str, Any]]:
            weights = recipe.weights(self._derived(width, known, None, corpus_tokens))
            tokens = min(self.flops / (6 * weights), MOST_EPOCHS * corpus_tokens)
            misfit = abs(math.log(tokens / weights / recipe.TOKENS_A_WEIGHT))
            return misfit, self._derived(width, known, tokens, corpus_tokens)

        return min(map(at, recipe.WIDTHS), key=lambda pair: pair[0])[1]

    def _derived(self, width: int, known: dict[str, Any], tokens: float | None, corpus_tokens: float) -> dict[str, Any]:
        return recipe.derived(width, self.given | known, tokens, corpus_tokens, self.machine.devices, not self.on_cpu)

    def _fitting_steps(self, config: Config, corpus: Corpus | None, timing: _Timing, timed: bool) -> int:
        train, held_out = config.train, corpus.val_tokens if corpus else math.inf
        token = _FORWARD_SHARE * timing.step / config.tokens_per_step
        interim = token * min(train.eval_tokens, held_out) / train.eval_every if train.eval_every else 0
        spent = time.monotonic() - self.began if timed else 2 * timing.compilation
        fixed = spent + _FIXED_WORK * timing.compilation + token * min(train.final_eval_tokens, held_out)
        steps = int((self.seconds - fixed) / (timing.step + interim))
        if steps < FEWEST_STEPS:
            least = math.ceil(1.3 * (fixed + FEWEST_STEPS * timing.step) / 6) / 10
            raise Error(
                f"{self.seconds / 60:g} minutes are too few: preparing and compiling take {console.duration(fixed)}, "
                f"and a step {timing.step:.2g} s. Give --minutes={least:g} or more"
                + ("." if self.sizing else ", or a smaller model or batch.")
            )
        return steps

    def _announce(self, values: dict[str, Any], timing: _Timing, fitting: int, epochs: float) -> None:
        steps = values["train.steps"]
        settings = ", ".join(f"{key}={value}" for key, value in values.items() if value is not None)
        console.note(
            f"Chosen for {self.seconds / 60:g} minutes on {self.machine.hardware or 'this machine'}, at "
            f"{timing.step:.2g} s a step: {settings}."
        )
        if not self.sizing:
            console.note("The config has a size of its own, so only the length is chosen.")
        if steps < fitting:
            early = console.duration((fitting - steps) * timing.step)
            console.note(
                f"It stops {early} early, after {epochs:.0f} epochs. More text would help more than more time."
            )
        elif self.sizing and epochs > 4:
            console.note(
                f"It reads the text {epochs:.0f} times, so the weights decay faster. "
                "More text would help more than more time."
            )


def _time_steps(config: Config, corpus: Corpus, seconds: float, steps: float) -> _Timing:
    """Takes the run's own steps, on its own batches, for so many `seconds` or `steps`, whichever are over first."""
    began = time.monotonic()
    with console.muted(), runtime.not_storing_programs():  # Or a later timing would find it compiled.
        trainer = Trainer(config, segmented=corpus.document_masks, whole=corpus.packing == "whole")
        trainer.layouts.require_room()
        take_step = trainer.step
    compilation = time.monotonic() - began
    loader = TrainLoader(corpus, context_length=config.sequence_length, batch_size=config.train.batch_size, seed=0)
    state, laps = trainer.initial_state(), [0.0]
    with contextlib.closing(loader.batches(1, trainer.local_rows(loader.batch_size))) as batches:
        while hosts.highest(len(laps) < 4 or (sum(laps[2:]) < seconds and len(laps) < steps)) == [1]:
            start = time.monotonic()
            state, _ = jax.block_until_ready(take_step(state, trainer.put(next(batches))))
            laps.append(time.monotonic() - start)
    return _Timing(float(np.mean(laps[2:])), compilation)

"""The tasks of a run that use its weights as a `LanguageModel`: harness tasks, samples, and the user's `on_eval`."""

import contextlib
import functools
import json
import math
import reprlib
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import jax
import numpy as np

from gptjax.config import Config, extensions
from gptjax.config.measure import Measure
from gptjax.data import Corpus
from gptjax.inference.language_model import LanguageModel, require_harness
from gptjax.inference.options import MOST_NEW_TOKENS
from gptjax.inference.samples import sample, usable_prompts
from gptjax.ops.low_rank import LowRank, is_low_rank
from gptjax.run.start import MoreTasks
from gptjax.run.task import Step, Task, falls_on
from gptjax.run.trainer import Trainer
from gptjax.run.validation import validates_at
from gptjax.run.warnings import USUAL
from gptjax.storage.run.workdir import Workdir
from gptjax.storage.stored import StoredModel, read_from
from gptjax.system import console, hosts
from gptjax.system.errors import Error, require
from gptjax.training.trainable import adapted

OnEval = Callable[[LanguageModel, int], object]
_OF_THE_LOG = ("step", "tokens_per_second", "mfu", USUAL)
# Some lines lack these, which are taken all the same where their setting is on.
_OF_A_SETTING = {"samples": "sample_every", "layers": "diagnostics_every", "skipped": "skip_spikes"}


@hosts.depending_on_others()
def measuring(config: Config, on_eval: OnEval | None = None) -> MoreTasks:
    """What `run` takes as `more`. Whatever can be refused without the data is refused here."""
    train, harness = config.train, []
    require(on_eval is None or callable(on_eval), f"on_eval should be a function of (lm, step), not {on_eval!r}.")
    require(
        not extensions.setting(train, "sample_every") or train.sample_tokens <= MOST_NEW_TOKENS,
        f"train.sample_tokens must be at most {MOST_NEW_TOKENS:,}.",
    )

    def find_tasks() -> None:
        require_harness()
        from gptjax.inference.harness import RunTasks

        harness.append(RunTasks(extensions.setting(train, "eval_tasks"), extensions.setting(train, "eval_tasks_limit")))

    if extensions.setting(train, "eval_tasks"):
        hosts.connect()
        with _blaming_tasks():
            _on_first(find_tasks)
    return lambda trainer, corpus, workdir: [Measuring(trainer, corpus, workdir, next(iter(harness), None), on_eval)]


class Measuring(Task):
    """Every host calls `on_eval`. The first alone has the `harness`, draws the samples, and logs."""

    def __init__(self, trainer: Trainer, corpus: Corpus, workdir: Workdir, harness: Any, on_eval: OnEval | None):
        self._config, self._workdir, self._harness, self._on_eval = trainer.config, workdir, harness, on_eval
        self._train = train = trainer.config.train
        self._measure = Measure.of(trainer.config, corpus.fingerprint, str(workdir.path))
        self._has_tasks = bool(extensions.setting(train, "eval_tasks"))
        self._sample_every = extensions.setting(train, "sample_every") if train.sample_tokens else 0
        self._on_every_host = jax.jit(lambda w: w, out_shardings=trainer.shardings.step)  # Which is not split.
        self._tokenizer, self._warned = corpus.tokenizer, False
        self._shown: list[str] = []
        self._prompts = usable_prompts(corpus.tokenizer, train.sample_prompts)
        if self._sample_every and (lost := [prompt for prompt in train.sample_prompts if prompt not in self._prompts]):
            console.warn(f"the tokenizer cannot spell {reprlib.repr(lost)} of train.sample_prompts. The rest are used.")
        self._used = bool(on_eval or self._has_tasks or self._sample_every)
        if self._used:
            _require_room(trainer)
        if self._has_tasks:
            with _blaming_tasks():
                _on_first(lambda: harness.rehearse(self._model(lambda *_: np.zeros(0))))

    @contextlib.contextmanager
    def running(self) -> Iterator[None]:
        if self._used:  # The one that `load` will give.
            self._tokenizer = hosts.on_each(self._workdir.read_tokenizer)
        yield

    def due(self, number: int) -> bool:
        evaluates = bool(self._on_eval or self._has_tasks) and validates_at(number, self._train)
        return evaluates or falls_on(number, self._sample_every)

    def after(self, step: Step) -> None:
        require(
            not (self._sample_every and "samples" in step.metrics),
            "An extension logs `samples`, as train.sample_every does. Rename it there, or leave the setting out.",
        )
        if not self.due(step.number):
            return
        weights = jax.tree.map(self._copied, adapted(self._config, step.state.params), is_leaf=is_low_rank)
        lm = hosts.on_each(lambda: self._model(functools.partial(read_from, weights)))
        validates, found = validates_at(step.number, self._train), {}
        if self._has_tasks and validates:
            with _blaming_tasks():
                _on_first(lambda: found.update(_plain(self._harness.figures(lm))))
        if falls_on(step.number, self._sample_every):
            _on_first(lambda: found.update(samples=self._samples(lm)))
        if self._on_eval and validates:  # Last, so that no host is left waiting for one on which it fails.
            returned = self._on_eval(lm, step.number)
            if hosts.is_first():
                found |= self._checked(returned, step, found)
        step.measured |= found
        self._shown = list(self._lines(found, step.number))

    def conclude(self, step: Step, reason: int) -> None:
        """Below the step's line of progress."""
        while self._shown:
            console.note(self._shown.pop(0))

    def _copied(self, weight: jax.Array | LowRank) -> np.ndarray:
        """The next step consumes the weight, and on a CPU a plain conversion would share its memory."""
        weight = weight.merged() if isinstance(weight, LowRank) else weight
        return np.array(weight if weight.is_fully_addressable else self._on_every_host(weight))

    def _model(self, read: Callable[[str, int | None], Any]) -> LanguageModel:
        model, tokenizer = self._config.model, self._tokenizer
        return LanguageModel(StoredModel(model, tokenizer, read, start_id=tokenizer.start_id, measure=self._measure))

    def _samples(self, lm: LanguageModel) -> list[dict[str, str]]:
        try:
            pairs = sample(lm, self._prompts, self._train.sample_tokens, self._config.seed)
        except Error as error:
            raise Error(f"{error} To train without samples, leave train.sample_every out.") from None
        return [{"prompt": prompt, "text": text} for prompt, text in pairs]

    def _checked(self, returned: object, step: Step, found: dict[str, Any]) -> dict[str, Any]:
        if not isinstance(returned, Mapping):
            if returned is not None and not self._warned:
                console.warn(f"on_eval returned {reprlib.repr(returned)}, which is not logged. Only a dict is.")
                self._warned = True
            return {}
        taken = {*_OF_THE_LOG, *step.metrics, *step.measured, *found}
        taken |= {name for name, key in _OF_A_SETTING.items() if extensions.setting(self._train, key)}
        figures = {}
        for name, value in returned.items():
            require(
                isinstance(name, str) and name, f"on_eval returned the name {name!r}. Give each value a name, as text."
            )
            require(name not in taken, f"on_eval returned {name!r}, which the run logs already. Choose another name.")
            try:
                figures[name] = _plain(value)
            except (TypeError, ValueError, RecursionError):
                raise Error(
                    f"on_eval returned {name!r}: {reprlib.repr(value)}, which cannot be logged. Give a number or a "
                    "text, or lists and dicts of those."
                ) from None
        return figures

    def _lines(self, found: dict[str, Any], number: int) -> Iterator[str]:
        figures = {name: value for name, value in found.items() if isinstance(value, int | float)}
        if shown := [f"{name} {value:.4g}" for name, value in figures.items() if "_stderr" not in name]:
            yield "  " + "  ".join(shown)
        for each in found["samples"] if "samples" in found and self._sample_every else ():
            yield f"  sample at step {number:,}:\n    " + (each["prompt"] + each["text"]).replace("\n", "\n    ")


def _require_room(trainer: Trainer) -> None:
    """A `LanguageModel` lies whole on one device, beside that device's share of the run's state."""
    shares = (
        math.prod(a.sharding.shard_shape(a.shape)) * a.dtype.itemsize for a in jax.tree.leaves(trainer.abstract_state)
    )
    needed, limit = 4 * trainer.parameters + sum(shares), trainer.layouts.limit
    if limit and needed > limit:
        raise Error(
            f"train.sample_every, train.eval_tasks and on_eval copy the whole model to one device, which then needs "
            f"{console.size(needed)} and has {console.size(limit)}. Leave them out, and measure the checkpoints."
        )


def _plain(value: Any) -> Any:
    """A copy in JSON's own types."""

    def converted(other: Any) -> Any:
        if not hasattr(other, "tolist"):
            raise TypeError
        return other.tolist()

    return json.loads(json.dumps(value, default=converted))


def _on_first(work: Callable[[], object]) -> None:
    """Whatever it raises, all hosts do, so that none goes on to wait for the first."""
    raised: list[Exception] = []

    def attempt() -> None:
        try:
            work()
        except Exception as error:
            raised.append(error)

    def report() -> None:
        if raised:
            raise raised[0]

    hosts.on_first(attempt)
    hosts.on_each(report)


@contextlib.contextmanager
def _blaming_tasks() -> Iterator[None]:
    try:
        yield
    except Error as error:
        raise type(error)(f"In train.eval_tasks: {error}") from None

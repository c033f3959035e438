"""Runs tasks of EleutherAI's lm-evaluation-harness, which the `eval` extra installs."""

import collections
import contextlib
import functools
import json
import os
import random
import re
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any
from unittest import mock

import lm_eval.api.metrics
import lm_eval.evaluator
import numpy as np
from lm_eval import simple_evaluate
from lm_eval.api.instance import Instance
from lm_eval.api.model import TemplateLM
from lm_eval.models.utils import normalize_gen_kwargs
from lm_eval.tasks import TaskManager
from tqdm import tqdm

from gptjax.inference.evaluable import Evaluable
from gptjax.inference.evaluation import LOSSY, checked_window
from gptjax.inference.scoring import Scores, score_groups, sliding_windows
from gptjax.system import console, scopes
from gptjax.system.errors import Error, did_you_mean, require

_BOOTSTRAP_DRAWS = 1000
_NEUTRAL_OPTIONS = {"num_beams": 1, "repetition_penalty": 1, "min_p": 0}
_PER_TEXT = ("bits_per_byte", "byte_perplexity", "word_perplexity")  # They take the nats to pay for all of a text.


class HarnessModel(TemplateLM):
    """A `LanguageModel` as the `model` of `lm_eval.simple_evaluate`. It scores `window` tokens at a time."""

    def __init__(self, lm: Evaluable, window: int | None = None) -> None:
        super().__init__()
        self.lm, self.window, self.requests = lm, checked_window(lm, window), 0

    @property
    def eot_token_id(self) -> int:
        return self.lm.opening_token

    def tok_encode(self, string: str, add_special_tokens: bool | None = None, **_: Any) -> list[int]:
        return ([] if add_special_tokens is False else self.lm.start_tokens) + self.lm.tokenizer.encode(string)

    def loglikelihood(self, requests: list[Instance], disable_tqdm: bool = True) -> list[tuple[float, bool]]:
        return super().loglikelihood(requests, disable_tqdm)

    def _loglikelihood_tokens(self, requests: list[Any], **_: Any) -> list[tuple[float, bool]]:
        pairs = [
            # Encoded together, a short answer can vanish into the context's last token, and would cost nothing.
            (context or [self.prefix_token_id], answer or self.lm.tokenizer.encode(texts[1]))
            for texts, context, answer in requests
        ]
        return [(float(s.log_probs.sum(dtype=float)), bool(s.greedy.all())) for s in self._score(pairs)]

    def loglikelihood_rolling(self, requests: list[Instance], disable_tqdm: bool = True) -> list[float]:
        pairs = [([self.prefix_token_id], self.lm.tokenizer.encode(request.args[0])) for request in requests]
        return [float(scores.log_probs.sum(dtype=float)) for scores in self._score(pairs)]

    def generate_until(self, requests: list[Instance], disable_tqdm: bool = True) -> list[str]:
        self.requests += len(requests)
        alike = collections.defaultdict(list)
        texts: dict[int, str] = {}
        for index, request in enumerate(requests):
            alike[json.dumps(request.args[1], sort_keys=True)].append(index)
        with console.Progress("Generating", len(requests)) as progress:
            for settings, indices in alike.items():
                options = _generation_options(json.loads(settings))
                for first in range(0, len(indices), 8):
                    batch = indices[first : first + 8]
                    prompts = [requests[index].args[0] for index in batch]
                    texts.update(zip(batch, self.lm.generate(prompts, seed=len(texts), **options), strict=True))
                    progress.update(len(texts), f"{len(texts):,} of {len(requests):,} texts")
        return [texts[index] for index in range(len(requests))]

    def _score(self, pairs: list[tuple[list[int], list[int]]]) -> list[Scores]:
        self.requests += len(pairs)
        width, total = self.window, sum(len(answer) for _, answer in pairs)
        groups = [list(sliding_windows(context + answer, len(context), width, width)) for context, answer in pairs]
        with console.Progress("Scoring", total) as progress:
            return score_groups(
                self.lm.causal_model, self.lm.params, groups, lambda n: progress.update(n, f"{n:,} of {total:,} tokens")
            )


def _generation_options(settings: dict[str, Any]) -> dict[str, Any]:
    given = dict(normalize_gen_kwargs(settings))
    options = {key: given.pop(key, None) for key in ("top_k", "top_p")}
    options["temperature"] = given.pop("temperature", 1.0) if given.pop("do_sample") else 0.0
    options |= {"max_new_tokens": given.pop("max_gen_toks"), "stop": [stop for stop in given.pop("until") if stop]}
    for key, value in given.items():
        require(
            key == "temperature" or value in (None, _NEUTRAL_OPTIONS.get(key)),
            f"The task generates with {key}={value!r}, which gptjax does not implement. "
            "Export with --format=hf, and run the harness on that.",
        )
    return options


def run_tasks(
    lm: Evaluable, tasks: Sequence[str], limit: int | None, num_fewshot: int | None, window: int | None
) -> dict[str, dict[str, Any]]:
    """The metrics of each task and group, with the number of `examples`."""
    return _run(HarnessModel(lm, window), tasks, limit, num_fewshot)


class RunTasks:
    """Those of `train.eval_tasks`, which are looked up once and run at each validation."""

    def __init__(self, entries: Sequence[str], limit: int | None) -> None:
        listed = ([entry] if os.path.isfile(entry) else entry.split(",") for entry in entries)  # As `eval` takes them.
        self._tasks, self._limit = list(dict.fromkeys(task.strip() for tasks in listed for task in tasks)), limit
        require(all(self._tasks), "A task's name is empty. Give a name such as lambada_openai, or a YAML file.")
        with _contained():
            self._manager = _manager(self._tasks)

    def rehearse(self, lm: Evaluable) -> None:
        """Meets what is wrong with a task's file, data or text now, and not hours into the run. It needs no weights."""
        with _quiet():
            _run(_Rehearsal(lm), self._tasks, self._limit, None, self._manager)

    def figures(self, lm: Evaluable) -> dict[str, Any]:
        with _quiet():
            found = _run(HarnessModel(lm), self._tasks, self._limit, None, self._manager)
        return {f"eval/{task}/{k}": v for task, metrics in found.items() for k, v in metrics.items() if k != "examples"}


class _Rehearsal(HarnessModel):
    """Encodes each request, and computes nothing."""

    def generate_until(self, requests: list[Instance], disable_tqdm: bool = True) -> list[str]:
        for prompt, settings in (request.args for request in requests):
            self.tok_encode(prompt)
            _generation_options(dict(settings))
        return [""] * len(requests)

    def _score(self, pairs: list[tuple[list[int], list[int]]]) -> list[Scores]:
        return [Scores(np.array([-1.0]), np.array([False])) for _ in pairs]


@contextlib.contextmanager
def _quiet() -> Iterator[None]:
    """The harness's bars and advice would bury a run's own lines, and a paused terminal would hold the run up."""
    with (
        mock.patch.object(tqdm, "__init__", functools.partialmethod(tqdm.__init__, disable=True)),
        scopes.entries(vars(lm_eval.api.metrics), {"print": lambda *_: None}),
        scopes.muted_logger("lm_eval"),
        console.muted(),
    ):
        yield


def _run(
    model: HarnessModel,
    tasks: Sequence[str],
    limit: int | None,
    num_fewshot: int | None,
    manager: TaskManager | None = None,
) -> dict[str, dict[str, Any]]:
    try:
        with _contained():
            outcome = simple_evaluate(
                model,
                tasks=list(tasks),
                task_manager=manager or _manager(tasks),
                limit=limit,
                num_fewshot=num_fewshot,
                bootstrap_iters=_BOOTSTRAP_DRAWS,
                log_samples=False,
                torch_random_seed=None,
            )
    except Exception as error:  # A task's YAML, templates and data can each fail in their own way.
        if isinstance(error, Error) or model.requests:
            raise
        cause = " ".join(f"{type(error).__name__}: {error.__cause__ or error}".split())[:400]
        raise Error(
            f"Cannot set up {', '.join(tasks)} ({cause}). Check the task's file, and that its data can be reached."
        ) from None
    counts = {task: {"examples": sizes["effective"]} for task, sizes in outcome["n-samples"].items()}
    found = {task: _metrics(results) | counts.get(task, {}) for task, results in outcome["results"].items()}
    per_text = [(metrics, name) for metrics in found.values() for name in metrics if name.startswith(_PER_TEXT)]
    if per_text and not model.lm.tokenizer.lossless:
        console.note(LOSSY)
        for metrics, name in per_text:
            metrics[name] = None
    return found


@contextlib.contextmanager
def _contained() -> Iterator[None]:
    """The harness prints, seeds the global generators, and would fork, which JAX's threads do not survive.

    It would also run git and pip, for a record that is not kept.
    """
    unasked = dict.fromkeys(("get_git_commit_hash", "add_env_info"), lambda *_: None)
    with contextlib.ExitStack() as stack:
        stack.enter_context(contextlib.redirect_stdout(sys.stderr))
        stack.callback(random.setstate, random.getstate())
        stack.callback(np.random.set_state, np.random.get_state())
        stack.enter_context(scopes.entries(os.environ, {"DISABLE_MULTIPROC": "1"}))
        stack.enter_context(scopes.entries(vars(lm_eval.evaluator), unasked))
        yield


def _manager(tasks: Sequence[str]) -> TaskManager:
    """Indexes the harness's own tasks only if need be, since that takes many seconds."""
    files = [task for task in tasks if task.endswith((".yaml", ".yml"))]
    for file in files:
        require(Path(file).is_file(), f"There is no task file {file}. Check the path.")
    groups = [Path(file).parent for file in files if re.search(rb"(?m)^group:", Path(file).read_bytes())]
    manager = TaskManager(include_path=groups, include_defaults=bool(groups) or len(files) < len(tasks))
    for name in tasks:
        if name not in files and name not in manager.task_index:
            hint = did_you_mean(name, manager.all_tasks)
            raise Error(f"The harness has no task {name}.{hint} `lm-eval ls tasks` lists them, or give a .yaml file.")
    return manager


def _metrics(results: dict[str, Any]) -> dict[str, Any]:
    """The harness names a metric "metric,filter", and most tasks have only the filter "none"."""
    return {
        name.removesuffix(",none"): None if value == "N/A" else float(value) if isinstance(value, float) else value
        for name, value in results.items()
        if "," in name
    }

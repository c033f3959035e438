"""The learning rate of a run whose `train.steps` was raised: it warms up from where it was to the new schedule."""

import contextlib
import json
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from gptjax.config import Config, OptimizerConfig
from gptjax.config.schema import fitted_warmup
from gptjax.storage.run.workdir import Workdir
from gptjax.training.optimizers import learning_rate

Raise = dict[str, int]  # As in run.json: after which `step`, `from` how many steps, and `to` how many.


@dataclass(frozen=True)
class Schedule:
    optimizer: OptimizerConfig  # Not resolved, since the warmup that fits depends on the steps.
    steps: int
    raises: Sequence[Raise] = ()

    def __call__(self, step: Any) -> jax.Array:
        """Of any step, so that a run which falls back to a checkpoint from before a raise still repeats itself."""
        lengths, reached = [*(each["from"] for each in self.raises), self.steps], [step]
        for each in reversed(self.raises):  # The last step that each schedule had a say in.
            reached.insert(0, jnp.minimum(reached[0], each["step"]))
        rate = self._unbroken(lengths[0], reached[0])
        for each, steps, at in zip(self.raises, lengths[1:], reached[1:], strict=True):
            start, target = each["step"], self._unbroken(steps, at)
            warmup = fitted_warmup(self.optimizer, steps).warmup_steps or OptimizerConfig.warmup_steps
            warmup = min(warmup, (steps - start + 1) // 2)
            no_gap = jnp.isclose(rate, self._unbroken(steps, start), rtol=1e-6, atol=0)
            warming = rate + (target - rate) * (at - start) / warmup
            rate = jnp.where(at <= start, rate, jnp.where(no_gap | (at - start >= warmup), target, warming))
        return rate

    def _unbroken(self, steps: int, step: Any) -> jax.Array:
        return learning_rate(fitted_warmup(self.optimizer, steps), steps, step)


def raises_of(config: Config, workdir: Workdir, step: int, data_is_short: bool) -> list[Raise]:
    """Those so far, and this start's if it leaves the run unlike an unbroken one. `config` is not yet resolved.

    With `data_is_short`, the data was cut to the length of the run's first start.
    """
    old, new = workdir.read_config().train.steps, config.train.steps
    # The record is written before the config, so a kill can leave a raise in it that never took effect.
    raises = [each for each in workdir.read_record().get("raised", []) if each["to"] <= old]
    if new == old:
        return raises
    before, after = Schedule(config.optimizer, old), Schedule(config.optimizer, new)
    differs = raises or data_is_short or any(before(at) != after(at) for at in (1, step))
    return [*raises, {"step": step, "from": old, "to": new}] if differs else raises


def first_difference(ours: Schedule, theirs: Schedule, run: Workdir, last: int) -> int | None:
    """The first step up to `last` at which `run`, whose schedule is `theirs`, had another rate than `ours` gives."""
    # Compiled, they are rounded as in the train step.
    wanted, had = map(np.asarray, jax.jit(lambda steps: (ours(steps), theirs(steps)))(jnp.arange(1, last + 1)))
    found = [*(np.flatnonzero(wanted != had)[:1] + 1).tolist()]
    found.append(run.read_record().get("branch", {}).get("schedule_differs_at"))
    # The first release kept no record of a raise, but its log shows one.
    for text in run.metrics_path.read_bytes().splitlines() if run.metrics_path.exists() else ():
        with contextlib.suppress(ValueError, LookupError, TypeError):
            line = json.loads(text)
            if not math.isclose(line["learning_rate"], wanted[line["step"] - 1], rel_tol=1e-4, abs_tol=1e-12):
                found.append(line["step"])
    return min((step for step in found if step and step <= last), default=None)

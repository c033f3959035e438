"""Measures each layer at every `train.diagnostics_every` steps.

A second program repeats the step and keeps only figures. The step's own program, and so the run, stays as it is.
"""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax

from gptjax.config import Config, extensions
from gptjax.data import Batch
from gptjax.model import Model, Params
from gptjax.run.task import Step, Task, falls_on
from gptjax.run.trainer import Trainer
from gptjax.training.step import Metrics, State, direction_of, step_gradient
from gptjax.training.trainable import LORA, trained

NAMES = "grad_norm", "update_ratio", "weight_norm", "residual_rms", "attention_logit_max"


class Diagnostics(Task):
    def __init__(self, trainer: Trainer, steps: range) -> None:
        self._every, self._queued = extensions.setting(trainer.config.train, "diagnostics_every"), dict[int, Metrics]()
        if self._every and steps[-1] // self._every * self._every in steps:
            pure = functools.partial(layer_figures, trainer.config, trainer.model, trainer.optimizer, trainer.passes)
            self._program = trainer.lower_beside(pure).compile()

    def before(self, number: int, state: State, batch: Batch) -> None:
        if falls_on(number, self._every):
            self._queued[number] = self._program(state, batch)

    def after(self, step: Step) -> None:
        if step.number in self._queued:
            found = jax.device_get(self._queued.pop(step.number))
            moved = step.metrics["loss"] is not None and step.metrics.get("skipped") is not True
            ratio_L = found.pop("direction_ratio") * step.metrics["learning_rate"]
            found["update_ratio"] = ratio_L if moved else np.zeros_like(ratio_L)
            # Among the step's own figures, which its checkpoint keeps if the run ends before they are logged.
            step.metrics["layers"] = {name: found[name].tolist() for name in NAMES}
        step.notable |= falls_on(step.number, self._every)


def layer_figures(config: Config, model: Model, optimizer: Any, passes: int, state: State, batch: Batch) -> Metrics:
    """Of the step that `train_step` takes from this state. It makes no new weights, which would need room."""

    def norms(tree: Params) -> jax.Array:
        stacked = jax.tree.leaves([tree.get("blocks"), tree.get(LORA)])
        squares = (jnp.square(x_L).sum(axis=tuple(range(1, x_L.ndim))) for x_L in stacked)
        return jnp.sqrt(sum(squares, jnp.zeros(config.model.num_layers)))

    _, gauges, gradient = step_gradient(config, model, passes, state, batch, state.step + 1, gauged=True)
    before = trained(config, state.params), state.optimizer
    direction, _ = direction_of(config, model, optimizer, gradient, optax.tree.norm(gradient), *before)
    return {
        "grad_norm": norms(gradient),
        "direction_ratio": norms(direction) / norms(state.params),
        "weight_norm": norms(state.params),
        "residual_rms": jnp.sqrt(gauges["squares"].sum(axis=1) / gauges["tokens"].sum(axis=1)),
        "attention_logit_max": gauges["logit"].max(axis=1),
    }

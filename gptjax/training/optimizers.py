"""Update rules and learning-rate schedules."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import optax

from gptjax.config import Config, OptimizerConfig, extensions
from gptjax.model import Params
from gptjax.ops.orthogonalize import orthogonalize
from gptjax.system.errors import require

DECAYED_ROLES = ("embedding", "position", "matrix", "head")


@extensions.register("optimizer", "adamw")
def adamw(config: Config, specs: Params) -> optax.GradientTransformation:
    # Under muP a matrix's updates shrink with its fan-in, since its entries all push an output the same way.
    matrices = jax.tree.map(lambda spec: spec.role == "matrix", specs)
    narrowed = optax.stateless(
        lambda updates, _: jax.tree.map(lambda u, hit: u / config.model.width_ratio if hit else u, updates, matrices)
    )
    # Checkpoints store the state under these names.
    return optax.named_chain(("adam", _adam(config.optimizer)), ("mup", narrowed), ("decay", _decay(config, specs)))


@extensions.register("optimizer", "muon")
def muon(config: Config, specs: Params) -> optax.GradientTransformation:
    """Orthogonalized momentum for each layer's matrices (Jordan et al., 2024), and AdamW for all else."""
    c = config.optimizer

    def orthogonal(momentum_LIO: jax.Array) -> jax.Array:
        # An orthogonal matrix's entries are about 1 / sqrt(its longer side). Under muP that is kept as it widens.
        size = c.muon_rms * (max(momentum_LIO.shape[-2:]) / config.model.width_ratio) ** 0.5
        return size * orthogonalize(momentum_LIO.astype(config.train.dtype)).astype(jnp.float32)

    rules = {
        "muon": optax.chain(
            optax.trace(c.muon_momentum, nesterov=True),
            optax.stateless(lambda updates, _: jax.tree.map(orthogonal, updates)),
        ),
        "adam": _adam(c),
    }
    labels = jax.tree.map(lambda spec: "muon" if spec.role == "matrix" else "adam", specs)
    return optax.named_chain(("by_role", optax.partition(rules, labels)), ("decay", _decay(config, specs)))


def _adam(config: OptimizerConfig) -> optax.GradientTransformation:
    return optax.scale_by_adam(config.beta1, config.beta2, config.epsilon)


def _decay(config: Config, specs: Params) -> optax.GradientTransformation:
    def decay(rate: float, roles: tuple[str, ...]) -> optax.GradientTransformation:
        return optax.add_decayed_weights(rate, jax.tree.map(lambda spec: spec.role in roles, specs))

    usual = decay(config.optimizer.weight_decay, DECAYED_ROLES)
    if all(spec.role != "ngram" for spec in jax.tree.leaves(specs)):  # Checkpoints know this state's shape.
        return usual
    return optax.chain(usual, decay(extensions.setting(config.optimizer, "ngram_decay"), ("ngram",)))


def build_optimizer(config: Config, specs: Params) -> optax.GradientTransformation:
    """It gives a direction, which the step scales by the learning rate.

    So the schedule reads the run's own step, and no second counter can drift from it.
    """
    blamed = functools.partial(extensions.using, "optimizer", config.optimizer)
    with blamed() as make:
        rule = make(config, specs)
        require(hasattr(rule, "init") and hasattr(rule, "update"), "It must return an Optax transformation.")

    @blamed()
    def update(gradient: Params, state: Any, params: Any = None) -> tuple:
        direction, state = rule.update(gradient, state, params)
        shapes = [jax.tree.map(jnp.shape, tree) for tree in (direction, gradient)]
        require(shapes[0] == shapes[1], "Its updates must have the shapes of the weights.")
        return direction, state

    return optax.GradientTransformation(blamed()(rule.init), update)


# From 1 to 0, as the share of the steps after the warmup goes from 0 to 1.
SCHEDULES: dict[str, Callable[[jax.Array, OptimizerConfig], jax.Array]] = {
    "cosine": lambda done, _: (1 + jnp.cos(jnp.pi * done)) / 2,
    "linear": lambda done, _: 1 - done,
    "wsd": lambda done, config: jnp.minimum(1, (1 - done) / config.decay_fraction),
    "constant": lambda done, _: jnp.ones_like(done),
}


def learning_rate(config: OptimizerConfig, steps: int, step: jax.Array) -> jax.Array:
    """The rate of `step`, counted from 1: at its peak on the warmup's last step, at its floor on the run's."""
    warmup = config.warmup_steps
    start = max(warmup, 1)
    height = SCHEDULES[config.schedule]((step - start) / max(steps - start, 1), config)
    height = jnp.maximum(height, 0)  # XLA divides by a rounded reciprocal, which can overshoot the end.
    decayed = config.final_fraction + (1 - config.final_fraction) * height
    return config.learning_rate * jnp.where(step < warmup, step / start, decayed)

"""The train step, a pure function from a state and a batch to the next state and its metrics."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax

from gptjax.config import Config
from gptjax.data import Batch
from gptjax.model import Model, Params
from gptjax.ops.sharding import batch_shards, constrain, sum_over_replicas
from gptjax.training.objective import Objective, build_objective
from gptjax.training.optimizers import learning_rate


class State(NamedTuple):
    step: jax.Array  # The steps taken so far.
    seed: jax.Array
    params: Params
    optimizer: Any


def seed_key(seed: jax.Array, step: jax.Array | int) -> jax.Array:
    """Step 0 draws the initial weights, and each later one its dropout."""
    return jax.random.fold_in(jax.random.key(seed), step)


def row_keys(key: jax.Array, rows_B: jax.Array) -> jax.Array:
    """A key for each row of the whole batch, so that no draw depends on how the batch is split."""
    return jax.vmap(jax.random.fold_in, (None, 0))(key, rows_B)


def loss_and_gradient(
    model: Model, objective: Objective, passes: int, params: Params, batch: Batch, key: jax.Array
) -> tuple:
    """The mean loss of the whole batch and its gradient, summed over `passes` microbatches."""
    # Dividing by the whole batch's count is what makes microbatches with unequal counts add up.
    tokens = jnp.maximum(batch.weights_BT.sum(), 1)

    @jax.value_and_grad
    def one_pass(params: Params, microbatch: Batch, rows_B: jax.Array) -> jax.Array:
        inputs_BT, _, _, segments_BT = microbatch
        x_BTD, head, _ = model.forward(params, inputs_BT, segments_BT=segments_BT, keys_B=row_keys(key, rows_B))
        return objective.loss(x_BTD, head, microbatch) / tokens

    def split(x: jax.Array) -> jax.Array:
        """Each pass takes rows from every device's own share, so no row moves."""
        x = x.reshape(batch_shards(), passes, -1, *x.shape[1:]).swapaxes(0, 1).reshape(passes, -1, *x.shape[1:])
        return constrain(x, None, "batch", *[None] * (x.ndim - 2))

    def all_passes(params: Params, rows: tuple) -> tuple:
        def add_pass(total: tuple, rows: tuple) -> tuple:
            return jax.tree.map(jnp.add, total, one_pass(params, *rows)), None

        if passes == 1:
            return one_pass(params, *rows)
        zeros = jnp.zeros(()), jax.tree.map(jnp.zeros_like, params)
        return jax.lax.scan(add_pass, zeros, jax.tree.map(split, rows))[0]

    return sum_over_replicas(all_passes, params, (batch, jnp.arange(len(batch.inputs_BT))))


def train_step(
    config: Config,
    model: Model,
    optimizer: optax.GradientTransformation,
    passes: int,
    state: State,
    batch: Batch,
) -> tuple[State, dict[str, jax.Array]]:
    step, objective = state.step + 1, build_objective(config, model)
    key, rows = seed_key(state.seed, step), len(batch.inputs_BT)
    batch = objective.examples(batch, row_keys(key, rows + jnp.arange(rows)))  # Dropout has the keys below these.
    with model.execution.precision_scope():
        loss, gradient = loss_and_gradient(model, objective, passes, state.params, batch, key)

    norm = optax.tree.norm(gradient)
    rate = learning_rate(config.optimizer, config.train.steps, step)

    def update(params: Params, moments: Any) -> tuple[Params, Any]:
        limit = config.optimizer.clip_norm
        clipped = optax.tree.scale(limit / jnp.maximum(norm, limit), gradient) if limit else gradient
        with model.execution.precision_scope():
            direction, moments = optimizer.update(clipped, moments, params)
        return optax.tree.add_scale(params, -rate, direction), moments

    # A batch with every target masked teaches nothing, so momentum and decay must not act on it either.
    params, moments = jax.lax.cond(batch.weights_BT.any(), update, lambda *same: same, state.params, state.optimizer)
    return State(step, state.seed, params, moments), {"loss": loss, "learning_rate": rate, "grad_norm": norm}


def evaluation_sums(
    config: Config, model: Model, params: Params, batch: Batch, first_row: jax.Array, token_bytes_V: jax.Array
) -> jax.Array:
    """The nats, tokens and bytes of the objective's targets. The examples are the same for every step and seed."""
    objective = build_objective(config, model)
    batch = objective.examples(batch, row_keys(jax.random.key(0), first_row + jnp.arange(len(batch.inputs_BT))))
    with model.execution.precision_scope():
        x_BTD, head, _ = model.forward(params, batch.inputs_BT, segments_BT=batch.segments_BT)
        nats = Objective.loss(objective, x_BTD, head, batch)
    return jnp.stack([nats, batch.weights_BT.sum(), jnp.sum(token_bytes_V[batch.targets_BT] * batch.weights_BT)])

"""The train step, a pure function from a state and a batch to the next state and its metrics."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax

from gptjax.config import Config, extensions
from gptjax.data import Batch
from gptjax.model import Model, Params
from gptjax.model.gauges import GAUGES
from gptjax.model.part import FIGURES, LOSSES
from gptjax.ops.sharding import batch_shards, constrain, sum_over_replicas
from gptjax.system.errors import require
from gptjax.training.objective import OWN, Frozen, Objective, build_objective, examples, loss_layer
from gptjax.training.optimizers import learning_rate
from gptjax.training.spikes import Recent, judge
from gptjax.training.trainable import adapted, replaced, saved, trained

Metrics = dict[str, jax.Array]
_LOGGED_BY = {"layers": "diagnostics_every", "skipped": "skip_spikes"}  # With the key off, the name is free.


class State(NamedTuple):
    step: jax.Array  # The steps taken so far.
    seed: jax.Array
    params: Params
    optimizer: Any
    frozen: dict[str, Frozen] | None = None  # The models that the objective runs.
    recent: Recent | None = None  # Under `train.skip_spikes`.

    def stored(self, config: Config) -> "State":
        """What a checkpoint holds."""
        return self._replace(params=saved(config, self.params), frozen=None)


def seed_key(seed: jax.Array, step: jax.Array | int) -> jax.Array:
    """Step 0 draws the initial weights, and each later one its dropout."""
    return jax.random.fold_in(jax.random.key(seed), step)


def row_keys(key: jax.Array, rows_B: jax.Array) -> jax.Array:
    """A key for each row of the whole batch, so that no draw depends on how the batch is split."""
    return jax.vmap(jax.random.fold_in, (None, 0))(key, rows_B)


def losses(
    config: Config, model: Model, params: Params, frozen: Any, batch: Batch, keys_B: Any, whole: tuple, gauged: bool
) -> tuple[jax.Array, Metrics]:
    """A microbatch's part of what is differentiated, and of each metric. `whole` counts a batch's rows and targets."""
    side, (rows, targets), params = [FIGURES, LOSSES], whole, adapted(config, params)
    (x_BTD, head, _), blocks = model.forward(
        params, batch.inputs_BT, segments_BT=batch.segments_BT, keys_B=keys_B, mutable=side + [GAUGES] * gauged
    )
    layer = loss_layer(config, model, lambda name, batch: frozen[name].run(batch), batch, keys_B)
    loss, own = layer.apply({"params": params.get(OWN, {})}, x_BTD, head, mutable=side)

    # Dividing by the whole batch's count is what makes microbatches with unequal counts add up.
    metrics, share = {"loss": loss / targets}, batch.weights_BT.sum() / targets
    total = metrics["loss"]
    for collection in side:
        values = {name: value_L * len(keys_B) / rows for name, value_L in blocks.get(collection, {}).items()}
        for name, value in own.get(collection, {}).items():
            if any(name in names for names in blocks.values()):
                raise extensions.Blamed(f"train.objective={config.train.objective} and a layer both log {name!r}.")
            values[name] = jnp.where(share > 0, value * share, 0)
        if collection == LOSSES:
            values = {name: value.sum() for name, value in values.items()}
            total = sum(values.values(), total)
        metrics |= values
    return total, blocks[GAUGES] if gauged else metrics


def metrics_and_gradient(
    config: Config,
    model: Model,
    passes: int,
    params: Params,
    batch: Batch,
    key: jax.Array,
    frozen: Any = None,
    gauged: bool = False,
) -> tuple[Metrics, Params]:
    """Of the whole batch, summed over `passes` microbatches. The gradient has only the weights that train.

    If `gauged`, the blocks' gauges take the metrics' place, each by layer and row.
    """
    whole = len(batch.inputs_BT), jnp.maximum(batch.weights_BT.sum(), 1)
    # An extension may look across rows, as a balancing loss does, so it gets the same microbatches on any mesh.
    rows_apart = not (extensions.chosen("model", config.model) or extensions.chosen("train", config.train))

    def one_pass(params: Params, frozen: Any, microbatch: Batch, rows_B: jax.Array) -> tuple[Params, Metrics]:
        def of(part: Params) -> tuple:
            keys_B = row_keys(key, rows_B)
            return losses(config, model, replaced(params, part), frozen, microbatch, keys_B, whole, gauged)

        def among_all_rows(x_LB: jax.Array) -> jax.Array:
            """With zeros for the others, so that sums over passes and replicas only gather the rows."""
            return jnp.where(rows_B[:, None] == jnp.arange(whole[0]), x_LB[:, :, None], 0).sum(axis=1)

        gradient, metrics = jax.grad(of, has_aux=True)(trained(config, params))
        return gradient, jax.tree.map(among_all_rows, metrics) if gauged else metrics

    def split(x: jax.Array) -> jax.Array:
        """Where rows are apart, each pass takes some from every device's own share, so that none moves."""
        shares, x = (batch_shards(), x) if rows_apart else (1, constrain(x, *[None] * x.ndim))
        x = x.reshape(shares, passes, -1, *x.shape[1:]).swapaxes(0, 1).reshape(passes, -1, *x.shape[1:])
        return constrain(x, None, "batch", *[None] * (x.ndim - 2))

    def all_passes(weights: tuple, rows: tuple) -> tuple:
        def add_pass(total: Params, rows: tuple) -> tuple:
            gradient, metrics = one_pass(*weights, *rows)
            return jax.tree.map(jnp.add, total, gradient), metrics

        if passes == 1:
            return one_pass(*weights, *rows)[::-1]
        zeros = jax.tree.map(jnp.zeros_like, trained(config, weights[0]))
        metrics_P: Metrics
        gradient, metrics_P = jax.lax.scan(add_pass, zeros, jax.tree.map(split, rows))
        return jax.tree.map(lambda value_P: value_P.sum(axis=0), metrics_P), gradient

    inputs = (params, frozen), (batch, jnp.arange(len(batch.inputs_BT)))
    return sum_over_replicas(all_passes, *inputs) if rows_apart else all_passes(*inputs)


def step_gradient(
    config: Config, model: Model, passes: int, state: State, batch: Batch, step: jax.Array, gauged: bool = False
) -> tuple[Batch, Metrics, Params]:
    """The objective's examples at this step, with their metrics and gradient."""
    key, rows = seed_key(state.seed, step), len(batch.inputs_BT)
    batch = examples(config, model, batch, row_keys(key, rows + jnp.arange(rows)))  # Dropout has the keys below these.
    with model.execution.precision_scope():
        return batch, *metrics_and_gradient(config, model, passes, state.params, batch, key, state.frozen, gauged)


def direction_of(
    config: Config, model: Model, optimizer: Any, gradient: Params, norm: jax.Array, params: Params, moments: Any
) -> tuple[Params, Any]:
    """What the optimizer makes of the clipped gradient, and its next state."""
    limit = config.optimizer.clip_norm
    clipped = optax.tree.scale(limit / jnp.maximum(norm, limit), gradient) if limit else gradient
    with model.execution.precision_scope():
        return optimizer.update(clipped, moments, params)


def train_step(
    config: Config, model: Model, optimizer: Any, passes: int, state: State, batch: Batch, schedule: Any = None
) -> tuple[State, Metrics]:
    step = state.step + 1
    batch, metrics, gradient = step_gradient(config, model, passes, state, batch, step)
    for name, key in _LOGGED_BY.items():
        taken = name in metrics and extensions.setting(config.train, key)
        require(not taken, f"An extension logs {name!r}, and so does train.{key}. Rename the extension's figure.")

    norm = optax.tree.norm(gradient)
    rate = schedule(step) if schedule else learning_rate(config.optimizer, config.train.steps, step)

    def update(params: Params, moments: Any) -> tuple[Params, Any]:
        direction, moments = direction_of(config, model, optimizer, gradient, norm, params, moments)
        return optax.tree.add_scale(params, -rate, direction), moments

    # A batch with every target masked teaches nothing, so momentum and decay must not act on it either.
    learns = scored = batch.weights_BT.any()
    if state.recent:
        judged = judge(config.train, state.recent, metrics["loss"], norm)
        counts = scored | ~jnp.isfinite(metrics["loss"] + norm)
        skip, recent = optax.tree.where(counts, judged, (False, state.recent))
        learns, state, metrics = scored & ~skip, state._replace(recent=recent), metrics | {"skipped": skip}
    params, moments = jax.lax.cond(learns, update, lambda *same: same, trained(config, state.params), state.optimizer)
    state = state._replace(step=step, params=replaced(state.params, params), optimizer=moments)
    return state, metrics | {"learning_rate": rate, "grad_norm": norm, "any_scored": scored.astype(jnp.int32)}


def evaluation_sums(
    config: Config, model: Model, params: Params, batch: Batch, first_row: jax.Array, token_bytes_V: jax.Array
) -> jax.Array:
    """The nats, tokens and bytes of the objective's targets. The examples are the same for every step and seed."""
    batch = examples(config, model, batch, row_keys(jax.random.key(0), first_row + jnp.arange(len(batch.inputs_BT))))
    with model.execution.precision_scope():
        x_BTD, head, _ = model.forward(adapted(config, params), batch.inputs_BT, segments_BT=batch.segments_BT)
        nats = Objective.loss(build_objective(config, model), x_BTD, head, batch)
    return jnp.stack([nats, batch.weights_BT.sum(), jnp.sum(token_bytes_V[batch.targets_BT] * batch.weights_BT)])

"""Tells a spike from the steps before it, for `train.skip_spikes`."""

from typing import NamedTuple

import jax
import jax.numpy as jnp

from gptjax.config import TrainConfig, extensions

WINDOW = 32  # Steps to compare with. Over more, the loss's early fall would pass for its deviation.
FEWEST = 10  # With fewer, only what is not finite is skipped.
PATIENCE = 20  # After so many skips in a row it is no spike: the run has changed.


class Recent(NamedTuple):
    values_W2: jax.Array  # Each step's loss and the logarithm of its gradient's norm, newest first.
    filled: jax.Array  # How many of those there are yet.
    skips: jax.Array  # In a row, up to now.


def nothing_recent(train: TrainConfig) -> Recent | None:
    """What a run starts with."""
    if not extensions.setting(train, "skip_spikes"):
        return None
    return Recent(jnp.zeros((WINDOW, 2)), jnp.zeros((), jnp.int32), jnp.zeros((), jnp.int32))


def judge(train: TrainConfig, recent: Recent, loss: jax.Array, norm: jax.Array) -> tuple[jax.Array, Recent]:
    """Whether to skip this step, and what to remember."""
    new_2 = jnp.stack([loss, jnp.log(norm + 1e-12)])  # A healthy run's norms have a long tail, and their logs do not.
    filled_W1 = jnp.arange(WINDOW)[:, None] < jnp.maximum(recent.filled, 1)
    mean_2, deviation_2 = recent.values_W2.mean(0, where=filled_W1), recent.values_W2.std(0, where=filled_W1)
    # Values that have hardly moved must not make a spike of the least change.
    deviation_2 = jnp.maximum(deviation_2, jnp.stack([0.01 * abs(mean_2[0]) + 1e-3, 0.15]))

    finite = jnp.isfinite(new_2).all()
    high = (recent.filled >= FEWEST) & (new_2 > mean_2 + extensions.setting(train, "skip_spikes") * deviation_2).any()
    # A step that is neither finite nor skipped ends the run. A short run must get there too.
    skip = jnp.where(finite, high & (recent.skips < PATIENCE), recent.skips < min(PATIENCE, train.steps // 2))

    # A spike counts as a mildly high value, and a stretch of them as one: they hide no others, unless they are common.
    new_2 = jnp.where(skip, jnp.minimum(new_2, mean_2 + 2 * deviation_2), new_2)
    counts = finite & ~(skip & (recent.skips > 0))
    values_W2 = jnp.where(counts, jnp.concatenate([new_2[None], recent.values_W2[:-1]]), recent.values_W2)
    filled = jnp.where(high & ~skip, 1, jnp.minimum(recent.filled + counts, WINDOW))
    return skip, Recent(values_W2, filled, jnp.where(skip, recent.skips + 1, 0))

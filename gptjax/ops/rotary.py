"""Rotary positions, and Llama 3.1's way to stretch them over a longer context."""

import jax
import jax.numpy as jnp
import numpy as np

from gptjax.config import ModelConfig
from gptjax.config.model import rope_scaling


def frequency_factors(config: ModelConfig) -> np.ndarray | None:
    """What divides the frequency of each of a head's E/2 pairs of channels. None if the config has no scaling."""
    if (scaling := rope_scaling(config)) is None:
        return None
    half = config.head_width // 2
    turns = scaling.original_context * config.rope_theta ** -(np.arange(half) / half) / (2 * np.pi)
    speeds = np.interp(turns, [scaling.low_freq_factor, scaling.high_freq_factor], [1 / scaling.factor, 1])
    return (1 / speeds).astype(np.float32)


def rotate(x_BTHE: jax.Array, positions_BT: jax.Array, theta: float, factors: np.ndarray | None = None) -> jax.Array:
    """Rotary positions. Channel i turns with channel i + E/2, as in transformers' Llama."""
    half = x_BTHE.shape[-1] // 2
    frequencies = theta ** -(jnp.arange(half) / half)
    angles = positions_BT[:, :, None, None] * (frequencies if factors is None else frequencies / factors)
    inputs = x_BTHE.astype(jnp.float32), jnp.cos(angles), jnp.sin(angles)
    if x_BTHE.shape[1] == 1:
        return plain_turn(*inputs).astype(x_BTHE.dtype)
    return jax.lax.platform_dependent(*inputs, cpu=turn_by_product, default=plain_turn).astype(x_BTHE.dtype)


def plain_turn(x_E: jax.Array, cos: jax.Array, sin: jax.Array) -> jax.Array:
    a, b = jnp.split(x_E, 2, axis=-1)
    return jnp.concatenate([a * cos - b * sin, b * cos + a * sin], axis=-1)


def turn_by_product(x_E: jax.Array, cos: jax.Array, sin: jax.Array) -> jax.Array:
    """A CPU joins two halves one number at a time, which takes several times as long as swapping them by a product."""
    E = x_E.shape[-1]
    cos_E, sin_E = jax.lax.optimization_barrier((jnp.concatenate([cos, cos], -1), jnp.concatenate([-sin, sin], -1)))
    return x_E * cos_E + x_E @ np.roll(np.eye(E, dtype=np.float32), E // 2, axis=0) * sin_E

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
    cos, sin = jnp.cos(angles), jnp.sin(angles)
    a, b = jnp.split(x_BTHE.astype(jnp.float32), 2, axis=-1)
    return jnp.concatenate([a * cos - b * sin, b * cos + a * sin], axis=-1).astype(x_BTHE.dtype)

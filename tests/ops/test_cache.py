"""The CPU's attention for a long piece of a prefill, against NumPy."""

import jax
import numpy as np
import pytest

from gptjax.ops.cache import SQUARE, Cache, attend_in_squares
from gptjax.ops.mask import Mask


@pytest.mark.parametrize("window", [None, 70])
def test_attention_in_squares(window):
    """Two rows at different places, one of them off the squares' edges, with two queries to each key's head."""
    random, T, S = np.random.default_rng(0), 2 * SQUARE, 4 * SQUARE
    q, (k, v) = np.float32(random.normal(size=(2, T, 4, 8))), np.float32(random.normal(size=(2, 2, 2, S, 8)))
    positions = np.int32([[0], [SQUARE + 30]]) + np.arange(T, dtype=np.int32)
    distance = positions[:, :, None, None] - np.arange(S)
    weights = np.exp(np.einsum("bthe,bhse->bths", np.float64(q), k.repeat(2, axis=1)) / 8**0.5)
    weights *= (distance >= 0) & (distance < (window or S))
    expected = np.einsum("bths,bhse->bthe", weights / weights.sum(axis=-1, keepdims=True), v.repeat(2, axis=1))
    found = jax.jit(attend_in_squares)(q, Cache(k, v), positions, Mask(window=window))
    np.testing.assert_allclose(found, expected, atol=1e-5)

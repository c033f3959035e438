"""The keys and values that decoding keeps, so that each new token costs one position's work."""

import math
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp

from gptjax.config import ModelConfig
from gptjax.ops import one_row
from gptjax.ops.mask import CAUSAL, Mask

BLOCK_SLOTS = 64
SQUARE = 128  # The queries and slots that a CPU takes together in a long piece of a prefill.
MOST_SCORES = 2**26  # That a GPU holds at once.
_MASKED = -1e30


class Cache(NamedTuple):
    """One attention's. A token's keys and values lie in the slot of its position."""

    k_BKSE: jax.Array
    v_BKSE: jax.Array

    @classmethod
    def empty(cls, config: ModelConfig, rows: int, slots: int, execution: Any = None) -> list[Self]:
        """One for each layer, in the type of the model's `execution`."""
        shape = (rows, config.kv_heads, slots + -slots % BLOCK_SLOTS, config.head_width)
        dtype = execution.dtype if execution else "float32"
        return [cls(jnp.zeros(shape, dtype), jnp.zeros(shape, dtype)) for _ in range(config.num_layers)]

    def store(self, k_BTKE: jax.Array, v_BTKE: jax.Array, positions_BT: jax.Array) -> "Cache":
        return Cache(_store(self.k_BKSE, k_BTKE, positions_BT), _store(self.v_BKSE, v_BTKE, positions_BT))

    def attend(
        self, q_BTHE: jax.Array, k_BTKE: jax.Array, v_BTKE: jax.Array, positions_BT: jax.Array
    ) -> tuple[jax.Array, "Cache"]:
        """Stores the new keys and values, then attends up to each query's own. A row's positions are consecutive."""
        cache = self.store(k_BTKE, v_BTKE, positions_BT)
        return cached_attention(q_BTHE, cache, positions_BT), cache


def _store(cached_BKSE: jax.Array, new_BTKE: jax.Array, positions_BT: jax.Array) -> jax.Array:
    if len(new_BTKE) == 1:  # XLA would turn a scatter of one row into a copy of the whole cache.
        return jax.lax.dynamic_update_slice_in_dim(cached_BKSE, new_BTKE.swapaxes(1, 2), positions_BT[0, 0], axis=2)
    return cached_BKSE.at[jnp.arange(len(new_BTKE))[:, None], :, positions_BT].set(new_BTKE)


@jax.jit
def cached_attention(q_BTHE: jax.Array, cache: Cache, positions_BT: jax.Array, mask: Mask = CAUSAL) -> jax.Array:
    """Over a cache that holds the queries' own keys already. Each row is one document, at consecutive positions."""
    cpu = _attend_in_one_kernel if one_row.applies(q_BTHE[:, :, 0]) else attend_in_squares
    inputs = q_BTHE, cache, positions_BT, mask
    return jax.lax.platform_dependent(*inputs, cpu=cpu, tpu=attend_to_used, default=attend_to_all)


def attend_to_used(
    q_BTHE: jax.Array, cache: Cache, positions_BT: jax.Array, mask: Mask = CAUSAL, slots: int = BLOCK_SLOTS
) -> jax.Array:
    """Reads only the blocks that some query sees, so that a short text or window does not pay for a long cache."""
    first = jnp.maximum(mask.first_key(positions_BT.min()), 0) // slots if mask.window else 0
    return _attend_in_blocks(q_BTHE, cache, positions_BT, mask, slots, first, positions_BT.max() // slots + 1)


def attend_in_squares(q_BTHE: jax.Array, cache: Cache, positions_BT: jax.Array, mask: Mask = CAUSAL) -> jax.Array:
    """Many queries go a few at a time, so that the early ones skip the later keys, and the scores stay few."""
    B, T = positions_BT.shape
    if T % SQUARE or cache.k_BKSE.shape[2] % SQUARE:
        return attend_to_used(q_BTHE, cache, positions_BT, mask)
    parts = [x.reshape(B, -1, SQUARE, *x.shape[2:]).swapaxes(0, 1) for x in (q_BTHE, positions_BT)]
    out_NBTHE = jax.lax.map(lambda part: attend_to_used(part[0], cache, part[1], mask, SQUARE), parts)
    return out_NBTHE.swapaxes(0, 1).reshape(q_BTHE.shape)


def _attend_in_one_kernel(q_BTHE: jax.Array, cache: Cache, positions_BT: jax.Array, mask: Mask) -> jax.Array:
    """There a block has no overhead, and small ones read less."""
    return one_row.as_one_kernel(lambda: attend_to_used(q_BTHE, cache, positions_BT, mask, BLOCK_SLOTS // 4))


def attend_to_all(q_BTHE: jax.Array, cache: Cache, positions_BT: jax.Array, mask: Mask = CAUSAL) -> jax.Array:
    """For GPUs, where the host would have to read whether to stop after each block. So the blocks are few and fixed."""
    S, queries = cache.k_BKSE.shape[2], math.prod(q_BTHE.shape[:3])
    seen = (mask.window or S) + q_BTHE.shape[1] - 1
    if (seen := seen + -seen % BLOCK_SLOTS) < S:  # Each row's window is cut out first.
        first_B = jnp.clip(mask.first_key(positions_BT[:, 0]), 0, S - seen)
        cut = jax.vmap(lambda x_KSE, first: jax.lax.dynamic_slice_in_dim(x_KSE, first, seen, axis=1))
        cache, positions_BT, S = Cache(*(cut(x, first_B) for x in cache)), positions_BT - first_B[:, None], seen
    fitting = range(BLOCK_SLOTS, min(S, MOST_SCORES // queries) + 1, BLOCK_SLOTS)
    slots = max((slots for slots in fitting if S % slots == 0), default=BLOCK_SLOTS)
    return _attend_in_blocks(q_BTHE, cache, positions_BT, mask, slots, 0, S // slots)


def _attend_in_blocks(
    q_BTHE: jax.Array, cache: Cache, positions_BT: jax.Array, mask: Mask, slots: int, first: Any, end: Any
) -> jax.Array:
    """Reads `slots` at a time. The softmax and the sums are in float32, whatever the type of the cache."""
    (B, T, H, E), K = q_BTHE.shape, cache.k_BKSE.shape[1]
    q_BKGTE = (q_BTHE.astype(jnp.float32) * E**-0.5).swapaxes(1, 2).reshape(B, K, H // K, T, E)

    def add_block(block: jax.Array, softmax: tuple) -> tuple:
        peak, total, out_BKGTE = softmax
        start = block * slots
        k_BKSE, v_BKSE = (jax.lax.dynamic_slice_in_dim(x, start, slots, 2, allow_negative_indices=False) for x in cache)
        visible = mask.reaches(positions_BT[:, None, None, :, None] - (start + jnp.arange(slots)))
        scores = jnp.where(visible, _scores(q_BKGTE, k_BKSE), _MASKED)
        new_peak = jnp.maximum(peak, scores.max(axis=-1, keepdims=True))
        weights, decay = jnp.exp(scores - new_peak), jnp.exp(peak - new_peak)
        total = decay * total + weights.sum(axis=-1, keepdims=True)
        return new_peak, total, decay * out_BKGTE + _mix(weights, v_BKSE)

    zeros = jnp.zeros((B, K, H // K, T, 1))
    initial = zeros + _MASKED, zeros, jnp.zeros_like(q_BKGTE)
    _, total, out_BKGTE = jax.lax.fori_loop(first, end, add_block, initial)
    return (out_BKGTE / total).reshape(B, H, T, E).swapaxes(1, 2).astype(q_BTHE.dtype)


def _scores(q_BKGTE: jax.Array, k_BKSE: jax.Array) -> jax.Array:
    if q_BKGTE.shape[3] == 1:  # A sum reads the block where it lies, while a dot would copy it out first.
        return (q_BKGTE[..., None, :] * k_BKSE[:, :, None, None]).sum(axis=-1)
    return _dot("bkgte,bkse->bkgts", q_BKGTE, k_BKSE)


def _mix(weights_BKGTS: jax.Array, v_BKSE: jax.Array) -> jax.Array:
    if weights_BKGTS.shape[3] == 1:
        return (weights_BKGTS[..., None] * v_BKSE[:, :, None, None]).sum(axis=-2)
    return _dot("bkgts,bkse->bkgte", weights_BKGTS, v_BKSE)


def _dot(equation: str, x: jax.Array, cached: jax.Array) -> jax.Array:
    return jnp.einsum(equation, x.astype(cached.dtype), cached, preferred_element_type=jnp.float32)

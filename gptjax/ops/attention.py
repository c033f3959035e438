"""Causal attention: the plain form, the blocked form for CPUs, and the choice of kernel.

Every kernel takes queries `[B, T, H, E]` and keys and values `[B, T, K, E]`, where `K` divides `H`. It
follows a `Mask`, and `block` tunes the kernels that work in blocks.
"""

import functools
import math
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax.ad_checkpoint import checkpoint_name

from gptjax.ops.accelerators import RESULT_NAME, cudnn_attention, cudnn_obstacle, splash_attention, splash_obstacle
from gptjax.ops.barriers import cpu_barrier
from gptjax.ops.mask import CAUSAL, Mask
from gptjax.system.errors import Error

BLOCK_ROWS = 256
_MASKED = -1e30  # Finite, so that a row with nothing to attend to gives no NaN.


def attention_weights(q_BTHE: jax.Array, k_BSKE: jax.Array, mask: Mask) -> jax.Array:
    """`[B, K, H / K, T, S]`, in float32: how much each query takes of each key's value."""
    B, T, _, E = q_BTHE.shape
    q_BTKGE = q_BTHE.reshape(B, T, k_BSKE.shape[2], -1, E)
    scores = jnp.einsum("btkge,bske->bkgts", q_BTKGE, k_BSKE, preferred_element_type=jnp.float32) * E**-0.5
    return jax.nn.softmax(jnp.where(mask.between(slice(0, T), slice(0, T))[:, None, None], scores, _MASKED))


def largest_logit(q_BTHE: jax.Array, k_BSKE: jax.Array, mask: Mask) -> jax.Array:
    """`[B]`: the highest score that `attention_weights` gives its softmax, padding aside.

    It takes a square of scores at a time, which is about as large as the queries, whatever their length.
    """
    B, T, _, E = q_BTHE.shape
    side = min(T, 2 ** math.ceil(math.log2(64 * T) / 2))
    squares = [(start, key) for first, start, end in _blocks(T, mask, side) for key in range(first, end, side)]
    segments_BT = jnp.zeros((1, T), jnp.int32) if mask.segments_BT is None else mask.segments_BT

    def largest_in(corner_2: jax.Array) -> jax.Array:
        part = functools.partial(jax.lax.dynamic_slice_in_dim, slice_size=side, axis=1)
        queries, keys = (functools.partial(part, start_index=at) for at in corner_2)
        q_BTKGE = queries(q_BTHE).reshape(B, side, k_BSKE.shape[2], -1, E)
        scores = _dot("btkge,bske->bkgts", q_BTKGE, keys(k_BSKE))
        distance_TS = corner_2[0] - corner_2[1] + jnp.arange(side)[:, None] - jnp.arange(side)
        own_BT1 = queries(segments_BT)[:, :, None]
        visible_BTS = mask.reaches(distance_TS) & (own_BT1 == keys(segments_BT)[:, None]) & (own_BT1 >= 0)
        return jnp.where(visible_BTS[:, None, None], scores, -jnp.inf).max(axis=(1, 2, 3, 4))

    # The last square overlaps the one before it, rather than the end.
    return jax.lax.map(largest_in, jnp.minimum(jnp.array(squares), T - side)).max(axis=0) * E**-0.5


def plain_attention(
    q: jax.Array, k: jax.Array, v: jax.Array, mask: Mask = CAUSAL, block: int | None = None
) -> jax.Array:
    """Attention as it is defined."""
    out_BTKGE = jnp.einsum("bkgts,bske->btkge", attention_weights(q, k, mask).astype(v.dtype), v)
    return checkpoint_name(out_BTKGE.reshape(q.shape), RESULT_NAME)


def blocked_attention(
    q: jax.Array, k: jax.Array, v: jax.Array, mask: Mask = CAUSAL, block: int | None = None
) -> jax.Array:
    """Takes the queries a block at a time, each against only the blocks of keys that it may see."""
    group = q.shape[2] // k.shape[2]
    if group > 1:
        k, v = jnp.repeat(k, group, axis=2), jnp.repeat(v, group, axis=2)
    q, k, v = (x.swapaxes(1, 2) for x in (q * q.shape[-1] ** -0.5, k, v))
    return _blocked(_blocks(q.shape[2], mask, block), q, k, v, mask).swapaxes(1, 2)


def _blocks(length: int, mask: Mask, block: int | None) -> tuple[tuple[int, int, int], ...]:
    """For each block of queries: its first key, its start and its end."""
    rows = block or (BLOCK_ROWS // 2 if mask.window and mask.window < BLOCK_ROWS else BLOCK_ROWS)
    starts = range(0, length, rows)
    return tuple((max(0, mask.first_key(start)) // rows * rows, start, min(start + rows, length)) for start in starts)


def blocked_scores(length: int, window: int | None, block: int | None) -> float:
    """How many keys the blocked form scores for a query, on average."""
    return (
        sum((end - start) * (end - first) for first, start, end in _blocks(length, Mask(window=window), block)) / length
    )


def _dot(equation: str, a: jax.Array, b: jax.Array) -> jax.Array:
    return jnp.einsum(equation, a, b, preferred_element_type=jnp.float32)


def _blocked_forward(
    blocks: tuple, q_BHTE: jax.Array, k_BHTE: jax.Array, v_BHTE: jax.Array, mask: Mask
) -> tuple[jax.Array, tuple]:
    """Divides the output by the softmax's sum, rather than the weights, which are many more."""
    outputs, weights, sums = [], [], []
    for first, start, end in blocks:
        scores = _dot("bhte,bhse->bhts", q_BHTE[:, :, start:end], k_BHTE[:, :, first:end])
        scores = jnp.where(mask.between(slice(start, end), slice(first, end))[:, None], scores, _MASKED)
        exponentials = jnp.exp(scores - scores.max(axis=-1, keepdims=True))
        sums.append(exponentials.sum(axis=-1, keepdims=True))
        weights.append(exponentials.astype(v_BHTE.dtype))
        outputs.append(_dot("bhts,bhse->bhte", weights[-1], v_BHTE[:, :, first:end]))
    sums_BHT1 = checkpoint_name(jnp.concatenate(sums, axis=2), RESULT_NAME)
    out_BHTE = checkpoint_name((jnp.concatenate(outputs, axis=2) / sums_BHT1).astype(q_BHTE.dtype), RESULT_NAME)
    return out_BHTE, (q_BHTE, k_BHTE, v_BHTE, out_BHTE, weights, sums_BHT1)


def _blocked_backward(blocks: tuple, saved: tuple, d_out_BHTE: jax.Array) -> tuple:
    """Written by hand to keep one array of weights a block, and to skip the mask: it is zero in them."""
    q_BHTE, k_BHTE, v_BHTE, out_BHTE, weights, sums_BHT1 = saved
    d_out_BHTE = (d_out_BHTE / sums_BHT1).astype(q_BHTE.dtype)
    mean_BHT1 = jnp.sum(d_out_BHTE.astype(jnp.float32) * out_BHTE, axis=-1, keepdims=True)
    d_q, d_k, d_v = [], [], []
    for (first, start, end), weights_BHTS in zip(blocks, weights, strict=True):
        d_block = d_out_BHTE[:, :, start:end]
        d_weights = _dot("bhte,bhse->bhts", d_block, v_BHTE[:, :, first:end])
        d_scores = (weights_BHTS * (d_weights - mean_BHT1[:, :, start:end])).astype(q_BHTE.dtype)
        d_q.append(_dot("bhts,bhse->bhte", d_scores, k_BHTE[:, :, first:end]))
        # Transposed, since CPUs take these products twice as fast with the narrow operand on the left.
        # The barrier keeps XLA from folding the transposes into products that it runs one head at a time.
        q_BHET, d_BHET = cpu_barrier((q_BHTE[:, :, start:end].mT, d_block.mT))
        d_k.append(_dot("bhet,bhts->bhes", q_BHET, d_scores))
        d_v.append(_dot("bhet,bhts->bhes", d_BHET, weights_BHTS))

    def total(parts_BHES: list[jax.Array]) -> jax.Array:
        """A block of keys gets gradient from each block of queries that saw it."""
        seen = [(part, first, last) for part, (first, _, last) in zip(parts_BHES, blocks, strict=True)]
        sums = [
            sum(part[..., start - first : end - first] for part, first, last in seen if first <= start < last)
            for _, start, end in blocks
        ]
        return cpu_barrier(jnp.concatenate(sums, axis=3)).swapaxes(2, 3)

    gradients = jnp.concatenate(d_q, axis=2), total(d_k), total(d_v)
    return (*(gradient.astype(q_BHTE.dtype) for gradient in gradients), None)


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _blocked(blocks: tuple, q: jax.Array, k: jax.Array, v: jax.Array, mask: Mask) -> jax.Array:
    return _blocked_forward(blocks, q, k, v, mask)[0]


_blocked.defvjp(_blocked_forward, _blocked_backward)

KERNELS: dict[str, Callable[..., jax.Array]] = {
    "plain": plain_attention,
    "blocked": blocked_attention,
    "cudnn": cudnn_attention,
    "splash": splash_attention,
}


def choose_kernel(
    wanted: str, device: jax.Device, dtype: str, length: int, head_dim: int, segmented: bool
) -> tuple[str, str | None]:
    """The kernel to use and, if `auto` had to fall back from the device's own, the reason."""
    kernel = {"tpu": "splash", "gpu": "cudnn"}.get(device.platform, "blocked") if wanted == "auto" else wanted
    obstacle = None
    if kernel == "splash":
        obstacle = splash_obstacle(device, length)
    elif kernel == "cudnn":
        obstacle = cudnn_obstacle(device, dtype, length, head_dim, segmented)
    if obstacle and wanted != "auto":
        raise Error(f"train.attention_kernel={wanted} cannot run: {obstacle}. Set it to auto.")
    return ("blocked" if obstacle else kernel), obstacle

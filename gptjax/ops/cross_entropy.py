"""The output projection and the loss together: plain, and in chunks that never hold all the logits.

Both return the sum of each target's loss in nats, times its weight. A `z_loss` acts on the gradient alone, so that
runs with and without one log the same quantity.
"""

import dataclasses
import functools
import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from gptjax.ops.barriers import accelerator_barrier
from gptjax.ops.linear import unembed
from gptjax.ops.sharding import batch_shards, constrain

CHUNK_LOGITS = {"cpu": 2**26, "tpu": 2**26, "gpu": 2**29}  # The most that a device holds at once.
VOCAB_MULTIPLE = {"cpu": 1, "tpu": 1, "gpu": 128}  # A GPU's fast products need aligned rows. A TPU pads by itself.
_LOWEST = np.finfo(np.float32).min


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Head:
    table_VD: jax.Array
    bias_V: jax.Array | None = None
    cap: float | None = dataclasses.field(default=None, metadata={"static": True})

    def logits(self, x_BTD: jax.Array) -> jax.Array:
        return self._finish(constrain(unembed(x_BTD, self.table_VD), "batch", None, "vocab"), self.bias_V)

    def _finish(self, products: jax.Array, bias: jax.Array | None) -> jax.Array:
        logits = products.astype(jnp.float32) if bias is None else products.astype(jnp.float32) + bias
        return logits if self.cap is None else self.cap * jnp.tanh(logits / self.cap)


def plain_cross_entropy(
    x_BTD: jax.Array, head: Head, targets_BT: jax.Array, weights_BT: jax.Array, z_loss: float = 0.0
) -> jax.Array:
    logits_BTV = head.logits(x_BTD)
    normalizer_BT = jax.nn.logsumexp(logits_BTV, axis=-1)
    losses_BT = normalizer_BT - jnp.take_along_axis(logits_BTV, targets_BT[..., None], axis=-1)[..., 0]
    penalty_BT = z_loss * jnp.square(normalizer_BT)
    return jnp.sum((losses_BT + (penalty_BT - jax.lax.stop_gradient(penalty_BT))) * weights_BT)


def chunked_cross_entropy(
    x_BTD: jax.Array,
    head: Head,
    targets_BT: jax.Array,
    weights_BT: jax.Array,
    z_loss: float = 0.0,
    chunk_logits: int = CHUNK_LOGITS["cpu"],
    vocab_multiple: int = 1,
) -> jax.Array:
    """Differentiable in `x` and `head`. Chunks run along the sequence, which no mesh axis splits."""
    (B, T, _), V = x_BTD.shape, len(head.table_VD)
    if x_BTD.dtype != jnp.float32 and head.cap is None and not z_loss:
        # This loss ignores a shift of all the logits. GPT-2's lie near -100, where bfloat16 has steps of 0.5.
        head = dataclasses.replace(head, table_VD=head.table_VD - jax.lax.stop_gradient(head.table_VD.mean(axis=0)))
    head = jax.tree.map(lambda w: jnp.pad(w, [(0, -V % vocab_multiple)] + [(0, 0)] * (w.ndim - 1)), head)
    length = chunk_length(max(1, B // batch_shards()), T, V, chunk_logits)
    count = -(-T // length)

    def split(array: jax.Array) -> jax.Array:
        padding = [(0, 0), (0, count * length - T)] + [(0, 0)] * (array.ndim - 2)
        return jnp.pad(array, padding).reshape(B, count, length, *array.shape[2:]).swapaxes(0, 1)

    return _chunked(V, z_loss, split(x_BTD), head, split(targets_BT), split(weights_BT))


def chunk_length(rows: int, length: int, vocab_size: int, chunk_logits: int) -> int:
    """The whole length if it fits, else a power of two, which accelerators tile without waste."""
    longest = max(1, chunk_logits // (rows * vocab_size))
    return length if length <= longest else 1 << longest.bit_length() - 1


def logsumexp_in_one_pass(logits_BTV: jax.Array) -> jax.Array:
    """Carries the largest logit so far beside the sum, which saves a GPU reading them all twice."""

    def merge(a: tuple, b: tuple) -> tuple:
        (top_a, sum_a), (top_b, sum_b) = a, b
        ratio = jnp.exp(-jnp.abs(top_a - top_b))
        return jnp.maximum(top_a, top_b), jnp.where(top_a > top_b, sum_a + ratio * sum_b, sum_b + ratio * sum_a)

    terms = jnp.maximum(logits_BTV, _LOWEST), jnp.ones_like(logits_BTV)  # Two infinities have no difference.
    top_BT, sum_BT = jax.lax.reduce(terms, (_LOWEST, np.float32(0)), merge, (2,))
    return top_BT + jnp.log(sum_BT)


def _chunk(
    V: int, z_loss: float, held: Any, head: Head, x_BTD: jax.Array, targets_BT: jax.Array, weights_BT: jax.Array
) -> tuple:
    """Each row's loss in a chunk, and its gradient with respect to the logits. Tokens from `V` on are padding.

    The products are `held` in memory in that type, and everything made of them is float32.
    """
    products_BTV = jnp.einsum("btd,vd->btv", x_BTD, head.table_VD, preferred_element_type=held)
    products_BTV, tokens_V = constrain(products_BTV, "batch", None, "vocab"), jnp.arange(len(head.table_VD))

    def logits(products_BTV: jax.Array) -> tuple[jax.Array, jax.Array]:
        capped_BTV = head._finish(products_BTV, head.bias_V)
        return capped_BTV if len(tokens_V) == V else jnp.where(tokens_V < V, capped_BTV, -jnp.inf), capped_BTV

    normalizer_BT1 = jax.lax.platform_dependent(
        logits(products_BTV)[0], cuda=logsumexp_in_one_pass, default=functools.partial(jax.nn.logsumexp, axis=-1)
    )[..., None]
    bias_BT1 = None if head.bias_V is None else head.bias_V[targets_BT[..., None]]
    chosen_BT1 = head._finish(jnp.take_along_axis(products_BTV, targets_BT[..., None], axis=-1), bias_BT1)

    logits_BTV, capped_BTV = logits(accelerator_barrier(products_BTV))  # Made anew, or XLA would store them.
    d_logits_BTV = jnp.exp(logits_BTV - normalizer_BT1)
    if z_loss:
        d_logits_BTV *= 1 + 2 * z_loss * normalizer_BT1
    d_logits_BTV = (d_logits_BTV - (tokens_V == targets_BT[..., None])) * weights_BT[..., None]
    if head.cap is not None:
        d_logits_BTV *= 1 - jnp.square(capped_BTV / head.cap)
    return jnp.sum((normalizer_BT1 - chosen_BT1)[..., 0] * weights_BT, axis=1), d_logits_BTV


@functools.partial(jax.custom_vjp, nondiff_argnums=(0, 1))
def _chunked(V: int, z_loss: float, x_CBTD: jax.Array, head: Head, *targets_and_weights: jax.Array) -> jax.Array:
    head, chunks = _ready(head, x_CBTD.dtype), (x_CBTD, *targets_and_weights)
    return jax.lax.map(lambda chunk: _chunk(V, z_loss, jnp.float32, head, *chunk)[0], chunks).sum()


def _ready(head: Head, dtype: Any) -> Head:
    """Cast and gathered over `fsdp` once, for all the chunks."""
    return dataclasses.replace(head, table_VD=constrain(head.table_VD.astype(dtype), "vocab", None))


def _forward(V: int, z_loss: float, x_CBTD: jax.Array, head: Head, *targets_and_weights: jax.Array) -> tuple:
    """Takes the gradients while a chunk's logits are at hand, so that none is stored or computed twice."""
    G = math.gcd(batch_shards(), x_CBTD.shape[1])
    zeros = jax.tree.map(lambda w: jnp.zeros((G, *w.shape), w.dtype), head)
    head = _ready(head, x_CBTD.dtype)

    def add_chunk(d_head_G: Head, chunk: tuple) -> tuple:
        x_BTD = chunk[0]
        loss_B, d_logits_BTV = _chunk(V, z_loss, x_BTD.dtype, head, *chunk)
        d_bias_GV = None if head.bias_V is None else by_group(d_logits_BTV).sum(axis=1)
        d_logits_BTV = d_logits_BTV.astype(x_BTD.dtype)
        d_x_BTD = jnp.einsum("btv,vd->btd", d_logits_BTV, head.table_VD)
        d_table_GVD = jnp.einsum(
            "gnv,gnd->gvd", by_group(d_logits_BTV), by_group(x_BTD), preferred_element_type=jnp.float32
        )
        d_table_GVD = constrain(d_table_GVD, "batch", "vocab", None)
        return jax.tree.map(jnp.add, d_head_G, Head(d_table_GVD, d_bias_GV, head.cap)), (loss_B, d_x_BTD)

    def by_group(array_BT: jax.Array) -> jax.Array:
        """Each device sums its own rows, so that the devices exchange the gradient once, not after each chunk."""
        return array_BT.reshape(G, -1, array_BT.shape[-1])

    scanned: Any = jax.lax.scan(add_chunk, zeros, (x_CBTD, *targets_and_weights), unroll=len(x_CBTD) == 1)
    d_head_G, (loss_CB, d_x_CBTD) = scanned
    return loss_CB.sum(), (d_x_CBTD, jax.tree.map(lambda d: d.sum(axis=0), d_head_G))


def _backward(V: int, z_loss: float, gradients: tuple, d_loss: jax.Array) -> tuple:
    return (*jax.tree.map(lambda gradient: (gradient * d_loss).astype(gradient.dtype), gradients), None, None)


_chunked.defvjp(_forward, _backward)

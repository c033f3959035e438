"""Products of a single row with a matrix on a CPU, whose speed is that of reading the matrix from memory.

A core reads memory fastest from many places at once, since each gets its own prefetching. So a matrix is cut into
slabs along its inputs, and one fused loop walks through all of them together. `xla_options` has what they need.
"""

from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental.xla_metadata import set_xla_metadata

from gptjax.system.xla_options import ONE_KERNEL

Array = jax.Array | np.ndarray

MOST_SLABS, FLOAT_SLABS = 12, 16  # The fastest counts for GPT-2, in int8 and in float32.
_LINE = 64  # The bytes that a CPU fetches together.


def applies(x_I: jax.Array) -> bool:
    return x_I.size == x_I.shape[-1]


def as_one_kernel(function: Callable[[], jax.Array]) -> jax.Array:
    return set_xla_metadata(jax.jit(function)(), **ONE_KERNEL)


def to_slabs(w_OI: np.ndarray) -> np.ndarray:
    """`[C, O, W]`: C slabs, each of W inputs."""
    outputs, inputs = w_OI.shape
    count = max((n for n in range(1, MOST_SLABS + 1) if inputs % (n * _LINE) == 0), default=1)
    return w_OI.reshape(outputs, count, -1).swapaxes(0, 1)


def from_slabs(w_COW: Array) -> Array:
    joined = w_COW.transpose(*range(1, w_COW.ndim - 1), 0, -1)
    return joined.reshape(*joined.shape[:-2], -1)


@jax.jit
def times_slabs(x_1I: jax.Array, w_COW: Array) -> jax.Array:
    x_CW = jax.lax.optimization_barrier(x_1I).reshape(len(w_COW), -1)
    products_OW = sum(w_OW.astype(jnp.float32) * x_W for w_OW, x_W in zip(w_COW, x_CW, strict=True))
    return jax.lax.optimization_barrier(jnp.sum(products_OW, axis=-1))[None]


@jax.jit
def times_matrix(x_1I: jax.Array, w_IO: jax.Array) -> jax.Array:
    """For a matrix as training stores it. Each platform gets its own form."""
    cpu = _times_runs_of_rows if w_IO.dtype == jnp.float32 else jnp.matmul
    return jax.lax.platform_dependent(x_1I, w_IO, cpu=cpu, tpu=jnp.matmul, default=as_two_rows)


def as_two_rows(x_1I: jax.Array, w_IO: jax.Array) -> jax.Array:
    """For GPUs. XLA turns a product with one row into a sum, and writes out all its terms before adding any."""
    return jax.lax.optimization_barrier(jnp.pad(x_1I, ((0, 1), (0, 0))) @ w_IO)[:1]


def _times_runs_of_rows(x_1I: jax.Array, w_IO: jax.Array) -> jax.Array:
    """They are slabs already."""
    count = np.gcd(len(w_IO), FLOAT_SLABS)
    if count == 1:
        return x_1I @ w_IO
    x_CW1, w_CWO = jax.lax.optimization_barrier(x_1I).reshape(count, -1, 1), w_IO.reshape(count, -1, w_IO.shape[1])
    partial_WO = jax.lax.optimization_barrier(sum(w_WO * x_W1 for w_WO, x_W1 in zip(w_CWO, x_CW1, strict=True)))
    return (jnp.ones(len(partial_WO)) @ partial_WO)[None]  # XLA's own sum over a first axis is not vectorized.

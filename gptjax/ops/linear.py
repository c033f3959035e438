"""Every product with a stored matrix, and every look-up in one. A matrix is an array or an `Int8`."""

import jax
import jax.numpy as jnp

from gptjax.ops import int8, one_row
from gptjax.ops.barriers import cpu_barrier
from gptjax.ops.int8 import Int8


def plain_project(x_I: jax.Array, w_IO: jax.Array | Int8) -> jax.Array:
    return x_I @ (int8.rows(w_IO).T if isinstance(w_IO, Int8) else w_IO).astype(x_I.dtype)


def project(x_I: jax.Array, w_IO: jax.Array | Int8) -> jax.Array:
    """`x @ w` over the last axis, in `x`'s type."""
    if isinstance(w_IO, Int8):
        return int8.product(x_I, w_IO).astype(x_I.dtype)
    if one_row.applies(x_I) and x_I.dtype == w_IO.dtype == jnp.float32:
        return one_row.times_matrix(x_I.reshape(1, -1), w_IO).reshape(*x_I.shape[:-1], -1)
    return _matmul(x_I.reshape(-1, x_I.shape[-1]), w_IO).reshape(*x_I.shape[:-1], -1)


@jax.custom_vjp
def _matmul(x_NI: jax.Array, w_IO: jax.Array) -> jax.Array:
    return x_NI @ w_IO.astype(x_NI.dtype)


def _matmul_backward(saved: tuple, d_NO: jax.Array) -> tuple:
    x_NI, w_IO = saved
    return jnp.einsum("no,io->ni", d_NO, w_IO.astype(d_NO.dtype)), _weight_gradient(x_NI, d_NO).astype(w_IO.dtype)


_matmul.defvjp(lambda x_NI, w_IO: (x_NI @ w_IO.astype(x_NI.dtype), (x_NI, w_IO)), _matmul_backward)


def _weight_gradient(a_NI: jax.Array, b_NO: jax.Array) -> jax.Array:
    """`a.T @ b` in float32. On CPUs it is up to twice as fast with the narrower operand on the left."""
    if a_NI.shape[1] > b_NO.shape[1]:  # The barrier keeps XLA from swapping them back.
        return cpu_barrier(_weight_gradient(b_NO, a_NI)).T
    return jax.lax.dot_general(a_NI, b_NO, (((0,), (0,)), ((), ())), preferred_element_type=jnp.float32)


def plain_add_bias(x_O: jax.Array, bias_O: jax.Array | None) -> jax.Array:
    return x_O if bias_O is None else x_O + bias_O.astype(x_O.dtype)


def add_bias(x_O: jax.Array, bias_O: jax.Array | None) -> jax.Array:
    """In `x`'s type, which lets a GPU add it inside the product. Its gradient is summed in float32."""
    return x_O if bias_O is None else _add(x_O, bias_O)


@jax.custom_vjp
def _add(x_O: jax.Array, bias_O: jax.Array) -> jax.Array:
    return x_O + bias_O.astype(x_O.dtype)


def _add_backward(bias_O: jax.Array, d_O: jax.Array) -> tuple:
    return d_O, d_O.sum(axis=range(d_O.ndim - 1), dtype=jnp.float32).astype(bias_O.dtype)


_add.defvjp(lambda x_O, bias_O: (_add(x_O, bias_O), bias_O), _add_backward)


def embed(table_VD: jax.Array | Int8, ids: jax.Array) -> jax.Array:
    return jnp.asarray(int8.rows(table_VD, ids)) if isinstance(table_VD, Int8) else table_VD[ids]


def embed_by_product(table_VD: jax.Array, ids: jax.Array) -> jax.Array:
    """The rows, rounded to bfloat16, by a one-hot product. A TPU scatters a look-up's gradient a row at a time."""
    return project(jax.nn.one_hot(ids, len(table_VD), dtype=jnp.bfloat16), table_VD).astype(table_VD.dtype)


def unembed(x_D: jax.Array, table_VD: jax.Array | Int8) -> jax.Array:
    """Float32 scores of `x`'s last axis against each row of the table."""
    if isinstance(table_VD, Int8):
        return int8.product(x_D, table_VD)
    if one_row.applies(x_D) and x_D.dtype == table_VD.dtype == jnp.float32:
        return jax.lax.platform_dependent(x_D, table_VD, cpu=_unembed_one_row, default=plain_unembed)
    return plain_unembed(x_D, table_VD)


def _unembed_one_row(x_D: jax.Array, table_VD: jax.Array) -> jax.Array:
    """As a fused sum. In the decoding loop, JAX 0.12.2's own product takes five times as long."""
    return one_row.times_slabs(x_D.reshape(1, -1), table_VD[None]).reshape(*x_D.shape[:-1], -1)


def plain_unembed(x_D: jax.Array, table_VD: jax.Array) -> jax.Array:
    return jnp.einsum("...d,vd->...v", x_D, table_VD.astype(x_D.dtype), preferred_element_type=jnp.float32)

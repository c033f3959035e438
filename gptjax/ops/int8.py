"""Matrices kept as int8, and products with them that never hold the float32 matrix."""

import functools
from typing import NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np

from gptjax.ops import one_row
from gptjax.ops.one_row import Array
from gptjax.system import xla_bytes

MOST_INTEGER_ROWS = 128  # Beyond, the integer form holds more memory than converting one matrix at a time.
_ROWS_AT_ONCE = 2048  # Bounds the temporary arrays of quantizing an embedding.


class Int8(NamedTuple):
    """The matrix `values[o, i] * scales[o] * column_scales[i] + centre[i]`: a row for each output."""

    values: Array
    scales: Array
    column_scales: Array | None = None
    centre: Array | None = None

    def in_slabs(self) -> Self:
        """With `values` laid out for decoding on a CPU: see `one_row`."""
        return self._replace(values=one_row.to_slabs(np.asarray(self.values)))

    def whole(self) -> Self:
        return self if self.values.ndim == 2 else self._replace(values=one_row.from_slabs(self.values))


def quantize_matrix(w_IO: np.ndarray) -> Int8:
    """A scale for each output channel. The matrices of a stack follow one another."""
    return Int8(*_round_rows(w_IO.mT.reshape(-1, w_IO.shape[-2])))


def matrices(w: Int8, shape: tuple[int, ...]) -> Array:
    """The float32 matrix, or stack of them, that `quantize_matrix` was given."""
    return rows(w).reshape(*shape[:-2], shape[-1], shape[-2]).mT


def quantize_table(table_VD: np.ndarray) -> Int8:
    """An embedding or head: a scale for each token, after each column is centred and scaled.

    Trained tables have a common offset and a few wide columns, which would use up a row's 255 levels.
    """
    centre_D = table_VD.mean(axis=0, dtype=np.float64).astype(np.float32)
    blocks = np.split(table_VD, range(_ROWS_AT_ONCE, len(table_VD), _ROWS_AT_ONCE))
    spread_D = np.sqrt(sum(np.square(block - centre_D).sum(axis=0) for block in blocks) / len(table_VD))
    spread_D = np.where(spread_D > 0, spread_D, 1).astype(np.float32)
    values, scales = zip(*(_round_rows((block - centre_D) / spread_D) for block in blocks), strict=True)
    return Int8(np.concatenate(values), np.concatenate(scales), spread_D, centre_D)


def _round_rows(w_OI: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    scales_O = np.abs(w_OI).max(axis=1) / np.float32(127)
    values_OI = np.rint(w_OI / np.where(scales_O > 0, scales_O, 1)[:, None])
    return values_OI.clip(-127, 127).astype(np.int8, order="C"), scales_O


def rows(w: Int8, index: Array | slice = slice(None)) -> Array:
    """The float32 rows that `w` stands for."""
    values_I = w.values[index] if w.values.ndim == 2 else one_row.from_slabs(w.values[:, index])
    rows_I = values_I.astype(np.float32) * w.scales[index][..., None]
    return rows_I if w.centre is None or w.column_scales is None else rows_I * w.column_scales + w.centre


def plain_product(x_I: jax.Array, w: Int8) -> jax.Array:
    """`x` against each row of `w`, as it is defined."""
    return x_I @ rows(w).T


def product(x_I: jax.Array, w: Int8) -> jax.Array:
    """The same, in the form that is fastest for this many rows. In float32, the forms agree to about five digits."""
    x_NI = x_I.reshape(-1, x_I.shape[-1]).astype(jnp.float32)
    scaled_NI = x_NI if w.column_scales is None else x_NI * w.column_scales
    y_NO = _times_values(scaled_NI, w, x_I.dtype) * w.scales
    if w.centre is not None:
        y_NO += jnp.sum(x_NI * w.centre, axis=-1, keepdims=True)
    return y_NO.reshape(*x_I.shape[:-1], -1)


@functools.partial(jax.jit, static_argnames="dtype")
def _times_values(x_NI: jax.Array, w: Int8, dtype: np.dtype) -> jax.Array:
    def converted() -> jax.Array:
        operands = x_NI.astype(dtype), w.whole().values.astype(dtype)  # bfloat16 holds any int8.
        return jnp.einsum("ni,oi->no", *operands, preferred_element_type=jnp.float32)

    def on_cpu() -> jax.Array:
        if one_row.applies(x_NI):
            return one_row.times_slabs(x_NI, w.values if w.values.ndim == 3 else w.values[None])
        return _integer_product(x_NI, w.whole().values) if len(x_NI) <= MOST_INTEGER_ROWS else converted()

    return jax.lax.platform_dependent(cpu=on_cpu, default=converted)


@jax.custom_jvp
def _integer_product(x_NI: jax.Array, values_OI: Array) -> jax.Array:
    """Writes each activation as two int8 digits. With only one, an outlier would round the others to zero."""
    x_NI = jax.lax.optimization_barrier(x_NI)  # Or the work that made it would be redone for each digit.
    unit_N1 = jnp.maximum(jnp.abs(x_NI).max(axis=-1, keepdims=True), 1e-30) / 127
    high_NI = jnp.rint(x_NI / unit_N1)
    digits = jnp.concatenate([high_NI, jnp.rint((x_NI / unit_N1 - high_NI) * 254)]).astype(jnp.int8)
    multiply = xla_bytes.vnni_product if xla_bytes.HAS_VNNI else xla_bytes.plain_product
    high_NO, low_NO = jnp.split(multiply(digits, values_OI), 2)
    return (high_NO + low_NO / 254) * unit_N1


# Rounding has no slope, so the derivative is the exact product's.
_integer_product.defjvps(lambda d_NI, _, x_NI, values_OI: d_NI @ values_OI.T.astype(jnp.float32), None)

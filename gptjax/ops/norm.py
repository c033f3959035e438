"""LayerNorm and RMSNorm over the last axis, in float32 whatever the activations' type."""

import jax
import jax.numpy as jnp

from gptjax.ops.barriers import accelerator_barrier


def plain_normalize(
    x_D: jax.Array, scale_D: jax.Array | None, bias_D: jax.Array | None, centred: bool, eps: float
) -> jax.Array:
    return _forward(x_D, scale_D, bias_D, centred, eps)[0]


def _rows(x_D: jax.Array) -> jax.Array:
    """All but the last axis as one: CPUs reduce ten times slower beside an axis of size 1."""
    return x_D.astype(jnp.float32).reshape(-1, x_D.shape[-1])


def _forward(x_D: jax.Array, scale_D: jax.Array | None, bias_D: jax.Array | None, centred: bool, eps: float) -> tuple:
    y_ND = _rows(x_D)
    mean_N1 = y_ND.mean(axis=-1, keepdims=True) if centred else 0.0
    factor_N1 = jax.lax.rsqrt(jnp.square(y_ND - mean_N1).mean(axis=-1, keepdims=True) + eps)
    y_ND = (y_ND - mean_N1) * factor_N1
    y_ND = y_ND if scale_D is None else y_ND * scale_D
    y_ND = y_ND if bias_D is None else y_ND + bias_D
    return y_ND.astype(x_D.dtype).reshape(x_D.shape), (x_D, mean_N1, factor_N1, scale_D, bias_D)


def _backward(centred: bool, eps: float, saved: tuple, d_D: jax.Array) -> tuple:
    """Written by hand to keep only the input and two numbers a row. Left alone, XLA stores float32 rows too."""
    x_D, mean_N1, factor_N1, scale_D, bias_D = saved
    y_ND, d_ND = (_rows(accelerator_barrier(x_D)) - mean_N1) * factor_N1, _rows(d_D)
    d_scale_D = None if scale_D is None else (d_ND * y_ND).sum(axis=0).astype(scale_D.dtype)
    d_bias_D = None if bias_D is None else d_ND.sum(axis=0).astype(bias_D.dtype)
    d_ND = d_ND if scale_D is None else d_ND * scale_D
    d_x_ND = d_ND - y_ND * (d_ND * y_ND).mean(axis=-1, keepdims=True)
    if centred:
        d_x_ND -= d_ND.mean(axis=-1, keepdims=True)
    return (d_x_ND * factor_N1).astype(x_D.dtype).reshape(x_D.shape), d_scale_D, d_bias_D


normalize = jax.custom_vjp(plain_normalize, nondiff_argnums=(3, 4))
normalize.defvjp(_forward, _backward)

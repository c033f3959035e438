"""Muon's core: a matrix with its singular values set to 1, exactly or by a few matrix products."""

import jax
import jax.numpy as jnp

# Keller Jordan's polynomial. Five rounds take each singular value above 0.003 of the norm to between 0.68 and 1.21.
COEFFICIENTS, ROUNDS = (3.4445, -4.7750, 2.0315), 5


def plain_orthogonalize(x_IO: jax.Array) -> jax.Array:
    u, _, vt = jnp.linalg.svd(x_IO, full_matrices=False)
    return u @ vt


@jax.jit
def orthogonalize(x_IO: jax.Array) -> jax.Array:
    """The Newton-Schulz iteration on the last two axes, so that each layer of a stack is a matrix of its own."""
    if x_IO.shape[-2] > x_IO.shape[-1]:  # The square products are then the small ones.
        return orthogonalize(x_IO.mT).mT
    a, b, c = COEFFICIENTS
    norm = jnp.sqrt(jnp.square(x_IO.astype(jnp.float32)).sum(axis=(-2, -1), keepdims=True))

    def improve(_: int, x_IO: jax.Array) -> jax.Array:
        gram_II = x_IO @ x_IO.mT
        return a * x_IO + (b * gram_II + c * (gram_II @ gram_II)) @ x_IO

    return jax.lax.fori_loop(0, ROUNDS, improve, (x_IO / (norm + 1e-20)).astype(x_IO.dtype))

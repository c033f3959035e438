"""A frozen matrix with a low-rank change to it, as LoRA trains (Hu et al., 2021)."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp


class LowRank(NamedTuple):
    """`w + a @ b`. A product goes through the factors, so that no gradient as large as `w` is ever made."""

    w_IO: jax.Array
    a_IR: jax.Array
    b_RO: jax.Array

    @property
    def shape(self) -> tuple[int, ...]:
        return self.w_IO.shape

    def project(self, product: Callable[[jax.Array, jax.Array], jax.Array], x_I: jax.Array) -> jax.Array:
        return product(x_I, self.w_IO) + product(product(x_I, self.a_IR), self.b_RO)

    def merged(self) -> jax.Array:
        return self.w_IO + jnp.matmul(self.a_IR, self.b_RO, precision="highest")


def is_low_rank(weight: object) -> bool:
    return isinstance(weight, LowRank)

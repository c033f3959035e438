"""The operations whose gradients are written by hand, and the plain twins that any transformation of JAX's can take."""

from collections.abc import Callable
from typing import NamedTuple

import jax

from gptjax.ops import barriers, linear, norm


class Forms(NamedTuple):
    project: Callable[..., jax.Array]
    add_bias: Callable[..., jax.Array]
    normalize: Callable[..., jax.Array]
    recomputed: Callable[[Callable[..., jax.Array]], Callable[..., jax.Array]]


FAST = Forms(linear.project, linear.add_bias, norm.normalize, barriers.recomputed)
PLAIN = Forms(linear.plain_project, linear.plain_add_bias, norm.plain_normalize, lambda function: function)

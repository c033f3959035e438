"""State along a sequence, which goes on from one call to the next and starts afresh with each document.

`depths_BT` is how many tokens of its document precede each token. Where `text_BT` is false, a token is padding at the
end of its row, and leaves the state alone.
"""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp


def history(before_BN: jax.Array, x_BT: jax.Array, depths_BT: jax.Array, text_BT: jax.Array) -> tuple:
    """Each token's `x` after those of the N tokens before it, and the last N, for the next call."""
    N, T = before_BN.shape[1], x_BT.shape[1]
    joined = jnp.concatenate([before_BN, x_BT], axis=1)
    recent = [_where(depths_BT >= N - n, joined[:, n : n + T], 0) for n in range(N + 1)]
    after_BN = jax.vmap(lambda row, end: jax.lax.dynamic_slice_in_dim(row, end, N))(joined, text_BT.sum(axis=1))
    return jnp.stack(recent, axis=2).astype(x_BT.dtype), after_BN


def recur(
    step: Callable[[Any, Any], tuple],
    initial_B: Any,
    state_B: Any,
    xs_BT: Any,
    depths_BT: jax.Array,
    text_BT: jax.Array,
) -> tuple:
    """The outputs of `step` at each token, and its last state."""

    def advance(old_B: Any, inputs: tuple) -> tuple:
        x_B, depth_B, text_B = inputs
        new_B, y_B = step(jax.tree.map(lambda first, old: _where(depth_B == 0, first, old), initial_B, old_B), x_B)
        return jax.tree.map(lambda new, old: _where(text_B, new, old).astype(old.dtype), new_B, old_B), y_B

    scanned: tuple = jax.lax.scan(advance, state_B, _swapped((xs_BT, depths_BT, text_BT)))
    return _swapped(scanned[1]), scanned[0]


def _where(condition: jax.Array, a: jax.Array, b: Any) -> jax.Array:
    """The condition has the first axes, not the last."""
    return jnp.where(jnp.expand_dims(condition, range(condition.ndim, jnp.ndim(a))), a, b)


def _swapped(tree: Any) -> Any:
    return jax.tree.map(lambda x: jnp.swapaxes(x, 0, 1), tree)

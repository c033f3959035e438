"""Which tokens a token may see. Training, evaluation, decoding and every kernel ask the one `Mask`."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Mask:
    """A token sees itself and those before it in its document: all, or as many as make up its `window`."""

    segments_BT: jax.Array | None = None  # A number for each token's document. Below 0, it is padding.
    window: int | None = dataclasses.field(default=None, metadata={"static": True})

    def near(self, distance: jax.Array) -> jax.Array:
        """Whether a key that lies so far from its query, on either side, is inside the window."""
        return jnp.ones_like(distance, bool) if self.window is None else abs(distance) < self.window

    def reaches(self, distance: jax.Array) -> jax.Array:
        """Whether a query sees a key of its document that lies so far behind it."""
        return distance >= 0 if self.window is None else (distance >= 0) & self.near(distance)

    def first_key(self, query: Any) -> Any:
        """The earliest position that a query may see, or one below 0. The kernels skip what lies before it."""
        return 0 if self.window is None else query - self.window + 1

    def together(self, queries: slice = slice(None), keys: slice = slice(None)) -> jax.Array | bool:
        """Whether each query and key are of one document."""
        return self.segments_BT is None or self.segments_BT[:, queries, None] == self.segments_BT[:, None, keys]

    def between(self, queries: slice, keys: slice) -> jax.Array:
        """`[B or 1, queries, keys]`: whether each query sees each key."""
        distance_TS = jnp.arange(queries.start, queries.stop)[:, None] - jnp.arange(keys.start, keys.stop)
        return self.reaches(distance_TS)[None] & self.together(queries, keys)

    def depths(self, length: int) -> jax.Array:
        """`[B or 1, T]`: how many tokens of its document lie before each token."""
        places_1T = jnp.arange(length)[None]
        if self.segments_BT is None:
            return places_1T
        opens_BT = self.segments_BT != jnp.roll(self.segments_BT, 1, axis=1)
        return places_1T - jax.lax.cummax(jnp.where(opens_BT, places_1T, 0), axis=1)


CAUSAL = Mask()

"""What each block measures of itself, one value a row, for a caller that asks for the collection `GAUGES`."""

import jax
import jax.numpy as jnp
from flax.core.tracers import current_trace

from gptjax.model.part import Part
from gptjax.ops.attention import largest_logit

GAUGES = "gauges"


def gauge_output(block: Part, y_BTD: jax.Array) -> jax.Array:
    """Notes the sum of the tokens' mean squares, and their number. Padding does not count."""
    if _wanted(block):
        text_BT = block._progress()[1]
        squares_BT = jnp.square(jax.lax.stop_gradient(y_BTD).astype(jnp.float32)).mean(axis=-1)
        block._send(GAUGES, "squares", squares_BT.sum(axis=1, where=text_BT))
        block._send(GAUGES, "tokens", text_BT.sum(axis=1, dtype=jnp.float32))
        block._send(GAUGES, "logit", _largest_so_far(block))  # Also where there was no attention.
    return y_BTD


def gauge_logits(attention: Part, q_BTHE: jax.Array, k_BSKE: jax.Array, unless_gauged: bool = False) -> None:
    """Notes the highest logit of all the block's attentions, for every row alike: an attention may regroup them."""
    mark, marks = ("gauge", attention._dotted(None)), attention.place.names
    if _wanted(attention) and not (unless_gauged and mark in marks):
        marks.add(mark)
        largest = largest_logit(*jax.lax.stop_gradient((q_BTHE, k_BSKE)), attention.place.mask).max()
        attention._send(GAUGES, "logit", jnp.maximum(largest, _largest_so_far(attention)))


def _largest_so_far(part: Part) -> jax.Array:
    assert part.scope
    return part.scope.root.get_variable(GAUGES, "logit", jnp.full(len(part.tokens_BT), -jnp.inf))


def _wanted(part: Part) -> bool:
    """Nothing can leave an extension's own `vmap` or `cond`."""
    asked = part.is_mutable_collection(GAUGES) and not part.is_initializing()
    return bool(asked and part.scope and part.scope.trace_level == current_trace())

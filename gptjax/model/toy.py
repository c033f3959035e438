"""A model small enough to count by hand: an embedding, one hidden layer, and an output layer."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from flax import linen as nn

from gptjax.model.base import Model
from gptjax.model.gauges import gauge_output
from gptjax.model.part import Part, Place
from gptjax.ops.cross_entropy import Head
from gptjax.ops.linear import embed
from gptjax.ops.mask import CAUSAL


class Toy(Model):
    """It has no attention, so each prediction rests on one token."""

    @nn.compact
    def __call__(self, tokens_BT: jax.Array, caches: Any = None, **_: Any) -> tuple[jax.Array, Head, Any]:
        c, V = self.config, self.config.vocabulary
        table_VD = self.stored_weight("token_embedding", (V, c.d_model), "embedding", ("vocab", "embed"))
        head_VF = self.stored_weight("head", (V, c.mlp_width), "head", ("vocab", None), c.init_std)
        x_BTD = embed(table_VD, tokens_BT).astype(self.execution.dtype)
        place = Place(tokens_BT, jnp.zeros_like(tokens_BT), CAUSAL)
        hidden_BTF, caches = self.blocks(functools.partial(Part, function=_hidden), x_BTD, place, caches)
        return hidden_BTF, Head(head_VF, None, c.logit_cap), caches


def _hidden(layer: Part, x_BTD: jax.Array) -> jax.Array:
    return gauge_output(layer, jnp.tanh(layer.linear("hidden", x_BTD, layer.config.mlp_width, ("embed", "mlp"))))

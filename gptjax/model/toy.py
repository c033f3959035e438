"""A model small enough to count by hand: an embedding, one hidden layer, and an output layer."""

from typing import Any

import jax
import jax.numpy as jnp
from flax import linen as nn

from gptjax.config import ModelConfig
from gptjax.model.base import Model
from gptjax.model.layers import Linear
from gptjax.model.weights import weight
from gptjax.ops.cross_entropy import Head
from gptjax.ops.linear import embed


class Hidden(nn.Module):
    config: ModelConfig

    @nn.compact
    def __call__(self, x_BTD: jax.Array) -> jax.Array:
        c = self.config
        hidden_BTF, _ = Linear(c.mlp_width, ("embed", "mlp"), False, c.init_std, name="hidden")(x_BTD)
        return jnp.tanh(hidden_BTF)


class Toy(Model):
    """It has no attention, so each prediction rests on one token, and the caches pass through unused."""

    @nn.compact
    def __call__(self, tokens_BT: jax.Array, caches: Any = None, **_: Any) -> tuple[jax.Array, Head, Any]:
        c, V, hidden = self.config, self.config.vocabulary, Hidden(self.config, parent=None)
        table_VD = weight(self, "token_embedding", (V, c.d_model), ("vocab", "embed"), "embedding", c.init_std)
        head_VF = weight(self, "head", (V, c.mlp_width), ("vocab", None), "head", c.init_std)
        x_BTD = embed(table_VD, tokens_BT).astype(self.execution.dtype)
        if self.is_initializing():
            self.declare_blocks(hidden, x_BTD)
        hidden_BTF: Any = hidden.apply({"params": self.layers()[0]}, x_BTD)
        return hidden_BTF, Head(head_VF, None, c.logit_cap), caches

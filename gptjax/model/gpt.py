"""The GPT: embeddings, a stack of pre-norm blocks, a final norm, and the output projection.

Array names end in their axes:
    B sequences   T positions   S cached positions   D model width   F MLP width
    V vocabulary  L layers      H query heads        K key-value heads   E head width
"""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from flax import linen as nn

from gptjax.config import ModelConfig
from gptjax.model.base import Execution, Model
from gptjax.model.cache import Cache
from gptjax.model.layers import MLP, Attention, Norm, dropout, fold_in
from gptjax.model.weights import Params, weight
from gptjax.ops.accelerators import is_attention_result
from gptjax.ops.attention import KERNELS
from gptjax.ops.cross_entropy import Head
from gptjax.ops.linear import embed, embed_by_product
from gptjax.ops.sharding import constrain

_SAVED_BY_REMAT = {
    "matmuls": jax.checkpoint_policies.save_from_both_policies(
        jax.checkpoint_policies.dots_with_no_batch_dims_saveable, is_attention_result
    ),
    "full": jax.checkpoint_policies.nothing_saveable,
}


class Block(nn.Module):
    config: ModelConfig
    execution: Execution

    @nn.compact
    def __call__(
        self,
        x_BTD: jax.Array,
        positions_BT: jax.Array,
        segments_BT: jax.Array | None = None,
        keys_B: jax.Array | None = None,
        cache: Cache | None = None,
    ) -> tuple[jax.Array, Cache | None]:
        c = self.config
        kernel = functools.partial(KERNELS[self.execution.attention], block=self.execution.attention_block)
        y_BTD = Norm(c, c.norm, name="attention_norm")(x_BTD)
        y_BTD, cache = Attention(c, kernel, name="attention")(y_BTD, positions_BT, segments_BT, cache)
        x_BTD = constrain(x_BTD + dropout(y_BTD, c.dropout, fold_in(keys_B, 0)), "batch", None, None)
        y_BTD = MLP(c, name="mlp")(Norm(c, c.norm, name="mlp_norm")(x_BTD))
        return constrain(x_BTD + dropout(y_BTD, c.dropout, fold_in(keys_B, 1)), "batch", None, None), cache


class GPT(Model):
    @nn.compact
    def __call__(
        self,
        tokens_BT: jax.Array,
        positions_BT: jax.Array | None = None,
        segments_BT: jax.Array | None = None,
        keys_B: jax.Array | None = None,
        caches: list[Cache] | None = None,
    ) -> tuple[jax.Array, Head, list[Cache] | None]:
        """The final activations, the head that turns them into logits, and the updated caches.

        The caller applies the head, since it rarely wants every position's logits at once. `keys_B` switches
        dropout on.
        """
        c, V, D = self.config, self.config.vocabulary, self.config.d_model
        if positions_BT is None:
            positions_BT = jnp.arange(tokens_BT.shape[1])[None]

        table_VD = weight(self, "token_embedding", (V, D), ("vocab", "embed"), "embedding", c.init_std)
        by_product = (self.execution.platform, self.execution.dtype) == ("tpu", "bfloat16")
        x_BTD = (embed_by_product if by_product else embed)(table_VD, tokens_BT)
        if c.positions == "learned":
            shape = (c.context_length, D)
            table_TD = weight(self, "position_embedding", shape, (None, "embed"), "position", c.init_std)
            x_BTD += embed(table_TD, positions_BT)
        if c.embedding_norm:
            x_BTD = Norm(c, c.norm, name="embedding_norm")(x_BTD)
        x_BTD = constrain(x_BTD.astype(self.execution.dtype), "batch", None, None)
        x_BTD = dropout(x_BTD, c.dropout, fold_in(keys_B, 0))

        x_BTD, caches = self._blocks(x_BTD, positions_BT, segments_BT, keys_B, caches)
        x_BTD = Norm(c, c.norm, name="final_norm")(x_BTD)
        if c.width_ratio != 1:
            x_BTD /= c.width_ratio

        if not c.tie_embeddings:
            table_VD = weight(self, "head", (V, D), ("vocab", "embed"), "head", 0 if c.zero_init else c.init_std)
        bias_V = weight(self, "head_bias", (V,), ("vocab",), "bias") if c.head_bias else None
        return x_BTD, Head(table_VD, bias_V, c.logit_cap), caches

    def _blocks(
        self,
        x_BTD: jax.Array,
        positions_BT: jax.Array,
        segments_BT: jax.Array | None,
        keys_B: jax.Array | None,
        caches: list[Cache] | None,
    ) -> tuple[jax.Array, list[Cache] | None]:
        L, scan = self.config.num_layers, self.execution.scan and caches is None
        if self.is_initializing():
            self.declare_blocks(Block(self.config, Execution(attention="plain"), parent=None), x_BTD, positions_BT)
            return x_BTD, caches

        def run(x_BTD: jax.Array, layer: tuple[Params, Any, Cache | None]) -> Any:
            params, number, cache = layer
            block = Block(self.config, self.execution, parent=None)
            return block.apply({"params": params}, x_BTD, positions_BT, segments_BT, fold_in(keys_B, number), cache)

        if self.execution.remat != "none":
            run = jax.checkpoint(run, policy=_SAVED_BY_REMAT[self.execution.remat], prevent_cse=not scan)
        if scan:
            return jax.lax.scan(run, x_BTD, (self.get_variable("params", "blocks"), jnp.arange(1, L + 1), None))
        updated = []
        for index, params in enumerate(self.layers()):
            x_BTD, cache = run(x_BTD, (params, index + 1, caches[index] if caches else None))
            updated.append(cache)
        return x_BTD, updated if caches else None

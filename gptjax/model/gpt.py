"""The GPT, top to bottom: embeddings, a stack of blocks, a final norm and the head; then the block and its parts.

The block, the attention and the MLPs are registered and written as an extension would be, so they are its examples.

Array names end in their axes:
    B sequences   T positions   S keys' positions   D model width       F MLP width
    V vocabulary  L layers      H query heads       K key-value heads   E head width
    N recent tokens
"""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from flax import linen as nn

from gptjax.config import extensions
from gptjax.config.extensions import register
from gptjax.model.base import Caches, Model
from gptjax.model.gauges import gauge_logits, gauge_output
from gptjax.model.part import Part, Place, dropout, fold_in
from gptjax.ops.attention import KERNELS, attention_weights
from gptjax.ops.cache import Cache, cached_attention
from gptjax.ops.cross_entropy import Head
from gptjax.ops.linear import embed, embed_by_product
from gptjax.ops.mask import Mask
from gptjax.ops.rotary import frequency_factors, rotate
from gptjax.ops.sharding import constrain
from gptjax.system.errors import require

# The Flax collection that holds each attention's maps by its name, and in it the name of a block's input and output.
ACTIVATIONS, STREAM = "activations", "."


class GPT(Model):
    @nn.compact
    def __call__(
        self,
        tokens_BT: jax.Array,
        positions_BT: jax.Array | None = None,
        segments_BT: jax.Array | None = None,
        keys_B: jax.Array | None = None,
        caches: Caches | None = None,
    ) -> tuple[jax.Array, Head, Caches | None]:
        """The final activations, the head that turns them into logits, and the updated caches.

        The caller applies the head, since it rarely wants every position's logits at once. `keys_B` switches
        dropout on.
        """
        c, V, D = self.config, self.config.vocabulary, self.config.d_model
        if positions_BT is None:
            positions_BT = self.execution.positions(tokens_BT.shape[1], segments_BT)

        table_VD = self.stored_weight("token_embedding", (V, D), "embedding", ("vocab", "embed"))
        by_product = (self.execution.platform, self.execution.dtype) == ("tpu", "bfloat16") and not self.execution.plain
        x_BTD = (embed_by_product if by_product else embed)(table_VD, tokens_BT)
        if c.positions == "learned":
            table_TD = self.weight("position_embedding", (c.context_length, D), "position", (None, "embed"))
            x_BTD += embed(table_TD, positions_BT)
        place = Place(tokens_BT, positions_BT, Mask(segments_BT), keys_B)
        if extensions.setting(c, "ngram_length") > 1:
            ngrams_BTD, caches = self.before_blocks("ngrams", ngram_embedding, place, caches)
            x_BTD += ngrams_BTD
        if c.embedding_norm:
            x_BTD = self.norm("embedding_norm", x_BTD)
        x_BTD = constrain(x_BTD.astype(self.execution.dtype), "batch", None, None)
        x_BTD = dropout(x_BTD, c.dropout, fold_in(keys_B, 0))

        x_BTD, caches = self.blocks(functools.partial(Layer, function=_block), x_BTD, place, caches)
        x_BTD = self.finish(x_BTD)

        if not c.tie_embeddings:
            table_VD = self.stored_weight("head", (V, D), "head", ("vocab", "embed"))
        bias_V = self.weight("head_bias", (V,), "bias", ("vocab",)) if c.head_bias else None
        return x_BTD, Head(table_VD, bias_V, c.logit_cap), caches

    def finish(self, x_D: jax.Array) -> jax.Array:
        """From the residual stream to what the head reads."""
        x_D = self.norm("final_norm", x_D)
        return x_D if self.config.width_ratio == 1 else x_D / self.config.width_ratio


def ngram_embedding(layer: Part) -> jax.Array:
    """The sum of a row for the last 2 tokens, one for the last 3, and so on. Stored models depend on this hash."""
    c = layer.config
    table = layer.stored_weight("table", (c.ngram_rows, c.d_model), "ngram", ("vocab", "embed"))
    recent_BTN = layer.history("tokens", layer.tokens_BT.astype(jnp.uint32) + 1, c.ngram_length)
    hash_BT, rows = recent_BTN[..., -1], []
    for back in range(2, c.ngram_length + 1):
        hash_BT = (hash_BT ^ hash_BT >> 15) * jnp.uint32(2_654_435_761) + recent_BTN[..., -back] * 40_503
        rows.append(hash_BT % c.ngram_rows)
    return embed(table, jnp.stack(rows, axis=-1)).sum(axis=-2)


def convolved(layer: Part, x_BTD: jax.Array, length: int) -> jax.Array:
    """Adds to each channel a weighted sum of its last `length` values."""
    taps_ND = layer.weight("convolution", (length, x_BTD.shape[-1])).astype(x_BTD.dtype)
    recent_BTND = layer.history("convolution", x_BTD, length)
    return x_BTD + sum(x * tap_D for x, tap_D in zip(jnp.unstack(recent_BTND, axis=2), taps_ND, strict=True))


@register("block", "pre_norm")
def pre_norm(layer: "Layer", x_BTD: jax.Array) -> jax.Array:
    x_BTD += layer.attention(layer.norm("attention_norm", x_BTD))
    return x_BTD + layer.mlp(layer.norm("mlp_norm", x_BTD))


@register("attention", "causal")
def causal(layer: "Layer", q: jax.Array, k: jax.Array, v: jax.Array, *_: jax.Array) -> jax.Array:
    return layer.attend(q, k, v)


def two_layers(layer: "Layer", x_BTD: jax.Array, activation: Callable[[jax.Array], jax.Array]) -> jax.Array:
    c = layer.config
    hidden_BTF = layer.linear("up", x_BTD, c.mlp_width, ("embed", "mlp"), c.mlp_bias, activation=activation)
    return layer.linear("down", layer.shard(hidden_BTF, "batch", None, "mlp"), c.d_model, ("mlp", "embed"), c.mlp_bias)


register("mlp", "gelu")(functools.partial(two_layers, activation=jax.nn.gelu))  # GPT-2's tanh form.
register("mlp", "gelu_exact")(functools.partial(two_layers, activation=lambda x: jax.nn.gelu(x, approximate=False)))
register("mlp", "relu2")(functools.partial(two_layers, activation=lambda x: jnp.square(jax.nn.relu(x))))


@register("mlp", "swiglu")
def swiglu(layer: "Layer", x_BTD: jax.Array) -> jax.Array:
    c = layer.config
    wide = [layer.linear(name, x_BTD, c.mlp_width, ("embed", "mlp"), c.mlp_bias) for name in ("gate", "up")]
    gate_BTF, up_BTF = (layer.shard(y_BTF, "batch", None, "mlp") for y_BTF in wide)
    hidden_BTF = layer.recompute(lambda gate, up: jax.nn.silu(gate) * up, gate_BTF, up_BTF)
    return layer.linear("down", hidden_BTF, c.d_model, ("mlp", "embed"), c.mlp_bias)


class Layer(Part):
    """The first argument of every block, attention and MLP. docs/extending.md lists what it offers."""

    def attention(self, x_BTD: jax.Array, name: str = "attention") -> jax.Array:
        """The configured attention, from its projections to its dropout."""
        return self._branch(name, _attention, x_BTD)

    def mlp(self, x_BTD: jax.Array, name: str = "mlp") -> jax.Array:
        """The configured MLP, from its convolution to its dropout."""
        return self._branch(name, _mlp, x_BTD)

    def attend(self, q_BTHE: jax.Array, k_BSKE: jax.Array, v_BSKE: jax.Array) -> jax.Array:
        """For an attention: softmax attention under the layer's mask, by the fastest kernel."""
        require(("state", self._dotted(None)) in self.place.names, "Only an attention can call layer.attend.")
        place, execution = self.place, self.execution
        q_BTHE, k_BSKE, v_BSKE = (x.astype(execution.dtype) for x in (q_BTHE, k_BSKE, v_BSKE))
        if place.states is not None:
            cache = Cache(k_BSKE.swapaxes(1, 2), v_BSKE.swapaxes(1, 2))
            return cached_attention(q_BTHE, cache, place.positions_BT, Mask(window=place.mask.window))
        if self.is_mutable_collection(ACTIVATIONS):
            maps_BHTS = jax.lax.collapse(attention_weights(q_BTHE, k_BSKE, place.mask), 1, 3)
            self._send(ACTIVATIONS, self._dotted(None), maps_BHTS)
        gauge_logits(self, q_BTHE, k_BSKE)
        return KERNELS[execution.attention](q_BTHE, k_BSKE, v_BSKE, place.mask, execution.attention_block)

    @nn.nowrap
    def _branch(self, name: str, function: Callable[..., jax.Array], x_BTD: jax.Array) -> jax.Array:
        self._claim(name)
        part = Layer(self.config, self.execution, function=function, place=self.place, name=name, parent=self)
        return self.shard(self.dropout(part(x_BTD.astype(self.execution.dtype))), "batch", None, None)


def _configured(kind: str, layer: Layer, x: jax.Array, *others: jax.Array) -> jax.Array:
    with extensions.using(kind, layer.config) as function:
        y = function(layer, x, *others)
        shape = getattr(y, "shape", type(y).__name__)
        require(shape == x.shape, f"It must return an array of its input's shape, here {x.shape}, not {shape}.")
    return y.astype(x.dtype)


def _block(layer: Layer, x_BTD: jax.Array) -> jax.Array:
    y_BTD = layer.shard(_configured("block", layer, x_BTD), "batch", None, None)
    layer._send(ACTIVATIONS, STREAM, (x_BTD, y_BTD))
    return gauge_output(layer, y_BTD)


def _mlp(layer: Layer, x_BTD: jax.Array) -> jax.Array:
    length = extensions.setting(layer.config, "convolution")
    return _configured("mlp", layer, convolved(layer, x_BTD, length) if length else x_BTD)


def _attention(layer: Layer, x_BTD: jax.Array) -> jax.Array:
    """Tells the attention how far back each key lies and which ones exist, so that one function also decodes."""
    c, (B, T, D), mask, positions_BT = layer.config, x_BTD.shape, layer.place.mask, layer.place.positions_BT

    def heads(name: str, count: int) -> jax.Array:
        y = layer.linear(name, x_BTD, count * c.head_width, ("embed", "heads"), c.qkv_bias)
        return layer.shard(y.reshape(B, T, count, c.head_width), "batch", None, "heads", None)

    q, k, v = heads("query", c.num_heads), heads("key", c.kv_heads), heads("value", c.kv_heads)
    if c.qk_norm:
        q, k = layer.norm("query_norm", q, "rmsnorm"), layer.norm("key_norm", k, "rmsnorm")
    if c.positions == "rope":
        q, k = (rotate(x, positions_BT, c.rope_theta, frequency_factors(c)) for x in (q, k))
    if c.query_scale != 1:
        q *= c.query_scale

    cache: Any = layer._kept(None, None)
    if cache is None:
        distance_BTS = positions_BT[:, :, None] - positions_BT[:, None, :]
        visible_BTS = mask.near(distance_BTS) & mask.together()
    else:
        cache = cache.store(k, v, positions_BT)
        k, v = (x.swapaxes(1, 2) for x in cache)
        distance_BTS = positions_BT[:, :, None] - jnp.arange(k.shape[1])
        visible_BTS = mask.reaches(distance_BTS)
    layer._keep(None, cache or Cache(k, v))
    y_BTHE = _configured("attention", layer, q, k, v, distance_BTS, visible_BTS)
    gauge_logits(layer, q, k, unless_gauged=True)  # For an attention that does without `attend`.
    return layer.linear("out", y_BTHE.reshape(B, T, -1), D, ("heads", "embed"), c.attention_out_bias)

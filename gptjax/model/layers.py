"""The parts of a block: projections, norms, attention, the MLP and dropout. Axis letters are in gpt.py."""

import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
from flax import linen as nn

from gptjax.config import ModelConfig, extensions
from gptjax.model.cache import Cache
from gptjax.model.weights import Role, weight
from gptjax.ops.barriers import recomputed
from gptjax.ops.linear import add_bias, project
from gptjax.ops.norm import normalize
from gptjax.ops.sharding import constrain

ACTIVATIONS: dict[str, Callable[[jax.Array], jax.Array]] = {
    "gelu": functools.partial(jax.nn.gelu, approximate=True),
    "gelu_exact": functools.partial(jax.nn.gelu, approximate=False),
    "relu2": lambda x: jnp.square(jax.nn.relu(x)),
    "swiglu": jax.nn.silu,
}


class Linear(nn.Module):
    width: int
    axes: tuple[str, str]
    bias: bool
    std: float

    @nn.compact
    def __call__(self, x: jax.Array) -> tuple[jax.Array, jax.Array | None]:
        """The product and the bias that it still lacks, so that the next step can add it on its way."""
        y = project(x, weight(self, "kernel", (x.shape[-1], self.width), self.axes, "matrix", self.std))
        return y, weight(self, "bias", (self.width,), self.axes[1:], "bias") if self.bias else None


class Norm(nn.Module):
    config: ModelConfig
    kind: str

    @nn.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        centred, shape = self.kind == "layernorm", x.shape[-1:]
        scale = weight(self, "scale", shape, (None,), "norm") if self.config.norm_scale else None
        bias = weight(self, "bias", shape, (None,), "bias") if centred and self.config.norm_bias else None
        return normalize(x, scale, bias, centred, self.config.norm_eps)


class Layer(nn.Module):
    """Attention or an MLP. An extension gets it as its first argument, and declares its weights through it."""

    config: ModelConfig

    @nn.nowrap
    def linear(self, name: str, x: jax.Array, width: int, axes: tuple[str, str], bias: bool = False) -> jax.Array:
        """A projection. One whose second axis is `embed` writes to the residual stream, and starts smaller."""
        return add_bias(*self._linear(name, width, axes, bias)(x))

    @nn.nowrap
    def _linear(self, name: str, width: int, axes: tuple[str, str], bias: bool) -> Linear:
        c = self.config
        std = c.init_std * c.width_ratio**-0.5
        if axes[1] == "embed":  # GPT-2's rule keeps the stream's initial variance independent of depth.
            std *= 0 if c.zero_init else (2 * c.num_layers) ** -0.5
        return Linear(width, axes, bias, std, name=name, parent=self)

    @nn.nowrap
    def weight(self, name: str, shape: tuple[int, ...], role: Role = "bias") -> jax.Array:
        """A small weight that is never decayed, split or quantized: a `bias` starts at 0, and a `norm` at 1."""
        return weight(self, name, shape, (None,) * len(shape), role)


class Attention(Layer):
    kernel: Callable[..., jax.Array]

    @nn.compact
    def __call__(
        self, x_BTD: jax.Array, positions_BT: jax.Array, segments_BT: jax.Array | None, cache: Cache | None
    ) -> tuple[jax.Array, Cache | None]:
        c, (B, T, D) = self.config, x_BTD.shape

        def heads(name: str, count: int) -> jax.Array:
            y = self.linear(name, x_BTD, count * c.head_width, ("embed", "heads"), c.qkv_bias)
            return constrain(y.reshape(B, T, count, c.head_width), "batch", None, "heads", None)

        q, k, v = heads("query", c.num_heads), heads("key", c.kv_heads), heads("value", c.kv_heads)
        if c.qk_norm:
            q, k = Norm(c, "rmsnorm", name="query_norm")(q), Norm(c, "rmsnorm", name="key_norm")(k)
        if c.positions == "rope":
            q, k = rotate(q, positions_BT, c.rope_theta), rotate(k, positions_BT, c.rope_theta)
        if c.query_scale != 1:
            q *= c.query_scale
        if extension := extensions.find("attention", c.attention):
            y_BTHE, cache = self._extended(extension, q, k, v, positions_BT, segments_BT, cache)
        elif cache is None:
            y_BTHE = self.kernel(q, k, v, segments_BT)
        else:
            y_BTHE, cache = cache.attend(q, k, v, positions_BT)
        return self.linear("out", y_BTHE.reshape(B, T, -1), D, ("heads", "embed"), c.attention_out_bias), cache

    @nn.nowrap
    def _extended(
        self,
        extension: Callable[..., jax.Array],
        q: jax.Array,
        k: jax.Array,
        v: jax.Array,
        positions_BT: jax.Array,
        segments_BT: jax.Array | None,
        cache: Cache | None,
    ) -> tuple[jax.Array, Cache | None]:
        """Tells an extension how far back each key lies and which ones exist, so that one function also decodes."""
        if cache is None:
            distance_BTS = positions_BT[:, :, None] - positions_BT[:, None, :]
            segments_BT = jnp.zeros_like(positions_BT) if segments_BT is None else segments_BT
            visible_BTS = segments_BT[:, :, None] == segments_BT[:, None, :]
        else:
            cache = cache.store(k, v, positions_BT)
            k, v = (x.swapaxes(1, 2) for x in cache)
            distance_BTS = positions_BT[:, :, None] - jnp.arange(k.shape[1])
            visible_BTS = distance_BTS >= 0
        return extension(self, q, k, v, distance_BTS, visible_BTS).astype(q.dtype), cache


class MLP(Layer):
    @nn.compact
    def __call__(self, x_BTD: jax.Array) -> jax.Array:
        c = self.config
        if extension := extensions.find("mlp", c.mlp):
            return extension(self, x_BTD).astype(x_BTD.dtype)

        def widen(name: str) -> tuple[jax.Array, jax.Array | None]:
            y_BTF, bias_F = self._linear(name, c.mlp_width, ("embed", "mlp"), c.mlp_bias)(x_BTD)
            return constrain(y_BTF, "batch", None, "mlp"), bias_F

        @recomputed
        def activate(first: tuple, second: tuple | None = None) -> jax.Array:
            y_BTF = ACTIVATIONS[c.mlp](add_bias(*first))
            return y_BTF * add_bias(*second) if second else y_BTF

        hidden_BTF = activate(widen("gate"), widen("up")) if c.mlp == "swiglu" else activate(widen("up"))
        return self.linear("down", hidden_BTF, c.d_model, ("mlp", "embed"), c.mlp_bias)


def rotate(x_BTHE: jax.Array, positions_BT: jax.Array, theta: float) -> jax.Array:
    """Rotary positions. Channel i turns with channel i + E/2, as in transformers' Llama."""
    half = x_BTHE.shape[-1] // 2
    angles = positions_BT[:, :, None, None] * theta ** -(jnp.arange(half) / half)
    cos, sin = jnp.cos(angles), jnp.sin(angles)
    a, b = jnp.split(x_BTHE.astype(jnp.float32), 2, axis=-1)
    return jnp.concatenate([a * cos - b * sin, b * cos + a * sin], axis=-1).astype(x_BTHE.dtype)


def fold_in(keys_B: jax.Array | None, number: int | jax.Array) -> jax.Array | None:
    return None if keys_B is None else jax.vmap(jax.random.fold_in, (0, None))(keys_B, number)


def dropout(x_BTD: jax.Array, rate: float, keys_B: jax.Array | None) -> jax.Array:
    """Each row has its own key, so that its mask is the same however the batch is split."""
    if keys_B is None or rate == 0:
        return x_BTD
    keep_BTD = jax.vmap(lambda key: jax.random.bernoulli(key, 1 - rate, x_BTD.shape[1:]))(keys_B)
    return jnp.where(keep_BTD, x_BTD / (1 - rate), 0)

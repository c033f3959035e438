"""The parts that were tried for `modern` and did not earn a place. They train and score, and do not decode."""

import jax
import jax.numpy as jnp
import optax

import gptjax
from gptjax.ops.orthogonalize import orthogonalize

FIRST = {}  # What the first layer saw, while the unrolled model is being traced.


def first(layer, name, x):
    if layer.index == 0:
        FIRST[name] = x
    return FIRST[name]


@gptjax.register("block", "embedding_mixed_in")
def embedding_mixed_in(layer, x_BTD):
    own, embedding = layer.weight("mix", (2,))
    x_BTD += own * x_BTD + embedding * first(layer, "stream", x_BTD)
    x_BTD += layer.attention(layer.norm("attention_norm", x_BTD))
    return x_BTD + layer.mlp(layer.norm("mlp_norm", x_BTD))


@gptjax.register("block", "two_convolutions")
def two_convolutions(layer, x_BTD):
    y_BTD = layer.norm("attention_norm", x_BTD)
    y_BTD += (layer.history("recent", y_BTD, 4) * layer.weight("taps", (4, layer.config.d_model))).sum(axis=2)
    x_BTD += layer.attention(y_BTD)
    return x_BTD + layer.mlp(layer.norm("mlp_norm", x_BTD))


@gptjax.register("attention", "first_values")
def first_values(layer, q, k, v, *_):
    return layer.attend(q, k, v + (0.5 + layer.weight("share", (1,))) * (first(layer, "values", v) - v))


@gptjax.register("attention", "value_embeddings")
def value_embeddings(layer, q, k, v, *_):
    c = layer.config
    table = layer.weight("values", (c.vocab_size, c.kv_heads * c.head_width), "embedding", ("vocab", "heads"))
    return layer.attend(q, k, v + (1 + layer.weight("gain", (1,))) * table[layer.tokens_BT].reshape(v.shape))


@gptjax.register("optimizer", "varied_muon", variation="none")
def varied_muon(config, specs):
    """The built-in `muon`, but for `optimizer.variation`: groups, normuon, cautious or momentum."""
    c, adam = config.optimizer, optax.scale_by_adam(config.optimizer.beta1, config.optimizer.beta2)
    decays = {"bias": 0, "norm": 0, "ngram": c.ngram_decay}
    rates = {"embedding": 4, "head": 0.4} if c.variation == "groups" else {}

    def muon(gradient, momentum, squares, step):
        beta = c.muon_momentum
        if c.variation == "momentum":
            beta += (0.95 - beta) * jnp.minimum(3 * step / config.train.steps, 1)
        momentum = beta * momentum + gradient
        update = orthogonalize(beta * momentum + gradient)
        if c.variation == "normuon":  # Each output's share of the update is evened out, and its norm is kept.
            squares = 0.95 * squares + 0.05 * jnp.square(update).mean(axis=-2, keepdims=True)
            even = update * jax.lax.rsqrt(squares + 1e-12)
            update = even * jnp.linalg.matrix_norm(update, keepdims=True)
            update /= jnp.linalg.matrix_norm(even, keepdims=True) + 1e-12
        return c.muon_rms * max(update.shape[-2:]) ** 0.5 * update, (momentum, squares)

    def start(spec, w):
        return (jnp.zeros_like(w), jnp.zeros_like(w[..., :1, :])) if spec.role == "matrix" else adam.init(w)

    def advance(spec, gradient, state, w, step):
        update, state = muon(gradient, *state, step) if spec.role == "matrix" else adam.update(gradient, state)
        decay = decays.get(spec.role, c.weight_decay) * w
        if c.variation == "cautious" and spec.role == "matrix":
            decay *= update * w >= 0
        return rates.get(spec.role, 1) * update + decay, state

    def update(gradients, state, params):
        step, states = state
        pairs = jax.tree.map(lambda *each: advance(*each, step), specs, gradients, states, params)
        updates, states = (jax.tree.map(lambda _, pair, i=i: pair[i], specs, pairs) for i in (0, 1))
        return updates, (step + 1, states)

    return optax.GradientTransformation(lambda params: (jnp.zeros(()), jax.tree.map(start, specs, params)), update)

"""Tries a model that has extensions on a few tokens, since decoding and scoring would otherwise be silently wrong."""

import functools

import jax
import jax.numpy as jnp
import numpy as np

from gptjax.config import extensions
from gptjax.inference.scoring import all_logits
from gptjax.model import Model, Params
from gptjax.system.errors import require

TOKENS = 8
# Of the activations' size. Rounding leaves far less between the two ways of computing them.
MOST_DIFFERENCE = {"float32": 1e-3, "bfloat16": 0.1}


def require_causal(model: Model, params: Params) -> None:
    if (names := _extensions(model)) and model.config.context_length > 1:
        tokens_1T = _tokens(model)
        changed_1T = np.append(tokens_1T[:, :-1], (tokens_1T[:, -1:] + 1) % model.config.vocabulary, axis=1)
        same, changed = (all_logits(model, params, tokens)[:, :-1] for tokens in (tokens_1T, changed_1T))
        require(
            np.allclose(same, changed, rtol=1e-5, atol=1e-5, equal_nan=True),
            f"With {names}, a token sees those after it, so the model "
            "can neither generate nor score text from left to right. Use logits().",
        )


def require_decodable(model: Model, params: Params) -> None:
    if names := _extensions(model):
        # The median, since rounding may tip a single token's choice, such as that of an expert.
        difference = np.median(_cached_differences(model, params, _tokens(model)))
        require(
            not difference > MOST_DIFFERENCE[model.execution.dtype],
            f"With {names}, a token decoded from the cache differs from the same token in a whole text, so the model "
            "cannot generate. Let it reach other positions only by attention, layer.history or layer.scan.",
        )


@functools.partial(jax.jit, static_argnums=0)
def _cached_differences(model: Model, params: Params, tokens_1T: jax.Array) -> jax.Array:
    def decode(caches: list, position: jax.Array) -> tuple:
        position_11 = position[None, None]
        x_11D, _, caches = model.forward(params, tokens_1T[0, position_11], positions_BT=position_11, caches=caches)
        return caches, x_11D[0, 0].astype(jnp.float32)

    T = tokens_1T.shape[1]
    with model.execution.precision_scope():
        whole_TD = model.forward(params, tokens_1T)[0][0].astype(jnp.float32)
        cached_TD: jax.Array = jax.lax.scan(decode, model.empty_caches(1, T), jnp.arange(T))[1]
    return jnp.linalg.norm(cached_TD - whole_TD, axis=1) / jnp.linalg.norm(whole_TD, axis=1)


def _tokens(model: Model) -> np.ndarray:
    size = 1, min(TOKENS, model.config.context_length)
    return np.random.default_rng(0).integers(model.config.vocabulary, size=size, dtype=np.int32)


def _extensions(model: Model) -> str:
    return " and ".join(f"model.{kind}={name}" for kind, name in extensions.chosen("model", model.config).items())

"""A model as a function of its weights: to differentiate, to run with other weights, and to look into."""

import dataclasses
import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from gptjax.config import ModelConfig
from gptjax.model import GPT, Model, Params
from gptjax.model.base import unstack
from gptjax.model.gpt import ACTIVATIONS, STREAM
from gptjax.system.errors import require


def checked_tokens(config: ModelConfig, tokens_BT: Any) -> Any:
    """As int32. Ids that are being traced have no values to check."""
    V, context, traced = config.vocabulary, config.context_length, isinstance(tokens_BT, jax.core.Tracer)
    try:
        tokens_BT = tokens_BT if traced else np.asarray(tokens_BT)
    except ValueError:  # Rows of unequal length.
        tokens_BT = np.zeros(0)
    require(
        tokens_BT.ndim == 2 and tokens_BT.size and tokens_BT.dtype.kind in "iu",
        "The model takes token ids in rows of equal length, such as [tokenizer.encode(text)].",
    )
    require(traced or (tokens_BT.min() >= 0 and tokens_BT.max() < V), f"Token ids must lie within 0 to {V - 1}.")
    require(tokens_BT.shape[1] <= context, f"{tokens_BT.shape[1]} tokens exceed the context of {context}. Cut them.")
    return tokens_BT.astype(np.int32)


def checked_params(params: Any, like: Params) -> Params:
    """In the form of `like`. A trainer's weights, whose blocks are stacked, will do too."""
    require(isinstance(params, dict) and "blocks" in params, "Give the weights as a tree like the model's `params`.")
    params = params | {"blocks": unstack(params["blocks"], len(like["blocks"]))}
    given, wanted = (
        {
            jax.tree_util.keystr(path, simple=True, separator="."): np.shape(w)
            for path, w in jax.tree.leaves_with_path(tree)
        }
        for tree in (params, like)
    )
    for name in sorted(given.keys() | wanted.keys()):
        found, needed = (f"of shape {shapes[name]}" if name in shapes else "absent" for shapes in (given, wanted))
        require(found == needed, f"{name} is {found} in these weights, and {needed} in the model's `params`.")
    return params


@functools.partial(jax.jit, static_argnums=0)
def logits(model: Model, params: Params, tokens_BT: jax.Array) -> jax.Array:
    with model.execution.precision_scope():
        x_BTD, head, _ = _plain(model).forward(params, tokens_BT)
        return head.logits(x_BTD)


@functools.partial(jax.jit, static_argnums=0)
def activations(model: Model, params: Params, tokens_BT: jax.Array) -> dict[str, Any]:
    _require_stream(model)
    with model.execution.precision_scope():
        found = _plain(model).forward(params, tokens_BT, mutable=[ACTIVATIONS])[1][ACTIVATIONS]
    inputs_LBTD, outputs_LBTD = found[STREAM]
    residual_LBTD = jnp.concatenate([inputs_LBTD[:1], outputs_LBTD]).astype(jnp.float32)
    return {"residual_LBTD": residual_LBTD, "attention_LBHTS": found.get("attention")}


@functools.partial(jax.jit, static_argnums=0)
def read_out(model: Model, params: Params, x_D: jax.Array) -> jax.Array:
    _require_stream(model)
    D = model.config.d_model
    require(x_D.shape[-1:] == (D,), f"The residual stream is {D} wide, but this array has the shape {x_D.shape}.")
    with model.execution.precision_scope():
        x_1ND = x_D.reshape(1, -1, D).astype(model.execution.dtype)
        x_1ND = _plain(model).apply({"params": params}, x_1ND, method="finish")  # type: ignore[assignment]
        return model.head_of(params).logits(x_1ND).reshape(*x_D.shape[:-1], -1)


def _plain(model: Model) -> Model:
    return model.clone(execution=dataclasses.replace(model.execution, attention="plain", plain=True))


def _require_stream(model: Model) -> None:
    require(isinstance(model, GPT), f"model.architecture={model.config.architecture} has no residual stream.")

"""Restates a model with the weights that llama.cpp's architecture has, such that it computes the same."""

import dataclasses

import numpy as np

from gptjax.storage.hf.weights import mup_factor
from gptjax.storage.stored import StoredModel


def folded(model: StoredModel, kind: str, context: int) -> StoredModel:
    """Norms gain scales, and gpt2 its biases. muP, a norm on the embeddings and the head's bias go into the weights."""
    c = model.config
    tied = c.tie_embeddings and not (c.embedding_norm or c.head_bias)
    config = dataclasses.replace(
        c, norm_scale=True, embedding_norm=False, head_bias=False, tie_embeddings=tied, context_length=context
    )
    if kind == "gpt2":
        config = dataclasses.replace(config, qkv_bias=True, attention_out_bias=True, mlp_bias=True, norm_bias=True)

    def given(name: str, layer: int | None) -> np.ndarray:
        if name == "head" and c.tie_embeddings:
            name = "token_embedding"
        if name in model.specs(layer):
            x = np.asarray(model.read(name, layer))
        else:
            spec = result.specs(layer)[name]
            x = np.full(spec.shape, spec.role == "norm", np.float32)
        return x if (factor := mup_factor(config, name)) == 1 else x * factor

    def read(name: str, layer: int | None) -> np.ndarray:
        x = given(name, layer)
        if name == "position_embedding":
            return x[:context]
        if name == "token_embedding" and c.embedding_norm:
            x = x / np.sqrt(np.square(x).mean(axis=-1, keepdims=True) + c.norm_eps)
            return x * given("embedding_norm.scale", None) if c.norm_scale else x
        # LayerNorm's channels add up to 0, and to D once its scale and bias are ones. So each row of the head can
        # take over both, and hold its own bias in its mean.
        if name.startswith("final_norm.") and c.head_bias:
            return np.ones_like(x)
        if name == "head" and c.head_bias:
            bias_V = x @ given("final_norm.bias", None) + given("head_bias", None)
            x = x * given("final_norm.scale", None)
            return x - x.mean(axis=-1, keepdims=True) + bias_V[:, None] / c.d_model
        return x

    result = StoredModel(config, model.tokenizer, read)
    return result

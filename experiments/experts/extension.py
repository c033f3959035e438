"""A mixture of experts in place of the MLP, added to gptjax from outside.

Every expert is computed for every token, and those that the router passed over are multiplied by zero. That gives a
sparse layer's numbers, with no token dropped, and none of its savings.
"""

import jax
import jax.numpy as jnp

import gptjax


@gptjax.register("mlp", "experts", experts=8, top_k=2, balance=0.01)
def experts(layer: gptjax.Layer, x_BTD: jax.Array) -> jax.Array:
    """Each token takes the `model.top_k` likeliest of `model.experts` GELU MLPs, each `model.d_ff` wide."""
    c = layer.config
    N, D, F = c.experts, c.d_model, c.mlp_width
    if not 1 <= c.top_k <= N:
        raise gptjax.Error(f"model.top_k={c.top_k} must lie between 1 and model.experts={N}.")

    chances_BTN = jax.nn.softmax(layer.linear("router", x_BTD.astype(jnp.float32), N, ("embed", None)))
    chosen_BTN = jax.nn.one_hot(jax.lax.top_k(chances_BTN, c.top_k)[1], N).sum(axis=2)
    gates_BTN = chances_BTN * chosen_BTN
    if c.top_k > 1:  # A lone gate would always be 1, and the router would get no gradient through it.
        gates_BTN /= gates_BTN.sum(axis=2, keepdims=True)

    # The Switch Transformer's loss, which is 1 at an even load. Within each row, so that microbatches don't change it.
    load_BN = chosen_BTN.mean(axis=1) / c.top_k
    layer.add_loss("balance_loss", c.balance * N * (load_BN * chances_BTN.mean(axis=1)).sum(axis=1).mean())
    for expert in range(N):
        layer.log(f"load_{expert}", load_BN[:, expert].mean())

    up_NDF = layer.weight("up", (N, D, F), "matrix", (None, "embed", "mlp")).astype(x_BTD.dtype)
    down_NFD = layer.weight("down", (N, F, D), "matrix", (None, "mlp", "embed")).astype(x_BTD.dtype)
    hidden_BTNF = layer.shard(jnp.einsum("btd,ndf->btnf", x_BTD, up_NDF), "batch", None, None, "mlp")
    gated_BTNF = jax.nn.gelu(hidden_BTNF) * gates_BTN[..., None].astype(x_BTD.dtype)
    return jnp.einsum("btnf,nfd->btd", gated_BTNF, down_NFD)

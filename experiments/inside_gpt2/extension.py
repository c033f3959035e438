"""Three tools for looking inside a model: a logit lens, a score for induction heads, and a way to remove heads.

They register nothing. A head is a pair (layer, head), both counted from 0.
"""

from collections.abc import Iterable

import jax
import jax.numpy as jnp
import numpy as np

import gptjax


def logit_lens(lm: gptjax.LanguageModel, tokens_BT: np.ndarray) -> dict[str, np.ndarray]:
    """What the head makes of the residual stream before the first block and after each one, as depths × rows.

    `loss` is that of the next token, `right` the share of first choices that are the next token, and `agrees` the
    share that are the whole model's first choice.
    """
    losses_BL, choices_BLT = [], []
    for tokens_T in tokens_BT:  # A row and a depth at a time, since logits are large.
        residual_LTD = lm.activations(tokens_T[None])["residual_LBTD"][:, 0, :-1]
        read = [_judge(lm.read_out(x_TD), tokens_T[1:]) for x_TD in residual_LTD]
        losses_BL.append([losses_T.mean() for losses_T, _ in read])
        choices_BLT.append([choices_T for _, choices_T in read])
    choices_LBT = np.swapaxes(choices_BLT, 0, 1)
    return {
        "loss": np.transpose(losses_BL),
        "right": (choices_LBT == tokens_BT[:, 1:]).mean(axis=2),
        "agrees": (choices_LBT == choices_LBT[-1]).mean(axis=2),
    }


def induction_scores(lm: gptjax.LanguageModel, tokens_BT: np.ndarray, period: int) -> np.ndarray:
    """As layers × heads, the mean attention from a token to the one after its earlier occurrence.

    Each row must end with the same `period` tokens twice.
    """
    if not np.array_equal(tokens_BT[:, -period:], tokens_BT[:, -2 * period : -period]):
        raise gptjax.Error(f"Each row must end with the same {period} tokens twice.")
    queries_N = np.arange(tokens_BT.shape[1])[-period:]
    scores_BLH = []
    for tokens_T in tokens_BT:
        maps_LBHTS = lm.activations(tokens_T[None])["attention_LBHTS"]
        if maps_LBHTS is None:
            raise gptjax.Error("This model's attention gives no maps, since it does not call layer.attend.")
        scores_BLH.append(np.asarray(maps_LBHTS)[:, 0][..., queries_N, queries_N - period + 1].mean(axis=-1))
    return np.mean(scores_BLH, axis=0)


def without_heads(
    lm: gptjax.LanguageModel, heads: Iterable[tuple[int, int]], rest_LD: np.ndarray | None = None
) -> gptjax.LanguageModel:
    """A copy in which these heads give zeros, or else their parts of `rest_LD`."""
    per_layer = lm.config.num_heads
    params = jax.tree.map(lambda weight: weight, lm.params)  # New dicts around the same arrays.
    for layer, head in heads:
        if not (0 <= layer < len(params["blocks"]) and 0 <= head < per_layer):
            raise gptjax.Error(f"There is no head {layer}.{head} in {len(params['blocks'])} layers of {per_layer}.")
        out = params["blocks"][layer]["attention"]["out"]
        width = len(out["kernel"]) // per_layer
        rows = slice(head * width, (head + 1) * width)
        if rest_LD is not None:
            out["bias"] = out["bias"] + rest_LD[layer, rows] @ out["kernel"][rows]
        out["kernel"] = out["kernel"].at[rows].set(0)
    return lm.with_params(params)


def resting_outputs(lm: gptjax.LanguageModel, tokens_BT: np.ndarray) -> np.ndarray:
    """What each layer's heads give, on average, when they attend to a row's first token alone. It needs LayerNorm."""
    inputs_LBD, rest_LD = lm.activations(tokens_BT[:, :1])["residual_LBTD"][:-1, :, 0], []
    for block, x_BD in zip(lm.params["blocks"], inputs_LBD, strict=True):
        norm, value = block["attention_norm"], block["attention"]["value"]
        x_D = jax.nn.standardize(x_BD, epsilon=lm.config.norm_eps).mean(axis=0) * norm["scale"] + norm["bias"]
        rest_LD.append(x_D @ value["kernel"] + value.get("bias", 0))
    return np.array(rest_LD)


def token_losses(lm: gptjax.LanguageModel, tokens_BT: np.ndarray) -> np.ndarray:
    """The loss of each token after the first."""
    return np.array([_judge(lm.logits(tokens_T[None])[0, :-1], tokens_T[1:])[0] for tokens_T in tokens_BT])


@jax.jit
def _judge(logits_TV: jax.Array, targets_T: jax.Array) -> tuple[jax.Array, jax.Array]:
    """Each position's loss and first choice."""
    right_T = jnp.take_along_axis(logits_TV, targets_T[:, None], axis=1)[:, 0]
    return jax.nn.logsumexp(logits_TV, axis=1) - right_T, logits_TV.argmax(axis=1)

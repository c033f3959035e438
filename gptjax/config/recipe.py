"""The rules behind the configs `modern` and `portable`: from a width, a length and a corpus to all else.

docs/dial.md says which of them were measured, and which follow nanochat's.
"""

import math
from collections.abc import Mapping
from typing import Any

from ml_collections import ConfigDict

from gptjax.config.auto import AUTO, SIZED
from gptjax.config.loading import default_config
from gptjax.config.model import ModelConfig
from gptjax.config.training import OptimizerConfig
from gptjax.system.errors import require

WIDTH_A_LAYER = 64
DEPTHS = range(2, 65)
WIDTHS = (32, 64, 96, *(WIDTH_A_LAYER * depth for depth in DEPTHS))
TOKENS_A_WEIGHT = 12  # Of the matrices and the head.
NGRAMS_UP_TO = 1280  # A width. In nanochat, bigrams had stopped paying by depth 25.
_REFERENCE_BATCH, _REFERENCE_STEPS = 2**19, 2500  # nanochat's, at depth 12.


def recipe(depth: str | None, portable: bool) -> ConfigDict:
    """Without a depth, what follows from it is `auto`, for `train.minutes` to decide."""
    config = default_config()
    config.model.update(norm="rmsnorm", norm_scale=False, embedding_norm=True, qk_norm=True, positions="rope")
    config.model.update(mlp="relu2", mlp_bias=False, attention_out_bias=False, zero_init=True)
    config.model.convolution = 0 if portable else 4
    config.optimizer.update(name="muon", muon_rms=0.4, beta1=0.8, beta2=0.99)
    config.optimizer.update(warmup_steps=0, schedule="wsd", decay_fraction=0.7, final_fraction=0.0)
    values: dict[str, Any] = dict.fromkeys(SIZED, AUTO)
    if depth is not None:
        require(
            depth.isdecimal() and int(depth) in DEPTHS,
            f"The depth {depth!r} should be a number of layers from {DEPTHS[0]} to {DEPTHS[-1]}, as in modern:4.",
        )
        values = derived(WIDTH_A_LAYER * int(depth), {}, accelerated=int(depth) >= 6)
        del values["data.sample_chars"]  # It only saves time, and prepared data would refuse it.
        if int(depth) >= 4:  # It would read the standard library many times over.
            values |= {"data.source": "fineweb", "data.fit_to_run": True}
    if portable:
        values = {key: value for key, value in values.items() if "ngram" not in key}
    config.update_from_flattened_dict(values)
    return config


def derived(
    width: int,
    given: Mapping[str, Any],
    tokens: float | None = None,
    corpus_tokens: float = math.inf,
    devices: int = 1,
    accelerated: bool = False,
) -> dict[str, Any]:
    """`given`, and a value for each of `SIZED` that it lacks. Unless the run has so many `tokens`, it is optimal."""
    values = dict(given)
    put = values.setdefault

    width = put("model.d_model", width)
    put("model.num_layers", max(2, width // WIDTH_A_LAYER))
    head = values.get("model.head_dim") or (32 if width <= 128 else 64 if width < 768 or width % 128 else 128)
    group = values.get("model.num_kv_heads") or 1
    heads = put("model.num_heads", max(1, round(width / head / group)) * group)
    put("model.head_dim", head if width % (2 * heads) else None)

    usual_vocabulary = 1024 if width < 64 else 2048 if width < 256 else 8192 if width < 512 else 32_000
    vocabulary = put("data.vocab_size", min(usual_vocabulary, max(512, _power_of_2(corpus_tokens / 512))))
    put("data.sample_chars", 1000 * vocabulary)
    put("data.max_tokens", None)

    # The tokens of a small vocabulary are short, so it takes more of them to hold a paragraph.
    shortest = 256 if vocabulary <= 512 else 128
    usual_context = shortest if width < 128 else 256 if width < 256 else 512 if width < 512 else 1024
    usual_context *= 2 if width >= 768 else 1
    length = values.get("train.sequence_length")
    context = put("model.context_length", max(min(usual_context, _power_of_2(corpus_tokens / 256)), length or 8))
    put("model.init_std", _rounded(max(0.02, 0.5 / width**0.5)))

    tokens = tokens or TOKENS_A_WEIGHT * weights(values)
    share = tokens / (_REFERENCE_BATCH * _REFERENCE_STEPS)
    batch = _REFERENCE_BATCH * min(share**0.8, share**0.383)
    rows = _power_of_2(max(batch, 512) / (length or context))
    batch = put("train.batch_size", rows + -rows % devices) * (length or context)
    steps = put("train.steps", max(1, round(tokens / batch)))
    put("train.eval_every", min(math.ceil(steps / 5), 250 * math.ceil(steps / 2500)))
    put("train.final_eval_tokens", min(max(2**17, _power_of_2(tokens / 32)), 10_485_760))
    put("train.dtype", "bfloat16" if accelerated else "float32")

    # Muon's step then has the same spectral norm at every width. It is longer for a short run, or a very large batch.
    rate = 0.05 * (max(1, batch / _REFERENCE_BATCH, min(_REFERENCE_STEPS / steps, 8)) / width) ** 0.5
    rate = put("optimizer.learning_rate", _rounded(rate))
    put("optimizer.muon_momentum", 0.85 if batch < 2**13 else 0.9 if batch < 2**16 else 0.95)
    # The decay is set by how far it would shrink a weight over the whole run: further, the more the text repeats.
    epochs, travel = steps * batch / corpus_tokens, (rate or 1) * steps
    put("optimizer.weight_decay", _rounded(min(0.5 + 0.3 * epochs, 0.02 * steps) / travel))
    longest = 1 if width > NGRAMS_UP_TO else 5 if vocabulary <= 300 else 4 if vocabulary <= 512 else 3
    if put("model.ngram_length", longest) == 1:
        return {
            "model.ngram_rows": ModelConfig.ngram_rows,
            "optimizer.ngram_decay": OptimizerConfig.ngram_decay,
        } | values
    put("optimizer.ngram_decay", _rounded(min(2 + 6 * epochs**1.3, 0.25 * steps) / travel))
    put("model.ngram_rows", min(max(2**12, _power_of_2(min(16 * batch, corpus_tokens / 4))), 2**17))
    return values


def weights(values: Mapping[str, Any]) -> int:
    """Those that multiply each token."""
    width = values["model.d_model"]
    mlp_width = values.get("model.d_ff") or 4 * width
    return width * (values["model.num_layers"] * (4 * width + 2 * mlp_width) + values["data.vocab_size"])


def _power_of_2(value: float) -> int:
    return 2 ** round(math.log2(min(max(value, 1), 2**62)))


def _rounded(value: float) -> float:
    return float(f"{value:.2g}")

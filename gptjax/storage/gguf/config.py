"""Finds the architecture of llama.cpp that computes what a model does, and its settings there."""

from typing import Any

from gptjax.config import ModelConfig, extensions
from gptjax.config.model import layer_windows, own_parts, rope_scaling
from gptjax.system import console
from gptjax.system.errors import require

_MLPS = {"gpt2": ["gelu"], "llama": ["swiglu"], "qwen2": ["swiglu"], "qwen3": ["swiglu", "relu2"], "arcee": ["relu2"]}


def architecture_of(config: ModelConfig) -> str:
    """Refuses what llama.cpp would compute differently, since it ignores the keys that an architecture lacks."""
    c, classic = config, config.positions == "learned"
    square = c.head_width * c.num_heads == c.d_model
    if classic:
        kind = "gpt2"
    elif c.qk_norm:
        kind = "qwen3"
    elif c.mlp != "swiglu":
        kind = "arcee"
    elif c.qkv_bias and square and not (c.attention_out_bias or c.mlp_bias or rope_scaling(c)):
        kind = "qwen2"
    else:
        kind = "llama"
    needs: dict[str, Any] = {"architecture": "gpt", "attention": "causal", "logit_cap": None} | own_parts(c)
    needs["norm"] = "layernorm" if classic else "rmsnorm"
    needs["mlp"] = c.mlp if c.mlp in _MLPS[kind] else _MLPS[kind][0]
    if "block" in extensions.chosen("model", c):
        needs["block"] = "pre_norm"
    if classic:
        needs |= {"qk_norm": False, "embedding_norm": False} | ({} if square else {"head_dim": None})
    else:
        needs["head_bias"] = False
    if kind in ("qwen3", "arcee"):
        needs |= {"attention_out_bias": False, "mlp_bias": False}
    if kind == "qwen3" and rope_scaling(c):
        needs["rope_factor"] = 1.0
    wrong = [key for key, value in needs.items() if getattr(c, key) != value]
    require(
        not wrong,
        f"llama.cpp has no exact equivalent of {' and '.join(f'model.{key}={getattr(c, key)}' for key in wrong)} "
        f"in this model, whose nearest architecture there is {kind}. Export with --format=gptjax, or train with "
        f"{' '.join(f'--config.model.{key}={needs[key]}' for key in wrong)}.",
    )
    return kind


def model_settings(config: ModelConfig, kind: str) -> dict[str, Any]:
    c, context = config, config.context_length
    if window := max(each or 0 for each in layer_windows(c)):
        # These architectures have no window. Within a context that it spans, it makes no difference.
        console.warn(
            f"llama.cpp does not apply model.sliding_window={window}, so the file's context is {window:,} tokens, "
            f"not {context:,}. With a longer --ctx-size, it computes another model."
        )
        context = window
    settings: dict[str, Any] = {
        "context_length": context,
        "block_count": c.num_layers,
        "embedding_length": c.d_model,
        "feed_forward_length": c.mlp_width,
        "attention.head_count": c.num_heads,
        "attention.head_count_kv": c.kv_heads,
        "attention.key_length": c.head_width,
        "attention.value_length": c.head_width,
        f"attention.layer_norm{'' if kind == 'gpt2' else '_rms'}_epsilon": float(c.norm_eps),
    }
    if kind != "gpt2":
        settings |= {"rope.dimension_count": c.head_width, "rope.freq_base": float(c.rope_theta)}
    return {f"{kind}.{key}": value for key, value in settings.items()}

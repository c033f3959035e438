"""Translates between `ModelConfig` and the config.json of transformers, exactly or not at all."""

from typing import Any

from gptjax.config import ModelConfig, build, extensions
from gptjax.config.model import layer_windows
from gptjax.system import console
from gptjax.system.errors import Error, require

# Qwen3 is Llama with QK-norm, and Arcee is Llama without the MLP's gate. NanoChat has both changes, a norm on
# the embeddings, no weights in its norms, and capped logits.
CLASSES = {
    "gpt2": "GPT2LMHeadModel",
    "llama": "LlamaForCausalLM",
    "qwen3": "Qwen3ForCausalLM",
    "arcee": "ArceeForCausalLM",
    "nanochat": "NanoChatForCausalLM",
}
_ACTIVATIONS = {"gelu_new": "gelu", "gelu_pytorch_tanh": "gelu", "gelu": "gelu_exact", "relu2": "relu2"}

# Their key: our key, and what transformers assumes when the file leaves it out.
_GPT2 = {
    "vocab_size": ("vocab_size", 50257),
    "n_positions": ("context_length", 1024),
    "n_embd": ("d_model", 768),
    "n_layer": ("num_layers", 12),
    "n_head": ("num_heads", 12),
    "n_inner": ("d_ff", None),
    "layer_norm_epsilon": ("norm_eps", 1e-5),
    "tie_word_embeddings": ("tie_embeddings", True),
}
_LLAMA = {
    "vocab_size": ("vocab_size", 32000),
    "max_position_embeddings": ("context_length", 2048),
    "hidden_size": ("d_model", 4096),
    "num_hidden_layers": ("num_layers", 32),
    "num_attention_heads": ("num_heads", 32),
    "num_key_value_heads": ("num_kv_heads", None),
    "head_dim": ("head_dim", None),
    "intermediate_size": ("d_ff", 11008),
    "rms_norm_eps": ("norm_eps", 1e-6),
    "rope_theta": ("rope_theta", 10000.0),
    "attention_bias": ("qkv_bias", False),
    "mlp_bias": ("mlp_bias", False),
    "tie_word_embeddings": ("tie_embeddings", False),
}
_NANOCHAT = {key: value for key, value in _LLAMA.items() if key != "mlp_bias"}
_NANOCHAT["final_logit_softcapping"] = ("logit_cap", 15.0)
_KEYS: dict[str, Any] = dict.fromkeys(CLASSES, _LLAMA) | {"gpt2": _GPT2, "nanochat": _NANOCHAT}
_GPT2_ALIASES = {
    "max_position_embeddings": "n_positions",
    "hidden_size": "n_embd",
    "num_hidden_layers": "n_layer",
    "num_attention_heads": "n_head",
}
_OTHER_DEFAULTS: dict[str, dict[str, Any]] = {
    "qwen3": {"max_position_embeddings": 32768, "num_key_value_heads": 32, "head_dim": 128},
    "arcee": {"max_position_embeddings": 4096, "rms_norm_eps": 1e-5, "hidden_act": "relu2"},
    "nanochat": {"vocab_size": 50304, "hidden_size": 768, "intermediate_size": 8192, "hidden_act": "relu2"}
    | {"num_hidden_layers": 12, "num_attention_heads": 6},
}
# Settings that change what a model computes, each with the one value that we implement. Null is that too.
_FIXED = {
    "scale_attn_weights": True,
    "scale_attn_by_inverse_layer_idx": False,
    "add_cross_attention": False,
    "is_causal": True,
    "pruned_heads": {},
    "rope_type": "default",
    "rope_interleaved": False,
    "partial_rotary_factor": 1,
    "use_sliding_window": False,
    "sliding_window": None,
    "quantization_config": None,
    "auto_map": None,
}
# Settings of training, decoding, bookkeeping or other heads, which leave the logits alone.
_HARMLESS_NAMES = (
    "gptjax_",
    *("_", "summary_", "task_specific_params", "architectures", "model_type", "transformers", "is_llama_config"),
    *("dtype", "torch_dtype", "use_cache", "initializer_range", "pretraining_tp", "reorder_and_upcast_attn"),
    *("n_ctx", "id2label", "label2id", "max_window_layers", "layer_types", "activation_function", "hidden_act"),
)
_HARMLESS_ENDINGS = ("_token_id", "_pdrop", "_dropout")


def from_hf(settings: dict[str, Any], name: str) -> ModelConfig:
    kind = settings.get("model_type")
    if not isinstance(kind, str) or kind not in CLASSES:
        raise Error(f"{name} has model_type={kind!r}. gptjax reads these: {', '.join(CLASSES)}.")
    settings = _OTHER_DEFAULTS.get(kind, {}) | settings
    if kind == "gpt2":
        settings |= {name: settings.pop(alias) for alias, name in _GPT2_ALIASES.items() if alias in settings}

    def refuse(key: str, value: Any) -> Error:
        return Error(f"{name} sets {key}={value!r}, which gptjax does not implement. Use transformers for it.")

    for key in ("rope_parameters", "rope_scaling"):  # The newer and the older home of the rotary settings.
        rope = settings.pop(key, None) or {}
        if not isinstance(rope, dict) or set(rope) - {"rope_theta", "rope_type", "partial_rotary_factor"}:
            raise refuse(key, rope)
        settings |= rope
    if kind == "qwen3":
        settings["sliding_window"] = None  # It counts only with use_sliding_window.
    for key, value in _FIXED.items():
        if settings.get(key) not in (None, value):
            raise refuse(key, settings[key])
    if any(layer != "full_attention" for layer in settings.get("layer_types") or ()):
        raise refuse("layer_types", settings["layer_types"])

    keys = _KEYS[kind]
    for key, value in settings.items():
        known = key in keys or key in _FIXED or key.startswith(_HARMLESS_NAMES) or key.endswith(_HARMLESS_ENDINGS)
        if value and not known:
            console.warn(f"{name} sets {key}={value!r}, which is no part of a {kind} model and has no effect.")
    values = {ours: settings.get(theirs, default) for theirs, (ours, default) in keys.items()}

    key, default = ("activation_function", "gelu_new") if kind == "gpt2" else ("hidden_act", "silu")
    activations = _ACTIVATIONS if kind in ("gpt2", "arcee", "nanochat") else {"silu": "swiglu", "swish": "swiglu"}
    if (activation := str(settings.get(key, default))) not in activations:
        raise refuse(key, activation)
    values["mlp"] = activations[activation]
    if kind == "gpt2":
        values["qkv_bias"] = True
    else:
        values |= {"norm": "rmsnorm", "norm_bias": False, "positions": "rope", "qk_norm": kind == "qwen3"}
        values["attention_out_bias"] = values["qkv_bias"]
    if kind == "nanochat":
        values |= {"qk_norm": True, "norm_scale": False, "embedding_norm": True, "mlp_bias": False}
    try:
        return build(ModelConfig, values, "model.")
    except Error as error:
        raise Error(f"The config.json of {name} does not describe a model: {error}") from None


def to_hf(config: ModelConfig, start_id: int | None, end_id: int | None) -> dict[str, Any]:
    """The nearest architecture may have biases that the model lacks; they are exported as zeros."""
    c, classic = config, config.positions == "learned"
    kind = "gpt2" if classic else "arcee" if c.mlp != "swiglu" else "qwen3" if c.qk_norm else "llama"
    if nanochat := not classic and bool(c.embedding_norm or c.logit_cap or not c.norm_scale):
        kind = "nanochat"
    obstacles = {
        "architecture": c.architecture != "gpt",
        "head_bias": c.head_bias,
        "norm": c.norm != ("layernorm" if classic else "rmsnorm"),
        "norm_scale": c.norm_scale == nanochat,
        "embedding_norm": c.embedding_norm != nanochat,
        "logit_cap": c.logit_cap and not nanochat,
        "block": "block" in extensions.chosen("model", c),
        "sliding_window": any(layer_windows(c)),
        "attention": c.attention != "causal",
        "qk_norm": c.qk_norm != (kind in ("qwen3", "nanochat")),
        "mlp": c.mlp not in extensions.BUILT_IN["mlp"] or ((classic or nanochat) and c.mlp == "swiglu"),
        "mlp_bias": c.mlp_bias and kind in ("qwen3", "nanochat"),
        # muP's factors go into the norms' scales, and NanoChat has none.
        "mup_base_width": nanochat and (c.query_scale != 1 or (c.width_ratio != 1 and c.tie_embeddings)),
        "num_kv_heads": classic and c.kv_heads != c.num_heads,
        "head_dim": c.head_width * c.num_heads != c.d_model if classic else c.d_model % c.num_heads,
    }
    switches = " and ".join(f"model.{key}={getattr(c, key)}" for key, hit in obstacles.items() if hit)
    require(
        not switches,
        f"transformers has no exact equivalent of {switches} in this model, whose nearest architecture there "
        f"is {CLASSES[kind]}. Export with --format=gptjax, or train without that.",
    )
    ours = vars(c) | {"num_kv_heads": c.kv_heads, "head_dim": c.head_width, "d_ff": c.mlp_width}
    ours["qkv_bias"] = c.qkv_bias or c.attention_out_bias
    settings: dict[str, Any] = {"model_type": kind, "architectures": [CLASSES[kind]], "dtype": "float32"}
    settings |= {theirs: ours[key] for theirs, (key, _) in _KEYS[kind].items()}
    activation = next((theirs for theirs, mlp in _ACTIVATIONS.items() if mlp == c.mlp), "silu")
    dropouts = {"embd_pdrop": c.dropout, "resid_pdrop": c.dropout, "attn_pdrop": 0.0}
    particular: dict[str, Any] = (
        {"activation_function": activation, **dropouts} if classic else {"hidden_act": activation}
    )
    particular |= {"n_ctx": c.context_length} if classic else {}  # llama.cpp's converter reads this older name.
    return {**settings, **particular, "bos_token_id": end_id if start_id is None else start_id, "eos_token_id": end_id}

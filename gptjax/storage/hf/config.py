"""Translates between `ModelConfig` and the config.json of transformers, exactly or not at all."""

from typing import Any

from gptjax.config import ModelConfig, build, extensions
from gptjax.config.model import ROPE_SCALING_KEYS, divisors, layer_windows, own_parts, rope_scaling
from gptjax.system import console
from gptjax.system.errors import Error, require

# Qwen3 is Llama with QK-norm, and Arcee is Llama without the MLP's gate. NanoChat has both changes, a norm on
# the embeddings, no weights in its norms, and capped logits. Qwen2 has biases on Q, K and V alone, and Mistral has
# none. Mistral's window is in every layer; the Qwens and Ministral say which layers have it.
CLASSES = {
    "gpt2": "GPT2LMHeadModel",
    "llama": "LlamaForCausalLM",
    "mistral": "MistralForCausalLM",
    "ministral": "MinistralForCausalLM",
    "qwen2": "Qwen2ForCausalLM",
    "qwen3": "Qwen3ForCausalLM",
    "arcee": "ArceeForCausalLM",
    "nanochat": "NanoChatForCausalLM",
}
_QWENS, _MISTRALS = ("qwen2", "qwen3"), ("mistral", "ministral")
_FIXED_BIASES = ("qwen2", *_MISTRALS)
_LAYER_TYPES = {"L": "full_attention", "S": "sliding_attention"}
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
_KEYS |= {kind: {key: _LLAMA[key] for key in _LLAMA if not key.endswith("_bias")} for kind in _FIXED_BIASES}
_LLAMA3_SCALING = ("factor", "original_max_position_embeddings", "low_freq_factor", "high_freq_factor")
_GPT2_ALIASES = {
    "max_position_embeddings": "n_positions",
    "hidden_size": "n_embd",
    "num_hidden_layers": "n_layer",
    "num_attention_heads": "n_head",
}
_QWEN_DEFAULTS = {"vocab_size": 151936, "max_position_embeddings": 32768, "intermediate_size": 22016}
_QWEN_DEFAULTS |= {"num_key_value_heads": 32, "sliding_window": 4096, "max_window_layers": 28}
_MISTRAL_DEFAULTS = {"max_position_embeddings": 131072, "intermediate_size": 14336}
_MISTRAL_DEFAULTS |= {"num_key_value_heads": 8, "sliding_window": 4096}
_OTHER_DEFAULTS: dict[str, dict[str, Any]] = {
    **dict.fromkeys(_MISTRALS, _MISTRAL_DEFAULTS),
    "qwen2": _QWEN_DEFAULTS,
    "qwen3": _QWEN_DEFAULTS | {"head_dim": 128},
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
    "rope_interleaved": False,
    "partial_rotary_factor": 1,
    "use_mrope": False,
    "dual_chunk_attention_config": None,
    "quantization_config": None,
    "auto_map": None,
}
# Settings of training, decoding, bookkeeping or other heads, which leave the logits alone.
_HARMLESS_NAMES = (
    "gptjax_",
    *("_", "summary_", "task_specific_params", "architectures", "model_type", "transformers", "is_llama_config"),
    *("attn_implementation", "unsloth_"),
    *("dtype", "torch_dtype", "use_cache", "initializer_range", "pretraining_tp", "reorder_and_upcast_attn"),
    *("n_ctx", "id2label", "label2id", "activation_function", "hidden_act"),
)
_WINDOW_KEYS = ("sliding_window", "use_sliding_window", "max_window_layers", "layer_types")
_HARMLESS_ENDINGS = ("_token_id", "_pdrop", "_dropout")


def from_hf(settings: dict[str, Any], name: str) -> ModelConfig:
    kind = settings.get("model_type")
    if not isinstance(kind, str) or kind not in CLASSES:
        raise Error(f"{name} has model_type={kind!r}. gptjax reads these: {', '.join(CLASSES)}.")
    settings = _OTHER_DEFAULTS.get(kind, {}) | settings
    if kind == "gpt2":
        settings |= {name: settings.pop(alias) for alias, name in _GPT2_ALIASES.items() if alias in settings}

    scaling = {} if kind == "gpt2" else _take_rotary(settings, name)
    windows = {key: settings.pop(key, None) for key in _WINDOW_KEYS}
    for key, value in _FIXED.items():
        if settings.get(key) not in (None, value):
            raise _refusal(name, key, settings[key])

    keys = _KEYS[kind]
    for key, value in settings.items():
        known = key in keys or key in _FIXED or key.startswith(_HARMLESS_NAMES) or key.endswith(_HARMLESS_ENDINGS)
        if value and not known:
            console.warn(f"{name} sets {key}={value!r}, which is no part of a {kind} model and has no effect.")
    values = {ours: settings.get(theirs, default) for theirs, (ours, default) in keys.items()}

    key, default = ("activation_function", "gelu_new") if kind == "gpt2" else ("hidden_act", "silu")
    activations = _ACTIVATIONS if kind in ("gpt2", "arcee", "nanochat") else {"silu": "swiglu", "swish": "swiglu"}
    if (activation := str(settings.get(key, default))) not in activations:
        raise _refusal(name, key, activation)
    values["mlp"] = activations[activation]
    if kind == "gpt2":
        values["qkv_bias"] = True
    else:
        values |= {"norm": "rmsnorm", "norm_bias": False, "positions": "rope", "qk_norm": kind == "qwen3"}
        if kind in _FIXED_BIASES:
            values |= {"qkv_bias": kind == "qwen2", "mlp_bias": False}
        values["attention_out_bias"] = values["qkv_bias"] and kind != "qwen2"
    if kind == "nanochat":
        values |= {"qk_norm": True, "norm_scale": False, "embedding_norm": True, "mlp_bias": False}
    try:
        config = build(ModelConfig, values | scaling, "model.")
        return build(ModelConfig, values | scaling | _windows(kind, windows, config.num_layers), "model.")
    except Error as error:
        raise Error(f"The config.json of {name} does not describe a model: {error}") from None


def _refusal(name: str, key: str, value: Any) -> Error:
    return Error(f"{name} sets {key}={value!r}, which gptjax does not implement. Use transformers for it.")


def _take_rotary(settings: dict[str, Any], name: str) -> dict[str, Any]:
    """Our keys for the scaling. The other rotary settings move up into `settings`, where older files have them."""
    homes = {key: settings.pop(key, None) for key in ("rope_scaling", "rope_parameters")}
    key = "rope_scaling" if homes["rope_scaling"] else "rope_parameters"  # In transformers too, the older name wins.
    if not isinstance(homes[key] or {}, dict):
        raise _refusal(name, key, homes[key])
    rope = dict(homes[key] or {})
    kind = rope.pop("rope_type", rope.pop("type", "default"))
    settings |= {key: rope.pop(key) for key in ("rope_theta", "partial_rotary_factor") if key in rope}
    if kind == "default" and not rope:
        return {}
    original = "original_max_position_embeddings"
    rope[original] = settings.pop(original, rope.get(original, settings.get("max_position_embeddings")))
    if kind != "llama3" or set(rope) != set(_LLAMA3_SCALING):
        raise _refusal(name, key, homes[key])
    return {ours: rope[theirs] for ours, theirs in zip(ROPE_SCALING_KEYS, _LLAMA3_SCALING, strict=True)}


def _windows(kind: str, settings: dict[str, Any], layers: int) -> dict[str, Any]:
    """Our keys for theirs."""
    window, used, first, types = (settings[key] for key in _WINDOW_KEYS)
    if kind not in (*_QWENS, *_MISTRALS):
        for key in ("sliding_window", "use_sliding_window"):
            require(not settings[key], f"{kind} has no window, yet it sets {key}={settings[key]!r}.")
    if kind in _QWENS and not used:
        window = None
    if types is None:
        first = first if kind in _QWENS and window else 0
        require(isinstance(first, int), f"max_window_layers={first!r} must be a whole number.")
        types = [_LAYER_TYPES["S" if window and layer >= first else "L"] for layer in range(layers)]
    known = list(_LAYER_TYPES.values()) if window else [_LAYER_TYPES["L"]]
    require(
        isinstance(types, list) and len(types) == layers and all(each in known for each in types),
        f"layer_types={types!r} must give {' or '.join(known)} for each of {layers} layers"
        f"{'' if window else ', as there is no window'}.",
    )
    letters = "".join("S" if each == _LAYER_TYPES["S"] else "L" for each in types)
    pattern = next(letters[:n] for n in divisors(layers) if letters[:n] * (layers // n) == letters)
    return {} if pattern == "L" else {"sliding_window": window, "window_pattern": None if pattern == "S" else pattern}


def family(config: ModelConfig, origin: str | None = None) -> str:
    """The `model_type` nearest to a model. Where several fit, `origin`, the one that it was imported from, decides."""
    c, windows = config, layer_windows(config)
    if c.positions == "learned":
        return "gpt2"
    if c.embedding_norm or c.logit_cap or not c.norm_scale:
        return "nanochat"
    if c.mlp != "swiglu" or c.qk_norm:
        return "arcee" if c.mlp != "swiglu" else "qwen3"
    if origin in _FIXED_BIASES and not _obstacles(c, origin):
        return origin
    # Qwen2 is only for its own models: under that name, transformers replaces any tokenizer's rules with Qwen's.
    return "llama" if not any(windows) else "mistral" if all(windows) else "ministral"


def _obstacles(c: ModelConfig, kind: str) -> list[str]:
    """The keys whose values the architecture cannot express."""
    classic, nanochat, windows = kind == "gpt2", kind == "nanochat", layer_windows(c)
    fits = c.head_width * c.num_heads == c.d_model if classic else kind in _FIXED_BIASES or not c.d_model % c.num_heads
    obstacles = {
        "architecture": c.architecture != "gpt",
        "head_bias": c.head_bias,
        "norm": c.norm != ("layernorm" if classic else "rmsnorm"),
        "norm_scale": c.norm_scale == nanochat,
        "embedding_norm": c.embedding_norm != nanochat,
        "logit_cap": c.logit_cap and not nanochat,
        "block": "block" in extensions.chosen("model", c),
        "sliding_window": any(windows) and kind not in (*_QWENS, *_MISTRALS),
        "window_pattern": kind == "mistral" and len(set(windows)) > 1,
        "attention": c.attention != "causal",
        "qk_norm": c.qk_norm != (kind in ("qwen3", "nanochat")),
        "mlp": c.mlp not in extensions.BUILT_IN["mlp"] or ((classic or nanochat) and c.mlp == "swiglu"),
        "mlp_bias": c.mlp_bias and kind in ("qwen3", "nanochat", *_FIXED_BIASES),
        "qkv_bias": c.qkv_bias and kind in _MISTRALS,
        "attention_out_bias": c.attention_out_bias and kind in _FIXED_BIASES,
        # muP's factors go into the norms' scales, and NanoChat has none.
        "mup_base_width": nanochat and (c.query_scale != 1 or (c.width_ratio != 1 and c.tie_embeddings)),
        "num_kv_heads": classic and c.kv_heads != c.num_heads,
        "head_dim": not fits,
    }
    return [key for key, hit in obstacles.items() if hit] + list(own_parts(c))


def to_hf(config: ModelConfig, start_id: int | None, end_id: int | None, origin: str | None = None) -> dict[str, Any]:
    """The nearest architecture may have biases that the model lacks; they are exported as zeros."""
    c, kind, classic = config, family(config, origin), config.positions == "learned"
    keys = _obstacles(c, kind)
    if keys and kind in _FIXED_BIASES:  # Llama has the biases that these lack, so the window is half of the cause.
        keys.append("sliding_window")
    switches = " and ".join(f"model.{key}={getattr(c, key)}" for key in keys)
    require(
        not switches,
        f"transformers has no exact equivalent of {switches} in this model, whose nearest architecture there "
        f"is {CLASSES[kind]}. Export with --format=gptjax, or train without that, as the config portable does.",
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
    if scaling := rope_scaling(c):  # Under the older name, which transformers 4 and 5 both read.
        particular["rope_scaling"] = {"rope_type": "llama3", **dict(zip(_LLAMA3_SCALING, scaling, strict=True))}
    particular |= _their_windows(c, kind)
    particular |= {"n_ctx": c.context_length} if classic else {}  # llama.cpp's converter reads this older name.
    return {**settings, **particular, "bos_token_id": end_id if start_id is None else start_id, "eos_token_id": end_id}


def _their_windows(config: ModelConfig, kind: str) -> dict[str, Any]:
    window = max((each for each in layer_windows(config) if each), default=None)
    types = [_LAYER_TYPES["S" if each else "L"] for each in layer_windows(config)]
    if kind in _MISTRALS:  # Null must be written out, since the default is 4,096.
        return {"sliding_window": window} | ({"layer_types": types} if kind == "ministral" else {})
    return {"sliding_window": window, "use_sliding_window": True, "layer_types": types} if window else {}

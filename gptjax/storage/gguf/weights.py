"""Writes a GGUF file, a tensor at a time."""

import functools
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np

from gptjax.ops.rotary import frequency_factors
from gptjax.storage.gguf.config import architecture_of, model_settings
from gptjax.storage.gguf.folding import folded
from gptjax.storage.gguf.tokenizer import tokenizer_settings
from gptjax.storage.stored import StoredModel
from gptjax.system.errors import require

_MODULES = {
    "token_embedding": "token_embd",
    "position_embedding": "position_embd",
    "final_norm": "output_norm",
    "head": "output",
    "attention_norm": "attn_norm",
    "attention.query": "attn_q",
    "attention.key": "attn_k",
    "attention.value": "attn_v",
    "attention.query_norm": "attn_q_norm",
    "attention.key_norm": "attn_k_norm",
    "attention.out": "attn_output",
    "mlp_norm": "ffn_norm",
    "mlp.gate": "ffn_gate",
    "mlp.up": "ffn_up",
    "mlp.down": "ffn_down",
}
_QKV = ("attention.query", "attention.key", "attention.value")
_BLOCK = 32  # Q8_0 gives this many weights of a row one float16 scale.
_LARGEST = {"F32": float(np.finfo(np.float32).max), "F16": 65504.0, "Q8_0": 127 * 65504.0}
# qwen3 alone has QK-norm, and its MLP is gated. But silu(s * x) * x / s is relu(x)**2 to within 0.28 * |x| / s.
_STEEPNESS = 2.0**30


class _Tensor(NamedTuple):
    name: str
    shape: tuple[int, ...]
    read: Callable[[], np.ndarray]
    rounded: bool = False


def write_gguf(model: StoredModel, path: Path, quantization: str | None) -> None:
    """Matrices are float16, or with int8 Q8_0 where their rows divide into its blocks. The rest is float32."""
    import gguf

    require(
        not model.quantization,
        "These weights were rounded to int8 already, and GGUF would round them again. "
        "Export the original model, with --quantize=int8.",
    )
    kind = architecture_of(model.config)
    settings = tokenizer_settings(model.tokenizer, model.start_id) | model_settings(model.config, kind)
    tensors = list(_tensors(folded(model, kind, settings[f"{kind}.context_length"]), kind))
    types = [
        gguf.GGMLQuantizationType["Q8_0" if quantization and t.shape[-1] % _BLOCK == 0 else "F16"]
        if t.rounded
        else gguf.GGMLQuantizationType.F32
        for t in tensors
    ]

    writer = gguf.GGUFWriter(path, kind)
    writer.add_file_type(gguf.LlamaFileType.MOSTLY_Q8_0 if quantization else gguf.LlamaFileType.MOSTLY_F16)
    writer.add_quantization_version(gguf.GGML_QUANT_VERSION)
    for key, value in settings.items():
        form = gguf.GGUFValueType.UINT32 if type(value) is int else gguf.GGUFValueType.get_type(value)
        writer.add_key_value(key, value, form)
    for tensor, stored in zip(tensors, types, strict=True):
        shape = gguf.quant_shape_to_byte_shape(tensor.shape, stored)
        writer.add_tensor_info(tensor.name, shape, np.dtype(np.uint8), int(np.prod(shape)), stored)
    try:
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_ti_data_to_file()
        for tensor, stored in zip(tensors, types, strict=True):
            values = np.ascontiguousarray(tensor.read(), np.float32)
            largest = np.maximum(values.max(), -values.min())
            require(np.isfinite(largest), f"{tensor.name} holds NaN or infinity. Use an earlier checkpoint.")
            require(
                largest <= _LARGEST[stored.name],
                f"{tensor.name} holds a weight of size {largest:.3g}, and {stored.name} ends at "
                f"{_LARGEST[stored.name]:,.0f}. Use an earlier checkpoint, or export with --format=gptjax.",
            )
            writer.write_tensor_data(gguf.quantize(values, stored))
    finally:
        writer.close()


def _tensors(model: StoredModel, kind: str) -> Iterator[_Tensor]:
    c = model.config

    def read(names: list[str], layer: int | None) -> np.ndarray:
        x = np.concatenate([model.read(name, layer) for name in names], axis=-1)
        if kind in ("llama", "arcee") and names[0].rpartition(".")[0] in _QKV[:2]:
            # These turn channel 2i with 2i + 1, where we turn i with i + E/2.
            x = x.reshape(*x.shape[:-1], -1, 2, c.head_width // 2).swapaxes(-1, -2).reshape(x.shape)
        return x if layer is None else x.T

    if (factors := frequency_factors(c)) is not None:
        yield _Tensor("rope_freqs.weight", factors.shape, factors.copy)
    for layer in model.parts:
        specs, prefix = model.specs(layer), "" if layer is None else f"blk.{layer}."
        members = {}
        for name, spec in specs.items():
            module, _, leaf = name.rpartition(".")
            ending = "bias" if spec.role == "bias" else "weight"
            if kind == "gpt2" and module in _QKV:
                members[f"attn_qkv.{ending}"] = [f"{each}.{leaf}" for each in _QKV]
            else:
                members[f"{_MODULES[module or name]}.{ending}"] = [name]
        if layer is not None and kind == "qwen3" and c.mlp == "relu2":
            members["ffn_gate.weight"] = members["ffn_up.weight"]
            for module, scale in (("ffn_gate", _STEEPNESS), ("ffn_up", 1 / _STEEPNESS)):
                yield _Tensor(f"{prefix}{module}.scale", (1,), functools.partial(np.full, 1, scale))
        for tensor, names in members.items():
            first = specs[names[0]]
            shape = (*first.shape[:-1], sum(specs[name].shape[-1] for name in names))
            shape, rounded = shape if layer is None else shape[::-1], first.role in ("matrix", "embedding", "head")
            yield _Tensor(prefix + tensor, shape, functools.partial(read, names, layer), rounded)

"""Reads and writes models in the folders of transformers, without PyTorch."""

import dataclasses
import functools
import itertools
import json
import math
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from gptjax.config import ModelConfig
from gptjax.config.measure import as_settings
from gptjax.data import load_tokenizer
from gptjax.data.tokenizers.conventions import GENERATION, text_of
from gptjax.model import WeightSpec
from gptjax.storage.folders import ModelFolder, Tensors
from gptjax.storage.hf.config import from_hf, to_hf
from gptjax.storage.hf.tokenizer import write_hf_tokenizer
from gptjax.storage.stored import AsFloat32, StoredModel, part_specs
from gptjax.system.checksums import checksum
from gptjax.system.errors import Error, require
from gptjax.system.files import as_path, read_json, write_json

SHARD_BYTES = 2 * 2**30
_WEIGHTS, _INDEX, _HEAD = "model.safetensors", "model.safetensors.index.json", "lm_head.weight"
_PICKLES = (".bin", ".pt", ".pth", ".ckpt", ".pkl")
_BUFFERS = (".attn.bias", ".attn.masked_bias", ".inv_freq")  # Constants that older versions saved.
_QKV = ("attention.query", "attention.key", "attention.value")
_MODULES = {  # Ours: GPT-2's, and Llama's.
    "token_embedding": ("wte", "embed_tokens"),
    "position_embedding": ("wpe", None),
    "final_norm": ("ln_f", "norm"),
    "attention_norm": ("ln_1", "input_layernorm"),
    "attention.query": ("attn.c_attn", "self_attn.q_proj"),
    "attention.key": ("attn.c_attn", "self_attn.k_proj"),
    "attention.value": ("attn.c_attn", "self_attn.v_proj"),
    "attention.query_norm": (None, "self_attn.q_norm"),
    "attention.key_norm": (None, "self_attn.k_norm"),
    "attention.out": ("attn.c_proj", "self_attn.o_proj"),
    "mlp_norm": ("ln_2", "post_attention_layernorm"),
    "mlp.gate": (None, "mlp.gate_proj"),
    "mlp.up": ("mlp.c_fc", "mlp.up_proj"),
    "mlp.down": ("mlp.c_proj", "mlp.down_proj"),
}
_NANOCHAT_MODULES = {"mlp.up": "mlp.fc1", "mlp.down": "mlp.fc2"}


class Place(NamedTuple):
    """Where one of our weights lies among theirs. GPT-2 keeps Q, K and V side by side in one tensor."""

    tensor: str
    shape: tuple[int, ...]
    transposed: bool = False
    columns: slice = slice(None)
    signs: np.ndarray | None = None  # Of our weight's last axis.


def hf_places(config: ModelConfig, layer: int | None, bare: bool = False) -> dict[str, Place]:
    """With `bare`, names lack their first part, as in a model saved without its head."""
    llama, nanochat = config.positions == "rope", config.embedding_norm
    prefix = "" if bare else "model." if llama else "transformer."
    prefix += "" if layer is None else f"{'layers' if llama else 'h'}.{layer}."

    def place(name: str, spec: WeightSpec) -> Place:
        if name == "head":
            return Place(_HEAD, spec.shape)
        module = name.rpartition(".")[0] or name
        theirs = _NANOCHAT_MODULES[module] if nanochat and module in _NANOCHAT_MODULES else _MODULES[module][llama]
        tensor = f"{prefix}{theirs}.{'bias' if spec.role == 'bias' else 'weight'}"
        if module in _QKV and not llama:
            D, third = config.d_model, _QKV.index(module)
            return Place(tensor, (*spec.shape[:-1], 3 * D), columns=slice(third * D, third * D + D))
        transposed = llama and spec.role == "matrix"
        signs = None
        if nanochat and module in _QKV[:2]:  # It rotates the other way, which mirroring each pair of channels undoes.
            signs = np.resize(np.repeat(np.array([1, -1], np.float32), config.head_width // 2), spec.shape[-1])
        return Place(tensor, spec.shape[::-1] if transposed else spec.shape, transposed, signs=signs)

    return {name: place(name, spec) for name, spec in part_specs(config, layer is not None).items()}


def open_hf(folder: ModelFolder, settings: dict[str, Any], reading_rules: int) -> StoredModel:
    config = from_hf(settings, folder.name)
    if not folder.on_hub:
        _weight_files(folder)  # Here this is free, and missing weights matter more than a missing tokenizer.
    tokenizer = load_tokenizer(folder.name, reading_rules=reading_rules)
    if reading_rules > 1:
        generation = text_of(as_path(path)) if (path := folder.find(GENERATION)) else None
        conventions = tokenizer.conventions.with_model(settings, generation)
        # No switch tells a Mistral without a window from a Llama, so the family goes along into runs and exports.
        said = {**(conventions.model or {}), "model_type": settings["model_type"]}
        tokenizer.conventions = dataclasses.replace(conventions, model=said)
    # Tables are often padded to a round size. No text leads to those rows, so they are left behind.
    V, padding = tokenizer.vocab_size, config.vocabulary - tokenizer.vocab_size
    require(
        padding == 0 or (0 < padding <= max(128, V // 50) and config.vocabulary % 8 == 0),
        f"The tokenizer in {folder.name} has {V:,} tokens, but the model has {config.vocabulary:,}. "
        "Put the model's own tokenizer there.",
    )

    @functools.cache
    def opened() -> tuple[Tensors, dict[int | None, dict[str, Place]]]:
        tensors = Tensors(folder, _weight_files(folder))
        bare = not any(name.startswith(("model.", "transformer.")) for name in tensors.names)
        places = {layer: hf_places(config, layer, bare) for layer in (None, *range(config.num_layers))}
        shapes = {place.tensor: place.shape for part in places.values() for place in part.values()}
        tensors.expect(shapes, harmless=[_HEAD, *(name for name in tensors.names if name.endswith(_BUFFERS))])
        if config.tie_embeddings and _HEAD in tensors.names:
            tables = _HEAD, places[None]["token_embedding"].tensor
            require(
                len({_digest(tensors.read_raw(table)) for table in tables}) == 1,
                f"{folder.name} ties its embeddings, yet {_HEAD} differs from them. "
                'Set "tie_word_embeddings" to false in its config.json.',
            )
        return tensors, places

    def read(name: str, layer: int | None) -> np.ndarray:
        tensors, places = opened()
        place = places[layer][name]
        weight = tensors.read_raw(place.tensor)[..., place.columns]
        weight = weight.T if place.transposed else weight[:V] if name in ("token_embedding", "head") else weight
        return weight if place.signs is None else weight * place.signs

    unpadded = dataclasses.replace(config, vocab_size=V)
    return StoredModel(unpadded, tokenizer, AsFloat32(read), start_id=tokenizer.start_id)


def _digest(table_VD: np.ndarray) -> tuple[str, ...]:
    """To compare two tables, whatever their types, while holding one."""
    return tuple(checksum(block.astype(np.float32)) for block in np.array_split(table_VD, 64))


def _weight_files(folder: ModelFolder) -> list[str]:
    if folder.find(_WEIGHTS):
        return [_WEIGHTS]
    if index := folder.find(_INDEX):
        files = read_json(index).get("weight_map")
        if isinstance(files, dict) and all(Path(str(file)).name == file for file in files.values()):
            return sorted(set(files.values()))
        raise Error(f"{index} should map each tensor to a file beside it. Get the model again.")
    pickles = [name for name in folder.listing() if name.endswith(_PICKLES)]
    found = f"only pickled weights ({pickles[0]})" if pickles else f"no {_WEIGHTS}"
    raise Error(
        f"{folder.name} has {found}. gptjax reads safetensors alone, since loading a pickle can run code. "
        "If you trust the model, load it in transformers and call save_pretrained to convert it."
    )


def mup_factor(config: ModelConfig, name: str) -> float:
    """transformers has no muP, so each of its two factors goes into the weight that acts just before or after it."""
    module = name.rpartition(".")[0] or name
    if module == ("attention.query_norm" if config.qk_norm else "attention.query"):
        return config.query_scale
    return 1 / config.width_ratio if module == ("final_norm" if config.norm_scale else "head") else 1


def hf_settings(model: StoredModel) -> dict[str, Any]:
    """Its config.json in transformers. Refuses a model that has no exact equivalent there."""
    said = dict(model.tokenizer.conventions.model or {})
    settings = to_hf(model.config, model.start_id, model.tokenizer.eos_id, said.pop("model_type", None))
    for key, value in said.items():
        # The padding token names a row of the table, and the rows beyond the tokenizer were left behind.
        dropped = key == "pad_token_id" and isinstance(value, int) and value >= model.config.vocabulary
        settings[key] = None if dropped else value
    return settings


def write_hf(model: StoredModel, folder: Path) -> None:
    """Holds one tensor at a time."""
    require(not model.quantization, "transformers cannot load these int8 weights. Use --format=gptjax for int8.")
    settings = hf_settings(model)
    write_json(folder / "config.json", settings | as_settings(model.measure))
    write_hf_tokenizer(model.tokenizer, folder, model.config.context_length, model.start_id)

    theirs = from_hf(settings, "The export")
    places = {layer: hf_places(theirs, layer) for layer in model.parts}
    shards: list[list[int | None]] = []
    size = total = 0
    for layer in model.parts:
        part_bytes = 4 * sum(spec.size for spec in part_specs(theirs, layer is not None).values())
        if not shards or size + part_bytes > SHARD_BYTES:
            shards, size = [*shards, []], 0
        shards[-1].append(layer)
        size, total = size + part_bytes, total + part_bytes

    def weight(name: str, layer: int | None) -> np.ndarray:
        place = places[layer][name]
        if name not in model.specs(layer):
            return np.zeros(place.shape, np.float32)[..., place.columns]
        ours = np.asarray(model.read(name, layer), np.float32)
        if (factor := mup_factor(model.config, name)) != 1 or place.signs is not None:
            ours = ours * factor * (1 if place.signs is None else place.signs)
        return ours.T if place.transposed else ours

    def tensors(layer: int | None) -> Iterator[memoryview]:
        at = places[layer]
        assert model.specs(layer).keys() <= at.keys()
        for tensor in dict.fromkeys(place.tensor for place in at.values()):
            names = sorted((name for name in at if at[name].tensor == tensor), key=lambda n: at[n].columns.start or 0)
            parts = (weight(name, layer) for name in names)
            yield np.ascontiguousarray(np.hstack(list(parts)) if names[1:] else next(parts)).data

    files: dict[str, str] = {}
    for number, layers in enumerate(shards, 1):
        shapes = {place.tensor: place.shape for layer in layers for place in places[layer].values()}
        file = _WEIGHTS if len(shards) == 1 else f"model-{number:05}-of-{len(shards):05}.safetensors"
        with (folder / file).open("wb") as out:
            out.write(_header(shapes))
            for layer in layers:
                out.writelines(tensors(layer))
        files |= dict.fromkeys(shapes, file)
    if len(shards) > 1:
        write_json(folder / _INDEX, {"metadata": {"total_size": total}, "weight_map": files})


def _header(shapes: dict[str, tuple[int, ...]]) -> bytes:
    """What a safetensors file of these float32 tensors begins with. The library's writer needs them all at once."""
    offsets = itertools.pairwise(itertools.accumulate((4 * math.prod(shape) for shape in shapes.values()), initial=0))
    entries = {name: {"dtype": "F32", "shape": shapes[name], "data_offsets": next(offsets)} for name in shapes}
    text = json.dumps({"__metadata__": {"format": "pt"}, **entries}).encode()
    text += b" " * (-len(text) % 8)
    return len(text).to_bytes(8, "little") + text

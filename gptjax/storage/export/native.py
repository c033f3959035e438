"""gptjax's own export format: config.json, the tokenizer, and a safetensors file for each part of the model."""

import functools
from pathlib import Path
from typing import Any

import numpy as np
from safetensors.numpy import save_file

from gptjax.config import ModelConfig, as_dict, build
from gptjax.config.measure import as_settings
from gptjax.data import load_tokenizer
from gptjax.model import WeightSpec
from gptjax.ops.int8 import Int8
from gptjax.storage.folders import ModelFolder, Tensors
from gptjax.storage.stored import QUANTIZERS, StoredModel, Weight, part_specs
from gptjax.system.checksums import checksum, is_broken, sealed
from gptjax.system.errors import Error, require
from gptjax.system.files import as_path, read_json, write_json

FORMAT, FORMAT_VERSION = "gptjax", 1


def write_native(model: StoredModel, folder: Path) -> None:
    """Holds one part of the weights at a time."""
    model.tokenizer.save(folder / "tokenizer")
    sums = {}
    for layer in model.parts:
        tensors: dict[str, Any] = {}
        for name in model.specs(layer):
            weight = model.read(name, layer)
            fields = weight._asdict() if isinstance(weight, Int8) else {}
            tensors |= {f"{name}.{key}": x for key, x in fields.items() if x is not None} or {name: weight}
        tensors = {name: np.asarray(x, order="C") for name, x in tensors.items()}
        save_file(tensors, folder / part_file(layer))
        sums[part_file(layer)] = {name: checksum(x) for name, x in tensors.items()}
    settings = {
        "format_version": FORMAT_VERSION,
        "format": FORMAT,
        "model": as_dict(model.config),
        "quantization": model.quantization,
        "start_id": model.start_id,
        "tokenizer_fingerprint": model.tokenizer.fingerprint,
        "tensor_checksums": sums,
        **as_settings(model.measure),
    }
    write_json(folder / "config.json", sealed(settings))


def is_native(settings: dict[str, Any]) -> bool:
    """By its config.json, even if a bit of that has flipped."""
    return settings.get("format") == FORMAT or "tensor_checksums" in settings


def open_native(folder: ModelFolder) -> StoredModel:
    settings = read_json(folder.fetch("config.json"), FORMAT_VERSION)
    require(
        not is_broken(settings),
        f"The config.json of {folder.name} does not match its checksum. Copy or export the model again. "
        'If you changed it on purpose, delete its key "checksum".',
    )
    quantization, start_id = settings.get("quantization"), settings.get("start_id")
    try:
        config = build(ModelConfig, settings.get("model") or {}, "model.")
        require(start_id is None or start_id in range(config.vocabulary), f"start_id={start_id!r} is no token.")
    except Error as error:
        raise Error(f"The config.json of {folder.name} does not describe a model: {error}") from None
    require(quantization in (None, "int8"), f"{folder.name} is quantized as {quantization!r}. Upgrade gptjax.")
    require(not folder.on_hub, f"{folder.name} is in gptjax's format. Download it, and give its folder.")
    tokenizer = load_tokenizer(as_path(folder.name) / "tokenizer")
    require(
        tokenizer.fingerprint == settings.get("tokenizer_fingerprint") and tokenizer.vocab_size == config.vocab_size,
        f"The tokenizer in {folder.name} is not the one that the model was exported with. Export it again.",
    )

    def shapes(name: str, spec: WeightSpec) -> dict[str, tuple[int, ...]]:
        if not quantization or spec.role not in QUANTIZERS:
            return {name: spec.shape}
        rows, columns = (spec.size // spec.shape[-2], spec.shape[-2]) if spec.role == "matrix" else spec.shape
        fields = [(rows, columns), (rows,)] + ([] if spec.role == "matrix" else [(columns,), (columns,)])
        return {f"{name}.{field}": shape for field, shape in zip(Int8._fields, fields, strict=False)}

    specs_of_part = functools.cache(functools.partial(part_specs, config))

    @functools.cache
    def part(layer: int | None) -> Tensors:
        sums = settings.get("tensor_checksums", {}).get(part_file(layer))
        tensors, specs = Tensors(folder, [part_file(layer)], sums), specs_of_part(layer is not None)
        tensors.expect({key: shape for name, spec in specs.items() for key, shape in shapes(name, spec).items()})
        return tensors

    def read(name: str, layer: int | None) -> Weight:
        keys = shapes(name, specs_of_part(layer is not None)[name])
        arrays = [part(layer).read(key, int8=key == f"{name}.values") for key in keys]
        return arrays[0] if name in keys else Int8(*arrays)

    return StoredModel(config, tokenizer, read, quantization, start_id)


def part_file(layer: int | None) -> str:
    return "embeddings.safetensors" if layer is None else f"layer_{layer:03}.safetensors"

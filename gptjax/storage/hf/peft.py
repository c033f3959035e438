"""Writes what a LoRA run has trained as an adapter for the peft library."""

from pathlib import Path
from typing import Any

import numpy as np
from safetensors.numpy import save_file

from gptjax.config import as_dict, extensions
from gptjax.config.schema import with_sizes
from gptjax.model.weights import by_name
from gptjax.storage.hf.config import from_hf
from gptjax.storage.hf.tokenizer import write_hf_tokenizer
from gptjax.storage.hf.weights import Place, hf_places, hf_settings, mup_factor
from gptjax.storage.stored import Lora, StoredModel
from gptjax.system import console
from gptjax.system.errors import Error, require
from gptjax.system.files import write_json
from gptjax.training.trainable import factors_of, lora_rank

_MERGED = "Export the merged model, with --format=hf."


def write_peft(model: StoredModel, folder: Path) -> None:
    if not (lora := model.lora):
        raise Error("--format=peft takes a run that was trained with train.lora_rank. For any other, use --format=hf.")
    require(not model.quantization, "An adapter is not quantized. Leave --quantize out.")
    settings, base, part = hf_settings(model), _base_name(model, lora), lora.trained()
    theirs, factors, in_full = from_hf(settings, "The export"), factors_of(part), by_name(part)
    tensors: dict[str, np.ndarray] = {}
    ranks: dict[str, int] = {}  # By the end of the module's name, which is the same in every layer.
    copied: list[str] = []
    for layer in model.parts:
        prefix, places = "" if layer is None else "blocks.", hf_places(theirs, layer)
        modules: dict[str, dict[str, Place]] = {}
        for name in model.specs(layer):
            modules.setdefault(places[name].tensor.rpartition(".")[0], {})[name] = places[name]
        for module, weights in modules.items():
            if adapted := [name for name in weights if prefix + name in factors]:
                a_RI = np.concatenate([factors[prefix + name][0][layer].T for name in adapted])
                b_OR = np.concatenate([_wide(model, places[n], n, factors[prefix + n][1][layer]) for n in adapted]).T
                tensors |= {f"{module}.lora_A.weight": a_RI, f"{module}.lora_B.weight": b_OR}
                ranks[".".join(module.split(".")[-2:])] = len(a_RI)  # GPT-2's Q, K and V are one matrix there.
            if whole := [name for name in weights if prefix + name in in_full]:
                is_table = model.specs(layer)[whole[0]].role not in ("bias", "norm")
                require(not is_table, f"This run trained {whole[0]} in full, which an adapter does not hold. {_MERGED}")
                copied += [module] * (not adapted)
                for name in [name for name in weights if not adapted or name.endswith(".bias")]:
                    place, weight = places[name], _wide(model, places[name], name, model.read(name, layer))
                    key = f"{module}.base_layer.bias" if adapted else place.tensor
                    tensors[key] = tensors.get(key, 0) + (weight.T if place.transposed else weight)
    named = {f"base_model.model.{name}": np.ascontiguousarray(tensor) for name, tensor in tensors.items()}
    save_file(named, folder / "adapter_model.safetensors", metadata={"format": "pt"})

    rank, alpha = lora_rank(lora.config), extensions.setting(lora.config.train, "lora_alpha")
    wider = {module: each for module, each in ranks.items() if each != rank}
    adapter = {
        "peft_type": "LORA",
        "task_type": "CAUSAL_LM",
        "base_model_name_or_path": base,
        "r": rank,
        "lora_alpha": alpha,
        "target_modules": sorted(ranks),
        "rank_pattern": wider,
        "alpha_pattern": {module: alpha * each / rank for module, each in wider.items()},
        "fan_in_fan_out": settings["model_type"] == "gpt2",
        "bias": "lora_only" if any(name.endswith(".base_layer.bias") for name in tensors) else "none",
        "modules_to_save": copied or None,
    }
    write_json(folder / "adapter_config.json", adapter)
    write_hf_tokenizer(model.tokenizer, folder, model.config.context_length, model.start_id)


def _base_name(model: StoredModel, lora: Lora) -> str | None:
    """None if transformers cannot load the base as it is. An adapter changes weights, and no setting."""
    name, base = lora.base()
    theirs, ours = as_dict(with_sizes(base.config)), as_dict(model.config)
    changed = [key for key in ours if key not in ("dropout", "context_length") and ours[key] != theirs.get(key)]
    require(not changed, f"This run changed model.{''.join(changed[:1])}, which an adapter cannot do. {_MERGED}")
    require(not base.quantization, f"This run's base is in int8, which transformers cannot load. {_MERGED}")
    if not name:
        console.note(f"To load the adapter, first export its base, {lora.config.train.init_from}, with --format=hf.")
    return name


def _wide(model: StoredModel, place: Place, name: str, x_O: Any) -> np.ndarray:
    """With its last axis as in their tensor: scaled as an export is, among zeros for the weights that share it."""
    wide_O = np.zeros((*x_O.shape[:-1], place.shape[0 if place.transposed else -1]), np.float32)
    wide_O[..., place.columns] = x_O * mup_factor(model.config, name) * (1 if place.signs is None else place.signs)
    return wide_O

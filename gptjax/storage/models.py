"""Opens any model (a work directory, an export, a Hugging Face folder or a Hub name), and exports one."""

import contextlib
import dataclasses
import functools
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import jax
from safetensors import SafetensorError

from gptjax.config import ModelConfig
from gptjax.config.data import READING_RULES, DataConfig
from gptjax.config.measure import Measure, from_settings
from gptjax.data.tokenizers.borrowed import set_end_token
from gptjax.model import Params
from gptjax.storage.export.native import is_native, open_native, write_native
from gptjax.storage.export.staging import whole_file_or_nothing, whole_or_nothing
from gptjax.storage.folders import ModelFolder
from gptjax.storage.gguf.weights import write_gguf
from gptjax.storage.hf.peft import write_peft
from gptjax.storage.hf.weights import open_hf, write_hf
from gptjax.storage.lora import find_base, merged, read_trained
from gptjax.storage.run.workdir import Workdir, is_workdir
from gptjax.storage.stored import Lora, StoredModel, Weight, read_from
from gptjax.system.bucket import reaching
from gptjax.system.errors import Error, require, require_choice
from gptjax.system.files import PathLike, as_path, naming, read_json, split_checkpoint
from gptjax.training.trainable import lora_rank


class Writer(NamedTuple):
    write: Callable[[StoredModel, Path, str | None], None]  # Given the quantization that was asked for.
    staged: Callable[[PathLike], contextlib.AbstractContextManager[Path]]


def _folder_writer(write: Callable[[StoredModel, Path], None]) -> Writer:
    """For a format that keeps gptjax's own int8 weights, or refuses them."""
    return Writer(lambda model, folder, quantize: write(model.quantized(quantize), folder), whole_or_nothing)


WRITERS = {
    "gptjax": _folder_writer(write_native),
    "hf": _folder_writer(write_hf),
    "peft": _folder_writer(write_peft),
    "gguf": Writer(write_gguf, whole_file_or_nothing),
}


class Export(NamedTuple):
    path: str
    bytes: int


def open_model(model: PathLike, checkpoint: str | int = "latest", reading_rules: int = READING_RULES) -> StoredModel:
    """Reads the settings and the tokenizer. The weights wait until they are asked for."""
    name = os.fspath(model)
    require(name, "The model's name is empty. Give a folder, or a name on the Hugging Face Hub.")
    with reaching(name):
        name, named = split_checkpoint(name)
        clash = f"{model} names a checkpoint, and so does --checkpoint={checkpoint}. Leave one out."
        require(named is None or str(checkpoint) in ("latest", named), clash)
        checkpoint = named or checkpoint
        if is_workdir(name):
            return _open_run(Workdir(name), checkpoint)
        folder = ModelFolder(name)
        require(checkpoint == "latest", f"{name} is not a work directory, so it has no checkpoint {checkpoint}.")
        settings = read_json(folder.fetch("config.json"))
        stored = open_native(folder) if is_native(settings) else open_hf(folder, settings, reading_rules)
        return dataclasses.replace(stored, measure=from_settings(settings, name))


def open_for_run(model: PathLike, data: DataConfig) -> StoredModel:
    """With the tokenizer that a run's data gets from it."""
    stored = open_model(model, reading_rules=data.reading_rules)
    if data.reading_rules > 1:  # An export of version 0.1.0 keeps its start token beside the tokenizer.
        stored.tokenizer.bound(stored.start_id, stored.tokenizer.eos_id)
    set_end_token(stored.tokenizer, data)
    return stored


def _open_run(run: Workdir, checkpoint: str | int) -> StoredModel:
    settings, tokenizer, data = run.read_config(), run.read_tokenizer(), None
    with contextlib.suppress(Error, KeyError, TypeError):  # The weights need no record.
        data = run.read_record()["data"]["fingerprint"]
    config, measure = settings.model, Measure.of(settings, data, str(run.path))
    require(
        tokenizer.vocab_size == config.vocab_size,
        f"The tokenizer in {run.path} has {tokenizer.vocab_size} tokens, but the model has {config.vocab_size}. "
        "Put the run's own tokenizer back.",
    )
    if checkpoint != "latest":
        run.steps_for(checkpoint)  # Refused now, before a run that needs it writes anything.

    def open_base() -> tuple[str | None, StoredModel]:
        base = find_base(run)
        ours = base.step is not None or is_native(read_json(as_path(base.path) / "config.json"))
        return None if ours else base.hub_name or base.path, open_model(base.model)

    def restore(shardings: Any = None) -> Params:
        if not lora:
            return run.read_params(checkpoint, shardings)
        return merged(settings, read_for(config, lora.base()[1], shardings), lora.trained())

    trained = functools.cache(lambda: read_trained(run, checkpoint))
    lora = Lora(settings, trained, open_base) if lora_rank(settings) else None
    params = functools.cache(restore)

    def read(name: str, layer: int | None) -> Weight:
        return read_from(params(), name, layer)

    return StoredModel(config, tokenizer, read, None, tokenizer.start_id, restore, measure, lora)


def read_for(config: ModelConfig, source: StoredModel, shardings: Any) -> Params:
    """The source's weights, for a model that was made from it and may have a shorter context."""
    params, length = source.read_params(shardings), config.context_length
    if (name := "position_embedding") in params and length < source.config.context_length:
        params[name] = jax.jit(lambda table_TD: table_TD[:length], out_shardings=params[name].sharding)(params[name])
    return params


def export_model(model: StoredModel, out: PathLike, format: str = "gptjax", quantize: str | None = None) -> Export:
    """Writes a new folder or fills an empty one; for GGUF, a new file."""
    require_choice("format", format, WRITERS)
    if quantize is not None:
        require_choice("quantize", quantize, ["int8"])
    with reaching(out), naming(out), WRITERS[format].staged(out) as staging:
        try:
            WRITERS[format].write(model, staging, quantize)
        except SafetensorError as error:
            raise Error(f"Cannot write the export for {out}: {error}. Check the free space there.") from None
        size = sum(path.stat().st_size for path in (staging, *staging.rglob("*")) if path.is_file())
    return Export(str(as_path(out)), size)

"""Loads a tokenizer from wherever users keep one: our folders, Hugging Face's, the Hub, or a single file."""

from typing import Any

from etils import epath

from gptjax.config.data import READING_RULES, DataConfig
from gptjax.data.sources import hub
from gptjax.data.tokenizers import borrowed
from gptjax.data.tokenizers.base import DESCRIPTION, FORMAT_VERSION, Tokenizer
from gptjax.data.tokenizers.conventions import FILES, MORE_TEMPLATES, Conventions
from gptjax.data.tokenizers.kinds import (
    ByteTokenizer,
    CharTokenizer,
    HuggingFaceTokenizer,
    SentencePieceTokenizer,
    WordTokenizer,
)
from gptjax.system.bucket import reaching
from gptjax.system.checksums import is_broken
from gptjax.system.errors import Error, require
from gptjax.system.files import PathLike, as_path, read_json, split_checkpoint

_HUB_FILES = [
    *borrowed.VOCABULARY_FILES,
    "vocab.json",
    *borrowed.MODEL_FILES,
    *FILES,
    f"{MORE_TEMPLATES}/*",
    "tokenizer/*",
]


def borrow_tokenizer(model: PathLike, data: DataConfig) -> Tokenizer:
    """As data with these settings is tokenized."""
    tokenizer = load_tokenizer(model, reading_rules=data.reading_rules)
    tokenizer.conventions = tokenizer.conventions.without_model()
    borrowed.set_end_token(tokenizer, data)
    return tokenizer


def load_tokenizer(model: PathLike, *, reading_rules: int = READING_RULES) -> Tokenizer:
    """The tokenizer of a work directory, an export, a Hugging Face folder or Hub name, or in a file."""
    with reaching(model):
        name = split_checkpoint(model)[0]  # All of a run's checkpoints have one tokenizer.
        exists = (path := as_path(name)).exists()
    if not exists:
        on_hub = hub.is_hub_name(name) and not name.endswith((".model", ".json"))
        require(on_hub, f"There is no tokenizer at {name}. Check the path.")
        path = as_path(hub.download_files(name, _HUB_FILES, "tokenizer"))
    try:
        if path.is_dir():
            return _load_folder(path, reading_rules)
        if path.suffix.lower() == ".json":
            return borrowed.read(path, reading_rules)
        return SentencePieceTokenizer(path.read_bytes())
    except Error:
        raise
    except Exception as error:  # The tokenizers library raises nothing narrower.
        raise Error(f"Cannot read a tokenizer from {name} ({error}). Check the path, or restore it.") from None


def _load_folder(folder: epath.Path, rules: int) -> Tokenizer:
    for place in (folder / "tokenizer", folder):
        if (place / DESCRIPTION).exists():
            return _load_saved(place)
    found = [folder / name for name in borrowed.VOCABULARY_FILES if (folder / name).exists()]
    require(found, f"{folder} holds no tokenizer. Name a work directory, an export or a Hugging Face model's folder.")
    return borrowed.read(found[0], rules)


def _load_saved(folder: epath.Path) -> Tokenizer:
    saved = read_json(folder / DESCRIPTION, FORMAT_VERSION)
    fix = 'Restore it from a copy. If you changed it on purpose, delete its key "checksum".'
    require(not is_broken(saved), f"{folder / DESCRIPTION} does not match its checksum. {fix}")
    tokenizer = _of_kind(saved, folder)
    tokenizer.bound(saved.get("start_id"), saved["eos_id"])
    tokenizer.conventions = Conventions(**saved.get("conventions", {}))
    return tokenizer


def _of_kind(saved: dict[str, Any], folder: epath.Path) -> Tokenizer:
    kind, eos = saved["kind"], saved["eos_id"] is not None
    if kind == "byte":
        return ByteTokenizer()
    if kind == "char":
        return CharTokenizer(saved["characters"], eos)
    if kind == "word":
        return WordTokenizer(saved["words"], saved["unk_id"] is not None, eos)
    if kind == "huggingface":
        return HuggingFaceTokenizer((folder / "tokenizer.json").read_bytes(), saved["eos_id"])
    return SentencePieceTokenizer((folder / "sentencepiece.model").read_bytes(), kind, saved.get("added", ()))

"""Loads a tokenizer from wherever users keep one: our folders, Hugging Face's, the Hub, or a single file."""

import os

from etils import epath

from gptjax.data.sources import hub
from gptjax.data.tokenizers.kinds import (
    DESCRIPTION,
    FORMAT_VERSION,
    ByteTokenizer,
    CharTokenizer,
    HuggingFaceTokenizer,
    SentencePieceTokenizer,
    Tokenizer,
    WordTokenizer,
)
from gptjax.system.bucket import reaching
from gptjax.system.checksums import is_broken
from gptjax.system.errors import Error, require
from gptjax.system.files import PathLike, as_path, read_json

_SENTENCEPIECE_FILES = ("tokenizer.model", "spiece.model", "sentencepiece.model")
_SETTINGS_FILES = ("tokenizer_config.json", "special_tokens_map.json", "config.json")
_HUB_FILES = ["tokenizer.json", "vocab.json", "merges.txt", *_SENTENCEPIECE_FILES, *_SETTINGS_FILES, "tokenizer/*"]


def load_tokenizer(model: PathLike) -> Tokenizer:
    """The tokenizer of a work directory, an export, a Hugging Face folder or Hub name, or in a file."""
    name, path = os.fspath(model), as_path(model)
    with reaching(name):
        exists = path.exists()
    if not exists:
        on_hub = hub.is_hub_name(name) and not name.endswith((".model", ".json"))
        require(on_hub, f"There is no tokenizer at {name}. Check the path.")
        path = as_path(hub.download_files(name, _HUB_FILES, "tokenizer"))
    try:
        if path.is_dir():
            return _load_folder(path)
        if path.suffix.lower() == ".json":
            return _load_hugging_face(path.read_bytes(), path.parent)
        return SentencePieceTokenizer(path.read_bytes())
    except Error:
        raise
    except Exception as error:  # The tokenizers library raises nothing narrower.
        raise Error(f"Cannot read a tokenizer from {name} ({error}). Check the path, or restore it.") from None


def _load_folder(folder: epath.Path) -> Tokenizer:
    for place in (folder / "tokenizer", folder):
        if (place / DESCRIPTION).exists():
            return _load_saved(place)
    if (folder / "tokenizer.json").exists():
        return _load_hugging_face((folder / "tokenizer.json").read_bytes(), folder)
    for name in _SENTENCEPIECE_FILES:
        if (folder / name).exists():
            return SentencePieceTokenizer((folder / name).read_bytes())
    require(
        (folder / "merges.txt").exists(),
        f"{folder} holds no tokenizer. Name a work directory, an export or a Hugging Face model's folder.",
    )
    from tokenizers import ByteLevelBPETokenizer

    backend = ByteLevelBPETokenizer(str(folder / "vocab.json"), str(folder / "merges.txt"))
    backend.add_special_tokens([name for name in ["<|endoftext|>"] if backend.token_to_id(name) is not None])
    return _load_hugging_face(backend.to_str().encode(), folder)


def _load_saved(folder: epath.Path) -> Tokenizer:
    saved = read_json(folder / DESCRIPTION, FORMAT_VERSION)
    fix = 'Restore it from a copy. If you changed it on purpose, delete its key "checksum".'
    require(not is_broken(saved), f"{folder / DESCRIPTION} does not match its checksum. {fix}")
    kind, eos = saved["kind"], saved["eos_id"] is not None
    if kind == "byte":
        return ByteTokenizer()
    if kind == "char":
        return CharTokenizer(saved["characters"], eos)
    if kind == "word":
        return WordTokenizer(saved["words"], saved["unk_id"] is not None, eos)
    if kind == "huggingface":
        return HuggingFaceTokenizer((folder / "tokenizer.json").read_bytes(), saved["eos_id"])
    return SentencePieceTokenizer((folder / "sentencepiece.model").read_bytes(), kind)


def _load_hugging_face(definition: bytes, folder: epath.Path) -> Tokenizer:
    """Finds the end token: by the name or the id that the settings give it, else by its usual names."""
    tokenizer = HuggingFaceTokenizer(definition, None)
    settings = [read_json(folder / name) for name in _SETTINGS_FILES if (folder / name).exists()]
    given = [s.get(key) for key in ("eos_token", "eos_token_id") for s in settings]
    for token in [*given, "<|endoftext|>", "</s>", "[SEP]"]:
        token = token["content"] if isinstance(token, dict) else token[0] if isinstance(token, list) else token
        number = tokenizer.backend.token_to_id(token) if isinstance(token, str) else token
        if number is not None and 0 <= number < tokenizer.vocab_size:
            tokenizer.eos_id = number
            break
    return tokenizer

"""Refuses a `data` setting that would have no effect on the sources at hand."""

import os
from collections.abc import Iterator
from typing import Any, NamedTuple

from gptjax.config.data import READING_KEYS, DataConfig
from gptjax.data.corpus import Corpus
from gptjax.data.damage import Origin
from gptjax.data.manifest import members_of, read_manifest
from gptjax.data.preparation.vocabulary import TRAINERS
from gptjax.data.sources.file import File
from gptjax.data.sources.readers import is_parquet
from gptjax.data.tokenizers.loading import borrow_tokenizer
from gptjax.system.console import warn
from gptjax.system.errors import require
from gptjax.system.files import as_path, split_checkpoint

_FIELD_KEYS = ("text_field", "prompt_field", "prompt_template")
TOKENIZER_KEYS = ("tokenizer", "vocab_size", "sample_chars", "end_token")
_RECORDED_KEYS = (*READING_KEYS, *TOKENIZER_KEYS, "val_source", "val_fraction", "reading_rules")
# Data that does not record these is older than they are.
_LATER_KEYS = ("prompt_template", "separator", "token_dtype", "csv_header", "end_token")
_BEFORE = {key: getattr(DataConfig, key) for key in _LATER_KEYS}
_SNIFFED_FILES = 32
SHIPPED = {
    "tokenizer": ("char", "word", "openai-community/gpt2"),
    "vocab_size": (2048, 32_000, 50_257),
    "val_fraction": (0.1, 0.05),
    "max_val_tokens": (10_485_760,),
}
"""What the shipped configs set for their own sources. Any may be given another source, so these only warn."""


class Unused(NamedTuple):
    key: str
    why: str
    refused: bool = True


def recorded(data: DataConfig) -> dict[str, Any]:
    """The settings that a manifest keeps, since the tokens alone don't show them."""
    return {key: getattr(data, key) for key in _RECORDED_KEYS}


def refuse(data: DataConfig, found: Iterator[Unused], lenient: bool) -> None:
    """A key at its default asks for nothing. With `lenient`, there are only warnings."""
    for key, why, refused in dict.fromkeys(found):
        if _is_set(data, key):
            message = f"data.{key}={getattr(data, key)!r} has no effect, since {why}."
            require(lenient or not refused or _is_shipped(data, key), f"{message} Leave it out, or change the source.")
            warn(message)


def _is_set(data: DataConfig, key: str) -> bool:
    return getattr(data, key) != getattr(DataConfig, key)


def _is_shipped(data: DataConfig, key: str) -> bool:
    return getattr(data, key) in SHIPPED.get(key, ())


def on_reading(data: DataConfig, files: list[File]) -> Iterator[Unused]:
    """A setting need apply to only one file, as in a mixture of pairs and plain text."""
    files = [file for file in files if not file.skip]
    where = ", ".join(data.mixture) or data.source
    formats = {"records" if file.records else file.format or "text" for file in files}
    if data.format not in formats:
        yield Unused("format", f"{where} has a format of its own")
    if formats <= {"tokens"}:
        yield from (Unused(key, f"{where} holds token files") for key in ("encoding", *_FIELD_KEYS))
        yield Unused("skip_broken", f"{where} holds token files", refused=False)  # It permits, and asks for nothing.
    named = data.text_field or data.has_prompts
    if named and formats <= {"text", "lines", "tokens"} and not any(map(is_parquet, files[:_SNIFFED_FILES])):
        why = f"{where} is read as plain text, which has no fields (data.format says otherwise)"
        yield from (Unused(key, why) for key in _FIELD_KEYS)
    if not formats & {"csv", "tsv"}:
        yield from (Unused(key, f"{where} holds no CSV or TSV file") for key in ("csv_quotes", "csv_header"))
    if "text" not in formats:
        yield Unused("separator", f"{where} holds no file that is read as data.format=text")
    if "tokens" not in formats:
        yield Unused("token_dtype", f"{where} holds no token file")


def on_files(data: DataConfig, files: list[File], split_by_fraction: bool, tokenizing: bool) -> Iterator[Unused]:
    """`files` are those of every source. `tokenizing` says that `data.tokenizer` counts, and not a model's."""
    yield from on_reading(data, files)
    if not split_by_fraction and not _is_shipped(data, "val_fraction"):
        yield Unused("val_fraction", "other files are the validation split")
    if tokenizing and data.tokenizer in (*TRAINERS, "byte"):
        yield Unused("end_token", f"data.tokenizer={data.tokenizer} is not borrowed, and has its own")
    # Only a warning, so that a sweep can cross tokenizers with their sizes.
    if data.tokenizer not in TRAINERS.keys() - {"char"}:
        for key in ("vocab_size", "sample_chars"):
            if not _is_shipped(data, key):
                yield Unused(key, f"data.tokenizer={data.tokenizer} is not trained on a sample", refused=False)


def on_prepared(data: DataConfig, corpus: Corpus, reading: bool, tokenizing: bool) -> Iterator[Unused]:
    """`reading` and `tokenizing` say whether those settings are meant for it, and not for another source or model."""
    folder, origin, tokenizer = as_path(corpus.path), Origin(corpus.path), corpus.tokenizer
    manifest = read_manifest(folder, origin)
    members = [read_manifest(member, origin) for member in members_of(folder, manifest)] or [manifest]
    known: dict[str, Any] = {}
    if tokenizer.kind in (*TRAINERS, "byte"):  # What shows even in data that is too old to record its settings.
        known |= {"tokenizer": tokenizer.kind, "vocab_size": tokenizer.vocab_size}
    if all(member["dtype"] == "<u2" for member in members):
        known["prompt_field"] = None
    if all(member["split"] != "source" for member in members):
        known["val_source"] = None
    keys = ["val_source", *(*READING_KEYS, "val_fraction") * reading, *TOKENIZER_KEYS * tokenizing]
    for key in keys:
        values = [source[key] for source in (_BEFORE | manifest.get("settings", {}), known) if key in source]
        if getattr(data, key) in values or (key == "tokenizer" and _names(data, corpus)):
            continue
        if values:
            yield Unused(key, f"{corpus.path} is already prepared, with {values[0]!r}")
        else:
            yield Unused(key, f"{corpus.path} is already prepared, perhaps with another value", key == "val_source")
    size = f"{corpus.path} is already prepared, with {corpus.train_tokens:,} training tokens"
    if data.max_tokens and corpus.train_tokens > data.max_tokens + len(members) - 1:  # Each share is rounded up.
        yield Unused("fit_to_run" if data.fit_to_run else "max_tokens", size, refused=not data.fit_to_run)
    if data.max_val_tokens and max(map(len, corpus.validations)) > data.max_val_tokens + 1:
        yield Unused("max_val_tokens", f"{corpus.path} is already prepared, with {corpus.val_tokens:,} to validate on")


def _names(data: DataConfig, corpus: Corpus) -> bool:
    """Whether `data.tokenizer` is the corpus's tokenizer on a disk, by whatever path."""
    path = os.path.expanduser(split_checkpoint(name := data.tokenizer)[0])
    on_disk = name not in (*TRAINERS, "byte") and (os.path.isfile(path) or os.path.isdir(path))
    return on_disk and borrow_tokenizer(name, data).fingerprint == corpus.tokenizer.fingerprint


def on_corpus(data: DataConfig, corpus: Corpus) -> Iterator[Unused]:
    if not corpus.document_masks and corpus.documents > 1:
        yield Unused("document_masks", "the tokenizer has no end token to tell the documents apart")

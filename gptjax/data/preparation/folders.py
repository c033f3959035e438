"""The life of a folder of prepared data: claimed, finished, tidied, and used or copied from there."""

import contextlib
import os
import re

from etils import epath

from gptjax.data.corpus import FORMAT_VERSION, MANIFEST, Corpus, digest, members_of
from gptjax.data.sources.file import PREPARATION
from gptjax.data.sources.named import NAMED_DATASETS
from gptjax.data.tokenizers.loading import load_tokenizer
from gptjax.system.console import Progress
from gptjax.system.errors import require
from gptjax.system.files import as_path, is_remote, read_json, write_atomic, write_json

_CHEAP_COPY_BYTES = 10 << 30


def is_prepared(source: str) -> bool:
    """Whether a source is a folder that `prepare` has at least begun."""
    if source in NAMED_DATASETS or re.match(r"tfds:|(?!gs:)\w+://", source):
        return False
    return (as_path(source) / PREPARATION).exists()  # Not the manifest, whose name a raw corpus may have too.


def is_done(folder: epath.Path, key: str) -> bool:
    """Whether `folder` holds this preparation, finished. Refuses a folder that holds anything else."""
    require(is_remote(folder) or not os.path.isfile(folder), f"{folder} is a file. Name a folder for the data.")
    names = [path.name for path in folder.iterdir()] if folder.exists() else []
    if PREPARATION in names:
        require(
            read_json(folder / PREPARATION, FORMAT_VERSION)["key"] == key,
            f"{folder} holds data from another source or other settings, or the source has changed since. "
            "Choose another folder, or delete this one.",
        )
    else:
        visible = [name for name in names if not name.startswith(".")]
        require(not visible, f"{folder} is not empty. Choose a new or empty folder for the prepared data.")
    return MANIFEST in names


def claim(folder: epath.Path, key: str) -> None:
    write_json(folder / PREPARATION, {"key": key}, FORMAT_VERSION)


def release(folder: epath.Path) -> None:
    """Gives up a claim under which nothing was tokenized, so that a corrected command can use the folder."""
    with contextlib.suppress(OSError):
        if {path.name for path in folder.iterdir() if path.name[0] != "."} == {PREPARATION, "tokenizer"}:
            (folder / "tokenizer").rmtree()
            (folder / PREPARATION).unlink()


def drop_parts(folder: epath.Path) -> None:
    with contextlib.suppress(OSError):  # Another process may be at it too, or the folder may be read-only.
        if (folder / "parts").exists():
            (folder / "parts").rmtree()
        for path in () if is_remote(folder) else folder.glob(".*.tokens.*.partial"):
            path.unlink()


def needs_copy(corpus: Corpus, out: epath.Path) -> bool:
    """Whether hosts that can read `out` may be unable to read the corpus where it lies.

    A large corpus on another disk is taken to be shared: a host that lacks it says so at once.
    """
    if is_remote(corpus.path) or is_remote(out):
        return not is_remote(corpus.path)
    size = sum(shard.bytes for tokens in corpus.sources for shard in tokens.shards)
    return _device(out) != _device(as_path(corpus.path)) and size <= _CHEAP_COPY_BYTES


def _device(path: epath.Path) -> int:
    return os.stat(next(place for place in (path, *path.parents) if place.exists())).st_dev


def copy(source: epath.Path, target: epath.Path) -> None:
    """Continues after a kill."""
    manifest = read_json(source / MANIFEST)
    key = digest(manifest)
    if is_done(target, key):
        return
    claim(target, key)
    load_tokenizer(source).save(target / "tokenizer")
    for index, member in enumerate(members_of(source, manifest)):
        if not is_remote(member):
            manifest["mixture"][index] = f"source-{index}"
            copy(member, target / f"source-{index}")
    shards = [path for path in source.iterdir() if path.suffix == ".tokens"]
    with Progress(f"Copying to {target}", total=len(shards)) as progress:
        for index, path in enumerate(shards):
            if not (target / path.name).exists():
                write_atomic(target / path.name, path.read_bytes())
            progress.update(index + 1, f"{index + 1} of {len(shards)} shards")
    write_json(target / MANIFEST, manifest)

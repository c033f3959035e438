"""Reads a folder's manifest, and finds the tokenizer and the shards that it describes."""

import contextlib
import os
import re
from typing import Any, Literal

import numpy as np
from etils import epath

from gptjax.data.checksums import BLOCK_BYTES
from gptjax.data.damage import Origin
from gptjax.data.examples import LENGTH
from gptjax.data.shards import MARK, SUMS, Shard, lengths_name, read_whole, shard_name
from gptjax.data.sources.file import PREPARATION
from gptjax.data.tokenizers import kinds
from gptjax.data.tokenizers.loading import load_tokenizer
from gptjax.system.bucket import filesystem
from gptjax.system.errors import Error, Outage, require
from gptjax.system.files import as_path, is_remote, read_json

FORMAT_VERSION = 1
MANIFEST = "corpus.json"
_FIRST_KEYS = ("tokenizer", "documents", "bytes", "tokens", "skipped", "split", "dtype", "train", "val")
"""Of a manifest from before there were checksums, unless it is a mixture's."""
_MIXTURE_KEYS = ("mixture", "weights")
_DIGESTED_BYTES = 256 << 20  # So much is checked shard by shard, where the blocks have no checksums.


def read_manifest(folder: epath.Path, origin: Origin, expected: bool = False) -> dict[str, Any]:
    """`expected` says that the folder is known to have held one."""
    try:
        manifest = origin.read_sealed(folder / MANIFEST, FORMAT_VERSION, _FIRST_KEYS + _MIXTURE_KEYS)
    except (FileNotFoundError, NotADirectoryError):
        if expected or origin.remade:
            raise origin.damage(folder / MANIFEST, "is missing") from None
        require(
            not (folder / PREPARATION).exists(),
            f"The data in {folder} is only partly prepared. Run `gptjax prepare` again to finish it.",
        )
        raise Error(f"There is no prepared data in {folder}. Check the path, or run `gptjax prepare`.") from None
    if not _is_well_formed(manifest):
        raise origin.damage(folder / MANIFEST)
    return manifest


def _is_well_formed(manifest: dict[str, Any]) -> bool:
    """All that can be asked of one without a checksum. The shards' sizes and digests then vouch for the rest."""
    if manifest.keys() >= set(_MIXTURE_KEYS):
        return True
    try:
        splits = manifest["train"], manifest["val"]
        return (
            manifest.keys() >= set(_FIRST_KEYS)
            and manifest["dtype"] in ("<u2", "<u4")
            and all(found.keys() == {"count", "examples"} for found in manifest["skipped"].values())
            and all(len(split["shards"]) == -(-split["tokens"] // split["shard_tokens"]) for split in splits)
        )
    except (LookupError, TypeError, AttributeError, ZeroDivisionError):
        return False


def members_of(folder: epath.Path, manifest: dict[str, Any]) -> list[epath.Path]:
    """The folders of a mixture's sources."""
    return [as_path(name if is_remote(name) else os.path.join(folder, name)) for name in manifest.get("mixture", [])]


def read_tokenizer(folder: epath.Path, manifest: dict[str, Any], origin: Origin) -> kinds.Tokenizer:
    """With no fingerprint in `manifest`, any that loads will do."""
    place = folder / "tokenizer"
    for _ in range(2):
        try:
            tokenizer = load_tokenizer(place)
            if tokenizer.fingerprint == manifest.get("tokenizer", tokenizer.fingerprint):
                return tokenizer
        except Outage:
            raise
        except Error:  # It is damage only if the files can be read, and are not of a later format.
            files = {name: (place / name).read_bytes() for name, size in sizes_of(place).items() if size}
            version = re.match(rb'\{\s*"format_version": (\d{1,9})[,}]', files.get(kinds.DESCRIPTION, b""))
            found = int(version[1]) if version else 0
            if found > kinds.FORMAT_VERSION and not origin.takes_for_damage(found, kinds.FORMAT_VERSION):
                read_json(place / kinds.DESCRIPTION, kinds.FORMAT_VERSION)
    raise origin.damage(place, "is missing or damaged")


def shards_of(folder: epath.Path, manifest: dict[str, Any], origin: Origin) -> list[list[Shard]]:
    """The training and the validation shards, and then the file of each one's lengths, if it has that.

    They are checked against one listing. Only those marked as damaged are read.
    """
    sizes, dtype, prefix = sizes_of(folder), np.dtype(manifest["dtype"]), f"{folder}/"
    small = (manifest["train"]["tokens"] + manifest["val"]["tokens"]) * dtype.itemsize <= _DIGESTED_BYTES
    otherwise: Literal["digest"] | None = "digest" if small else None

    def checked(name: str, tokens: int, dtype: np.dtype, checksum: str) -> Shard:
        if sizes.get(name) != tokens * dtype.itemsize:
            raise origin.damage(prefix + name, "is missing or cut short")
        has_sums = sizes.get(name + SUMS) == -(-sizes[name] // BLOCK_BYTES) * 4
        shard = Shard(prefix + name, tokens, dtype, checksum, "blocks" if has_sums else otherwise, origin)
        if name + MARK in sizes:
            read_whole(shard)
            with contextlib.suppress(Exception):  # It has been mended, but the folder may be read-only.
                remove(folder / (name + MARK))
        return shard

    splits, lengths = [], []
    for split in ("train", "val"):
        total, each, digests = (manifest[split][key] for key in ("tokens", "shard_tokens", "shards"))
        splits.append(
            [checked(shard_name(split, i), min(each, total - i * each), dtype, sha) for i, sha in enumerate(digests)]
        )
        about = manifest.get("lengths", {}).get(split)
        lengths.append([checked(lengths_name(split), about["count"], LENGTH, about["digest"])] if about else [])
    return splits + lengths


def sizes_of(folder: epath.Path) -> dict[str, int]:
    """Of what a folder holds, if it exists, with 0 for folders. A bucket's marker of the folder itself is left out."""
    try:
        if not is_remote(folder):
            return {entry.name: _size(entry) for entry in os.scandir(folder)}
        prefix = f"{folder}/".removeprefix("gs://")
        listed = {entry["name"]: entry["size"] for entry in filesystem().ls(str(folder), detail=True)}
    except (FileNotFoundError, NotADirectoryError):
        return {}
    return {name[len(prefix) :].rstrip("/"): size for name, size in listed.items() if len(name) > len(prefix)}


def _size(entry: os.DirEntry[str]) -> int:
    with contextlib.suppress(FileNotFoundError):  # Another process has just renamed it.
        return entry.stat().st_size if entry.is_file() else 0
    return 0


def remove(path: epath.Path) -> None:
    """Just this file, if it exists. A bucket's `unlink` would take its name for a glob."""
    with contextlib.suppress(FileNotFoundError):
        filesystem().rm_file(str(path)) if is_remote(path) else os.unlink(path)

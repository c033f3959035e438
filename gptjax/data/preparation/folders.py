"""The life of a folder of prepared data: claimed, finished, tidied, checked, mended, and used or copied from there.

Files are only ever removed one by one, by the names that we give them.
"""

import contextlib
import os
import re
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

from etils import epath

from gptjax.config.data import DataConfig
from gptjax.data.checksums import block_sums, digest, write_sealed
from gptjax.data.corpus import Corpus, is_sound, open_corpus
from gptjax.data.damage import Damage, Origin
from gptjax.data.manifest import (
    FORMAT_VERSION,
    MANIFEST,
    members_of,
    read_manifest,
    remove,
    shards_of,
    sizes_of,
)
from gptjax.data.shards import MARK, SUMS, read_whole
from gptjax.data.sources.file import PREPARATION
from gptjax.data.sources.named import NAMED_DATASETS
from gptjax.data.sources.remote_files import names_bucket
from gptjax.data.tokenizers.kinds import DESCRIPTION, Tokenizer
from gptjax.system.console import Progress, note
from gptjax.system.errors import Error, require
from gptjax.system.files import as_path, cache_dir, is_remote, write_atomic

_CHEAP_COPY_BYTES = 10 << 30
_QUICK_BYTES = 64 << 20
_PART = r"\d{7}-\d{7}\.(npz|json)"
_SHARD = r"(train|val)-(\d{6}|lengths)\.tokens(\.crc32)?"
_TOKENIZER = r"gptjax_tokenizer\.json|sentencepiece\.model|tokenizer\.json"


class Occupied(Error):
    """The folder holds another preparation."""


def is_prepared(source: str) -> bool:
    """Whether a source is a folder that `prepare` has at least begun."""
    if source in NAMED_DATASETS or (re.match(r"tfds:|\w+://", source) and not names_bucket(source)):
        return False
    return (as_path(source) / PREPARATION).exists()  # Not the manifest, whose name a raw corpus may have too.


def in_cache(key: str) -> epath.Path:
    return as_path(cache_dir() / "data" / key)


def is_done(folder: epath.Path, key: str) -> bool:
    """Whether `folder` holds this preparation, finished. Refuses a folder that holds anything else."""
    require(is_remote(folder) or not os.path.isfile(folder), f"{folder} is a file. Name a folder for the data.")
    names, claimed = sizes_of(folder), None
    if PREPARATION in names:
        with contextlib.suppress(Damage):
            claimed = (
                Origin(str(folder), folder == in_cache(key))
                .read_sealed(folder / PREPARATION, FORMAT_VERSION, ["key"])
                .get("key")
            )
    if folder == in_cache(key):  # Its name says what it holds, whatever has become of the claim.
        if names and claimed != key:
            claim(folder, key)
    elif PREPARATION not in names:
        visible = [name for name in names if not name.startswith(".")]
        require(not visible, f"{folder} is not empty. Choose a new or empty folder for the prepared data.")
    elif claimed is None:
        raise Error(f"{folder / PREPARATION} is damaged, or not gptjax's. Choose another folder, or delete this one.")
    elif claimed != key:
        raise Occupied(
            f"{folder} holds data from another source or other settings, or the source has changed since. "
            "Choose another folder, or delete this one."
        )
    return MANIFEST in names


def claim(folder: epath.Path, key: str) -> None:
    write_sealed(folder / PREPARATION, {"key": key}, FORMAT_VERSION)


def release(folder: epath.Path) -> None:
    """Gives up a claim under which nothing was tokenized, so that a corrected command can use the folder."""
    with contextlib.suppress(OSError):
        if {name for name in sizes_of(folder) if name[0] != "."} == {PREPARATION, "tokenizer"}:
            _clear(folder / "tokenizer", _TOKENIZER)
            remove(folder / PREPARATION)


def reopen(folder: epath.Path, damage: Damage) -> None:
    """Makes the folder unfinished again. Its shards stay until sound ones take their place."""
    remove(folder / MANIFEST)
    if not damage.path.endswith(".tokens"):  # Shards are looked at only once the tokenizer has proved sound.
        remove(folder / "tokenizer" / DESCRIPTION)


def replacing(folder: epath.Path | None, make: Callable[[], Corpus]) -> Corpus:
    """For a folder that we named ourselves, in which what was made of an earlier source is of no more use."""
    try:
        return make()
    except Occupied:
        assert folder
        remove(folder / MANIFEST)
        drop_parts(folder)
        _clear(folder, _SHARD)
        release(folder)
        return make()


def drop_parts(folder: epath.Path) -> None:
    with contextlib.suppress(OSError):  # Another process may be at it too, or the folder may be read-only.
        if "parts" in sizes_of(folder):
            for split in ("train", "val"):
                _clear(folder / "parts" / split, rf"{_PART}|{_partial(_PART)}")
            _clear(folder / "parts", "")
        _clear(folder, _partial(_SHARD))


def _partial(pattern: str) -> str:
    return rf"\.{pattern}\.\w+\.partial"


def _clear(folder: epath.Path, pattern: str) -> None:
    """Removes the files whose names match, and then the folder if that leaves it empty."""
    with ThreadPoolExecutor(16) as pool:  # A bucket answers slowly, but many at a time.
        list(pool.map(remove, [folder / name for name in sizes_of(folder) if re.fullmatch(pattern, name)]))
    if not is_remote(folder):
        with contextlib.suppress(OSError):
            os.rmdir(folder)


def verify(corpus: Corpus, data: DataConfig, asked: bool) -> Corpus:
    """Reads every shard, if `asked` to or if that takes a moment, and mends the checksums of its blocks."""
    shards = corpus.shards
    if not asked and (sum(shard.bytes for shard in shards) > _QUICK_BYTES or any(is_remote(s.path) for s in shards)):
        return corpus
    with Progress(f"Checking {corpus.path}", total=len(shards)) as progress:
        for index, shard in enumerate(shards):
            content, path = read_whole(shard), as_path(shard.path + SUMS)
            if asked or shard.origin.remade:
                sums = block_sums(content, shard.digest)
                with contextlib.suppress(OSError):  # The folder may be read-only, and its tokens are sound.
                    if (found := path.read_bytes() if path.exists() else None) != sums:
                        write_atomic(path, sums)
                    if found not in (None, sums):
                        note(f"{path} was damaged, and has been written again.")
            progress.update(index + 1, f"{index + 1} of {len(shards)} shards")
    return open_corpus(corpus.path, data, corpus.tokenizer, remade=True)  # With any checksums that it has gained.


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


def copy(corpus: Corpus, target: epath.Path, data: DataConfig, check: bool) -> Corpus:
    """Continues after a kill, and mends. `check` reads all of a copy that is already there."""
    check = check and MANIFEST in sizes_of(target)
    while True:
        _copy(as_path(corpus.path), target, corpus.tokenizer)
        copied = open_corpus(target, data, corpus.tokenizer, remade=True)
        try:
            return verify(copied, data, check)
        except Damage as damage:
            path = as_path(damage.path + MARK)
            if not (path.is_relative_to(target) and path.exists()):  # Another round would mend nothing.
                raise


def _copy(source: epath.Path, target: epath.Path, tokenizer: Tokenizer) -> None:
    """Of the shards, only those that the target lacks or has marked as damaged."""
    origin = Origin(str(source))
    manifest = read_manifest(source, origin)
    later = ("settings", "tokenizer") if "mixture" in manifest else ("settings",)  # Mending older data adds these.
    key = digest({name: value for name, value in manifest.items() if name not in later})
    if not is_done(target, key):
        claim(target, key)
    elif is_sound(target):
        return
    tokenizer.save(target / "tokenizer")
    for index, member in enumerate(members_of(source, manifest)):
        if not is_remote(member):
            manifest["mixture"][index] = f"source-{index}"
            _copy(member, target / f"source-{index}", tokenizer)
    shards = (
        [] if "mixture" in manifest else [shard for split in shards_of(source, manifest, origin) for shard in split]
    )
    sizes = sizes_of(target)
    with Progress(f"Copying to {target}", total=len(shards)) as progress:
        for index, shard in enumerate(shards):
            name = os.path.basename(shard.path)
            if sizes.get(name) != shard.bytes or name + MARK in sizes:
                if name in sizes:
                    note(f"{target / name} is damaged. Copying it again.")
                content = read_whole(shard)
                write_atomic(target / (name + SUMS), block_sums(content, shard.digest))
                write_atomic(target / name, content)
            progress.update(index + 1, f"{index + 1} of {len(shards)} shards")
    write_sealed(target / MANIFEST, manifest, FORMAT_VERSION)

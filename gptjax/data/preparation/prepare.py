"""`prepare`: from a data config to a corpus on disk, once."""

import dataclasses
import itertools
import math
import re
from collections.abc import Iterator

from etils import epath

from gptjax.config.data import DataConfig
from gptjax.data.corpus import FORMAT_VERSION, MANIFEST, Corpus, digest, open_corpus
from gptjax.data.preparation import folders
from gptjax.data.preparation.merging import merge, summarize
from gptjax.data.preparation.parts import Parts
from gptjax.data.preparation.passages import passages
from gptjax.data.preparation.vocabulary import TRAINERS, train_tokenizer
from gptjax.data.sources.file import File
from gptjax.data.sources.listing import find_files
from gptjax.data.sources.readers import Reader, Skip
from gptjax.data.tokenizers.kinds import DESCRIPTION, ByteTokenizer, Tokenizer
from gptjax.data.tokenizers.loading import load_tokenizer
from gptjax.system.bucket import reaching
from gptjax.system.console import note, quantity
from gptjax.system.errors import Error, did_you_mean, require
from gptjax.system.files import PathLike, as_path, cache_dir, is_remote, write_json

# Raise this whenever the same source and settings would give other tokens, so that no cache serves the old.
_RECIPE_VERSION = 2
_READING_KEYS = ("format", "encoding", "text_field", "prompt_field", "csv_quotes", "skip_broken")
_SPLITTING_KEYS = ("val_fraction", "max_tokens", "max_val_tokens")
_PROBED_FILES = 32


def prepare(
    data: DataConfig,
    *,
    out: PathLike | None = None,
    shard: tuple[int, int] | None = None,
    tokenizer: Tokenizer | None = None,
) -> Corpus:
    """Tokenizes the source into `out`, or into the cache, unless that is done. Continues after a kill.

    With `shard=(i, n)` this process does share i of n. The last to finish completes the corpus; the others
    return one that is not `complete`. `tokenizer` takes the place of `data.tokenizer`.
    """
    index, count = shard or (0, 1)
    require(0 <= index < count, f"There is no shard {index}/{count}. Shards count from 0 to N-1.")
    folder = None if out is None else as_path(out)
    places = (str(out), *(data.mixture or [data.source]), str(data.val_source), str(data.tfds_dir))
    try:
        with reaching(" or ".join(place for place in places if place.startswith("gs://"))):
            run = _prepare_mixture if data.mixture else _prepare_source
            return run(data, folder, (index, count), tokenizer)
    except OSError as error:
        raise Error(
            f"Cannot write the prepared data to {out or cache_dir()} ({error}). Make room, or choose another "
            "place with --out or GPTJAX_CACHE. The same command continues the work."
        ) from None


def _prepare_source(
    data: DataConfig, out: epath.Path | None, shard: tuple[int, int], tokenizer: Tokenizer | None
) -> Corpus:
    if folders.is_prepared(data.source):
        return _reuse(data, out, tokenizer)
    files, val_files = _find(data)
    tokenizer = tokenizer or existing_tokenizer(data)
    key = _key(data, [files, val_files], tokenizer)
    folder = out or as_path(cache_dir() / "data" / key)
    if folders.is_done(folder, key):
        folders.drop_parts(folder)
        return _announce(open_corpus(folder, data))
    _probe(files, data.source, data)
    if val_files:
        _probe(val_files, data.val_source or data.source, data)
    tokenizer = _begin(folder, key, tokenizer, [files], val_files, data)
    if tokenizer.kind == "char" and data.max_tokens:
        shard = (0, 1)  # A later share may hold characters from beyond the limit, which the tokenizer lacks.

    fraction = 0 if val_files else data.val_fraction
    main = Parts(folder / "parts" / "train", files, tokenizer, data, fraction, data.max_tokens)
    val_limit = data.max_val_tokens and data.max_val_tokens + 1
    held_out = Parts(folder / "parts" / "val", val_files, tokenizer, data, 0, val_limit) if val_files else None
    manifest = None
    try:
        for parts in filter(None, (held_out, main)):
            parts.make(*shard)
        _require_unchanged(files + val_files, folder, data)
        manifest = merge(folder, main, held_out)
    except (FileNotFoundError, Error):
        if not (folder / MANIFEST).exists():  # If it does, another process has finished and removed the parts.
            if out and shard == (0, 1):
                folders.release(folder)
            raise
    if manifest:
        require(manifest["train"]["tokens"], f"There is too little text to train on in {data.source}. Add more.")
        write_json(folder / MANIFEST, {"tokenizer": tokenizer.fingerprint, **manifest}, FORMAT_VERSION)
    elif not (folder / MANIFEST).exists():
        note(f"Share {shard[0]}/{shard[1]} is done. The last share to finish completes {folder}.")
        return Corpus(str(folder), tokenizer, "", **summarize(list(main.done.values())))
    folders.drop_parts(folder)
    return _report(open_corpus(folder, data, tokenizer), data)


def _require_unchanged(files: list[File], folder: epath.Path, data: DataConfig) -> None:
    """Of files on a disk. A server's are checked as they are read."""
    local = {(file.path, file.stamp) for file in files if not (file.skip or file.records or is_remote(file.path))}
    if local and (changed := local - {(file.path, file.stamp) for found in _find(data) for file in found}):
        folders.drop_parts(folder)
        raise Error(f"{min(changed)[0]} changed while it was being prepared. Run the command again.")


def _find(data: DataConfig) -> tuple[list[File], list[File]]:
    """The files to train on, and those, if any, that are for validation alone."""
    files = find_files(data.source, data)
    own = [f for f in files if f.format == "tokens" and not f.skip and re.search(r"(^|_)val[_.]", f.name)]
    own = own if len(own) < sum(not file.skip for file in files) else []
    val_files = find_files(data.val_source, data) if data.val_source else own
    taken = {file.path for file in own + val_files}
    files = [file for file in files if file.path not in taken]
    require(files, f"data.val_source takes every file of {data.source}. Name separate sources.")
    return files, val_files


def existing_tokenizer(data: DataConfig) -> Tokenizer | None:
    if data.tokenizer in TRAINERS:
        return None
    if data.tokenizer == "byte":
        return ByteTokenizer()
    hint = did_you_mean(data.tokenizer.lower(), [*TRAINERS, "byte"])
    require(not hint or as_path(data.tokenizer).exists(), f"data.tokenizer={data.tokenizer!r} is unknown.{hint}")
    return load_tokenizer(data.tokenizer)


def _key(data: DataConfig, sources: list[list[File]], tokenizer: Tokenizer | None, *more: object) -> str:
    """Names a preparation by everything that goes into it."""
    stamps = [[(file.name, file.stamp) for file in files if not file.skip] for files in sources]
    settings = [getattr(data, key) for key in _READING_KEYS + _SPLITTING_KEYS]
    vocabulary = tokenizer.fingerprint if tokenizer else [data.tokenizer, data.vocab_size, data.sample_chars]
    return digest(_RECIPE_VERSION, stamps, settings, vocabulary, *more)


def _probe(files: list[File], source: str, data: DataConfig) -> None:
    """Reads the start of the files, so that no text, or a wrong column or encoding, shows before any long work."""
    local = [file for file in files if not is_remote(file.path) and file.format and not file.records]
    for file in local[:: len(local) // _PROBED_FILES + 1]:
        next(passages(Reader(file, data)), None)
    skipped = set()
    for item in (item for file in files for item in passages(Reader(file, data))):
        if not isinstance(item, Skip):
            return
        skipped.add(item.reason)
    found = f" All that it holds is {' or '.join(sorted(skipped))}." if skipped else ""
    raise Error(f"There is no text in {source}.{found} Name a file, folder or URL that holds text.")


def _begin(
    folder: epath.Path,
    key: str,
    tokenizer: Tokenizer | None,
    sources: list[list[File]],
    val_files: list[File],
    data: DataConfig,
) -> Tokenizer:
    """Claims the folder and puts the tokenizer in it, which is trained unless an earlier process did that."""
    if (folder / "tokenizer" / DESCRIPTION).exists():
        return tokenizer or load_tokenizer(folder / "tokenizer")
    tokenizer = tokenizer or train_tokenizer(sources, val_files, data)
    folders.claim(folder, key)
    tokenizer.save(folder / "tokenizer")
    return tokenizer


def _reuse(data: DataConfig, out: epath.Path | None, tokenizer: Tokenizer | None) -> Corpus:
    """A source that is already prepared brings its own tokenizer and split, and stays where it is if it can."""
    corpus = open_corpus(data.source, data)
    require(
        tokenizer is None or tokenizer.fingerprint == corpus.tokenizer.fingerprint,
        f"{data.source} was prepared with another tokenizer than the model or the mixture uses. Name its raw "
        "text, or prepare it again with that tokenizer.",
    )
    require(
        not data.val_source,
        f"{data.source} is prepared with its own validation split. Unset data.val_source.",
    )
    if out is None or not folders.needs_copy(corpus, out):
        return _announce(corpus)
    folders.copy(as_path(corpus.path), out)
    return _announce(open_corpus(out, data))


def _prepare_mixture(
    data: DataConfig, out: epath.Path | None, shard: tuple[int, int], tokenizer: Tokenizer | None
) -> Corpus:
    """Prepares each source on its own, with one tokenizer, and lists them with their weights."""
    members = list(_members(data))
    is_prepared = [folders.is_prepared(source) for source in data.mixture]
    prepared = [open_corpus(source) for source in itertools.compress(data.mixture, is_prepared)]
    require(
        all(len(corpus.sources) == 1 for corpus in prepared),
        "A mixture cannot hold another. List its sources.",
    )
    raw = [member for member, done in zip(members, is_prepared, strict=True) if not done]
    found = [_find(member) for member in raw]
    sources, val_files = [files for files, _ in found], [file for _, files in found for file in files]
    tokenizer = tokenizer or (prepared[0].tokenizer if prepared else existing_tokenizer(data))
    order = [corpus.fingerprint for corpus in prepared], is_prepared
    key = _key(data, [*sources, val_files], tokenizer, data.weights, order)
    folder = out or as_path(cache_dir() / "data" / key)
    if out and folders.is_done(folder, key):
        return _announce(open_corpus(folder, data))
    for member, files in zip(raw, sources, strict=True):
        _probe(files, member.source, data)
    tokenizer = _begin(folder, key, tokenizer, sources, val_files, data)
    # In the cache, sources stand on their own, so that other weights need no more tokenizing.
    corpora = [
        _prepare_source(member, out and out / f"source-{index}", shard, tokenizer)
        for index, member in enumerate(members)
    ]
    if not all(corpus.complete for corpus in corpora):
        return Corpus(str(folder), tokenizer, "", 0, 0, 0, {})
    paths = [corpus.path.removeprefix(f"{folder}/") for corpus in corpora]
    write_json(folder / MANIFEST, {"mixture": paths, "weights": data.weights}, FORMAT_VERSION)
    return open_corpus(folder, data)


def _members(data: DataConfig) -> Iterator[DataConfig]:
    for index, source in enumerate(data.mixture):
        share = data.weights[index] / sum(data.weights) if data.weights else 1
        limit = data.max_tokens and math.ceil(data.max_tokens * share)
        yield dataclasses.replace(data, source=source, mixture=(), weights=(), max_tokens=limit)


def _announce(corpus: Corpus) -> Corpus:
    note(
        f"Using {quantity(corpus.train_tokens)} training tokens, of a {corpus.vocab_size:,}-token "
        f"{corpus.tokenizer.kind} tokenizer, that are prepared in {corpus.path}."
    )
    return corpus


def _report(corpus: Corpus, data: DataConfig) -> Corpus:
    note(
        f"Prepared {corpus.documents:,} document{'s' * (corpus.documents != 1)} ({corpus.bytes:,} bytes) in "
        f"{corpus.path}:\n  {corpus.train_tokens:,} training and {corpus.val_tokens:,} validation tokens, "
        f"{corpus.summary()['bytes_per_token']:.2f} bytes per token, vocabulary of {corpus.vocab_size:,}."
    )
    if corpus.train_tokens == data.max_tokens:
        limit = "data.fit_to_run" if data.fit_to_run else "data.max_tokens"
        note(f"  It stopped there because of {limit}; the source may hold more.")
    for reason, found in corpus.skipped.items():
        more = "; ..." if found["count"] > len(found["examples"]) else ""
        note(f"  Skipped {found['count']:,} as {reason}: {'; '.join(found['examples'])}{more}")
    return corpus

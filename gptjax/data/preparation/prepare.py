"""`prepare`: from a data config to a corpus on disk, once."""

import dataclasses
import itertools
import math
import os
import re
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from etils import epath

from gptjax.config.data import DataConfig
from gptjax.config.earlier import first_and_later
from gptjax.data.checksums import digest, write_sealed
from gptjax.data.corpus import Corpus, open_corpus
from gptjax.data.damage import Damage, Origin
from gptjax.data.manifest import FORMAT_VERSION, MANIFEST, read_tokenizer
from gptjax.data.preparation import folders, unused
from gptjax.data.preparation.merging import merge, summarize
from gptjax.data.preparation.parts import Parts
from gptjax.data.preparation.passages import passages
from gptjax.data.preparation.vocabulary import TRAINERS, train_tokenizer
from gptjax.data.sources.file import PREPARATION, File
from gptjax.data.sources.listing import find_files
from gptjax.data.sources.readers import Reader, Skip
from gptjax.data.tokenizers.kinds import DESCRIPTION, ByteTokenizer, Tokenizer
from gptjax.data.tokenizers.loading import load_tokenizer
from gptjax.system.bucket import reaching
from gptjax.system.console import note, quantity, warn
from gptjax.system.errors import Error, Outage, did_you_mean, require
from gptjax.system.files import PathLike, as_path, cache_dir, is_remote

# Raise this whenever the same source and settings would give other tokens, so that no cache serves the old.
_RECIPE_VERSION = 2
_FIRST_KEYS = (
    *("format", "encoding", "text_field", "prompt_field", "csv_quotes", "skip_broken"),
    *("val_fraction", "max_tokens", "max_val_tokens"),
)
_PROBED_FILES = 32
_MOST_SHARES = 1_000_000


class _Job(NamedTuple):
    shard: tuple[int, int]
    verify: bool
    lenient: bool
    workdir: str | None


def prepare(
    data: DataConfig,
    *,
    out: PathLike | None = None,
    shard: tuple[int, int] | None = None,
    tokenizer: Tokenizer | None = None,
    verify: bool = False,
    lenient: bool = False,
    workdir: PathLike | None = None,
) -> Corpus:
    """Tokenizes the source into `out`, or into the cache, unless that is done. Continues after a kill, and mends.

    With `shard=(i, n)` this process does share i of n. The last to finish completes the corpus; the others
    return one that is not `complete`. `tokenizer` takes the place of `data.tokenizer`. `verify` reads all of an `out`
    that is found finished. `lenient` only warns of a setting that has no effect, for a run that began with it.
    Nothing in `workdir` is data, should a source's folder hold that.
    """
    index, count = shard or (0, 1)
    require(0 <= index < count, f"There is no shard {index}/{count}. Shards count from 0 to N-1.")
    require(count <= _MOST_SHARES, f"The work can be split into at most {_MOST_SHARES:,} shards. Ask for fewer.")
    folder = None if out is None else as_path(out)
    job = _Job((index, count), verify and bool(out) and count == 1, lenient, str(as_path(workdir)) if workdir else None)
    places = (str(out), *(data.mixture or [data.source]), str(data.val_source), str(data.tfds_dir))
    run = _prepare_mixture if data.mixture else _prepare_alone
    try:
        with reaching(" or ".join(place for place in places if place.startswith("gs://"))):
            try:
                corpus = run(data, folder, job, tokenizer)
            except Damage as damage:
                if not isinstance(damage, Outage):
                    raise
                note(f"{damage.finding} Preparing the data again.")
                corpus = run(data, folder, job, tokenizer)
    except OSError as error:
        raise Error(
            f"Cannot write the prepared data to {out or cache_dir()} ({error}). Make room, or choose another "
            "place with --out or GPTJAX_CACHE. The same command continues the work."
        ) from None
    unused.refuse(data, unused.on_corpus(data, corpus), lenient)
    return corpus


def _prepare_alone(data: DataConfig, out: epath.Path | None, job: _Job, tokenizer: Tokenizer | None) -> Corpus:
    if folders.is_prepared(data.source):
        corpus = open_corpus(data.source, data)
        unused.refuse(data, unused.on_prepared(data, corpus, reading=True, tokenizing=not tokenizer), job.lenient)
        return _reuse(corpus, data, out, job, tokenizer)
    files, val_files = _find(data, job)
    tokenizer = tokenizer or existing_tokenizer(data)
    unused.refuse(data, unused.on_files(data, files + val_files, not val_files), job.lenient)
    return _prepare_files(files, val_files, data, out, job, tokenizer)


def _finished(folder: epath.Path, key: str, data: DataConfig, verify: bool) -> Corpus | None:
    """What the folder holds, if that is finished and sound. Damage leaves it unfinished."""
    if not folders.is_done(folder, key):
        return None
    folders.drop_parts(folder)
    try:
        return folders.verify(open_corpus(folder, data, remade=True), data, verify)
    except Damage as damage:
        if as_path(damage.path).parent == folder:  # A mixture's sources see to their own.
            note(f"{damage.finding} Preparing the data again.")
            folders.reopen(folder, damage)
        return None


def _prepare_files(
    files: list[File],
    val_files: list[File],
    data: DataConfig,
    out: epath.Path | None,
    job: _Job,
    tokenizer: Tokenizer | None,
) -> Corpus:
    key = _key(data, [files, val_files], tokenizer)
    folder = out or folders.in_cache(key)
    if corpus := _finished(folder, key, data, job.verify):
        return _announce(corpus)
    _probe(files, data.source, data)
    if val_files:
        _probe(val_files, data.val_source or data.source, data)
    tokenizer = _begin(folder, key, tokenizer, [files], val_files, data)
    # A later share may hold characters from beyond the limit, which the tokenizer lacks.
    shard = (0, 1) if tokenizer.kind == "char" and data.max_tokens else job.shard

    fraction = 0 if val_files else data.val_fraction
    main = Parts(folder / "parts" / "train", files, tokenizer, data, fraction, data.max_tokens)
    val_limit = data.max_val_tokens and data.max_val_tokens + 1
    held_out = Parts(folder / "parts" / "val", val_files, tokenizer, data, 0, val_limit) if val_files else None
    manifest = None
    try:
        for parts in filter(None, (held_out, main)):
            parts.make(*shard)
        _require_unchanged(files + val_files, folder, data, job)
        manifest = merge(folder, main, held_out)
    except (FileNotFoundError, Error) as error:
        if not (folder / MANIFEST).exists():  # If it does, another process has finished and removed the parts.
            if isinstance(error, Damage) or not (isinstance(error, Error) or (folder / PREPARATION).exists()):
                folders.drop_parts(folder)
                lost = (error.path, "is damaged") if isinstance(error, Damage) else (folder, "was deleted")
                raise Origin(str(folder), remade=True).damage(*lost) from None
            if out and shard == (0, 1):
                folders.release(folder)
            raise
    if manifest:
        require(manifest["train"]["tokens"], f"There is too little text to train on in {data.source}. Add more.")
        about = {"tokenizer": tokenizer.fingerprint, **manifest, "settings": unused.recorded(data)}
        write_sealed(folder / MANIFEST, about, FORMAT_VERSION)
    elif not (folder / MANIFEST).exists():
        note(f"Share {shard[0]}/{shard[1]} is done. The last share to finish completes {folder}.")
        return Corpus(str(folder), tokenizer, "", **summarize(list(main.done.values())))
    folders.drop_parts(folder)
    return _report(open_corpus(folder, data, tokenizer, remade=True), data)


def _require_unchanged(files: list[File], folder: epath.Path, data: DataConfig, job: _Job) -> None:
    """Of files on a disk. A server's are checked as they are read."""
    local = {(file.path, file.stamp) for file in files if not (file.skip or file.records or is_remote(file.path))}
    if local and (changed := local - {(file.path, file.stamp) for found in _find(data, job) for file in found}):
        folders.drop_parts(folder)
        raise Error(f"{min(changed)[0]} changed while it was being prepared. Run the command again.")


def _find(data: DataConfig, job: _Job) -> tuple[list[File], list[File]]:
    """The files to train on, and those, if any, that are for validation alone."""
    files = find_files(data.source, data, job.workdir)
    own = [f for f in files if f.format == "tokens" and not f.skip and re.search(r"(^|_)val[_.]", f.name)]
    own = own if len(own) < sum(not file.skip for file in files) else []
    val_files = find_files(data.val_source, data, job.workdir) if data.val_source else own
    taken = {file.identity for file in own + val_files}
    files = [file for file in files if file.identity not in taken]
    require(files, f"data.val_source takes every file of {data.source}. Name separate sources.")
    return files, val_files


def existing_tokenizer(data: DataConfig) -> Tokenizer | None:
    if data.tokenizer in TRAINERS:
        return None
    if data.tokenizer == "byte":
        return ByteTokenizer()
    hint = did_you_mean(data.tokenizer.lower(), [*TRAINERS, "byte"])
    require(not hint or as_path(data.tokenizer).exists(), f"data.tokenizer={data.tokenizer!r} is unknown.{hint}")
    path = Path(data.tokenizer)
    endless = os.path.exists(path) and not (path.is_file() or path.is_dir())
    require(not endless, f"data.tokenizer={data.tokenizer} is a pipe or a device. Name a file or a folder.")
    return load_tokenizer(data.tokenizer)


def _key(data: DataConfig, sources: list[list[File]], tokenizer: Tokenizer | None, *more: object) -> str:
    """Names a preparation by everything that goes into it."""
    stamps = [[(file.name, file.stamp) for file in files if not file.skip] for files in sources]
    first, later = first_and_later(data)
    later.pop("packing", None)  # It shapes batches, not tokens.
    settings = [first[key] for key in _FIRST_KEYS] + sorted(later.items())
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
        try:
            expected = {"tokenizer": tokenizer.fingerprint} if tokenizer else {}
            return read_tokenizer(folder, expected, Origin(str(folder)))
        except Damage as damage:
            note(f"{damage.finding} Making it again.")
    tokenizer = tokenizer or train_tokenizer(sources, val_files, data)
    folders.claim(folder, key)
    tokenizer.save(folder / "tokenizer")
    return tokenizer


def _reuse(corpus: Corpus, data: DataConfig, out: epath.Path | None, job: _Job, tokenizer: Tokenizer | None) -> Corpus:
    """A source that is already prepared brings its own tokenizer and split, and stays where it is if it can."""
    require(
        tokenizer is None or tokenizer.fingerprint == corpus.tokenizer.fingerprint,
        f"{data.source} was prepared with another tokenizer than the model or the mixture uses. Name its raw "
        "text, or prepare it again with that tokenizer.",
    )
    if out is not None and folders.needs_copy(corpus, out):
        return _announce(folders.copy(corpus, out, data, job.verify))
    return _announce(folders.verify(corpus, data, job.verify and str(out) == corpus.path))


def _prepare_mixture(data: DataConfig, out: epath.Path | None, job: _Job, tokenizer: Tokenizer | None) -> Corpus:
    """Prepares each source on its own, with one tokenizer, and lists them with their weights."""
    members = list(_members(data))
    is_prepared = [folders.is_prepared(source) for source in data.mixture]
    prepared = {index: open_corpus(source) for index, source in enumerate(data.mixture) if is_prepared[index]}
    require(
        all(len(corpus.sources) == 1 for corpus in prepared.values()),
        "A mixture cannot hold another. List its sources.",
    )
    found = {index: _find(member, job) for index, member in enumerate(members) if index not in prepared}
    sources, val_files = [files for files, _ in found.values()], [file for _, val in found.values() for file in val]
    for index, corpus in prepared.items():
        tokenizing = not tokenizer and index == min(prepared)
        unused.refuse(data, unused.on_prepared(members[index], corpus, not found, tokenizing), job.lenient)
    if found:
        by_fraction = not all(val for _, val in found.values())
        unused.refuse(data, unused.on_files(data, [*itertools.chain(*sources), *val_files], by_fraction), job.lenient)
    tokenizer = tokenizer or (prepared[min(prepared)].tokenizer if prepared else existing_tokenizer(data))
    order = [corpus.fingerprint for corpus in prepared.values()], is_prepared
    key = _key(data, [*sources, val_files], tokenizer, data.weights, order)
    folder = out or folders.in_cache(key)
    if (finished := _finished(folder, key, data, job.verify)) and out:  # In the cache, a source may have moved.
        return _announce(finished)
    for index, (files, _) in found.items():
        _probe(files, members[index].source, data)
    tokenizer = _begin(folder, key, tokenizer, sources, val_files, data)
    # In the cache, sources stand on their own, so that other weights need no more tokenizing.
    corpora = [
        _reuse(prepared[index], member, out and out / f"source-{index}", job, tokenizer)
        if index in prepared
        else _prepare_files(*found[index], member, out and out / f"source-{index}", job, tokenizer)
        for index, member in enumerate(members)
    ]
    if not all(corpus.complete for corpus in corpora):
        return Corpus(str(folder), tokenizer, "", 0, 0, 0, {})
    paths = [corpus.path.removeprefix(f"{folder}/") for corpus in corpora]
    about = {"mixture": paths, "weights": data.weights, "tokenizer": tokenizer.fingerprint}
    write_sealed(folder / MANIFEST, about | {"settings": unused.recorded(data)}, FORMAT_VERSION)
    return open_corpus(folder, data, remade=True)


def _members(data: DataConfig) -> Iterator[DataConfig]:
    require(sum(data.weights) < math.inf, "data.weights are too large to add up. Only their ratios count.")
    for index, source in enumerate(data.mixture):
        share = data.weights[index] / sum(data.weights) if data.weights else 1
        limit = data.max_tokens and max(1, math.ceil(data.max_tokens * share))
        yield dataclasses.replace(data, source=source, mixture=(), weights=(), max_tokens=limit)


def _announce(corpus: Corpus) -> Corpus:
    note(
        f"Using {quantity(corpus.train_tokens)} training tokens, of a {corpus.vocab_size:,}-token "
        f"{corpus.tokenizer.kind} tokenizer, that are prepared in {corpus.path}."
    )
    if not all(shard.checked_by for tokens in corpus.sources for shard in tokens.shards):
        warn(
            "this data lacks checksums by block, so damage to it may go unnoticed. To check it once and add them, run "
            f"`gptjax prepare` with --config.data.source={corpus.path} --out={corpus.path}."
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

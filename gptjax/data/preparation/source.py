"""Prepares one source: finds it finished, or tokenizes its files, or takes it as it is if it is prepared."""

import contextlib
import itertools
from typing import NamedTuple

from etils import epath

from gptjax.config.data import DataConfig
from gptjax.config.earlier import first_and_later
from gptjax.data.checksums import digest, write_sealed
from gptjax.data.corpus import Corpus, open_corpus
from gptjax.data.damage import Damage, Origin
from gptjax.data.manifest import FORMAT_VERSION, MANIFEST, read_tokenizer
from gptjax.data.preparation import account, folders, unused
from gptjax.data.preparation.choice import existing_tokenizer
from gptjax.data.preparation.merging import may_keep_whole, merge, summarize
from gptjax.data.preparation.parts import Parts
from gptjax.data.preparation.passages import passages
from gptjax.data.preparation.vocabulary import require_suited, train_tokenizer
from gptjax.data.sources.file import PREPARATION, File
from gptjax.data.sources.readers import Reader, Skip
from gptjax.data.sources.splits import Splits, find_splits
from gptjax.data.sources.token_files import require_made_by
from gptjax.data.tokenizers.kinds import DESCRIPTION, Tokenizer
from gptjax.data.tokenizers.tuning import SIMPLE_NOTE, for_chats, has_own_template
from gptjax.system.console import note, quantity, warn
from gptjax.system.errors import Error, require
from gptjax.system.files import as_path, is_remote

# Raise this whenever the same source and settings would give other tokens, so that no cache serves the old.
_RECIPE_VERSION = 2
_FIRST_KEYS = (
    *("format", "encoding", "text_field", "prompt_field", "csv_quotes", "skip_broken"),
    *("val_fraction", "max_tokens", "max_val_tokens"),
)
_PROBED_FILES = 32


class Job(NamedTuple):
    shard: tuple[int, int]
    verify: bool
    lenient: bool
    workdir: str | None


def prepare_alone(
    splits: Splits | None, data: DataConfig, out: epath.Path | None, job: Job, tokenizer: Tokenizer | None
) -> Corpus:
    """A source that is already prepared has no `splits`."""
    if not splits:
        corpus = open_corpus(data.source, data)
        unused.refuse(data, unused.on_prepared(data, corpus, reading=True, tokenizing=not tokenizer), job.lenient)
        return reuse(corpus, data, out, job, tokenizer)
    files, val_files, _ = splits
    tokenizing, tokenizer = not tokenizer, tokenizer or existing_tokenizer(data)
    unused.refuse(data, unused.on_files(data, files + val_files, not val_files, tokenizing), job.lenient)
    return prepare_files(splits, data, out, job, tokenizer)


def finished(folder: epath.Path, key: str, data: DataConfig, verify: bool) -> Corpus | None:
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


def prepare_files(
    splits: Splits, data: DataConfig, out: epath.Path | None, job: Job, tokenizer: Tokenizer | None
) -> Corpus:
    """Without files to train on, it makes a validation set alone."""
    files, val_files, _ = splits
    require_made_by(files + val_files, tokenizer, data)
    key = key_of(data, [files, val_files], tokenizer)
    folder = out or folders.in_cache(key)
    if corpus := finished(folder, key, data, job.verify):
        return announce(corpus) if files else corpus
    readers = probe(files or val_files, data.source, data)
    if files and val_files:
        readers += probe(val_files, data.val_source or f"the validation split of {data.source}", data)
    if not job.lenient and (doubt := next((reader.doubt for reader in readers if reader.doubt), None)):
        raise Error(doubt)
    chats = any(reader.holds_chats for reader in readers)
    require(
        not chats or all(file.skip or file.format != "tokens" for file in files + val_files),
        f"{data.source} has both chats and token files. Make each a source of its own, in data.mixture.",
    )
    if tokenizer:
        tokenizer = for_chats(tokenizer) if chats else tokenizer
        require_suited(tokenizer, [files, val_files], data)
    read = account.of_files(splits) | account.of_readers(readers)
    tokenizer = begin(folder, key, tokenizer, [files], val_files, data)
    if chats:
        tokenizer = for_chats(tokenizer)
        read["notes"] += [SIMPLE_NOTE] * (not has_own_template(tokenizer))
    # A later share may hold characters from beyond the limit, which the tokenizer lacks.
    shard = (0, 1) if tokenizer.kind == "char" and data.max_tokens else job.shard

    fraction = 0 if val_files else data.val_fraction
    main = Parts(folder / "parts" / "train", files, tokenizer, data, fraction, data.max_tokens, chats)
    val_limit = data.max_val_tokens and data.max_val_tokens + 1
    held_out = Parts(folder / "parts" / "val", val_files, tokenizer, data, 0, val_limit, chats) if val_files else None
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
        enough = manifest["train"]["tokens"] or not files
        require(enough, f"There is too little text to train on in {data.source}. Add more.")
        about = {"tokenizer": tokenizer.fingerprint, **manifest, "settings": unused.recorded(data), "read": read}
        if chats:
            about["chats"] = {"template": tokenizer.chat_template.fingerprint, "day": tokenizer.conventions.chat_day}
        write_sealed(folder / MANIFEST, about, FORMAT_VERSION)
    elif not (folder / MANIFEST).exists():
        note(f"Share {shard[0]}/{shard[1]} is done. The last share to finish completes {folder}.")
        return Corpus(str(folder), tokenizer, "", **summarize(list(main.done.values())))
    folders.drop_parts(folder)
    corpus = open_corpus(folder, data, tokenizer, remade=True)
    return _report(corpus, data) if files else corpus


def _require_unchanged(files: list[File], folder: epath.Path, data: DataConfig, job: Job) -> None:
    """Of files on a disk. A server's are checked as they are read."""
    local = {(file.path, file.stamp) for file in files if not (file.skip or file.records or is_remote(file.path))}
    train, validation, left_out = find_splits(data, job.workdir) if local else ([], [], {})
    now = itertools.chain(train, validation, *left_out.values())
    if changed := local - {(file.path, file.stamp) for file in now}:
        folders.drop_parts(folder)
        raise Error(f"{min(changed)[0]} changed while it was being prepared. Run the command again.")


def key_of(data: DataConfig, sources: list[list[File]], tokenizer: Tokenizer | None, *more: object) -> str:
    """Names a preparation by everything that goes into it."""
    stamps = [[(file.name, file.stamp) for file in files if not file.skip] for files in sources]
    first, later = first_and_later(data)
    later.pop("packing", None)
    settings = [first[key] for key in _FIRST_KEYS] + sorted(later.items()) + ["whole"] * may_keep_whole(data)
    vocabulary = tokenizer.fingerprint if tokenizer else [data.tokenizer, data.vocab_size, data.sample_chars]
    # Text is the same under any template, and the simple one follows from the vocabulary.
    if tokenizer:
        own = has_own_template(tokenizer) and tokenizer.chat_template.fingerprint
        layout = list(filter(None, [own, tokenizer.conventions.prefix_scheme]))
        more = (*more, *layout) if layout and any(_holds_chats(files, data) for files in sources) else more
    return digest(_RECIPE_VERSION, stamps, settings, vocabulary, *more)


def _holds_chats(files: list[File], data: DataConfig) -> bool:
    with contextlib.suppress(Error):  # Preparing meets it again, unless it has been done.
        return any(reader.holds_chats for reader in probe(files, data.source, data))
    return False


def probe(files: list[File], source: str, data: DataConfig) -> list[Reader]:
    """Reads the start of the files, so that no text, or a wrong column or encoding, shows before any long work."""
    local = [file for file in files if not is_remote(file.path) and file.format and not file.records]
    readers = [Reader(file, data) for file in local[:: len(local) // _PROBED_FILES + 1]]
    for reader in readers:
        next(passages(reader), None)
    skipped = set()
    for reader in (Reader(file, data) for file in files):
        for item in passages(reader):
            if not isinstance(item, Skip):
                return [reader, *readers]
            skipped.add(item.reason)
    found = f" All that it holds is {' or '.join(sorted(skipped))}." if skipped else ""
    raise Error(f"There is no text in {source}.{found} Name a file, folder or URL that holds text.")


def begin(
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


def reuse(corpus: Corpus, data: DataConfig, out: epath.Path | None, job: Job, tokenizer: Tokenizer | None) -> Corpus:
    """A source that is already prepared brings its own tokenizer and split, and stays where it is if it can."""
    require(
        tokenizer is None or tokenizer.fingerprint == corpus.tokenizer.fingerprint,
        f"{data.source} was prepared with another tokenizer than the model or the mixture uses. Name its raw "
        "text, or prepare it again with that tokenizer.",
    )
    if tokenizer:
        corpus.with_tokenizer(tokenizer)
    if out is not None and folders.needs_copy(corpus, out):
        return announce(folders.copy(corpus, out, data, job.verify))
    return announce(folders.verify(corpus, data, job.verify and str(out) == corpus.path))


def announce(corpus: Corpus) -> Corpus:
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
    kind = "conversation" if corpus.chats else "document"
    what = f"{corpus.documents:,} {kind}{'s' * (corpus.documents != 1)}" if corpus.documents else "one stream"
    note(
        f"Prepared {what} ({corpus.bytes:,} bytes) in "
        f"{corpus.path}:\n  {corpus.train_tokens:,} training and {corpus.val_tokens:,} validation tokens, "
        f"{corpus.summary()['bytes_per_token']:.2f} bytes per token, vocabulary of {corpus.vocab_size:,}."
    )
    if data.max_tokens and corpus.reaches(data.max_tokens):
        limit = "data.fit_to_run" if data.fit_to_run else "data.max_tokens"
        note(f"  It stopped there because of {limit}; the source may hold more.")
    return corpus

"""Prepares `data.val_sets`: each as a corpus of its own, with the run's tokenizer and nothing to train on."""

import contextlib
import dataclasses
import re
from collections.abc import Iterator

from etils import epath

from gptjax.config.data import READING_KEYS, DataConfig
from gptjax.data.checksums import digest
from gptjax.data.corpus import Corpus, is_sound, open_corpus
from gptjax.data.damage import Origin
from gptjax.data.manifest import read_manifest
from gptjax.data.preparation import folders
from gptjax.data.preparation.mixture import members_of
from gptjax.data.preparation.source import Job, prepare_files
from gptjax.data.sources.file import File
from gptjax.data.sources.listing import is_on_disk
from gptjax.data.sources.splits import Splits, find_splits
from gptjax.system.bucket import reaching
from gptjax.system.console import note, warn
from gptjax.system.errors import Error, Outage, require
from gptjax.system.files import PathLike, as_path, is_remote

FOLDER = "val_sets"


def prepare_val_sets(
    data: DataConfig, corpus: Corpus, home: PathLike | None = None, workdir: PathLike | None = None
) -> dict[str, str]:
    """Where each set's tokens are, by its name: under `home`, or in the cache. `corpus` is the data of `data`."""
    job, found = Job((0, 1), False, False, str(as_path(workdir)) if workdir else None), {}
    for name, source in data.named_val_sets.items():
        with blaming(name), reaching(" or ".join(str(at) for at in (source, home) if str(at).startswith("gs://"))):
            made = _prepare(data, source, corpus, as_path(home) if home else None, job)
            require(made.val_tokens > 1, f"There is too little text to score in {source}. Add more.")
        note(f"The validation set {name} has {made.val_tokens:,} tokens, in {made.path}.")
        found[name] = made.path
    return found


@contextlib.contextmanager
def blaming(name: str) -> Iterator[None]:
    try:
        yield
    except (Error, OSError) as error:
        cause = str(error).replace("data.source", "its source")
        raise (Outage if isinstance(error, Outage) else Error)(f"In data.val_sets, {name}: {cause}") from None


def _prepare(data: DataConfig, source: str, corpus: Corpus, home: epath.Path | None, job: Job) -> Corpus:
    tokenizer, own = corpus.tokenizer, _settings(data, source, corpus)
    label = digest(source, [getattr(own, key) for key in (*READING_KEYS, "max_val_tokens")], tokenizer.fingerprint)
    out = home and home / FOLDER / label
    if folders.is_prepared(source):
        found = open_corpus(source, own)
        require(
            found.tokenizer.fingerprint == tokenizer.fingerprint,
            f"{source} was prepared with another tokenizer than the run's. Name the text that it came from.",
        )
        found.with_tokenizer(tokenizer)
        if not (out and folders.needs_copy(found, out)):
            return found
        return folders.replacing(out, lambda: folders.copy(found, out, own, False))
    try:
        splits = find_splits(own, job.workdir)
    except Error:  # A run on a bucket, or prepared data, may have moved to a machine that lacks the text.
        for kept in filter(None, (out, as_path(corpus.path) / FOLDER / label)):
            if is_sound(kept):
                note(f"{source} cannot be read here, so the tokens that were made of it earlier are scored.")
                return open_corpus(kept, own, tokenizer)
        several = not is_remote(source) and re.search(r",\s*\w+=", source)
        require(not several, f"""There is no {source}. Give several sets as a list: '["a=a.txt", "b=b.txt"]'.""")
        raise
    files = splits.validation or splits.left_out.get("the test split") or splits.train  # As `eval` chooses.
    if seen := _trained_on(files, source, data, job):
        warn(
            f"the run also trains on {seen[0]}{f' and {len(seen) - 1:,} more' * (len(seen) > 1)} of data.val_sets, so "
            "that loss is not of held-out text. To hold it out, move it away from the training source."
        )
    return folders.replacing(out, lambda: prepare_files(Splits([], files, {}), own, out, job, tokenizer))


def _settings(data: DataConfig, source: str, corpus: Corpus) -> DataConfig:
    """A set is read as the training text was, also if that was prepared by an earlier command."""
    with reaching(corpus.path):
        recorded = read_manifest(as_path(corpus.path), Origin(corpus.path)).get("settings", {})
    unset = {k: recorded[k] for k in READING_KEYS if k in recorded and getattr(data, k) == getattr(DataConfig, k)}
    of_training = ("mixture", "weights", "val_source", "val_sets", "val_fraction", "max_tokens", "fit_to_run")
    return dataclasses.replace(data, source=source, **unset, **{key: getattr(DataConfig, key) for key in of_training})


def _trained_on(files: list[File], source: str, data: DataConfig, job: Job) -> list[str]:
    """Unlike `data.val_source`, a set takes nothing out of the training data."""
    trained: set[object] = set()
    for each in members_of(data):
        if each.source == source or is_on_disk(each.source) or each.source.startswith("gs://"):  # Others may download.
            with contextlib.suppress(Error):  # A run with data of its own needs no source.
                if not folders.is_prepared(each.source):
                    trained |= {file.identity for file in find_splits(each, job.workdir).train if not file.skip}
    return [file.path for file in files if not file.skip and file.identity in trained]

"""Finds or prepares a run's data, and says what was read, or for an old run, what would be read otherwise today."""

import contextlib
from collections.abc import Callable
from dataclasses import replace
from importlib import metadata

import jax

from gptjax.config import Config, DataConfig
from gptjax.config.data import READING_RULES
from gptjax.data import Corpus, Tokenizer, explain, is_sound, open_corpus, prepare, prepare_val_sets
from gptjax.data.corpus import digest
from gptjax.data.preparation.changes import changed_reading
from gptjax.data.preparation.folders import is_prepared
from gptjax.data.preparation.vocabulary import TRAINERS
from gptjax.data.sources.listing import is_on_disk
from gptjax.run.trunk import trunk_name
from gptjax.storage.fingerprints import fingerprint
from gptjax.storage.run.workdir import Workdir, is_workdir
from gptjax.system import console, hosts
from gptjax.system.errors import Error, Outage, require
from gptjax.system.files import PathLike, as_path, is_remote

STAGING = ".next-data"


def prepare_for_run(
    config: Config,
    workdir: Workdir,
    stored: Config | None,
    tokenizer: Tokenizer | None,
    trunk: Workdir | None,
    out: str | None,
) -> str:
    """Where the prepared data is. What is not prepared yet goes to `out`, or to the cache."""
    own = workdir.path / "data"
    same = stored is not None and replace(stored.data, val_sets=config.data.val_sets) == config.data
    if same and workdir.read_record()["data"]["in_workdir"] and is_sound(own):
        console.note(f"Using the run's own prepared data, in {own}.")
        return str(own)
    if trunk_name(config):
        return prepare_for_branch(config.data, trunk or workdir, out, workdir.path).path
    if stored and not tokenizer and config.data.tokenizer == stored.data.tokenizer:
        if config.data.tokenizer not in TRAINERS:  # Its file may have changed or gone.
            tokenizer = workdir.read_tokenizer()
        elif config.data.tokenizer in ("bpe", "unigram") and not own.exists():
            trained_with = workdir.read_record()["starts"][0]["versions"]["sentencepiece"]
            if trained_with != metadata.version("sentencepiece"):  # Another version may train other pieces.
                tokenizer = workdir.read_tokenizer()
    corpus = prepare(config.data, out=out, tokenizer=tokenizer, lenient=same, workdir=workdir.path)
    return corpus.path if stored else explain(corpus, config.data).path


def beside_old_data(config: Config, workdir: Workdir, prepare_in: Callable[[str], str]) -> str:
    """For a restart: the old run's data serves if it is the same, and otherwise stays until the new is ready."""
    try:
        return prepare_in(own := str(workdir.path / "data"))
    except Error as error:
        if isinstance(error, Outage) or not is_prepared(own):
            raise
    return prepare_in(str(workdir.path / STAGING / digest(vars(config.data), config.train.init_from)))


def prepare_for_branch(data: DataConfig, trunk: Workdir, out: PathLike | None, workdir: PathLike) -> Corpus:
    """With the trunk's tokenizer. Data that the trunk has prepared is not prepared again while it lasts."""
    record, tokenizer = trunk.read_record(), trunk.read_tokenizer()
    same = replace(trunk.read_config().data, val_sets=data.val_sets) == data
    theirs = trunk.path / "data" if record["data"]["in_workdir"] else as_path(record["data"]["path"])
    if same and (is_remote(theirs) or is_workdir(theirs.parent)) and is_sound(theirs):
        corpus = open_corpus(theirs, data, remade=True)
        if corpus.fingerprint == record["data"]["fingerprint"]:
            console.note(f"Using the trunk's prepared data, in {theirs}.")
            return corpus
    if same and not out and record.get("branch", {}).get("first_data", True) and data.tokenizer in TRAINERS:
        # The cache knows such data by how its tokenizer was trained.
        corpus = prepare(data, lenient=True, workdir=workdir)
        if corpus.tokenizer.fingerprint == tokenizer.fingerprint:
            return corpus
    corpus = prepare(data, out=out, tokenizer=tokenizer, lenient=same, workdir=workdir)
    return corpus if same else explain(corpus, data)


def val_sets_for_run(config: Config, corpus: Corpus, workdir: Workdir, own: bool) -> dict[str, str]:
    """Where each of `data.val_sets` is prepared. Every host calls this."""
    if not config.data.val_sets:
        return {}
    home, on_hosts = (workdir.path, hosts.on_first) if own else (None, hosts.on_each)
    return on_hosts(lambda: prepare_val_sets(config.data, corpus, home, workdir.path))


def needs_own_data(workdir: Workdir) -> bool:
    """A run on a bucket or on many hosts cannot rely on one machine's cache."""
    return is_remote(workdir.path) or jax.process_count() > 1


def tell_of_changes(config: Config, corpus: Corpus, workdir: PathLike) -> None:
    """For a stored run or sweep. No failure of the comparison keeps it from going on."""
    data, folder = config.data, str(as_path(workdir))
    if data.reading_rules == READING_RULES:
        return
    change: str | None = "perhaps read the source otherwise."
    # A run with data of its own needs no source, and listing one can mean a download.
    if not corpus.path.startswith(f"{folder}/data") or all(map(is_on_disk, data.mixture or [data.source])):
        with contextlib.suppress(Error):
            tokenizer = _of_model_today(config) if config.train.init_from else None
            if tokenizer and tokenizer.fingerprint != corpus.tokenizer.fingerprint:
                change = f"give other tokens with the tokenizer of {config.train.init_from}."
            else:
                change = changed_reading(data, folder, tokenizer)
    if change:
        console.note(f"{folder} keeps the data that it began with (data.reading_rules=1). A new run would {change}")
    if data.packing == "stream" and open_corpus(corpus.path, tokenizer=corpus.tokenizer).packing == "whole":
        console.note(
            f"{folder} goes on cutting examples anywhere (data.packing=stream). A new run would keep them whole."
        )


def _of_model_today(config: Config) -> Tokenizer:
    from gptjax.storage.models import open_for_run

    name = str(config.train.init_from)
    require(fingerprint(name, download=False), f"{name} is gone, and a resume does not fetch it.")
    with console.muted():
        return open_for_run(name, replace(config.data, reading_rules=READING_RULES)).tokenizer

"""What `data.tokenizer` names, and how that agrees with a model or prepared data that brings its own tokenizer."""

import copy
import dataclasses
import os
from pathlib import Path

from gptjax.config import Config, DataConfig
from gptjax.data.corpus import Corpus, open_corpus
from gptjax.data.preparation.folders import is_prepared
from gptjax.data.preparation.unused import SHIPPED
from gptjax.data.preparation.vocabulary import TRAINERS
from gptjax.data.tokenizers.kinds import ByteTokenizer, Tokenizer
from gptjax.data.tokenizers.loading import borrow_tokenizer
from gptjax.system.bucket import reaching
from gptjax.system.errors import did_you_mean, require
from gptjax.system.files import as_path, split_checkpoint


def existing_tokenizer(data: DataConfig) -> Tokenizer | None:
    if data.tokenizer in TRAINERS:
        return None
    if data.tokenizer == "byte":
        return ByteTokenizer()
    hint = did_you_mean(data.tokenizer.lower(), [*TRAINERS, "byte"])
    known = not hint or as_path(split_checkpoint(data.tokenizer)[0]).exists()
    require(known, f"data.tokenizer={data.tokenizer!r} is unknown.{hint}")
    path = Path(data.tokenizer)
    endless = os.path.exists(path) and not (path.is_file() or path.is_dir())
    require(not endless, f"data.tokenizer={data.tokenizer} is a pipe or a device. Name a file or a folder.")
    return borrow_tokenizer(data.tokenizer, data)


def prepared_source(data: DataConfig) -> str | None:
    """The first, whose tokenizer a mixture takes."""
    for source in data.mixture or [data.source]:
        with reaching(source):
            if is_prepared(source):
                return source
    return None


def require_tokenizer(config: Config, of_model: Tokenizer | None) -> None:
    """Refuses a `data.tokenizer` that would be passed over. `of_model` is that of `train.init_from`.

    What a shipped config sets was meant for its own source, and counts only if a flag repeats it.
    """
    data, flagged = config.data, "data.tokenizer" in config.overridden
    usual = data.tokenizer in (DataConfig.tokenizer, *SHIPPED["tokenizer"])
    if of_model and (flagged or (data.reading_rules > 1 and not usual)):
        theirs, place, what = of_model, config.train.init_from, "the trained model in train.init_from"
    elif flagged and data.reading_rules > 1 and (place := prepared_source(data)):  # Preparing refuses the others.
        theirs, what = open_corpus(place).tokenizer, f"the prepared data in {place}"
    else:
        return
    if data.tokenizer not in (theirs.kind, place):
        # Data or a run from the first release holds the tokenizer as that read it.
        asked = (existing_tokenizer(dataclasses.replace(data, reading_rules=n)) for n in (data.reading_rules, 1))
        require(
            any(each and each.fingerprint == theirs.fingerprint for each in asked),
            f"data.tokenizer={data.tokenizer} cannot apply to {what}, which has a {theirs.kind} tokenizer of its "
            f"own. Leave {'one of the two out' if of_model else 'it out, or name the raw text'}.",
        )


def naming_tokenizer(config: Config, corpus: Corpus) -> Config:
    """With `data.tokenizer` naming the one in use, so that a new run's stored config is true."""
    data, kind = config.data, corpus.tokenizer.kind
    if data.reading_rules == 1:
        return config
    if config.train.init_from:
        data = dataclasses.replace(data, tokenizer=config.train.init_from)
    elif source := prepared_source(data):
        name = kind if kind in (*TRAINERS, "byte") else f"{as_path(source)}/tokenizer"
        size = corpus.vocab_size if kind in ("bpe", "unigram") else data.vocab_size
        data = dataclasses.replace(data, tokenizer=name, vocab_size=size)
    return dataclasses.replace(config, data=data)


def tokenizer_to_store(data: DataConfig, corpus: Corpus) -> Tokenizer:
    """For a new model: the one that was asked for. Data in a cache may hold its equal, with another chat template."""
    asked = None if data.tokenizer in TRAINERS or prepared_source(data) else existing_tokenizer(data)
    if asked and asked.fingerprint == corpus.tokenizer.fingerprint:
        return corpus.with_tokenizer(asked).tokenizer
    tokenizer = copy.copy(corpus.tokenizer)  # Data that was prepared for a model holds that model's settings.
    tokenizer.conventions = tokenizer.conventions.without_model()
    return corpus.with_tokenizer(tokenizer).tokenizer

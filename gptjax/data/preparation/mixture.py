"""Prepares a mixture: each source on its own, with one tokenizer, and a list of them with their weights."""

import dataclasses
import itertools
import math

from etils import epath

from gptjax.config.data import DataConfig
from gptjax.data.checksums import write_sealed
from gptjax.data.corpus import Corpus, open_corpus
from gptjax.data.manifest import FORMAT_VERSION, MANIFEST
from gptjax.data.preparation import folders, unused
from gptjax.data.preparation.choice import existing_tokenizer
from gptjax.data.preparation.source import Job, announce, begin, finished, key_of, prepare_files, probe, reuse
from gptjax.data.sources.splits import Splits, find_splits
from gptjax.data.sources.token_files import require_made_by
from gptjax.data.tokenizers.kinds import Tokenizer
from gptjax.system.errors import require

_AS_STORED = DataConfig(packing="stream")  # So that no packing shows in a fingerprint.


def prepare_mixture(
    splits: list[Splits | None], data: DataConfig, out: epath.Path | None, job: Job, tokenizer: Tokenizer | None
) -> Corpus:
    """`splits` are those of each source, and None for one that is already prepared."""
    members, is_prepared = members_of(data), [not each for each in splits]
    prepared = {
        index: open_corpus(source, _AS_STORED) for index, source in enumerate(data.mixture) if is_prepared[index]
    }
    require(
        all(len(corpus.sources) == 1 for corpus in prepared.values()),
        "A mixture cannot hold another. List its sources.",
    )
    found = {index: each for index, each in enumerate(splits) if each}
    sources = [each.train for each in found.values()]
    val_files = [file for each in found.values() for file in each.validation]
    for index, corpus in prepared.items():
        tokenizing = not tokenizer and index == min(prepared)
        unused.refuse(data, unused.on_prepared(members[index], corpus, not found, tokenizing), job.lenient)
    if found:
        by_fraction = not all(each.validation for each in found.values())
        files = [*itertools.chain(*sources), *val_files]
        unused.refuse(data, unused.on_files(data, files, by_fraction, not (tokenizer or prepared)), job.lenient)
    lender = max(prepared.values(), key=lambda corpus: bool(corpus.chats), default=None)
    tokenizer = tokenizer or (lender.tokenizer if lender else existing_tokenizer(data))
    order = [corpus.fingerprint for corpus in prepared.values()], is_prepared
    for corpus in prepared.values():
        if tokenizer and corpus.chats and corpus.tokenizer.fingerprint == tokenizer.fingerprint:
            tokenizer = corpus.with_tokenizer(tokenizer).tokenizer
    key = key_of(data, [*sources, val_files], tokenizer, data.weights, order)
    folder = out or folders.in_cache(key)
    if (done := finished(folder, key, data, job.verify)) and out:  # In the cache, a source may have moved.
        return announce(done)
    for index, each in found.items():
        require_made_by(each.train + each.validation, tokenizer, data)
        probe(each.train, members[index].source, data)
    tokenizer = begin(folder, key, tokenizer, sources, val_files, data)
    # In the cache, sources stand on their own, so that other weights need no more tokenizing.
    corpora = [
        reuse(prepared[index], member, out and out / f"source-{index}", job, tokenizer)
        if index in prepared
        else prepare_files(found[index], member, out and out / f"source-{index}", job, tokenizer)
        for index, member in enumerate(members)
    ]
    if not all(corpus.complete for corpus in corpora):
        return Corpus(str(folder), tokenizer, "", 0, 0, 0, {})
    paths = [corpus.path.removeprefix(f"{folder}/") for corpus in corpora]
    about = {"mixture": paths, "weights": data.weights, "tokenizer": tokenizer.fingerprint}
    write_sealed(folder / MANIFEST, about | {"settings": unused.recorded(data)}, FORMAT_VERSION)
    return open_corpus(folder, data, remade=True)


def members_of(data: DataConfig) -> list[DataConfig]:
    """The settings of each source. Without a mixture there is one."""
    require(sum(data.weights) < math.inf, "data.weights are too large to add up. Only their ratios count.")
    members = []
    for index, source in enumerate(data.mixture):
        share = data.weights[index] / sum(data.weights) if data.weights else 1
        limit = data.max_tokens and max(1, math.ceil(data.max_tokens * share))
        members.append(dataclasses.replace(data, source=source, mixture=(), weights=(), max_tokens=limit))
    return members or [data]


def splits_of(data: DataConfig, workdir: str | None) -> list[Splits | None]:
    """Of each source, unless it is already prepared."""
    return [None if folders.is_prepared(each.source) else find_splits(each, workdir) for each in members_of(data)]

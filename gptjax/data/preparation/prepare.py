"""`prepare`: from a data config to a corpus on disk, once."""

import dataclasses
from functools import partial

from etils import epath

from gptjax.config.data import DataConfig
from gptjax.data.corpus import Corpus, open_corpus
from gptjax.data.damage import Damage
from gptjax.data.preparation import account, folders, unused
from gptjax.data.preparation.changes import changed_reading
from gptjax.data.preparation.mixture import prepare_mixture, splits_of
from gptjax.data.preparation.source import Job, prepare_alone
from gptjax.data.tokenizers.kinds import Tokenizer
from gptjax.system.bucket import reaching
from gptjax.system.console import note
from gptjax.system.errors import Error, Outage, require
from gptjax.system.files import PathLike, as_path, cache_dir

_MOST_SHARES = 1_000_000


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
    that is found finished. `lenient` lets a setting without effect or a doubtful field pass, for a run that began so.
    Nothing in `workdir` is data, should a source's folder hold that.
    """
    index, count = shard or (0, 1)
    require(0 <= index < count, f"There is no shard {index}/{count}. Shards count from 0 to N-1.")
    require(count <= _MOST_SHARES, f"The work can be split into at most {_MOST_SHARES:,} shards. Ask for fewer.")
    folder = None if out is None else as_path(out)
    job = Job((index, count), verify and bool(out) and count == 1, lenient, str(as_path(workdir)) if workdir else None)
    places = (str(out), *(data.mixture or [data.source]), str(data.val_source), str(data.tfds_dir))
    try:
        with reaching(" or ".join(place for place in places if place.startswith("gs://"))):
            try:
                corpus = _prepare(data, folder, job, tokenizer)
            except folders.Occupied as refusal:
                corpus = _take_over(data, folder, job, tokenizer, refusal)
    except OSError as error:
        raise Error(
            f"Cannot write the prepared data to {out or cache_dir()} ({error}). Make room, or choose another "
            "place with --out or GPTJAX_CACHE. The same command continues the work."
        ) from None
    unused.refuse(data, unused.on_corpus(data, corpus), lenient)
    return corpus


def _prepare(data: DataConfig, out: epath.Path | None, job: Job, tokenizer: Tokenizer | None) -> Corpus:
    splits = splits_of(data, job.workdir)
    run = partial(prepare_mixture, splits) if data.mixture else partial(prepare_alone, splits[0])
    try:
        corpus = run(data, out, job, tokenizer)
    except Damage as damage:
        if not isinstance(damage, Outage):
            raise
        note(f"{damage.finding} Preparing the data again.")
        corpus = run(data, out, job, tokenizer)
    # The same tokens may come from a source with other files beside them, so what was stored is not enough.
    return dataclasses.replace(corpus, account={"sources": [account.of_files(s) if s else {} for s in splits]})


def _take_over(
    data: DataConfig, out: epath.Path | None, job: Job, tokenizer: Tokenizer | None, refusal: Error
) -> Corpus:
    """A folder that was begun under the first rules serves, if they read the source as today's do."""
    if data.reading_rules == 1:
        raise refusal
    earlier = dataclasses.replace(data, reading_rules=1, packing="stream")
    if change := changed_reading(data, job.workdir, tokenizer):
        raise Error(
            f"{refusal} To train on it as it is, set data.source={out}. If gptjax 0.1.0 prepared it from this "
            f"source: a new preparation would {change}"
        )
    corpus = _prepare(earlier, out, job, tokenizer)
    if not corpus.complete:
        return corpus
    return dataclasses.replace(open_corpus(corpus.path, data, corpus.tokenizer, remade=True), account=corpus.account)

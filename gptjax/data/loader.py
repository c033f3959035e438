"""Batches for training and validation. A training batch depends on the seed and the step alone."""

import collections
import itertools
import math
from collections.abc import Callable, Generator, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

import numpy as np

from gptjax.data.corpus import Corpus
from gptjax.data.examples import Examples
from gptjax.data.packing import Packing, Report
from gptjax.data.shards import UNSCORED, Tokens
from gptjax.data.shuffling import permute, random_keys
from gptjax.data.tokenizers.kinds import Tokenizer
from gptjax.system.errors import require

_PREFETCH = 2
_READ_TOKENS = 1 << 14
_MIXTURE_PERIOD = 1 << 16
_FEW_TOKENS = 1024  # To validate a source on.

Array = Any  # NumPy's as it is loaded, and JAX's inside a step.


class Batch(NamedTuple):
    inputs_BT: Array
    targets_BT: Array
    weights_BT: Array
    """1 where a target is scored, else 0."""
    segments_BT: Array | None
    """With document masks, tokens attend only to those with their own number. Padding has -1."""


class Figures(NamedTuple):
    loss: float
    bits_per_byte: float | None
    tokens: int
    bytes: int
    loss_by_source: list[float | None] | None


def _batch(stored_BT: np.ndarray, corpus: Corpus) -> Batch:
    """From windows of the context's length and one more."""
    ids_BT = (stored_BT & ~UNSCORED).view(np.int32)
    inputs_BT, targets_BT, scored_BT = ids_BT[:, :-1].copy(), ids_BT[:, 1:].copy(), stored_BT[:, 1:] < UNSCORED
    segments_BT, start_id = None, corpus.tokenizer.start_id
    if corpus.document_masks:  # A document's first token is predicted from the start token, or else the end token.
        opens_BT = inputs_BT == corpus.tokenizer.eos_id
        if start_id is not None:
            between_BT = opens_BT & (targets_BT == start_id)
            opens_BT, scored_BT = (opens_BT | (inputs_BT == start_id)) & ~between_BT, scored_BT & ~between_BT
        segments_BT = np.cumsum(opens_BT, axis=1, dtype=np.int32)
    return Batch(inputs_BT, targets_BT, scored_BT.astype(np.float32), segments_BT)


def _whole_batch(packing: Packing, draws_B: np.ndarray, seed: tuple[int, ...], corpus: Corpus) -> Batch:
    inputs_BT, targets_BT, numbers_BT = packing.read(draws_B, seed, corpus.tokenizer)
    weights_BT, segments_BT = (targets_BT < UNSCORED).astype(np.float32), numbers_BT if corpus.document_masks else None
    return Batch(
        (inputs_BT & ~UNSCORED).view(np.int32), (targets_BT & ~UNSCORED).view(np.int32), weights_BT, segments_BT
    )


def _require_streams(corpus: Corpus, context_length: int) -> None:
    """A split that is kept whole need not fill a window."""
    needed = context_length + 1
    train = min((len(split) for split in corpus.sources if not isinstance(split, Examples)), default=needed)
    val = needed if any(isinstance(split, Examples) for split in corpus.validations) else corpus.val_tokens
    fraction = math.ceil(1000 * (needed + 1) / (corpus.train_tokens + val)) / 1000
    more_val = f"raise data.val_fraction to {fraction:g} or more" if fraction < 0.5 else "use more text"
    more_val = "give it more text" if corpus.validates_apart else more_val
    for name, tokens, fix in (("training", train, "use more text"), ("validation", val, more_val)):
        shorter = f"Set model.context_length to at most {tokens - 1}, or {fix}" if tokens > 1 else fix.capitalize()
        require(tokens >= needed, f"The {name} split has {tokens:,} tokens; a window needs {needed:,}. {shorter}.")


class TrainLoader:
    """Windows, or rows of whole examples, in a shuffled order, each once an epoch, from each source by its weight."""

    def __init__(self, corpus: Corpus, *, context_length: int, batch_size: int, seed: int) -> None:
        corpus.require_complete()
        _require_streams(corpus, context_length)
        report = Report.of(corpus, context_length)
        report.require_enough()
        self.notes, self.warnings, self._packings = report.notes, report.warnings, report.train
        self.corpus, self.context_length, self.batch_size, self.seed = corpus, context_length, batch_size, seed
        # Sources take turns in a repeating pattern, in which each is spread evenly.
        period = _MIXTURE_PERIOD if len(corpus.sources) > 1 else 1
        self._turns = [max(1, round(weight * period)) for weight in corpus.weights]
        order = np.concatenate([(np.arange(turns) + 0.5) / turns for turns in self._turns]).argsort(kind="stable")
        self._source_of = np.repeat(np.arange(len(self._turns)), self._turns)[order]
        self._turn_of = np.concatenate([np.arange(turns) for turns in self._turns])[order]

    def batch(self, step: int, rows: np.ndarray | None = None) -> Batch:
        """The batch of a step, counting from 1, or just the given rows of it."""
        rows = np.arange(self.batch_size) if rows is None else np.asarray(rows, np.int64)
        sources_B, draws_B = self._draws(step, rows)
        stored_BT, packed = np.empty((len(rows), self.context_length + 1), np.uint32), []
        for source, tokens in enumerate(self.corpus.sources):
            draws = draws_B[mine := sources_B == source]
            if source in self._packings:
                packed.append((mine, _whole_batch(self._packings[source], draws, (self.seed, source), self.corpus)))
            else:
                stored_BT[mine] = tokens.read(self._starts(source, draws), self.context_length + 1)
        batch = _batch(stored_BT, self.corpus)
        for mine, own in packed:
            for field, values in zip(batch, own, strict=True):
                if field is not None:
                    field[mine] = values
        return batch

    def origin(self, step: int, row: int) -> tuple[int, list[tuple[int, int]]]:
        """The row's source, and the start and length in its training tokens of the window, or of each example."""
        sources_1, draws_1 = self._draws(step, np.array([row], np.int64))
        if (source := int(sources_1[0])) in self._packings:
            _, starts_N, lengths_N = self._packings[source].deal(draws_1, (self.seed, source))
            return source, list(zip(starts_N.tolist(), lengths_N.tolist(), strict=True))
        return source, [(self._starts(source, draws_1).item(), self.context_length + 1)]

    def _draws(self, step: int, rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The source of each row, and how many rows that source has given before it."""
        cycles_B, slots_B = np.divmod((step - 1) * self.batch_size + rows, len(self._source_of))
        sources_B = self._source_of[slots_B]
        return sources_B, cycles_B * np.array(self._turns)[sources_B] + self._turn_of[slots_B]

    def _windows(self, source: int) -> tuple[int, int]:
        """Windows in the first epoch, and in each later one, which leaves room to shift them."""
        tokens, length = len(self.corpus.sources[source]), self.context_length
        return (tokens - 1) // length, max(1, tokens // length - 1)

    def _starts(self, source: int, draws: np.ndarray) -> np.ndarray:
        """Where a source's n-th window begins, for each n in `draws`."""
        first, later = self._windows(source)
        epochs = np.where(draws < first, 0, 1 + (draws - first) // later)
        places = np.where(draws < first, draws, (draws - first) % later)
        shifts = len(self.corpus.sources[source]) - later * self.context_length
        starts = np.empty_like(draws)
        for epoch in set(epochs.tolist()):
            keys, chosen = random_keys(self.seed, source, epoch), epochs == epoch
            windows = permute(places[chosen], later if epoch else first, keys)
            starts[chosen] = windows * self.context_length + (int(keys[-1]) % shifts if epoch else 0)
        return starts

    def batches(self, first_step: int, rows: np.ndarray | None = None) -> Generator[Batch, None, None]:
        """The batches from `first_step` on, read ahead by a thread that stops when this is closed."""
        pool = ThreadPoolExecutor(1, thread_name_prefix="gptjax-loader")
        rows = np.arange(self.batch_size) if rows is None else np.asarray(rows, np.int64)
        # Small batches are read several steps at a time, as one batch whose rows run on into the next steps.
        steps = max(1, _READ_TOKENS // (self.batch_size * self.context_length))
        run_on = (np.arange(steps)[:, None] * self.batch_size + rows).ravel()
        requests = (pool.submit(self.batch, step, run_on) for step in itertools.count(first_step, steps))
        try:
            pending = collections.deque(itertools.islice(requests, _PREFETCH))
            for request in requests:
                pending.append(request)
                joined = pending.popleft().result()
                for step in range(steps):
                    own = slice(step * len(rows), (step + 1) * len(rows))
                    yield Batch._make(None if field is None else field[own] for field in joined)
        finally:
            pool.shutdown(cancel_futures=True)

    def epochs(self, steps: int) -> float:
        """How many times so many steps go through the source that they repeat most."""
        shares = [turns / len(self._source_of) for turns in self._turns]
        rows = [self._packings[i].rows if i in self._packings else self._windows(i)[0] for i in range(len(shares))]
        return max(steps * self.batch_size * share / count for share, count in zip(shares, rows, strict=True))


class _Windows:
    """Of one validation split: all of it if it has at most `max_tokens` targets, else a spread."""

    def __init__(self, corpus: Corpus, split: Tokens, length: int, stride: int, max_tokens: int) -> None:
        self._corpus, self._split, self._length, self._overlap = corpus, split, length, length - stride
        self.size, targets = len(split) - 1, max(0, len(split) - 1)
        count = max(1, (max_tokens - self._overlap) // stride)
        self.whole = targets <= max(max_tokens, length)
        if self.whole:
            self._starts = np.arange(0, max(1, targets - self._overlap), stride)
        else:
            self._starts = np.arange(count) * ((targets - self._overlap) // stride) // count * stride
        self.tokens = targets if self.whole else count * stride + self._overlap
        starts_unscored = corpus.document_masks and corpus.tokenizer.start_id is not None
        if starts_unscored or any(shard.dtype.itemsize == 4 for shard in split.shards):  # It may hold prompts.
            self.tokens = sum(int(np.count_nonzero(batch.weights_BT)) for batch in self.batches(256))

    def batches(self, batch_size: int, rows: np.ndarray | None = None) -> Iterator[Batch]:
        starts = np.append(self._starts, [len(self._split)] * (-len(self._starts) % batch_size))
        for starts_B in starts.astype(np.int64).reshape(-1, batch_size):
            chosen_B = starts_B if rows is None else starts_B[rows]
            stored_BT = self._split.read(chosen_B, self._length + 1)
            stored_BT[chosen_B > 0, : self._overlap + 1] |= UNSCORED  # They are the window before's.
            yield _batch(stored_BT, self._corpus)


class _Rows:
    """Of one validation split that is kept whole: all of it if it has at most `max_tokens` tokens, else a sample."""

    def __init__(self, corpus: Corpus, split: Examples, length: int, max_tokens: int) -> None:
        self._corpus, self._packing = corpus, Packing(split, length)
        self.size = self._packing.tokens
        self._count = self._packing.rows if self.size <= max_tokens else max(1, max_tokens // length)
        self.whole = self._count == self._packing.rows
        self.tokens = sum(int(np.count_nonzero(batch.weights_BT)) for batch in self.batches(256))

    def batches(self, batch_size: int, rows: np.ndarray | None = None) -> Iterator[Batch]:
        draws = np.append(np.arange(self._count), np.full(-self._count % batch_size, -1))
        for draws_B in draws.reshape(-1, batch_size):
            yield _whole_batch(self._packing, draws_B if rows is None else draws_B[rows], (), self._corpus)


class ValidationSet:
    """Fixed windows with up to `max_tokens` targets, which a mixture's sources share equally, and their figures.

    A `stride` below `context_length` makes the windows of a stream overlap.
    """

    def __init__(self, corpus: Corpus, *, context_length: int, max_tokens: int, stride: int | None = None) -> None:
        corpus.require_complete()
        self.corpus, self.context_length = corpus, context_length
        splits = corpus.validations or (corpus.validation,)
        names = [tuple(shard.digest for shard in split.shards) for split in splits]  # Sources may share a split.
        distinct = sorted(dict(zip(names, splits, strict=True)).items(), key=lambda item: len(item[1]))
        parts: dict[tuple[str, ...], _Windows | _Rows] = {}
        for index, (name, split) in enumerate(distinct):  # What a small split leaves goes to the larger ones.
            share = max_tokens // (len(distinct) - index)
            if isinstance(split, Examples):
                parts[name] = _Rows(corpus, split, context_length, share)
            else:
                parts[name] = _Windows(corpus, split, context_length, stride or context_length, share)
            max_tokens -= min(share, parts[name].size)
        self._by_source, self._parts = [parts[name] for name in names], [p for p in parts.values() if p.tokens]
        self.whole = all(part.whole for part in parts.values())
        self.tokens = sum(part.tokens for part in self._parts)
        require(self.tokens, "The validation windows hold only prompts. Raise train.eval_tokens.")

    @property
    def mixed(self) -> bool:
        """Whether its sources have different splits."""
        return len(set(self._by_source)) > 1

    def batches(self, batch_size: int, rows: np.ndarray | None = None) -> Iterator[Batch]:
        """Batches of one shape, or the given rows of each. Rows of weight 0 fill up each split's last."""
        return (batch for part in self._parts for batch in part.batches(batch_size, rows))

    @property
    def remedy(self) -> str:
        """For too little text."""
        return "More validation text helps." if self.corpus.validates_apart else "A higher data.val_fraction helps."

    def doubts(self) -> list[str]:
        """A sentence for each source of a mixture that has little validation text."""
        return [
            f"Source {index} of the mixture has {weight:.0%} of the weight, but {part.tokens:,} tokens to validate on"
            f"{'' if part.tokens else ', so the loss leaves it out'}. {self.remedy}"
            for index, (weight, part) in enumerate(zip(self.corpus.weights, self._by_source, strict=True))
            if self.mixed and part.tokens < (_FEW_TOKENS if part.whole else 1)
        ]

    def score(
        self, sums: Callable[[Iterator[Batch]], np.ndarray], batch_size: int, rows: np.ndarray | None = None
    ) -> Figures:
        """`sums` gives the nats, tokens and bytes of some batches. Each source counts by its weight."""
        found = {part: sums(part.batches(batch_size, rows)) for part in self._parts}
        means = {part: total / total[1] for part, total in found.items() if total[1]}
        weighted = (w * means[p] for w, p in zip(self.corpus.weights, self._by_source, strict=True) if p in means)
        nats, weight, size = sum(weighted, np.zeros(3)).tolist()
        _, tokens, total_size = np.sum(list(found.values()), axis=0).tolist()
        by_source = [float(means[part][0]) if part in means else None for part in self._by_source]
        bits = bits_per_byte(self.corpus.tokenizer, nats, size)
        return Figures(nats / (weight or 1), bits, round(tokens), round(total_size), by_source if self.mixed else None)


def bits_per_byte(tokenizer: Tokenizer, nats: float, size: float) -> float | None:
    """None for a lossy tokenizer, whose nats do not pay for all of the text."""
    return nats / size / math.log(2) if size and tokenizer.lossless else None

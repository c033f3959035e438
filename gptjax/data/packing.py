"""Packs examples whole into rows, and says how that went.

Which lengths share a row is settled once, from how many examples have each length. An epoch deals the examples of each
length into those places anew, and shuffles the rows. So every epoch has as many rows, and any row is found at once.
"""

import bisect
import functools
import itertools
from collections.abc import Sequence
from typing import Self

import numpy as np

from gptjax.data.corpus import Corpus
from gptjax.data.examples import Examples
from gptjax.data.shards import UNSCORED, Tokens
from gptjax.data.shuffling import permute, random_keys
from gptjax.data.tokenizers.kinds import Tokenizer
from gptjax.system.errors import require

LEAST_SHARE = 0.1  # Of the training examples must fit.


def _patterns(counts: list[int], window: int) -> list[tuple[int, tuple[int, ...], int]]:
    """Best fit, the longest first, for `counts[length]` examples. Rows that are alike are filled as one.

    Gives the room that each kind of row has left, the lengths in it, and how many such rows there are.
    """
    found: list[tuple[int, tuple[int, ...], int]] = []
    for length, left in reversed(list(enumerate(counts))):
        while left:
            tightest = bisect.bisect_left(found, (length,))
            room, lengths, rows = found.pop(tightest) if tightest < len(found) else (window, (), left)
            each = min(room // length, left)
            filled = min(rows, left // each)
            bisect.insort(found, (room - each * length, lengths + (length,) * each, filled))
            if lengths and filled < rows:
                bisect.insort(found, (room, lengths, rows - filled))
            left -= each * filled
    return found


class Packing:
    """The examples of a split that fit a window, in `rows` rows. An example takes as many places as it has tokens."""

    def __init__(self, examples: Examples, window: int) -> None:
        self._split, self.window, lengths = examples, window, examples.lengths
        self._counts = np.bincount(lengths[(lengths > 0) & (lengths <= window)], minlength=1)
        self.examples, self.tokens = int(self._counts.sum()), int(self._counts @ np.arange(len(self._counts)))
        self.too_long, self.pieces = lengths[lengths > window], int(np.count_nonzero(lengths < 0))

        patterns = _patterns(self._counts.tolist(), window)
        rows_P = np.array([rows for _, _, rows in patterns], np.int64)
        self._first_row_P, self.rows = rows_P.cumsum() - rows_P, int(rows_P.sum())
        # A slot is one example's place in a pattern. Its rows take a run of the examples, once those are by length.
        self._slots_P = np.array([len(lengths) for _, lengths, _ in patterns], np.int64)
        self._first_slot_P = self._slots_P.cumsum() - self._slots_P
        self._length_S = np.fromiter(itertools.chain.from_iterable(lengths for _, lengths, _ in patterns), np.int64)
        by_length, rows_S = self._length_S.argsort(kind="stable"), rows_P.repeat(self._slots_P)
        self._run_S = np.empty_like(rows_S)
        self._run_S[by_length] = rows_S[by_length].cumsum() - rows_S[by_length]
        self._shorter = self._counts.cumsum() - self._counts

    @functools.cached_property
    def _starts(self) -> np.ndarray:
        """Where each example that fits begins, by length."""
        lengths, beyond = self._split.lengths, len(self._counts)
        fitting = np.where(lengths > 0, lengths.clip(max=beyond), beyond).astype(np.min_scalar_type(beyond))
        order = fitting.argsort(kind="stable")[: self.examples]
        starts = abs(lengths).cumsum(dtype=np.int64)[order]
        starts -= lengths[order]
        return starts

    def deal(self, draws_B: np.ndarray, seed: tuple[int, ...]) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """The row, the start and the length of each example in these draws, from left to right."""
        epochs_B, places_B = np.divmod(draws_B, self.rows)
        epochs, which_B = np.unique(epochs_B, return_inverse=True)
        keys_KB = np.stack([random_keys(*seed, epoch) for epoch in epochs], axis=1)[:, which_B]
        rows_B = permute(places_B, np.full_like(places_B, self.rows), keys_KB)
        patterns_B = self._first_row_P.searchsorted(rows_B, "right") - 1
        slots_B = self._slots_P[patterns_B]

        row_N = np.arange(len(draws_B)).repeat(slots_B)
        patterns_N = patterns_B[row_N]
        # Any of a row's examples may come first, so that where one stands says nothing of its length.
        turns_B = places_B + (keys_KB[-1] >> 32).astype(np.int64) - (slots_B.cumsum() - slots_B)
        slots_N = self._first_slot_P[patterns_N] + (np.arange(len(row_N)) + turns_B[row_N]) % slots_B[row_N]
        lengths_N = self._length_S[slots_N]
        ranks_N = self._run_S[slots_N] + rows_B[row_N] - self._first_row_P[patterns_N] - self._shorter[lengths_N]
        keys_KN = keys_KB[:, row_N] * (2 * lengths_N + 1).astype(np.uint64)  # Each length has its own order.
        chosen_N = self._shorter[lengths_N] + permute(ranks_N, self._counts[lengths_N], keys_KN)
        return row_N, self._starts[chosen_N], lengths_N

    def read(
        self, draws_B: np.ndarray, seed: tuple[int, ...], tokenizer: Tokenizer
    ) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """The inputs, the targets and the examples' numbers of the n-th row, counting on through the epochs.

        Tokens are as stored. Padding has the number -1, and a negative draw gives a row of it.
        """
        shape, taken_B = (len(draws_B), self.window), np.flatnonzero(draws_B >= 0)
        stored_BT, numbers_BT = np.full(shape, UNSCORED, np.uint32), np.full(shape, -1, np.int32)
        if len(taken_B):
            row_N, starts_N, lengths_N = self.deal(draws_B[taken_B], seed)
            places, before = [], -1
            for row, length in zip(taken_B[row_N].tolist(), lengths_N.tolist(), strict=True):
                if row != before:
                    before, column, number = row, 0, 0
                places.append(stored_BT[row, column : column + length])
                numbers_BT[row, column : column + length] = number
                column, number = column + length, number + 1
            self._split.fill(starts_N, places)
        return *_shifted(stored_BT, numbers_BT, tokenizer), numbers_BT


def _shifted(stored_BT: np.ndarray, numbers_BT: np.ndarray, tokenizer: Tokenizer) -> tuple[np.ndarray, np.ndarray]:
    """Inputs and targets, as the model meets each example alone.

    One that begins with a prompt or the start token is read as it is. A first token that is to be scored is
    predicted from the start or end token, which moves its example's inputs one place on.
    """
    opens_BT = np.diff(numbers_BT, axis=1, prepend=-2) != 0
    following_BT = np.roll(stored_BT, -1, axis=1)
    following_BT[np.roll(opens_BT, -1, axis=1)] |= UNSCORED
    opening = tokenizer.eos_id if tokenizer.start_id is None else tokenizer.start_id
    if opening is None:
        return stored_BT, following_BT
    firsts_N = stored_BT[opens_BT]
    led_BT = ((firsts_N < UNSCORED) & (firsts_N != opening))[opens_BT.cumsum() - 1].reshape(opens_BT.shape)
    preceding_BT = np.where(opens_BT, np.uint32(opening), np.roll(stored_BT, 1, axis=1))
    return np.where(led_BT, preceding_BT, stored_BT), np.where(led_BT, stored_BT, following_BT)


def stream_flags(masked_chats: bool) -> str:
    """Those that have examples cut anywhere. Chats can then have no document masks."""
    return "--config.data.packing=stream" + " --config.data.document_masks=false" * masked_chats


class Report:
    """How training and validation splits pack into a window. `train` has those that are kept whole, by their index."""

    def __init__(
        self, sources: Sequence[Tokens], validations: Sequence[Tokens], window: int, masked_chats: bool = False
    ) -> None:
        self._window, self._sources, self._stream = window, len(sources), stream_flags(masked_chats)
        self.train = {i: Packing(split, window) for i, split in enumerate(sources) if isinstance(split, Examples)}
        distinct = {tuple(shard.digest for shard in split.shards): split for split in validations}.values()
        self._val = [Packing(split, window) for split in distinct if isinstance(split, Examples)]
        self._streams_validate = any(len(split) for split in distinct if not isinstance(split, Examples))

    @classmethod
    def of(cls, corpus: Corpus, window: int) -> Self:
        return cls(corpus.sources, corpus.validations, window, bool(corpus.chats and corpus.document_masks))

    def notes(self) -> list[str]:
        return [
            f"{packing.examples:,} training examples{self._of(index)} are packed whole into {packing.rows:,} rows of "
            f"{self._window:,} tokens, of which {1 - packing.tokens / packing.rows / self._window:.1%} is padding."
            for index, packing in self.train.items()
            if packing.rows
        ]

    def warnings(self) -> list[str]:
        found, every = [], [*self.train.values(), *self._val]
        splits = {"training": self.train.values(), "validation": self._val}
        shares = [f"{_too_long(*each)} {name}" for name, each in splits.items() if any(len(p.too_long) for p in each)]
        if shares:
            found.append(
                f"{' and '.join(shares)} examples are longer than the window of {self._window:,} tokens, and are "
                f"left out. {self._fix()}"
            )
        if pieces := sum(packing.pieces for packing in every):
            found.append(
                f"{pieces:,} piece{'s' * (pieces > 1)} of text {'are' if pieces > 1 else 'is'} left out, of examples "
                "that were parted when the data was prepared: at a split's edge, or for having a million characters."
            )
        return found

    def require_enough(self) -> None:
        for index, packing in self.train.items():
            require(
                packing.examples >= LEAST_SHARE * len(packing.too_long) / (1 - LEAST_SHARE),
                f"{_too_long(packing)} training examples{self._of(index)} are longer than the window of "
                f"{self._window:,} tokens, which leaves too few to train on. {self._fix()}",
            )
            require(
                packing.examples,
                f"The training split{self._of(index)} holds no whole example. Use more text, or set {self._stream}.",
            )
        if self._val and not self._streams_validate:
            fix = self._fix() if any(len(p.too_long) for p in self._val) else ""
            require(
                any(packing.examples for packing in self._val),
                f"The validation split holds no whole example that fits the window of {self._window:,} tokens. "
                f"{fix or 'Raise data.val_fraction, or give its own files more examples.'}",
            )

    def _of(self, index: int) -> str:
        return f" of source {index}" * (self._sources > 1)

    def _fix(self) -> str:
        every = [*self.train.values(), *self._val]
        too_long = np.sort(np.concatenate([packing.too_long for packing in every]))[::-1]
        longest = int(too_long[:1].sum())
        spared = (len(too_long) + sum(packing.examples for packing in every)) // 100
        most = too_long[spared] if spared < len(too_long) else longest  # A few may be far longer than the rest.
        nearly = f" (one of {most:,} holds 99%)" if most < longest / 2 else ""
        flags = (
            f": set --config.train.sequence_length={longest}. If the model's context is shorter, add "
            f"--config.model.context_length={longest}, unless its positions are learned and already trained. With "
            f"{self._stream}, they are cut instead"
        )
        return f"A window of {longest:,} holds them all{nearly}{flags if self._sources else ''}."


def _too_long(*packings: Packing) -> str:
    count = sum(len(packing.too_long) for packing in packings)
    return f"{count:,} of {count + sum(packing.examples for packing in packings):,}"


def describe(corpus: Corpus, window: int) -> tuple[list[str], list[str]]:
    """Notes on how the examples are packed, and warnings of those that are left out."""
    report = Report.of(corpus, window)
    return report.notes(), report.warnings()

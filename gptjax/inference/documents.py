"""Reads a source that is not prepared as documents of token ids, for evaluation."""

import collections
import functools
import itertools
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from gptjax.config import DataConfig
from gptjax.data import Tokenizer
from gptjax.data.preparation import unused
from gptjax.data.preparation.passages import documents, rendered
from gptjax.data.sources import token_files
from gptjax.data.sources.chats import Chat
from gptjax.data.sources.listing import find_files
from gptjax.data.sources.readers import Reader, Skip
from gptjax.data.sources.splits import divide
from gptjax.data.sources.tfds import tfds_validation
from gptjax.data.tokenizers.tuning import SIMPLE_NOTE, encode_scored, for_chats
from gptjax.system.errors import require


class Encoded(NamedTuple):
    pieces: Iterable[np.ndarray]
    prompt: Sequence[int] = ()
    opened: bool = False
    """Whether the prompt has all that comes before the text, as a chat's has."""


class Documents:
    """Without start and end tokens. Finish each before asking for the next."""

    def __init__(self, tokenizer: Tokenizer, data: DataConfig, window: int) -> None:
        self._tokenizer, self._data, self._window = tokenizer, data, window
        self._skipped: collections.Counter[str] = collections.Counter()
        self._lengths: dict[str, list[int]] = {"pairs": [], "conversations": []}
        self._first: Reader | None = None
        self._notes = ["Of prompts and answers, only the answers are scored."] * data.has_prompts
        own_split = tfds_validation(data, "test")
        found = find_files(own_split or data.source, data)
        splits = divide(found, data)
        self._files = files = splits.validation or splits.left_out.get("the test split") or found
        token_files.require_made_by(found, tokenizer, data)
        if own_split or files is not found:
            scored = own_split or files[0].path + f" and {len(files) - 1:,} more" * (len(files) > 1)
            self._notes.append(f"{data.source} has splits, so only {scored} is scored. To score others, name them.")
        unused.refuse(data, unused.on_reading(data, files), lenient=False)

    def __iter__(self) -> Iterator[Encoded]:
        tokenizer = self._tokenizer
        for file in self._files:
            reader = Reader(file, self._data)
            if file.format == "tokens":
                yield from _between_ends((ids for ids in reader if isinstance(ids, np.ndarray)), tokenizer, file.path)
                continue
            for document in documents(reader, self._skipped):
                self._first = self._first or reader
                if isinstance(document, Chat):
                    yield from self._replies(document)
                    continue
                pieces, prompt = document
                if prompt:
                    answer, before = tokenizer.encode_batch(["".join(pieces)], [prompt]), tokenizer.encode(prompt)
                    self._lengths["pairs"].append(len(before) + len(answer[0]))
                    yield Encoded(answer, before)
                else:
                    yield Encoded(tokenizer.encode_pieces(pieces))

    @functools.cached_property
    def _for_chats(self) -> Tokenizer:
        self._notes += [SIMPLE_NOTE] * (not self._tokenizer.conventions.chat_template)
        return for_chats(self._tokenizer)

    def _replies(self, chat: Chat) -> Iterator[Encoded]:
        """Each is an answer to all that comes before it."""
        if isinstance(written := rendered(chat, self._for_chats, self._data), Skip):
            self._skipped[written.reason] += 1
            return
        [(ids, scored)] = encode_scored(self._for_chats, [written])
        self._lengths["conversations"].append(len(ids))
        for start, stop in np.flatnonzero(np.diff(scored, prepend=False, append=False)).reshape(-1, 2):
            yield Encoded([ids[start:stop]], ids[:start].tolist(), opened=True)

    def notes(self) -> list[str]:
        """Of what has been read so far."""
        notes = self._notes + (self._first.notes if self._first else [])
        if self._first and (fields := self._first.fields) and fields.left_out and not self._data.text_field:
            notes.append(f"The field {fields.text!r} is scored. To score another, name it in text_field.")
        notes += [f"Skipped {count:,} as {reason}." for reason, count in self._skipped.items()]
        for kind, lengths in self._lengths.items():
            if long := [length for length in lengths if length > self._window]:
                notes.append(
                    f"{len(long):,} of {len(lengths):,} {kind} are longer than the window of {self._window:,} tokens, "
                    f"so their answers do not see all of their prompts. The longest has {max(long):,}."
                )
        return notes


def _between_ends(arrays: Iterable[np.ndarray], tokenizer: Tokenizer, path: str) -> Iterator[Encoded]:
    marks = [token for token in (tokenizer.eos_id, tokenizer.start_id) if token is not None]

    def runs() -> Iterator[tuple[int, np.ndarray]]:
        document = 0
        for ids in arrays:
            require(
                ids.max() < tokenizer.vocab_size,
                f"{path} holds the id {ids.max()}, but the model's tokenizer has {tokenizer.vocab_size:,} tokens. "
                "Name the text that it was made from.",
            )
            for index, run in enumerate(np.split(ids, np.flatnonzero(np.isin(ids, marks)))):
                document += index > 0
                yield document, run[index > 0 :]

    for _, group in itertools.groupby(runs(), lambda run: run[0]):
        yield Encoded(ids for _, ids in group)

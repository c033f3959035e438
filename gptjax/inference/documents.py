"""Reads a source that is not prepared as documents of token ids, for evaluation."""

import itertools
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from gptjax.config import DataConfig
from gptjax.data import Tokenizer
from gptjax.data.preparation import unused
from gptjax.data.preparation.passages import documents
from gptjax.data.sources import token_files
from gptjax.data.sources.listing import find_files
from gptjax.data.sources.readers import Reader
from gptjax.data.sources.splits import divide
from gptjax.system.errors import require


class Encoded(NamedTuple):
    pieces: Iterable[np.ndarray]
    prompt: Sequence[int] = ()


def encoded_documents(tokenizer: Tokenizer, data: DataConfig, notes: list[str]) -> Iterator[Encoded]:
    """Without start and end tokens. Finish each before asking for the next. It adds what it learns to `notes`."""
    found = find_files(data.source, data)
    splits = divide(found, data)
    files = splits.validation or splits.left_out.get("the test split") or found
    token_files.require_made_by(found, tokenizer, data)
    if files is not found:
        more = f" and {len(files) - 1:,} more" * (len(files) > 1)
        notes.append(f"{data.source} has splits, so only {files[0].path}{more} is scored. To score others, name them.")
    unused.refuse(data, unused.on_reading(data, files), lenient=False)
    before = len(notes)
    for file in files:
        reader = Reader(file, data)
        if file.format == "tokens":
            yield from _between_ends((ids for ids in reader if isinstance(ids, np.ndarray)), tokenizer, file.path)
            continue
        for pieces, prompt in documents(reader):
            if len(notes) == before:  # One file's are enough.
                notes += reader.notes
            if prompt:
                yield Encoded(tokenizer.encode_batch(["".join(pieces)], [prompt]), tokenizer.encode(prompt))
            else:
                yield Encoded(tokenizer.encode_pieces(pieces))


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

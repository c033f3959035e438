"""Reads the token files of nanoGPT and llm.c, and checks what little they show of the tokenizer that made them."""

import os
from collections.abc import Iterator
from typing import Any, Protocol

import numpy as np

from gptjax.config.data import DataConfig
from gptjax.data.sources.choosing import flags
from gptjax.data.sources.decoding import READ_CHARS
from gptjax.data.sources.file import File
from gptjax.system.bucket import reaching
from gptjax.system.errors import Error, require

_LLMC_DTYPES = {20240520: "uint16", 20240801: "uint32"}  # By the magic number that opens its 1,024-byte header.
_CHARACTERS = "meta.pkl"  # Where nanoGPT keeps a vocabulary of characters. Loading a pickle would run its code.


class Vocabulary(Protocol):
    """What counts here of a tokenizer, whose package imports this one."""

    kind: str

    @property
    def vocab_size(self) -> int: ...


def read_ids(file: File, stream: Any, data: DataConfig) -> Iterator[np.ndarray]:
    """llm.c's files open with a header. nanoGPT's are bare ids."""
    require(not file.named_compressed, f"{file.path} is compressed. Unpack token files first.")
    head = stream.peek(8192)[:8192]
    magic, _, count = np.frombuffer(head[:12].ljust(12, b"\0"), "<i4").tolist()
    name = _LLMC_DTYPES.get(magic) or data.token_dtype or "uint16"
    dtype = np.dtype(name).newbyteorder("<")
    whole = file.size % dtype.itemsize == 0
    if magic in _LLMC_DTYPES:
        require(data.token_dtype in (None, name), f"The header of {file.path} says {name}. Leave data.token_dtype out.")
        whole = file.size == len(stream.read(1024)) + count * dtype.itemsize
    elif data.reading_rules > 1:
        _require_width(file, head, data)
    require(whole, f"{file.path} is cut short, or is no token file of nanoGPT or llm.c. Copy it again.")
    while content := stream.read(READ_CHARS * dtype.itemsize):
        yield np.frombuffer(content, dtype)


def _require_width(file: File, head: bytes, data: DataConfig) -> None:
    """Read as 16-bit, every second half of 32-bit ids is 0, or nearly so in a vocabulary that is very large."""
    low, high = np.frombuffer(head, "<u2", len(head) // 4 * 2).reshape(-1, 2).max(axis=0, initial=0).tolist()
    even, odd = np.frombuffer(head, "<u4", len(head) // 8 * 2).reshape(-1, 2).max(axis=0, initial=0).tolist()
    require(
        not even or odd or len(head) < 256,
        f"{file.path} seems to hold 64-bit ids. Save them as uint16 or uint32, with NumPy's astype and tofile.",
    )
    if data.token_dtype is None and low and high <= low >> 12 and file.size % 4 == 0:
        raise Error(
            f"{file.path} seems to hold 32-bit ids: read as 16-bit, every other one is at most {high}.\n"
            f"If so, add: {flags(token_dtype='uint32')}\nIf not, add: {flags(token_dtype='uint16')}"
        )
    require(
        data.token_dtype != "uint32" or high < 16,
        f"As 32-bit ids, {file.path} holds some above a million. If they are 16-bit, leave data.token_dtype out.",
    )


def require_made_by(files: list[File], tokenizer: Vocabulary | None, data: DataConfig) -> None:
    """Refuses nanoGPT's ids of characters under a tokenizer of another kind. None is one that is yet to be trained."""
    first = next((file for file in files if file.format == "tokens" and not file.skip), None)
    if first is None or data.reading_rules == 1 or (tokenizer and tokenizer.kind == "char"):
        return
    vocabulary = first.path.removesuffix(first.name) + _CHARACTERS
    if not (os.path.exists(vocabulary) or any(file.path == vocabulary for file in files)):
        return
    with reaching(first.path), first.open() as stream:
        highest = next(read_ids(first, stream, data), np.zeros(1)).max()
    require(
        # Forks of nanoGPT write that file for subwords too, whose ids reach far into their vocabulary.
        tokenizer and tokenizer.kind != "byte" and highest >= max(256, tokenizer.vocab_size / 2),
        f"{first.path} holds nanoGPT's ids of characters, which this tokenizer did not make. Their vocabulary is in "
        f"{_CHARACTERS}, a pickle, which is never loaded. Prepare the text that they came from instead: "
        f"{flags(source='input.txt', tokenizer='char')}\nIf this tokenizer did make them, move {vocabulary} away.",
    )

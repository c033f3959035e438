"""Reads a source as passages: whole documents, or stretches of long ones, that tokenize independently."""

import collections
import hashlib
import itertools
from collections.abc import Iterable, Iterator
from typing import NamedTuple

import numpy as np

from gptjax.config.data import DataConfig
from gptjax.data.sources.chats import Chat
from gptjax.data.sources.file import File
from gptjax.data.sources.listing import find_files
from gptjax.data.sources.readers import Document, Reader, Skip, broken
from gptjax.data.tokenizers.chat import Rendered
from gptjax.data.tokenizers.cutting import cut
from gptjax.data.tokenizers.kinds import CONTEXT_CHARS, Tokenizer
from gptjax.system.errors import Error, require

PASSAGE_CHARS = 1 << 20
GROUP_BYTES = 32 << 20


class Passage(NamedTuple):
    text: str
    prompt: str = ""
    opens: bool = True
    closes: bool = True
    context: str = ""
    """The characters just before `text`."""
    chat: Chat | None = None
    """The conversation that `text` stands for, and that is tokenized in its place."""

    def measure(self, val_fraction: float) -> tuple[int, bool]:
        """Its UTF-8 bytes, and whether it is for validation. Equal texts fall on the same side."""
        content = (self.prompt + self.text).encode()
        return len(content), int.from_bytes(hashlib.sha256(content).digest()[:8]) < val_fraction * 2**64


def passages(reader: Reader) -> Iterator[Passage | Skip | np.ndarray]:
    for item in reader:
        if not isinstance(item, Document):
            yield Passage(item.text, chat=item) if isinstance(item, Chat) else item
            continue
        if type(item.pieces) is tuple and len(text := "".join(item.pieces)) <= PASSAGE_CHARS:  # A record, never blank.
            yield Passage(text, item.prompt, True, True, item.prompt[-CONTEXT_CHARS:])
            continue
        texts = cut(item.pieces, PASSAGE_CHARS)
        text, following, opens = next(texts, ""), next(texts, None), True
        if following is None and (not text or text.isspace()):
            yield Skip("empty", reader.file.path)
            continue
        prompt = before = item.prompt
        while following is not None:
            yield Passage(text, prompt, opens, False, before[-CONTEXT_CHARS:])
            before, text, following, prompt, opens = text, following, next(texts, None), "", False
        yield Passage(text, prompt, opens, True, before[-CONTEXT_CHARS:])


def rendered(chat: Chat, tokenizer: Tokenizer, data: DataConfig) -> Rendered | Skip:
    """A conversation that the template does not take is a broken record."""
    try:
        return tokenizer.chat_template.render_scored(chat.messages, chat.scored, tokenizer.conventions.chat_day)
    except Error as error:
        return broken(chat.place, (problem := str(error).rstrip("."))[0].lower() + problem[1:], data)


def group_files(files: list[File]) -> list[list[File]]:
    """Runs of files that are worth a process's while. Each can be read without the others."""
    groups: list[list[File]] = []
    size = GROUP_BYTES
    for file in files:
        if size >= GROUP_BYTES:
            groups.append([])
            size = 0
        groups[-1].append(file)
        size += 0 if file.skip else file.size  # Such files may come and go between a kill and the resume.
    return groups


def read_documents(data: DataConfig) -> Iterator[Iterable[str]]:
    """Every document of a source, unsplit, as its pieces of text. Finish each before asking for the next."""
    files = [file for source in data.mixture or [data.source] for file in find_files(source, data)]
    for file in files:
        require(file.skip or file.format != "tokens", f"{file.path} holds tokens. Name a source of text.")
        for document in documents(Reader(file, data)):
            document = Document([document.text]) if isinstance(document, Chat) else document
            assert isinstance(document, Document)
            pieces = iter(document.pieces)
            yield itertools.chain([document.prompt + next(pieces)], pieces)


def documents(
    reader: Reader, skipped: collections.Counter[str] | None = None
) -> Iterator[Document | Chat | np.ndarray]:
    """What a file holds. Finish each document before asking for the next. `skipped` counts the rest, by reason."""
    items = passages(reader)
    for item in items:
        if isinstance(item, np.ndarray):
            yield item
        elif isinstance(item, Passage) and item.opens:
            yield item.chat or Document((item.text,) if item.closes else _long_document(item, items), item.prompt)
        elif isinstance(item, Skip) and skipped is not None:
            skipped[item.reason] += 1


def _long_document(first: Passage, rest: Iterator[Passage | Skip | np.ndarray]) -> Iterator[str]:
    yield first.text
    for item in rest:
        assert isinstance(item, Passage)
        yield item.text
        if item.closes:
            return

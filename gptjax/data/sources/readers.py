"""Streams the documents of one file, in any format, and stops at or counts the broken ones."""

import contextlib
import io
import itertools
from collections.abc import Iterable, Iterator
from typing import Any, BinaryIO, NamedTuple

import numpy as np

from gptjax.config.data import DataConfig, unescaped
from gptjax.data.sources import choosing, decoding, plain_text, records, tables, token_files
from gptjax.data.sources.chats import Chat, ChatSelection
from gptjax.data.sources.fields import Fields, Selection, Unfit
from gptjax.data.sources.file import File
from gptjax.data.sources.json_records import json_records
from gptjax.system.bucket import reaching
from gptjax.system.errors import Error, require

_PARQUET = b"PAR1\x15"


class Document(NamedTuple):
    pieces: Iterable[str]
    prompt: str = ""


class Skip(NamedTuple):
    reason: str
    place: str


Item = Document | Chat | Skip | np.ndarray


def broken(place: str, problem: str, data: DataConfig, skippable: bool = True) -> Skip:
    """Stops at a record, unless such records are to be counted."""
    advice = " To leave out such records, set data.skip_broken=true." if skippable else ""
    require(data.skip_broken and skippable, f"{place}: {problem}.{advice}")
    return Skip("broken", place)


def is_parquet(file: File) -> bool:
    """Whatever its name says. If it can't be read, its `Reader` will say why."""
    with contextlib.suppress(*decoding.DAMAGE), reaching(file.path), file.open() as raw:
        return decoding.decompressed(raw).read(len(_PARQUET)) == _PARQUET
    return False


class Reader:
    """Iterates over a file's documents or chats, what it skips, or, for a token file, arrays of ids."""

    def __init__(self, file: File, data: DataConfig) -> None:
        self.file, self.data = file, data
        self.fields: Fields | None = None
        """What is taken from its records. It is known once the first document is read, and None for plain text."""
        self.notes: list[str] = []
        """Sentences for the user, which are known by then too."""
        self.doubt: str | None = None
        """The one among them that is a reason not to begin a run."""
        self._selection: Selection | ChatSelection | None = None
        self._raw: BinaryIO | None = None
        self._unit, self._encoding = "line", data.encoding

    @property
    def holds_chats(self) -> bool:
        """Known when the fields are."""
        return isinstance(self._selection, ChatSelection)

    @property
    def position(self) -> int:
        """How many of the file's bytes have been read."""
        return 0 if self._raw is None else self.file.size if self._raw.closed else self._raw.tell()

    def __iter__(self) -> Iterator[Item]:
        if self.file.skip:
            yield Skip(self.file.skip, self.file.path)
        elif self.file.records:
            self._unit = "record"
            found = records.object_records(enumerate(self.file.records(), 1), self._choose, self.data)
            yield from self._guarded(self._documents(found))
        else:
            yield from self._guarded(self._read())

    def _guarded(self, items: Iterator[Any]) -> Iterator[Any]:
        try:
            with reaching(self.file.path):
                yield from items
        except decoding.DAMAGE as error:
            advice = (
                "Check its permissions" if isinstance(error, PermissionError) else "If it is damaged, copy it again"
            )
            raise Error(f"Cannot read {self.file.path} ({str(error).strip()}). {advice}.") from None

    def _read(self) -> Iterator[Item]:
        file, data = self.file, self.data
        with file.open() as self._raw:
            if file.format == "tokens":
                yield from token_files.read_ids(file, self._raw, data)
                return
            stream = decoding.decompressed(self._raw)
            head = stream.peek(8192)[:8192]
            self._encoding = encoding = decoding.encoding_of(head, data.encoding)
            if file.format == "parquet" or head.startswith(_PARQUET):
                self._unit = "row"
                yield from self._documents(tables.parquet_records(decoding.seekable(stream), self._choose, data))
            elif file.format == "arrow" and data.reading_rules > 1:
                self._unit = "row"
                yield from self._documents(tables.arrow_records(stream, self._choose, data))
            elif form := decoding.unmarked_utf16(head, encoding):
                raise Error(
                    f"{file.path} looks like UTF-16 without a byte-order mark, from line 1. If so, set "
                    f"data.encoding={form}."
                )
            elif decoding.is_binary(head, encoding, named_as_text=file.named_format is not None or not file.stray):
                require(file.stray, f"{file.path} is not text. Unpack it, or save it as text, JSON, CSV or Parquet.")
                yield Skip("binary", file.path)
            else:
                yield from self._decoded(decoding.decoded(stream, encoding), head)

    def _decoded(self, text: io.TextIOWrapper, head: bytes) -> Iterator[Item]:
        file, data = self.file, self.data
        if file.format == "json":
            start = head.decode(self._encoding, errors="ignore")
            return self._documents(json_records(text, start, file.suffix == ".json", self._choose, data))
        if file.format in ("csv", "tsv"):
            return self._documents(records.csv_records(file.path, text, file.format == "tsv", self._choose, data))
        if file.format == "lines":
            return self._documents(records.line_records(text))
        return self._texts(text)

    def _choose(self, table: choosing.Table) -> Selection | ChatSelection:
        self._selection, self.notes = choosing.choose(self.file.path, table, self.data)
        self.fields, self.doubt = self._selection.fields, choosing.doubt(self.file.path, table, self.data)
        self.notes += [self.doubt] if self.doubt else []
        return self._selection

    def _place(self, number: int) -> str:
        return f"{self.file.path}, {self._unit} {number}"

    def _broken(self, number: int, problem: str, skippable: bool = True) -> Skip:
        return broken(self._place(number), problem, self.data, skippable)

    def _not_unicode(self, number: int) -> Skip:
        name = self._encoding.removesuffix("-sig")
        return self._broken(number, f"the text is not valid {name}. Set data.encoding to its encoding, such as cp1252")

    def _texts(self, stream: io.TextIOWrapper) -> Iterator[Item]:
        separator = self.data.separator and unescaped(self.data.separator)
        faulty: dict[int, Skip] = {}
        if self.data.skip_broken:  # What has been streamed can't be taken back, so look first.
            with self.file.open() as raw:
                pieces = decoding.pieces(decoding.decoded(decoding.decompressed(raw), self._encoding))
                for index, line, piece in plain_text.parted(pieces, separator):
                    if index not in faulty and (skip := self._check(line, piece)):
                        faulty[index] = skip
        first = next(pieces := self._guarded(decoding.pieces(stream)))
        self.notes = plain_text.notes(self.file, first[1], self.data)
        parts = plain_text.parted(itertools.chain([first], pieces), separator)
        for index, document in itertools.groupby(parts, lambda part: part[0]):
            yield faulty.get(index) or Document(self._checked(document))

    def _checked(self, parts: Iterator[plain_text.Part]) -> Iterator[str]:
        for _, line, piece in parts:
            self._check(line, piece)
            yield piece

    def _check(self, line: int, piece: str) -> Skip | None:
        try:
            piece.encode()
        except UnicodeEncodeError as error:
            return self._not_unicode(line + piece.count("\n", 0, error.start))
        return None

    def _documents(self, found: records.Records) -> Iterator[Item]:
        for number, record in found:
            if isinstance(self._selection, ChatSelection) and isinstance(record, dict | str):
                yield self._chat(number, self._selection, record if isinstance(record, dict) else {})
            elif isinstance(record, dict):
                assert isinstance(self._selection, Selection)
                try:
                    examples = self._selection.examples(record, self._encoding)
                except Unfit as unfit:
                    yield self._broken(number, str(unfit))
                    continue
                for text, prompt in examples or [("", "")]:
                    yield self._document(number, text, prompt)
            elif isinstance(record, str):
                yield self._document(number, record, "")
            else:
                yield self._broken(number, *record) if record else Skip("not data", self._place(number))

    def _chat(self, number: int, selection: ChatSelection, record: dict[str, Any]) -> Item:
        try:
            chat = selection.chat(record, self._encoding)._replace(place=self._place(number))
        except Unfit as unfit:
            return self._broken(number, str(unfit))
        if any(each["role"] == "assistant" and not each["content"].strip() for each in chat.messages):
            return Skip("empty", chat.place)
        item = self._document(number, chat.text, "")
        return item if isinstance(item, Skip) else chat

    def _document(self, number: int, text: str, prompt: str) -> Item:
        if len(text) > records.MAX_RECORD_CHARS or len(prompt) > records.MAX_RECORD_CHARS:
            return self._broken(number, records.TOO_LONG)
        if not (decoding.is_unicode(text) and decoding.is_unicode(prompt)):
            return self._not_unicode(number)
        if not text or text.isspace():
            return Skip("empty", self._place(number))
        return Document((text,), prompt)

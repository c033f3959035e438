"""Streams the documents of one file, in any format, and stops at or counts the broken ones."""

import contextlib
import io
from collections.abc import Iterable, Iterator
from typing import Any, BinaryIO, NamedTuple

import numpy as np

from gptjax.config.data import DataConfig
from gptjax.data.sources import decoding, records
from gptjax.data.sources.file import File
from gptjax.system.bucket import reaching
from gptjax.system.errors import Error, require

_PARQUET = b"PAR1\x15"
_LLMC_DTYPES = {20240520: "<u2", 20240801: "<u4"}  # By the magic number that opens its 1,024-byte header.


class Document(NamedTuple):
    pieces: Iterable[str]
    prompt: str = ""


class Skip(NamedTuple):
    reason: str
    place: str


Item = Document | Skip | np.ndarray


def is_parquet(file: File) -> bool:
    """Whatever its name says. If it can't be read, its `Reader` will say why."""
    with contextlib.suppress(*decoding.DAMAGE), reaching(file.path), file.open() as raw:
        return decoding.decompressed(raw).read(len(_PARQUET)) == _PARQUET
    return False


class Reader:
    """Iterates over a file's documents, what it skips, or, for a token file, arrays of ids."""

    def __init__(self, file: File, data: DataConfig) -> None:
        self.file, self.data = file, data
        self._raw: BinaryIO | None = None
        self._unit, self._encoding = "line", data.encoding

    @property
    def position(self) -> int:
        """How many of the file's bytes have been read."""
        return 0 if self._raw is None else self.file.size if self._raw.closed else self._raw.tell()

    def __iter__(self) -> Iterator[Item]:
        if self.file.skip:
            yield Skip(self.file.skip, self.file.path)
        elif self.file.records:
            self._unit = "record"
            found = records.cells_of(self.file.path, enumerate(self.file.records(), 1), self.data)
            yield from self._guarded(self._documents(found))
        else:
            yield from self._guarded(self._read())

    def _guarded(self, items: Iterator[Any]) -> Iterator[Any]:
        try:
            with reaching(self.file.path):
                yield from items
        except decoding.DAMAGE as error:
            advice = "If it is damaged, copy it again"
            if isinstance(error, PermissionError):
                advice = "Check its permissions"
            elif "too much memory" in str(error):  # Arrow reads zstd windows of up to 128 MB.
                advice = "It was packed with a long window. Unpack it first, with `zstd -d --long=31`"
            raise Error(f"Cannot read {self.file.path} ({str(error).strip()}). {advice}.") from None

    def _read(self) -> Iterator[Item]:
        file, data = self.file, self.data
        with file.open() as self._raw:
            if file.format == "tokens":
                yield from self._tokens(self._raw)
                return
            stream = decoding.decompressed(self._raw)
            head = stream.peek(8192)[:8192]
            self._encoding = encoding = decoding.encoding_of(head, data.encoding)
            if file.format == "parquet" or head.startswith(_PARQUET):
                self._unit = "row"
                seekable = stream if stream is self._raw else io.BytesIO(stream.read())
                yield from self._documents(records.parquet_records(file.path, seekable, data))
            elif form := decoding.unmarked_utf16(head, encoding):
                raise Error(
                    f"{file.path} looks like UTF-16 without a byte-order mark, from line 1. If so, set "
                    f"data.encoding={form}."
                )
            elif decoding.is_binary(head, encoding, named_as_text=file.named_format is not None or not file.stray):
                require(file.stray, f"{file.path} is not text. Unpack it, or save it as text, JSON, CSV or Parquet.")
                yield Skip("binary", file.path)
            elif file.format == "json":
                text, start = decoding.decoded(stream, encoding), head.decode(encoding, errors="ignore")
                yield from self._documents(records.json_records(file.path, text, start, file.suffix == ".json", data))
            elif file.format in ("csv", "tsv"):
                text = decoding.decoded(stream, encoding)
                yield from self._documents(records.csv_records(file.path, text, file.format == "tsv", data))
            else:
                yield self._text(decoding.decoded(stream, encoding))

    def _place(self, number: int) -> str:
        return f"{self.file.path}, {self._unit} {number}"

    def _broken(self, number: int, problem: str, skippable: bool = True) -> Skip:
        advice = " To leave out such records, set data.skip_broken=true." if skippable else ""
        require(self.data.skip_broken and skippable, f"{self._place(number)}: {problem}.{advice}")
        return Skip("broken", self._place(number))

    def _not_unicode(self, number: int) -> Skip:
        name = self._encoding.removesuffix("-sig")
        return self._broken(number, f"the text is not valid {name}. Set data.encoding to its encoding, such as cp1252")

    def _text(self, stream: io.TextIOWrapper) -> Item:
        if self.data.skip_broken:  # What has been streamed can't be taken back, so look first.
            with self.file.open() as raw:
                for line, piece in decoding.pieces(decoding.decoded(decoding.decompressed(raw), self._encoding)):
                    if skip := self._check(line, piece):
                        return skip
        return Document(self._guarded(self._checked_pieces(stream)))

    def _checked_pieces(self, stream: io.TextIOWrapper) -> Iterator[str]:
        for line, piece in decoding.pieces(stream):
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
            if isinstance(record, records.Cells):
                yield self._document(number, record)
            else:
                yield self._broken(number, *record) if record else Skip("not data", self._place(number))

    def _document(self, number: int, cells: records.Cells) -> Item:
        texts = []
        for cell in cells:
            text = cell.decode(self._encoding, errors="surrogateescape") if isinstance(cell, bytes) else cell
            if not isinstance(text, str | None):
                return self._broken(number, f"found {type(text).__name__}, not text. Check data.text_field")
            if text and len(text) > records.MAX_RECORD_CHARS:
                return self._broken(number, records.TOO_LONG)
            if text and not decoding.is_unicode(text):
                return self._not_unicode(number)
            texts.append(text or "")
        if not texts[0] or texts[0].isspace():
            return Skip("empty", self._place(number))
        return Document((texts[0],), texts[1])

    def _tokens(self, stream: Any) -> Iterator[np.ndarray]:
        """llm.c's files open with a header. nanoGPT's are bare 16-bit ids."""
        require(decoding.decompressed(stream) is stream, f"{self.file.path} is compressed. Unpack token files first.")
        header = np.frombuffer(stream.peek(12)[:12].ljust(12, b"\0"), "<i4").tolist()
        dtype, size = np.dtype(_LLMC_DTYPES.get(header[0], "<u2")), self.file.size
        whole = size % 2 == 0
        if header[0] in _LLMC_DTYPES:
            whole = size == len(stream.read(1024)) + header[2] * dtype.itemsize
        require(whole, f"{self.file.path} is cut short, or is no token file of nanoGPT or llm.c. Copy it again.")
        while content := stream.read(decoding.READ_CHARS * dtype.itemsize):
            yield np.frombuffer(content, dtype)

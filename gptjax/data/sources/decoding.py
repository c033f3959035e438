"""From a file's bytes to its text: compression, encoding and line ends."""

import bz2
import codecs
import gzip
import io
import lzma
import re
import zlib
from collections.abc import Iterator
from typing import Any

READ_CHARS = 1 << 18
DAMAGE = (OSError, EOFError, zlib.error, lzma.LZMAError, UnicodeError)
"""What reading a damaged file raises."""

_MARKS = {
    codecs.BOM_UTF8: "utf-8-sig",
    codecs.BOM_UTF32_LE: "utf-32",  # It begins like UTF-16's.
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
}
_CONTROL = re.compile(r"[\x00-\x08\x0e-\x19]")


def decompressed(raw: Any) -> Any:
    """Goes by the first bytes, since names lie."""
    head = raw.peek(10)
    stream: Any
    if head.startswith(b"\x1f\x8b\x08"):
        stream = gzip.GzipFile(fileobj=raw)
    elif head.startswith(b"BZh") and head[4:10] == b"1AY&SY":
        stream = bz2.BZ2File(raw)
    elif head.startswith(b"\xfd7zXZ\0"):
        stream = lzma.LZMAFile(raw)  # noqa: SIM115
    elif head.startswith((b"\x28\xb5\x2f\xfd", b"\x50\x2a\x4d\x18")):  # A zstd frame, or the one pzstd opens with.
        import pyarrow

        stream = pyarrow.CompressedInputStream(raw, "zstd")
    else:
        return raw
    return io.BufferedReader(stream, 1 << 16)


def encoding_of(head: bytes, default: str) -> str:
    """What the byte-order mark says, if the file's first bytes hold one."""
    return next((name for mark, name in _MARKS.items() if head.startswith(mark)), default)


def unmarked_utf16(head: bytes, encoding: str) -> str | None:
    """The form of UTF-16 that these bytes seem to be in, though they are to be read in a narrow encoding."""
    even, odd = head[::2].count(0), head[1::2].count(0)
    if _is_wide(encoding) or max(even, odd) <= 2 + len(head) / 20 + 9 * min(even, odd):
        return None
    form = "utf-16-be" if even > odd else "utf-16-le"
    return None if _CONTROL.search(head.decode(form, errors="ignore")) else form


def is_binary(head: bytes, encoding: str, named_as_text: bool) -> bool:
    if _is_wide(encoding):
        return False
    if head.startswith(b"%PDF-") or head[257:262] == b"ustar" or (b"\0" in head and not named_as_text):
        return True
    text = codecs.getincrementaldecoder(encoding)("surrogateescape").decode(head)
    return not is_unicode(text) and _CONTROL.search(text) is not None


def _is_wide(encoding: str) -> bool:
    return codecs.lookup(encoding).name.startswith(("utf-16", "utf-32"))


def decoded(stream: Any, encoding: str) -> io.TextIOWrapper:
    """A bad byte becomes a lone surrogate, so that it can be reported with its record."""
    return io.TextIOWrapper(stream, encoding, errors="surrogateescape", newline="")


def is_unicode(text: str) -> bool:
    try:
        return text.isascii() or bool(text.encode())
    except UnicodeEncodeError:
        return False


def pieces(stream: io.TextIOWrapper) -> Iterator[tuple[int, str]]:
    """Text with CRLF as LF, each piece after the number of its first line."""
    line, held = 1, ""
    while piece := stream.read(READ_CHARS):
        piece = (held + piece).replace("\r\n", "\n")
        held = "\r" if piece.endswith("\r") else ""
        yield line, piece.removesuffix(held)
        line += piece.count("\n")
    yield line, held

"""From a file's bytes to its text: compression, encoding and line ends."""

import codecs
import io
import json
import lzma
import re
import zlib
from collections.abc import Iterator
from typing import Any

import xopen

READ_CHARS = 1 << 18
_XOPEN: Any = xopen  # It passes on the errors of the libraries that it has chosen for this platform.
DAMAGE = (OSError, EOFError, UnicodeError, lzma.LZMAError, _XOPEN.zstd.ZstdError, (_XOPEN.isal_zlib or zlib).error)
"""What reading a damaged file raises."""

_CONTROL = re.compile(r"[\x00-\x08\x0e-\x19]")


class _Stored(io.BufferedReader):
    name = ""  # Names lie, so xopen is to go by the first bytes.


def decompressed(raw: Any) -> Any:
    stored = _Stored(raw, 1 << 16)
    head = stored.peek(10)
    if head.startswith(b"BZh") and head[4:10] != b"1AY&SY":  # Text, which xopen would take for bzip2.
        return stored
    pzstd = head.startswith(b"\x50\x2a\x4d\x18")  # It opens with a frame that xopen does not know.
    stream: Any = xopen.xopen(stored, "rb", threads=0, format="zst" if pzstd else None)
    return stream if stream is stored else io.BufferedReader(stream, 1 << 16)


def seekable(stream: Any) -> Any:
    """What `decompressed` gave, for a format that is not read in order."""
    return stream if isinstance(stream, _Stored) else io.BytesIO(stream.read())


def encoding_of(head: bytes, default: str) -> str:
    """What the byte-order mark says, if the file's first bytes hold one."""
    return found if (found := json.detect_encoding(head)) in ("utf-8-sig", "utf-16", "utf-32") else default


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

"""Parts a text file at its separators, and notices one that seems to hold many documents."""

import itertools
import re
from collections.abc import Iterator

from gptjax.config.data import DataConfig, unescaped
from gptjax.data.sources.choosing import flags
from gptjax.data.sources.file import File

Part = tuple[int, int, str]
"""The number of a document, and a piece of it after the number of that piece's first line."""

_MARKER = re.compile(r"<(\|end_?of_?text\|>|(eos|/s)>$)", re.MULTILINE)
_FEWEST_LINES = 100


def parted(pieces: Iterator[tuple[int, str]], separator: str | None) -> Iterator[Part]:
    """A separator belongs to no document, and neither does a line break that follows it."""
    if separator is None:
        yield from ((0, line, piece) for line, piece in pieces)
        return
    pattern, index, line, held = re.compile(re.escape(separator) + "\n?"), 0, 1, ""
    for piece in itertools.chain((piece for _, piece in pieces), [None]):
        text, at = held + (piece or ""), 0
        seen = len(text) - (0 if piece is None else len(separator))  # What begins later may go on in the next piece.
        while (match := pattern.search(text, at)) and match.start() < seen:
            if at < match.start():
                yield index, line, text[at : match.start()]
            index, line, at = index + 1, line + text.count("\n", at, match.end()), match.end()
        if at < seen:
            yield index, line, text[at:seen]
            line, at = line + text.count("\n", at, seen), seen
        held = text[at:]


def notes(file: File, start: str, data: DataConfig) -> list[str]:
    """From the first characters of a text file."""
    if data.separator:
        missing = not file.stray and unescaped(data.separator) not in start
        return [f"data.separator does not occur in the first {len(start):,} characters of {file.path}."] * missing
    if marker := _MARKER.search(start):
        return [
            f"{file.path} spells {marker[0]}, which is read as ordinary text. If it ends a document, add: "
            + flags(separator=marker[0])
        ]
    if file.stray or data.format or re.search(r"\n\s", start.rstrip()):
        return []
    if start.count("\n") >= _FEWEST_LINES and len(set(start.splitlines())) > 1:
        return [f"{file.path} is read as one document. If each line is one, add: {flags(format='lines')}"]
    return []

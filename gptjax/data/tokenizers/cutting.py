"""Cuts long text into bounded chunks, at places that no token spans."""

import re
from collections.abc import Iterable, Iterator

# In order of preference: before the space that opens a word, at the start of a line, before other
# whitespace, at the end of a word.
_PLACES = [re.compile(p) for p in (r"\S(?= \S)", r"\S\n(?=\w)", r"\S(?=\s)", r"[^\W\d_](?=[^\w'’])")]


def cut(pieces: Iterable[str], size: int) -> Iterator[str]:
    """The same text in chunks of at most `size` characters, whichever way it arrived in `pieces`."""
    rest = ""
    for piece in pieces:
        text, start = rest + piece, 0
        while len(text) - start > size:
            end = _place(text, start + size // 2, start + size)
            yield text[start:end]
            start = end
        rest = text[start:]
    if rest:
        yield rest


def _place(text: str, earliest: int, latest: int) -> int:
    for pattern in _PLACES:
        if match := pattern.search(text, earliest, latest):
            return match.end()
    return latest

"""Finds a table's text column and a CSV file's dialect and header, or says why that is not plain."""

import collections
import csv
import itertools
import re
from collections.abc import Iterable
from typing import Any, NamedTuple

from gptjax.config.data import DataConfig
from gptjax.system.errors import Error

_TEXT_NAMES = ("text", "content", "contents", "body", "document", "article", "story")
_ANSWER_NAMES = ("answer", "response", "completion", "output", "target")
_MOST_TITLES = 20
_NUMBER = re.compile(r"[-+\d\s.,:/%$€£eE]*")  # Dates and amounts too.


def _plain(name: str) -> str:
    return name.strip().casefold()


def choose_columns(place: str, names: list[str], textual: list[str], data: DataConfig) -> tuple[str, str | None]:
    """The text's column and the prompt's, among `names`. Those in `textual` are known to hold strings."""
    listed = ", ".join(repr(name[:60]) for name in names[:40]) or "none"

    def named(key: str, wanted: str) -> str:
        found = [n for n in names if n == wanted] or [n for n in names if _plain(n) == _plain(wanted)]
        if len(found) != 1:
            problem = "more than one" if found else "no"
            raise Error(f"{place} has {problem} column {wanted!r}. Set data.{key} to one of: {listed}.")
        return found[0]

    prompt = named("prompt_field", data.prompt_field) if data.prompt_field else None
    if data.text_field:
        return named("text_field", data.text_field), prompt
    for usual in [_ANSWER_NAMES] * bool(prompt) + [("text",), _TEXT_NAMES, None]:
        found = [n for n in names if n != prompt and (_plain(n) in usual if usual else n in textual)]
        if len(found) == 1:
            return found[0], prompt
        if found:
            break
    raise Error(
        f"It is not plain which column of {place} holds the text. Set data.text_field to one of: {listed}. "
        "For prompts and answers, set data.prompt_field too. For plain text, set data.format=text."
    )


class Header(NamedTuple):
    delimiter: str
    spaced: bool
    """Whether a space follows each delimiter."""
    titles: list[int]
    """The lines above it that aren't blank."""
    line: int
    names: list[str]
    textual: list[str]


def csv_reader(lines: Iterable[str], delimiter: str, data: DataConfig, **options: Any) -> Any:
    quoting: Any = csv.QUOTE_MINIMAL if data.csv_quotes else csv.QUOTE_NONE
    return csv.reader(lines, delimiter=delimiter, quoting=quoting, **options)


def find_header(place: str, head: list[str], delimiters: str, data: DataConfig) -> Header:
    """From a file's first lines, by the delimiter that makes the best table of them."""
    readings = [_reading(head, delimiter, False, data) for delimiter in delimiters]
    (known, _, _), header = max(readings, key=lambda reading: reading[0])
    if len(header.names) > 1 and all(re.fullmatch(r" \S(.*\S)?", name) for name in header.names[1:]):
        (known, _, _), header = _reading(head, header.delimiter, True, data)
    if not known and any(len(name) > 40 or (name.strip() and _NUMBER.fullmatch(name)) for name in header.names):
        raise Error(
            f"{place}, line {header.line} looks like data, not like the names of columns. Add a header line that "
            "calls one column text, or name the column with data.text_field."
        )
    return header


def _reading(head: list[str], delimiter: str, spaced: bool, data: DataConfig) -> tuple[tuple[bool, bool, int], Header]:
    """The header by one delimiter, after its merit: a name that we know, several columns, and rows that fit."""
    wanted = {_plain(data.text_field)} if data.text_field else {*_TEXT_NAMES, *_ANSWER_NAMES}
    reader = csv_reader(head, delimiter, data, skipinitialspace=spaced)
    numbered = [(reader.line_num, row) for row in itertools.islice(reader, 200) if "".join(row).strip()]
    lines, rows = zip(*numbered or [(0, [])], strict=True)
    ((usual_width, _),) = collections.Counter(map(len, rows[::-1])).most_common(1)
    known = [not wanted.isdisjoint(map(_plain, row)) for row in rows]
    # A title is narrower than the table, or is padded with empty cells. A header's first cell may be empty, as
    # pandas leaves it above its index.
    filled = [1 + sum(bool(cell.strip()) for cell in row[1:]) for row in rows]
    top = range(min(len(rows), _MOST_TITLES + 1))
    full = [len(rows[i]) == usual_width and filled[i] >= max(filled) - 1 for i in top]
    candidates = [i for i in top if filled[i] > 1 and (known[i] or full[i])] + [i for i in top if known[i]] + [0]
    index, names = candidates[0], rows[candidates[0]]
    body = [cells for cells in rows[index + 1 :] if len(cells) == len(names)]
    textual = [name for i, name in enumerate(names) if not all(_NUMBER.fullmatch(row[i]) for row in body)]
    header = Header(delimiter, spaced, list(lines[:index]), lines[index], names, textual)
    return (known[index], len(names) > 1, len(body)), header

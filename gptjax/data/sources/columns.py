"""Finds a CSV file's dialect and header, or says why that is not plain."""

import collections
import csv
import itertools
import re
import statistics
from collections.abc import Iterable
from typing import Any, NamedTuple

from gptjax.config.data import DataConfig
from gptjax.data.sources.choosing import ANSWER_NAMES, TEXT_NAMES, flags
from gptjax.data.sources.fields import plain
from gptjax.system.errors import Error

NO_HEADER = f"If the file has no header, add: {flags(csv_header='false')}"
_MOST_TITLES = 20
_NUMBER = re.compile(r"[-+\d\s.,:/%$€£eE]*")  # Dates and amounts too.


class Header(NamedTuple):
    delimiter: str
    spaced: bool
    """Whether a space follows each delimiter."""
    titles: list[int]
    """The lines above it that aren't blank."""
    line: int
    """0 if the file has none."""
    names: list[str]
    body: list[list[str]]
    """The first rows below it."""

    @property
    def textual(self) -> list[str]:
        return [name for i, name in enumerate(self.names) if not all(_NUMBER.fullmatch(row[i]) for row in self.body)]


def csv_reader(lines: Iterable[str], delimiter: str, data: DataConfig, **options: Any) -> Any:
    quoting: Any = csv.QUOTE_MINIMAL if data.csv_quotes else csv.QUOTE_NONE
    return csv.reader(lines, delimiter=delimiter, quoting=quoting, **options)


def find_header(place: str, head: list[str], delimiters: str, data: DataConfig) -> Header:
    """From a file's first lines, by the delimiter that makes the best table of them."""
    readings = [_reading(head, delimiter, False, data) for delimiter in delimiters]
    (known, _, _), header = max(readings, key=lambda reading: reading[0])
    first = header.names if data.csv_header else next(iter(header.body), [])
    if len(first) > 1 and all(re.fullmatch(r" \S(.*\S)?", cell) for cell in first[1:]):
        (known, _, _), header = _reading(head, header.delimiter, True, data)
    if data.csv_header and not known and _may_be_data(header, data):
        names = [name for name in header.textual or header.names if name.strip()]
        raise Error(
            f"{place}, line {header.line} looks like data, not like the names of columns: "
            f"{header.delimiter.join(header.names)[:200]!r}.\n{NO_HEADER}\n"
            f"If that is its header, name the text's column, as in: {flags(text_field=''.join(names[-1:])[:200])}"
        )
    return header


def _may_be_data(header: Header, data: DataConfig) -> bool:
    if any(len(name) > 40 or (name.strip() and _NUMBER.fullmatch(name)) for name in header.names):
        return True
    if len(header.names) != 1 or data.text_field or data.reading_rules == 1:
        return False
    # With no column of numbers to go by, a name must be far shorter than what stands below it.
    words = statistics.median([len(row[0].split()) for row in header.body] or [0])
    return not re.fullmatch(r"[\w-]+( [\w-]+){,2}", name := header.names[0].strip()) or words < 2 * len(name.split())


def _reading(head: list[str], delimiter: str, spaced: bool, data: DataConfig) -> tuple[tuple[bool, bool, int], Header]:
    """The header by one delimiter, after its merit: a name that we know, several columns, and rows that fit."""
    wanted = {plain(data.text_field)} if data.text_field else {*TEXT_NAMES, *ANSWER_NAMES}
    reader = csv_reader(head, delimiter, data, skipinitialspace=spaced)
    numbered = [(reader.line_num, row) for row in itertools.islice(reader, 200) if "".join(row).strip()]
    lines, rows = zip(*numbered or [(0, [])], strict=True)
    ((usual_width, _),) = collections.Counter(map(len, rows[::-1])).most_common(1)
    if not data.csv_header:
        body = [cells for cells in rows if len(cells) == usual_width]
        names = [str(number + 1) for number in range(usual_width)]
        return (False, usual_width > 1, len(body)), Header(delimiter, spaced, [], 0, names, body)
    known = [not wanted.isdisjoint(map(plain, row)) for row in rows]
    # A title is narrower than the table, or is padded with empty cells. A header's first cell may be empty, as
    # pandas leaves it above its index.
    filled = [1 + sum(bool(cell.strip()) for cell in row[1:]) for row in rows]
    top = range(min(len(rows), _MOST_TITLES + 1))
    full = [len(rows[i]) == usual_width and filled[i] >= max(filled) - 1 for i in top]
    candidates = [i for i in top if filled[i] > 1 and (known[i] or full[i])] + [i for i in top if known[i]] + [0]
    index, names = candidates[0], rows[candidates[0]]
    body = [cells for cells in rows[index + 1 :] if len(cells) == len(names)]
    header = Header(delimiter, spaced, list(lines[:index]), lines[index], names, body)
    return (known[index], len(names) > 1, len(body)), header

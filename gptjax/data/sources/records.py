"""Streams a file's records, each as it stands or as what is wrong with it: lines, dictionaries and CSV rows."""

import csv
import io
import itertools
import re
import sys
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from gptjax.config.data import DataConfig
from gptjax.data.sources.chats import ChatSelection
from gptjax.data.sources.choosing import Table
from gptjax.data.sources.columns import NO_HEADER, csv_reader, find_header
from gptjax.data.sources.decoding import READ_CHARS
from gptjax.data.sources.fields import SAMPLED, Selection, is_string
from gptjax.system import scopes

MAX_RECORD_CHARS = 1 << 26
MAX_NESTING = 100
_NESTED = (dict, list)
TOO_LONG = f"the record is longer than the limit of {MAX_RECORD_CHARS:,} characters. Save long texts as text files"
TOO_DEEP = f"the record nests deeper than the limit of {MAX_NESTING} levels"


class Broken(NamedTuple):
    problem: str
    skippable: bool = True
    """False if there is no telling where the next record begins."""


Records = Iterator[tuple[int, dict[str, Any] | str | Broken | None]]
"""Each after its line or row number. None stands for a title or a repeated header."""

Choose = Callable[[Table], Selection | ChatSelection]
"""Hears of a file's fields before its first record, and says which of them are wanted."""

Values = Iterator[tuple[int, Any]]


class _EndlessLine(Exception):
    """Holds the line's number."""


def lines_of(stream: io.TextIOWrapper) -> Iterator[str]:
    for number in itertools.count(1):
        line = stream.readline(MAX_RECORD_CHARS + 2)
        if not line or line == "\x1a":  # The mark with which DOS ends a file.
            return
        if len(line) >= MAX_RECORD_CHARS + 2:
            raise _EndlessLine(number)
        yield line[:-2] + "\n" if line.endswith("\r\n") else line


def bounded(values: Values) -> Values:
    try:
        yield from values
    except _EndlessLine as error:
        yield error.args[0], Broken(TOO_LONG, skippable=False)


def line_records(stream: io.TextIOWrapper) -> Records:
    lines = enumerate((line.lstrip("\ufeff").rstrip("\r\n") for line in lines_of(stream)), 1)
    return bounded((number, line) for number, line in lines if line.strip())


def object_records(values: Values, choose: Choose, data: DataConfig) -> Records:
    """Of values that are dictionaries or bare strings. The first few settle which fields to use."""
    first, chosen = list(itertools.islice(values, SAMPLED)), False
    ahead = _ahead(values) if data.has_prompts and data.reading_rules > 1 else []
    for number, value in itertools.chain(first, ahead, values):
        if isinstance(value, _NESTED) and _too_deep(value):
            value = Broken(TOO_DEEP)
        elif isinstance(value, dict):
            if not chosen:
                sample, chosen = [record for _, record in first if record and isinstance(record, dict)] or [value], True
                for _, later in ahead:
                    sample += [later] * (isinstance(later, dict) and bool(set(later).difference(*sample)))
                names = list(dict.fromkeys(name for record in sample for name in record))
                textual = [name for record in sample for name, cell in record.items() if is_string(cell)]
                choose(Table(names, textual, [record for record in sample if not _too_deep(record)]))
        elif not isinstance(value, Broken) and (data.has_prompts or not is_string(value)):
            value = Broken("the record is not a JSON object")
        yield number, value


def _ahead(values: Values) -> list[tuple[int, Any]]:
    """More of the first records, since a prompt may have a part that only some of them need."""
    found, size = [], 0
    while size < READ_CHARS and (item := next(values, None)):
        found.append(item)
        size += 100 + sum(map(sys.getsizeof, item[1].values() if isinstance(item[1], dict) else ()))
    return found


def _too_deep(record: Any) -> bool:
    level = [record]
    for _ in range(MAX_NESTING):
        level = [
            child
            for node in level
            for child in (node.values() if isinstance(node, dict) else node)
            if isinstance(child, _NESTED)
        ]
        if not level:
            return False
    return True


def csv_records(place: str, stream: io.TextIOWrapper, tabs_first: bool, choose: Choose, data: DataConfig) -> Records:
    with _long_cells():
        yield from bounded(_csv_rows(place, lines_of(stream), "\t,;|" if tabs_first else ",;\t|", choose, data))


@scopes.shared
def _long_cells() -> Iterator[None]:
    """The csv module has one limit for all its readers."""
    before = csv.field_size_limit(max(csv.field_size_limit(), MAX_RECORD_CHARS))
    yield
    csv.field_size_limit(before)


def _csv_rows(place: str, lines: Iterator[str], delimiters: str, choose: Choose, data: DataConfig) -> Records:
    head, size = [], 0
    while size < READ_CHARS and (line := next(lines, None)):
        head.append(line)
        size += len(line)
    if head and (declared := re.match(r'"?sep=(.)"?\W*$', head[0], re.IGNORECASE)):
        delimiters, head[0] = declared[1], "\n"
    delimiter, spaced, titles, done, names, body = header = find_header(place, head, delimiters, data)
    if not names:
        return
    sample = [dict(zip(names, row, strict=True)) for row in body[:SAMPLED]]
    wanted = choose(Table(names, header.textual, sample, NO_HEADER * data.csv_header)).columns
    columns = {name: names.index(name) for name in wanted}
    reader = csv_reader(itertools.chain(head[done:], lines), delimiter, data, strict=True, skipinitialspace=spaced)
    yield from ((number, None) for number in titles)
    width = max(index for index, name in enumerate(names) if name.strip() or index in columns.values()) + 1
    while True:
        number = done + reader.line_num + 1
        try:
            row = next(reader)
        except StopIteration:
            return
        except csv.Error as error:
            hint = "If its quotation marks are ordinary characters, set data.csv_quotes=false"
            # An open quotation mark swallows the lines after it, so that skipping would lose more than one record.
            alone = done + reader.line_num == number
            yield number, Broken(TOO_LONG if "limit" in str(error) else f"bad quoting ({error}). {hint}", alone)
            continue
        if not any(map(str.strip, row)):
            continue
        if data.csv_header and row[1:] == names[1:] and row[0].lstrip("\ufeff") == names[0]:  # As in joined files.
            yield number, None
        elif len(row) < width or any(map(str.strip, row[len(names) :])):
            whole = "header" if data.csv_header else "table"
            yield number, Broken(f"the {whole} has {len(names)} cells and this record {len(row)}. Correct it")
        else:
            yield number, {name: row[index] for name, index in columns.items()}

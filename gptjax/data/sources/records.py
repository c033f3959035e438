"""Streams the records of JSON, CSV and line-by-line files, each as it stands or as what is wrong with it."""

import csv
import io
import itertools
import json
import re
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from gptjax.config.data import DataConfig
from gptjax.data.sources.choosing import Table, is_chat
from gptjax.data.sources.columns import NO_HEADER, csv_reader, find_header
from gptjax.data.sources.decoding import READ_CHARS
from gptjax.data.sources.fields import SAMPLED, Numeral, Selection, is_string
from gptjax.system import scopes

MAX_RECORD_CHARS = 1 << 26
MAX_NESTING = 100
TOO_LONG = f"the record is longer than the limit of {MAX_RECORD_CHARS:,} characters. Save long texts as text files"
_TOO_DEEP = f"the record nests deeper than the limit of {MAX_NESTING} levels"
_SPACE = re.compile(r"[\s\ufeff]*")
_JSON = json.JSONDecoder(strict=False, parse_float=Numeral)


class Broken(NamedTuple):
    problem: str
    skippable: bool = True
    """False if there is no telling where the next record begins."""


Records = Iterator[tuple[int, dict[str, Any] | str | Broken | None]]
"""Each after its line or row number. None stands for a title or a repeated header."""

Choose = Callable[[Table], Selection]
"""Hears of a file's fields before its first record, and says which of them are wanted."""

_Values = Iterator[tuple[int, Any]]


class _EndlessLine(Exception):
    """Holds the line's number."""


def _lines(stream: io.TextIOWrapper) -> Iterator[str]:
    for number in itertools.count(1):
        line = stream.readline(MAX_RECORD_CHARS + 2)
        if not line or line == "\x1a":  # The mark with which DOS ends a file.
            return
        if len(line) >= MAX_RECORD_CHARS + 2:
            raise _EndlessLine(number)
        yield line[:-2] + "\n" if line.endswith("\r\n") else line


def _bounded(values: _Values) -> _Values:
    try:
        yield from values
    except _EndlessLine as error:
        yield error.args[0], Broken(TOO_LONG, skippable=False)


def line_records(stream: io.TextIOWrapper) -> Records:
    lines = enumerate((line.lstrip("\ufeff").rstrip("\r\n") for line in _lines(stream)), 1)
    return _bounded((number, line) for number, line in lines if line.strip())


def json_records(stream: io.TextIOWrapper, start: str, named_json: bool, choose: Choose, data: DataConfig) -> Records:
    """`start`, the file's first characters, tells JSON Lines from JSON that spans lines."""
    start = start.lstrip()
    spans_lines = re.match(r"\[|\{\s*\n", start) or (named_json and re.match(r"[^\n]*[,\[{:]\s*\n", start))
    values = _json_values(stream) if spans_lines else _bounded(_json_lines(stream))
    return object_records(_unwrapped(values, data), choose, data)


def _json_lines(stream: io.TextIOWrapper) -> _Values:
    for number, line in enumerate(_lines(stream), 1):
        line = line.lstrip("\ufeff")  # Joined files have a mark each.
        if line and not line.isspace():
            try:
                yield number, _JSON.decode(line)
            except ValueError as error:
                yield number, Broken(f"not valid JSON ({getattr(error, 'msg', error)})")
            except RecursionError:
                yield number, Broken(_TOO_DEEP)


def _json_values(stream: io.TextIOWrapper) -> _Values:
    """The elements of arrays, or objects that span lines, without holding the whole file.

    ijson would refuse the NaN that Python writes, and would turn half of a surrogate pair into other text.
    """
    text, at, line, ended = "", 0, 1, False
    in_array = after_value = False
    while True:
        start = _SPACE.match(text, at).end()  # type: ignore[union-attr]
        at, line, symbol = start, line + text.count("\n", at, start), text[start : start + 1]
        if symbol and symbol in ("[" if not in_array else "]," if after_value else "]"):
            at, in_array, after_value = at + 1, symbol != "]", False
            continue
        if not symbol and ended and not in_array:
            return
        try:
            if in_array and after_value:
                raise json.JSONDecodeError("Expecting ',' or ']'", text, at)
            value, end = _JSON.raw_decode(text, at)
        except RecursionError:
            yield line, Broken(_TOO_DEEP, skippable=False)
            return
        except ValueError as error:
            problem, where = getattr(error, "msg", str(error)), getattr(error, "pos", at)
            if ended or not (problem.startswith("Unterminated") or where > len(text) - 16):
                line += text.count("\n", at, where)
                yield line, Broken(f"not valid JSON ({problem}). Correct the file", skippable=False)
                return
            if len(text) - at > MAX_RECORD_CHARS:
                yield line, Broken(TOO_LONG, skippable=False)
                return
            more = stream.read(max(READ_CHARS, len(text) - at))
            text, at, ended = text[at:] + more, 0, not more
        else:
            yield line, value
            at, line, after_value = end, line + text.count("\n", at, end), True


def _unwrapped(values: _Values, data: DataConfig) -> _Values:
    """Opens a file that is one object around its list of records, as in {"data": [...]}."""
    first = list(itertools.islice(values, 2))
    if len(first) == 1 and isinstance(wrapper := first[0][1], dict):
        lists = [value for value in wrapper.values() if isinstance(value, list) and value]
        if len(lists) == 1 and isinstance(lists[0][0], dict) and not _is_record(wrapper, lists[0][0], data):
            return ((first[0][0], record) for record in lists[0])
    return itertools.chain(first, values)


def _is_record(outer: dict[str, Any], inner: dict[str, Any], data: DataConfig) -> bool:
    keys, text = [key.casefold() for key in outer], (data.text_field or "text").casefold()
    if text in keys or data.reading_rules == 1:
        return text in keys
    named = [name for name in (data.text_field, *(name for _, name in data.prompt_parts)) if name]
    starts = {name.partition(".")[0] for name in named if name not in inner}
    return is_chat(outer) or any(start in outer and start not in inner for start in starts)


def object_records(values: _Values, choose: Choose, data: DataConfig) -> Records:
    """Of values that are dictionaries or bare strings. The first few settle which fields to use."""
    first, chosen = list(itertools.islice(values, SAMPLED)), False
    for number, value in itertools.chain(first, values):
        if isinstance(value, dict | list) and _too_deep(value):
            value = Broken(_TOO_DEEP)
        elif isinstance(value, dict):
            if not chosen:
                sample, chosen = [record for _, record in first if record and isinstance(record, dict)] or [value], True
                names = list(dict.fromkeys(name for record in sample for name in record))
                textual = [name for record in sample for name, cell in record.items() if is_string(cell)]
                choose(Table(names, textual, [record for record in sample if not _too_deep(record)]))
        elif not isinstance(value, Broken) and (data.has_prompts or not is_string(value)):
            value = Broken("the record is not a JSON object")
        yield number, value


def _too_deep(record: Any) -> bool:
    level = [record]
    for _ in range(MAX_NESTING):
        children = (child for node in level for child in (node.values() if isinstance(node, dict) else node))
        if not (level := [child for child in children if isinstance(child, dict | list)]):
            return False
    return True


def csv_records(place: str, stream: io.TextIOWrapper, tabs_first: bool, choose: Choose, data: DataConfig) -> Records:
    with _long_cells():
        yield from _bounded(_csv_rows(place, _lines(stream), "\t,;|" if tabs_first else ",;\t|", choose, data))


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

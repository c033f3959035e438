"""Streams the records of JSON, CSV and Parquet files, each as the cells that we use or as what is wrong with it."""

import csv
import io
import itertools
import json
import re
from collections.abc import Iterator
from typing import Any, NamedTuple

from gptjax.config.data import DataConfig
from gptjax.data.sources.columns import choose_columns, csv_reader, find_header
from gptjax.data.sources.decoding import READ_CHARS
from gptjax.system import scopes

MAX_RECORD_CHARS = 1 << 26
MAX_NESTING = 100
TOO_LONG = f"the record is longer than the limit of {MAX_RECORD_CHARS:,} characters. Save long texts as text files"
_TOO_DEEP = f"the record nests deeper than the limit of {MAX_NESTING} levels"
_SPACE = re.compile(r"[\s\ufeff]*")


class Cells(NamedTuple):
    text: Any
    prompt: Any = ""


class Broken(NamedTuple):
    problem: str
    skippable: bool = True
    """False if there is no telling where the next record begins."""


Records = Iterator[tuple[int, Cells | Broken | None]]
"""Each after its line or row number. None stands for a title or a repeated header."""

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


def json_records(place: str, stream: io.TextIOWrapper, start: str, named_json: bool, data: DataConfig) -> Records:
    """`start`, the file's first characters, tells JSON Lines from JSON that spans lines."""
    start = start.lstrip()
    spans_lines = re.match(r"\[|\{\s*\n", start) or (named_json and re.match(r"[^\n]*[,\[{:]\s*\n", start))
    values = _json_values(stream) if spans_lines else _bounded(_json_lines(stream))
    return cells_of(place, _unwrapped(values, data), data)


def _json_lines(stream: io.TextIOWrapper) -> _Values:
    decode = json.JSONDecoder(strict=False).decode
    for number, line in enumerate(_lines(stream), 1):
        line = line.lstrip("\ufeff")  # Joined files have a mark each.
        if line and not line.isspace():
            try:
                yield number, decode(line)
            except ValueError as error:
                yield number, Broken(f"not valid JSON ({getattr(error, 'msg', error)})")
            except RecursionError:
                yield number, Broken(_TOO_DEEP)


def _json_values(stream: io.TextIOWrapper) -> _Values:
    """The elements of arrays, or objects that span lines, without holding the whole file."""
    decode = json.JSONDecoder(strict=False).raw_decode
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
            value, end = decode(text, at)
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
        has_text = (data.text_field or "text").casefold() in map(str.casefold, wrapper)
        if len(lists) == 1 and isinstance(lists[0][0], dict) and not has_text:
            return ((first[0][0], record) for record in lists[0])
    return itertools.chain(first, values)


def cells_of(place: str, values: _Values, data: DataConfig) -> Records:
    """Of records that are dictionaries or bare strings. The first few settle which keys to use."""
    first = list(itertools.islice(values, 16))
    columns: tuple[str, str | None] | None = None
    for number, value in itertools.chain(first, values):
        if isinstance(value, dict | list) and _too_deep(value):
            value = Broken(_TOO_DEEP)
        elif isinstance(value, dict):
            if columns is None:
                cells = [cell for _, v in first if isinstance(v, dict) for cell in v.items()] or value.items()
                names = list(dict.fromkeys(name for name, _ in cells))
                textual = [name for name, cell in cells if isinstance(cell, str | bytes)]
                columns = choose_columns(place, names, textual, data)
            try:
                value = Cells(value[columns[0]], "" if columns[1] is None else value[columns[1]])
            except KeyError as error:
                keys = ", ".join(repr(key[:60]) for key in itertools.islice(value, 40))
                value = Broken(f"the record has no {error}" + (f", only {keys}" if keys else ""))
        elif isinstance(value, str) and not data.prompt_field:
            value = Cells(value)
        elif not isinstance(value, Broken):
            value = Broken("the record is not a JSON object")
        yield number, value


def _too_deep(record: Any) -> bool:
    level = [record]
    for _ in range(MAX_NESTING):
        children = (child for node in level for child in (node.values() if isinstance(node, dict) else node))
        if not (level := [child for child in children if isinstance(child, dict | list)]):
            return False
    return True


def csv_records(place: str, stream: io.TextIOWrapper, tabs_first: bool, data: DataConfig) -> Records:
    with _long_cells():
        yield from _bounded(_csv_rows(place, _lines(stream), "\t,;|" if tabs_first else ",;\t|", data))


@scopes.shared
def _long_cells() -> Iterator[None]:
    """The csv module has one limit for all its readers."""
    before = csv.field_size_limit(max(csv.field_size_limit(), MAX_RECORD_CHARS))
    yield
    csv.field_size_limit(before)


def _csv_rows(place: str, lines: Iterator[str], delimiters: str, data: DataConfig) -> Records:
    head, size = [], 0
    while size < READ_CHARS and (line := next(lines, None)):
        head.append(line)
        size += len(line)
    if head and (declared := re.match(r'"?sep=(.)"?\W*$', head[0], re.IGNORECASE)):
        delimiters, head[0] = declared[1], "\n"
    delimiter, spaced, titles, done, names, textual = find_header(place, head, delimiters, data)
    if not names:
        return
    text, prompt = choose_columns(place, names, textual, data)
    columns = {name: names.index(name) for name in (text, prompt) if name is not None}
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
        if row[1:] == names[1:] and row[0].lstrip("\ufeff") == names[0]:  # As in joined files.
            yield number, None
        elif len(row) < width or any(map(str.strip, row[len(names) :])):
            yield number, Broken(f"the header has {len(names)} cells and this record {len(row)}. Correct it")
        else:
            yield number, Cells(row[columns[text]], "" if prompt is None else row[columns[prompt]])


def parquet_records(place: str, stream: Any, data: DataConfig) -> Records:
    """Reads only the columns that we use, a few megabytes at a time."""
    import pyarrow
    import pyarrow.parquet

    try:
        table = pyarrow.parquet.ParquetFile(stream, buffer_size=1 << 20, pre_buffer=False)
        schema = table.schema_arrow
        textual = [f.name for f in schema if re.match(r"(large_|dictionary<values=)*string", str(f.type))]
        text, prompt = choose_columns(place, schema.names, textual, data)
        columns, number = [text] if prompt is None else [text, prompt], itertools.count(1)
        metadata = table.metadata
        for group in range(table.num_row_groups):
            about = metadata.row_group(group)
            rows = min(1024, max(1, about.num_rows * (4 << 20) // max(1, about.total_byte_size)))
            for batch in table.iter_batches(rows, [group], columns, use_threads=False):
                for cells in zip(*(batch[name].to_pylist() for name in columns), strict=True):
                    yield next(number), Cells(*cells)
    except pyarrow.ArrowException as error:
        raise OSError(error) from None

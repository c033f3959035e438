"""Streams the rows of Parquet and Arrow files, with only the columns that are wanted."""

import contextlib
import itertools
import re
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from gptjax.config.data import DataConfig
from gptjax.data.sources import decoding
from gptjax.data.sources.choosing import Table
from gptjax.data.sources.fields import SAMPLED
from gptjax.data.sources.records import Choose, Records

_MOST_ROWS = 1024


def parquet_records(stream: Any, choose: Choose, data: DataConfig) -> Records:
    """Reads a few megabytes at a time."""
    import pyarrow.parquet

    def batches(columns: list[str]) -> Iterator[Any]:
        for group in range(table.num_row_groups):
            about = metadata.row_group(group)
            rows = min(_MOST_ROWS, max(1, about.num_rows * (4 << 20) // max(1, about.total_byte_size)))
            yield from table.iter_batches(rows, [group], columns, use_threads=False)

    with _as_damage():
        table = pyarrow.parquet.ParquetFile(stream, buffer_size=1 << 20, pre_buffer=False)
        schema, metadata = table.schema_arrow, table.metadata
        about = _table(schema, lambda: next(batches(schema.names), None), data)
        columns = choose(about).columns
        yield from _rows(batches(columns), columns)


def arrow_records(stream: Any, choose: Choose, data: DataConfig) -> Records:
    """`datasets` saves Arrow's streaming format. Others, such as pandas, save its file format."""
    import pyarrow.ipc

    with _as_damage():
        if stream.peek(6).startswith(b"ARROW1"):
            reader = pyarrow.ipc.open_file(decoding.seekable(stream))
            batches: Iterator[Any] = map(reader.get_batch, range(reader.num_record_batches))
        else:
            batches = iter(reader := pyarrow.ipc.open_stream(stream))
        first = next(batches, None)
        columns = choose(_table(reader.schema, lambda: first, data)).columns
        yield from _rows(itertools.chain([first] * bool(first), batches), columns)


@contextlib.contextmanager
def _as_damage() -> Iterator[None]:
    import pyarrow

    try:
        yield
    except (pyarrow.ArrowException, ValueError, OverflowError) as error:
        raise OSError(error) from None


def _table(schema: Any, first_batch: Callable[[], Any], data: DataConfig) -> Table:
    textual = [f.name for f in schema if re.match(r"(large_|dictionary<values=)*string", str(f.type))]
    if (not data.has_prompts and (data.text_field or "text") in textual) or not (batch := first_batch()):
        return Table(schema.names, textual, [])  # The other columns, which may be far larger, are never fetched.
    records: list[dict[str, Any]] = [{} for _ in range(min(SAMPLED, len(batch)))]
    for name, column in zip(batch.schema.names, batch.columns, strict=True):
        with contextlib.suppress(ValueError, OverflowError):  # Python has no form for some times.
            for record, value in zip(records, _cells(column[:SAMPLED]), strict=True):
                record[name] = value
    return Table(schema.names, textual, records)


def _rows(batches: Iterable[Any], columns: list[str]) -> Records:
    slices = (batch[at : at + _MOST_ROWS] for batch in batches for at in range(0, len(batch), _MOST_ROWS))
    rows = (row for part in slices for row in zip(*(_cells(part[name]) for name in columns), strict=True))
    return enumerate((dict(zip(columns, row, strict=True)) for row in rows), 1)


def _cells(column: Any) -> list[Any]:
    if column.type == "float32":  # Python would spell its 0.1 with 17 digits.
        column = column.cast("string").cast("float64")
    return column.to_pylist()

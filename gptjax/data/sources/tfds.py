"""Reads TensorFlow Datasets, in each of their file formats, without TensorFlow."""

import contextlib
import dataclasses
import itertools
import os
import re
import shutil
import struct
import sys
import tempfile
from collections.abc import Iterator
from functools import partial
from typing import Any

from gptjax.config.data import DataConfig
from gptjax.data.sources.file import File
from gptjax.data.sources.local_files import local_files
from gptjax.data.sources.remote import may_pass
from gptjax.data.sources.remote_files import bucket_files
from gptjax.system import tfds_internals
from gptjax.system.errors import Error, Outage, require
from gptjax.system.files import as_path, is_remote


@tfds_internals.adapted()
def tfds_files(source: str, data: DataConfig) -> list[File]:
    """The files of `tfds:NAME[/CONFIG][:VERSION][:SPLIT]`, which is built first if need be."""
    match = re.fullmatch(r"tfds:([^:]+(?::[\d*]+\.[\d*]+\.[\d*]+)?)(?::(.+))?", source)
    if not match:
        raise Error(f"Cannot read {source}. Write tfds:NAME or tfds:NAME:SPLIT.")
    name, split = match[1], match[2] or "train"
    builder = _builder(name, data.tfds_dir and str(as_path(data.tfds_dir)))
    try:
        instructions = builder.info.splits[split].file_instructions
    except (KeyError, ValueError, AssertionError):
        raise Error(f"tfds:{name} has no split {split!r}. Choose from: {', '.join(builder.info.splits)}.") from None
    folder = str(as_path(builder.data_dir))
    stored = {file.path: file for file in (bucket_files if is_remote(folder) else local_files)(folder)}
    files = []
    for instruction in instructions:
        file = stored.get(str(as_path(instruction.filename)))
        if file is None:
            raise Error(f"{instruction.filename} is missing. Copy or build the dataset again.")
        start, stop = instruction.skip, instruction.skip + instruction.take
        records = partial(_records, file, builder.info.features, start, stop)
        files.append(dataclasses.replace(file, stamp=f"{file.stamp} {start} {stop}", records=records))
    return files


def _builder(name: str, folder: str | None) -> Any:
    import tensorflow_datasets as tfds

    if folder and (builder := tfds_internals.built_in(folder, name)):
        return builder
    try:
        builder = tfds.builder(name, data_dir=folder)
        if not builder.is_prepared():
            with contextlib.redirect_stdout(sys.stderr):
                builder.download_and_prepare(file_format="parquet")  # ArrayRecord is for Linux only.
    except tfds.core.DatasetNotFoundError as error:
        nearest = tfds_internals.nearest_name(error)
        raise Error(
            f"TensorFlow Datasets has no dataset {name}. Check the name, or set data.tfds_dir to the folder "
            "it is built in." + (f" Did you mean {nearest}?" if nearest else "")
        ) from None
    except Exception as error:  # Each dataset's own code may raise anything.
        if may_pass(error):
            raise Outage(f"TensorFlow Datasets could not fetch {name} ({error}). Run the same command later.") from None
        raise Error(
            f"TensorFlow Datasets could not build {name} ({type(error).__name__}: {str(error).strip()[:500]}). "
            f"Install what it lacks, or build it elsewhere with `tfds build {name}` and set data.tfds_dir."
        ) from None
    return builder


def _records(file: File, features: Any, start: int, stop: int) -> Iterator[dict[str, Any]]:
    kind = os.path.splitext(file.name)[1].partition("-")[0]
    require(kind in _READERS, f"Cannot read {file.path}. Build the dataset as Parquet, ArrayRecord or TFRecord.")
    count = 0
    for count, example in enumerate(itertools.islice(_READERS[kind](file), start, stop), 1):  # noqa: B007
        yield features.deserialize_example_np(example)
    if count < stop - start:
        raise EOFError("it holds fewer records than the dataset's description says")


def _parquet(file: File) -> Iterator[bytes]:
    import pyarrow.parquet

    with file.open() as stream:
        try:
            for batch in pyarrow.parquet.ParquetFile(stream, pre_buffer=False).iter_batches(256):
                yield from batch.column(0).to_pylist()
        except pyarrow.ArrowException as error:
            raise OSError(error) from None


def _array_record(file: File) -> Iterator[bytes]:
    try:
        from array_record.python.array_record_module import ArrayRecordReader
    except ImportError:
        raise Error(
            f"{file.path} needs the array_record package, which comes with gptjax only on Linux. Install it, or "
            "build the dataset as Parquet: name an empty folder in data.tfds_dir."
        ) from None

    try:
        with _on_disk(file) as path, contextlib.closing(ArrayRecordReader(path)) as reader:
            for start in range(0, reader.num_records(), 256):
                yield from reader.read(start, min(start + 256, reader.num_records()))
    except RuntimeError as error:
        raise OSError(error) from None


@contextlib.contextmanager
def _on_disk(file: File) -> Iterator[str]:
    if not is_remote(file.path):
        yield file.path
        return
    with file.open() as stream, tempfile.NamedTemporaryFile() as copy:
        shutil.copyfileobj(stream, copy)
        copy.flush()
        yield copy.name


def _tfrecord(file: File) -> Iterator[bytes]:
    """Each record is a length and the content, each followed by its checksum."""
    import google_crc32c

    def checked(size: int) -> bytes:
        content = stream.read(size)
        crc = google_crc32c.value(content)
        if stream.read(4) != struct.pack("<I", ((crc >> 15 | crc << 17) + 0xA282EAD8) & 0xFFFFFFFF):
            raise OSError("a record's checksum is wrong")
        return content

    stream: Any
    with file.open() as stream:
        while stream.peek(1):
            yield checked(int.from_bytes(checked(8), "little"))


_READERS = {".parquet": _parquet, ".array_record": _array_record, ".tfrecord": _tfrecord}

"""Reads TensorFlow Datasets, in each of their file formats, without TensorFlow."""

import contextlib
import dataclasses
import itertools
import os
import re
import shlex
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
from gptjax.system.bucket import reaching
from gptjax.system.console import warn
from gptjax.system.errors import Error, Outage, require
from gptjax.system.files import as_path, is_remote, write_atomic

_SOURCE = re.compile(r"tfds:([^:]+(?::[\d*]+\.[\d*]+\.[\d*]+)?)(?::(.+))?")
_BUILT_WHOLE = "built_by_gptjax.txt"  # Version 0.1.0 would have built this dataset short.


@tfds_internals.adapted()
def tfds_files(source: str, data: DataConfig) -> list[File]:
    """The files of `tfds:NAME[/CONFIG][:VERSION][:SPLIT]`, which is built first if need be."""
    match = _SOURCE.fullmatch(source)
    if not match:
        raise Error(f"Cannot read {source}. Write tfds:NAME or tfds:NAME:SPLIT.")
    name, split = match[1], match[2] or "train"
    builder = _builder(name, data)
    try:
        shards = builder.info.splits[split].file_instructions
    except (KeyError, ValueError, AssertionError):
        raise Error(f"tfds:{name} has no split {split!r}. Choose from: {', '.join(builder.info.splits)}.") from None
    folder = str(as_path(builder.data_dir))
    stored = {file.path: file for file in (bucket_files if is_remote(folder) else local_files)(folder)}
    thinned = data.reading_rules == 1 and f"{folder}/{_BUILT_WHOLE}" in stored
    files = []
    for shard in shards:
        file = stored.get(str(as_path(shard.filename)))
        if file is None:
            raise Error(f"{shard.filename} is missing. Copy or build the dataset again.")
        stamp = f"{file.stamp} {shard.skip} {shard.skip + shard.take}" + " thinned" * thinned
        records = partial(_records, file, builder.info.features, shard, thinned)
        files.append(dataclasses.replace(file, stamp=stamp, records=records))
    if shards:  # The writer lost records from every shard of over 100, so the longest tells.
        file, shard = max(zip(files, shards, strict=True), key=lambda pair: pair[1].examples_in_shard)
        _require_whole(source, file, shard.examples_in_shard, thinned, data)
    return files


def tfds_validation(data: DataConfig, *otherwise: str) -> str | None:
    """The source that is the dataset's own validation split, if `data.source` is a dataset and names no split."""
    match = _SOURCE.fullmatch(data.source)
    if not match or match[2] or data.reading_rules == 1:
        return None
    with tfds_internals.adapted():
        splits = list(_builder(match[1], data).info.splits)
    wanted = ("validation", "valid", "dev", *otherwise)
    return next((f"{data.source}:{split}" for split in wanted if split in splits), None)


def _require_whole(source: str, file: File, length: int, thinned: bool, data: DataConfig) -> None:
    """Before any prepared data is looked for. A run that began on a short dataset goes on with it."""
    import pyarrow.parquet

    if _kind(file) != ".parquet":
        return
    try:
        with reaching(file.path), file.open() as stream:
            found = pyarrow.parquet.read_metadata(stream).num_rows
    except (OSError, pyarrow.ArrowException):  # Its reader will say what is wrong.
        return
    if thinned and length > 100:
        warn(f"this run reads only the records of {source} that gptjax 0.1.0 kept. A new run would read them all.")
    elif found < length:
        folder = os.path.dirname(file.path)
        move = ["gcloud", "storage", "mv"] if is_remote(folder) else ["mv"]
        finding = (
            f"{source} was built short: {file.name} holds {found:,} of its {length:,} records. gptjax 0.1.0 and "
            "TFDS's own Parquet writer both lose records."
        )
        command = f"{shlex.join([*move, folder, f'{folder}.short'])} && {_prepare_command(source, data.tfds_dir)}"
        require(data.reading_rules == 1, f"{finding} Build it again:\n  {command}")
        warn(f"{finding} This run goes on with those that it began with. For a new run, build it again:\n  {command}")


def _builder(name: str, data: DataConfig) -> Any:
    import tensorflow_datasets as tfds

    folder = data.tfds_dir and str(as_path(data.tfds_dir))
    if folder and (builder := tfds_internals.built_in(folder, name)):
        return builder
    try:
        builder = tfds.builder(name, data_dir=folder)
        if not builder.is_prepared():
            with contextlib.redirect_stdout(sys.stderr):
                builder.download_and_prepare(file_format="parquet")  # ArrayRecord is for Linux only.
            write_atomic(as_path(builder.data_dir) / _BUILT_WHOLE, b"With every record.\n")
    except tfds.core.DatasetNotFoundError as error:
        nearest = tfds_internals.nearest_name(error)
        raise Error(
            f"TensorFlow Datasets has no dataset {name}. Check the name, or set data.tfds_dir to the folder "
            "it is built in." + (f" Did you mean {nearest}?" if nearest else "")
        ) from None
    except Exception as error:  # Each dataset's own code may raise anything.
        if may_pass(error):
            raise Outage(f"TensorFlow Datasets could not fetch {name} ({error}). Run the same command later.") from None
        if isinstance(error, ImportError) and "apache_beam" in str(error):
            raise Error(
                f"TensorFlow Datasets needs Apache Beam to build {name}, which may take days on one machine. To build "
                f"it here, run:\n  pip install apache-beam && {_prepare_command(f'tfds:{name}', folder)}"
            ) from None
        build = shlex.join(["tfds", "build", name, *([f"--data_dir={folder}"] if folder else [])])
        raise Error(
            f"TensorFlow Datasets could not build {name} ({type(error).__name__}: {str(error).strip()[:500]}). "
            f"Install what it lacks, or build it with `{build}` where TensorFlow and mlcroissant are installed."
        ) from None
    return builder


def _prepare_command(source: str, folder: str | None) -> str:
    flags = [f"--config.data.source={source}", *([f"--config.data.tfds_dir={folder}"] if folder else [])]
    return shlex.join(["gptjax", "prepare", "--config=tiny", *flags])


def _kind(file: File) -> str:
    return os.path.splitext(file.name)[1].partition("-")[0]


def _records(file: File, features: Any, shard: Any, thinned: bool) -> Iterator[dict[str, Any]]:
    """Those that `shard` takes of its file, which must hold as many as the dataset's metadata says."""
    read = _READERS.get(_kind(file))
    if read is None:
        raise Error(f"Cannot read {file.path}. Build the dataset as Parquet, ArrayRecord or TFRecord.")
    examples = tfds_internals.left_by_parquet_writer(read(file)) if thinned else read(file)
    count, stop = 0, shard.skip + shard.take
    for count, example in enumerate(examples if shard.takes_all else itertools.islice(examples, stop), 1):
        if count > shard.skip:
            yield features.deserialize_example_np(example)
    if count != stop:
        raise OSError(f"it holds {count:,} records, and the dataset's metadata says {shard.examples_in_shard:,}")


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

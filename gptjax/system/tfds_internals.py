"""What we use of TFDS that it doesn't promise, so that it works without TensorFlow or Google's own bucket."""

import importlib.util
import io
import itertools
import os
import re
import shutil
from collections.abc import Iterable, Iterator
from types import SimpleNamespace
from typing import Any

from etils import epath

from gptjax.system import bucket_path, scopes
from gptjax.system.files import PathLike


def _open(path: PathLike, mode: str = "r") -> Any:
    stream: Any = epath.Path(path).open(mode[0] + "b")
    return stream if "b" in mode else io.TextIOWrapper(stream, "utf-8", newline="\n")  # Line ends stay as they are.


def _glob(pattern: PathLike) -> list[str]:
    parts = epath.Path(pattern).parts
    fixed = next((index for index, part in enumerate(parts) if set(part) & set("*?[")), len(parts) - 1)
    return sorted(map(os.fspath, epath.Path(*parts[:fixed]).glob("/".join(parts[fixed:]))))


def _walk(top: PathLike) -> Iterator[tuple[str, list[str], list[str]]]:
    entries = sorted(epath.Path(top).iterdir())
    folders = [entry.name for entry in entries if entry.is_dir()]
    yield os.fspath(top), folders, [entry.name for entry in entries if entry.name not in folders]
    for name in folders:
        yield from _walk(os.path.join(top, name))


def _copy(source: PathLike, target: PathLike, overwrite: bool = False) -> None:
    with _open(source, "rb") as incoming, _open(target, "wb") as outgoing:
        shutil.copyfileobj(incoming, outgoing)


class _Errors:
    """TFDS names TensorFlow's errors in `except` clauses. Without it, none is ever raised."""

    def __getattr__(self, name: str) -> type[Exception]:
        return type(name, (Exception,), {})


# TensorFlow's file functions are all that most text datasets need of it.
_GFILE = SimpleNamespace(
    GFile=_open,
    glob=_glob,
    walk=_walk,
    copy=_copy,
    exists=lambda path: epath.Path(path).exists(),
    isdir=lambda path: epath.Path(path).is_dir(),
    listdir=lambda path: sorted(entry.name for entry in epath.Path(path).iterdir()),
    makedirs=lambda path: epath.Path(path).mkdir(parents=True, exist_ok=True),
    remove=lambda path: epath.Path(path).unlink(),
    rmtree=lambda path: epath.Path(path).rmtree(),
)
_TENSORFLOW = {
    "io": SimpleNamespace(gfile=_GFILE),
    "compat": SimpleNamespace(as_text=os.fsdecode, as_bytes=os.fsencode),
    "errors": _Errors(),
}
# Left alone, it holds 1 GB in memory, then opens 1,000 files, which many systems forbid. The order stays the same.
SHUFFLING = {"MAX_MEM_BUFFER_SIZE": 128 << 20, "BUCKETS_NUMBER": 128}


def _batched(items: Iterable[Any], size: int) -> Iterator[list[Any]]:
    items = iter(items)
    while batch := list(itertools.islice(items, size)):
        yield batch


def left_by_parquet_writer(records: Iterator[bytes]) -> Iterator[bytes]:
    """What TFDS 4.9.10 keeps of a shard: batches of 100, with a gap between them that grows by 100 each time."""
    for gap in itertools.count(0, 100):
        if not (batch := list(itertools.islice(records, gap, gap + 100))):
            return
        yield from batch


@scopes.shared
def adapted() -> Iterator[None]:
    """Hold this around each use of a builder."""
    from tensorflow_datasets.core import file_adapters, shuffle
    from tensorflow_datasets.core.utils import gcs_utils
    from tensorflow_datasets.core.utils.lazy_imports_utils import tensorflow as lazy

    with (
        # TFDS reaches TensorFlow through one lazy object, whose own attributes come before the import.
        scopes.entries(vars(lazy), {} if importlib.util.find_spec("tensorflow") else _TENSORFLOW),
        # Otherwise it looks for a copy on Cloud Storage, which takes minutes to fail without credentials.
        scopes.entries(vars(gcs_utils), {"_is_gcs_disabled": True}),
        scopes.entries(vars(file_adapters), {"_batched": _batched}),  # Its own loses records.
        scopes.entries(vars(shuffle), SHUFFLING),
        bucket_path.by_default(),
    ):
        yield


def built_in(folder: str, name: str) -> Any:
    """The builder of a dataset that lies there, whether or not TFDS has its code; or None."""
    from tensorflow_datasets.core import DatasetNotFoundError, read_only_builder

    try:
        return read_only_builder.builder_from_files(name, data_dir=folder)
    except DatasetNotFoundError:
        return None


def nearest_name(not_found: Exception) -> str | None:
    """The dataset that TFDS suggests in its message."""
    nearest = re.search(r"Did you mean: .*-> (\S+)", str(not_found))
    return nearest[1] if nearest else None

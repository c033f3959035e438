"""What we use of TFDS that it doesn't promise, so that it works without TensorFlow or Google's own bucket."""

import importlib.util
import io
import os
import re
from collections.abc import Iterator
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


# TensorFlow's file functions are all that most text datasets need of it.
_GFILE = SimpleNamespace(
    GFile=_open,
    glob=_glob,
    exists=lambda path: epath.Path(path).exists(),
    isdir=lambda path: epath.Path(path).is_dir(),
    listdir=lambda path: sorted(entry.name for entry in epath.Path(path).iterdir()),
)


@scopes.shared
def adapted() -> Iterator[None]:
    """Hold this around each use of a builder."""
    from tensorflow_datasets.core.utils import gcs_utils
    from tensorflow_datasets.core.utils.lazy_imports_utils import tensorflow as lazy

    stand_ins = {"io": SimpleNamespace(gfile=_GFILE), "compat": SimpleNamespace(as_text=os.fsdecode)}
    with (
        # TFDS reaches TensorFlow through one lazy object, whose own attributes come before the import.
        scopes.entries(vars(lazy), {} if importlib.util.find_spec("tensorflow") else stand_ins),
        # Otherwise it looks for a copy on Cloud Storage, which takes minutes to fail without credentials.
        scopes.entries(vars(gcs_utils), {"_is_gcs_disabled": True}),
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

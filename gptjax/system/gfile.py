"""Stands in for TensorFlow's file functions, which are all that most of TFDS's text datasets need of it."""

import contextlib
import importlib.util
import io
import os
from collections.abc import Iterator
from types import SimpleNamespace
from typing import Any

from etils import epath

from gptjax.system.files import PathLike


def _open(path: PathLike, mode: str = "r") -> Any:
    stream: Any = epath.Path(path).open(mode[0] + "b")
    return stream if "b" in mode else io.TextIOWrapper(stream, "utf-8", newline="\n")  # Line ends stay as they are.


def _glob(pattern: PathLike) -> list[str]:
    parts = epath.Path(pattern).parts
    fixed = next((index for index, part in enumerate(parts) if set(part) & set("*?[")), len(parts) - 1)
    return sorted(map(os.fspath, epath.Path(*parts[:fixed]).glob("/".join(parts[fixed:]))))


_GFILE = SimpleNamespace(
    GFile=_open,
    glob=_glob,
    exists=lambda path: epath.Path(path).exists(),
    isdir=lambda path: epath.Path(path).is_dir(),
    listdir=lambda path: sorted(entry.name for entry in epath.Path(path).iterdir()),
)


@contextlib.contextmanager
def without_tensorflow() -> Iterator[None]:
    """TFDS reaches TensorFlow through one lazy object, whose own attributes come before the import."""
    from tensorflow_datasets.core.utils.lazy_imports_utils import tensorflow as lazy

    stand_ins = {"io": SimpleNamespace(gfile=_GFILE), "compat": SimpleNamespace(as_text=os.fsdecode)}
    if importlib.util.find_spec("tensorflow"):
        stand_ins.clear()
    vars(lazy).update(stand_ins)
    try:
        yield
    finally:
        for name in stand_ins:
            del vars(lazy)[name]

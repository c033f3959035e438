"""A file of a source, wherever it lies, and what its name tells."""

import dataclasses
import io
import os
import re
from collections.abc import Callable, Iterator
from typing import Any, BinaryIO
from urllib.parse import unquote, urldefrag, urlsplit

from gptjax.system.files import is_remote

PREPARATION = "preparation.json"  # It marks a folder of prepared data, which is no part of a source.
_COMPRESSED = re.compile(r"\.(gz|gzip|zst|zstd|bz2|xz)$")
_FORMAT_OF = {".txt": "text", ".csv": "csv", ".tsv": "tsv", ".tab": "tsv", ".bin": "tokens"}
_FORMAT_OF |= dict.fromkeys((".json", ".jsonl", ".ndjson", ".jsonlines"), "json")
_FORMAT_OF |= dict.fromkeys((".parquet", ".pq"), "parquet")
_FORMAT_OF |= dict.fromkeys((".arrow", ".feather"), "arrow")


@dataclasses.dataclass(frozen=True)
class File:
    path: str
    size: int
    stamp: str
    """Changes whenever the content does."""
    open: Callable[[], BinaryIO] = io.BytesIO
    format: str | None = None
    records: Callable[[], Iterator[dict[str, Any]]] | None = None
    """Stands in for `open` where a library does the reading."""
    stray: bool = False
    """Whether a folder or glob swept it up, so that it may be skipped if it is not text."""
    skip: str | None = None
    """Why it is not to be read."""
    inode: tuple[int, int] | None = None

    @property
    def identity(self) -> object:
        """The same by whatever link or spelling the file is reached."""
        if is_remote(self.path):
            return unquote(urldefrag(self.path).url) if self.path.startswith("http") else self.path
        return self.inode or os.path.realpath(self.path)

    @property
    def name(self) -> str:
        path = unquote(urlsplit(self.path).path) if self.path.startswith("http") else self.path
        return os.path.basename(path)

    @property
    def named_format(self) -> str | None:
        """The format that its name tells."""
        return _FORMAT_OF.get(self.suffix)

    @property
    def named_compressed(self) -> bool:
        return bool(_COMPRESSED.search(self.name.lower()))

    @property
    def suffix(self) -> str:
        return os.path.splitext(_COMPRESSED.sub("", self.name.lower()))[1]


def is_hidden(name: str) -> bool:
    return name.startswith((".", "~$")) or name.lower() in ("__macosx", "__pycache__", "thumbs.db", "desktop.ini")

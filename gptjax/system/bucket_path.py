"""Paths that mean just what they say, on a disk or through our own client for a bucket. It rests on epath's privates.

Left alone, epath remembers listings, which go stale when another host writes. Where TensorFlow is installed, as in
Colab, it goes through that instead, and raises its errors. Its own switches for both are process-wide. It also takes
a path's brackets and stars for a pattern, even as it deletes, and leaves names that end in ~ out of a listing.
"""

import base64
import contextlib
import fnmatch
import functools
import glob
import hashlib
import os
from collections.abc import Iterator
from typing import Any, Self

from etils.epath import backend, gpath, register

from gptjax.system import bucket, scopes


class _Backend(backend._FileSystemSpecBackend):
    @functools.cached_property
    def _client(self) -> Any:
        return bucket.filesystem()

    def fs(self, path: Any) -> Any:
        return self._client if os.fspath(path).startswith("gs://") else super().fs(path)  # As after `relative_to`.

    def listdir(self, path: Any) -> list[str]:
        """Without the marker that the console leaves in a folder that it makes."""
        inside = f"{self.fs(path)._strip_protocol(path).rstrip('/')}/"
        names = (name.removeprefix(inside) for name in self.fs(path).ls(path, detail=False) if name.startswith(inside))
        return [name.rstrip("/") for name in names if name]

    def remove(self, path: Any) -> None:
        self.fs(path).rm_file(path)

    def rmtree(self, path: Any) -> None:
        if not glob.has_magic(path):  # The client deletes in batches, and a hierarchical bucket's folders too.
            return super().rmtree(path)
        for name in self.fs(path).find(path):
            self.fs(path).rm_file(name)

    def rename(self, path: Any, dst: Any) -> None:
        client = self.fs(path)
        source, target = client._strip_protocol(path), client._strip_protocol(dst)
        for name in client.find(source):
            client.cp_file(name, target + name.removeprefix(source))
        self.rmtree(path)


class BucketPath(gpath.PosixGPath):
    """Paths made from it keep its class, and so does `epath.Path(path)`, with which Orbax takes one in."""

    _backend: Any = _Backend()

    def write_bytes(self, data: Any) -> int:
        """In one request. What a failed upload through an open file leaves behind also crashes Python 3.12.1."""
        self._backend.fs(self).pipe_file(os.fspath(self), bytes(data))
        return len(data)

    def publish(self, content: bytes) -> None:
        """Writes, unless another process has written the same. An object takes only one write a second."""
        client, path = self._backend.fs(self), os.fspath(self)
        try:
            stored = client.info(path).get("md5Hash", "")
        except FileNotFoundError:
            try:
                client.pipe_file(path, content, mode="create")
            except FileExistsError:
                self.publish(content)
        else:
            if base64.b64decode(stored) != hashlib.md5(content, usedforsecurity=False).digest():
                self.write_bytes(content)

    def write_text(self, data: str, *_: Any, **__: Any) -> int:
        self.write_bytes(data.encode())
        return len(data)

    def glob(self, pattern: str) -> Iterator[Self]:
        first, _, rest = pattern.partition("/")
        with contextlib.suppress(FileNotFoundError):
            for path in self.iterdir():
                if fnmatch.fnmatchcase(path.name, first):
                    yield from path.glob(rest) if rest else [path]


class DiskPath(gpath.PosixGPath):
    _uri_scheme = None  # Else a folder in /gs, /s3, /az or /hf would stand for a URL.

    def iterdir(self) -> Iterator[Self]:
        return (self / name for name in os.listdir(self))

    def glob(self, pattern: str) -> Iterator[Self]:
        return (self / name for name in glob.glob(pattern, root_dir=self))


def by_default() -> contextlib.AbstractContextManager[None]:
    """For a library that makes its paths from text."""
    return scopes.entries(register._URI_PREFIXES_TO_CLS, {"gs://": BucketPath})

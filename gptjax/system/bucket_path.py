"""A path on a bucket that always goes through our own client. It rests on epath's private classes.

Left alone, epath remembers listings, which go stale when another host writes. Where TensorFlow is installed, as in
Colab, it goes through that instead, and raises its errors. Its own switches for both are process-wide.
"""

import contextlib
import functools
import os
from typing import Any

from etils.epath import backend, gpath, register

from gptjax.system import bucket, scopes


class _Backend(backend._FileSystemSpecBackend):
    @functools.cached_property
    def _client(self) -> Any:
        return bucket.filesystem()

    def fs(self, path: Any) -> Any:
        return self._client if os.fspath(path).startswith("gs://") else super().fs(path)  # As after `relative_to`.


class BucketPath(gpath.PosixGPath):
    """Paths made from it keep its class, and so does `epath.Path(path)`, with which Orbax takes one in."""

    _backend: Any = _Backend()


def by_default() -> contextlib.AbstractContextManager[None]:
    """For a library that makes its paths from text."""
    return scopes.entries(register._URI_PREFIXES_TO_CLS, {"gs://": BucketPath})

"""Reads shards that lie in a bucket, through copies on this host's disk."""

import collections
import os
import shutil
import threading
from pathlib import Path

import numpy as np

from gptjax.data.shards import Mapped, Shard, shard_digest
from gptjax.system.bucket import filesystem, reaching
from gptjax.system.console import warn
from gptjax.system.errors import Error
from gptjax.system.files import cache_dir, write_atomic

_CONCURRENT_READS = 96
_SPARE_DISK_BYTES = 2 << 30


class ShardCache:
    """Copies shards to disk in the background, as they are first read, until `budget` bytes are taken.

    Under a global shuffle every shard is as likely to be read next as any other, so replacing one with
    another would gain nothing and cost a download. No shard is fetched twice: windows of those that have
    no copy are read from the bucket by range, all at once.
    """

    def __init__(self, budget: int, shards: list[Shard]) -> None:
        self._budget, self._folder = budget, cache_dir() / "shards"
        self._ours = {self._copy_of(shard) for shard in shards}
        self._mapped = Mapped()
        self._met: set[Shard] = set()
        self._wanted: collections.deque[Shard] = collections.deque()
        self._lock = threading.Lock()
        self._copier: threading.Thread | None = None

    def _copy_of(self, shard: Shard) -> Path:
        return self._folder / f"{shard.digest}.tokens"

    def fill(self, requests: list[tuple[Shard, int, np.ndarray]]) -> None:
        """Fills each array with the shard's tokens from the offset on."""
        missing = []
        for shard, offset, out in requests:
            self._want(shard)
            try:
                out[:] = self._mapped[shard._replace(path=str(self._copy_of(shard)))][offset : offset + len(out)]
            except (OSError, Error):  # There is no copy, or it is cut short.
                size = shard.dtype.itemsize
                missing.append((shard.path, offset * size, (offset + len(out)) * size, shard.dtype, out))
        if missing:
            paths, starts, ends, dtypes, outs = map(list, zip(*missing, strict=True))
            with reaching(os.path.dirname(paths[0])):
                contents = filesystem().cat_ranges(paths, starts, ends, batch_size=_CONCURRENT_READS)
                for content, dtype, out in zip(contents, dtypes, outs, strict=True):
                    if isinstance(content, Exception):
                        raise content
                    out[:] = np.frombuffer(content, dtype).reshape(out.shape)

    def _want(self, shard: Shard) -> None:
        with self._lock:
            if shard not in self._met:
                self._met.add(shard)
                self._wanted.append(shard)
                if self._copier is None:
                    self._copier = threading.Thread(target=self._copy_all, name="gptjax-shards", daemon=True)
                    self._copier.start()

    def _copy_all(self) -> None:
        while True:
            with self._lock:
                if not self._wanted:
                    self._copier = None
                    return
                shard = self._wanted.popleft()
            try:
                self._copy(shard)
            except Exception as error:  # Training can go on without the copy.
                warn(f"cannot copy {shard.path} to this disk ({error}). Reading it from the bucket.")

    def _copy(self, shard: Shard) -> None:
        import filelock

        copy, size = self._copy_of(shard), shard.bytes
        self._folder.mkdir(parents=True, exist_ok=True)
        with filelock.FileLock(self._folder.with_suffix(".lock")):  # A host's processes share the budget.
            if copy.exists() and copy.stat().st_size == size:
                copy.touch()
            elif self._make_room(size):
                content = filesystem().cat_file(shard.path)
                if shard_digest(content) != shard.digest:
                    raise ValueError("its checksum is wrong, so prepare the data again")
                write_atomic(copy, content)

    def _make_room(self, size: int) -> bool:
        """Removes other corpora's shards, the longest unused first, and what killed processes left."""
        files = {path: path.stat() for path in self._folder.iterdir()}
        used = sum(status.st_size for status in files.values())
        room = min(self._budget - used, shutil.disk_usage(self._folder).free - _SPARE_DISK_BYTES)
        for path in sorted(files.keys() - self._ours, key=lambda path: files[path].st_mtime):
            if room < size <= self._budget:
                path.unlink()
                room += files[path].st_size
        return room >= size

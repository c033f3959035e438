"""Reads shards that lie in a bucket, through copies on this host's disk."""

import collections
import contextlib
import os
import re
import shutil
import threading
from pathlib import Path

import numpy as np

from gptjax.data.checksums import shard_digest
from gptjax.data.damage import Damage
from gptjax.data.shards import SUMS, Mapped, Shard, Sums, read_whole
from gptjax.system.bucket import filesystem, reaching
from gptjax.system.console import warn
from gptjax.system.files import cache_dir, write_atomic

_COPY = re.compile(r"[0-9a-f]{32}\.tokens|\.[0-9a-f]{32}\.tokens\.\w+\.partial")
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
        self._mapped, self._sums = Mapped(), Sums()
        self._damage: Damage | None = None
        self._met: set[Shard] = set()
        self._wanted: collections.deque[Shard] = collections.deque()
        self._lock = threading.Lock()
        self._copier: threading.Thread | None = None

    def _copy_of(self, shard: Shard) -> Path:
        return self._folder / f"{shard.digest}.tokens"

    def fill(self, requests: list[tuple[Shard, int, np.ndarray]]) -> None:
        """Fills each array with the shard's tokens from the offset on."""
        if self._damage:
            raise self._damage
        with reaching(os.path.dirname(requests[0][0].path)):
            new = list({shard for shard, _, _ in requests if shard.checked_by == "blocks" and shard not in self._sums})
            self._sums.update(zip(new, _fetch([(shard.path + SUMS, slice(None)) for shard in new]), strict=True))
            spans = [(shard, shard.blocks(offset, len(out))) for shard, offset, out in requests]
            copied = [self._from_copy(shard, span) for shard, span in spans]
            missing = [(shard.path, span) for (shard, span), found in zip(spans, copied, strict=True) if not found]
            fetched = iter(_fetch(missing))
            for (shard, offset, out), (_, span), blocks in zip(requests, spans, copied, strict=True):
                if not blocks and not self._sums.match(shard, span, blocks := next(fetched)):
                    blocks = self._sums.learn(shard, read_whole(shard))[span]
                out[:] = np.frombuffer(blocks, shard.dtype, len(out), offset * shard.dtype.itemsize - span.start)

    def _from_copy(self, shard: Shard, span: slice) -> bytes | memoryview:
        """Nothing, if there is no sound copy."""
        self._want(shard)
        copy = shard._replace(path=str(self._copy_of(shard)))
        with contextlib.suppress(OSError):
            blocks = self._mapped[copy][span]
            if not blocks or self._sums.match(shard, span, blocks):
                return blocks
            self._mapped.pop(copy, None)
            if content := self._read_copy(shard):
                return content[span]
            self._met.discard(shard)
            self._want(shard)
        return b""

    def _read_copy(self, shard: Shard) -> bytes | None:
        """All of it, if it is sound. Otherwise it is removed."""
        copy = self._copy_of(shard)
        if shard_digest(content := copy.read_bytes()) == shard.digest:
            return self._sums.learn(shard, content)
        warn(f"{copy} is damaged. Copying {shard.path} again.")
        copy.unlink()
        return None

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
            except Damage as damage:
                self._damage = damage
            except Exception as error:  # Training can go on without the copy.
                warn(f"cannot copy {shard.path} to this disk ({error}). Reading it from the bucket.")

    def _copy(self, shard: Shard) -> None:
        import filelock

        copy, size = self._copy_of(shard), shard.bytes
        self._folder.mkdir(parents=True, exist_ok=True)
        with filelock.FileLock(self._folder.with_suffix(".lock")):  # A host's processes share the budget.
            whole = copy.exists() and copy.stat().st_size == size
            if whole and (shard.checked_by or self._read_copy(shard)):
                copy.touch()
            elif self._make_room(size):
                write_atomic(copy, self._sums.learn(shard, read_whole(shard)))
            self._mapped.pop(shard._replace(path=str(copy)), None)

    def _make_room(self, size: int) -> bool:
        """Removes other corpora's shards, the longest unused first, and what killed processes left."""
        files = {path: path.stat() for path in self._folder.iterdir() if _COPY.fullmatch(path.name)}
        used = sum(status.st_size for status in files.values())
        room = min(self._budget - used, shutil.disk_usage(self._folder).free - _SPARE_DISK_BYTES)
        for path in sorted(files.keys() - self._ours, key=lambda path: files[path].st_mtime):
            if room < size <= self._budget:
                path.unlink()
                room += files[path].st_size
        return room >= size


def _fetch(ranges: list[tuple[str, slice]]) -> list[bytes]:
    """All at once. An object that is gone, or ends before its range, gives no bytes."""
    if not ranges:
        return []
    paths, starts, stops = map(list, zip(*((path, span.start, span.stop) for path, span in ranges), strict=True))
    contents = filesystem().cat_ranges(paths, starts, stops, batch_size=_CONCURRENT_READS)
    for error in (content for content in contents if isinstance(content, Exception)):
        if not isinstance(error, FileNotFoundError) and getattr(error, "code", None) != 416:
            raise error
    return [b"" if isinstance(content, Exception) else bytes(content) for content in contents]

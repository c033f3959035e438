"""Shards, which are bare arrays of token ids, and reading windows from them that are checked as they are read."""

import contextlib
import os
from collections.abc import Callable, Iterable, Sequence
from typing import Any, Literal, NamedTuple

import numpy as np

from gptjax.data.checksums import BLOCK_BYTES, block_sums, shard_digest
from gptjax.data.damage import Origin
from gptjax.data.mapping import live_maps, map_file
from gptjax.data.tokenizers.kinds import Tokenizer
from gptjax.system.console import warn
from gptjax.system.files import as_path, write_atomic

SUMS, MARK = ".crc32", ".damaged"  # After a shard's name: the file of its blocks' checksums, and a mark of damage.
UNSCORED = np.uint32(1 << 31)  # Set on the tokens of a prompt.
_MOST_MAPS = 32_768  # Half of what Linux allows a process, and a trillion tokens.


def token_dtype(tokenizer: Tokenizer, prompts: bool) -> np.dtype:
    return np.dtype("<u4" if prompts or tokenizer.vocab_size > 1 << 16 else "<u2")


def shard_name(split: str, index: int) -> str:
    return f"{split}-{index:06d}.tokens"


def lengths_name(split: str) -> str:
    return f"{split}-lengths.tokens"


class Shard(NamedTuple):
    path: str
    tokens: int
    dtype: np.dtype
    digest: str
    checked_by: Literal["blocks", "digest"] | None = None
    origin: Origin = Origin("")

    @property
    def bytes(self) -> int:
        return self.tokens * self.dtype.itemsize

    def blocks(self, offset: int, count: int) -> slice:
        """The bytes of the blocks that hold `count` tokens from `offset` on."""
        size = self.dtype.itemsize
        start, stop = offset * size, (offset + count) * size
        return slice(start - start % BLOCK_BYTES, min(stop + -stop % BLOCK_BYTES, self.tokens * size))


def read_whole(shard: Shard) -> bytes:
    """Marks a shard that is wrong twice running, so that the next start finds it without reading the others."""
    for _ in range(2):
        try:
            content = as_path(shard.path).read_bytes()
        except FileNotFoundError:
            raise shard.origin.damage(shard.path, "is missing") from None
        if shard_digest(content) == shard.digest:
            return content
    with contextlib.suppress(Exception):  # The folder may be read-only, and a bucket's client raises many kinds.
        write_atomic(shard.path + MARK, b"")
    raise shard.origin.damage(shard.path)


class Sums(dict[Shard, bytes | None]):
    """The checksums of each shard's blocks. They are empty until `learn` where only the digest can vouch for it."""

    def __missing__(self, shard: Shard) -> bytes | None:
        sums = b"" if shard.checked_by else None
        if shard.checked_by == "blocks":
            with contextlib.suppress(FileNotFoundError):
                sums = as_path(shard.path + SUMS).read_bytes()
        return self.setdefault(shard, sums)

    def match(self, shard: Shard, span: slice, blocks: bytes | memoryview) -> bool:
        sums = self[shard]
        return len(blocks) == span.stop - span.start and (
            sums is None or sums.startswith(block_sums(blocks, shard.digest), span.start // BLOCK_BYTES * 4)
        )

    def learn(self, shard: Shard, content: bytes) -> bytes:
        """From content that its digest has vouched for, which is passed on."""
        before, self[shard] = self.get(shard), block_sums(content, shard.digest)
        if before and before != self[shard]:
            warn(f"{shard.path}{SUMS} is damaged, but the tokens that it guards are sound.")
        return content


class Mapped(dict[Shard, memoryview]):
    """Each shard's bytes, mapped when first read and for as long as this lives. A file that is not whole has none.

    Past the limit, further shards are mapped for one read. Under a shuffle, replacing older ones would gain nothing.
    """

    def __missing__(self, shard: Shard) -> memoryview:
        with contextlib.suppress(FileNotFoundError), open(shard.path, "rb") as file:
            if os.fstat(file.fileno()).st_size == shard.bytes:
                content = map_file(file.fileno(), shard.bytes)
                if live_maps() <= _MOST_MAPS:
                    self[shard] = content
                return content
        return memoryview(b"")


class Disk:
    """Reads shards that lie on a disk. Those in `held` are opened at once, so that they outlive their files."""

    def __init__(self, held: Sequence[Shard] = ()) -> None:
        self._mapped, self._sums = Mapped(), Sums()
        for shard in held:
            self._mapped[shard], self._sums[shard]

    def read(self, shard: Shard, offset: int, count: int) -> np.ndarray:
        span = shard.blocks(offset, count)
        content: bytes | memoryview = self._mapped[shard]
        if not self._sums.match(shard, span, content[span]):
            self._mapped.pop(shard, None)  # A sound file may have taken its place.
            content = self._sums.learn(shard, read_whole(shard))
        return np.frombuffer(content, shard.dtype, count, offset * shard.dtype.itemsize)


class Tokens:
    """The shards of a split, as one long sequence."""

    def __init__(
        self, shards: Sequence[Shard], fill_remote: Callable[[list[Any]], None] | None = None, disk: Disk | None = None
    ) -> None:
        self.shards, self._fill_remote, self._disk = shards, fill_remote, disk or Disk()
        self._edges = np.cumsum([0, *(shard.tokens for shard in shards)])

    def __len__(self) -> int:
        return int(self._edges[-1])

    def read(self, starts_B: np.ndarray, length: int) -> np.ndarray:
        """`length` stored tokens from each start, as uint32. Those beyond the end are 0, and unscored."""
        tokens_BT = np.full((len(starts_B), length), UNSCORED, np.uint32)
        self.fill(starts_B, tokens_BT)
        return tokens_BT

    def fill(self, starts_B: np.ndarray, arrays: Iterable[np.ndarray]) -> None:
        """Fills each array with the stored tokens from its start on, as far as there are any."""
        indices_B = self._edges.searchsorted(starts_B, "right") - 1
        remote = []
        for out, index, offset in zip(
            arrays, indices_B.tolist(), (starts_B - self._edges[indices_B]).tolist(), strict=True
        ):
            while len(out) and index < len(self.shards):
                shard = self.shards[index]
                count = min(len(out), shard.tokens - offset)
                if "://" in shard.path:
                    remote.append((shard, offset, out[:count]))
                else:
                    out[:count] = self._disk.read(shard, offset, count)
                out, index, offset = out[count:], index + 1, 0
        if remote:
            assert self._fill_remote
            self._fill_remote(remote)

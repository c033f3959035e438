"""Shards, which are bare arrays of token ids, and reading windows from them."""

import functools
import hashlib
import mmap
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from gptjax.data.tokenizer import Tokenizer

UNSCORED = np.uint32(1 << 31)  # Set on the tokens of a prompt.
_OPEN_SHARDS = 64  # Each map holds a file descriptor, of which macOS allows 256.


def token_dtype(tokenizer: Tokenizer, prompts: bool) -> np.dtype:
    return np.dtype("<u4" if prompts or tokenizer.vocab_size > 1 << 16 else "<u2")


def shard_name(split: str, index: int) -> str:
    return f"{split}-{index:06d}.tokens"


def shard_digest(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()[:32]


class Shard(NamedTuple):
    path: str
    tokens: int
    dtype: np.dtype
    digest: str

    @property
    def bytes(self) -> int:
        return self.tokens * self.dtype.itemsize


@functools.lru_cache(_OPEN_SHARDS)
def mapped(shard: Shard) -> np.ndarray:
    with open(shard.path, "rb") as file:
        memory = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
    if hasattr(mmap, "MADV_RANDOM"):  # Reading ahead of a shuffled window is wasted.
        memory.madvise(mmap.MADV_RANDOM)
    return np.frombuffer(memory, shard.dtype)


class Tokens:
    """The shards of a split, as one long sequence."""

    def __init__(self, shards: Sequence[Shard], fill_remote: Callable[[list[Any]], None] | None = None) -> None:
        self.shards, self._fill_remote = shards, fill_remote
        self._edges = np.cumsum([0, *(shard.tokens for shard in shards)])

    def __len__(self) -> int:
        return int(self._edges[-1])

    def read(self, starts_B: np.ndarray, length: int) -> np.ndarray:
        """`length` stored tokens from each start, as uint32. Those beyond the end are 0, and unscored."""
        tokens_BT = np.full((len(starts_B), length), UNSCORED, np.uint32)
        indices_B = self._edges.searchsorted(starts_B, "right") - 1
        remote = []
        for out, index, offset in zip(
            tokens_BT, indices_B.tolist(), (starts_B - self._edges[indices_B]).tolist(), strict=True
        ):
            while len(out) and index < len(self.shards):
                shard = self.shards[index]
                count = min(len(out), shard.tokens - offset)
                if "://" in shard.path:
                    remote.append((shard, offset, out[:count]))
                else:
                    out[:count] = mapped(shard)[offset : offset + count]
                out, index, offset = out[count:], index + 1, 0
        if remote:
            assert self._fill_remote
            self._fill_remote(remote)
        return tokens_BT

"""Shards, which are bare arrays of token ids, and reading windows from them."""

import hashlib
import os
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from gptjax.data.mapping import live_maps, map_file
from gptjax.data.tokenizers.kinds import Tokenizer
from gptjax.system.errors import require

UNSCORED = np.uint32(1 << 31)  # Set on the tokens of a prompt.
_MOST_MAPS = 32_768  # Half of what Linux allows a process, and a trillion tokens.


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


class Mapped(dict[Shard, np.ndarray]):
    """Each shard's tokens, mapped when first read and for as long as this lives.

    Past the limit, further shards are mapped for one read. Under a shuffle, replacing older ones would gain nothing.
    """

    def __missing__(self, shard: Shard) -> np.ndarray:
        with open(shard.path, "rb") as file:
            whole = os.fstat(file.fileno()).st_size == shard.bytes
            require(whole, f"{shard.path} has changed in size since it was opened. Prepare the data again.")
            tokens = np.frombuffer(map_file(file.fileno(), shard.bytes), shard.dtype)
        if live_maps() <= _MOST_MAPS:
            self[shard] = tokens
        return tokens


class Tokens:
    """The shards of a split, as one long sequence."""

    def __init__(self, shards: Sequence[Shard], fill_remote: Callable[[list[Any]], None] | None = None) -> None:
        self.shards, self._fill_remote = shards, fill_remote
        self._mapped = Mapped()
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
                    out[:count] = self._mapped[shard][offset : offset + count]
                out, index, offset = out[count:], index + 1, 0
        if remote:
            assert self._fill_remote
            self._fill_remote(remote)
        return tokens_BT

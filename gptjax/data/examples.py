"""Where the examples of a split lie: from the lengths that were stored with it, or else from its tokens."""

import functools
from typing import Any

import numpy as np

from gptjax.data.shards import UNSCORED, Shard, Tokens, read_whole
from gptjax.system.console import Progress

LENGTH = np.dtype("<i4")
_PEEKED_TOKENS = 1 << 16


class Examples(Tokens):
    """A split whose examples are kept whole.

    Data without `stored` lengths was cut anywhere: where this split `follows` another, and at its end if `shortened`.
    """

    def __init__(
        self, *tokens: Any, stored: Shard | None, eos_id: int | None, follows: Tokens | None, shortened: bool
    ) -> None:
        super().__init__(*tokens)
        self.stored, self._eos_id, self._follows, self._shortened = stored, eos_id, follows, shortened

    @functools.cached_property
    def lengths(self) -> np.ndarray:
        """Of each example in turn. A negative one is of a piece, whose example was parted when it was prepared."""
        if self.stored:
            return np.frombuffer(read_whole(self.stored), LENGTH)
        edges = self._edges_found()
        lengths = np.diff(edges)
        if rest := len(self) - edges[-1]:
            lengths = np.append(lengths, -rest if self._shortened or self._eos_id is not None else rest)
        if self._follows and self._follows.read(np.array([len(self._follows) - 1]), 1).item() != self._eos_id:
            lengths[:1] = -abs(lengths[:1])
        return lengths

    def _edges_found(self) -> np.ndarray:
        """An example ends with the end token or, where there is none, before the next prompt."""
        edges, offset, in_prompt = [np.zeros(1, np.int64)], 0, True
        with Progress("Finding the examples", total=len(self.shards)) as progress:
            for index, shard in enumerate(self.shards):
                ids = np.frombuffer(read_whole(shard), shard.dtype)
                if self._eos_id is None:
                    prompt = np.append(in_prompt, ids >= UNSCORED)
                    edges.append(offset + np.flatnonzero(prompt[1:] > prompt[:-1]))
                    in_prompt = prompt[-1]
                else:
                    edges.append(offset + 1 + np.flatnonzero(ids == self._eos_id))
                offset += shard.tokens
                progress.update(index + 1, f"{index + 1:,} of {len(self.shards):,} shards")
        found = np.concatenate(edges)
        return found[np.diff(found, prepend=-2) > 1]  # An end token alone is the start token of what follows.


def holds_prompts(tokens: Tokens, start_id: int | None) -> bool:
    """By its first tokens, for data whose manifest does not say."""
    stored_1T = tokens.read(np.zeros(1, int), min(len(tokens), _PEEKED_TOKENS))
    return bool(((stored_1T[stored_1T >= UNSCORED] ^ UNSCORED) != start_id).any())

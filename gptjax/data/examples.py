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

    Data without `stored` lengths was cut anywhere: between two splits that were one text, which are then `before` and
    `after` each other, and at the end of one that a limit has `shortened`.
    """

    def __init__(
        self,
        *tokens: Any,
        stored: Shard | None,
        eos_id: int | None,
        before: Tokens | None,
        after: Tokens | None,
        shortened: bool,
    ) -> None:
        super().__init__(*tokens)
        self.stored, self._eos_id, self._before, self._after, self._shortened = stored, eos_id, before, after, shortened

    @functools.cached_property
    def lengths(self) -> np.ndarray:
        """Of each example in turn. A negative one is of a piece, whose example was parted when it was prepared."""
        if self.stored:
            return np.frombuffer(read_whole(self.stored), LENGTH)
        edges = self._edges_found()
        lengths = np.diff(edges)
        if rest := len(self) - edges[-1]:
            cut = self._parted(self, self._after) if self._after else self._shortened or self._eos_id is not None
            lengths = np.append(lengths, -rest if cut else rest)
        if self._before and self._parted(self._before, self):
            lengths[:1] = -abs(lengths[:1])
        return lengths

    def _parted(self, one: Tokens, other: Tokens) -> bool:
        last, first = one.read(np.array([len(one) - 1]), 1).item(), other.read(np.zeros(1, int), 1).item()
        return not (last < UNSCORED <= first if self._eos_id is None else last == self._eos_id)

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


def holds_prompts(tokens: Tokens) -> bool:
    """By its first tokens, for data whose manifest does not say."""
    stored_1T = tokens.read(np.zeros(1, int), min(len(tokens), _PEEKED_TOKENS))
    return bool((stored_1T >= UNSCORED).any())

"""Extends a batch of token lists: a prefill, then a compiled loop over a cache updated in place."""

import functools
from collections.abc import Iterator, Sequence

import jax
import jax.numpy as jnp
import numpy as np

from gptjax.inference.programs import on_cpu, power_of_two, program
from gptjax.inference.sampling import BranchlessSampler, Sampler, penalized
from gptjax.model import Model, Params
from gptjax.model.base import Caches
from gptjax.ops.cache import Cache
from gptjax.ops.int8 import MOST_INTEGER_ROWS, Int8

LONGEST_BURST = 16  # Tokens that the loop makes before the host looks at them.
CACHED_TOKENS = 2048  # A batch's cache is at least this large, so that lengths below it share one program.
LONG_PIECES = 256, 512  # Tokens, over all rows, that a CPU may prefill at once in the place of 64.
_PIECE_COST = 32  # A CPU repacks each matrix for each piece, which takes as long as this many tokens.


class Decoder:
    """The state of one batch. The caller may clear a row's `active` flag between bursts.

    A single row can take over the cache of an `earlier` decoder of the same model, however that one's run ended. It
    then prefills only what follows the tokens that the two texts begin with.
    """

    def __init__(
        self,
        model: Model,
        params: Params,
        prompts: list[list[int]],
        limit: int,
        end_id: int | Sequence[int] | None = None,
        earlier: "Decoder | None" = None,
    ) -> None:
        self._model, self._params, self._limit, self._platform = model, params, limit, model.execution.platform
        self._ends_E = np.array(-1 if end_id is None else end_id, np.int32, ndmin=1)
        context, rows = model.config.context_length, power_of_two(len(prompts))
        self._windows = [prompt[-context:] for prompt in prompts] + [[0] for _ in range(rows - len(prompts))]
        needed = max(max(map(len, self._windows)) + limit, earlier._slots if earlier else 0)
        slots = min(context, max(power_of_two(needed), CACHED_TOKENS // rows))
        self._piece_length = min(slots, max(16, (64 if self._platform == "cpu" else 1024) // rows))
        self._slots: int = slots + -slots % self._piece_length
        self.active = np.arange(rows) < len(prompts)
        if rows > 1:  # Slabs suit only one row. Joining them here saves doing so for each token.
            self._params = jax.tree.map(_joined, params, is_leaf=lambda weight: isinstance(weight, Int8))
        self._seen_BV = np.zeros((rows, model.config.vocabulary), bool)  # Also what has left the window.
        self._see(prompts)
        self._caches: Caches = []
        self._cached: list[int] = []  # The first row's tokens that `_caches` is known to hold, at any moment.
        if earlier:
            self._take_over(earlier)

    def run(self, sampler: Sampler, first_sample: int, burst: int) -> Iterator[list[list[int]]]:
        """Yields each row's new tokens, without an end token: at most `burst` at a time, or on a GPU the longest."""
        self._caches = self._caches or _empty(self._model, len(self._windows), self._slots)
        burst = LONGEST_BURST if self._platform == "gpu" else min(burst, LONGEST_BURST)
        context, count, stale = self._model.config.context_length, 0, True
        while count < self._limit and self.active.any():
            for row, window in enumerate(self._windows):
                if not self.active[row]:
                    del window[:-1]
                elif len(window) > context:  # Positions change, so dropping only one would cost a prefill each.
                    del window[: max(1, context // 4)]
                    self._cached, stale = [], True
            if stale:
                self._prefill()
                stale = False
            steps = min(burst, self._limit - count, context + 1 - max(map(len, self._windows)))
            decode, *arguments = self._burst(self._caches, sampler, first_sample, count, steps)
            self._cached = self._surviving(self._windows[0][:-1])
            out_BT, self._caches = decode(*arguments)
            count += steps
            news = [[token for token in row if token >= 0] for row in np.asarray(out_BT).tolist()]
            for row, new in enumerate(news):
                self._windows[row] += new
                self.active[row] = len(new) == steps
            self._see(news)
            # A row's last token has been read only if an end token came of it.
            self._cached = self._windows[0][: -1 if self.active[0] else None]
            yield news

    def trace(self, sampler: Sampler) -> list[jax.stages.Traced]:
        """The prefill and the burst that `run` launches, to be lowered for any device. The weights may be shapes."""
        caches = _empty.eval_shape(self._model, len(self._windows), self._slots)
        calls = self._piece(caches, 0, self._piece_length), self._burst(caches, sampler, 0, 0, 1)
        return [function.trace(*arguments) for function, *arguments in calls]

    def _take_over(self, earlier: "Decoder") -> None:
        assert len(self._windows) == len(earlier._windows) == 1
        caches, cached, wanted = earlier._caches, earlier._cached, self._windows[0][:-1]
        earlier._caches = []
        if not caches or any(x.is_deleted() for x in jax.tree.leaves(caches)):  # Ctrl-C came within a launch.
            return
        same = (index for index, (a, b) in enumerate(zip(cached, wanted, strict=False)) if a != b)
        start = next(same, min(len(cached), len(wanted)))
        if len(wanted) + (start - len(wanted)) % self._piece_length > self._slots:
            start -= start % self._piece_length  # The last piece would overhang the cache, and XLA would shift it.
        self._caches = caches if earlier._slots == self._slots else _grown(self._model, caches, self._slots)
        self._cached = cached if start == len(cached) else self._surviving(cached[:start])

    def _surviving(self, tokens: list[int]) -> list[int]:
        """What the caches still hold of `tokens` once others have followed. An extension's state can't be rewound."""
        states = jax.tree.leaves(self._caches, is_leaf=_is_cache)
        return tokens if all(map(_is_cache, states)) else []

    def _see(self, rows: list[list[int]]) -> None:
        for row, tokens in enumerate(rows):
            self._seen_BV[row, tokens] = True

    def _burst(self, caches: Caches, sampler: Sampler, first_sample: int, count: int, steps: int) -> tuple:
        """A program and its arguments."""
        alone = len(self._windows) == 1 and self._model.execution.dtype == "float32"
        decode = program(_decode, on_cpu(self._model, "one row" if alone else "a few rows"))
        positions_B = np.array([len(window) - 1 for window in self._windows], np.int32)
        tokens_B = np.array([window[-1] for window in self._windows], np.int32)
        samples_B = np.arange(len(self._windows), dtype=np.uint32) + first_sample
        seen_BV = None if sampler.repetition_penalty is None else self._seen_BV.copy()
        rows = tokens_B, positions_B, self.active.copy(), samples_B, seen_BV
        chooser = sampler.without_branches() if self._platform == "gpu" else sampler
        return decode, self._model, self._params, caches, rows, chooser, count, steps, self._ends_E

    def _piece(self, caches: Caches, start: int, length: int) -> tuple:
        """The program that caches a piece of all but each row's last token, and its arguments. Padding is -1."""
        tokens_BT = np.full((len(self._windows), length), -1, np.int32)
        for row, window in enumerate(self._windows):
            piece = window[start : min(start + length, len(window) - 1)]
            tokens_BT[row, : len(piece)] = piece
        return program(_prefill, on_cpu(self._model, "a few rows")), self._model, self._params, tokens_BT, start, caches

    def _fastest_length(self, first: int, end: int) -> int:
        """Of the pieces that would not overhang the cache. One length serves a whole prefill, so one program does."""
        rows, shortest = len(self._windows), self._piece_length
        sizes = [MOST_INTEGER_ROWS] if any(w.dtype == np.int8 for w in jax.tree.leaves(self._params)) else LONG_PIECES
        longer = [tokens // rows for tokens in sizes if tokens // rows > shortest]
        fitting = [shortest, *(length for length in longer if end + (first - end) % length <= self._slots)]
        return min(fitting, key=lambda length: len(range(first, end, length)) * (rows * length + _PIECE_COST))

    def _prefill(self) -> None:
        """What is not cached yet, in pieces of one shape. Decoding overwrites the keys and values of their padding."""
        first, self._cached = len(self._cached), self._surviving(self._cached)
        end = max(map(len, self._windows)) - 1
        length = self._fastest_length(first, end)
        for start in range(first, end, length):
            prefill, *arguments = self._piece(self._caches, start, length)
            self._caches = prefill(*arguments)


def _joined(weight: jax.Array | Int8) -> jax.Array | Int8:
    return jax.jit(Int8.whole)(weight) if isinstance(weight, Int8) and weight.values.ndim == 3 else weight


@functools.partial(jax.jit, static_argnums=(0, 1, 2))
def _empty(model: Model, rows: int, slots: int) -> Caches:
    return model.empty_caches(rows, slots)


@functools.partial(jax.jit, static_argnums=(0, 2))
def _grown(model: Model, caches: Caches, slots: int) -> Caches:
    return jax.tree.map(
        lambda new, old: jax.lax.dynamic_update_slice(new, old, [0] * old.ndim), model.empty_caches(1, slots), caches
    )


def _is_cache(state: object) -> bool:
    return isinstance(state, Cache)


def _inside(model: Model, positions: jax.Array) -> jax.Array:
    """Padding may run past the context."""
    return jnp.minimum(positions, model.config.context_length - 1)


def _prefill(model: Model, params: Params, tokens_BT: jax.Array, start: int, caches: Caches) -> Caches:
    positions_BT = jnp.broadcast_to(_inside(model, start + jnp.arange(tokens_BT.shape[1])), tokens_BT.shape)
    with model.execution.precision_scope():
        text = {"positions_BT": positions_BT, "segments_BT": jnp.minimum(tokens_BT, 0)}
        return model.forward(params, jnp.maximum(tokens_BT, 0), caches=caches, **text)[2]


def _decode(
    model: Model,
    params: Params,
    caches: Caches,
    rows: tuple,
    sampler: Sampler | BranchlessSampler,
    count: int,
    steps: int,
    ends_E: jax.Array,
) -> tuple[jax.Array, Caches]:
    """Up to `steps` tokens a row, then -1. Stops early once every row has met an end token, except on a GPU.

    There the host would have to read after each token whether to go on, so the loop's length is fixed.
    """
    tokens_B, positions_B, active_B, samples_B, seen_BV = rows

    def step(state: tuple) -> tuple:
        index, active_B, tokens_B, seen_BV, out_BT, caches = state
        # What follows a row's last step is padding. It writes to slots that are yet to be used, or never read again.
        active_B &= index < steps
        padding_B1 = jnp.where(active_B, 0, -1)[:, None]
        text = {"positions_BT": _inside(model, positions_B + index)[:, None], "segments_BT": padding_B1}
        x_B1D, head, caches = model.forward(params, tokens_B[:, None], caches=caches, **text)
        logits_BV = head.logits(x_B1D)[:, 0]
        if seen_BV is not None:
            seen_BV |= tokens_B[:, None] == jnp.arange(seen_BV.shape[1])
            logits_BV = penalized(logits_BV, seen_BV, sampler.repetition_penalty)
        tokens_B = sampler.choose(logits_BV, samples_B, count + index)
        active_B &= (tokens_B[:, None] != ends_E).all(axis=1)
        out_BT = out_BT.at[:, index].set(jnp.where(active_B, tokens_B, -1))
        return index + 1, active_B, tokens_B, seen_BV, out_BT, caches

    state = 0, active_B, tokens_B, seen_BV, jnp.full((len(tokens_B), LONGEST_BURST), -1), caches
    with model.execution.precision_scope():
        if model.execution.platform == "gpu":
            return jax.lax.fori_loop(0, LONGEST_BURST, lambda _, state: step(state), state)[-2:]
        return jax.lax.while_loop(lambda state: (state[0] < steps) & state[1].any(), step, state)[-2:]

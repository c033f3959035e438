"""The log-probabilities of given tokens, packed so that little work goes to padding."""

import bisect
import dataclasses
import functools
import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from gptjax.config import extensions
from gptjax.inference.programs import on_cpu, power_of_two, program
from gptjax.model import Model, Params
from gptjax.ops.cross_entropy import Head

WIDEST_PACKED = 1024  # Wider rows go through a cache, whose program does not grow with their length.
HEAD_ROWS = 256  # Positions whose logits are held at once.


class Window(NamedTuple):
    """Tokens that the model sees together, of which the last `scored` are predicted."""

    tokens: Sequence[int]
    scored: int


class Scores(NamedTuple):
    log_probs: np.ndarray
    greedy: np.ndarray  # Whether each token was the model's first choice.


def sliding_windows(tokens: Sequence[int], first: int, width: int, stride: int) -> Iterator[Window]:
    """Scores each token from index `first` on once. Every window is as full as the text before it allows."""
    while first < len(tokens):
        end = min(len(tokens), max(first + stride, width + 1))
        yield Window(tokens[max(0, end - width - 1) : end], end - first)
        first = end


def score_groups(
    model: Model,
    params: Params,
    groups: Sequence[Sequence[Window]],
    report: Callable[[int], None] = lambda tokens: None,
) -> list[Scores]:
    """The scores of each group's windows, joined. `report` hears how many tokens have been scored so far."""
    windows = [window for group in groups for window in group]
    starts = np.cumsum([0] + [window.scored for window in windows])
    log_probs, greedy, done = np.zeros(starts[-1], np.float32), np.zeros(starts[-1], bool), 0
    for shape, packed in _batches([len(window.tokens) - 1 for window in windows], _packs(model)):
        tokens_BT, positions_BT, segments_BT, targets_BT, places_BT = np.zeros((5, *shape), np.int32)
        places_BT[:], segments_BT[:] = -1, -1
        for row, indices in enumerate(packed):
            end = 0
            for index in indices:
                tokens, scored = windows[index]
                span = slice(end, end := end + len(tokens) - 1)
                tokens_BT[row, span], targets_BT[row, span] = tokens[:-1], tokens[1:]
                positions_BT[row, span], segments_BT[row, span] = range(len(tokens) - 1), index
                places_BT[row, end - scored : end] = range(starts[index], starts[index + 1])
        wanted = places_BT >= 0
        x_ND = _activations(model, params, tokens_BT, positions_BT, segments_BT)[wanted]
        log_probs[places_BT[wanted]], greedy[places_BT[wanted]] = _read_out(model, params, x_ND, targets_BT[wanted])
        report(done := done + len(x_ND))
    edges = starts[np.cumsum([0, *map(len, groups)])]
    return [Scores(log_probs[a:b], greedy[a:b]) for a, b in itertools.pairwise(edges)]


def all_logits(model: Model, params: Params, tokens_BT: np.ndarray) -> np.ndarray:
    T = tokens_BT.shape[1]
    padded_BT = np.pad(tokens_BT, ((0, 0), (0, max(32, power_of_two(T)) - T)))
    positions_BT = np.broadcast_to(np.minimum(np.arange(padded_BT.shape[1]), T - 1), padded_BT.shape)
    is_padding_BT = np.broadcast_to(np.int32(np.arange(padded_BT.shape[1]) >= T), padded_BT.shape)
    x_BTD = _activations(model, params, padded_BT, positions_BT, is_padding_BT)[:, :T]
    return np.asarray(_logits(model, x_BTD, model.head_of(params)))


def computing_in(model: Model, dtype: str) -> Model:
    return model.clone(execution=dataclasses.replace(model.execution, dtype=dtype))


def _packs(model: Model) -> bool:
    """Whether windows may share a row or go through a cache. An extension might mix positions past the mask."""
    return not extensions.chosen("model", model.config)


def _batches(lengths: list[int], packs: bool) -> Iterator[tuple[tuple[int, int], list[list[int]]]]:
    """Each batch's shape, and the indices of the windows in each of its rows. A long window widens only its own."""
    waiting = sorted(range(len(lengths)), key=lengths.__getitem__)
    narrowest, size = min(max(32, sum(lengths)), 256 if packs else 32), 1024 if jax.default_backend() == "cpu" else 8192
    most = min(size, power_of_two(max(32, sum(lengths))))
    while waiting:
        width = power_of_two(max(narrowest, lengths[waiting[-1]]))
        shape = max(1, most // width), width
        rows: list[list[int]] = []
        while waiting and len(rows) < shape[0]:
            row, room = [], width
            while fitting := bisect.bisect_right(waiting, room, key=lengths.__getitem__):  # The longest that fits.
                row.append(waiting.pop(fitting - 1))
                room = room - lengths[row[-1]] if packs and width <= WIDEST_PACKED else 0
            rows.append(row)
        yield shape, rows


def _read_out(model: Model, params: Params, x_ND: np.ndarray, targets_N: np.ndarray) -> list[np.ndarray]:
    size = HEAD_ROWS if len(x_ND) > 32 else 32
    padding = (0, -len(x_ND) % size)
    x_CND = np.pad(x_ND, (padding, (0, 0))).reshape(-1, size, x_ND.shape[1])
    targets_CN = np.pad(targets_N, padding).reshape(-1, size)
    results = [_score(model, model.head_of(params), *chunk) for chunk in zip(x_CND, targets_CN, strict=True)]
    return [np.concatenate(column)[: len(x_ND)] for column in zip(*results, strict=True)]


def _activations(model: Model, *arguments: Any) -> np.ndarray:
    return np.asarray(program(_forward, on_cpu(model, "many rows"))(model, *arguments))


def _forward(
    model: Model, params: Params, tokens_BT: jax.Array, positions_BT: jax.Array, segments_BT: jax.Array
) -> jax.Array:
    B, T = tokens_BT.shape
    with model.execution.precision_scope():
        if T <= WIDEST_PACKED or not _packs(model):
            return model.forward(params, tokens_BT, positions_BT=positions_BT, segments_BT=segments_BT)[0]
        positions_BT = jnp.broadcast_to(jnp.arange(T), (B, T))
        caches = model.empty_caches(B, T)
        return model.forward(params, tokens_BT, positions_BT=positions_BT, caches=caches)[0]


@functools.partial(jax.jit, static_argnums=0)
def _logits(model: Model, x_BTD: jax.Array, head: Head) -> jax.Array:
    with model.execution.precision_scope():
        return head.logits(x_BTD)


@functools.partial(jax.jit, static_argnums=0)
def _score(model: Model, head: Head, x_ND: jax.Array, targets_N: jax.Array) -> tuple[jax.Array, jax.Array]:
    logits_NV = _logits(model, x_ND[None], head)[0]
    chosen_N = jnp.take_along_axis(logits_NV, targets_N[:, None], axis=1)[:, 0]
    return chosen_N - jax.nn.logsumexp(logits_NV, axis=1), chosen_N >= logits_NV.max(axis=1)

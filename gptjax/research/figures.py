"""Sorts whatever a run has logged by its name and kind, without knowing who logged it."""

import collections
import dataclasses
import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from gptjax.run.warnings import USUAL

_NUMBERS = frozenset({int, float, bool, type(None)})
_DEEPEST = 8  # Of lists and dicts within each other.


@dataclasses.dataclass(frozen=True)
class Series:
    steps: np.ndarray
    """Rising."""
    values: np.ndarray
    """A number or a row for each step. NaN stands for whatever is not finite."""

    @property
    def last(self) -> float | None:
        """Of a series of numbers."""
        return None if np.isnan(self.values[-1]) else float(self.values[-1])


@dataclasses.dataclass(frozen=True)
class Figures:
    """A nested figure has a name such as `layers/grad_norm`."""

    numbers: dict[str, Series]
    lists: dict[str, Series]
    texts: dict[str, dict[int, str]]
    samples: dict[int, list[tuple[str, str]]]
    """Each step's prompts and their continuations."""
    skipped: list[int]


def sort_figures(lines: Sequence[dict[str, Any]], sources: Sequence[str] = ()) -> Figures:
    """`sources` are those of the run's mixture. Of two lines for one step, the later counts."""
    numbers, lists, texts = (collections.defaultdict[str, dict[int, Any]](dict) for _ in range(3))
    samples, skipped = {}, set()

    def take(step: int, name: str, value: Any, depth: int = 0) -> None:
        if type(value) in _NUMBERS:
            numbers[name][step] = value
        elif isinstance(value, str):
            texts[name][step] = value
        elif isinstance(value, list) and value and _NUMBERS.issuperset(map(type, value)):
            lists[name][step] = value
        elif depth < _DEEPEST:
            for key, item in value.items() if isinstance(value, dict) else enumerate(value):
                take(step, f"{name}/{key}", item, depth + 1)

    for line in lines:
        step = line["step"]
        for name, value in line.items():
            if name == "skipped" and value is True:
                skipped.add(step)
            elif name == "samples" and isinstance(value, list) and all(map(_is_sample, value)):
                samples[step] = [(each["prompt"], each["text"]) for each in value]
            elif name == "val_loss_by_source" and isinstance(value, list):
                for index, loss in enumerate(value):
                    source = f" {sources[index]}" if len(sources) == len(value) else ""
                    take(step, f"{name}/{index}{source}", loss)
            elif name not in ("step", USUAL):
                take(step, name, value)

    for rows in lists.values():
        width = max(map(len, rows.values()))
        rows |= {step: row + [None] * (width - len(row)) for step, row in rows.items() if len(row) < width}
    return Figures(
        {name: _series(found) for name, found in numbers.items()},
        {name: _series(found) for name, found in lists.items()},
        {name: dict(sorted(found.items())) for name, found in texts.items()},
        dict(sorted(samples.items())),
        sorted(skipped),
    )


def _is_sample(value: Any) -> bool:
    return isinstance(value, dict) and all(isinstance(value.get(key), str) for key in ("prompt", "text"))


def _series(found: dict[int, Any]) -> Series:
    steps = sorted(found)
    try:
        values = np.array([found[step] for step in steps], np.float64)
    except OverflowError:  # JSON's whole numbers have no limit.
        clipped = np.vectorize(lambda value: math.nan if value is None or abs(value) > 1e300 else value, [float])
        values = clipped(np.array([found[step] for step in steps], object))
    return Series(np.array(steps), np.where(np.abs(values) < 1e100, values, np.nan))  # Their squares stay finite.

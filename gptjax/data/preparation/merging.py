"""Joins parts into shards of one size, so that the result depends on the documents and on nothing else."""

import math
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
from etils import epath

from gptjax.data.checksums import block_sums, shard_digest
from gptjax.data.damage import Origin
from gptjax.data.manifest import remove
from gptjax.data.preparation.parts import EXAMPLES, FATES, TRAIN, VAL, Parts
from gptjax.data.shards import SUMS, shard_name
from gptjax.system.console import Progress
from gptjax.system.files import write_atomic

SHARD_TOKENS = 1 << 25
Counts = dict[str, dict[str, Any]]


def merge(folder: epath.Path, main: Parts, validation: Parts | None) -> dict[str, Any] | None:
    """Writes the shards and describes them, or returns None while parts are missing."""
    counts, val_counts = main.in_order(), validation.in_order() if validation else {}
    if counts is None or val_counts is None:
        return None
    summary = summarize([*counts.values(), *val_counts.values()])
    total, by_hash = (sum(part[key] for part in counts.values()) for key in ("tokens", "train"))
    fraction, cap = main.val_fraction, main.data.max_val_tokens
    most_val, most_train = cap + 1 if cap else math.inf, main.limit or math.inf  # The first isn't scored.
    held_out = (total - by_hash) / max(total, 1)
    if validation:
        method, train_range = "source", (0, min(total, most_train))
        val = _write(folder, "val", validation, val_counts, None, 0, most_val)
    elif summary["documents"] > 1 and fraction / 10 < held_out < max(0.5, (1 + fraction) / 2):
        method, train_range = "hash", (0, most_train)
        val = _write(folder, "val", main, counts, VAL, 0, most_val)
    else:  # One text, token files, or so few documents that their hashes miss the fraction by far.
        total = min(total, main.total_limit or total)
        boundary = min(int(total * (1 - fraction)), most_train)
        method, train_range = "end", (0, boundary)
        val = _write(folder, "val", main, counts, None, boundary, min(total, boundary + most_val))

    def discard(part: str) -> None:  # So that the disk never holds the corpus twice.
        remove(main.folder / f"{part}.npz")

    train = _write(folder, "train", main, counts, TRAIN if method == "hash" else None, *train_range, discard)
    return {**summary, "split": method, "dtype": main.dtype.str, "train": train, "val": val}


def summarize(parts: list[dict[str, Any]]) -> dict[str, Any]:
    skipped = {}
    for fate, reason in list(enumerate(FATES))[VAL + 1 :]:
        if count := sum(part["fates"][fate] for part in parts):
            places = [at for p in parts for row, at in p["examples"].get(reason, []) if row < sum(p["fates"])]
            skipped[reason] = {"count": count, "examples": places[:EXAMPLES]}
    totals = {key: sum(part[key] for part in parts) for key in ("documents", "bytes", "tokens")}
    return {**totals, "skipped": skipped}


def _write(
    folder: epath.Path,
    split: str,
    parts: Parts,
    counts: Counts,
    fate: int | None,
    start: float,
    stop: float,
    discard: Callable[[str], None] | None = None,
) -> dict[str, Any]:
    """Writes tokens `start` to `stop` of the rows with this `fate`, or of all rows."""
    names = list(counts)
    sizes = [{TRAIN: c["train"], VAL: c["tokens"] - c["train"], None: c["tokens"]}[fate] for c in counts.values()]
    edges = np.cumsum([0, *sizes])
    start, stop = int(start), int(min(stop, edges[-1]))
    digests, discarded = [], 0
    for index, first in enumerate(_shown(range(start, stop, SHARD_TOKENS), split)):
        last, path = min(first + SHARD_TOKENS, stop), folder / shard_name(split, index)
        covering = range(edges.searchsorted(first, "right") - 1, edges.searchsorted(last))
        arrays = (
            _select(*parts.load(names[i], counts[names[i]]), fate)[max(first - edges[i], 0) : last - edges[i]]
            for i in covering
            if sizes[i]
        )
        digests.append(_store(path, arrays))
        while discard and discarded < covering[-1]:
            discard(names[discarded])
            discarded += 1
    return {"tokens": stop - start, "shard_tokens": SHARD_TOKENS, "shards": digests}


def _store(path: epath.Path, arrays: Iterator[np.ndarray]) -> str:
    """Returns the shard's digest. One that is found is trusted only once its parts are gone, and by its checksums."""
    beside = path.parent / (path.name + SUMS)
    try:
        content, made = b"".join(array.data for array in arrays), True
    except FileNotFoundError:  # An earlier or another process has written this shard, and discarded its parts.
        content, made = path.read_bytes(), False
    sums = block_sums(content, whole := shard_digest(content))
    found = beside.read_bytes() if beside.exists() else None
    if not made and found not in (None, sums):
        raise Origin(str(path.parent)).damage(path)
    if found != sums:
        write_atomic(beside, sums)
    if made and not (path.exists() and path.read_bytes() == content):
        write_atomic(path, content)
    return whole


def _shown(firsts: range, split: str) -> Iterator[int]:
    with Progress(f"Writing {split} shards", total=len(firsts)) as progress:
        for index, first in enumerate(firsts):
            progress.update(index, f"{index:,} of {len(firsts):,}")
            yield first


def _select(ids: np.ndarray, rows: np.ndarray, fate: int | None) -> np.ndarray:
    return ids if fate is None else ids[np.repeat(rows["fate"] == fate, rows["tokens"])]

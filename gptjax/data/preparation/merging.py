"""Joins parts into shards of one size, so that the result depends on the documents and on nothing else."""

import functools
import math
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np
from etils import epath

from gptjax.config.data import DataConfig
from gptjax.data.checksums import block_sums, shard_digest
from gptjax.data.damage import Origin
from gptjax.data.examples import LENGTH
from gptjax.data.manifest import remove
from gptjax.data.packing import stream_flags
from gptjax.data.preparation.parts import EXAMPLES, FATES, TRAIN, VAL, Parts
from gptjax.data.shards import SUMS, lengths_name, shard_name
from gptjax.system.console import Progress
from gptjax.system.errors import require
from gptjax.system.files import write_atomic

SHARD_TOKENS = 1 << 25
Counts = dict[str, dict[str, Any]]


def may_keep_whole(data: DataConfig) -> bool:
    """Whether splits and limits may fall between examples, and so give other shards than a stream has."""
    return data.packing == "whole" if data.packing else data.has_prompts


class _Span(NamedTuple):
    """Tokens `start` to `stop` of the rows with this `fate`, or of all rows."""

    parts: Parts
    counts: Counts
    fate: int | None
    start: int
    stop: float

    @property
    def sizes(self) -> list[int]:
        """Of each part."""
        parts = self.counts.values()
        return [{TRAIN: c["train"], VAL: c["tokens"] - c["train"], None: c["tokens"]}[self.fate] for c in parts]

    @property
    def has_prompts(self) -> bool:
        return any(counts.get("prompts") for counts in self.counts.values())

    @property
    def is_whole(self) -> bool:
        """The rows of token files are not their documents, which are found by their end tokens when they are read.

        Nothing but its length tells where a chat ends, so that is always stored.
        """
        packing = self.parts.data.packing
        asked = packing == "whole" or (self.has_prompts and (self.parts.chats or not packing))
        return asked and not any(file.format == "tokens" for file in self.parts.files)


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
        method, train = "source", _Span(main, counts, None, 0, most_train)
        val = _Span(validation, val_counts, None, 0, most_val)
    elif summary["documents"] > 1 and fraction / 10 < held_out < max(0.5, (1 + fraction) / 2):
        method, train, val = "hash", _Span(main, counts, TRAIN, 0, most_train), _Span(main, counts, VAL, 0, most_val)
    else:  # One text, token files, or so few documents that their hashes miss the fraction by far.
        total = min(total, main.total_limit or total)
        boundary = int(min(total * (1 - fraction), most_train))
        method, train = "end", _Span(main, counts, None, 0, boundary)
        val = _Span(main, counts, None, boundary, min(total, boundary + most_val))

    examples = functools.cache(lambda parts: _examples(parts, counts if parts is main else val_counts))
    lengths = {}
    if train.is_whole and counts:
        train, lengths["train"] = _between_examples(folder, "train", train, examples)
        if method == "end":
            val = val._replace(start=int(train.stop), stop=train.stop + most_val)
    if val.is_whole:
        val, lengths["val"] = _between_examples(folder, "val", val, examples)

    def discard(part: str) -> None:  # So that the disk never holds the corpus twice.
        remove(main.folder / f"{part}.npz")

    val_shards = _write(folder, "val", val)
    splits = {"train": _write(folder, "train", train, discard), "val": val_shards}
    return {**summary, "split": method, "dtype": main.dtype.str, **splits} | ({"lengths": lengths} if lengths else {})


def _examples(parts: Parts, counts: Counts) -> tuple[np.ndarray, np.ndarray]:
    """The length and the fate of each passage. The length is negative unless the passage is a whole document."""
    found = []
    for name in counts:
        rows = parts.load(name, counts[name])[1]
        rows = rows[rows["tokens"] > 0]
        found.append((rows["tokens"].astype(LENGTH), rows["fate"].copy(), rows["documents"] > 0))
    lengths, fates, opens = map(np.concatenate, zip(*found, strict=True))
    return np.where(opens & np.append(opens[1:], True), lengths, -lengths), fates


def _between_examples(
    folder: epath.Path, split: str, span: _Span, examples: Callable[[Parts], tuple[np.ndarray, np.ndarray]]
) -> tuple[_Span, dict[str, Any]]:
    """Writes the lengths of the examples that the span holds, and ends it with the last of them."""

    def inside() -> Iterator[np.ndarray]:
        lengths, fates = examples(span.parts)
        lengths = lengths if span.fate is None else lengths[fates == span.fate]
        ends = abs(lengths).cumsum(dtype=np.int64)
        yield lengths[(ends > span.start) & (ends <= span.stop)]

    content, digest = _store(folder / lengths_name(split), inside())
    lengths, wanted = np.frombuffer(content, LENGTH), int(min(span.stop, sum(span.sizes)))
    stop = span.start + int(abs(lengths).sum(dtype=np.int64))
    limit = {"train": "max_tokens", "val": "max_val_tokens"}[split]
    fix = f"Raise data.{limit}" if getattr(span.parts.data, limit) else "Give it more and shorter documents"
    stream = stream_flags(span.parts.chats and span.parts.data.document_masks)
    require(
        (lengths > 0).any() or wanted == span.start,
        f"The {split} split would hold no whole example. {fix}, or set {stream} to cut them.",
    )
    about = {"count": len(lengths), "digest": digest, "prompts": span.has_prompts, "short_by": wanted - stop}
    return span._replace(stop=stop), about


def summarize(parts: list[dict[str, Any]]) -> dict[str, Any]:
    skipped = {}
    for fate, reason in list(enumerate(FATES))[VAL + 1 :]:
        if count := sum(part["fates"][fate] for part in parts):
            places = [at for p in parts for row, at in p["examples"].get(reason, []) if row < sum(p["fates"])]
            skipped[reason] = {"count": count, "examples": places[:EXAMPLES]}
    totals = {key: sum(part[key] for part in parts) for key in ("documents", "bytes", "tokens")}
    return {**totals, "skipped": skipped}


def _write(folder: epath.Path, split: str, span: _Span, discard: Callable[[str], None] | None = None) -> dict[str, Any]:
    parts, counts, fate, start, stop = span
    names, sizes = list(counts), span.sizes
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
        digests.append(_store(path, arrays)[1])
        while discard and discarded < covering[-1]:
            discard(names[discarded])
            discarded += 1
    return {"tokens": stop - start, "shard_tokens": SHARD_TOKENS, "shards": digests}


def _store(path: epath.Path, arrays: Iterator[np.ndarray]) -> tuple[bytes, str]:
    """Returns the content and its digest. A file is trusted only once its parts are gone, and by its checksums."""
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
    return content, whole


def _shown(firsts: range, split: str) -> Iterator[int]:
    with Progress(f"Writing {split} shards", total=len(firsts)) as progress:
        for index, first in enumerate(firsts):
            progress.update(index, f"{index:,} of {len(firsts):,}")
            yield first


def _select(ids: np.ndarray, rows: np.ndarray, fate: int | None) -> np.ndarray:
    return ids if fate is None else ids[np.repeat(rows["fate"] == fate, rows["tokens"])]

"""Tokenizes a source into parts: the unit of work that survives a kill and that processes share.

A part is named by its group of files and its place in that group, so it is the same whoever makes it.
"""

import collections
import dataclasses
import functools
import io
import math
import os
import re
import zipfile
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

import numpy as np
from etils import epath

from gptjax.config.data import DataConfig
from gptjax.data.checksums import write_sealed
from gptjax.data.damage import Origin
from gptjax.data.manifest import FORMAT_VERSION, sizes_of
from gptjax.data.preparation.passages import Passage, group_files, passages, rendered
from gptjax.data.shards import UNSCORED, token_dtype
from gptjax.data.sources.file import File
from gptjax.data.sources.readers import Reader, Skip
from gptjax.data.tokenizers.kinds import Tokenizer
from gptjax.data.tokenizers.tuning import encode_scored
from gptjax.system.console import Progress, quantity
from gptjax.system.errors import Error, require
from gptjax.system.files import write_atomic

PART_CHARS = 16 << 20
_BATCH_CHARS = 1 << 18
_ITEM_CHARS = 64  # What an item counts for beyond its text, so that a run of tiny ones stays bounded.
EXAMPLES = 5
_PART_RECORD = re.compile(r"\d+-\d+\.json")  # On a foreign disk, macOS puts a ._NAME beside each file.
_FIRST_KEYS = ("train", "tokens", "bytes", "documents", "fates", "examples", "ends_group", "tokenizer")

# A part has a row for each passage, and for each thing skipped.
ROW = np.dtype([("fate", "u1"), ("tokens", "<i8"), ("bytes", "<i8"), ("documents", "<i8")])
FATES = ("train", "val", "empty", "broken", "binary", "hidden", "not data")
TRAIN, VAL = 0, 1


@dataclasses.dataclass
class _Batch:
    part: str
    items: list[Passage | Skip | np.ndarray] = dataclasses.field(default_factory=list)
    position: int = 0  # Bytes of the source read so far.
    ends_part: bool = False
    ends_group: bool = False


def tally(rows: np.ndarray) -> dict[str, Any]:
    return {
        "train": int(rows["tokens"][rows["fate"] == TRAIN].sum()),
        "tokens": int(rows["tokens"].sum()),
        "bytes": int(rows["bytes"].sum()),
        "documents": int(rows["documents"].sum()),
        "fates": np.bincount(rows["fate"], minlength=len(FATES)).tolist(),
    }


class Parts:
    """The parts of one source in `folder`. With `limit`, only those that hold that many training tokens."""

    def __init__(
        self,
        folder: epath.Path,
        files: list[File],
        tokenizer: Tokenizer,
        data: DataConfig,
        val_fraction: float,
        limit: int | None,
        chats: bool = False,
    ) -> None:
        self.folder, self.files, self.tokenizer, self.data = folder, files, tokenizer, data
        self.val_fraction, self.limit, self.chats = val_fraction, limit, chats
        self.dtype = token_dtype(tokenizer, prompts=data.has_prompts or chats)
        self.done: dict[str, dict[str, Any]] = {}
        self._groups, self._origin = group_files(files), Origin(str(folder.parent.parent))
        # Enough for the split by hash, and for the split that takes the end of the text.
        self.total_limit = math.ceil(limit / (1 - val_fraction)) if limit else None

    def _enough(self, train: Any, tokens: Any) -> Any:
        return (train >= (self.limit or math.inf)) & (tokens >= (self.total_limit or math.inf))

    def _refresh(self) -> None:
        """Learns of the parts that other processes have made."""
        listed = (self.folder / name for name in sizes_of(self.folder))
        read = functools.partial(self._origin.read_sealed, version=FORMAT_VERSION, unsealed=_FIRST_KEYS)
        paths = [path for path in listed if _PART_RECORD.fullmatch(path.name) and path.stem not in self.done]
        with ThreadPoolExecutor(16) as pool:  # A bucket answers slowly, but many at a time.
            for path, counts in zip(paths, pool.map(read, paths), strict=True):
                require(
                    counts["tokenizer"] == self.tokenizer.fingerprint,
                    f"{path} was made with another tokenizer. Install the same versions for every process, "
                    f"delete {self.folder.parent.parent} and start again.",
                )
                self.done[path.stem] = counts

    def _before(self, part: str) -> tuple[int, int]:
        """At least so many training tokens, and tokens in all, come before this part."""
        earlier = [counts for name, counts in self.done.items() if name < part] if self.limit else []
        return sum(counts["train"] for counts in earlier), sum(counts["tokens"] for counts in earlier)

    def _finished(self, group: int) -> bool:
        block = 0
        while (part := _name(group, block)) in self.done and not self.done[part]["ends_group"]:
            block += 1
        return part in self.done

    def _batches(self, index: int, count: int) -> Iterator[_Batch]:
        """The work of process `index` of `count`: whole groups, or turns at a group if there are too few."""
        position = 0
        for number, group in enumerate(self._groups):
            team = range(number % count, count, len(self._groups))
            if index in team and not self._finished(number):
                if self._enough(*self._before(_name(number, 0))):
                    return
                for block, batch in self._read(number, group, position):
                    if team[block % len(team)] == index and batch.part not in self.done:
                        yield batch
                    elif self._enough(*self._before(batch.part)):
                        return
            position += sum(file.size for file in group)

    def _read(self, number: int, group: list[File], position: int) -> Iterator[tuple[int, _Batch]]:
        block = part_size = batch_size = 0
        batch = _Batch(_name(number, 0))
        for file in group:
            reader = Reader(file, self.data)
            for item in passages(reader):
                batch.items.append(item)
                if file.skip:  # It may be gone after a resume, so it must not move a part's end.
                    continue
                batch_size += _ITEM_CHARS + (
                    len(item.text) + len(item.prompt) if isinstance(item, Passage) else len(item)
                )
                if batch_size >= min(_BATCH_CHARS, PART_CHARS):
                    part_size += batch_size
                    batch.position, batch.ends_part = position + reader.position, part_size >= PART_CHARS
                    yield block, batch
                    if batch.ends_part:
                        block, part_size = block + 1, 0
                    batch, batch_size = _Batch(_name(number, block)), 0
            position += file.size
        yield block, dataclasses.replace(batch, position=position, ends_part=True, ends_group=True)

    def _encode_chats(self, batch: _Batch) -> Iterator[np.ndarray]:
        """Those that the template refuses become skips in the batch."""
        chats = []
        for index, item in enumerate(batch.items):
            if isinstance(item, Passage) and item.chat:
                if not self.chats:
                    fix = "Make the chats a source of their own, in data.mixture"
                    raise Error(f"{item.chat.place} is a chat, among many files of other text. {fix}.")
                if isinstance(chat := rendered(item.chat, self.tokenizer, self.data), Skip):
                    batch.items[index] = chat
                else:
                    chats.append(chat)
        encoded = encode_scored(self.tokenizer, chats) if chats else []
        return (ids.astype(np.uint32) | ~scored * UNSCORED for ids, scored in encoded)

    def _encode(self, batch: _Batch) -> tuple[np.ndarray, np.ndarray]:
        tokenizer, chats = self.tokenizer, self._encode_chats(batch)
        found = [item for item in batch.items if isinstance(item, Passage) and not item.chat]
        prompts = iter(tokenizer.encode_batch([passage.prompt for passage in found if passage.prompt]))
        encoded = iter(tokenizer.encode_batch([p.text for p in found], [p.context for p in found]))
        eos = np.array([] if tokenizer.eos_id is None else [tokenizer.eos_id], self.dtype)
        start = np.array([] if tokenizer.start_id is None else [tokenizer.start_id], self.dtype)
        arrays = [eos[:0]]
        rows: list[tuple[Any, ...]] = []
        for item in batch.items:
            if isinstance(item, Passage):
                ids = [start] if item.opens and len(start) else []
                if item.prompt:
                    ids = [unscored.astype(np.uint32) | UNSCORED for unscored in (*ids, next(prompts))]
                if item.chat:  # Its template has written any start and end tokens.
                    ids = [next(chats)]
                else:
                    ids += [next(encoded), eos] if item.closes else [next(encoded)]
                size, held_out = item.measure(self.val_fraction)
                arrays += ids
                rows.append((VAL if held_out else TRAIN, sum(map(len, ids)), size, item.opens))
            elif isinstance(item, Skip):
                rows.append((FATES.index(item.reason), 0, 0, 0))
            else:
                require(
                    item.max() < tokenizer.vocab_size,
                    f"The token files hold the id {item.max()}, but the tokenizer has {tokenizer.vocab_size} "
                    "tokens. Set data.tokenizer to the one that made them.",
                )
                arrays.append(item)
                rows.append((TRAIN, len(item), tokenizer.token_bytes[item].sum(), np.sum(item == tokenizer.eos_id)))
        return np.concatenate(arrays, dtype=self.dtype, casting="unsafe"), np.array(rows, ROW)

    def _encoded(self, batches: Iterator[_Batch]) -> Iterator[tuple[_Batch, np.ndarray, np.ndarray]]:
        """In order. Threads suffice, since the tokenizer libraries release the interpreter's lock."""
        cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
        workers = self.data.workers or cores
        pending: collections.deque[tuple[_Batch, Future[tuple[np.ndarray, np.ndarray]]]] = collections.deque()
        pool = ThreadPoolExecutor(workers)
        try:
            errors: list[Error] = []
            for batch in _until_error(batches, errors):
                pending.append((batch, pool.submit(self._encode, batch)))
                if len(pending) > 2 * workers + 2:
                    batch, future = pending.popleft()
                    yield batch, *future.result()
            for batch, future in pending:
                yield batch, *future.result()
            if errors:  # Only now, so that what was read ahead of a limit can't fail the work.
                raise errors[0]
        finally:
            pool.shutdown(cancel_futures=True)

    def make(self, index: int, count: int) -> None:
        """Makes the missing parts that fall to process `index` of `count`."""
        if self.in_order() is not None:
            return
        size = sum(file.size for group in self._groups for file in group)
        arrays: list[np.ndarray] = []
        tables: list[np.ndarray] = []
        examples: dict[str, list[tuple[int, str]]] = {}
        made = sum(counts["tokens"] for counts in self.done.values())
        with Progress("Tokenizing", total=1.0) as progress:
            for batch, ids, rows in self._encoded(self._batches(index, count)):
                if not tables:
                    if self.limit and count > 1:
                        self._refresh()
                    (train, tokens), row = self._before(batch.part), 0
                for offset, item in enumerate(batch.items):
                    if isinstance(item, Skip) and len(examples.setdefault(item.reason, [])) < EXAMPLES:
                        examples[item.reason].append((row + offset, item.place))
                arrays.append(ids)
                tables.append(rows)
                train, tokens, row = train + tally(rows)["train"], tokens + len(ids), row + len(rows)
                made += len(ids)
                share = min(1, max(batch.position / max(size, 1), train / (self.limit or math.inf)))
                progress.update(share, f"{share:.0%}, {quantity(made)} tokens")
                if batch.ends_part or self._enough(train, tokens):
                    self._write(batch, np.concatenate(arrays), np.concatenate(tables), examples)
                    arrays, tables, examples = [], [], {}
                if self._enough(train, tokens):
                    return

    def _write(self, batch: _Batch, ids: np.ndarray, rows: np.ndarray, examples: dict[str, Any]) -> None:
        content = io.BytesIO()
        np.savez(content, ids=ids, rows=rows)
        write_atomic(self.folder / f"{batch.part}.npz", content.getvalue())
        about = {
            "examples": examples,
            "ends_group": batch.ends_group,
            "prompts": bool(ids.max(initial=0) >= UNSCORED),
            "tokenizer": self.tokenizer.fingerprint,
        }
        self.done[batch.part] = tally(rows) | about
        write_sealed(self.folder / f"{batch.part}.json", self.done[batch.part], FORMAT_VERSION)  # Marks it as done.

    def load(self, part: str, counts: dict[str, Any]) -> tuple[np.ndarray, np.ndarray]:
        """The ids and rows of a part, as far as `counts` covers it."""
        content = (path := self.folder / f"{part}.npz").read_bytes()
        try:
            with zipfile.ZipFile(io.BytesIO(content)) as archive:  # It checks what is read whole, as NumPy may not.
                ids, rows = (np.load(io.BytesIO(archive.read(f"{name}.npy"))) for name in ("ids", "rows"))
        except (zipfile.BadZipFile, KeyError, ValueError, EOFError, RuntimeError):
            raise self._origin.damage(path) from None
        return ids[: counts["tokens"]], rows[: sum(counts["fates"])]

    def in_order(self) -> dict[str, dict[str, Any]] | None:
        """The counts of each part of the corpus, up to the passage that meets the limit; None if any lack."""
        self._refresh()
        chosen: dict[str, dict[str, Any]] = {}
        group = block = train = tokens = 0
        while group < len(self._groups):
            if (counts := self.done.get(part := _name(group, block))) is None:
                return None
            if self._enough(train + counts["train"], tokens + counts["tokens"]):
                _, rows = self.load(part, counts)
                sizes = rows["tokens"]
                met = self._enough(train + np.cumsum(sizes * (rows["fate"] == TRAIN)), tokens + sizes.cumsum())
                return chosen | {part: counts | tally(rows[: met.argmax() + 1])}
            chosen[part], train, tokens = counts, train + counts["train"], tokens + counts["tokens"]
            group, block = (group + 1, 0) if counts["ends_group"] else (group, block + 1)
        return chosen


def _until_error(batches: Iterator[_Batch], errors: list[Error]) -> Iterator[_Batch]:
    try:
        yield from batches
    except Error as error:
        errors.append(error)


def _name(group: int, block: int) -> str:
    return f"{group:07d}-{block:07d}"

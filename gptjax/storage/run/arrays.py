"""Reads the arrays of an Orbax checkpoint, and holds each chunk to its checksum.

Orbax's own reader would trust metadata that has none, and print a traceback for each read that a failure cuts off.
"""

import contextlib
import itertools
import math
from collections.abc import Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import jax
import numpy as np
import tensorstore as ts
from etils import epath

from gptjax.storage.run.failures import Damaged
from gptjax.system import orbax_internals
from gptjax.system.checksums import checksum
from gptjax.system.errors import require
from gptjax.system.files import is_remote

Box = tuple[range, ...]  # A part of an array.

SOUND = "48674bc7"  # The checksum of anything that ends in its own.
_ALIGNMENT = 64  # A CPU device takes over such a buffer, and copies any other.
_ARRAYS_AT_ONCE = 4


def describe(checkpoint: epath.Path, like: Mapping[str, Any]) -> None:
    """Raises unless the checkpoint's index has these arrays, by their dotted names."""
    with _opened(checkpoint, like):
        pass


def read(checkpoint: epath.Path, like: Mapping[str, Any]) -> list[jax.Array]:
    """Each host reads only the chunks that its devices need."""
    placed: list[jax.Array] = []

    def place(array: _Array, wanted: Any) -> jax.Array:
        holders: dict[Box, list[Any]] = {}
        for device, index in wanted.sharding.addressable_devices_indices_map(wanted.shape).items():
            box = tuple(range(n)[at] for n, at in zip(wanted.shape, index, strict=True))
            holders.setdefault(box, []).append(device)
        pieces = []
        for box, devices in holders.items():
            values = array.read(box, chunks).astype(wanted.dtype, copy=False)
            pieces += jax.block_until_ready([jax.device_put(values, device) for device in devices])
            placed.extend(pieces[-len(devices) :])
        placed.append(whole := jax.make_array_from_single_device_arrays(wanted.shape, wanted.sharding, pieces))
        return whole

    with _opened(checkpoint, like) as (arrays, chunks), _threads(_ARRAYS_AT_ONCE) as pool:
        try:
            return list(pool.map(place, arrays, like.values()))
        except Exception:
            pool.shutdown(cancel_futures=True)
            for array in placed:  # The traceback would keep them, where the next checkpoint needs the room.
                array.delete()
            raise


def check(checkpoint: epath.Path, like: Mapping[str, Any]) -> None:
    """Reads this host's share of all the chunks, and keeps none."""
    with _opened(checkpoint, like) as (arrays, chunks):
        every = [(array, cell) for array in arrays for cell in array.cells(tuple(map(range, array.shape)))]
        share = every[jax.process_index() :: jax.process_count()]
        list(chunks.map(lambda pair: pair[0].chunk(pair[1]).size, share))


class _Array:
    def __init__(self, name: str, store: Any) -> None:
        self.name, self.shape, self._store = name, store.shape, store
        self._dtype, self._chunk = store.dtype.numpy_dtype, store.chunk_layout.read_chunk.shape or ()
        self._checked = store.spec().to_json()["metadata"].get("codecs") == orbax_internals.CODECS

    def cells(self, box: Box) -> Iterator[tuple[int, ...]]:
        """The places, in the grid of chunks, of those that the box touches."""
        spans = (range(span.start // n, math.ceil(span.stop / n)) for span, n in zip(box, self._chunk, strict=True))
        return itertools.product(*spans)

    def chunk(self, cell: tuple[int, ...]) -> np.ndarray:
        if not self._checked:
            ends = zip(cell, self._chunk, self.shape, strict=True)
            return self._store[tuple(slice(at * n, min(at * n + n, end)) for at, n, end in ends)].read().result()
        # TensorStore would check it too, but takes several times as long.
        key = "/".join(["c", *map(str, cell)])
        content = self._store.kvstore.read(key, staleness_bound=0).result().value  # The index does not change.
        if checksum(content) != SOUND:
            raise Damaged(f"{self.name} does not match its checksum")
        return np.frombuffer(content, self._dtype, math.prod(self._chunk)).reshape(self._chunk)

    def read(self, box: Box, pool: ThreadPoolExecutor) -> np.ndarray:
        size = math.prod(map(len, box)) * self._dtype.itemsize
        room = np.empty(size + _ALIGNMENT, np.uint8)
        values = room[-room.ctypes.data % _ALIGNMENT :][:size].view(self._dtype).reshape([*map(len, box)])

        def fill(cell: tuple[int, ...]) -> None:
            target, source = [], []
            for span, at, n in zip(box, cell, self._chunk, strict=True):
                start, stop = max(span.start, at * n), min(span.stop, at * n + n)
                target.append(slice(start - span.start, stop - span.start))
                source.append(slice(start - at * n, stop - at * n))
            values[tuple(target)] = self.chunk(cell)[tuple(source)]

        list(pool.map(fill, self.cells(box)))
        return values


@contextlib.contextmanager
def _opened(checkpoint: epath.Path, like: Mapping[str, Any]) -> Iterator[tuple[list[_Array], ThreadPoolExecutor]]:
    """The arrays, and threads to read their chunks."""
    with orbax_internals.reachable(checkpoint) as path, _threads(32 if is_remote(path) else 8) as pool:
        database = ts.KvStore.open(orbax_internals.database(path)).result()
        keys = {key.decode() for key in database.list().result()}
        if not keys:
            raise Damaged("its index is missing")

        def open_array(name: str) -> _Array:
            fix = "Was it saved with other settings, or another version of an extension?"
            driver = "zarr3" if f"{name}/zarr.json" in keys else "zarr"
            require(driver == "zarr3" or f"{name}/.zarray" in keys, f"{checkpoint} lacks the array {name}. {fix}")
            spec = {"driver": driver, "fill_missing_data_reads": False}
            store = ts.open(spec, kvstore=database / f"{name}/", read=True).result()
            found, shape = store.shape, like[name].shape
            require(found == shape, f"{name} in {checkpoint} has shape {found}, where {shape} is needed. {fix}")
            return _Array(name, store)

        yield list(pool.map(open_array, like)), pool


@contextlib.contextmanager
def _threads(count: int) -> Iterator[ThreadPoolExecutor]:
    pool = ThreadPoolExecutor(count)
    try:
        yield pool
    finally:
        pool.shutdown(wait=False, cancel_futures=True)

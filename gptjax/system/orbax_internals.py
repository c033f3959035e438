"""What we know of Orbax and TensorStore that they don't promise: their files, their errors, and how to steer them.

Orbax takes a second to import, and reading from a disk does without it.
"""

import asyncio
import contextlib
import itertools
import json
import math
import os
import re
import tempfile
import types
from collections.abc import Iterator
from typing import Any

import jax
from etils import epath

from gptjax.system import scopes
from gptjax.system.errors import Error, Outage
from gptjax.system.files import as_path, is_remote, names_in

COMMITTED = "commit_success.txt"  # Orbax writes it last, on a disk and on a bucket alike.
NOTES = "_CHECKPOINT_METADATA"
TEMPORARY = ".orbax-checkpoint-tmp"  # Ends a checkpoint's name while it is written to a disk.
_OWN = re.compile(
    rf"{COMMITTED}|{NOTES}|_METADATA|_sharding|array_metadatas|d|manifest\.ocdbt|ocdbt\.process_\d+|.*\.__lock"
)

CODECS = [{"name": "bytes", "configuration": {"endian": "little"}}, {"name": "crc32c"}]
CHUNK_VALUES = 2**22  # Few enough to check in little memory, and enough to be worth a request.

# TensorStore alone would wait for ever on a silent bucket, and try a failing one 32 times.
STALL_SECONDS = 60
RETRIES = {"max_retries": 5, "initial_delay": "1s", "max_delay": "16s"}


def is_foreign(name: str) -> bool:
    """Whether something else than Orbax put this in a checkpoint."""
    return not _OWN.fullmatch(name)


def remove(checkpoint: epath.Path) -> None:
    """Leaves what Orbax did not write, and what a link leads to."""
    names = names_in(checkpoint)
    if not names or os.path.islink(checkpoint):
        return
    (checkpoint / COMMITTED).unlink(missing_ok=True)  # First, so that half a checkpoint never looks whole.
    own = [checkpoint / name for name in names - {COMMITTED} if not is_foreign(name)]
    for path in own if any(map(is_foreign, names)) else [checkpoint]:
        path.rmtree(missing_ok=True)


def root(error: BaseException) -> BaseException:
    return root(error.__cause__) if error.__cause__ else error


def first_line(error: BaseException) -> str:
    """TensorStore follows its message with pages of bracketed detail."""
    text = str(root(error)).split("\n")[0]
    return re.split(r" \[(?:source locations|tensorstore)", text)[0][:400] or repr(root(error))


def shows_damage(error: BaseException) -> bool:
    """Whether TensorStore got an answer from the disk or the bucket, and found it missing, short or garbled."""
    found = re.match(r"DATA_LOSS|NOT_FOUND|OUT_OF_RANGE|FAILED_PRECONDITION|.*: Error decoding ", str(error))
    return isinstance(error, ValueError) and bool(found) and not re.search(r"os_error_code='(?!2')", str(error))


def may_pass(error: BaseException) -> bool:
    """By TensorStore's status. RESOURCE_EXHAUSTED is a bucket's 429, but also a full disk."""
    statuses = r"UNAVAILABLE|DEADLINE_EXCEEDED|ABORTED|RESOURCE_EXHAUSTED.*gs://"
    return isinstance(error, ValueError) and bool(re.match(statuses, str(error)))


@contextlib.contextmanager
def reachable(folder: epath.Path) -> Iterator[epath.Path]:
    """The folder, by a name that both libraries take as it is, and with a limit on their patience with a bucket.

    On a disk they rewrite or refuse several kinds of name, such as those with a backslash, so a link stands in.
    """
    with contextlib.ExitStack() as stack:
        if is_remote(folder):
            stack.enter_context(_on_a_bucket())
        elif not re.fullmatch(r"[\w./= ,+-]*", str(folder), re.ASCII) or ".__lock" in str(folder):
            link = as_path(stack.enter_context(tempfile.TemporaryDirectory(prefix="gptjax-"))) / "link"
            os.symlink(folder, link)
            folder = link
        yield folder


@scopes.shared
def _on_a_bucket() -> Iterator[None]:
    from orbax.checkpoint._src.path import gcs_utils
    from orbax.checkpoint._src.serialization import tensorstore_utils

    def split(path: Any, add_trailing_slash: bool = True) -> tuple[str, str]:
        """Orbax's own would end the name at a ? or a #."""
        bucket, _, name = os.fspath(path).removeprefix("gs://").partition("/")
        return bucket, name.rstrip("/") + "/" * add_trailing_slash

    limits = {f"TENSORSTORE_CURL_{name}_SECONDS": str(STALL_SECONDS) for name in ("LOW_SPEED_TIME", "CONNECT_TIMEOUT")}
    with (
        scopes.entries(os.environ, {name: os.environ.get(name, value) for name, value in limits.items()}),
        scopes.entries(tensorstore_utils._BASE_TS_CONTEXT, {"gcs_request_retries": RETRIES}),
        scopes.entries(tensorstore_utils._DEFAULT_OCDBT_TS_CONTEXT, {"gcs_request_retries": RETRIES}),
        scopes.entries(vars(gcs_utils), {"parse_gcs_path": split}),
    ):
        yield


def database(checkpoint: epath.Path) -> dict[str, Any]:
    """TensorStore's spec of the key-value store that holds the arrays of a `reachable` checkpoint."""
    base = {"driver": "file", "path": f"{checkpoint}/"}
    if is_remote(checkpoint):
        from orbax.checkpoint._src.path import gcs_utils

        base = gcs_utils.get_kvstore_for_gcs(checkpoint)
    context = {"cache_pool": {"total_bytes_limit": 10**8}, "gcs_request_retries": RETRIES}
    return {"driver": "ocdbt", "base": base, "context": context}


@scopes.shared
def with_checksums() -> Iterator[None]:
    """Has Orbax write Zarr 3 arrays in small chunks that each end in their CRC-32C. It has no option for that."""
    from orbax.checkpoint._src.serialization import tensorstore_utils

    plain = tensorstore_utils._build_zarr3_metadata

    def metadata(shape: Any, shard: Any, *rest: Any) -> dict[str, Any]:
        return plain(shape, _chunk_of(shard), *rest) | {"codecs": CODECS}

    with scopes.entries(vars(tensorstore_utils), {"_build_zarr3_metadata": metadata}):
        yield


@scopes.shared
def failing_last() -> Iterator[None]:
    """Has Orbax report a failed write only once the others have ended. They would outlive the clearing up.

    Not for a bucket, where each of them would first use up its retries.
    """
    from orbax.checkpoint._src.serialization import jax_array_handlers, serialization

    async def gather(*work: Any, return_exceptions: bool = False) -> list[Any]:
        results = await asyncio.gather(*work, return_exceptions=True)
        for result in results:
            if isinstance(result, BaseException) and not return_exceptions:
                raise result
        return results

    patient = {"asyncio": types.SimpleNamespace(**vars(asyncio) | {"gather": gather})}
    with scopes.entries(vars(serialization), patient), scopes.entries(vars(jax_array_handlers), patient):
        yield


def _chunk_of(shard: Any) -> list[int]:
    """It divides the shard, since no two hosts may write to one chunk. An axis of prime length stays whole."""
    chunk = list(shard)
    for axis, length in enumerate(shard):
        least = math.ceil(math.prod(chunk) / CHUNK_VALUES)
        most = min(length, 8 * least)
        chunk[axis] //= next(
            (parts for parts in range(min(least, length), most + 1) if parts and not length % parts), 1
        )
    return chunk


class Meetings:
    """The two barriers of a save in the background, at which a host that has failed says so.

    At Orbax's own, the others would wait for it until their time was up.
    """

    _saves = itertools.count()

    def __init__(self, seconds: int) -> None:
        self._milliseconds, save = 1000 * seconds, next(self._saves)
        self._ahead = [f"gptjax/save/{save}/{name}" for name in ("written", "committed") if jax.process_count() > 1]

    def meet(self, failure: Error | None = None, **_: Any) -> None:
        """Raises what any other host has failed with."""
        if not self._ahead:
            return
        client: Any = jax._src.distributed.global_state.client
        name, *later = self._ahead
        self._ahead = []
        if failure:
            report = json.dumps([isinstance(failure, Outage), str(failure)])
            client.key_value_set(f"{name}/{jax.process_index()}", report)
        client.wait_at_barrier(name, self._milliseconds)
        for _key, report in [] if failure else client.key_value_dir_get(name):
            passing, message = json.loads(report)
            raise (Outage if passing else Error)(message)
        self._ahead = later


@scopes.shared
def quietly() -> Iterator[None]:
    """Orbax logs each failure that we report anyway."""
    with scopes.muted_logger("absl"), scopes.muted_logger("asyncio"):
        yield

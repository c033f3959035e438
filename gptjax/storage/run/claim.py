"""One trainer at a time: a lock on a local work directory, a renewed lease on a bucket."""

import contextlib
import fcntl
import json
import math
import os
import socket
import threading
import time
from collections.abc import Callable, Iterator

import filelock
import fsspec
from etils import epath

from gptjax.system import bucket, console
from gptjax.system.errors import Error, require
from gptjax.system.files import is_remote, names_in

LEASE_SECONDS = 30.0


class Taken(Error):
    """Another trainer is alive in the work directory."""


@contextlib.contextmanager
def claim(folder: epath.Path) -> Iterator[Callable[[], None]]:
    """Holds the folder. Yields a check, to call before writing, that raises if the claim was lost."""
    folder.mkdir(parents=True, exist_ok=True)
    holder: Lock | Lease | None = None
    if not is_remote(folder):
        try:
            holder = Lock(folder)
        except (NotImplementedError, OSError) as error:
            if isinstance(error, PermissionError):
                raise  # Anything else is a cluster's file system without locks, where a lease serves.
    with contextlib.closing(holder or Lease(folder)) as held:
        yield held.check


def is_claimed(folder: epath.Path) -> bool:
    """Whether a trainer is at work there. It writes nothing. A killed trainer's lease counts until it lapses."""
    if not is_remote(folder):
        with contextlib.suppress(OSError), open(folder / ".lock", "rb") as file:
            try:
                fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
            except BlockingIOError:
                return True
    if numbers := [int(name) for name in names_in(folder / ".leases") if name.isdecimal()]:
        try:
            return json.loads((folder / ".leases" / str(max(numbers))).read_bytes())["expires"] > time.time()
        except (FileNotFoundError, ValueError, LookupError, TypeError):  # It is being renewed or taken over.
            return True
    return False


def require_unclaimed(folder: epath.Path) -> None:
    if is_claimed(folder):
        raise _taken(folder, "")


class Lock:
    """The kernel drops it when its process dies. A lock by a file's existence would stay."""

    def __init__(self, folder: epath.Path) -> None:
        self._folder, self._path = folder, os.fspath(folder / ".lock")
        self._locks = contextlib.ExitStack()
        self._acquire()

    def check(self) -> None:
        """A lock that was moved or deleted, alone or with its folder, keeps nobody out. It is taken again."""
        with contextlib.suppress(FileNotFoundError):
            if os.path.samestat(os.stat(self._path), self._held):
                return
        self._acquire()

    def close(self) -> None:
        self._locks.close()

    def _acquire(self) -> None:
        lock = filelock.FileLock(self._path, thread_local=False, fallback_to_soft=False)
        try:
            self._locks.enter_context(lock.acquire(timeout=0.2))  # `is_claimed` holds it for an instant.
        except filelock.Timeout:
            raise _taken(self._folder, "") from None
        self._held = os.stat(self._path)


class Lease:
    """Numbered files in `.leases/`, of which the highest holds. Only one process can create each."""

    def __init__(self, folder: epath.Path) -> None:
        self._folder, self._seconds = folder, float(os.environ.get("GPTJAX_LEASE_SECONDS", LEASE_SECONDS))
        self._files = bucket.filesystem() if is_remote(folder) else fsspec.filesystem("file")
        self._root = os.fspath(folder / ".leases")
        self._files.makedirs(self._root, exist_ok=True)
        earlier = self._numbers()
        self._number, self._lost = max(earlier, default=0) + 1, False
        try:
            if earlier:
                self._outwait(max(earlier))
            self._write(self._seconds, mode="create")
        except (FileExistsError, FileNotFoundError):  # Another newcomer was quicker, and has removed the old lease.
            raise _taken(folder, "") from None
        for number in earlier:
            self._files.rm_file(f"{self._root}/{number}")
        self._closed = threading.Event()
        self._thread = threading.Thread(target=self._keep_renewing, daemon=True)
        self._thread.start()

    def check(self) -> None:
        if time.time() > self._expires:  # This process was frozen or cut off, so another may have come.
            self._lost = self._lost or self._superseded()
        require(not self._lost, f"Another trainer took over {self._folder} while this one was unreachable.")

    def close(self) -> None:
        self._closed.set()
        self._thread.join()
        if not self._lost:
            with contextlib.suppress(Exception):  # It lapses by itself.
                self._write(0)

    def _outwait(self, number: int) -> None:
        path = f"{self._root}/{number}"
        first = self._files.cat_file(path)
        try:
            lease = json.loads(first)
            owner, expires = lease["owner"], float(lease["expires"])
        except (ValueError, LookupError, TypeError):  # Damaged, or caught in the middle of a write.
            owner, expires = "unknown", math.inf
        deadline = min(expires, time.time() + self._seconds)
        if deadline > time.time():
            console.note(f"Waiting up to {deadline - time.time():.0f} s to see if the last trainer is still alive.")
        while time.time() < deadline:
            time.sleep(self._seconds / 30)
            if self._files.cat_file(path) != first:
                raise _taken(self._folder, f" ({owner})")

    def _keep_renewing(self) -> None:
        while not self._lost and not self._closed.wait(self._seconds / 5):
            with contextlib.suppress(Exception):  # The next round tries again, and `check` sees a lapse.
                self._lost = self._superseded()
                if not self._lost:
                    self._write(self._seconds)

    def _superseded(self) -> bool:
        return max(self._numbers(), default=0) > self._number

    def _numbers(self) -> list[int]:
        names = (path.rpartition("/")[2] for path in self._files.find(self._root))
        return [int(name) for name in names if name.isdecimal()]

    def _write(self, seconds: float, mode: str = "overwrite") -> None:
        expires = time.time() + seconds
        lease = {"owner": f"process {os.getpid()} on {socket.gethostname()}", "expires": expires}
        self._files.pipe_file(f"{self._root}/{self._number}", json.dumps(lease).encode(), mode=mode)
        self._expires = expires


def _taken(folder: epath.Path, owner: str) -> Error:
    return Taken(f"Another trainer{owner} is running in {folder}. Stop it first, or choose another --workdir.")

"""Lists a source's files on a disk."""

import glob
import hashlib
import os
from collections.abc import Collection, Iterator
from functools import partial
from pathlib import Path
from typing import BinaryIO

from gptjax.data.sources.file import File, is_hidden
from gptjax.data.sources.hub import is_hub_name
from gptjax.data.sources.outputs import Outputs
from gptjax.system.errors import did_you_mean, require
from gptjax.system.files import as_path, cache_dir

_HASHED_BYTES = 256 << 20  # Larger local sources are known by their files' sizes and times.


def local_files(source: str, named: Collection[str] = (), workdir: str | None = None) -> list[File]:
    """Of a file, folder or glob. `named` is what else the source might have meant."""
    path = Path(as_path(source))
    if os.path.isdir(path):
        return stamp_files(list(_walk(path, set(), _outputs(path, workdir))))
    if os.path.exists(path):
        require(path.is_file(), f"{source} is a pipe or a device. Save its text to a file, and name that.")
        return stamp_files([(path, None)], stray=False)
    root = next(parent for parent in path.parents if os.path.isdir(parent))  # Its name may hold brackets.
    matches = sorted(root / m for m in glob.glob(str(path.relative_to(root)), root_dir=root, recursive=True))
    is_hub_dataset = "/" in source and is_hub_name(source) and not File(source, 0, "").named_format
    on_hub = f" For a dataset on the Hugging Face Hub, write hf://datasets/{source}." * is_hub_dataset
    require(
        matches,
        f"The data source {source} matches no file or folder, and is none of the named datasets "
        f"({', '.join(named)}).{did_you_mean(path.name, [*named, *os.listdir(root)])}{on_hub}",
    )
    seen: set[Path] = set()
    ours = _outputs(root, workdir)
    return stamp_files(list(dict.fromkeys(entry for match in matches for entry in _visit(match, seen, ours))))


def _outputs(root: Path, workdir: str | None) -> Outputs:
    cache = os.path.realpath(cache_dir())  # It may be the source's own folder.
    taken = {cache, f"{cache}/shards", f"{cache}/compiled", workdir and os.path.realpath(workdir)}

    def names(folder: str) -> set[str]:
        try:
            return set(os.listdir(folder))
        except OSError:  # It is a file, or whoever reads it will report why not.
            return set()

    def head(path: str) -> bytes:
        with open(path, "rb") as file:
            return file.read(64)

    return Outputs(str(root), names, head, lambda path: os.path.isdir(path) and os.path.realpath(path) in taken)


def _walk(folder: Path, seen: set[Path], ours: Outputs) -> Iterator[tuple[Path, str | None]]:
    if folder.resolve() not in seen:  # A link may lead back up.
        seen.add(folder.resolve())
        for name in sorted(os.listdir(folder)):
            yield from _visit(folder / name, seen, ours)


def _visit(path: Path, seen: set[Path], ours: Outputs) -> Iterator[tuple[Path, str | None]]:
    if is_hidden(path.name):
        yield path, "hidden"
    elif str(path) in ours:
        yield path, "not data"
    elif path.is_dir():
        yield from _walk(path, seen, ours)
    else:
        yield path, None if path.is_file() else "not data"


def stamp_files(entries: list[tuple[Path, str | None]], stray: bool = True) -> list[File]:
    status = {path: path.stat() for path, skip in entries if not skip}
    small = sum(stat.st_size for stat in status.values()) <= _HASHED_BYTES
    files = []
    for path, skip in entries:
        if skip:
            files.append(File(str(path), 0, "", skip=skip))
            continue
        stat = status[path]
        # Tools can restore a file's modification time, but not its change time.
        stamp = sha256(path) if small else f"{stat.st_size} {stat.st_mtime_ns} {stat.st_ctime_ns}"
        inode = (stat.st_dev, stat.st_ino) if stat.st_ino else None  # Some network disks have no such numbers.
        files.append(File(str(path), stat.st_size, stamp, partial(open_file, path), stray=stray, inode=inode))
    return files


def open_file(path: Path) -> BinaryIO:
    return path.open("rb", buffering=1 << 16)


def sha256(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()

"""Writes a folder or a file whole or not at all, on a disk or in a bucket."""

import contextlib
import os
import re
import shutil
import tempfile
import uuid
from collections.abc import Iterator
from pathlib import Path

from etils import epath

from gptjax.system.errors import require
from gptjax.system.files import PathLike, as_path, is_remote

# What a killed export leaves in a folder, and what macOS's Finder does.
_LITTER = re.compile(r"\..*\.[0-9a-f]{8}\.partial|\.DS_Store")


@contextlib.contextmanager
def whole_or_nothing(out: PathLike) -> Iterator[Path]:
    """Yields a folder to write in, whose files become `out` if nothing goes wrong."""
    target = as_path(out)

    def require_vacant() -> None:
        taken = target.exists() and (
            not target.is_dir() or any(not _LITTER.fullmatch(p.name) for p in target.iterdir())
        )
        require(not taken, f"{out} already exists, and an export overwrites nothing. Name a new or empty folder.")

    require_vacant()
    local = None if is_remote(target) else Path(target).resolve()
    # A mount point, the current folder and one that holds litter cannot be swapped for another.
    in_place = local is not None and (local.is_mount() or local == Path.cwd() or any(local.glob(".*")))
    beside = Path(tempfile.gettempdir()) if local is None else local if in_place else local.parent
    staging = beside / f".{target.name}.{uuid.uuid4().hex[:8]}.partial"
    staging.mkdir(parents=True)
    try:
        yield staging
        require_vacant()
        # A folder without config.json is no model, so that comes last where the folder cannot be renamed.
        files = sorted((path for path in staging.rglob("*") if path.is_file()), key=lambda p: p.name == "config.json")
        if local is None:
            _upload({path: target / path.relative_to(staging).as_posix() for path in files})
            return
        for path in files:
            path.chmod(staging.stat().st_mode & 0o666)  # safetensors makes its files private.
            with path.open("rb") as file:
                os.fsync(file.fileno())
        if in_place:
            for path in sorted(staging.iterdir(), key=lambda p: p.name == "config.json"):
                path.rename(local / path.name)
        else:
            staging.replace(local)
    finally:
        shutil.rmtree(staging, ignore_errors=True)


@contextlib.contextmanager
def whole_file_or_nothing(out: PathLike) -> Iterator[Path]:
    """Yields a path to write to, whose file becomes `out` if nothing goes wrong."""
    target = as_path(out)

    def require_vacant() -> None:
        require(not target.exists(), f"{out} already exists, and an export overwrites nothing. Name a new file.")

    require(not os.fspath(out).endswith("/"), f"{out} names a folder, and this export is one file. Add its name.")
    require_vacant()
    local = None if is_remote(target) else Path(target).resolve()
    beside = Path(tempfile.gettempdir()) if local is None else local.parent
    beside.mkdir(parents=True, exist_ok=True)
    staging = beside / f".{target.name}.{uuid.uuid4().hex[:8]}.partial"
    try:
        yield staging
        with staging.open("rb") as file:
            os.fsync(file.fileno())
        require_vacant()
        if local is None:
            _upload({staging: target})
        else:
            staging.replace(local)
    finally:
        staging.unlink(missing_ok=True)


def _upload(files: dict[Path, epath.Path]) -> None:
    with contextlib.ExitStack() as undo:
        for path, target in files.items():
            undo.callback(target.unlink, missing_ok=True)
            with path.open("rb") as source, target.open("wb") as copy:
                shutil.copyfileobj(source, copy, 2**24)
        undo.pop_all()

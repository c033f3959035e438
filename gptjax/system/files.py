"""Paths on a disk or a bucket, whole-or-nothing writes, and versioned JSON files."""

import contextlib
import itertools
import json
import os
import re
import uuid
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import platformdirs
from etils import epath

from gptjax.system import console
from gptjax.system.bucket_path import BucketPath, DiskPath
from gptjax.system.errors import Error, require

PathLike = str | os.PathLike[str]


def cache_dir() -> Path:
    """Where prepared data and compiled programs are kept."""
    return Path(os.environ.get("GPTJAX_CACHE") or platformdirs.user_cache_dir("gptjax")).expanduser().absolute()


def is_remote(path: PathLike) -> bool:
    return "://" in os.fspath(path)


def as_path(path: PathLike) -> epath.Path:
    """An absolute path object for a local path or a gs:// URL."""
    text = os.fspath(path)
    if not is_remote(text):
        return DiskPath(os.path.abspath(os.path.expanduser(text)))
    if not text.startswith("gs://"):
        raise Error(f"Cannot keep files at {text}. Use a local folder or a gs:// path.")
    require(not re.search("[\r\n\ud800-\udfff]", text), f"A name on a bucket must be one line of UTF-8: {text!a}.")
    return BucketPath(text)


def split_checkpoint(model: PathLike) -> tuple[str, str | None]:
    """The two parts of `RUN@STEP`. The `@` counts only if the whole is no path, and RUN is a folder."""
    name = os.fspath(model)
    named = re.fullmatch(r"(.+)@([^@/]+)/?", name, re.DOTALL)
    if not named or as_path(name).exists() or not as_path(named[1]).is_dir():
        return name, None
    return named[1], named[2]


def parts_below(path: PathLike, folder: epath.Path) -> tuple[str, ...] | None:
    """The way from `folder` down to `path`, through any links: empty for the folder itself, and None if outside."""
    if is_remote(path) and not os.fspath(path).startswith("gs://"):
        return None
    inner, outer = (each if is_remote(each) else as_path(os.path.realpath(each)) for each in (as_path(path), folder))
    return inner.parts[len(outer.parts) :] if inner.parts[: len(outer.parts)] == outer.parts else None


def names_in(folder: epath.Path) -> set[str]:
    """Empty if there is no such folder. Unlike `exists`, it never takes a failure to look for an absence."""
    try:
        return {path.name for path in folder.iterdir()}
    except (FileNotFoundError, NotADirectoryError):
        return set()


def set_aside(path: epath.Path, reason: str) -> None:
    """Moves a file or a folder out of the way, and says where to."""
    taken = names_in(path.parent)
    name = next(name for number in itertools.count(1) if (name := f"{path.name}.set-aside-{number}") not in taken)
    path.rename(path.parent / name)
    console.warn(f"{path} {reason}. It is now {name}; delete that if you have no use for it.")


@contextlib.contextmanager
def naming(path: PathLike) -> Iterator[None]:
    """The system names no file when a write fails, so its error would not say which disk is full."""
    try:
        yield
    except OSError as error:
        if error.errno and not error.filename:
            error.filename = os.fspath(path)
        raise


def write_atomic(path: PathLike, content: bytes) -> None:
    """After a crash the file holds either its old or its new content."""
    target = as_path(path)
    if isinstance(target, BucketPath):  # A bucket's object appears only once it is complete.
        target.publish(content)
        return
    target.parent.mkdir(parents=True, exist_ok=True)
    partial = Path(target.parent, f".{target.name}.{uuid.uuid4().hex[:8]}.partial")
    try:
        with naming(target), partial.open("wb") as file:
            file.write(content)
            file.flush()
            os.fsync(file.fileno())
        partial.replace(target)
    finally:
        partial.unlink(missing_ok=True)


def write_json(path: PathLike, content: dict[str, Any], version: int | None = None) -> None:
    write_atomic(path, json_bytes(content, version))


def json_bytes(content: dict[str, Any], version: int | None = None) -> bytes:
    """`version` becomes the object's `format_version`."""
    if version is not None:
        content = {"format_version": version, **content}
    return (json.dumps(content, indent=2) + "\n").encode()


def read_json(path: PathLike, version: int | None = None) -> dict[str, Any]:
    """Reads an object. Given the newest `version` we know, refuses a later `format_version`."""
    try:
        return parse_json(as_path(path).read_bytes(), path, version)
    except FileNotFoundError:
        raise Error(f"{path} is missing. Restore it, or check the path.") from None


def parse_json(text: bytes, path: PathLike, version: int | None = None) -> dict[str, Any]:
    """As `read_json`, given what the file holds."""
    try:
        content = json.loads(text)
    except (ValueError, RecursionError) as error:
        raise Error(f"{path} is not valid JSON ({error}). Restore it from a copy.") from None
    if not isinstance(content, dict):
        raise Error(f"{path} should hold a JSON object. Restore it from a copy.")
    if version is not None:
        found = content.get("format_version")
        if not isinstance(found, int):
            raise Error(f"{path} has no format_version, so gptjax did not write it. Check the path.")
        if found > version:
            raise Error(f"{path} has format {found}, but this gptjax reads up to {version}. Upgrade gptjax.")
    return content

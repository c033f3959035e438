"""Lists a source's files on a web server, on the Hugging Face Hub or in a bucket."""

import dataclasses
import hashlib
import io
import os
import re
import shutil
import tempfile
from functools import partial
from pathlib import Path
from typing import BinaryIO
from urllib.parse import unquote

from gptjax.data.sources import remote
from gptjax.data.sources.file import File, is_hidden
from gptjax.data.sources.local_files import open_file, sha256
from gptjax.system.bucket import filesystem, reaching
from gptjax.system.errors import Error, require
from gptjax.system.files import cache_dir

_FETCHED_BYTES = 16 << 20
_WILDCARD = re.compile(r"[*?\[]")


def _open_url(url: str, size: int | None) -> BinaryIO:
    return io.BufferedReader(remote.HttpFile(url, size), 1 << 16)


def download(url: str, size: int | None) -> Path:
    """Fetches a whole file into the cache."""
    target = cache_dir() / "downloads" / hashlib.sha256(url.encode()).hexdigest()[:16]
    target.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=target.parent) as scratch:
        with _open_url(url, size) as incoming, open(Path(scratch, "partial"), "wb") as outgoing:
            shutil.copyfileobj(incoming, outgoing)
        return Path(scratch, "partial").replace(target)


def http_files(url: str) -> list[File]:
    with remote.get(url, attempts=3) as response:
        headers, size = response.headers, remote.total_size(response)
    version = headers.get("ETag") or headers.get("Last-Modified")
    file = File(url, size or 0, f"{url} {size} {version}", partial(_open_url, url, size))
    require(
        "text/html" not in headers.get("Content-Type", "") or file.suffix in (".html", ".htm"),
        f"{url} is a web page, not a data file. Use the address of the raw file.",
    )
    # A date is too coarse to show every change, and Parquet is read out of order.
    known = size is not None and version and ("ETag" in headers or size > _FETCHED_BYTES)
    if known and (headers.get("Accept-Ranges") == "bytes" or file.named_format != "parquet"):
        return [file]
    copy = download(url, size)
    return [File(url, copy.stat().st_size, sha256(copy), partial(open_file, copy))]


def _choose(pattern: str, listing: dict[str, File]) -> list[File]:
    """The files that `pattern` names, of a remote listing by path: one, a folder's or a glob's."""
    from fsspec.utils import glob_translate

    if pattern in listing:
        return [listing[pattern]]
    matches = re.compile(f"{glob_translate(pattern)}|{glob_translate(f'{pattern}/**'.lstrip('/'))}").match
    files = []
    for path in sorted(listing, key=lambda path: path.split("/")):
        if (matches(path) or path.startswith(pattern + "/")) and not path.endswith("/"):
            hidden = any(map(is_hidden, path[len(_fixed_part(pattern)) :].split("/")))
            files.append(dataclasses.replace(listing[path], stray=True, skip="hidden" if hidden else None))
    return files


def _fixed_part(pattern: str) -> str:
    """The folder that comes before the first wildcard, or the whole of a plain path."""
    wildcard = _WILDCARD.search(pattern)
    return pattern[: wildcard.start()].rpartition("/")[0] if wildcard else pattern


def hub_files(source: str) -> list[File]:
    match = re.fullmatch(r"hf://datasets/([^/@]+/[^/@]+)(?:@(refs/\w+/\w+|[^/]+))?/?(.*?)/?", source)
    if not match:
        raise Error(f"Cannot read {source}. Write hf://datasets/OWNER/NAME[@REVISION]/PATH.")
    repository, revision, pattern = match[1], unquote(match[2] or "main"), match[3]
    folder = _fixed_part(pattern)
    if folder == pattern and "." in os.path.basename(pattern):  # It may be a file, and only folders list.
        folder = os.path.dirname(pattern)
    listing = {
        path: File(f"hf://datasets/{repository}/{path}", size, digest, partial(_open_url, url, size))
        for path, url, size, digest in remote.hub_listing(repository, revision, folder)
    }
    return _choose(pattern, listing)


def bucket_files(source: str) -> list[File]:
    pattern = source.removeprefix("gs://").rstrip("/")
    with reaching(source):
        found = filesystem().find(_fixed_part(pattern), detail=True)
    listing = {
        path: File(f"gs://{path}", info["size"], f"{path} {info['generation']}", partial(_open_object, path))
        for path, info in found.items()
        if info["type"] == "file"
    }
    return _choose(pattern, listing)


def _open_object(path: str) -> BinaryIO:
    return io.BufferedReader(filesystem().open(path, "rb"), 1 << 16)

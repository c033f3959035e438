"""Lists a source's files on a web server, on the Hugging Face Hub or in a bucket."""

import dataclasses
import hashlib
import io
import os
import re
import shutil
import tempfile
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any, BinaryIO
from urllib.parse import unquote

from gptjax.config.data import READING_RULES
from gptjax.data.sources import hub, remote
from gptjax.data.sources.file import File, is_hidden
from gptjax.data.sources.local_files import open_file, sha256
from gptjax.data.sources.outputs import Outputs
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


def _choose(pattern: str, listing: dict[str, File], workdir: str | None = None) -> list[File]:
    """The files that `pattern` names, of a remote listing by path: one, a folder's or a glob's."""
    from fsspec.utils import glob_translate

    if pattern in listing:
        return [listing[pattern]]
    names: dict[str, set[str]] = {}
    for path in listing:
        while path:
            path, _, name = path.rpartition("/")
            names.setdefault(path, set()).add(name)
    root = next((folder for folder in _readings(pattern) if folder in names), "")  # Its name may hold brackets.
    prefix, rest = f"{root}/".lstrip("/"), pattern[len(root) :].lstrip("/") or "*"
    try:
        matches = re.compile(f"{glob_translate(rest)}|{glob_translate(f'{rest}/**')}").match
    except (ValueError, re.error) as error:
        raise Error(f"{pattern} is no file or folder, and no glob ({error}). Check data.source.") from None

    def head(path: str) -> bytes:
        with listing[path].open() if path in listing else io.BytesIO() as file:
            return file.read(64)

    ours, files = Outputs(root, lambda folder: names.get(folder, ()), head, lambda path: f"gs://{path}" == workdir), []
    for path in sorted(listing, key=lambda path: path.split("/")):
        if path.startswith(prefix) and matches(path[len(prefix) :]) and not path.endswith("/"):
            hidden = any(map(is_hidden, path[len(prefix) :].split("/")))
            skip = "hidden" if hidden else "not data" if path in ours else None
            files.append(dataclasses.replace(listing[path], stray=True, skip=skip))
    return files


def _readings(pattern: str) -> Iterator[str]:
    """The paths that may be meant literally, longest first: all of it, then its folders until one has no wildcard."""
    yield pattern
    while _WILDCARD.search(pattern):
        yield (pattern := pattern.rpartition("/")[0])


def hub_files(source: str) -> list[File]:
    match = re.fullmatch(r"hf://datasets/([^/@]+/[^/@]+)(?:@(refs/\w+/\w+|[^/]+))?/?(.*?)/?", source)
    if not match:
        raise Error(f"Cannot read {source}. Write hf://datasets/OWNER/NAME[@REVISION]/PATH.")
    repository, revision, pattern = match[1], unquote(match[2] or "main"), match[3]
    *_, folder = _readings(pattern)
    if folder == pattern and "." in os.path.basename(pattern):  # It may be a file, and only folders list.
        folder = os.path.dirname(pattern)
    listing = {
        path: File(f"hf://datasets/{repository}/{path}", size, digest, partial(_open_url, url, size))
        for path, url, size, digest in hub.dataset_files(repository, revision, folder)
    }
    return _choose(pattern, listing)


def names_bucket(source: str) -> bool:
    return re.match(r"gs://[\w.-]+(/|$)", source) is not None


def bucket_files(source: str, workdir: str | None = None, reading_rules: int = READING_RULES) -> list[File]:
    pattern = source.removeprefix("gs://").rstrip("/")
    require(names_bucket(source), f"{source} names no bucket. Write gs://BUCKET/PATH.")
    with reaching(source):
        listings = (filesystem().find(path, detail=True) for path in _readings(pattern))
        listing = {
            path: _object(path, info, reading_rules)
            for path, info in next((found for found in listings if found), {}).items()
            if info["type"] == "file"
        }
        return _choose(pattern, listing, workdir)


def _object(path: str, info: dict[str, Any], reading_rules: int) -> File:
    size, stamp = info["size"], f"{path} {info['generation']}"
    if info.get("contentEncoding") == "gzip" and reading_rules > 1:
        return File(f"gs://{path}", size, f"{stamp} gzip", partial(_open_as_stored, path, size))
    return File(f"gs://{path}", size, stamp, partial(_open_object, path))


def _open_as_stored(path: str, size: int) -> BinaryIO:
    """Left alone, the client unpacks what it gets, and then cuts that to the packed size."""
    from fsspec.spec import AbstractBufferedFile

    client = filesystem(session_kwargs={"auto_decompress": False})
    return io.BufferedReader(AbstractBufferedFile(client, path, block_size=_FETCHED_BYTES, size=size), 1 << 16)


def _open_object(path: str) -> BinaryIO:
    return io.BufferedReader(filesystem().open(path, "rb"), 1 << 16)

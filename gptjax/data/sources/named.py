"""The datasets that `data.source` can call by name."""

import dataclasses
import hashlib
import io
import os
import sysconfig
from collections.abc import Callable
from functools import partial
from pathlib import Path

from gptjax.data.sources import remote
from gptjax.data.sources.file import File
from gptjax.data.sources.local_files import local_files, sha256, stamp_files
from gptjax.data.sources.remote_files import download, hub_files
from gptjax.system.errors import Error, require
from gptjax.system.files import as_path, cache_dir

TINY_SHAKESPEARE_URL = "https://raw.githubusercontent.com/karpathy/char-rnn/master/data/tinyshakespeare/input.txt"
TINY_SHAKESPEARE_SHA256 = "86c4e6aa9db7c042ec79f339dcb96d42b0075e16b8fc2e86bf0ca57e2dc565ed"


def needs_network(name: str) -> bool:
    if name == "tiny_shakespeare":
        return not _tiny_shakespeare_path().exists()
    return name not in ("python_stdlib", "toy_sentence") and not _provided(name)


def _python_stdlib() -> list[File]:
    root, paths = Path(sysconfig.get_path("stdlib")), []
    for folder, folders, names in os.walk(root):
        folders[:] = set(folders) - {"site-packages", "dist-packages", "test", "tests", "idle_test"}
        paths += [Path(folder, name) for name in names if name.endswith(".py")]
    files = stamp_files([(path, None) for path in sorted(paths) if path.is_file()])
    return [dataclasses.replace(file, format="text") for file in files]


def _tiny_shakespeare_path() -> Path:
    return _provided("tiny_shakespeare.txt") or cache_dir() / "downloads" / "tiny_shakespeare.txt"


def _tiny_shakespeare() -> list[File]:
    path = _tiny_shakespeare_path()
    if not _provided(path.name) and (not path.exists() or sha256(path) != TINY_SHAKESPEARE_SHA256):
        try:
            remote.get(TINY_SHAKESPEARE_URL, attempts=2).close()
            download(TINY_SHAKESPEARE_URL, None).replace(path)
        except Error as error:
            raise type(error)(f"{error} Or save it as {path.name} in a folder that GPTJAX_DATA names.") from None
    (file,) = stamp_files([(path, None)], stray=False)
    require(
        file.stamp == TINY_SHAKESPEARE_SHA256,
        f"{path} is not Tiny Shakespeare: its checksum differs. Delete it, or give its path as data.source.",
    )
    return [file]


def _toy_sentence() -> list[File]:
    text = b"the quick brown fox jumps over a lazy dog while seven owls watch\n" * 200
    stamp = hashlib.sha256(text).hexdigest()
    return [File("toy_sentence.txt", len(text), stamp, lambda: io.BufferedReader(io.BytesIO(text)))]


def _provided(name: str) -> Path | None:
    folder = os.environ.get("GPTJAX_DATA")
    return Path(as_path(folder), name) if folder and (as_path(folder) / name).exists() else None


def _on_hub(name: str, address: str) -> list[File]:
    return local_files(str(folder)) if (folder := _provided(name)) else hub_files(address)


NAMED_DATASETS: dict[str, Callable[[], list[File]]] = {
    "python_stdlib": _python_stdlib,
    "tiny_shakespeare": _tiny_shakespeare,
    "toy_sentence": _toy_sentence,
    "fineweb": partial(_on_hub, "fineweb", "hf://datasets/HuggingFaceFW/fineweb/sample/10BT"),
    "fineweb_gpt2": partial(_on_hub, "fineweb_gpt2", "hf://datasets/kjj0/fineweb10B-gpt2/*.bin"),
}

"""Tells what gptjax has written inside a source's folder, on a disk or a bucket, from the data around it."""

import contextlib
import functools
import os
import re
from collections.abc import Callable, Collection

from gptjax.data.sources.file import PREPARATION

_RECORDS = ("run.json", "sweep.json")  # The first file that a run, or a sweep in each run's folder, writes.
_OF_A_RUN = re.compile(
    r"(config|run|sweep|originals)\.json.*|metrics.*\.jsonl.*|tokenizer|tensorboard|checkpoints.*|wandb.*"
)
_REPORTS = ("report.csv", "runs.csv", "report.html")


class Outputs:
    """Holds the paths under `root` that are ours.

    A folder of ours goes whole, with whatever logs were put in it. Only where `root` itself is one do we go by the
    names in it. `names` lists a folder, `head` begins a file, and `is_taken` knows the folders that may bear no sign
    of ours yet: the cache, and the work directory of the run at hand.
    """

    def __init__(
        self,
        root: str,
        names: Callable[[str], Collection[str]],
        head: Callable[[str], bytes],
        is_taken: Callable[[str], bool],
    ) -> None:
        self._root, self._names, self._head, self._is_taken = root, functools.cache(names), head, is_taken
        self._known = {root: False}

    def __contains__(self, path: str) -> bool:
        if path not in self._known:
            folder, name = os.path.split(path)
            self._known[path] = folder != path and (folder in self or self._is_ours(folder, name))
        return self._known[path]

    def _is_ours(self, folder: str, name: str) -> bool:
        path = os.path.join(folder, name)
        if name in _REPORTS and any(self._is_run(os.path.join(folder, other)) for other in (*self._names(folder), "")):
            return True
        if folder == self._root and _OF_A_RUN.fullmatch(name) and self._is_run(folder):
            return True
        names = self._names(path)
        model = "config.json" in names and any(name.endswith(".safetensors") for name in names)
        marked = PREPARATION in names or "gptjax_tokenizer.json" in names
        return model or marked or self._is_run(path) or self._is_taken(path)

    def _is_run(self, folder: str) -> bool:
        names = self._names(folder := folder.rstrip("/") or "/")
        if all(name in names for name in ("run.json", "config.json", "tokenizer")):  # Its record may be damaged.
            return True
        with contextlib.suppress(IsADirectoryError, FileNotFoundError):
            heads = (self._head(os.path.join(folder, name)) for name in _RECORDS if name in names)
            return any(head.startswith(b'{\n  "format_version"') for head in heads)
        return False

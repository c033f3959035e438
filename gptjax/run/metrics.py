"""A run's log, `metrics.jsonl`. Each checkpoint carries a copy, from which a resume puts it right."""

import base64
import json
import threading
import zlib
from collections.abc import Callable
from typing import Any, Self

from gptjax.run.charts import Charts
from gptjax.storage.run.workdir import Workdir
from gptjax.system import console
from gptjax.system.background import Background
from gptjax.system.files import is_remote, naming, write_atomic

SET_ASIDE = "metrics-set-aside.jsonl"
UPLOAD_SECONDS = 5.0  # A bucket takes about one write a second to an object.
CLOSING_SECONDS = 60.0


def rewind(workdir: Workdir, step: int, copy: str | None) -> bytes:
    """Makes the log what it was at `step`, and returns it. Whatever else it held is set aside.

    Without the checkpoint's `copy`, the log's own lines up to that step stand.
    """
    path, aside = workdir.metrics_path, workdir.path / SET_ASIDE
    found = path.read_bytes() if path.exists() else b""
    if copy is None:
        content = b"".join(line + b"\n" for line in found.splitlines() if _step_of(line) <= step)
    else:
        content = unpacked(copy)
    if found == content:
        return content
    kept, lines = set(content.splitlines()), found.splitlines()
    if others := [line + b"\n" for line in lines if line not in kept]:
        write_atomic(aside, (aside.read_bytes() if aside.exists() else b"") + b"".join(others))
        console.note(f"The log goes back to step {step:,}. Its other lines ({len(others):,}) are now in {aside}.")
    if missing := kept.difference(lines):
        console.note(f"The log lacked lines ({len(missing):,}), which come back from the checkpoint's copy.")
    write_atomic(path, content)
    return content


def unpacked(copy: str) -> bytes:
    return zlib.decompress(base64.b64decode(copy))


class MetricsLog:
    """Adds to `content`, the log up to `step`. On a bucket, which cannot append, it is uploaded whole now and then."""

    def __init__(self, workdir: Workdir, step: int, content: bytes, check_claim: Callable[[], None]) -> None:
        self._workdir, self._check_claim, self._content = workdir, check_claim, bytearray(content)
        self._charts = Charts(workdir.path / "tensorboard", step)
        self._uploads = Background(self._warn) if is_remote(workdir.path) else None
        self._uploaded, self._closing = len(content), threading.Event()
        self._round_queued = False
        self._packer = zlib.compressobj()
        self._packed = bytearray(self._packer.compress(content))

    def copy(self) -> str:
        """For `rewind`. Lines are compressed as they come, so that a long log does not hold up a save."""
        return base64.b64encode(self._packed + self._packer.copy().flush()).decode()

    def write(self, metrics: dict[str, Any]) -> None:
        line = json.dumps(metrics).encode() + b"\n"
        self._content += line
        self._packed += self._packer.compress(line)
        self._charts.add(metrics)
        if not self._uploads:
            self._check_claim()
            with naming(self._workdir.metrics_path), self._workdir.metrics_path.open("ab") as file:
                file.write(line if file.tell() else self._content)  # It may have been deleted.
        elif not self._round_queued:
            self._round_queued = True
            self._uploads.submit(self._upload_and_rest)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._charts.close(CLOSING_SECONDS)
        if self._uploads:
            self._closing.set()
            self._uploads.submit(self._upload)
            if not self._uploads.close(CLOSING_SECONDS) and self._uploaded < len(self._content):
                console.warn(
                    f"{self._workdir.metrics_path} lacks its last lines. The same command takes them from the "
                    "checkpoint, even when the run has finished."
                )
        self._charts.clear_up()

    def _upload_and_rest(self) -> None:
        self._round_queued = False
        try:
            self._upload()
        finally:
            self._closing.wait(UPLOAD_SECONDS)

    def _upload(self) -> None:
        self._check_claim()
        try:
            if self._uploaded < len(content := bytes(self._content)):
                write_atomic(self._workdir.metrics_path, content)
                self._uploaded = len(content)
        finally:
            self._charts.upload()

    def _warn(self, error: Exception) -> None:
        console.warn(f"the log could not be uploaded, and will be later: {error}")


def _step_of(line: bytes) -> float:
    try:
        return float(json.loads(line)["step"])
    except (ValueError, KeyError, TypeError):  # Cut short by a kill.
        return float("inf")

"""A run's log: `metrics.jsonl`, and the same figures as TensorBoard events."""

import json
import os
import shutil
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any, Self

from gptjax.storage.run.workdir import Workdir
from gptjax.system.files import is_remote, write_atomic
from gptjax.system.runtime import import_without

UPLOAD_SECONDS = 5.0  # A bucket takes about one write a second to an object.


class MetricsLog:
    """Continues after `step`. Later lines, from steps that were lost with a killed process, are dropped."""

    def __init__(self, workdir: Workdir, step: int, check_claim: Callable[[], None]) -> None:
        self._workdir, self._remote, self._check_claim = workdir, is_remote(workdir.path), check_claim
        old = workdir.metrics_path.read_bytes() if workdir.metrics_path.exists() else b""
        self._kept = b"".join(line + b"\n" for line in old.splitlines() if _step_of(line) <= step)
        if self._kept != old:
            write_atomic(workdir.metrics_path, self._kept)
        # A bucket's objects cannot be appended to, so they are written here and uploaded whole.
        self._local = Path(tempfile.mkdtemp(prefix="gptjax-") if self._remote else workdir.path)
        self._lines = self._local / workdir.metrics_path.name
        # tensorboardX imports these wherever they are installed, which takes seconds.
        writer = import_without("tensorboardX", ["torch", "boto3", "google.cloud.storage"]).SummaryWriter
        self._events = writer(str(self._local / "tensorboard"), purge_step=step + 1, flush_secs=10)
        self._uploaded = -UPLOAD_SECONDS

    def write(self, metrics: dict[str, Any]) -> None:
        self._check_claim()
        with self._lines.open("a") as file:
            file.write(json.dumps(metrics) + "\n")
        for name, value in scalars(metrics).items():
            self._events.add_scalar(name, value, metrics["step"])
        if self._remote and time.monotonic() - self._uploaded >= UPLOAD_SECONDS:
            self.sync()

    def sync(self) -> None:
        """Makes every line durable. It precedes each checkpoint, so that a resume never finds a gap."""
        self._check_claim()
        if not self._lines.exists():
            return
        if not self._remote:
            with self._lines.open("a") as file:
                os.fsync(file.fileno())
            return
        write_atomic(self._workdir.metrics_path, self._kept + self._lines.read_bytes())
        for events in (self._local / "tensorboard").iterdir():
            write_atomic(self._workdir.path / "tensorboard" / events.name, events.read_bytes())
        self._uploaded = time.monotonic()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._events.close()
        try:
            self.sync()
        finally:
            if self._remote:
                shutil.rmtree(self._local)


def scalars(metrics: dict[str, Any]) -> dict[str, float]:
    """A line as charts take it: a list as `name/0`, `name/1` and so on, without the step and without nulls."""
    flat: dict[str, Any] = {}
    for name, value in metrics.items():
        flat |= {f"{name}/{i}": item for i, item in enumerate(value)} if isinstance(value, list) else {name: value}
    return {name: value for name, value in flat.items() if name != "step" and value is not None}


def _step_of(line: bytes) -> float:
    try:
        return json.loads(line)["step"]
    except (ValueError, KeyError, TypeError):  # Cut short by a kill.
        return float("inf")

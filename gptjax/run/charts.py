"""A run's figures as TensorBoard events. Trouble with them never costs the run."""

import math
import re
import shutil
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from etils import epath

from gptjax.system import console
from gptjax.system.background import Background
from gptjax.system.files import is_remote, write_atomic
from gptjax.system.runtime import import_without

FLUSH_SECONDS = 10


def flattened(line: dict[str, Any]) -> dict[str, float | str]:
    """A line as charts take it: numbers and texts under names such as `layers/grad_norm/0`, without step and nulls."""

    def leaves(name: str, value: Any) -> Iterator[tuple[str, float | str]]:
        if isinstance(value, dict) and value.keys() == {"prompt", "text"}:  # A sample.
            yield name, f"{value['prompt']}{value['text']}"
        elif isinstance(value, dict | list):
            for key, item in value.items() if isinstance(value, dict) else enumerate(value):
                yield from leaves(f"{name}/{key}", item)
        elif value is not None:
            yield name, int(value) if isinstance(value, bool) else value

    return dict(leaf for name, value in line.items() if name != "step" for leaf in leaves(name, value))


def _point(name: str, value: float | str) -> dict[str, Any]:
    if not isinstance(value, str):
        return {"tag": name, "simple_value": value}
    # TensorBoard reads text as Markdown, except inside a fence that is longer than any in the text.
    fence = "`" * max(3, 1 + max(map(len, re.findall("`*", value))))
    tensor = {"dtype": "DT_STRING", "string_val": [f"{fence}\n{value}\n{fence}".encode(errors="replace")]}
    return {"tag": name, "tensor": tensor, "metadata": {"plugin_data": {"plugin_name": "text"}}}


class Charts:
    """Continues after `step`. For a bucket, the events are written on this machine until `upload` is called."""

    def __init__(self, folder: epath.Path, step: int) -> None:
        # It imports these wherever they are installed, which takes seconds.
        self._library = import_without("tensorboardX", ["torch", "boto3", "google.cloud.storage"])
        self._folder, self._remote = folder, is_remote(folder)
        self._local = Path(tempfile.mkdtemp(prefix="gptjax-") if self._remote else folder)
        self._file: Any = None
        self._step, self._flushed, self._uploaded = step, -math.inf, set[tuple[Path, int]]()
        self._writer = Background(lambda error: console.warn(f"the run goes on without TensorBoard: {error}"))

    def add(self, metrics: dict[str, Any]) -> None:
        step, values = metrics["step"], flattened(metrics)  # Now, since `on_log` may change the line.
        self._writer.submit(lambda: self._write(step, values))

    def upload(self) -> None:
        for path in self._local.iterdir():
            if (version := (path, path.stat().st_size)) not in self._uploaded:
                write_atomic(self._folder / path.name, path.read_bytes())
                self._uploaded.add(version)

    def close(self, seconds: float) -> None:
        self._writer.submit(lambda: self._file and self._file.close())
        self._writer.close(seconds)

    def clear_up(self) -> None:
        if self._remote:
            shutil.rmtree(self._local, ignore_errors=True)

    def _write(self, step: int, values: dict[str, float | str]) -> None:
        """Without the library's own thread, whose queue blocks for ever once a write has failed."""
        events = self._library.proto.event_pb2
        file, self._file = self._file, None  # Nothing can be read past half a record, so a failure ends the file.
        if not file:
            self._local.mkdir(parents=True, exist_ok=True)
            file = self._library.event_file_writer.EventsWriter(str(self._local / "events"), f".{self._step:010}")
            restart = events.SessionLog(status=events.SessionLog.START)  # Hides what earlier files have from here on.
            file.write_event(events.Event(wall_time=time.time(), step=self._step + 1, session_log=restart))
        points = [_point(name, value) for name, value in values.items()]
        file.write_event(events.Event(wall_time=time.time(), step=step, summary={"value": points}))
        if time.monotonic() - self._flushed >= FLUSH_SECONDS:
            file.flush()
            self._flushed = time.monotonic()
        self._file, self._step = file, step

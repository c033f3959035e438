"""Reads what runs have left in their work directories. It needs neither their extensions nor a device."""

import contextlib
import dataclasses
import json
import math
from typing import Any

from etils import epath

from gptjax.config import Config, flatten
from gptjax.storage.run.workdir import FORMAT_VERSION, is_workdir
from gptjax.system.errors import require
from gptjax.system.files import PathLike, as_path, read_json

ENTRY = "sweep.json"  # What a sweep knows of a run, in that run's folder.
BLOWN_UP = 2  # A run that ends at this many times the loss of guessing has diverged, even without a NaN.


@dataclasses.dataclass(frozen=True)
class Run:
    path: epath.Path
    settings: dict[str, Any]
    """Resolved, by dotted key."""
    overrides: dict[str, Any]
    """What its sweep varied."""
    status: str
    """finished, diverged, failed or unfinished."""
    message: str | None
    record: dict[str, Any]
    metrics: list[dict[str, Any]]

    @property
    def tokens_per_step(self) -> int:
        return self.settings["train.batch_size"] * self.settings["train.sequence_length"]

    @property
    def tokens(self) -> int:
        return self.settings["train.steps"] * self.tokens_per_step

    def final(self, metric: str) -> float | None:
        return self.metrics[-1][metric] if self.status == "finished" else None


def find_runs(folder: PathLike) -> list[Run]:
    """The run in `folder`, or those in the folders inside it."""
    path = as_path(folder)
    require(path.is_dir(), f"There is no folder {folder}. Name a sweep's or a run's work directory.")
    inner = [path] if _holds_run(path) else sorted(filter(_holds_run, path.iterdir()), key=str)
    require(inner, f"There are no runs in {folder}. Name a sweep's or a run's work directory.")
    return [read_run(place) for place in inner]


def _holds_run(path: epath.Path) -> bool:
    return is_workdir(path) or (path / ENTRY).exists()


def read_entry(path: epath.Path) -> dict[str, Any]:
    return read_json(path / ENTRY, FORMAT_VERSION) if (path / ENTRY).exists() else {}


def read_run(path: epath.Path) -> Run:
    entry = read_entry(path)
    if is_workdir(path):
        record = read_json(path / "run.json", FORMAT_VERSION)
        settings = flatten(read_json(path / "config.json", FORMAT_VERSION))
        del settings["format_version"]
    else:  # Its sweep has not come to it, or it failed before its first step.
        record, settings = {"data": entry["data"], "starts": []}, entry["settings"]
    # An earlier release stored no value for the keys that came later, and trained as their defaults do.
    settings = json.loads(json.dumps(flatten(Config()))) | settings
    metrics = _read_metrics(path / "metrics.jsonl")
    status, message = "unfinished", None
    if metrics and metrics[-1]["step"] == settings["train.steps"]:
        status, loss = "finished", metrics[-1]["val_loss"]
        if loss > BLOWN_UP * max(metrics[0]["loss"], math.log(record["data"]["vocab_size"])):
            status = "diverged"
            message = f"The run diverged: its loss rose from {metrics[0]['loss']:.3g} to {loss:.3g}."
    elif record.get("diverged"):
        status, message = "diverged", record["diverged"]
    elif entry.get("status") == "failed":
        status, message = "failed", entry["message"]
    return Run(path, settings, entry.get("overrides", {}), status, message, record, metrics)


def _read_metrics(path: epath.Path) -> list[dict[str, Any]]:
    lines = []
    for line in path.read_bytes().splitlines() if path.exists() else ():
        with contextlib.suppress(ValueError):  # Still being written, or cut short by a kill.
            lines.append(json.loads(line))
    return lines


def shown(value: Any) -> str:
    """A setting's value as a flag would give it."""
    if isinstance(value, float) and float(f"{value:g}") == value:
        return f"{value:g}"
    return "none" if value is None else value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)


def label(overrides: dict[str, Any], short: bool = False) -> str:
    """`key=value` pairs; if `short`, without the keys' sections."""
    names = (key.removesuffix(".name").rpartition(".")[2] if short else key for key in overrides)
    return " ".join(f"{name}={shown(value)}" for name, value in zip(names, overrides.values(), strict=True))

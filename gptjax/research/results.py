"""Reads what runs have left in their work directories. It needs neither their extensions nor a device."""

import contextlib
import dataclasses
import functools
import itertools
import json
import sys
from typing import Any

from etils import epath

from gptjax.config import Config, flatten
from gptjax.config.earlier import EARLIER
from gptjax.research.figures import Figures, sort_figures
from gptjax.run.warnings import RunWarning, divergence, find_warnings
from gptjax.storage.run.workdir import FORMAT_VERSION, Workdir, is_workdir
from gptjax.system import console
from gptjax.system.errors import Error, require
from gptjax.system.files import PathLike, as_path, read_json

ENTRY = "sweep.json"  # What a sweep knows of a run, in that run's folder.
_FIGURES = ("loss", "val_loss", "val_bpb", "learning_rate", "tokens_per_second")  # Those of a line that we read.
_SIZES = ("train.steps", "train.batch_size", "train.sequence_length")
_lossless: dict[str, bool] = {}  # By a tokenizer's fingerprint, since a large one takes a second to load.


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
    """Each line has a step. A figure that a line lacks, or has as null, is absent."""
    lossy: bool
    """Whether its tokenizer loses text. It then has no `val_bpb`, whatever it logged."""
    raised: list[int]
    """The steps at which `train.steps` was raised."""
    trunk: "Run | None" = None
    """The run that it branched from, once a report has found that."""

    @property
    def branched_at(self) -> int:
        """The last step that it has from a trunk; 0 if it is no branch."""
        return self.record.get("branch", {}).get("step", 0)

    @property
    def data(self) -> dict[str, Any]:
        return self.record["data"]

    @property
    def starts(self) -> list[dict[str, Any]]:
        return self.record["starts"]

    @property
    def tokens_per_step(self) -> int:
        return self.settings["train.batch_size"] * self.settings["train.sequence_length"]

    @property
    def tokens(self) -> int:
        return self.settings["train.steps"] * self.tokens_per_step

    @property
    def raised_at(self) -> str | None:
        return f"at step {', '.join(map(str, self.raised))}" if self.raised else None

    @property
    def raising(self) -> str | None:
        return self.raised_at and f"Its train.steps was raised {self.raised_at}, to {self.settings['train.steps']}."

    @functools.cached_property
    def warnings(self) -> list[RunWarning]:
        return find_warnings(self.settings, self.record, self.metrics)

    @functools.cached_property
    def figures(self) -> Figures:
        return sort_figures(self.metrics, self.settings["data.mixture"])

    @property
    def final_figures(self) -> dict[str, float | None]:
        """Each number of a finished run's last line."""
        if self.status != "finished":
            return {}
        numbers, end = self.figures.numbers.items(), self.metrics[-1]["step"]
        return {name: series.last for name, series in numbers if series.steps[-1] == end}

    def final(self, metric: str) -> float | None:
        return self.metrics[-1].get(metric) if self.status == "finished" else None


def find_runs(folder: PathLike) -> list[Run]:
    """The run in `folder`, or those in the folders inside it."""
    path = as_path(folder)
    require(path.is_dir(), f"There is no folder {folder}. Name a sweep's or a run's work directory.")
    inner = [path] if holds_run(path) else sorted(filter(holds_run, path.iterdir()), key=str)
    others = set() if inner == [path] else set(path.iterdir()) - set(inner)
    deeper = ", ".join(sorted(map(str, filter(_holds_runs, others))))
    advice = f"Name a sweep's or a run's work directory{f', such as {deeper}' * bool(deeper)}."
    require(inner, f"There are no runs in {folder}. {advice}")
    if deeper:
        console.warn(f"these folders of runs are left out: {deeper}. Name each on its own.")
    return [read_run(place) for place in inner]


def holds_run(path: epath.Path) -> bool:
    return is_workdir(path) or (path / ENTRY).exists()


def _holds_runs(path: epath.Path) -> bool:
    with contextlib.suppress(OSError):  # A file, or a folder that is not ours to read.
        return any(map(holds_run, itertools.islice(path.iterdir(), 100)))
    return False


def read_entry(path: epath.Path) -> dict[str, Any]:
    return read_json(path / ENTRY, FORMAT_VERSION) if (path / ENTRY).exists() else {}


def read_run(path: epath.Path) -> Run:
    try:
        return _read_run(path)
    except (KeyError, TypeError, AttributeError, ValueError) as error:
        raise Error(
            f"The run.json, config.json or sweep.json in {path} is not as gptjax wrote it "
            f"({type(error).__name__}: {error}). Restore it, or move the folder away."
        ) from None


def _read_run(path: epath.Path) -> Run:
    entry = read_entry(path)
    if is_workdir(path):
        workdir = Workdir(path)
        record, settings = workdir.read_record(), flatten(workdir.read_settings())
    else:  # Its sweep has not come to it, or it failed before its first step.
        record, settings = {"data": entry["data"], "starts": []}, entry["settings"]
    settings = json.loads(json.dumps(flatten(Config()))) | EARLIER | settings  # An earlier release had fewer keys.
    sizes = [*map(settings.get, _SIZES), *(record.get(key, 1) for key in ("parameters", "flops_per_token"))]
    if not all(type(size) is int and 0 < size < 2**63 for size in sizes):
        raise ValueError("a size is no whole number above 0")
    if type(record["data"]["fingerprint"]) is not str or type(settings["seed"]) is not int:
        raise TypeError("its seed or its data's fingerprint")
    branch = record.get("branch", {"from": "", "step": 0})
    if type(branch["from"]) is not str or type(branch["step"]) is not int or not 0 <= branch["step"] < 2**31:
        raise TypeError("where it branched from")
    metrics, lossy = _read_metrics(path / "metrics.jsonl"), _is_lossy(path, record["data"].get("tokenizer"), settings)
    for line in metrics if lossy else ():
        line.pop("val_bpb", None)

    status, message = "unfinished", None
    if metrics and metrics[-1]["step"] == settings["train.steps"] and "val_loss" in metrics[-1]:
        message = divergence(settings, record, metrics)
        status = "diverged" if message else "finished"
    elif record.get("diverged"):
        status, message = "diverged", record["diverged"]
    elif entry.get("status") == "failed":
        status, message = "failed", entry["message"]
    raised = _raised(record, settings, metrics, entry.get("settings", settings)["train.steps"])
    return Run(path, settings, dict(entry.get("overrides", {})), status, message, record, metrics, lossy, raised)


def _read_metrics(path: epath.Path) -> list[dict[str, Any]]:
    lines, unread = [], []
    for number, text in enumerate(path.read_bytes().splitlines() if path.exists() else (), 1):
        if line := _parsed(text):
            lines.append(line)
        elif text.strip():
            unread.append(number)
    if unread:
        more = f", with {len(unread) - 1:,} more" * (len(unread) > 1)
        console.warn(f"line {unread[0]:,} of {path} is cut short or holds no metrics, and is left out{more}.")
    return lines


def _parsed(text: bytes) -> dict[str, Any] | None:
    try:
        # Else each of a million lines would hold its own copy of the names.
        line = {sys.intern(name): value for name, value in json.loads(text).items() if value is not None}
    except (ValueError, AttributeError, RecursionError):
        return None
    figures = [line[name] for name in _FIGURES if name in line]
    sound = all(type(value) in (int, float) and abs(value) < 1e39 for value in figures)  # As a float32 is.
    return line if sound and type(line.get("step")) is int and 0 < line["step"] < 2**31 else None


def _is_lossy(path: epath.Path, fingerprint: str | None, settings: dict[str, Any]) -> bool:
    """From the run's own tokenizer, or from the same one in another run. Without either, by its settings."""
    if fingerprint and fingerprint not in _lossless and (path / "tokenizer").exists():
        with contextlib.suppress(Error):
            _lossless[fingerprint] = Workdir(path).read_tokenizer().lossless
    return not _lossless.get(fingerprint or "", settings["data.tokenizer"] != "word")


def _raised(record: dict[str, Any], settings: dict[str, Any], metrics: list[dict[str, Any]], swept: int) -> list[int]:
    """The first release kept no record of it. There, a rate that had begun to fall goes up again at a new start."""
    if recorded := [int(each["step"]) for each in record.get("raised", ())]:
        return recorded
    steps, starts = settings["train.steps"], sorted({start.get("step", 0) for start in record["starts"]} - {0})
    rates = [(line["step"], line["learning_rate"]) for line in metrics if "learning_rate" in line]
    found, highest = [], 0.0
    for (step, rate), (later, new) in itertools.pairwise(rates):
        highest = max(highest, rate)
        ends_again = new == rate and later == steps and step < 0.99 * steps  # With no line between the two ends.
        if rate < highest and (new > rate or ends_again):
            found += [start for start in starts if step <= start < later][:1]
    return found or ([max([start for start in starts if start <= swept], default=0)] if swept < steps else [])


def shown(value: Any) -> str:
    """A setting's value as a flag would give it."""
    if isinstance(value, float) and float(f"{value:g}") == value:
        return f"{value:g}"
    text = "none" if value is None else value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
    return text.encode(errors="backslashreplace").decode()  # A file's name need not be UTF-8.


def label(overrides: dict[str, Any], short: bool = False) -> str:
    """`key=value` pairs; if `short`, without the keys' sections."""
    names = (key.removesuffix(".name").rpartition(".")[2] if short else key for key in overrides)
    return " ".join(f"{name}={shown(value)}" for name, value in zip(names, overrides.values(), strict=True))

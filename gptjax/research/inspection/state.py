"""How a run stands: its state, checkpoints, speed, time left and warnings."""

import dataclasses
import itertools
import statistics
from typing import Any

from gptjax.research.results import Run, find_runs, holds_run, read_run
from gptjax.run.task import falls_on
from gptjax.run.trunk import trunk_now
from gptjax.run.warnings import RunWarning
from gptjax.storage.run.claim import is_claimed
from gptjax.storage.run.workdir import Workdir
from gptjax.system import console
from gptjax.system.errors import Error, require
from gptjax.system.files import PathLike, as_path, split_checkpoint

_TIMED_LINES = 10
_LISTED = 12  # Of checkpoints.


@dataclasses.dataclass(frozen=True)
class RunState:
    workdir: str
    status: str
    """running, paused, interrupted, finished or diverged; in a sweep, also waiting or failed."""
    message: str | None
    """How it diverged or failed."""
    step: int
    """The last that was logged or saved."""
    steps: int
    loss: float | None
    """The last that was logged, at `loss_step`."""
    loss_step: int | None
    val_loss: float | None
    val_loss_step: int | None
    checkpoints: list[int]
    best: int | None
    kept: list[int]
    """The checkpoints that `train.keep_every` protects."""
    tokens_per_second: float | None
    seconds_left: float | None
    """At that speed, without validation and saves. A run that has stopped goes on from its last checkpoint."""
    branch: dict[str, Any] | None
    """The run that it came `from`, and at which `step`."""
    layers: dict[str, Any] | None
    """The latest diagnostics, which are of `layers_step`."""
    layers_step: int | None
    warnings: list[RunWarning]

    def __str__(self) -> str:
        marks = {step: ["best"] * (step == self.best) + ["kept"] * (step in self.kept) for step in self.checkpoints}
        saved = [f"{step} ({', '.join(mark)})" if mark else str(step) for step, mark in marks.items()]
        if len(saved) > _LISTED:
            saved[_LISTED // 2 : -_LISTED // 2] = [f"{len(saved) - _LISTED:,} more (the best of all is {self.best})"]
        losses = ("training", self.loss, self.loss_step), ("validation", self.val_loss, self.val_loss_step)
        facts = {
            "Run": self.workdir,
            "State": f"{self.status} at step {self.step:,} of {self.steps:,}. {self.message or ''}".rstrip(),
            "Branch of": self.branch and f"{self.branch['from']}@{self.branch['step']}",
            "Loss": ", ".join(f"{name} {value:.4f} at step {step:,}" for name, value, step in losses if step),
            "Speed": self.tokens_per_second and f"{console.quantity(self.tokens_per_second)} tokens/s",
            "Time left": self.seconds_left and console.duration(self.seconds_left),
            "Checkpoints": ", ".join(saved) or "none",
        }
        parts = ["\n".join(f"{name + ':':13}{value}" for name, value in facts.items() if value)]
        if self.layers:
            parts.append(f"By layer, at step {self.layers_step:,}:\n{layer_table(self.layers)}")
        parts.append("\n".join(f"Warning: {warning.text}" for warning in self.warnings) or "No warnings.")
        return console.printable("\n\n".join(parts))


def open_run(folder: PathLike) -> Run:
    if holds_run(path := as_path(folder)):
        return read_run(path)
    run, checkpoint = split_checkpoint(folder)
    require(not checkpoint, f"inspect takes a whole run. Give --workdir={run}, and --step for one of its steps.")
    try:
        runs = find_runs(path)
    except Error:
        raise Error(
            f"There is no run in {folder}. Name a work directory of `gptjax train`. A new run has none until its data "
            "is prepared and its step is compiled."
        ) from None
    raise Error(
        f"{folder} is a folder of runs. Name one, such as {runs[0].path}, or compare them with `gptjax report`."
    )


def state_of(folder: PathLike) -> RunState:
    running = is_claimed(as_path(folder))  # First, or a run that ends meanwhile would seem interrupted.
    run = open_run(folder)
    checkpoints, steps, lines = Workdir(run.path).checkpoints, run.settings["train.steps"], run.metrics
    saved, branch = checkpoints.steps(), run.record.get("branch")
    resumes = max(saved, default=branch["step"] if branch else 0)
    step = max(resumes, lines[-1]["step"] if lines else 0)

    status = run.status
    if running:
        status = "running"
    elif status == "unfinished" and not run.starts:
        status = "waiting"
    elif status == "unfinished" or (status == "finished" and saved):  # The last line comes before the last save.
        ends = {run.settings["train.stop_after"]: "paused", steps: "finished"}
        status = ends[resumes] if resumes in ends and not checkpoints.notes(resumes).get("unlogged") else "interrupted"

    def latest(name: str) -> dict[str, Any]:
        line: dict[str, Any] = next((line for line in reversed(lines) if name in line), {})
        return {name: line.get(name), f"{name}_step": line.get("step")}

    speeds = [line["tokens_per_second"] for line in lines[1:] or lines if line.get("tokens_per_second")]
    speed, left = statistics.median(speeds[-_TIMED_LINES:]) if speeds else None, None
    if status == "finished":
        left = 0.0
    elif speed and status != "diverged":
        left = (steps - (step if running else resumes)) * run.tokens_per_step / speed
    every = run.settings["train.keep_every"] if type(run.settings["train.keep_every"]) is int else 0
    diagnosed: dict[str, Any] = next((line for line in reversed(lines) if layers_of(line)), {})
    return RunState(
        workdir=str(run.path),
        status=status,
        message=None if running else run.message,
        step=step,
        steps=steps,
        **latest("loss"),
        **latest("val_loss"),
        checkpoints=saved,
        best=checkpoints.best(),
        kept=[each for each in saved if falls_on(each, every) or each in run.record.get("kept", ())],
        tokens_per_second=speed,
        seconds_left=left,
        branch=branch and {"from": trunk_now(branch), "step": branch["step"]},
        layers=layers_of(diagnosed),
        layers_step=diagnosed.get("step"),
        warnings=run.warnings,
    )


def layers_of(line: dict[str, Any]) -> dict[str, list[Any]] | None:
    """An extension may log a figure of that name."""
    layers = line.get("layers")
    return layers if isinstance(layers, dict) and all(isinstance(each, list) for each in layers.values()) else None


def layer_table(layers: dict[str, list[Any]]) -> str:
    rows = enumerate(itertools.zip_longest(*layers.values()))
    return console.table(["layer", *layers], ([layer, *map(figure, values)] for layer, values in rows))


def figure(value: Any) -> str:
    if isinstance(value, list):
        return f"[{', '.join(map(figure, value))}]"
    return "-" if value is None else f"{value:.4g}" if isinstance(value, float) else str(value)

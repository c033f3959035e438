"""Draws any logged number for all groups in one panel, each branch from its trunk."""

import math
import textwrap
from pathlib import PurePosixPath
from typing import Any

import numpy as np

from gptjax.research.report.comparison import BRANCHED, Comparison, Group
from gptjax.research.report.drawing import COLOURS, label_ticks, plain, scale_to
from gptjax.research.report.lineage import flops_at, origin, seconds_at, trunks_of
from gptjax.research.results import Run, label
from gptjax.run.warnings import BLOWN_UP
from gptjax.system import console

AXES = {
    "loss": "Training loss",
    "val_loss": "Validation loss",
    "val_bpb": "Validation bits per byte",
    "steps": "Step",
    "tokens": "Tokens",
    "flops": "FLOPs",
    "seconds": "Seconds",
}
_MOST_POINTS = 50  # Of a curve. Longer logs are averaged down, which also calms the batches' noise.


def draw_curves(axes: Any, comparison: Comparison, name: str, against: str) -> dict[str, Any]:
    """Returns each line by its name. A group has one colour in all panels, and beyond the best they are grey."""
    started = [group for group in comparison.groups if any(run.metrics for run in group.runs)]
    best = sorted(started, key=lambda group: group.mean(comparison.metric))[: len(COLOURS)]
    lines, curves, drawn = {}, [], []
    for group, colour in zip((group for group in started if group in best), COLOURS, strict=False):
        x, mean, error = curve = _curve(runs := _shown(group), name, against)
        if len(x):
            diverged, forks = runs[0].status == "diverged", _fork(runs[0], name, against) is not None
            style = {"color": colour, "linewidth": 1.4, "markersize": 3, "linestyle": "--" if diverged else "-"}
            (line,) = axes.plot(x, mean, marker="o" if len(x) < 15 else "", **style)
            if len(runs) > 1:
                axes.fill_between(x, mean - error, mean + error, color=colour, alpha=0.22, linewidth=2 * (len(x) == 1))
            if forks:
                axes.plot(x[0], mean[0], "o", color="#1b1f24", markerfacecolor="white", markersize=5, zorder=3)
            lines[group_name(group) + " (diverged)" * diverged] = line
            curves.append((runs[0], curve))
            drawn += runs
    trunks = {str(trunk.path): trunk for group in started for run in _shown(group) for trunk in trunks_of(run)}
    apart = [trunk for trunk in trunks.values() if not any(trunk is run for run in drawn)]
    others = [_shown(group) for group in started if group not in best]
    for text, members, colour in (
        (f"trunk {plain(apart[0].path.name, 60)}" if len(apart) == 1 else "trunks", [[t] for t in apart], "#6b7480"),
        ("other groups", others, "#cfd4da"),
    ):
        if found := [(runs[0], curve) for runs in members if (curve := _curve(runs, name, against)).size]:
            x, y, _ = np.hstack([np.c_[curve, [np.nan] * 3] for _, curve in found])
            marker = "." if min(curve.shape[1] for _, curve in found) == 1 else ""
            (lines[text],) = axes.plot(x, y, color=colour, linewidth=1, marker=marker, zorder=1.9 - (members is others))
            curves += found if members is not others or not curves else []
    if curves:
        _frame(axes, name, against, curves, set(trunks))
    label_ticks(axes.xaxis, console.quantity if against in ("steps", "tokens") else "{:.3g}".format)
    axes.set_xlabel(AXES[against])
    return lines


def group_name(group: Group) -> str:
    run, trunks = group.runs[0], {origin(run) for run in group.runs if run.branched_at}
    own = {key: value for key, value in group.overrides.items() if key not in ("train.branch_from", BRANCHED)}
    # Outside a sweep, a trunk and its branches are known by the names that their owner gave them.
    named = len(group.runs) == 1 and not run.overrides and (trunks or own != group.overrides)
    source = f"from {trunks.pop() if len(trunks) == 1 else f'step {run.branched_at}'}" if trunks else ""
    before = ", ".join(filter(None, [run.path.name if named else "", source]))
    return _wrapped(": ".join(filter(None, [before, label(own, short=True)])) or "from the start")


def settings_name(overrides: dict[str, Any]) -> str:
    trunk = overrides.get("train.branch_from")
    short = {"train.branch_from": PurePosixPath(trunk).name} if isinstance(trunk, str) else {}
    return _wrapped(label(overrides | short, short=True))


def _wrapped(name: str) -> str:
    return textwrap.fill(plain(name), 80, max_lines=3)


def _shown(group: Group) -> list[Run]:
    """A seed that diverged would wreck the mean of those that did not."""
    started = [run for run in group.runs if run.metrics]
    return [run for run in started if run.status != "diverged"] or started


def _frame(axes: Any, name: str, against: str, curves: list[tuple[Run, np.ndarray]], trunks: set[str]) -> None:
    """Neither the first steps, nor a run that blew up, nor a large one may flatten all the rest."""
    if name.partition("/")[0] in ("loss", "val_loss", "val_bpb", "val_loss_by_source"):
        sound = [each for each in curves if each[0].status != "diverged" or str(each[0].path) in trunks] or curves
        late = [(mean + error)[x >= x[-1] / 10] for _, (x, mean, error) in sound]
        guessing = max(math.log(run.data.get("vocab_size") or 1) for run, _ in curves)
        low, high = min((mean - error).min() for _, (_, mean, error) in curves), max(map(np.max, late))
        if min(map(np.max, late)) < BLOWN_UP * guessing:
            high = min(high, 2 * BLOWN_UP * guessing)
        if high > 30 * low > 0 and high > 2 * BLOWN_UP * guessing:
            scale_to(axes, np.array([low, high]))
        elif axes.dataLim.y1 > high > low:
            axes.set_ylim(low - (high - low) / 20, high + (high - low) / 20)
    elif name != "learning_rate":
        scale_to(axes, np.concatenate([mean for _, (_, mean, _) in curves]))
    costs = [run.tokens * run.record.get("parameters", 1) for run, _ in curves]
    ends = [x[-1] for _, (x, _, _) in curves]
    if max(costs) >= 8 * min(costs) and min(ends) > 0 and (against != "steps" or max(ends) >= 8 * min(ends)):
        axes.set_xscale("log")
        axes.set_xlim(max(axes.dataLim.x0, min(ends) / 10) / 1.2, max(ends) * 1.2)


def _curve(runs: list[Run], name: str, against: str) -> np.ndarray:
    """Rows of the position, the mean and its standard error, over the seeds that have come so far."""
    seeds, points = [found for run in runs if (found := _points(run, name, against))], []
    for stretch in sorted(set().union(*seeds)):
        there = [seed for seed in seeds if min(seed) <= stretch <= max(seed)]
        if not all(stretch in seed for seed in there):  # Only those that spiked have logged it.
            continue
        _, xs, ys = zip(*(seed[stretch] for seed in there), strict=True)
        mean, count = sum(ys) / len(ys), len(ys)
        error = math.sqrt(sum((y - mean) ** 2 for y in ys) / (count - 1) / count) if count > 1 else 0
        points.append((sum(xs) / count, mean, error))
    return np.array(points).reshape(-1, 3).T


def _points(run: Run, name: str, against: str) -> dict[int, tuple[float, float, float]]:
    """The mean step, position and value of each stretch of the run. A branch's stretch 0 is its trunk's point."""
    if not (series := run.figures.numbers.get(name)):
        return {}
    steps = series.steps.astype(np.float64)
    if against in ("steps", "tokens"):
        x = steps * (run.tokens_per_step if against == "tokens" else 1)
    else:
        x = seconds_at(run, steps) if against == "seconds" else np.asarray(flops_at(run, steps))
    columns = np.array([steps, x, series.values])
    columns = columns[:, np.isfinite(columns).all(axis=0) & (steps > run.branched_at)]
    length = max(1, run.settings["train.steps"] - run.branched_at)
    found, index = np.unique(np.ceil((columns[0] - run.branched_at) * _MOST_POINTS / length), return_inverse=True)
    means = (np.bincount(index, column) / np.bincount(index) for column in columns)
    points = dict(zip(map(int, found), zip(*(each.tolist() for each in means), strict=True), strict=True))
    return ({0: fork} if points and (fork := _fork(run, name, against)) else {}) | points


def _fork(run: Run, name: str, against: str) -> tuple[float, float, float] | None:
    """The last point of the trunk's curve that lies before the branch."""
    points = _points(run.trunk, name, against).values() if run.trunk else ()
    return max((point for point in points if point[0] <= run.branched_at), default=None)

"""The figures of a report: loss curves, and the final loss against each setting."""

import collections
import math
import textwrap
from typing import Any

import numpy as np
from matplotlib.figure import Figure

from gptjax.research.report.comparison import Comparison, Group, mean_and_error, sort_key
from gptjax.research.report.drawing import COLOURS, label_ticks
from gptjax.research.results import Run, label, shown
from gptjax.system import console

AXES = {
    "loss": "Training loss",
    "val_loss": "Validation loss",
    "val_bpb": "Validation bits per byte",
    "tokens": "Tokens",
    "flops": "FLOPs",
    "seconds": "Seconds",
}
_MOST_POINTS = 50  # Of a curve. Longer logs are averaged down, which also calms the batches' noise.


def curves(comparison: Comparison) -> Figure:
    """The losses against tokens, FLOPs and time."""
    logged = [line for group in comparison.groups for run in group.runs for line in run.metrics]
    metrics = [comparison.metric] * any(comparison.metric in line for line in logged)
    metrics += ["loss"] * (comparison.metric == "val_loss" or not metrics)  # It is in nats a token.
    figure = Figure(figsize=(12, 3.1 * len(metrics) + 0.6), layout="constrained")
    for metric, row in zip(metrics, figure.subplots(len(metrics), 3, sharey="row", squeeze=False), strict=True):
        for against, axes in zip(("tokens", "flops", "seconds"), row, strict=True):
            lines = _draw_curves(axes, comparison, metric, against)
        row[0].set_ylabel(AXES[metric])
    if comparison.keys:
        columns = max(1, 150 // (8 + max(len(name) for name in lines or [""])))
        figure.legend(list(lines.values()), list(lines), loc="outside lower center", ncols=columns)
    return figure


def settings(comparison: Comparison) -> Figure:
    """The final loss against each setting, with a line for each value of the others."""
    count = len(comparison.keys)
    columns = 3 if count in (3, 5, 6) else min(count, 2)
    rows = math.ceil(count / columns)
    figure = Figure(figsize=(min(12, 5.5 * columns), 3.6 * rows), layout="constrained")
    for index, key in enumerate(comparison.keys):
        _draw_setting(figure.add_subplot(rows, columns, index + 1), comparison, key)
    return figure


def summary(comparison: Comparison) -> Figure:
    keys = comparison.keys[:2]
    figure = Figure(figsize=(4.2 + 3.6 * len(keys), 3.3), layout="constrained")
    first, *others = figure.subplots(1, 1 + len(keys), squeeze=False)[0]
    lines = _draw_curves(first, comparison, comparison.metric, "tokens")
    first.set_ylabel(AXES[comparison.metric])
    if keys:
        _legend(first, lines)
    for axes, key in zip(others, keys, strict=True):
        _draw_setting(axes, comparison, key)
    if comparison.warnings:  # This figure travels without its report.
        figure.suptitle("These runs may not compare: see the report's warnings.", color="#b00020", fontsize=9)
    return figure


def _draw_curves(axes: Any, comparison: Comparison, metric: str, against: str) -> dict[str, Any]:
    """Returns each group's line by its name."""
    started = [group for group in comparison.groups if any(run.metrics for run in group.runs)]
    best = sorted(started, key=lambda group: group.mean(comparison.metric))[: len(COLOURS)]
    lines, late, ends = {}, [], []
    for group, colour in zip((group for group in comparison.groups if group in best), COLOURS, strict=False):
        x, mean, error = _curve(group, metric, against)
        if len(x):
            (line,) = axes.plot(x, mean, color=colour, linewidth=1.4, marker="o" if len(x) < 15 else "", markersize=3)
            axes.fill_between(x, mean - error, mean + error, color=colour, alpha=0.22, linewidth=2 * (len(x) == 1))
            lines[_name(group.overrides)] = line
            late += list((mean + error)[x >= x[-1] / 10])
            ends.append(x[-1])
    if late and axes.dataLim.y1 > max(late) > axes.dataLim.y0:  # The first steps would flatten all the rest.
        axes.set_ylim(axes.dataLim.y0 - (margin := (max(late) - axes.dataLim.y0) / 20), max(late) + margin)
    costs = [group.tokens * group.parameters for group in best if group.parameters]
    if ends and costs and max(costs) >= 8 * min(costs):  # Else the small runs would be lost in a corner.
        axes.set_xscale("log")
        axes.set_xlim(max(axes.dataLim.x0, min(ends) / 10) / 1.2, max(ends) * 1.2)
    label_ticks(axes.xaxis, console.quantity if against == "tokens" else "{:.3g}".format)
    axes.set_xlabel(AXES[against])
    return lines


def _curve(group: Group, metric: str, against: str) -> np.ndarray:
    """Rows of the position, the mean and its standard error, over the seeds that have come so far."""
    seeds = collections.defaultdict(list)
    for run in (run for run in group.runs if run.status != "diverged"):
        stretches = collections.defaultdict(list)
        for line, x in zip(run.metrics, _positions(run, against), strict=True):
            if metric in line and np.isfinite(x):
                stretches[-(-line["step"] * _MOST_POINTS // run.settings["train.steps"])].append((x, line[metric]))
        for stretch, values in stretches.items():
            seeds[stretch].append(np.mean(values, axis=0))
    points = []
    for stretch in sorted(seeds):
        x, y = np.array(seeds[stretch]).T
        points.append((x.mean(), y.mean(), y.std(ddof=1) / math.sqrt(len(y)) if len(y) > 1 else 0))
    return np.array(points).reshape(-1, 3).T


def _positions(run: Run, against: str) -> np.ndarray:
    tokens = np.array([line["step"] for line in run.metrics], np.float64) * run.tokens_per_step
    if against == "seconds":
        return np.cumsum(np.diff(tokens, prepend=0) / [line.get("tokens_per_second") or np.nan for line in run.metrics])
    return tokens * (run.record.get("flops_per_token", 0) if against == "flops" else 1)


def _draw_setting(axes: Any, comparison: Comparison, key: str) -> None:
    groups = [group for group in comparison.groups if key in group.overrides]
    values = {shown(value): value for value in sorted((group.overrides[key] for group in groups), key=sort_key)}
    numeric = all(type(value) in (int, float) for value in values.values())
    places = values if numeric else {name: index for index, name in enumerate(values)}
    # A setting that follows from this one, as heads may from the width, does not split a line.
    free = [
        other
        for other in comparison.keys
        if len({shown([group.overrides[key], group.overrides.get(other)]) for group in groups}) > len(values)
    ]
    series = collections.defaultdict(list)
    for group in groups:
        x = places[shown(group.overrides[key])]
        mean, error = mean_and_error(list(group.by_seed(comparison.metric).values()))
        if mean is not None:
            series[_name({k: v for k, v in group.overrides.items() if k in free})].append((x, mean, error or 0))
        if any(run.status == "diverged" for run in group.runs):
            axes.plot(x, 0.98, "x", color="#b00020", transform=axes.get_xaxis_transform(), clip_on=False)
            axes.set_title("× a run diverged", loc="right", color="#b00020", fontsize=8)
    bars = []
    for index, points in enumerate(series.values()):
        style = {"color": COLOURS[index % len(COLOURS)], "marker": "o", "markersize": 4, "capsize": 3}
        bars.append(axes.errorbar(*np.array(sorted(points)).T, linestyle="-" if numeric else ":", **style))
    if 1 < len(series) <= len(COLOURS):
        _legend(axes, dict(zip(series, bars, strict=True)))
    low, high = min(places.values(), default=0), max(places.values(), default=0)
    if numeric and low > 0 and high >= 4 * low:
        axes.set_xscale("log")
    axes.set_xticks(list(places.values()), [_short(name, 24) for name in places], rotation=45 * (len(places) > 7))
    axes.minorticks_off()
    axes.margins(0.08)
    axes.set(xlabel=_short(key, 60), ylabel=AXES[comparison.metric])


def _legend(axes: Any, lines: dict[str, Any]) -> None:
    """Long names are wrapped, and never squeeze the axes."""
    names = [textwrap.fill(name, 48, max_lines=3) for name in lines]
    axes.legend(list(lines.values()), names, fontsize=7).set_in_layout(False)


def _name(overrides: dict[str, Any]) -> str:
    return textwrap.fill(console.printable(label(overrides, short=True)), 80, max_lines=3)


def _short(text: str, most: int) -> str:
    """Its end, which is what tells paths apart."""
    text = console.printable(text)
    return text if len(text) <= most else f"…{text[1 - most :]}"

"""The figures that compare groups: curves of the losses and of all else, and the final loss against each setting."""

import collections
import math
import textwrap
from typing import Any

import numpy as np
from matplotlib.figure import Figure

from gptjax.research.report.comparison import Comparison, mean_and_error, sort_key
from gptjax.research.report.curves import AXES, draw_curves, settings_name
from gptjax.research.report.drawing import ALARM, COLOURS, grid, plain
from gptjax.research.results import shown


def curves(comparison: Comparison) -> Figure:
    """The losses against tokens, FLOPs and time."""
    logged = {name for group in comparison.groups for run in group.runs for name in run.figures.numbers}
    metrics = [comparison.metric] * (comparison.metric in logged)
    metrics += ["loss"] * (comparison.metric == "val_loss" or not metrics)  # It is in nats a token.
    figure, lines = Figure(figsize=(12, 3.1 * len(metrics) + 0.6), layout="constrained"), dict[str, Any]()
    for metric, row in zip(metrics, figure.subplots(len(metrics), 3, sharey="row", squeeze=False), strict=True):
        # The first sets the shared limits last, since it has every curve.
        for against, axes in zip(("seconds", "flops", "tokens"), row[::-1], strict=True):
            lines |= draw_curves(axes, comparison, metric, against)
        row[0].set_ylabel(AXES[metric])
    if comparison.keys or len(lines) > 1:
        figure.legend(list(lines.values()), list(lines), loc="outside lower center", ncols=_columns(lines))
    return figure


def figures(comparison: Comparison, names: list[str]) -> Figure:
    """A panel for each of these numbers, against the step."""
    (figure, panels), lines = grid(len(names)), dict[str, Any]()
    for name, axes in zip(names, panels, strict=True):
        lines |= draw_curves(axes, comparison, name, "steps")
        axes.set_title(plain(name, 38), loc="left", fontweight="bold", fontsize=9)
    if comparison.keys or len(lines) > 1:  # It hangs below the panels, and the picture grows to hold it.
        rows = math.ceil(len(lines) / _columns(lines)) * max((name.count("\n") + 1 for name in lines), default=0)
        before, after = figure.get_figheight(), figure.get_figheight() + 0.2 * rows + 0.15
        figure.set_figheight(after)
        for axes in panels:
            left, bottom, width, height = axes.get_position().bounds
            axes.set_position((left, 1 - (1 - bottom) * before / after, width, height * before / after))
        figure.legend(list(lines.values()), list(lines), loc="lower center", ncols=_columns(lines))
    return figure


def _columns(lines: dict[str, Any]) -> int:
    return max(1, 150 // (8 + max(map(len, lines), default=0)))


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
    lines = draw_curves(first, comparison, comparison.metric, "tokens")
    first.set_ylabel(AXES[comparison.metric])
    if keys or len(lines) > 1:
        _legend(first, lines)
    for axes, key in zip(others, keys, strict=True):
        _draw_setting(axes, comparison, key)
    if comparison.warnings:  # This figure travels without its report.
        figure.suptitle("These runs may not compare: see the report's warnings.", color=ALARM, fontsize=9)
    return figure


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
            series[settings_name({k: v for k, v in group.overrides.items() if k in free})].append((x, mean, error or 0))
        if any(run.status == "diverged" for run in group.runs):
            axes.plot(x, 0.98, "x", color=ALARM, transform=axes.get_xaxis_transform(), clip_on=False)
            axes.set_title("× a run diverged", loc="right", color=ALARM, fontsize=8)
    bars = []
    for index, points in enumerate(series.values()):
        style = {"color": COLOURS[index % len(COLOURS)], "marker": "o", "markersize": 4, "capsize": 3}
        bars.append(axes.errorbar(*np.array(sorted(points)).T, linestyle="-" if numeric else ":", **style))
    if 1 < len(series) <= len(COLOURS):
        _legend(axes, dict(zip(series, bars, strict=True)))
    low, high = min(places.values(), default=0), max(places.values(), default=0)
    if numeric and low > 0 and high >= 4 * low:
        axes.set_xscale("log")
    axes.set_xticks(list(places.values()), [plain(name, 24) for name in places], rotation=45 * (len(places) > 7))
    axes.minorticks_off()
    axes.margins(0.08)
    axes.set(xlabel=plain(key, 60), ylabel=AXES[comparison.metric])


def _legend(axes: Any, lines: dict[str, Any]) -> None:
    """Long names are wrapped, and never squeeze the axes."""
    names = [textwrap.fill(name, 48, max_lines=3) for name in lines]
    axes.legend(list(lines.values()), names, fontsize=7).set_in_layout(False)

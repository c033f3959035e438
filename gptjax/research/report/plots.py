"""The figures of reports and scaling laws. They leave Matplotlib's global settings alone."""

from __future__ import annotations

import collections
import io
import math
import re
import textwrap
import warnings
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import matplotlib
import numpy as np
from matplotlib import colors, ticker
from matplotlib.figure import Figure

from gptjax.system import console
from gptjax.system.errors import require
from gptjax.system.files import PathLike, as_path, write_atomic

if TYPE_CHECKING:
    from gptjax.research.report.comparison import Comparison, Group
    from gptjax.research.results import Run
    from gptjax.research.scaling.law import ScalingLaw

AXES = {
    "loss": "Training loss",
    "val_loss": "Validation loss",
    "val_bpb": "Validation bits per byte",
    "tokens": "Tokens",
    "flops": "FLOPs",
    "seconds": "Seconds",
}
# Okabe and Ito's, which the colour-blind can tell apart, and then Paul Tol's.
COLOURS = "#0072b2 #e69f00 #009e73 #d55e00 #cc79a7 #56b4e9 #000000 #999933 #882255 #332288 #44aa99 #888888".split()  # noqa: SIM905
_STYLE: Any = {
    "text.parse_math": False,  # Users' names stay text.
    "text.usetex": False,
    "svg.fonttype": "none",
    "font.size": 9,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.grid": True,
    "axes.formatter.useoffset": False,
    "grid.color": "#e8eaed",
    "legend.frameon": False,
}
_MOST_POINTS = 50  # Of a curve. Longer logs are averaged down, which also calms the batches' noise.


def encode(draw: Callable[[], Figure], format: str = "svg") -> bytes:
    file = io.BytesIO()
    with matplotlib.rc_context(_STYLE), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing")  # A browser has other fonts.
        draw().savefig(file, format=format, dpi=110)
    return file.getvalue()


def save(draw: Callable[[], Figure], path: PathLike) -> None:
    format = as_path(path).suffix.lower()[1:]
    require(format in ("png", "svg", "pdf"), f"Cannot save a plot as {path}. End its name in .png, .svg or .pdf.")
    write_atomic(path, encode(draw, format))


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
        first.legend(lines.values(), lines.keys(), fontsize=7)
    for axes, key in zip(others, keys, strict=True):
        _draw_setting(axes, comparison, key)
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
    if ends and max(costs) >= 8 * min(costs):  # Else the small runs would be lost in a corner.
        axes.set_xscale("log")
        axes.set_xlim(max(axes.dataLim.x0, min(ends) / 10) / 1.2, max(ends) * 1.2)
    _label_ticks(axes.xaxis, console.quantity if against == "tokens" else "{:.3g}".format)
    axes.set_xlabel(AXES[against])
    return lines


def _curve(group: Group, metric: str, against: str) -> np.ndarray:
    """Rows of the position, the mean and its standard error, over the seeds that have come so far."""
    seeds = collections.defaultdict(list)
    for run in (run for run in group.runs if run.status != "diverged"):
        stretches = collections.defaultdict(list)
        for line, x in zip(run.metrics, _positions(run, against), strict=True):
            if metric in line:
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
        return np.cumsum(np.diff(tokens, prepend=0) / [line["tokens_per_second"] for line in run.metrics])
    return tokens * (run.record.get("flops_per_token", 0) if against == "flops" else 1)


def _draw_setting(axes: Any, comparison: Comparison, key: str) -> None:
    from gptjax.research.report.comparison import mean_and_error, sort_key
    from gptjax.research.results import shown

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
        axes.legend(bars, list(series), fontsize=7)
    low, high = min(places.values(), default=0), max(places.values(), default=0)
    if numeric and low > 0 and high >= 4 * low:
        axes.set_xscale("log")
    axes.set_xticks(list(places.values()), [_short(name, 24) for name in places], rotation=45 * (len(places) > 7))
    axes.minorticks_off()
    axes.margins(0.08)
    axes.set(xlabel=_short(key, 60), ylabel=AXES[comparison.metric])


def scaling_law(law: ScalingLaw) -> Figure:
    figure = Figure(figsize=(12, 3.7), layout="constrained")
    left, middle, right = figure.subplots(1, 3)
    sizes, tokens, losses = law.points.T
    flops, scale = 6 * sizes * tokens, colors.LogNorm(sizes.min(), sizes.max())
    dots: Any = {"c": sizes, "norm": scale, "cmap": "viridis", "s": 16, "zorder": 3}

    span = np.geomspace(tokens.min() / 1.3, tokens.max() * 1.3, 50)
    for size in np.unique(sizes) if len(np.unique(sizes)) <= 8 else np.geomspace(sizes.min(), sizes.max(), 6):
        left.plot(span, law.predict(size, span), color=matplotlib.colormaps["viridis"](scale(size)), linewidth=1)
    left.scatter(tokens, losses, **dots)
    left.set(xlabel="Tokens", ylabel="Loss", title="The law at fixed sizes")

    wanted = [law.budget["flops"]] if law.budget else []
    span = np.geomspace(min([flops.min(), *wanted]), max([flops.max() * 4, *wanted]), 40)
    optima = [law.optimum(budget) for budget in span]
    middle.plot(span, [best["loss"] for best in optima], color="black", linewidth=1.2, label="the best size")
    ends = np.array([best["intervals"]["loss"] for best in optima])
    middle.fill_between(span, *ends.T, color="black", alpha=0.15, linewidth=0, label="95% interval")
    middle.scatter(flops, losses, **dots)
    if law.budget:
        middle.plot(law.budget["flops"], law.budget["loss"], "*", color=COLOURS[3], markersize=12, label="the budget")
    middle.set(xlabel="FLOPs (6 × parameters × tokens)", title="The lowest loss for the compute")
    middle.legend()

    right.axhline(0, color="black", linewidth=0.8)
    bar = figure.colorbar(right.scatter(flops, 100 * (losses / law.predict(sizes, tokens) - 1), **dots), ax=right)
    right.set(xlabel="FLOPs", ylabel="Loss above the law (%)", title="Residuals")
    bar.set_label("Parameters")
    _label_ticks(bar.ax.yaxis, console.quantity)
    for axes, form in ((left, console.quantity), (middle, "{:.0e}".format), (right, "{:.0e}".format)):
        axes.set_xscale("log")
        _label_ticks(axes.xaxis, form)
    return figure


def _label_ticks(axis: Any, form: Callable[[float], str]) -> None:
    low, high = axis.get_view_interval()
    if axis.get_scale() == "log" and high < 100 * low:
        axis.set_major_locator(ticker.LogLocator(subs=(1, 2, 5)))
    elif axis.get_scale() != "log":
        axis.set_major_locator(ticker.MaxNLocator(5))
    axis.set_major_formatter(lambda value, _: re.sub(r"e\+0?", "e", form(value)))
    axis.set_minor_formatter(ticker.NullFormatter())


def _name(overrides: dict[str, Any]) -> str:
    from gptjax.research.results import label

    return textwrap.fill(console.printable(label(overrides, short=True)), 80, max_lines=3)


def _short(text: str, most: int) -> str:
    """Its end, which is what tells paths apart."""
    text = console.printable(text)
    return text if len(text) <= most else f"…{text[1 - most :]}"

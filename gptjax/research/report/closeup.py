"""One run's picture: its loss and gradient with every spike, and each list of figures over layers and steps."""

import itertools
import math
from collections.abc import Callable
from typing import Any

import matplotlib
import numpy as np
from matplotlib import colors, ticker
from matplotlib.figure import Figure

from gptjax.research.figures import Series
from gptjax.research.report.drawing import ALARM, COLOURS, grid, is_wide, label_ticks, plain, scale_to
from gptjax.research.report.lineage import trunks_of
from gptjax.research.results import Run
from gptjax.system import console

_MOST_ROWS = 128
_TRUNK = "#6b7480"


def closeup(run: Run, names: list[str], columns: int) -> Figure:
    """`names` are the lists to draw. `columns` is how many stretches of steps each panel tells apart."""
    numbers = [name for name in ("loss", "grad_norm") if name in run.figures.numbers]
    figure, panels = grid(len(numbers) + len(names), right=0.7)
    for name, axes in zip([*numbers, *names], panels, strict=True):
        axes.set_title(plain(name, 38), loc="left", pad=15, fontweight="bold", fontsize=9)
    for name, axes in zip(numbers, panels, strict=False):
        _draw_number(axes, run, name, 2 * columns)
    for name, axes in zip(names, panels[len(numbers) :], strict=True):
        _draw_list(axes, run, name, columns)
    for axes in panels:
        if run.branched_at > max(0, axes.get_xlim()[0]):
            axes.axvline(run.branched_at, color="white", gapcolor="#1b1f24", linestyle="--", linewidth=1)
        label_ticks(axes.xaxis, console.quantity, whole=True)
        axes.set_xlabel("Step", labelpad=1)
    return figure


def _with_trunk(run: Run, pick: Callable[[Run], Series | None]) -> Series | None:
    """A branch's figure, after its trunk's for up to twice as many steps as it has taken itself."""
    if not (own := pick(run)):
        return None
    parts, first = [own], run.branched_at - 2 * (own.steps[-1] - run.branched_at)
    end = run.branched_at
    for trunk in trunks_of(run):
        if not (theirs := pick(trunk)) or theirs.values.shape[1:] != own.values.shape[1:]:
            break
        kept = (theirs.steps >= first) & (theirs.steps <= min(end, own.steps[0] - 1))
        parts.insert(0, Series(theirs.steps[kept], theirs.values[kept]))
        end = min(end, trunk.branched_at)
    return Series(np.concatenate([part.steps for part in parts]), np.concatenate([part.values for part in parts]))


def _extremes(series: Series, stretches: int) -> tuple[np.ndarray, np.ndarray]:
    """The lowest and the highest point of each stretch: a mean would hide a spike."""
    steps, values = (each[np.isfinite(series.values)] for each in (series.steps, series.values))
    if len(steps) > 2 * stretches:
        ends = itertools.pairwise(np.linspace(0, len(steps), stretches + 1, dtype=int))
        kept = np.unique([low + pick(values[low:high]) for low, high in ends for pick in (np.argmin, np.argmax)])
        return steps[kept], values[kept]
    return steps, values


def _draw_number(axes: Any, run: Run, name: str, stretches: int) -> None:
    seen = []
    for each, colour in ((name, COLOURS[0]), ("val_loss", COLOURS[1]))[: 1 + (name == "loss")]:
        if series := _with_trunk(run, lambda run, each=each: run.figures.numbers.get(each)):  # type: ignore[misc]
            steps, values = _extremes(series, stretches)
            style = {"linewidth": 1, "marker": "o" if len(steps) < 15 else "", "markersize": 2.5}
            own = max(0, int(np.searchsorted(steps, run.branched_at, "right")) - 1)
            axes.plot(steps[: own + 1], values[: own + 1], color=_TRUNK, **style)
            axes.plot(steps[own:], values[own:], color=colour, **style)
            seen.append(values)
    scale_to(axes, np.concatenate(seen))
    _caption(axes, "training in blue, validation in orange" if len(seen) > 1 else _peak(run.figures.numbers[name]))
    top, skipped = axes.get_xaxis_transform(), np.array(run.figures.skipped)
    if len(skipped):  # Marks that would fall on one another are drawn once.
        apart = np.unique(skipped * stretches // run.settings["train.steps"], return_index=True)[1]
        axes.plot(skipped[apart], [0.02] * len(apart), "x", color="#1b1f24", markersize=4, transform=top)
    if steps_warned := [warning.step for warning in run.warnings]:
        axes.plot(steps_warned, [0.97] * len(steps_warned), "v", color=ALARM, markersize=5, transform=top)


def pooled(series: Series, columns: int) -> tuple[np.ndarray, float]:
    """An image with a row for each entry and columns of equal length, and the step at its left edge.

    A column has its steps' largest values, and NaN if one has that. One without a step of its own has the next step's.
    """
    steps = series.steps
    left = max(0, steps[0] - (steps[1] - steps[0] if len(steps) > 1 else 1))
    starts = np.searchsorted(steps, np.linspace(left, steps[-1], columns + 1)[:-1], "right")
    image = np.maximum.reduceat(series.values, starts).T
    return np.maximum.reduceat(image, np.arange(0, len(image), math.ceil(len(image) / _MOST_ROWS))), left


def _draw_list(axes: Any, run: Run, name: str, columns: int) -> None:
    series = _with_trunk(run, lambda run: run.figures.lists.get(name)) or run.figures.lists[name]
    (image, left), rows = pooled(series, columns), series.values.shape[1]
    finite = image[np.isfinite(image)]
    low, high = (finite.min(), finite.max()) if finite.size else (0, 1)
    norm: Any = colors.Normalize(low, high)
    if low >= 0 and is_wide(finite):  # Beyond six powers of ten, a blow-up would leave all else one colour.
        norm = colors.LogNorm(max(finite[finite > 0].min(), (middle := np.median(finite[finite > 0])) / 1e3), clip=True)
        norm.vmax = min(high, max(middle * 1e3, norm.vmin * 1e6))
    shades = matplotlib.colormaps["viridis"].resampled(64).with_extremes(bad=ALARM)
    extent = (left, series.steps[-1], -0.5, rows - 0.5)
    clipped = np.clip(image, norm.vmin, norm.vmax)
    drawn = axes.imshow(clipped, shades, norm, aspect="auto", interpolation="none", origin="lower", extent=extent)
    axes.grid(False)
    axes.yaxis.set_major_locator(ticker.MaxNLocator(4, integer=True, min_n_ticks=1))
    axes.set_ylabel(kind := "Layer" if rows == run.settings["model.num_layers"] else "Entry", labelpad=2)
    _caption(axes, _peak(run.figures.lists[name], kind.lower()))
    bar = axes.figure.colorbar(drawn, cax=axes.inset_axes((1.03, 0, 0.04, 0.94)))
    ticks = norm.inverse(np.array([0, 0.5, 1]))
    labels = [f"{tick:.3g}" for tick in ticks]
    bar.set_ticks(
        ticks,
        labels=[f"≤{labels[0]}" if low < norm.vmin else labels[0], labels[1], labels[2] + "+" * bool(high > norm.vmax)],
        fontsize=7,
    )
    bar.minorticks_off()
    bar.outline.set_visible(False)


def _peak(series: Series, kind: str = "") -> str:
    """Where the figure first was not finite, or else where it was largest."""
    step, *row = np.unravel_index(np.argmax(series.values), series.values.shape)  # A NaN counts as the largest.
    value, where = series.values[step, *row], "".join(f", {kind} {index}" for index in row)
    return f"{'not finite' if np.isnan(value) else f'largest: {value:.3g}'} at step {series.steps[step]:,}{where}"


def _caption(axes: Any, text: str) -> None:
    axes.text(0, 1.03, text, transform=axes.transAxes, fontsize=7.5, color="#545d68")

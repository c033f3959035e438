"""The figure of a scaling law: its curves through the points, the best use of compute, and the residuals."""

from collections.abc import Callable
from typing import Any

import matplotlib
import numpy as np
from matplotlib import colors
from matplotlib.figure import Figure

from gptjax.research.report.drawing import COLOURS, label_ticks
from gptjax.system import console


def draw(
    points: np.ndarray,
    predict: Callable[[Any, Any], Any],
    optimum: Callable[[float], dict[str, Any]],
    budget: dict[str, Any] | None,
) -> Figure:
    """The arguments are a `ScalingLaw`'s members of these names."""
    figure = Figure(figsize=(12, 3.7), layout="constrained")
    left, middle, right = figure.subplots(1, 3)
    sizes, tokens, losses = points.T
    flops, scale = 6 * sizes * tokens, colors.LogNorm(sizes.min(), sizes.max())
    dots: Any = {"c": sizes, "norm": scale, "cmap": "viridis", "s": 16, "zorder": 3}

    span = np.geomspace(tokens.min() / 1.3, tokens.max() * 1.3, 50)
    for size in np.unique(sizes) if len(np.unique(sizes)) <= 8 else np.geomspace(sizes.min(), sizes.max(), 6):
        left.plot(span, predict(size, span), color=matplotlib.colormaps["viridis"](scale(size)), linewidth=1)
    left.scatter(tokens, losses, **dots)
    left.set(xlabel="Tokens", ylabel="Loss", title="The law at fixed sizes")

    wanted = [budget["flops"]] if budget else []
    span = np.geomspace(min([flops.min(), *wanted]), max([flops.max() * 4, *wanted]), 40)
    optima = [optimum(compute) for compute in span]
    middle.plot(span, [best["loss"] for best in optima], color="black", linewidth=1.2, label="the best size")
    ends = np.array([best["intervals"]["loss"] for best in optima])
    middle.fill_between(span, *ends.T, color="black", alpha=0.15, linewidth=0, label="95% interval")
    middle.scatter(flops, losses, **dots)
    if budget:
        middle.plot(budget["flops"], budget["loss"], "*", color=COLOURS[3], markersize=12, label="the budget")
    middle.set(xlabel="FLOPs (6 × parameters × tokens)", title="The lowest loss for the compute")
    middle.legend()

    right.axhline(0, color="black", linewidth=0.8)
    bar = figure.colorbar(right.scatter(flops, 100 * (losses / predict(sizes, tokens) - 1), **dots), ax=right)
    right.set(xlabel="FLOPs", ylabel="Loss above the law (%)", title="Residuals")
    bar.set_label("Parameters")
    label_ticks(bar.ax.yaxis, console.quantity)
    for axes, form in ((left, console.quantity), (middle, "{:.0e}".format), (right, "{:.0e}".format)):
        axes.set_xscale("log")
        label_ticks(axes.xaxis, form)
    return figure

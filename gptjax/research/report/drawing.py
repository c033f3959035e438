"""What all figures share: a style, and saving. Matplotlib's global settings stay as they are."""

import io
import math
import re
import warnings
from collections.abc import Callable
from typing import Any

import matplotlib
import numpy as np
from matplotlib import ticker
from matplotlib.figure import Figure

from gptjax.research.outputs import write_own
from gptjax.research.results import shown
from gptjax.system import console
from gptjax.system.errors import require
from gptjax.system.files import PathLike, as_path

# Okabe and Ito's, which the colour-blind can tell apart, and then Paul Tol's.
COLOURS = "#0072b2 #e69f00 #009e73 #d55e00 #cc79a7 #56b4e9 #000000 #999933 #882255 #332288 #44aa99 #888888".split()  # noqa: SIM905
ALARM = "#b00020"
_MAKER = "Drawn by gptjax"  # In a plot's metadata, by which it is known to be ours.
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


def encode(draw: Callable[[], Figure], format: str = "svg") -> bytes:
    file = io.BytesIO()
    with matplotlib.rc_context(_STYLE), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing")  # A browser has other fonts.
        draw().savefig(file, format=format, dpi=110, metadata={"Creator": _MAKER})
    return file.getvalue()


def format_of(path: PathLike) -> str:
    format = as_path(path).suffix.lower()[1:]
    require(format in ("png", "svg", "pdf"), f"Cannot save a plot as {path}. End its name in .png, .svg or .pdf.")
    return format


def save(draw: Callable[[], Figure], path: PathLike) -> None:
    write_own(path, encode(draw, format_of(path)), _MAKER.encode())


def plain(text: str, most: int = 1000) -> str:
    """As an SVG file can hold it. A long one keeps both its ends, since either may tell names or paths apart."""
    text = re.sub("[\ufffe\uffff\n\t]", " ", console.printable(shown(text)))
    return text if len(text) <= most else f"{text[: most // 3]}…{text[most // 3 + 1 - most :]}"


def grid(count: int, right: float = 0.25) -> tuple[Figure, list[Any]]:
    """Panels in rows, with margins in inches. They are placed by arithmetic, since a layout engine draws all twice."""
    columns = 4 if count > 6 or count == 4 else 3
    width, height = 12 / columns, 2.45
    total = height * math.ceil(count / columns)
    figure, panels = Figure(figsize=(12, total)), []
    for row, column in (divmod(index, columns) for index in range(count)):
        corner = (column * width + 0.6) / 12, 1 - ((row + 1) * height - 0.45) / total
        panels.append(figure.add_axes((*corner, (width - 0.6 - right) / 12, (height - 0.9) / total)))
    return figure, panels


def is_wide(values: np.ndarray) -> bool:
    """Whether the largest would flatten most of the others."""
    sizes = np.abs(values[values != 0])
    return bool(sizes.size and sizes.max() > 10 * np.percentile(sizes, 25))


def scale_to(axes: Any, values: np.ndarray) -> None:
    if is_wide(values) and values.min() > 0:
        axes.set_yscale("log")
    elif is_wide(values) and np.abs(values).max() > 100 * (usual := np.median(np.abs(values[values != 0]))):
        axes.set_yscale("symlog", linthresh=usual)
    label_ticks(
        axes.yaxis, lambda value: console.quantity(value) if 1e4 <= value < 1e12 and is_wide(values) else f"{value:.6g}"
    )


def label_ticks(axis: Any, form: Callable[[float], str], whole: bool = False) -> None:
    low, high = axis.get_view_interval()
    if axis.get_scale() == "log" and high < 100 * low:
        axis.set_major_locator(ticker.LogLocator(subs=(1, 2, 5)))
    elif axis.get_scale() == "linear":
        axis.set_major_locator(ticker.MaxNLocator(5, integer=whole))
    else:
        axis.get_major_locator().set_params(numticks=6)
    axis.set_major_formatter(lambda value, _: re.sub(r"e\+0?", "e", form(value)))
    axis.set_minor_formatter(ticker.NullFormatter())

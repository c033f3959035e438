"""What all figures share: a style, and saving. Matplotlib's global settings stay as they are."""

import io
import re
import warnings
from collections.abc import Callable
from typing import Any

import matplotlib
from matplotlib import ticker
from matplotlib.figure import Figure

from gptjax.research.outputs import write_own
from gptjax.system.errors import require
from gptjax.system.files import PathLike, as_path

# Okabe and Ito's, which the colour-blind can tell apart, and then Paul Tol's.
COLOURS = "#0072b2 #e69f00 #009e73 #d55e00 #cc79a7 #56b4e9 #000000 #999933 #882255 #332288 #44aa99 #888888".split()  # noqa: SIM905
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


def label_ticks(axis: Any, form: Callable[[float], str]) -> None:
    low, high = axis.get_view_interval()
    if axis.get_scale() == "log" and high < 100 * low:
        axis.set_major_locator(ticker.LogLocator(subs=(1, 2, 5)))
    elif axis.get_scale() != "log":
        axis.set_major_locator(ticker.MaxNLocator(5))
    axis.set_major_formatter(lambda value, _: re.sub(r"e\+0?", "e", form(value)))
    axis.set_minor_formatter(ticker.NullFormatter())

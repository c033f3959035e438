"""Text for people. Notes, warnings and progress go to stderr, so that stdout holds only results.

Text that cannot be shown, on a closed terminal or pipe, is dropped.
"""

import contextlib
import io
import re
import sys
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, Self

from gptjax.system import scopes
from gptjax.system.background import Background

_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")
_FIGURE = re.compile(r"([-+]?[\d,.]+(e[-+]\d+)? ?(%|[kMGT]?B?))?")
_muted = False
_warns_anyway = False
_writer: Background | None = None


def mute(warnings: bool = True) -> None:
    """Silences this process. Of many hosts, only the first reports."""
    global _muted, _warns_anyway
    _muted, _warns_anyway = True, not warnings


@contextlib.contextmanager
def muted() -> Iterator[None]:
    global _muted, _warns_anyway
    before = _muted, _warns_anyway
    mute()
    try:
        yield
    finally:
        _muted, _warns_anyway = before


def printable(text: str) -> str:
    """Spells out control characters, which a terminal would otherwise obey."""
    return _CONTROL.sub(lambda match: f"\\x{ord(match[0]):02x}", text)


@scopes.shared
def never_blocking() -> Iterator[None]:
    """Leaves the writing to a thread, since a paused terminal or an unread pipe stops whoever writes to it."""
    global _writer
    writer = _writer = Background()
    try:
        yield
    finally:
        _writer = None
        writer.close()


def _show(write: Callable[[], object]) -> None:
    if writer := _writer:
        writer.submit(write)
        return
    with contextlib.suppress(OSError, ValueError):
        write()


def say(text: str) -> None:
    """On any host, muted or not."""
    _show(lambda: sys.stderr and print(printable(text), file=sys.stderr, flush=True))


def note(text: str) -> None:
    if not _muted:
        say(text)


def warn(text: str) -> None:
    if not _muted or _warns_anyway:
        say(f"Warning: {text}")


def duration(seconds: float) -> str:
    for limit, size, unit in ((90, 1, "s"), (5400, 60, "min"), (172800, 3600, "h")):
        if seconds < limit:
            return f"{seconds / size:.{1 if unit == 'h' else 0}f} {unit}"
    return f"{seconds / 86400:,.1f} days" if seconds < 730 * 86400 else f"{seconds / 86400 / 365.25:,.0f} years"


def quantity(value: float) -> str:
    """Three digits and a suffix: 134966784 is '135M'."""
    for size, suffix in ((1e12, "T"), (1e9, "B"), (1e6, "M"), (1e3, "k")):
        if value >= size * 0.9995:
            return f"{value / size:.3g}{suffix}"
    return f"{value:.0f}"


def size(amount: float) -> str:
    """Bytes, in decimal units."""
    for unit, name in ((1e15, "PB"), (1e12, "TB"), (1e9, "GB"), (1e6, "MB"), (1e3, "kB")):
        if amount >= unit * 0.9995:
            return f"{amount / unit:.3g} {name}" if amount < unit * 999.5 else f"{amount / unit:,.0f} {name}"
    return f"{amount:.0f} B"


def table(header: Sequence[str], rows: Iterable[Sequence[Any]]) -> str:
    """Aligned plain text. A column of figures is set to the right."""
    from rich import box, console, table, text

    cells = [[printable(f"{cell:,}" if type(cell) is int else str(cell)) for cell in row] for row in rows]
    result = table.Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False)
    for index, name in enumerate(header):
        figures = all(_FIGURE.fullmatch(row[index]) for row in cells)
        result.add_column(text.Text(name), justify="right" if figures else "left")
    for row in cells:
        result.add_row(*map(text.Text, row))
    page = io.StringIO()
    console.Console(file=page, width=400, color_system=None, force_jupyter=False).print(result)
    return "\n".join(line.rstrip() for line in page.getvalue().splitlines())


class Progress:
    """A bar on a terminal or in a notebook; elsewhere a plain line every `line_every` seconds."""

    def __init__(self, description: str, total: float | None = None, line_every: float = 10.0) -> None:
        self._description, self._total, self._line_every = description, total, line_every
        self._last_line = time.monotonic()
        self._bar: Any = None

    def __enter__(self) -> Self:
        if not _muted and sys.stderr and (sys.stderr.isatty() or "ipykernel" in sys.modules):
            from rich import console, progress

            self._bar = progress.Progress(
                progress.TextColumn("{task.description}", markup=False),
                progress.BarColumn(bar_width=None),
                progress.TextColumn("{task.fields[status]}", markup=False),
                console=console.Console(stderr=True, soft_wrap=True),
                transient=True,
                expand=True,
                redirect_stdout=False,
                refresh_per_second=2,
            )
            self._task = self._bar.add_task(printable(self._description), total=self._total, status="")
            _show(self._bar.start)
        return self

    def update(self, completed: float, status: str = "", keep: bool = False) -> None:
        """Moves the bar. With `keep`, the status is printed as a line that stays, on a terminal too."""
        if self._bar:
            self._bar.update(self._task, completed=completed, status=printable(status))
        if keep or (not self._bar and time.monotonic() - self._last_line >= self._line_every):
            self._last_line = time.monotonic()
            note(f"{self._description}: {status or quantity(completed)}")

    def __exit__(self, *_: object) -> None:
        if self._bar:
            _show(self._bar.stop)

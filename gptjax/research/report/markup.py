"""The pieces of a page. Whatever text they are given stays text."""

import base64
import html
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from gptjax.research.report import drawing
from gptjax.research.results import shown
from gptjax.system import console


def text(content: str) -> str:
    return html.escape(console.printable(shown(content)))


def tag(name: str, content: str, kind: str = "") -> str:
    return f'<{name} class="{kind}">{text(content)}</{name}>' if kind else f"<{name}>{text(content)}</{name}>"


def table(header: Sequence[str], rows: Iterable[Sequence[str]], best: int | None = None) -> str:
    lines = ["<tr>" + "".join(tag("th", name).replace(".", ".<wbr>") for name in header)]
    for index, row in enumerate(rows):
        cells = "".join(tag("td", cell, "short" if len(cell) < 50 else "") for cell in row)
        lines.append(('<tr class="best">' if index == best else "<tr>") + cells)
    return "\n".join(['<div class="scroll"><table>', *lines, "</table></div>"])


def image(draw: Callable[[], Any], description: str) -> str:
    encoded = base64.b64encode(drawing.encode(draw)).decode()
    return f'<img alt="{text(description)}" src="data:image/svg+xml;base64,{encoded}">'


def sample(prompt: str, continuation: str) -> str:
    return f"<pre>{tag('b', prompt)}{text(continuation)}</pre>"


def folded(heading: str, parts: Iterable[str], opened: bool = False) -> str:
    """`heading` and `parts` are markup."""
    return "\n".join([f"<details{' open' * opened}><summary>{heading}</summary>", *parts, "</details>"])

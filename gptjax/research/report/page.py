"""A report as one HTML file, which loads nothing and runs nothing."""

import base64
import html
from collections.abc import Callable, Sequence
from typing import Any

from gptjax.research.report import drawing, plots
from gptjax.research.report.comparison import Comparison
from gptjax.research.results import shown
from gptjax.system import console

PAIRED = "Differences are paired by seed, and * marks an interval that leaves out zero."
POLICY = """\
<meta http-equiv="Content-Security-Policy" content="default-src 'none'; img-src data:; style-src 'unsafe-inline'">
<link rel="icon" href="data:,">"""
_HEAD = f"""<!doctype html>
<html lang="en">
<meta charset="utf-8">
<meta name="viewport" content="width=device-width, initial-scale=1">
{POLICY}
"""
_STYLE = """<style>
body { font: 15px/1.45 system-ui, sans-serif; color: #1b1f24; background: #fff; max-width: 1200px; margin: auto;
       padding: 1em 1.5em 3em; overflow-wrap: anywhere }
h2 { margin: 1.6em 0 .3em } h3 { font-size: 1em; margin: 1.2em 0 .3em } p { color: #545d68; margin: .4em 0 }
.warning { color: #1b1f24; background: #fff4d6; border-left: 4px solid #e69f00; padding: .5em .8em }
.scroll { overflow-x: auto } img { max-width: 100% }
table { border-collapse: collapse; font-variant-numeric: tabular-nums; font-size: 14px; overflow-wrap: normal }
th, td { padding: .3em .7em; text-align: left; border-bottom: 1px solid #dde1e6; vertical-align: top }
th { border-bottom: 2px solid #1b1f24 } .short { white-space: nowrap } .best { font-weight: 600; background: #eef6fb }
pre { white-space: pre-wrap; background: #f5f6f8; padding: .8em; margin: .4em 0 }
</style>"""


def render(
    title: str,
    comparison: Comparison,
    table: tuple[list[str], list[list[str]]],
    runs: list[dict[str, Any]],
    samples: list[tuple[str, list[tuple[str, str]] | str]],
) -> str:
    metric, groups = comparison.metric, comparison.groups
    best = min(groups, key=lambda group: group.mean(metric))
    ranked = sum(bool(group.by_seed(metric)) for group in groups)
    parts = [_HEAD + _STYLE, _tag("title", title), _tag("h1", title)]
    parts += [_tag("p", f"Warning: {warning}", "warning") for warning in comparison.warnings]
    parts.append(_table(*table, best=groups.index(best) if ranked > 1 else None))
    legend = f"{plots.AXES[metric]}: the mean over the seeds that finished."
    if "95% interval" in table[0]:
        legend += f" {PAIRED}"
    parts.append(_tag("p", legend))

    bands = "Bands and bars are one standard error over seeds. Time counts the training steps only."
    bands += " The last validation may cover more text than the others."
    if len(groups) > len(drawing.COLOURS):
        bands += f" Curves show the best {len(drawing.COLOURS)} groups."
    if any(run.metrics for group in groups for run in group.runs):
        parts += [_tag("h2", "Curves"), _tag("p", bands), _image(lambda: plots.curves(comparison), "Loss curves")]
    if comparison.keys and ranked:
        parts += [_tag("h2", "Settings"), _image(lambda: plots.settings(comparison), "Final loss by each setting")]

    parts += [_tag("h2", "Samples")] * bool(samples)
    for name, found in samples:
        parts.append(_tag("h3", name))
        if isinstance(found, str):
            parts.append(_tag("p", found))
        else:
            parts += [f"<pre>{_tag('b', prompt)}{_text(text)}</pre>" for prompt, text in found]

    columns = [key for key in ("folder", "seed", "status", "step", metric, "code", "message") if _any(runs, key)]
    rows = [[_cell(run[key]) for key in columns] for run in runs]
    return "\n".join([*parts, _tag("h2", "Runs"), _table(columns, rows), "</html>\n"])


def _any(runs: list[dict[str, Any]], key: str) -> bool:
    return any(run[key] not in (None, "") for run in runs)


def _cell(value: Any) -> str:
    return "" if value is None else f"{value:.4f}" if isinstance(value, float) else shown(value)


def _text(text: str) -> str:
    return html.escape(console.printable(text))


def _tag(name: str, text: str, kind: str = "") -> str:
    return f'<{name} class="{kind}">{_text(text)}</{name}>' if kind else f"<{name}>{_text(text)}</{name}>"


def _table(header: Sequence[str], rows: Sequence[Sequence[str]], best: int | None = None) -> str:
    lines = ["<tr>" + "".join(_tag("th", name).replace(".", ".<wbr>") for name in header)]
    for index, row in enumerate(rows):
        cells = "".join(_tag("td", cell, "short" if len(cell) < 50 else "") for cell in row)
        lines.append(('<tr class="best">' if index == best else "<tr>") + cells)
    return "\n".join(['<div class="scroll"><table>', *lines, "</table></div>"])


def _image(draw: Callable[[], Any], description: str) -> str:
    encoded = base64.b64encode(drawing.encode(draw)).decode()
    return f'<img alt="{description}" src="data:image/svg+xml;base64,{encoded}">'

"""A report as one HTML file, which loads nothing and runs nothing."""

import statistics
from typing import Any

from gptjax.research.report import drawing, plots
from gptjax.research.report.comparison import Comparison
from gptjax.research.report.curves import AXES, group_name
from gptjax.research.report.details import each_run, figure_cell
from gptjax.research.report.markup import folded, sample, table, tag
from gptjax.research.report.markup import image as _image
from gptjax.research.results import Run, shown

PAIRED = "Differences are paired by seed, and * marks an interval that leaves out zero."
BRANCHES = "A branch's tokens and FLOPs count from its trunk's first step; own FLOPs are those since it left."
MEASURED = ("val_loss/", "val_bpb/", "val_loss_by_source/", "eval/")
_MOST_PANELS = 48  # Of each kind of figure.
_MOST_UNFOLDED = 12  # Rows of warnings.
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
details { border-top: 1px solid #dde1e6; padding: .45em 0 } summary { cursor: pointer }
details details { border: 0 } summary span { color: #545d68; margin-left: .8em } summary .alarm { color: #b00020 }
.step { display: flex; flex-wrap: wrap; gap: 0 .6em } .step p { width: 7em; margin-top: 1em }
.step pre { flex: 1 1 18em; font-size: 12px; max-height: 14em; overflow-y: auto }
</style>"""


def render(
    title: str,
    comparison: Comparison,
    main: tuple[list[str], list[list[str]]],
    runs: list[dict[str, Any]],
    samples: list[tuple[str, list[tuple[str, str]] | str]],
) -> str:
    metric, groups = comparison.metric, comparison.groups
    best = min(groups, key=lambda group: group.mean(metric))
    ranked = sum(bool(group.by_seed(metric)) for group in groups)
    parts = [_HEAD + _STYLE, tag("title", title), tag("h1", title)]
    parts += [tag("p", f"Warning: {warning}", "warning") for warning in comparison.warnings]
    parts.append(table(*main, best=groups.index(best) if ranked > 1 else None))
    parts.append(tag("p", " ".join([f"{AXES[metric]}: the mean over the seeds that finished.", *footnotes(main[0])])))
    parts += _warnings(comparison.runs)

    bands = "Bands and bars are one standard error over seeds. Time counts the training steps only."
    bands += " The last validation may cover more text than the others."
    if len(groups) > len(drawing.COLOURS):
        bands += f" The best {len(drawing.COLOURS)} groups are in colour."
    if any(run.trunk for run in comparison.runs):
        bands += " A branch leaves its trunk at a ring, and goes on from the trunk's tokens, FLOPs and seconds."
    if any(run.metrics for run in comparison.runs):
        parts += [tag("h2", "Curves"), tag("p", bands), _image(lambda: plots.curves(comparison), "Loss curves")]
    if comparison.keys and ranked and len(groups) > 1:
        parts += [tag("h2", "Settings"), _image(lambda: plots.settings(comparison), "Final loss by each setting")]

    names = dict.fromkeys(name for run in comparison.runs for name in run.figures.numbers)
    names = {name: None for name in names if name not in ("loss", "val_loss", "val_bpb")}
    # A loss for each token does not compare across tokenizers, and a task's errors would double its panels.
    apart = [n for n in names if (metric != "val_loss" and n.startswith("val_loss")) or _is_error(n)]
    measured = [name for name in names if name.startswith(MEASURED) and name not in apart]
    if measured:
        parts += [tag("h2", "Validation sets and tasks"), *_finals(comparison, measured)]
        parts += _panels(comparison, measured)
    if others := [name for name in names if not name.startswith(MEASURED)]:
        parts += [tag("h2", "Other figures"), *_panels(comparison, others)]

    parts += [tag("h2", "Samples")] * bool(samples)
    for name, found in samples:
        parts.append(tag("h3", name))
        parts += [tag("p", found)] if isinstance(found, str) else [sample(*pair) for pair in found]

    keys = ("folder", "seed", "status", "step", "trunk", metric, "code", "message")
    columns = [key for key in keys if any(run.get(key) not in (None, "") for run in runs)]
    parts += [tag("h2", "Runs"), table(columns, ([_cell(run.get(key)) for key in columns] for run in runs))]
    return "\n".join([*parts, *each_run(comparison.runs), "</html>\n"])


def footnotes(header: list[str]) -> list[str]:
    return [PAIRED] * ("95% interval" in header) + [BRANCHES] * ("own FLOPs" in header)


def _warnings(runs: list[Run]) -> list[str]:
    rows = [
        (run.path.name, f"{warning.step:,}", warning.text)
        for run in runs
        for warning in sorted(run.warnings, key=lambda warning: warning.step)
    ]
    listed = table(("run", "step", "warning"), rows)
    if len(rows) > _MOST_UNFOLDED:
        count = sum(bool(run.warnings) for run in runs)
        listed = folded(tag("b", f"{len(rows):,} warnings, of {count} run{'s' * (count > 1)}"), [listed])
    return [tag("h2", "Warnings"), listed] if rows else []


def _is_error(name: str) -> bool:
    return name.startswith("eval/") and "_stderr" in name


def _finals(comparison: Comparison, names: list[str]) -> list[str]:
    def mean(runs: list[Run], name: str) -> str:
        found = [value for run in runs if (value := run.final_figures.get(name)) is not None]
        return figure_cell(statistics.fmean(found)) if found else ""

    groups, names = [group for group in comparison.groups if group.finished], names[:_MOST_PANELS]
    rows = [[group_name(g)] * bool(comparison.keys) + [mean(g.finished, name) for name in names] for g in groups]
    listed = table(["group"] * bool(comparison.keys) + names, rows)
    heading = "At the last step, as means over the seeds that finished."
    if len(rows) > _MOST_UNFOLDED:
        return [folded(tag("span", heading), [listed])]
    return [tag("p", heading), listed] if rows else []


def _panels(comparison: Comparison, names: list[str]) -> list[str]:
    drawn, more = names[:_MOST_PANELS], len(names) - _MOST_PANELS
    picture = _image(lambda: plots.figures(comparison, drawn), ", ".join(drawn))
    return [picture] + [tag("p", f"{more:,} more are not drawn. Each run lists its last values below.")] * (more > 0)


def _cell(value: Any) -> str:
    return "" if value is None else f"{value:.4f}" if isinstance(value, float) else shown(value)

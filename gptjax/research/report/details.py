"""The part of a page that looks into each run: its picture, its samples over time, and its last figures."""

import collections
from collections.abc import Iterator
from typing import Any

import numpy as np

from gptjax.research.report import markup
from gptjax.research.report.closeup import closeup
from gptjax.research.report.lineage import origin
from gptjax.research.report.markup import folded, sample, table, tag
from gptjax.research.results import Run

_FEW = 4  # Runs that are shown unfolded.
# What the runs share, so that a page of many stays small. Each gets at least the second number.
_PICTURES, _STRETCHES, _SAMPLED_STEPS, _CHARACTERS = (400, 6), (1500, 60), (200, 4), (2_000_000, 4000)
_LEGEND = (
    "A red triangle marks a warning, a cross a skipped update, and a dashed line the step where a branch left its "
    "trunk. In a picture over layers, steps that share a column show their largest value, and red is not finite."
)


def each_run(runs: list[Run]) -> list[str]:
    runs = [run for run in runs if run.metrics]
    sections = [folded(_heading(run), _section(run, len(runs)), len(runs) <= _FEW) for run in runs]
    return [tag("h2", "Inside each run"), tag("p", _LEGEND), *sections] if runs else []


def figure_cell(value: float | None) -> str:
    return "not finite" if value is None else f"{value:.4f}" if 0.01 <= abs(value) < 1e4 else f"{value:.4g}"


def _heading(run: Run) -> str:
    counts = {"warning": len(run.warnings), "skipped step": len(run.figures.skipped)}
    trouble = ", ".join(f"{count:,} {name}{'s' * (count > 1)}" for name, count in counts.items() if count)
    state = run.status + f", branched from {origin(run)}" * bool(run.branched_at)
    return f"{tag('b', run.path.name)} {tag('span', state)} {tag('span', trouble, 'alarm')}"


def _section(run: Run, among: int) -> Iterator[str]:
    def share(total: int, least: int) -> int:
        return max(total // among, least)

    figures = run.figures
    names = sorted(figures.lists, key=lambda name: not name.startswith("layers/"))
    drawn = names[: min(share(*_PICTURES), 46)]
    # Of a quiet run among many, the curves above have said all.
    notable = among <= _FEW or run.warnings or figures.skipped
    if drawn or (notable and "loss" in figures.numbers):
        description = f"{run.path.name}: {', '.join(['loss', *drawn])}"
        yield markup.image(lambda: closeup(run, drawn, min(share(*_STRETCHES), 200)), description)
    if left := names[len(drawn) :]:
        yield tag("p", f"Not drawn here: {_listed(left)}. A report on fewer runs has room for more.")
    if figures.skipped:
        yield tag("p", f"Updates were skipped at steps: {_listed(figures.skipped)}.")

    said = collections.defaultdict(list, {step: list(pairs) for step, pairs in figures.samples.items()})
    for name, texts in figures.texts.items():
        for step, text in texts.items():
            said[step].append((f"{name}: ", text))
    if said:
        yield from _over_time(dict(sorted(said.items())), min(share(*_SAMPLED_STEPS), 40), share(*_CHARACTERS))

    last = [(name, figure_cell(each.last), f"{each.steps[-1]:,}") for name, each in figures.numbers.items()]
    yield folded("Last value of each figure", [table(("figure", "value", "step"), last)])


def _over_time(said: dict[int, list[tuple[str, str]]], most: int, characters: int) -> Iterator[str]:
    steps = list(said)
    chosen = [steps[index] for index in np.unique(np.linspace(0, len(steps) - 1, most).round().astype(int))]
    longest = max(100, characters // max(1, sum(len(said[step]) for step in chosen)))

    def cut(text: str) -> str:
        return text if len(text) <= longest else f"{text[:longest]}…"

    yield tag("h3", "Samples over time")
    if len(chosen) < len(steps):
        yield tag("p", f"Here are {len(chosen)} of {len(steps):,} steps. All are in the run's metrics.jsonl.")
    for step in chosen:
        texts = "".join(sample(cut(prompt), cut(text)) for prompt, text in said[step])
        yield f'<div class="step">{tag("p", f"Step {step:,}")}{texts}</div>'


def _listed(items: list[Any], most: int = 50) -> str:
    return ", ".join(map(str, items[:most])) + f" and {len(items) - most:,} more" * (len(items) > most)

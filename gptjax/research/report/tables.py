"""A comparison of runs as a table, two CSV files and a page."""

import csv
import dataclasses
import io
from collections.abc import Mapping
from typing import Any

import numpy as np

from gptjax.research.outputs import write_own
from gptjax.research.report import drawing, page, plots
from gptjax.research.report.comparison import METRICS, Comparison, Group, codes, compare, mean_and_error
from gptjax.research.report.lineage import flops_at, origin, own_seconds, with_trunks
from gptjax.research.results import Run, find_runs, label, shown
from gptjax.run.warnings import RunWarning
from gptjax.system import console
from gptjax.system.bucket import reaching
from gptjax.system.errors import Error, require, require_count
from gptjax.system.files import PathLike, as_path

STATUSES = ("finished", "diverged", "failed", "unfinished")
_LARGEST_SAMPLED = 1e9  # Parameters. A report should not need a large machine.
_MOST_WARNINGS = 20  # Of the runs' own, in the terminal.
_OF_A_STEP = ("loss", "learning_rate", "grad_norm", "tokens_per_second", "mfu")  # The last says little of its run.
_MARKS = {  # By which a file is known to be an earlier report's.
    "report.csv": b'"runs","finished","diverged","failed","unfinished","parameters","tokens","flops"',
    "runs.csv": b'"seed","status","step","steps","parameters","tokens","val_loss","val_bpb","code"',
    "report.html": page.POLICY.encode(),
}


@dataclasses.dataclass(frozen=True, repr=False)
class Report:
    groups: list[dict[str, Any]]
    """For each group of seeds, the fields that `--json` prints."""
    warnings: list[str]
    """About the comparison."""
    page: str | None
    """The path of the HTML file, if that could be written."""
    comparison: Comparison

    @property
    def run_warnings(self) -> dict[str, list[RunWarning]]:
        """What went wrong within each run that has any, by its folder's name."""
        return {run.path.name: run.warnings for run in self.comparison.runs if run.warnings}

    def plot(self, path: PathLike) -> None:
        """Saves the validation curves beside the loss against the swept settings, as .png, .svg or .pdf."""
        drawing.save(lambda: plots.summary(self.comparison), path)

    def __repr__(self) -> str:
        header, rows = _table(self.comparison, self.groups)
        return "\n\n".join([console.table(header, rows), *page.footnotes(header)])


def make_report(workdir: PathLike, baseline: Mapping[str, Any] | None, samples: int) -> Report:
    require_count("--samples", samples, least=0)
    with reaching(workdir):
        folder, (found, gone) = as_path(workdir), with_trunks(find_runs(workdir))
    comparison = compare(found, baseline)
    comparison.warnings.extend(gone)
    for warning in comparison.warnings:
        console.warn(warning)
    _tell_warnings(comparison.runs)
    groups, runs = summarize(comparison), _run_fields(comparison)
    html = page.render(folder.name, comparison, _table(comparison, groups), runs, _samples(comparison, samples))
    contents = _csv(comparison.keys, groups), _csv(comparison.keys, runs), html.encode(errors="replace")
    failures = {}
    for (name, mark), content in zip(_MARKS.items(), contents, strict=True):
        try:  # The table is worth having without its files.
            with reaching(folder):
                write_own(folder / name, content, mark)
        except OSError as error:
            failures[name] = f"Cannot write the report's files in {folder} ({error.strerror}). Report on a copy."
        except Error as error:
            failures[name] = str(error)
    for failure in dict.fromkeys(failures.values()):
        console.note(failure)
    path = None if "report.html" in failures else str(folder / "report.html")
    return Report(groups, comparison.warnings, path, comparison)


def _tell_warnings(runs: list[Run]) -> None:
    """The gravest first. Runs that have the same one, as seeds have of their epochs, share a line."""
    names: dict[RunWarning, list[str]] = {}
    for run in runs:
        for warning in run.warnings:
            names.setdefault(warning, []).append(run.path.name)
    for warning in sorted(names, key=lambda warning: warning.kind != "blow_up")[:_MOST_WARNINGS]:
        first, *others = names[warning]
        console.warn(f"in {first}{f' and {len(others)} more' * bool(others)}: {warning.text}")
    if len(names) > _MOST_WARNINGS:
        console.note(f"The page has {len(names) - _MOST_WARNINGS:,} more warnings.")


def summarize(comparison: Comparison) -> list[dict[str, Any]]:
    with_baseline = any(group.baseline for group in comparison.groups)
    groups = [_fields(group, comparison.metric, with_baseline) for group in comparison.groups]
    if any(run.branched_at for run in comparison.runs):
        for fields, group in zip(groups, comparison.groups, strict=True):
            run = max(group.runs, key=lambda run: run.branched_at)
            fields |= {"branch_step": run.branched_at or None, "own_flops": _own_flops(run) or None}
    return groups


def _own_flops(run: Run) -> int:
    return int(flops_at(run, run.settings["train.steps"]) - flops_at(run, run.branched_at))


def _fields(group: Group, metric: str, with_baseline: bool) -> dict[str, Any]:
    statuses = [run.status for run in group.runs]
    flops = max(int(flops_at(run, run.settings["train.steps"])) for run in group.runs)
    fields = {"overrides": group.overrides, "runs": len(statuses)} | {key: statuses.count(key) for key in STATUSES}
    fields |= {"parameters": group.parameters, "tokens": group.tokens, "flops": flops or None}
    for name in METRICS:
        fields[f"{name}_mean"], fields[f"{name}_sem"] = mean_and_error(list(group.by_seed(name).values()))
    # A loss from the middle of a schedule would pull the mean up, so runs in progress stand apart from it.
    lines = [line for run in group.runs if run.status == "unfinished" for line in run.metrics]
    latest: dict[str, Any] = max(lines, key=lambda line: (metric in line, line["step"]), default={})
    fields |= {"metric": metric, "latest_step": latest.get("step"), "latest": latest.get(metric)}
    if with_baseline:
        fields |= {"baseline": group.baseline and group.baseline.overrides} | group.difference(metric)
    return fields


def _run_fields(comparison: Comparison) -> list[dict[str, Any]]:
    rows = [
        {"overrides": group.overrides, "seed": run.settings["seed"], "status": run.status}
        | {"step": run.metrics[-1]["step"] if run.metrics else 0, "steps": run.settings["train.steps"]}
        | {"parameters": group.parameters, "tokens": run.tokens, **{name: run.final(name) for name in METRICS}}
        | {"code": "; ".join(codes(run).values()), "folder": run.path.name, "message": run.message or run.raising}
        | _history(run)
        for group in comparison.groups
        for run in group.runs
    ]
    taken = {*comparison.keys, *rows[0]}
    for row, run in zip(rows, comparison.runs, strict=True):
        finals = {name: value for name, value in run.final_figures.items() if name not in (*_OF_A_STEP, *METRICS)}
        row |= {f"logged/{name}" if name in taken else name: value for name, value in finals.items()}
    return rows


def _history(run: Run) -> dict[str, Any]:
    seconds = float(own_seconds(run, np.array([run.metrics[-1]["step"] if run.metrics else 0]))[0])
    return {
        "trunk": origin(run),
        "own_tokens": run.tokens - run.branched_at * run.tokens_per_step,
        "own_seconds": seconds if np.isfinite(seconds) else None,
        "skipped_steps": len(run.figures.skipped),
        "warnings": "; ".join(f"{warning.kind} at step {warning.step}" for warning in run.warnings),
    }


def _table(comparison: Comparison, groups: list[dict[str, Any]]) -> tuple[list[str], list[list[str]]]:
    metric = comparison.metric

    def figure(value: float | None, form: str = ".4f") -> str:
        return "" if value is None else format(value, form)

    def cells(group: dict[str, Any]) -> dict[str, str]:
        row = {key: shown(group["overrides"].get(key, "")) for key in comparison.keys}
        row |= {"runs": str(group["runs"]), **{key: str(group[key] or "") for key in STATUSES[1:]}}
        row |= {"parameters": figure(group["parameters"], ","), "tokens": console.quantity(group["tokens"])}
        row |= {"FLOPs": figure(group["flops"], ".2e"), "own FLOPs": figure(group.get("own_flops"), ".2e")}
        row[metric] = figure(group[f"{metric}_mean"])
        row["std. error"] = figure(group[f"{metric}_sem"])
        row["val_loss, not compared"] = "" if row[metric] else figure(group["val_loss_mean"])
        if "baseline" in group:
            own, low, high = group["baseline"] == group["overrides"], group["difference_low"], group["difference_high"]
            row["difference"] = "baseline" if own else figure(group["difference"], "+.4f")
            row["95% interval"] = "" if low is None else f"{low:+.4f} to {high:+.4f}{' *' * (low > 0 or high < 0)}"
            row["pairs"] = str(group["pairs"] or "")
        step, loss = group["latest_step"], figure(group["latest"])
        return row | {"so far": f"{loss}{' at ' * bool(loss)}step {step:,}" if step else ""}

    rows = [cells(group) for group in groups]
    header = [key for key in rows[0] if any(row[key] for row in rows)]
    return header, [[row[key] for key in header] for row in rows]


def _csv(keys: list[str], rows: list[dict[str, Any]]) -> bytes:
    def cell(value: Any) -> Any:
        if value is None or type(value) in (int, float):
            return value
        text = console.printable(label(value) if isinstance(value, dict) else shown(value))
        # A spreadsheet would run such text as a formula.
        return f"'{text}" if text.lstrip().startswith(("=", "+", "-", "@")) else text

    file, names = io.StringIO(), list({name: None for row in rows for name in row if name != "overrides"})
    writer = csv.writer(file, quoting=csv.QUOTE_NONNUMERIC)
    writer.writerow(map(cell, [*keys, *names]))
    writer.writerows(map(cell, [*map(row["overrides"].get, keys), *map(row.get, names)]) for row in rows)
    return file.getvalue().encode(errors="replace")


def _samples(comparison: Comparison, count: int) -> list[tuple[str, list[tuple[str, str]] | str]]:
    """For the best groups, from one run each: its folder, and its prompts and their continuations or why not."""
    from gptjax.inference.samples import sample_run

    found: list[tuple[str, list[tuple[str, str]] | str]] = []
    for group in sorted(comparison.groups, key=lambda group: group.mean(comparison.metric)):
        saved = [run for run in group.runs if run.status == "unfinished" and (run.path / "checkpoints").exists()]
        run = next(iter(group.finished + saved), None)
        if run and run.settings["train.sample_tokens"] and len(found) < count:
            try:
                require(run.record["parameters"] <= _LARGEST_SAMPLED, "The model is large. Use gptjax sample.")
                prompts, tokens = run.settings["train.sample_prompts"], run.settings["train.sample_tokens"]
                found.append((run.path.name, sample_run(str(run.path), prompts, tokens, seed=0)))
            except Exception as error:  # Its extension is not imported, say, or its checkpoint was just pruned.
                console.warn(f"no samples from {run.path.name}: {error}")
                found.append((run.path.name, f"No samples. {error}"))
    return found

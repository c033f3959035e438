"""A comparison of runs as a table, two CSV files and a page."""

import csv
import dataclasses
import io
from collections.abc import Mapping
from typing import Any

from gptjax.research.outputs import write_own
from gptjax.research.report import drawing, page, plots
from gptjax.research.report.comparison import METRICS, Comparison, Group, codes, compare, mean_and_error
from gptjax.research.results import find_runs, label, shown
from gptjax.system import console
from gptjax.system.bucket import reaching
from gptjax.system.errors import Error, require, require_count
from gptjax.system.files import PathLike, as_path

STATUSES = ("finished", "diverged", "failed", "unfinished")
_LARGEST_SAMPLED = 1e9  # Parameters. A report should not need a large machine.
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
    page: str | None
    """The path of the HTML file, if that could be written."""
    comparison: Comparison

    def plot(self, path: PathLike) -> None:
        """Saves the validation curves beside the loss against the swept settings, as .png, .svg or .pdf."""
        drawing.save(lambda: plots.summary(self.comparison), path)

    def __repr__(self) -> str:
        header, rows = _table(self.comparison, self.groups)
        return console.table(header, rows) + f"\n\n{page.PAIRED}" * ("95% interval" in header)


def make_report(workdir: PathLike, baseline: Mapping[str, Any] | None, samples: int) -> Report:
    require_count("--samples", samples, least=0)
    with reaching(workdir):
        folder, comparison = as_path(workdir), compare(find_runs(workdir), baseline)
    for warning in comparison.warnings:
        console.warn(warning)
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


def summarize(comparison: Comparison) -> list[dict[str, Any]]:
    with_baseline = any(group.baseline for group in comparison.groups)
    return [_fields(group, comparison.metric, with_baseline) for group in comparison.groups]


def _fields(group: Group, metric: str, with_baseline: bool) -> dict[str, Any]:
    statuses, per_token = [run.status for run in group.runs], group.recorded("flops_per_token")
    fields = {"overrides": group.overrides, "runs": len(statuses)} | {key: statuses.count(key) for key in STATUSES}
    fields |= {"parameters": group.parameters, "tokens": group.tokens, "flops": per_token and per_token * group.tokens}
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
    return [
        {"overrides": group.overrides, "seed": run.settings["seed"], "status": run.status}
        | {"step": run.metrics[-1]["step"] if run.metrics else 0, "steps": run.settings["train.steps"]}
        | {"parameters": group.parameters, "tokens": run.tokens, **{name: run.final(name) for name in METRICS}}
        | {"code": "; ".join(codes(run).values()), "folder": run.path.name, "message": run.message or run.raising}
        for group in comparison.groups
        for run in group.runs
    ]


def _table(comparison: Comparison, groups: list[dict[str, Any]]) -> tuple[list[str], list[list[str]]]:
    metric = comparison.metric

    def figure(value: float | None, form: str = ".4f") -> str:
        return "" if value is None else format(value, form)

    def cells(group: dict[str, Any]) -> dict[str, str]:
        row = {key: shown(group["overrides"].get(key, "")) for key in comparison.keys}
        row |= {"runs": str(group["runs"]), **{key: str(group[key] or "") for key in STATUSES[1:]}}
        row |= {"parameters": figure(group["parameters"], ","), "tokens": console.quantity(group["tokens"])}
        row |= {"FLOPs": figure(group["flops"], ".2e"), metric: figure(group[f"{metric}_mean"])}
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

    file, names = io.StringIO(), [name for name in rows[0] if name != "overrides"]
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

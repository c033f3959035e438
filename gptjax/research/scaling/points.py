"""The points that a scaling law is fitted to, from a sweep or a CSV file."""

import csv
import io
import math
import re
import unicodedata

import numpy as np
from etils import epath

from gptjax.data.sources.decoding import encoding_of
from gptjax.system import console
from gptjax.system.errors import Error, require
from gptjax.system.files import PathLike, as_path

_COLUMNS = {
    "loss": ("loss",),
    "parameters": ("parameters", "model size"),
    "tokens": ("tokens",),
    "flops": ("flops", "training flop"),
}
_MOST_BYTES = 16_000_000
_LARGEST = 1e40  # Of a cell. Its inverse is the smallest.
_SUFFIXES = {"": 1, "k": 1e3, "m": 1e6, "b": 1e9, "t": 1e12}


def read_points(source: PathLike, drop_highest: int, best_only: bool) -> np.ndarray:
    """A row of parameters, tokens and loss for each run."""
    path = as_path(source)
    require(path.exists(), f"There is no {source}. Name a sweep's work directory or a CSV file.")
    rows = _from_sweep(source, best_only) if path.is_dir() else _from_csv(str(source), _read(path))
    require(path.is_dir() or not best_only, "--best_only chooses among a sweep's settings, which a CSV file lacks.")
    require(drop_highest >= 0, f"--drop_highest={drop_highest} must be 0 or more.")
    points = np.array(rows, np.float64).reshape(-1, 3)
    return points[np.sort(points[:, 2].argsort(kind="stable")[: max(len(points) - drop_highest, 0)])]


def _read(path: epath.Path) -> bytes:
    with path.open("rb") as file:
        content = file.read(_MOST_BYTES + 1)
    require(len(content) <= _MOST_BYTES, f"{path} is over {console.size(_MOST_BYTES)}. Give a line for each run.")
    return content


def _from_sweep(folder: PathLike, best_only: bool) -> list[tuple]:
    from gptjax.research.report.comparison import compare
    from gptjax.research.results import find_runs

    runs = find_runs(folder)
    metric = (comparison := compare(runs)).metric
    for warning in comparison.warnings:
        console.warn(warning)
    require(
        metric == "val_loss" or not all(run.lossy for run in runs),
        "These runs have different tokenizers that lose text, so no figure compares them. Fit runs of one tokenizer.",
    )
    if others := [run.status for run in runs if run.status != "finished"]:
        counts = ", ".join(f"{others.count(status)} {status}" for status in sorted(set(others)))
        console.warn(f"{len(others)} of {len(runs)} runs have no final loss to fit ({counts}).")
    groups = sorted((g for g in comparison.groups if g.by_seed(metric)), key=lambda g: g.mean(metric))
    best = {(group.parameters, group.tokens): group for group in reversed(groups)}
    if len(best) < len(groups) and not best_only:
        console.warn(
            "some runs of one size and length differ in other settings. All count, unless you add --best_only."
        )
    chosen = best.values() if best_only else groups
    return sorted((g.parameters, g.tokens, loss) for g in chosen for loss in g.by_seed(metric).values())


def _from_csv(name: str, content: bytes) -> list[tuple]:
    # Only numbers and plain names are read, so a stray byte in another column does no harm.
    header, columns, rows = _table(name, content.decode(encoding_of(content, "utf-8"), errors="replace"))
    # No loss needs a thousands separator, so that column shows which mark the file's decimals have.
    losses = "".join("".join(row[columns["loss"] : columns["loss"] + 1]) for _, row in rows)
    mark = "," if "," in losses and "." not in losses else "."
    points = []
    for line, row in rows:
        require(
            not "".join(row[len(header) :]),
            f"{name}, line {line} has more cells than the header. Put quotes around numbers that hold commas.",
        )
        values = {}
        for key, column in columns.items():
            cell = row[column] if column < len(row) else ""
            values[key] = _number(cell, mark, is_count=key != "loss")
            require(
                1 / _LARGEST <= values[key] <= _LARGEST,
                f"{name}, line {line}: {header[column]} is {cell[:40]!r}, and should be a number above 0, "
                f"such as {'2.5' if key == 'loss' else '1.5e9'.replace('.', mark)}, up to {_LARGEST}. "
                "Correct the line or delete it.",
            )
        tokens = values.get("tokens") or values["flops"] / (6 * values["parameters"])
        points.append((values["parameters"], tokens, values["loss"]))
    if len(points) > 2 and np.allclose(np.sum(points[:-1], axis=0)[::2], points[-1][::2], rtol=1e-3):
        raise Error(f"{name}, line {rows[-1][0]} is the total of the lines above it, not a run. Delete it.")
    return points


def _table(name: str, text: str) -> tuple[list[str], dict[str, int], list[tuple[int, list[str]]]]:
    """The header, the places of the columns that we read, and the rows below it after their line numbers."""
    for delimiter in ",;\t|":
        reader = csv.reader(io.StringIO(text, newline=""), delimiter=delimiter, skipinitialspace=True)
        try:
            rows = [(reader.line_num, [cell.strip() for cell in row]) for row in reader if "".join(row).strip()]
        except csv.Error:
            continue
        for index, (line, header) in enumerate(rows[:30]):
            plain = [re.sub(r"[\s_-]+", " ", cell.casefold()) for cell in header]
            found = {key: [i for i, cell in enumerate(plain) if cell in names] for key, names in _COLUMNS.items()}
            del found["flops" if found["tokens"] else "tokens"]
            if all(found.values()):
                for key, places in found.items():
                    require(len(places) == 1, f"{name}, line {line} has more than one column for {key}. Keep one.")
                body = [(line, row) for line, row in rows[index + 1 :] if row != header]
                return header, {key: places[0] for key, places in found.items()}, body
    raise Error(
        f"{name} should be a CSV file with the columns loss, parameters (or Model Size), and tokens or flops "
        f"(or Training FLOP). It begins: {text.lstrip()[:200].partition(chr(10))[0]!r}"
    )


def _number(cell: str, mark: str, is_count: bool) -> float:
    """NaN for what is not plainly a number. A count may have its thousands apart, or a suffix as in 1.3B."""
    text, other = unicodedata.normalize("NFKC", cell).lower(), "," if mark == "." else "."
    if "e" in text:  # Before an exponent, either mark is the decimal one.
        text = text.replace(other, mark)
    elif is_count and re.fullmatch(rf"\+?[1-9]\d{{0,2}}([{other} '’_]\d{{3}})+([{mark}]\d*)?", text):
        text = re.sub(f"[{other} '’_]", "", text)
    match = re.fullmatch(rf"(\+?(?:\d+[{mark}]?\d*|[{mark}]\d+)(?:e[-+]?\d+)?) ?({'[kmbt]?' * is_count})", text)
    return float(match[1].replace(mark, ".")) * _SUFFIXES[match[2]] if match else math.nan

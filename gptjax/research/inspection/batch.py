"""The batch of a step as text, with where each row came from."""

import dataclasses
import json
from typing import Any

import numpy as np

from gptjax.config.data import DataConfig
from gptjax.config.schema import build
from gptjax.data import Batch, Corpus, TrainLoader, open_corpus, prepare
from gptjax.data.preparation.account import by_scoring, pieces_of
from gptjax.data.shards import UNSCORED
from gptjax.research.inspection.places import Source, find_in_files, name_sources
from gptjax.research.inspection.state import figure, layer_table, layers_of, open_run
from gptjax.research.results import Run, holds_run, read_run
from gptjax.run.trunk import trunk_now
from gptjax.storage.fingerprints import fingerprint
from gptjax.storage.run.workdir import Workdir
from gptjax.system import console
from gptjax.system.errors import Error, Outage, require
from gptjax.system.files import PathLike, as_path


@dataclasses.dataclass(frozen=True)
class Row:
    step: int
    row: int
    text: str
    """Without special tokens, as the tokenizer decodes it. A window has its inputs and its last target."""
    source: str
    offsets: list[int]
    """Where the window, or each whole example, begins among the source's training tokens."""
    found_in: list[str]
    """Where its text is in the source's files, as far as that is known."""
    scored_tokens: int
    pieces: list[dict[str, Any]]
    """Each is some `text` or one special `token`, and is `scored` or not."""


@dataclasses.dataclass(frozen=True)
class StepBatch:
    workdir: str
    """The run whose step this is: a branch's trunk, up to where they part."""
    step: int
    metrics: dict[str, Any]
    """The step's line, if it has one."""
    rows: list[Row]

    def __str__(self) -> str:
        layers, hidden = layers_of(self.metrics), ("step", "tokens_per_second", "mfu", "samples")
        figures = {k: v for k, v in self.metrics.items() if k not in hidden and not isinstance(v, dict)}
        logged = ", ".join(f"{name} {figure(value)}" for name, value in figures.items()) or "not in the log"
        parts = [f"Step {self.step:,} of {self.workdir}: {logged}."] + ([layer_table(layers)] if layers else [])
        for row in self.rows:
            place = f"token{'s' * (len(row.offsets) > 1)} {' and '.join(f'{offset:,}' for offset in row.offsets)}"
            lines = [f"Row {row.row}: {row.source}, from {place}; {row.scored_tokens:,} scored"]
            lines += [f"  in {found}" for found in row.found_in] + [f"  {line}" for line in by_scoring(row.pieces)]
            parts.append("\n".join(map(_harmless, lines)))
        return console.printable("\n\n".join(parts))


def _harmless(line: str) -> str:
    """Spells out what would be invisible or would reorder the line, which is just what junk may consist of."""
    return "".join(each if each.isprintable() else json.dumps(each)[1:-1] for each in line)


def batch_of(folder: PathLike, step: int) -> StepBatch:
    run = open_run(folder)
    steps = run.settings["train.steps"]
    require(
        isinstance(step, int | np.integer) and not isinstance(step, bool) and 1 <= step <= steps,
        f"The run in {run.path} has no step {step!r}. Choose one from 1 to {steps}.",
    )
    require(run.starts, f"The run in {run.path} has not begun. Let its sweep come to it.")
    step = int(step)
    while (branch := run.record.get("branch")) and step <= branch["step"] and (trunk := _trunk(run, step)):
        run = trunk
    settings = run.settings
    values = {key.removeprefix("data."): value for key, value in settings.items() if key.startswith("data.")}
    data = build(DataConfig, values | {"cache_gb": 0.0}, "data.")  # One batch is not worth copying a bucket's shards.
    corpus = _corpus(run, data)
    sizes = {"context_length": settings["train.sequence_length"], "batch_size": settings["train.batch_size"]}
    loader = TrainLoader(corpus, **sizes, seed=settings["seed"])
    batch, sources = loader.batch(step), name_sources(corpus, data)

    rows = [_row(loader, batch, step, index, sources) for index in range(loader.batch_size)]
    for source in sources:
        own = [row for row in rows if row.source == source.name]
        texts = [[piece["text"] for piece in row.pieces if "text" in piece] for row in own]
        for row, places in zip(own, find_in_files(source, texts, str(run.path)), strict=True):
            rows[row.row] = dataclasses.replace(row, found_in=places)
    line = next((line for line in run.metrics if line["step"] == step), {})
    return StepBatch(str(run.path), step, line, rows)


def _trunk(run: Run, step: int) -> Run | None:
    """None if it is gone, but had the branch's own data, and so its batches."""
    branch = run.record["branch"]
    if holds_run(path := as_path(trunk_now(branch))) and (trunk := read_run(path)).starts:
        same = fingerprint(f"{path}@{branch['step']}") in (None, branch["fingerprint"])  # It may have been pruned.
        if same and trunk.starts[0]["time"] <= run.starts[0]["time"]:
            return trunk
    gone = f"Step {step:,} is of the trunk {path}, which has been moved, deleted or replaced"
    require(branch["first_data"], f"{gone}, and had other data than {run.path}. Inspect it where it is now.")
    console.note(f"{gone}. Its batch is shown from the branch's data, which is the same.")
    return None


def _corpus(run: Run, data: DataConfig) -> Corpus:
    """The data that the run trained on, by its fingerprint."""
    place = run.path / "data" if run.data.get("in_workdir") else run.data["path"]
    try:
        if (corpus := open_corpus(place, data)).fingerprint == run.data["fingerprint"]:
            return corpus
    except Outage:
        raise
    except Error:
        pass
    gone = f"The run's prepared data is no longer in {place}"
    console.note(f"{gone}, so it is taken from its source.")
    try:
        corpus = prepare(data, tokenizer=Workdir(run.path).read_tokenizer(), lenient=True, workdir=run.path)
    except Error as error:
        raise type(error)(f"{gone}, and cannot be prepared again. {error}") from None
    require(
        corpus.fingerprint == run.data["fingerprint"],
        f"{gone}, and {', '.join(data.mixture or [data.source])} now gives other tokens, so its batches cannot be "
        "shown. Put back the text as it was, or the prepared data.",
    )
    return corpus


def _row(loader: TrainLoader, batch: Batch, step: int, index: int, sources: list[Source]) -> Row:
    source, spans = loader.origin(step, index)
    tokenizer, weights_T = loader.corpus.tokenizer, (batch.weights_BT[index] > 0).tolist()
    ids: list[int] = []
    pieces: list[dict[str, Any]] = []
    for start, length in spans:
        stored_T = loader.corpus.sources[source].read(np.array([start]), length)[0]
        own, column = (stored_T & ~UNSCORED).tolist(), len(ids)
        scored = weights_T[column : column + length]
        if batch.inputs_BT[index, column] == own[0]:  # Else a start token was put before it, and it is a target too.
            # A window's first token is a target of the window before. Setting it apart might cut a character in two.
            scored = [length > loader.context_length and bool(stored_T[0] < UNSCORED), *scored[: length - 1]]
        ids += own
        pieces += pieces_of(own, scored, tokenizer)
    offsets = [start for start, _ in spans]
    return Row(step, index, tokenizer.decode(ids), sources[source].name, offsets, [], sum(weights_T), pieces)

"""Expands a grid into runs, checks them all, and trains those that are not done."""

import contextlib
import dataclasses
import itertools
import math
import re
import time
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

from etils import epath

from gptjax.config import Config, as_dict, build, flatten, resolve
from gptjax.config.earlier import EARLIER, as_earlier, first_and_later, lacking
from gptjax.config.schema import apply_overrides
from gptjax.data import Corpus, TrainLoader, explain, is_prepared, is_sound, open_corpus, prepare, prepare_val_sets
from gptjax.data.corpus import digest
from gptjax.data.preparation.choice import naming_tokenizer
from gptjax.research.likeness import caveats
from gptjax.research.results import ENTRY, Run, label, read_entry, read_run
from gptjax.research.sweep import workers
from gptjax.research.sweep.slots import Slot, find_slots
from gptjax.run.branch import require_step
from gptjax.run.choosing import chosen
from gptjax.run.preparing import prepare_for_branch, tell_of_changes
from gptjax.run.resume import shapes_learning
from gptjax.run.tracking import require_wandb
from gptjax.run.trunk import origin_of, trunk_name, with_origin
from gptjax.run.unused import require_swept_keys_used
from gptjax.storage.run.workdir import FORMAT_VERSION, Workdir, is_workdir
from gptjax.system import console
from gptjax.system.bucket import reaching
from gptjax.system.errors import Error, Outage, require
from gptjax.system.files import PathLike, as_path, is_remote, write_json

MOST_RUNS = 10_000
PAUSES = (10, 60)  # Seconds before each further try at the runs that an outage has stopped.
_HASH_DIGITS = 10
_DONE = ("finished", "diverged")  # A divergence would only repeat, but a failure may not.


@dataclasses.dataclass(frozen=True)
class SweepRun:
    index: int
    overrides: dict[str, Any]
    status: str  # finished, diverged, failed or unfinished
    val_loss: float | None
    val_bpb: float | None
    workdir: str
    message: str | None
    postponed: bool = False  # An outage has stopped it, so it is worth trying again.


@dataclasses.dataclass(frozen=True)
class _Planned:
    index: int
    overrides: dict[str, Any]
    config: Config
    corpus: Corpus
    path: epath.Path
    lacks: set[str]  # The keys that the sweep began without. Its entries go on lacking them.

    @property
    def name(self) -> str:
        return _name(self.index, self.overrides)

    def mark(self, status: str, message: str | None = None) -> None:
        """Enough for a report to place the run, should it never write anything itself."""
        overrides = read_entry(self.path).get("overrides", {}) | self.overrides
        data = {"fingerprint": self.corpus.fingerprint}
        entry = {"overrides": overrides, "status": status, "message": message, "data": data}
        settings = {key: value for key, value in flatten(resolve(self.config)).items() if key not in self.lacks}
        write_json(self.path / ENTRY, entry | {"settings": settings}, FORMAT_VERSION)

    def ended(self) -> Run | None:
        """The log alone is no proof: a kill can come between its last line and the last save."""
        return read_run(self.path) if read_entry(self.path).get("status") in _DONE else None

    def result(self, run: Run | None, postponed: bool = False) -> SweepRun:
        """From what `ended` gave."""
        if run:
            status, message = run.status, run.message or run.raising
            loss, bits = run.final("val_loss"), run.final("val_bpb")
        else:
            entry = read_entry(self.path)
            status, message, loss, bits = entry.get("status", "unfinished"), entry.get("message"), None, None
        return SweepRun(self.index, self.overrides, status, loss, bits, str(self.path), message, postponed)


def run_sweep(
    base: Config,
    workdir: PathLike,
    grid: Mapping[str, Iterable[Any]],
    runs: Sequence[Mapping[str, Any]] | None,
    index: int | None,
    parallel: int | bool,
    dry_run: bool,
) -> list[SweepRun]:
    root = as_path(workdir)
    require(not root.exists() or root.is_dir(), f"--workdir={workdir} is a file. Name a folder.")
    require(not is_workdir(root), f"{workdir} holds a single run. Give the sweep a --workdir of its own.")
    slots = find_slots(parallel) if parallel else None
    lacks = {key for path in _folders(root) if (settings := _settings_in(path)) for key in lacking(settings)}
    expanded = [(overrides, as_earlier(config, lacks)) for overrides, config in expand(base, grid, runs)]
    require_swept_keys_used(expanded)
    variants = list(enumerate(expanded))
    if index is not None:
        require(0 <= index < len(variants), f"--index={index} must be from 0 to {len(variants) - 1}.")
        variants = [variants[index]]
    planned = list(_plan(base, variants, root, lacks))

    # Overrides can differ and still be one run, as when they size a tokenizer that has no size.
    todo = {run.path: run for run in reversed(planned) if not _is_done(run)}
    waiting = [run for run in planned if todo.get(run.path) is run]
    console.note(f"{len(waiting)} of {len(planned)} runs to train, in {root}.")
    for pause in (0, *PAUSES):
        if waiting and not dry_run:
            if pause:
                console.note(f"An outage has stopped {len(waiting)} of the runs. Trying again in {pause} s.")
                time.sleep(pause)
            waiting = _train(waiting, slots)
    ended = [run.ended() for run in planned]
    for caveat in caveats(list({run.path: run for run in ended if run}.values())):
        console.warn(caveat)
    postponed = set() if dry_run else {run.path for run in waiting}
    return [run.result(found, run.path in postponed) for run, found in zip(planned, ended, strict=True)]


def _is_done(planned: _Planned) -> bool:
    """One that was raised beyond the sweep's train.steps is no longer the sweep's to train."""
    with console.muted():  # It is read again at the end.
        run = planned.ended()
    return run is not None and (run.status in _DONE or bool(run.raised))


def _train(runs: list[_Planned], slots: list[Slot] | None) -> list[_Planned]:
    """Returns those that an outage has stopped."""
    jobs = [workers.Job(run.name, as_dict(run.config), run.corpus.path, str(run.path)) for run in runs]
    counter, postponed = itertools.count(1), []

    def ended(job: workers.Job, outcome: workers.Outcome) -> None:
        run = runs[jobs.index(job)]
        if outcome["status"] == "postponed":
            postponed.append(run)
            with contextlib.suppress(Outage), reaching(run.path):  # It may be this bucket that is down.
                run.mark("unfinished", outcome["message"])
        elif outcome["status"] != "taken":  # By another sweep, which will record it.
            run.mark(**outcome)
        summary = outcome["message"] or _summary(run.result(run.ended()))
        console.note(f"[{next(counter)}/{len(jobs)}] {run.name}: {summary}")

    with workers.Processes(slots[: len(jobs)]) if slots else contextlib.nullcontext(workers.Local()) as pool:
        pool.check(jobs)
        for run in runs:
            run.mark("unfinished")
        pool.train(jobs, ended)
    return postponed


def expand(
    base: Config, grid: Mapping[str, Iterable[Any]], runs: Sequence[Mapping[str, Any]] | None
) -> list[tuple[dict[str, Any], Config]]:
    """Each of `runs` at each point of the grid, whose last key varies fastest: its typed overrides and its config."""
    require(grid or runs, "Nothing is swept. Give --grid=KEY=V1,V2, or define get_sweep() in the config file.")
    require(
        runs is None or (isinstance(runs, list | tuple) and runs and all(isinstance(run, Mapping) for run in runs)),
        'A sweep\'s runs should be a list of overrides, such as [{"model.d_model": 64}, {"model.d_model": 128}].',
    )
    axes = []
    for key, values in grid.items():
        listed = isinstance(values, Iterable) and not isinstance(values, str)
        axes.append(list(itertools.islice(values, MOST_RUNS + 1)) if listed else [])
        require(axes[-1], f"The grid's {key} should be a list of values, not {values!r}.")
        require(not any(key in run for run in runs or ()), f"Both the grid and the list of runs set {key}. Keep one.")
    require(
        math.prod(map(len, [runs or [{}], *axes])) <= MOST_RUNS,
        f"This sweep has more than {MOST_RUNS:,} runs. Use fewer values, or split it into several.",
    )

    variants: list[tuple[dict[str, Any], Config]] = []
    for index, (run, *point) in enumerate(itertools.product(runs or [{}], *axes)):
        overrides, values = {**run, **dict(zip(grid, point, strict=True))}, as_dict(base)
        with workers.blaming(_name(index, overrides)):
            apply_overrides(values, overrides)
            config = build(Config, values)
            if not config.train.init_from:  # Else its shape is not known yet.
                resolve(config)
        typed = flatten(config)
        variants.append(({key: typed[key] for key in overrides}, config))
    return variants


def _plan(
    base: Config, variants: list[tuple[int, tuple[dict[str, Any], Config]]], root: epath.Path, lacks: set[str]
) -> Iterator[_Planned]:
    """Prepares each distinct corpus, and finds each run's folder by a hash of what it would learn from."""
    folders = {path.name.rpartition("-")[2]: path for path in _folders(root)}
    defaults, usual, corpora = flatten(Config()), flatten(base), {}
    for index, (overrides, config) in variants:
        with workers.blaming(_name(index, overrides)):
            config, tokenizer = with_origin(config, root)
            trunk = origin_of(config, root) if trunk_name(config) else None
            resolved = resolve(config)
            require_wandb(config)
            if (needs := (resolved.data, config.train.init_from, tokenizer and tokenizer.fingerprint)) not in corpora:
                corpora[needs] = _corpus(resolved, tokenizer, root, trunk)
                tell_of_changes(resolved, corpora[needs], root)
                home = corpora[needs].path if corpora[needs].path.startswith(f"{root}/") else None
                prepare_val_sets(resolved.data, corpora[needs], home, root)
            corpus = corpora[needs]
            resolved = resolve(config := chosen(config, corpus))
            TrainLoader(corpus, context_length=resolved.sequence_length, batch_size=1, seed=0)  # Is there enough?
        config = config if trunk else naming_tokenizer(config, corpus)
        if not config.train.init_from:
            config = dataclasses.replace(config, model=dataclasses.replace(config.model, vocab_size=corpus.vocab_size))

        # Defaults are left out, so that a setting which a later version adds does not make every run new.
        identity = {k: v for k, v in flatten(resolved).items() if shapes_learning(k) and v != defaults.get(k)}
        by_fingerprint = {k for k in overrides if k.startswith("data.")} - {"data.val_sets"}
        identity |= {
            k: v for k, v in overrides.items() if not (shapes_learning(k) or k in by_fingerprint) and v != usual[k]
        }
        code = digest(sorted(identity.items()), corpus.fingerprint)[:_HASH_DIGITS]
        slug = re.sub(r"[^A-Za-z0-9.=+-]+", "_", label(overrides, short=True))[:100].strip("._-") or "base"
        path = folders.setdefault(code, root / f"{slug}-{code}")
        if trunk and not Workdir(path).checkpoints.steps():
            with workers.blaming(_name(index, overrides)):
                require_step(config)
        yield _Planned(index, overrides, config, corpus, path, {k for k in lacks if flatten(config)[k] == EARLIER[k]})


def _folders(root: epath.Path) -> list[epath.Path]:
    return list(root.iterdir()) if root.exists() else []


def _settings_in(path: epath.Path) -> dict[str, Any] | None:
    try:
        return read_entry(path).get("settings")
    except Outage:
        raise
    except Error:  # Damage matters only to a sweep that has this run, and shows when it comes to it.
        return None


def _corpus(config: Config, tokenizer: Any, root: epath.Path, trunk: Workdir | None) -> Corpus:
    """In the cache; or, since a sweep on a bucket moves between machines, on that bucket."""
    folder = None
    if is_remote(root) and not (is_remote(config.data.source) and is_prepared(config.data.source)):
        first, later = first_and_later(config.data)
        spelled = ", ".join(f"{key}={value!r}" for key, value in (first | later).items())
        lender = tokenizer.fingerprint if trunk else config.train.init_from
        folder = root / "data" / digest(f"DataConfig({spelled})", lender)[:_HASH_DIGITS]
        if is_sound(folder):
            return open_corpus(folder, config.data)
    if trunk:
        return prepare_for_branch(config.data, trunk, folder, root)
    return explain(prepare(config.data, out=folder, tokenizer=tokenizer, workdir=root), config.data)


def _name(index: int, overrides: Mapping[str, Any]) -> str:
    return f"Run {index} ({label(dict(overrides)) or 'no overrides'})"


def _summary(run: SweepRun) -> str:
    return run.message or (run.status if run.val_loss is None else f"validation loss {run.val_loss:.4f}")

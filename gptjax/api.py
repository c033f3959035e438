"""The public functions. Each takes a config as `load_config` returns it, and hands plain values down."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any, overload

from gptjax import data
from gptjax.config import Config, build, extensions, resolve
from gptjax.config.loading import to_config_dict
from gptjax.system.bucket import reaching
from gptjax.system.files import PathLike, as_path

if TYPE_CHECKING:
    from gptjax.inference.measuring import OnEval
    from gptjax.research.inspection.batch import StepBatch
    from gptjax.research.inspection.state import RunState
    from gptjax.research.plan import Plan
    from gptjax.research.report.tables import Report
    from gptjax.research.scaling.law import ScalingLaw
    from gptjax.research.sweep.grid import SweepRun
    from gptjax.run.log import OnLog
    from gptjax.run.outcome import TrainResult
    from gptjax.run.rehearsal import DryRun


def prepare(config: Any, out: PathLike | None = None, shard: tuple[int, int] | None = None) -> data.Corpus:
    """Tokenizes the config's data into `out`, or into the cache, and says what was read.

    `shard=(i, n)` does one of n parts.
    """
    settings, tokenizer = _with_source_model(build(Config, config))
    settings = resolve(settings)
    corpus = data.prepare(settings.data, out=out, shard=shard, tokenizer=tokenizer, verify=True)
    any_window = "train.sequence_length" in settings.automatic
    corpus = data.explain(corpus, settings.data, None if any_window else settings.sequence_length)
    if not (corpus.complete and settings.data.val_sets):
        return corpus
    home = out if out and str(as_path(out)) == corpus.path else None  # They then serve where their text is gone.
    return replace(corpus, account=corpus.account | {"val_sets": data.prepare_val_sets(settings.data, corpus, home)})


def plan(
    config: Any,
    hardware: str | None = None,
    *,
    compile: bool = False,
    mfu: float | None = None,
    price: float | None = None,
) -> Plan:
    """What the run will cost on `hardware`, such as "v5e-8", or on this machine. No weight is allocated.

    `compile` asks the real compiler, `mfu` is the share of peak FLOP/s to assume, and `price` is an hour's.
    With `train.minutes` it chooses as `train` would, and for this machine it does take a few steps to time them.
    """
    from gptjax.research.plan.costs import make_plan
    from gptjax.run.choosing import with_numbers
    from gptjax.run.dial import dialled
    from gptjax.run.machine import Machine
    from gptjax.run.unused import announce_unused

    machine, (asked, tokenizer) = Machine(hardware, mfu), _with_source_model(build(Config, config))
    choice = dialled(asked, lambda settings: data.prepare(settings, tokenizer=tokenizer), machine)
    asked = with_numbers(choice.config, tokenizer, machine.devices)
    result = make_plan(resolve(asked), machine, compile, price, choice.step_seconds)
    announce_unused(asked, result.vocab_size)
    return replace(result, chosen=choice.values)


def size_model(config: Any, parameters: int | str) -> tuple[dict[str, Any], int]:
    """Overrides that give the config about so many parameters, such as "350M", and the count that they give."""
    from gptjax.research.plan.sizing import parse_count, propose

    return propose(build(Config, config), parse_count(parameters))


def train(
    config: Any,
    workdir: PathLike,
    *,
    profile: bool = False,
    on_log: OnLog | None = None,
    on_eval: OnEval | None = None,
    restart: bool = False,
) -> TrainResult:
    """Trains in `workdir`, or resumes if it holds this run. `profile` traces a few steps for TensorBoard.

    A `config` of None stands for `stored_config(workdir)`. `restart` sets the run that is there aside, and starts anew.
    `on_log` is called with each line of metrics.jsonl once it is written, on the first host, while training waits.
    `on_eval(lm, step)` is called after each validation, on every host. A dict that it returns on the first is logged.
    After a signal such as SIGTERM or Ctrl-C it saves and raises `Interrupted`. Any other exception, also one from
    a callback, is raised once the step is saved. A loss that is not finite raises `Diverged`, and is not saved.
    """
    from gptjax.inference.measuring import measuring
    from gptjax.research.inspection.closing import sum_up
    from gptjax.run.start import run
    from gptjax.storage.run.workdir import Workdir

    settings = build(Config, stored_config(workdir) if config is None else config)
    more = measuring(settings, on_eval)
    with reaching(workdir):
        result = run(settings, Workdir(workdir), profile, on_log=on_log, more=more, restart=restart)
    sum_up(workdir)
    return result


def dry_run(config: Any, workdir: PathLike, *, restart: bool = False) -> DryRun:
    """What `train` would do, or its refusal. Data may be prepared in the cache; nothing is written in `workdir`."""
    from gptjax.inference.measuring import measuring
    from gptjax.run.rehearsal import rehearse
    from gptjax.storage.run.workdir import Workdir

    settings = build(Config, stored_config(workdir) if config is None else config)
    with reaching(workdir):
        return rehearse(settings, Workdir(workdir), measuring(settings), restart)


def stored_config(workdir: PathLike, overrides: Mapping[str, Any] | None = None) -> Any:
    """As `load_config`, for the config that the run in `workdir` last started with, less its `train.stop_after`.

    If `overrides` name a `train.branch_from`, and `workdir` has no run, it is that trunk's config.
    """
    from gptjax.run.recall import recall

    return to_config_dict(recall(workdir, overrides or {}))


@overload
def inspect(workdir: PathLike, step: None = None) -> RunState: ...
@overload
def inspect(workdir: PathLike, step: int) -> StepBatch: ...
def inspect(workdir: PathLike, step: int | None = None) -> RunState | StepBatch:
    """How the run in `workdir` stands, with its warnings; with `step`, that step's batch as text. Print either.

    It changes nothing there, takes no device and needs none of the run's extensions, so the run may be under way.
    """
    from gptjax.research.inspection.batch import batch_of
    from gptjax.research.inspection.state import state_of

    with reaching(workdir):
        return state_of(workdir) if step is None else batch_of(workdir, step)


def sweep(
    config: Any,
    workdir: PathLike,
    grid: Mapping[str, Iterable[Any]] | None = None,
    runs: Sequence[Mapping[str, Any]] | None = None,
    *,
    index: int | None = None,
    parallel: int | bool = False,
    dry_run: bool = False,
) -> list[SweepRun]:
    """Trains each of `runs`, a list of overrides, at each point of `grid`, in folders under `workdir`.

    What is done is skipped, and the rest resumed. `index` picks one run. They train in this process, or in
    `parallel` others: a number, or True for one on each device. `dry_run` stops once the data is prepared.
    """
    from gptjax.research.sweep.grid import run_sweep
    from gptjax.run.source import as_begun

    return run_sweep(as_begun(build(Config, config), workdir), workdir, grid or {}, runs, index, parallel, dry_run)


def report(workdir: PathLike, baseline: Mapping[str, Any] | None = None, *, samples: int = 3) -> Report:
    """Compares the runs in `workdir` over their seeds, and writes report.html, report.csv and runs.csv there.

    `baseline` picks a group by its settings, such as {"optimizer.name": "adamw"}. The best `samples` are sampled.
    """
    from gptjax.research.report.tables import make_report

    return make_report(workdir, baseline, samples)


def fit_scaling_law(
    runs: PathLike,
    budget: float | None = None,
    *,
    drop_highest: int = 0,
    best_only: bool = False,
    resamples: int = 400,
) -> ScalingLaw:
    """Fits L = E + A / N^alpha + B / D^beta to a sweep's work directory or a CSV file, and spends `budget` FLOPs.

    Every point counts, less the `drop_highest` losses; with `best_only`, the best settings of each size and length.
    """
    from gptjax.research.scaling.law import fit
    from gptjax.research.scaling.points import read_points

    return fit(read_points(runs, drop_highest, best_only), budget, resamples)


def _with_source_model(config: Config) -> tuple[Config, data.Tokenizer | None]:
    if not (config.train.init_from or extensions.setting(config.train, "branch_from")):
        data.require_tokenizer(config, None)
        return config, None
    from gptjax.run.trunk import with_origin  # It imports JAX, which `prepare` otherwise does without.

    return with_origin(config)

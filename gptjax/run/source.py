"""The model that a run starts from, which a resume and a sweep know again by its fingerprint."""

import functools
from collections.abc import Iterator
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from gptjax.config import Config, extensions
from gptjax.data import Tokenizer, open_corpus
from gptjax.data.preparation.choice import prepared_source
from gptjax.model import Params
from gptjax.run.settings import inherit
from gptjax.run.trainer import Trainer
from gptjax.storage.fingerprints import fingerprint
from gptjax.storage.lora import Base, find_base
from gptjax.storage.run.workdir import Workdir, is_workdir
from gptjax.system import console, hosts
from gptjax.system.errors import require
from gptjax.system.files import PathLike, as_path
from gptjax.training.objective import OWN
from gptjax.training.trainable import LORA, lora_rank

if TYPE_CHECKING:
    from gptjax.storage.models import StoredModel


def open_source(config: Config, workdir: Workdir, stored: Config | None) -> tuple[Config, "StoredModel | None"]:
    """Once the run has a checkpoint it is its own source, and resumes even if the model that it began from is gone."""
    if not (name := config.train.init_from):
        return config, None
    if not (stored and (first := stored.train.init_from) and hosts.on_first(workdir.checkpoints.steps)):
        return _open_first(config, name)
    from gptjax.storage.models import open_for_run

    open_model = functools.partial(open_for_run, data=config.data)
    recorded = hosts.on_first(lambda: workdir.read_record().get("init_from"))
    if recorded is None:  # It began when flags for the model's shape were passed over, and its command must resume it.
        config = replace(config, overridden=())
    if as_path(name) == workdir.path:
        return replace(config, train=replace(config.train, init_from=first)), open_model(workdir.path)
    if lora_rank(stored):  # `base_of` holds it to a stricter fingerprint.
        return config, open_model(workdir.path)
    before = recorded and recorded["fingerprint"]
    now = before and hosts.on_first(lambda: fingerprint(name, download=name != first))
    require(
        not now or now == before,
        f"train.init_from={name} is not the model that the run in {workdir.path} began from: its fingerprint differs. "
        f"To go on with that run, which no longer needs it, set --config.train.init_from={workdir.path}. "
        "To start from the model as it is now, add --restart or give a new --workdir.",
    )
    if not now:
        console.note(f"train.init_from={name} cannot be compared with the model that this run began from.")
    return config, open_model(workdir.path if now or name == first else name)


def _open_first(config: Config, name: str) -> tuple[Config, "StoredModel"]:
    """For a run's first start. Data that the first release prepared for this model keeps the tokenizer of then."""
    from gptjax.storage.models import open_for_run

    data, source = config.data, open_for_run(name, config.data)
    if data.reading_rules > 1 and not data.mixture and prepared_source(data):
        theirs, earlier = open_corpus(data.source).tokenizer.fingerprint, replace(data, reading_rules=1)
        if theirs != source.tokenizer.fingerprint:
            with console.muted():
                first = open_for_run(name, earlier)
            if theirs == first.tokenizer.fingerprint:
                console.warn(
                    f"{data.source} was prepared by gptjax 0.1.0, which left out a start, end or added token of "
                    f"{name}. It is used as it is, with data.reading_rules=1. Preparing its text again is better."
                )
                return replace(config, data=earlier), first
    return config, source


def with_source_model(config: Config) -> tuple[Config, Tokenizer | None]:
    """The config in the shape of `train.init_from`, if that is set, and that model's tokenizer."""
    config, source = _open_first(config, name) if (name := config.train.init_from) else (config, None)
    return inherit(config, None, source), source.tokenizer if source else None


def require_one_source(config: Config, workdir: PathLike) -> None:
    """Refuses a sweep's run if those beside its work directory began from another model of the same name."""
    if not (name := config.train.init_from) or extensions.setting(config.train, "branch_from"):
        return
    for run in runs_in(as_path(workdir).parent):
        recorded = run.read_record().get("init_from")
        if recorded and recorded["name"] == name and recorded["fingerprint"]:
            require(
                fingerprint(name) in (None, recorded["fingerprint"]),
                f"train.init_from={name} has changed since {run.path.name} began from it, so the runs would not "
                "compare. Put that model back, or give the sweep a new --workdir.",
            )
            return  # The others were held to the same one.


def as_begun(config: Config, sweep: PathLike) -> Config:
    """A sweep that began without fingerprints passed over flags for the model's shape, and knows its runs so."""
    runs = runs_in(sweep) if config.train.init_from and config.overridden else ()
    early = any("init_from" not in run.read_record() and run.read_config().train.init_from for run in runs)
    return replace(config, overridden=()) if early else config


def runs_in(folder: PathLike) -> Iterator[Workdir]:
    root = as_path(folder)
    return map(Workdir, filter(is_workdir, sorted(root.iterdir()) if root.is_dir() else ()))


def base_of(config: Config, named: str | None, workdir: Workdir, earlier: Workdir | None) -> Base | None:
    """Under LoRA, the model in `train.init_from`. It must be that of the `earlier` run, or trunk, that it goes on from.

    `named` is what the user calls it.
    """
    if not lora_rank(config):
        return None
    if not (earlier and hosts.on_first(earlier.checkpoints.steps)):
        return hosts.on_each(lambda: Base.of(str(config.train.init_from), workdir))
    moved = named and named != earlier.read_config().train.init_from and as_path(named) != workdir.path
    return hosts.on_each(lambda: find_base(earlier, named if moved else None, workdir))


def first_params(source: "StoredModel | None", base: Base | None, trainer: Trainer) -> Params | None:
    """The weights that the run begins from, each device its own part."""
    if not (source or base):
        return None
    from gptjax.storage.models import open_model, read_for

    model: Any = open_model(base.model) if base else source
    shardings = {key: at for key, at in trainer.shardings.params.items() if key not in (OWN, LORA)}
    return read_for(trainer.config.model, model, shardings)

"""All that a start can refuse without the weights, and what it then has in hand. It changes no run."""

import functools
from collections.abc import Callable
from dataclasses import dataclass, replace

import jax

from gptjax.config import Config, DataConfig, extensions
from gptjax.data import Corpus, TrainLoader, open_corpus
from gptjax.data.preparation.choice import naming_tokenizer
from gptjax.run import resume
from gptjax.run.blueprint import Blueprint
from gptjax.run.branch import Fork, open_origin
from gptjax.run.choosing import chosen, open_keys
from gptjax.run.dial import dialled
from gptjax.run.layout import Devices, Layouts
from gptjax.run.preparing import beside_old_data, needs_own_data, prepare_for_run, tell_of_changes, val_sets_for_run
from gptjax.run.settings import inherit, settle
from gptjax.run.source import base_of
from gptjax.run.task import Task
from gptjax.run.tracking import require_wandb
from gptjax.run.trainer import Trainer
from gptjax.run.validation import Validation, ValidationSets
from gptjax.storage.lora import Base
from gptjax.storage.run import aside
from gptjax.storage.run.workdir import Workdir
from gptjax.storage.stored import StoredModel
from gptjax.system import console, hosts, runtime
from gptjax.system.errors import require
from gptjax.system.files import parts_below, split_checkpoint

MoreTasks = Callable[[Trainer, Corpus, Workdir], list[Task]]


@dataclass(frozen=True)
class Ready:
    """A run that has passed the checks. `trainer.config` is its resolved config."""

    config: Config  # Under the rules of the run that it goes on from.
    asked: Config  # That, with what it inherits. Neither is resolved.
    stored: Config | None
    source: StoredModel | None
    base: Base | None  # Under LoRA.
    fork: Fork | None
    corpus: Corpus
    trainer: Trainer
    loader: TrainLoader
    validation: Validation
    measuring: list[Task]
    val_sets: dict[str, str]  # The fingerprint of each.


def preflight(
    config: Config, workdir: Workdir, prepared: str | None, more: MoreTasks, restart: bool = False, dry: bool = False
) -> Ready:
    """`prepared` is where the config's data lies, if the caller has seen to that. `more` makes tasks that measure.

    For a `restart`, the folder's run counts as gone. Data is prepared in the folder where need be, unless it is `dry`.
    """
    require_wandb(config)
    if warning := runtime.unseen_accelerator(jax.default_backend()):
        console.warn(warning)
    holds_run = hosts.on_first(lambda: bool(restart and aside.under_way(workdir.path)) or workdir.holds_run())
    stored = workdir.read_config() if holds_run and not restart else None
    named = config.train.init_from
    config, source, fork = open_origin(config, Workdir(aside.next_place(workdir.path)) if restart else workdir, stored)
    trunk = fork.trunk if fork else None
    if fork and restart and (old := hosts.is_first() and aside.stored_run(workdir.path)):
        fork.warn_if_replaced(old.read_record().get("branch"))
    asked = inherit(config, trunk.read_config() if trunk else stored, source)
    if stored:
        resume.require_same_settings(asked, stored, workdir)
    own, tokenizer = needs_own_data(workdir) and not dry, source.tokenizer if source else None

    @functools.cache
    def corpus_of(data: DataConfig) -> Corpus:
        draft = replace(asked, data=data)
        prepare_in = functools.partial(prepare_for_run, draft, workdir, stored, tokenizer, trunk)
        if own and restart:
            where = hosts.on_first(lambda: beside_old_data(draft, workdir, prepare_in))
        elif own:
            where = prepared or hosts.on_first(lambda: prepare_in(str(workdir.path / "data")))
        else:  # Each host has a cache of its own.
            where = prepared or hosts.on_each(lambda: prepare_in(None))
        return open_corpus(where, data, remade=True)

    asked = dialled(asked, corpus_of).config
    draft = settle(asked)
    if not open_keys(draft):
        require_layout(draft, draft.model.vocabulary)
    base = base_of(draft, named, workdir, trunk or (workdir if stored else None))
    corpus = corpus_of(draft.data)
    tokenizer = trunk.read_tokenizer() if trunk else tokenizer
    if tokenizer:  # The data's is its equal, but may lack the model's chat template.
        corpus = corpus.with_tokenizer(tokenizer)
    if stored:
        resume.require_same_data(draft, corpus, workdir)
        if not prepared:
            hosts.on_first(lambda: tell_of_changes(draft, corpus, workdir.path))
    asked = chosen(asked, corpus, jax.device_count())
    settled = settle(asked if stored or fork else naming_tokenizer(asked, corpus), corpus.vocab_size)
    trainer = Trainer(settled, segmented=corpus.document_masks, whole=corpus.packing == "whole")
    train = settled.train
    trainer.layouts.require_room()
    trainer.blueprint.require_tokenizer(corpus.tokenizer)
    loader = TrainLoader(corpus, context_length=settled.sequence_length, batch_size=train.batch_size, seed=settled.seed)
    validation = Validation(trainer, corpus, workdir if stored else None)
    sets = ValidationSets(trainer, corpus, val_sets_for_run(settled, corpus, workdir, own))
    measuring = [validation, sets, *more(trainer, corpus, workdir)]
    for name in trainer.blueprint.frozen if restart else ():
        require(
            parts_below(split_checkpoint(name)[0], workdir.path) != (),
            f"The objective runs {name}, which --restart would set aside. Give the new run another --workdir.",
        )
    if fork:
        fork.require_arrays(trainer)
        trainer.follow(fork.schedule)
    if not stored:  # A stored run may have no steps left.
        trainer.compile_ahead()
    origin = stored, source, base, fork
    return Ready(config, asked, *origin, corpus, trainer, loader, validation, measuring, sets.fingerprints)


def require_layout(config: Config, vocab_size: int) -> None:
    """Refuses what does not divide or cannot fit. Before the data is prepared, give the smallest vocabulary.

    An extension's objective is left out, since what it declares may rest on the true vocabulary.
    """
    if extensions.chosen("train", config.train) and extensions.setting(config.train, "trainable"):
        return  # The patterns may name the objective's weights.
    model, train = replace(config.model, vocab_size=vocab_size), replace(config.train, objective="next_token")
    with console.muted():
        Layouts(Blueprint(replace(config, model=model, train=train)), Devices.of(jax.devices())).require_room()

"""Starts or resumes a run. Everything that can be refused is refused before anything is written."""

import contextlib
import datetime
import platform
from collections.abc import Callable
from dataclasses import replace
from importlib import metadata
from typing import TYPE_CHECKING, Any

import jax

import gptjax
from gptjax.config import Config, ModelConfig, extensions, resolve
from gptjax.data import Corpus, Tokenizer, open_corpus, prepare
from gptjax.data.corpus import digest
from gptjax.run import resume
from gptjax.run.blueprint import Blueprint
from gptjax.run.briefing import brief
from gptjax.run.layout import Devices, Layouts
from gptjax.run.loop import Loop, OnLog
from gptjax.run.outcome import Diverged, TrainResult
from gptjax.run.provenance import package_code
from gptjax.run.tracking import require_wandb
from gptjax.run.trainer import Trainer
from gptjax.storage.run.claim import claim
from gptjax.storage.run.workdir import Workdir
from gptjax.system import console, hosts, runtime
from gptjax.system.files import is_remote

if TYPE_CHECKING:
    from gptjax.storage.models import StoredModel


def run(
    config: Config, workdir: Workdir, profile: bool = False, prepared: str | None = None, on_log: OnLog | None = None
) -> TrainResult:
    """`prepared` is where the config's data lies, if the caller has seen to that."""
    hosts.connect()
    require_wandb(config)
    if warning := runtime.unseen_accelerator(jax.default_backend()):
        console.warn(warning)
    hosts.require_shared(workdir.path)
    stored = workdir.read_config() if hosts.on_first(workdir.holds_run) else None
    source, tokenizer = None, None
    if config.train.init_from:
        source = _source_model(config.train.init_from, workdir, stored)
        config, tokenizer = with_shape(config, source.config), source.tokenizer
    if stored:
        resume.require_same_settings(config, stored, workdir)
        if config.data.fit_to_run and config.data.max_tokens is None:  # More steps must not change the data.
            config = replace(config, data=replace(config.data, max_tokens=stored.data.max_tokens))
    asked, config = config, resolve(config)
    require_layout(config, config.model.vocabulary if source else 1)

    corpus = open_corpus(prepared or hosts.on_first(lambda: _prepare(config, workdir, stored, tokenizer)), config.data)
    if stored:
        resume.require_same_data(config, corpus, workdir)
    if source is None:
        config = replace(config, model=replace(config.model, vocab_size=corpus.vocab_size))
    trainer = Trainer(config, segmented=corpus.document_masks)
    trainer.layouts.require_room()
    loop = Loop(trainer, corpus, workdir)
    if not stored:  # A stored run may have no steps left.
        trainer.compile_ahead()

    with contextlib.ExitStack() as stack:
        checks: list[Callable[[], None]] = []

        def take_over() -> list[int]:
            checks.append(stack.enter_context(claim(workdir.path)))
            if workdir.holds_run():  # Another trainer may have come and gone while the data was prepared.
                resume.require_same_settings(asked, workdir.read_config(), workdir)
                resume.require_same_data(config, corpus, workdir)
            workdir.checkpoints.clear_unfinished()
            return workdir.checkpoints.steps()

        if steps := hosts.on_first(take_over):
            step, state = workdir.checkpoints.restore_newest(trainer.abstract_state, steps, set_aside=True)
            if step >= loop.last_step:
                done = "has already finished" if step >= config.train.steps else "is already at train.stop_after"
                key = "steps" if step >= config.train.steps else "stop_after"
                console.note(f"The run in {workdir.path} {done}, at step {step:,}. Raise train.{key} to go on.")
                return loop.result(step)
            brief(loop, asked, stored, step)
        else:
            brief(loop, asked, stored, 0)
            state = trainer.initial_state(source.read_params(trainer.shardings.params) if source else None)
        hosts.on_first(lambda: _write_run(trainer, corpus, workdir, int(state.step)))
        try:
            return loop.run(state, lambda: checks[0](), profile, on_log)
        except Diverged as error:
            if hosts.is_first():  # Else a report would take it for a run in progress.
                workdir.write(config, None, workdir.read_record() | {"diverged": error.finding})
            raise


def with_shape(config: Config, shape: ModelConfig) -> Config:
    """For fine-tuning: the other model's architecture, with this config's dropout and sequence length."""
    train = replace(config.train, sequence_length=min(config.sequence_length, shape.context_length))
    if config.train.sequence_length:
        train = config.train
    return replace(config, model=replace(shape, dropout=config.model.dropout), train=train)


def with_source_model(config: Config) -> tuple[Config, Tokenizer | None]:
    """The config in the shape of `train.init_from`, if that is set, and that model's tokenizer."""
    if not config.train.init_from:
        return config, None
    from gptjax.storage.models import open_model

    source = open_model(config.train.init_from)
    return with_shape(config, source.config), source.tokenizer


def require_layout(config: Config, vocab_size: int) -> None:
    """Refuses what does not divide or cannot fit. Before the data is prepared, give the smallest vocabulary."""
    if vocab_size == 1 and extensions.chosen("train", config.train):  # What it declares may rest on the true size.
        return
    with console.muted():
        blueprint = Blueprint(replace(config, model=replace(config.model, vocab_size=vocab_size)))
        Layouts(blueprint, Devices.of(jax.devices())).require_room()


def _source_model(init_from: str, workdir: Workdir, stored: Config | None) -> "StoredModel":
    from gptjax.storage.models import open_model

    # Once the run has a checkpoint it stands alone, and resumes even if the model it began from is gone.
    own = stored and stored.train.init_from == init_from and hosts.on_first(workdir.checkpoints.steps)
    return open_model(str(workdir.path) if own else init_from)


def _prepare(config: Config, workdir: Workdir, stored: Config | None, tokenizer: Tokenizer | None) -> str:
    """Where the prepared data is. A run on a bucket or on many hosts cannot rely on one machine's cache."""
    own = workdir.path / "data"
    if stored and stored.data == config.data and workdir.read_record()["data"]["in_workdir"] and own.exists():
        console.note(f"Using the run's own prepared data, in {own}.")
        return str(own)
    if stored and config.data.tokenizer in ("bpe", "unigram") and not own.exists():
        trained_with = workdir.read_record()["starts"][0]["versions"]["sentencepiece"]
        if trained_with != metadata.version("sentencepiece"):  # Another version may train other pieces.
            tokenizer = workdir.read_tokenizer()
    shared = is_remote(workdir.path) or jax.process_count() > 1
    return prepare(config.data, out=str(own) if shared else None, tokenizer=tokenizer).path


def _write_run(trainer: Trainer, corpus: Corpus, workdir: Workdir, step: int) -> None:
    resumed = workdir.holds_run()
    packages = ("jax", "jaxlib", "flax", "optax", "orbax-checkpoint", "numpy", "sentencepiece")
    start: dict[str, Any] = {
        "time": datetime.datetime.now(datetime.UTC).isoformat(timespec="seconds"),
        "step": step,
        "versions": {"gptjax": gptjax.__version__, "python": platform.python_version()}
        | {name: metadata.version(name) for name in packages},
        "code": package_code() | {"extensions": extensions.files()},
        "device_kind": trainer.devices[0].device_kind,
        "devices": len(trainer.devices),
        "processes": jax.process_count(),
        "mesh": dict(trainer.mesh.shape),
        "microbatch_size": trainer.microbatch_size,
        "attention_kernel": trainer.model.execution.attention,
    }
    in_workdir = corpus.path == str(workdir.path / "data")
    scored = min(corpus.val_tokens, trainer.config.train.final_eval_tokens)
    validation = digest([shard.digest for shard in corpus.validation.shards], scored)
    fingerprints = {"tokenizer": corpus.tokenizer.fingerprint, "validation": validation}
    record = {
        "parameters": trainer.parameters,
        "flops_per_token": trainer.flops_per_token,
        "data": {**corpus.summary(), **fingerprints, "in_workdir": in_workdir},
        "starts": [*(workdir.read_record()["starts"] if resumed else []), start],
    }
    workdir.write(trainer.config, None if resumed else corpus.tokenizer, record)

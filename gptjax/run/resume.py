"""Decides whether a config continues the run in a work directory, or is another run."""

import shlex
from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp

from gptjax.config import Config, extensions, flatten, resolve
from gptjax.config.earlier import EARLIER, as_earlier
from gptjax.data import Corpus
from gptjax.data.corpus import digest
from gptjax.data.preparation.vocabulary import TRAINERS
from gptjax.model import Params
from gptjax.run.choosing import as_chosen, minutes_of
from gptjax.storage.run.workdir import Workdir
from gptjax.system.errors import Error
from gptjax.system.files import PathLike
from gptjax.training.step import State

# The `train` keys for how a run is computed, watched and saved. None changes what is learned, beyond rounding.
_MAY_CHANGE = {
    *("microbatch_size", "device_memory_gb", "remat", "scan_layers", "attention_kernel", "attention_block"),
    *("deterministic", "stop_after", "log_every", "eval_every", "checkpoint_every", "checkpoint_minutes"),
    *("keep_checkpoints", "keep_best", "sample_prompts", "sample_tokens", "wandb_project"),
    *("keep_every", "diagnostics_every", "eval_tasks", "eval_tasks_limit", "sample_every"),
}


def shapes_learning(key: str) -> bool:
    """Whether the setting alone tells two runs apart. Data goes by its fingerprint, and so does the vocabulary."""
    section, _, name = key.partition(".")
    return not (
        section in ("mesh", "data") or key == "model.vocab_size" or (section == "train" and name in _MAY_CHANGE)
    )


def resuming(workdir: PathLike) -> str:
    """The shortest command that goes on with the run there."""
    return shlex.join(["gptjax", "train", f"--workdir={workdir}", *(f"--import={file}" for file in extensions.files())])


def as_stored(config: Config, stored: Config, workdir: Workdir) -> Config:
    """So that the command that began a run resumes it: under the rules and choices of then, with its tokenizer."""
    config = as_earlier(config, [key for key, value in EARLIER.items() if flatten(stored)[key] == value])
    record, minutes = workdir.read_record(), minutes_of(config)
    if minutes and minutes != record.get("minutes"):
        raise _another_run(workdir, [f"train.minutes is {record.get('minutes')} there, {minutes} here"])
    config, passed_over = as_chosen(config, stored, record.get("epochs")), record.get("passed_over", {})
    named = {key: getattr(stored.data, key) for key, value in passed_over.items() if getattr(config.data, key) == value}
    return replace(config, data=replace(config.data, **named))


def require_same_settings(config: Config, stored: Config, workdir: Workdir) -> None:
    """`config` is not yet resolved. Of the data, this catches only what shows without preparing it."""
    if config.train.steps > stored.train.steps:  # A longer run is the same run, if all else is.
        config = replace(config, train=replace(config.train, steps=stored.train.steps))
    new, old = flatten(resolve(config)), flatten(stored)
    keys = [key for key in new if shapes_learning(key)]
    if all(extensions.setting(each.train, "branch_from") for each in (config, stored)):
        keys.remove("train.branch_from")  # As below.
    if config.train.init_from and stored.train.init_from:
        keys.remove("train.init_from")  # It goes by its fingerprint, so it may have moved.
    elif {config.data.tokenizer, stored.data.tokenizer} <= {*TRAINERS, "byte"}:
        keys += ["data.tokenizer"] + ["data.vocab_size"] * (config.data.tokenizer in ("bpe", "unigram"))
    if differences := _differences(keys, old, new):
        if config.train.steps < stored.train.steps:
            differences.append("to end that run early, keep its train.steps and set train.stop_after")
        raise _another_run(workdir, differences)


def require_same_data(config: Config, corpus: Corpus, workdir: Workdir) -> None:
    record = workdir.read_record()["data"]
    if corpus.fingerprint != record["fingerprint"]:
        new, old = flatten(config), flatten(workdir.read_config())
        differences = _differences([key for key in new if key.startswith("data.")], old, new)
        sizes = f"{record['train_tokens']:,} training tokens there, {corpus.train_tokens:,} here"
        if record["train_tokens"] == corpus.train_tokens:
            sizes = f"though both have {corpus.train_tokens:,} training tokens"
        raise _another_run(workdir, [f"its data differs ({sizes})", *differences])


def frozen_fingerprints(state: State) -> dict[str, str]:
    """Of the models that the objective runs, from their weights where they lie. No mesh changes it."""
    sums = {name: jax.tree.leaves(_checksums(model.params)) for name, model in (state.frozen or {}).items()}
    return {name: digest([int(total) for total in each]) for name, each in sums.items()}


def require_same_frozen(fingerprints: dict[str, str], workdir: Workdir) -> None:
    for name, before in workdir.read_record().get("frozen_models", {}).items():
        if fingerprints.get(name) != before:
            raise _another_run(workdir, [f"its objective ran {name} with other weights than that has now"])


@jax.jit
def _checksums(params: Params) -> Params:
    """Each weight's bits, summed in whole numbers with an odd factor for each place."""

    def checksum(w: jax.Array) -> jax.Array:
        bits = jax.lax.bitcast_convert_type(w, jnp.uint32)
        for axis in range(w.ndim):
            bits *= 2 * jax.lax.broadcasted_iota(jnp.uint32, w.shape, axis) + 1
            bits ^= bits >> 15
        return bits.sum()

    return jax.tree.map(checksum, params)


def _differences(keys: list[str], old: dict[str, Any], new: dict[str, Any]) -> list[str]:
    return [f"{key} is {old.get(key)!r} there, {new[key]!r} here" for key in keys if old.get(key) != new[key]]


def _another_run(workdir: Workdir, differences: list[str]) -> Error:
    more = f"; and {len(differences) - 6} more" if len(differences) > 6 else ""
    weights = (
        f" To start from its weights, add --config.train.init_from={workdir.path} as well; to go on from one of its "
        f"steps, --config.train.branch_from={workdir.path}@STEP."
    )
    return Error(
        f"{workdir.path} holds another run: {'; '.join(differences[:6])}{more}. To go on with that run, give only "
        f"--workdir. To start afresh, add --restart, which sets it aside, or give a new --workdir."
        + weights
        * bool(workdir.checkpoints.steps())
    )

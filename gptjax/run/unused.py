"""Finds the settings that the others leave without effect, so that none is passed over in silence.

What the built-in parts use is listed here. What an extension uses is found by tracing it and noting what it reads.
"""

import contextlib
import functools
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp

from gptjax.config import Config, extensions, flatten, resolve
from gptjax.config.model import ROPE_SCALING_KEYS
from gptjax.data.preparation.vocabulary import TRAINERS
from gptjax.model import build_model
from gptjax.model.gpt import ACTIVATIONS, STREAM
from gptjax.run.blueprint import Blueprint
from gptjax.run.trunk import trunk_name, with_origin
from gptjax.system import console
from gptjax.system.errors import Error
from gptjax.training.optimizers import build_optimizer
from gptjax.training.trainable import lora_rank

_KERNEL = ["train.attention_kernel", "train.attention_block"]
_ROTARY = [f"model.{key}" for key in ("rope_theta", *ROPE_SCALING_KEYS)]
_SCALING = [key for key in _ROTARY if key not in ("model.rope_theta", "model.rope_factor")]
_WINDOW = ["model.sliding_window", "model.window_pattern"]
_NGRAMS = ["model.ngram_rows", "optimizer.ngram_decay"]
_MUON = ["optimizer.muon_momentum", "optimizer.muon_rms"]
_ADAMW = ["optimizer.weight_decay", "optimizer.beta1", "optimizer.beta2", "optimizer.epsilon", "optimizer.ngram_decay"]
# These act outside the model's own code.
_ALWAYS = ("model.architecture", "model.context_length", "model.vocab_size")


def announce_unused(config: Config, vocab_size: int) -> None:
    """Warns of an override, and notes what a config file says of the model or the optimizer. It is not resolved."""
    values, defaults = flatten(config), flatten(Config())
    for home in ("model", "optimizer", "train"):
        defaults = {f"{home}.{key}": default for key, default in extensions.own_keys(home).items()} | defaults
    from_file: tuple[str, ...] = ("optimizer.", "train.z_loss", "train.sample_every", "train.lora_alpha")
    from_file += ("model.",) * (not config.train.init_from)
    keys = [k for k in values if k in config.overridden or (k.startswith(from_file) and values[k] != defaults[k])]
    for key, reason in unused(config, vocab_size, keys).items():
        say = console.warn if key in config.overridden else console.note
        say(f"{key}={values[key]} has no effect {reason}.")


def require_swept_keys_used(runs: Sequence[tuple[Mapping[str, Any], Config]]) -> None:
    """Refuses a sweep over a key that none of its runs would use. Each is given by its overrides and its config."""
    settings = [flatten(config) for _, config in runs]
    distinct = {frozenset(each.items()) for each in settings}
    for key in dict.fromkeys(key for overrides, _ in runs for key in overrides):
        configs = [config for overrides, config in runs if key in overrides]
        if key == "train.sample_prompts" or (key.startswith("data.") and not configs[0].train.init_from):
            continue  # Prompts change no figure, and runs with the same data share a folder.
        if len({frozenset((each | {key: None}).items()) for each in settings}) == len(distinct):
            continue  # No two differ in this key alone.
        reasons = (unused(_with_source(config), 1, [key]).get(key) for config in configs)
        if (reason := next(reasons)) and all(reasons):
            raise Error(f"{key} has no effect {reason}, so some runs would be alike. Leave it out of the sweep.")


def _with_source(config: Config) -> Config:
    with console.muted(), contextlib.suppress(*[Error] * bool(trunk_name(config))):  # A sweep outlasts its trunk.
        return with_origin(config)[0]
    return config


def unused(config: Config, vocab_size: int, keys: Iterable[str]) -> dict[str, str]:
    """Those of `keys` that have no effect, each with the end of a sentence that says why."""
    keys, reasons = list(keys), {}
    model = config.model if config.train.init_from else replace(config.model, vocab_size=vocab_size)
    read = functools.cache(functools.partial(_read_by_extensions, resolve(replace(config, model=model))))
    for idle, reason, unless_read_by in _candidates(config, vocab_size):
        for key in keys:
            if key in idle and key not in reasons and not (unless_read_by and read(unless_read_by)(key)):
                reasons[key] = reason
    return reasons


def _candidates(config: Config, vocab_size: int) -> Iterator[tuple[list[str], str, str | None]]:
    """Keys, why they are idle, and the section whose extensions may use them all the same."""
    values = flatten(config)
    taken = set()
    for home in ("model", "optimizer", "train"):
        section = getattr(config, home)
        own = {f"{home}.{key}" for key in extensions.own_keys(home, vars(section))}
        taken |= own
        yield [*{f"{home}.{key}" for key, _ in section.extra} - own], "without the extension that it belongs to", None

    model, optimizer, train = config.model, config.optimizer, config.train
    parts = [f"model.{kind}={name}" for kind, name in extensions.chosen("model", model).items()]
    if parts := parts + ["model.architecture=toy"] * (model.architecture == "toy"):
        keys = [key for key in values if key.startswith("model.") and key not in (*_ALWAYS, *taken)]
        yield keys + _KERNEL, f"with {' and '.join(parts)}", "model"
    else:
        yield _ROTARY * (model.positions != "rope"), f"with model.positions={model.positions}", None
        yield _SCALING * (model.rope_factor == 1), "without a model.rope_factor", None
        yield ["model.norm_bias"] * (model.norm != "layernorm"), f"with model.norm={model.norm}", None
    if extensions.setting(model, "ngram_length") == 1:
        yield [key for key in _NGRAMS if key not in taken], "without a model.ngram_length", None
    window, pattern = (extensions.setting(model, key) for key in ("sliding_window", "window_pattern"))
    if not (window and "S" in (pattern or "S")):
        yield [key for key in _WINDOW if values[key] and key not in taken], "where no layer has a window", None
    if not train.init_from and model.vocab_size not in (None, vocab_size):
        yield ["model.vocab_size"], "on training, which takes the tokenizer's size", None

    rule = "optimizer" if extensions.chosen("optimizer", optimizer) else None
    yield _MUON * (optimizer.name != "muon") + _ADAMW * bool(rule), f"with optimizer.name={optimizer.name}", rule
    idle = ["optimizer.decay_fraction"] * (optimizer.schedule != "wsd")
    idle += ["optimizer.final_fraction"] * (optimizer.schedule == "constant")
    yield idle, f"with optimizer.schedule={optimizer.schedule}", rule

    if extensions.chosen("train", train):
        yield ["train.z_loss"], f"with train.objective={train.objective}", "train"
    data = config.data
    for key, cause, is_idle in (
        ("train.precision", "train.dtype", train.dtype == "bfloat16"),
        ("train.attention_block", "train.attention_kernel", train.attention_kernel in ("plain", "cudnn")),
        ("train.sample_prompts", "train.sample_tokens", not train.sample_tokens),
        ("train.sample_every", "train.sample_tokens", not train.sample_tokens and train.sample_every),
        ("train.eval_tasks_limit", "train.eval_tasks", not train.eval_tasks and train.eval_tasks_limit),
        ("train.lora_alpha", "train.lora_rank", not lora_rank(config)),
        ("data.source", "data.mixture", data.mixture),
        ("data.val_fraction", "data.val_source", data.val_source),
        (
            "data.fit_to_run",
            "data.max_tokens",
            data.fit_to_run and "data.max_tokens" in config.overridden and data.max_tokens,
        ),
        ("data.vocab_size", "train.init_from", train.init_from),
        ("data.sample_chars", "train.init_from", train.init_from),
        ("data.vocab_size", "data.tokenizer", data.tokenizer not in TRAINERS.keys() - {"char"}),
        ("data.sample_chars", "data.tokenizer", data.tokenizer not in TRAINERS),
    ):
        yield [key] * bool(is_idle and key not in taken), f"with {cause}={values[cause]}", None


def _read_by_extensions(config: Config, home: str) -> Callable[[str], bool]:
    """Whether the section's parts read a key."""
    read: set[str] = set()
    with contextlib.suppress(Error):  # The run itself reports what is wrong with them.
        _TRACES[home](config, _watched(getattr(config, home), home, read), read)
        return read.__contains__
    return lambda key: True


def _watched(section: Any, home: str, read: set[str]) -> Any:
    """A copy that notes the keys read from it. No cache takes it for the original."""

    def note(self: Any, name: str) -> Any:
        read.add(f"{home}.{name}")
        return object.__getattribute__(self, name)

    members = {"__getattribute__": note, "__hash__": object.__hash__, "__eq__": object.__eq__}
    copy: Any = object.__new__(type("Watched", (type(section),), members))
    vars(copy).update(vars(section))
    return copy


def _trace_model(config: Config, watched: Any, read: set[str]) -> None:
    def init() -> Any:
        keys_B = jax.random.split(jax.random.key(0), 1)
        return build_model(watched).init(keys_B[0], jnp.zeros((1, 1), jnp.int32), keys_B=keys_B)

    attends = jax.eval_shape(init).get(ACTIVATIONS, {}).keys() - {STREAM}
    read.difference_update(_WINDOW)  # The model reads these for any block.
    read.update(_KERNEL * bool(attends), _WINDOW * bool(build_model(config.model).attentions()))


def _trace_optimizer(config: Config, watched: Any, read: set[str]) -> None:
    specs = build_model(config.model).specs()
    rule = build_optimizer(replace(config, optimizer=watched), specs)
    params = jax.tree.map(lambda spec: jax.ShapeDtypeStruct(spec.shape, jnp.float32), specs)
    jax.eval_shape(lambda params: rule.update(params, rule.init(params), params), params)


def _trace_objective(config: Config, watched: Any, read: set[str]) -> None:
    Blueprint(replace(config, train=watched))


_TRACES = {"model": _trace_model, "optimizer": _trace_optimizer, "train": _trace_objective}

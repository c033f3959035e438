"""Which weights a run trains: all, or those that `train.trainable` names. Under LoRA, a matrix trains two factors."""

import fnmatch
from typing import Any

import jax
import jax.numpy as jnp

from gptjax.config import Config, extensions
from gptjax.model.weights import Params, WeightSpec, by_name, nested
from gptjax.ops.low_rank import LowRank
from gptjax.system.errors import require
from gptjax.training.objective import OWN

LORA = "lora"  # The key of the factors, beside the model's weights. Those of NAME are `lora.NAME.a` and `lora.NAME.b`.


def lora_rank(config: Config) -> int:
    return extensions.setting(config.train, "lora_rank") or 0


def trained(config: Config, weights: Params) -> Params:
    """The part of a tree of weights, or of their specs, that trains."""
    if not extensions.setting(config.train, "trainable"):
        return {key: weights[key] for key in (LORA, OWN) if key in weights} if LORA in weights else weights
    named = _named(config, {key: part for key, part in weights.items() if key != LORA})
    factors = {LORA: weights[LORA]} if LORA in weights else {}
    return nested({name: named[name] for name in named.keys() - factors_of(weights).keys()}) | factors


def saved(config: Config, weights: Params) -> Params:
    """What a checkpoint holds of them: under LoRA, only what the base model cannot give back."""
    return trained(config, weights) | {key: weights[key] for key in {OWN} & {*weights}} if LORA in weights else weights


def replaced(weights: Params, part: Params) -> Params:
    """The whole tree, with the part's weights in their places."""
    return weights | {k: replaced(weights.get(k, {}), new) if isinstance(new, dict) else new for k, new in part.items()}


def with_factor_specs(config: Config, specs: Params) -> Params:
    """Under LoRA, with two factors for each of the model's matrices that is named, each split as its side of it is."""
    if not (rank := lora_rank(config)):
        return specs
    factors = {
        name: {
            "a": WeightSpec((*s.shape[:-1], rank), (*s.axes[:-1], None), s.role),
            "b": WeightSpec((*s.shape[:-2], rank, s.shape[-1]), (*s.axes[:-2], None, s.axes[-1]), s.role),
        }
        for name, s in _named(config, specs).items()
        if s.role == "matrix" and name.partition(".")[0] != OWN
    }
    require(factors, "train.trainable names no matrix for train.lora_rank. Add one such as blocks.*.kernel.")
    return specs | {LORA: nested(factors)}


def initial_factors(specs: Params, key: jax.Array) -> Params:
    """As peft draws them. With `b` at zero, the model starts as its base."""

    def draw(index: int, a: WeightSpec, b: WeightSpec) -> Params:
        a_IR = jax.random.uniform(jax.random.fold_in(key, index), a.shape, minval=-1) * a.shape[-2] ** -0.5
        return {"a": a_IR, "b": jnp.zeros(b.shape)}

    return nested({name: draw(index, *pair) for index, (name, pair) in enumerate(factors_of(specs).items())})


def factors_of(weights: Params) -> dict[str, tuple[Any, Any]]:
    """By the name of their matrix."""
    named = by_name(weights.get(LORA, {}))
    return {name[:-2]: (a, named[f"{name[:-2]}.b"]) for name, a in named.items() if name.endswith(".a")}


def adapted(config: Config, params: Params) -> Params:
    """The weights as the model takes them, with a `LowRank` in the place of each matrix that has factors."""
    if LORA not in params:
        return params
    params, factors = {key: part for key, part in params.items() if key != LORA}, factors_of(params)
    named, scale = by_name(params), extensions.setting(config.train, "lora_alpha") / lora_rank(config)
    return replaced(params, nested({name: LowRank(named[name], a, scale * b) for name, (a, b) in factors.items()}))


def _named(config: Config, weights: Params) -> dict[str, Any]:
    named, chosen = by_name(weights), set()
    for pattern in extensions.setting(config.train, "trainable") or ["*"]:
        matches = {name for name in named if fnmatch.fnmatchcase(name, pattern)}
        require(matches, f"train.trainable has {pattern!r}, which matches no weight. They are: {', '.join(named)}.")
        chosen |= matches
    return {name: weight for name, weight in named.items() if name in chosen}

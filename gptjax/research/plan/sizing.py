"""Proposes a shape with a given number of parameters, and writes it as a config file."""

import math
import re
from dataclasses import replace
from typing import Any

from gptjax.config import Config, ModelConfig
from gptjax.model import build_model, count_parameters
from gptjax.research.plan.costs import vocab_size
from gptjax.research.plan.plan import OPTIMAL_TOKENS_A_PARAMETER
from gptjax.system.console import quantity
from gptjax.system.errors import Error, require

_SUFFIXES = {"": 1, "k": 1e3, "m": 1e6, "b": 1e9, "g": 1e9, "t": 1e12}


def parse_count(text: str | float) -> int:
    match = re.fullmatch(r"(\d+\.?\d*(?:e\+?\d{1,2})?) ?([kmbgt]?)", re.sub("[,_]", "", str(text).strip().lower()))
    if not match or not 0 < float(match[1]) * _SUFFIXES[match[2]] < 1e15:
        raise Error(f"--parameters={text} should be a count such as 350M or 1.3B.")
    return round(float(match[1]) * _SUFFIXES[match[2]])


def _depth(width: int) -> float:
    """Layers for a width, through GPT-3's smallest and largest models: 12 at 768, and 96 at 12,288."""
    return 12 * (width / 768) ** 0.75


def _count(model: ModelConfig) -> int:
    return count_parameters(build_model(model).specs())


def propose(config: Config, target: int) -> tuple[dict[str, Any], int]:
    """Overrides of the config's shape and length, and the count that they give. Its other switches stay."""
    require(not config.train.init_from, "The model in train.init_from has its size already. Leave one out.")
    base = replace(config.model, vocab_size=vocab_size(config))
    require(base.architecture == "gpt", "Only the gpt architecture can be sized. Start from another config.")
    tables = base.vocabulary * (1 if base.tie_embeddings else 2) + base.context_length * (base.positions == "learned")
    widths = [*range(16, 256, 16), *range(256, 2048, 64), *range(2048, 2**19, 256)]
    widths = [d for d in widths if 24 * d * d + tables * d <= target] or widths[:1]  # Room for two layers.
    width = min(widths, key=lambda d: abs(math.log((12 * _depth(d) * d * d + tables * d) / target)))
    heads = width // (16 if width < 256 else 64 if width < 2048 else 128)
    group = math.gcd(base.num_heads // base.kv_heads, heads)
    usual = 8 * width // 3 if base.mlp == "swiglu" else 4 * width
    shape: dict[str, Any] = {"d_model": width, "num_heads": heads, "num_kv_heads": heads // group, "head_dim": None}

    # The count is linear in the layers and in the MLP's width, so three small models give it exactly.
    one = _count(replace(base, **shape, num_layers=1, d_ff=usual))
    layer = _count(replace(base, **shape, num_layers=2, d_ff=usual)) - one
    unit = _count(replace(base, **shape, num_layers=1, d_ff=usual + 1)) - one
    require(
        target >= 0.95 * one,
        f"With {base.vocabulary:,} tokens, the smallest model has {quantity(one)} parameters. "
        "Ask for more, or lower the vocabulary's size.",
    )
    layers = max(1, round((target - one) / layer) + 1)
    count, step = one + (layers - 1) * layer, 4 if width < 256 else 32 if width < 2048 else 128
    d_ff = max(step, round((usual + (target - count) / (layers * unit)) / step) * step)
    if abs(count / target - 1) < 0.01 and usual % step == 0:
        d_ff = usual
    count += (d_ff - usual) * layers * unit
    overrides = {f"model.{key}": value for key, value in {"num_layers": layers, **shape, "d_ff": d_ff}.items()}
    overrides["model.num_kv_heads"] = heads // group if group > 1 else None
    overrides["train.steps"] = min(math.ceil(OPTIMAL_TOKENS_A_PARAMETER * count / config.tokens_per_step), 2**31 - 1)
    return overrides, count


def config_file(base: str, overrides: dict[str, Any], count: int) -> str:
    """Users' text appears only inside `repr`, so it stays text."""
    lines = "".join(f"        {key!r}: {value!r},\n" for key, value in overrides.items())
    return (
        f'"""A model of {count:,} parameters, trained on {OPTIMAL_TOKENS_A_PARAMETER} tokens for each.\n\n'
        'The learning rate and the batch are those of the config that it starts from.\n"""\n\n'
        f"import gptjax\n\n\ndef get_config():\n    overrides = {{\n{lines}    }}\n"
        f"    return gptjax.load_config({base!r}, overrides)\n"
    )

"""How the functions of inference are compiled, and how their shapes are kept few."""

import functools
import inspect
from collections.abc import Callable
from typing import Any

import jax

from gptjax.model import Model
from gptjax.system.xla_options import CPU_INFERENCE


def on_cpu(model: Model, tuning: str) -> str | None:
    """Other platforms take no tuning."""
    return tuning if model.execution.platform == "cpu" else None


@functools.cache
def program(function: Callable[..., Any], tuning: str | None) -> Any:
    """`function` under `jit`. Its first argument is the model, and its `caches` are updated in place."""
    donated = [name for name in inspect.signature(function).parameters if name == "caches"]
    options = CPU_INFERENCE[tuning] if tuning else None
    return jax.jit(function, static_argnums=0, donate_argnames=donated, compiler_options=options)


def power_of_two(number: int) -> int:
    """The smallest that is at least `number`. Rounding shapes up to these keeps compilations few."""
    return 1 << max(0, number - 1).bit_length()

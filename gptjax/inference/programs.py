"""How the functions of inference are compiled, and how their shapes are kept few."""

import functools
import inspect
from collections.abc import Callable
from typing import Any

import jax

from gptjax.model import Model
from gptjax.ops import one_row

# The usual schedule first converts every int8 or bfloat16 matrix to float32, and so holds them all.
_LEAN = {"xla_cpu_scheduler_type": "CPU_SCHEDULER_TYPE_MEMORY_OPTIMIZED"}
_LIBRARY_FOR_PRODUCTS_ONLY = {"xla_cpu_experimental_ynn_fusion_type": "LIBRARY_FUSION_TYPE_INDIVIDUAL_DOT"}
CPU_TUNINGS: dict[str, dict[str, Any]] = {
    "one row": one_row.CPU_OPTIONS,
    "a few rows": one_row.CPU_OPTIONS | _LIBRARY_FOR_PRODUCTS_ONLY | _LEAN,
    "many rows": _LEAN,
}


def on_cpu(model: Model, tuning: str) -> str | None:
    """Other platforms take no tuning."""
    return tuning if model.execution.platform == "cpu" else None


@functools.cache
def program(function: Callable[..., Any], tuning: str | None) -> Any:
    """`function` under `jit`. Its first argument is the model, and its `caches` are updated in place."""
    donated = [name for name in inspect.signature(function).parameters if name == "caches"]
    options = CPU_TUNINGS[tuning] if tuning else None
    return jax.jit(function, static_argnums=0, donate_argnames=donated, compiler_options=options)


def power_of_two(number: int) -> int:
    """The smallest that is at least `number`. Rounding shapes up to these keeps compilations few."""
    return 1 << max(0, number - 1).bit_length()

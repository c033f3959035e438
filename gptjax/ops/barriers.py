"""Keeps XLA from undoing a choice, on the platforms where that choice pays. Elsewhere these compile to nothing."""

from collections.abc import Callable
from typing import Any

import jax


def cpu_barrier(arrays: Any) -> Any:
    return jax.lax.platform_dependent(arrays, cpu=jax.lax.optimization_barrier, default=lambda same: same)


def accelerator_barrier(arrays: Any) -> Any:
    return jax.lax.platform_dependent(arrays, cpu=lambda same: same, default=jax.lax.optimization_barrier)


def recomputed(function: Callable[..., jax.Array]) -> Callable[..., jax.Array]:
    """For cheap steps: the backward pass keeps only the inputs.

    Left alone, XLA sees the same work done twice and stores its results instead. That suits a CPU, while an
    accelerator computes far faster than it reads.
    """

    def backward(inputs: tuple, d_result: jax.Array) -> tuple:
        return jax.vjp(function, *accelerator_barrier(inputs))[1](d_result)

    wrapped = jax.custom_vjp(function)
    wrapped.defvjp(lambda *inputs: (function(*inputs), inputs), backward)
    return wrapped

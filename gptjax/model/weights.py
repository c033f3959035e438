"""How a weight is declared: once, with named axes and a role, which the rest of the package reads."""

import dataclasses
import math
from typing import Any, Literal, Self

import jax
import jax.numpy as jnp
from flax import linen as nn
from flax import struct

from gptjax.ops.sharding import Axes

Params = dict[str, Any]  # Nested dicts of arrays.
Role = Literal["embedding", "position", "matrix", "head", "bias", "norm"]


@dataclasses.dataclass(frozen=True)
class WeightSpec:
    shape: tuple[int, ...]
    axes: Axes
    role: Role

    @property
    def size(self) -> int:
        return math.prod(self.shape)


class Declared(struct.PyTreeNode, nn.meta.AxisMetadata):
    """A weight with its declaration, as `Module.init` returns it."""

    value: Any
    axes: Axes = struct.field(pytree_node=False)
    role: Role = struct.field(pytree_node=False)

    def unbox(self) -> Any:
        return self.value

    def replace_boxed(self, val: Any) -> Self:
        return self.replace(value=val)

    def add_axis(self, index: int, params: dict[Any, Any]) -> Self:
        return self.replace(axes=(*self.axes[:index], params["name"], *self.axes[index:]))

    def remove_axis(self, index: int, params: dict[Any, Any]) -> Self:
        return self.replace(axes=self.axes[:index] + self.axes[index + 1 :])


def weight(module: nn.Module, name: str, shape: tuple[int, ...], axes: Axes, role: Role, std: float = 0) -> Any:
    """Declares a float32 weight and returns it. Norms start at one, and the rest at zero plus `std` of noise."""
    if not module.is_initializing():
        return module.get_variable("params", name)

    def initial(key: jax.Array) -> Declared:
        if not std:
            return Declared(jnp.full(shape, role == "norm", jnp.float32), axes, role)
        return Declared(std * jax.random.normal(key, shape, jnp.float32), axes, role)

    return module.param(name, initial)


def specs_of(declared: Params) -> Params:
    return jax.tree.map(
        lambda box: WeightSpec(box.value.shape, box.axes, box.role),
        declared,
        is_leaf=lambda node: isinstance(node, Declared),
    )


def head_spec(specs: Params) -> WeightSpec:
    """The output projection's, which is the token embedding's if the two are tied."""
    return specs["head" if "head" in specs else "token_embedding"]


def count_parameters(specs: Params) -> int:
    return sum(spec.size for spec in jax.tree.leaves(specs))

"""How a weight is declared: once, with named axes and a role, which the rest of the package reads."""

import dataclasses
import math
import typing
from collections.abc import Callable
from typing import Any, Literal

import jax
import jax.numpy as jnp
from flax import linen as nn
from flax import struct
from flax.core import Scope
from flax.traverse_util import flatten_dict, unflatten_dict

from gptjax.config import ModelConfig
from gptjax.model.execution import Execution
from gptjax.ops import int8
from gptjax.ops.low_rank import LowRank
from gptjax.ops.sharding import Axes
from gptjax.system.errors import require, require_choice

Params = dict[str, Any]  # Nested dicts of arrays.
Role = Literal["embedding", "position", "ngram", "matrix", "head", "bias", "norm"]
WEIGHT_AXES = ("embed", "heads", "mlp", "vocab", None)


@dataclasses.dataclass(frozen=True)
class WeightSpec:
    shape: tuple[int, ...]
    axes: Axes
    role: Role

    @property
    def size(self) -> int:
        return math.prod(self.shape)


class Declared(struct.PyTreeNode):
    """A weight with its declaration, as `Module.init` returns it."""

    value: Any
    axes: Axes = struct.field(pytree_node=False)
    role: Role = struct.field(pytree_node=False)


class Weighted(nn.Module):
    """A module that declares its weights where it uses them."""

    config: ModelConfig
    execution: Execution = Execution()

    def weight(
        self, name: str, shape: tuple[int, ...], role: Role = "bias", axes: Axes | None = None, std: float | None = None
    ) -> jax.Array:
        """A float array. A `matrix` is inputs by outputs, and any axes before those make it a stack."""
        w = self.stored_weight(name, shape, role, axes, std)
        if isinstance(w, int8.Int8):
            return jnp.asarray(int8.matrices(w, tuple(shape)) if role == "matrix" else int8.rows(w))
        return w.merged() if isinstance(w, LowRank) else w

    def stored_weight(
        self, name: str, shape: tuple[int, ...], role: Role, axes: Axes | None = None, std: float | None = None
    ) -> Any:
        """The same, but it stays int8 in such a model, for `ops.linear` to use."""
        return self._declare(self._claim(name), name, shape, role, axes, std)

    def linear(
        self,
        name: str,
        x: jax.Array,
        width: int,
        axes: tuple[str | None, str | None],
        bias: bool = False,
        std: float | None = None,
        activation: Callable[[jax.Array], jax.Array] | None = None,
    ) -> jax.Array:
        """A projection of the last axis, in `x`'s type. The backward pass recomputes the `activation` after it."""
        scope, forms = self._claim(name).push(name), self.execution.forms
        w = self._declare(scope, "kernel", (x.shape[-1], width), "matrix", axes, std)
        y = w.project(forms.project, x) if isinstance(w, LowRank) else forms.project(x, w)
        b = self._declare(scope, "bias", (width,), "bias", axes[1:]) if bias else None
        if activation is None:
            return forms.add_bias(y, b)
        return forms.recomputed(lambda y, b: activation(forms.add_bias(y, b)))(y, b)  # The bias is added on the way.

    def norm(self, name: str, x: jax.Array, kind: str | None = None) -> jax.Array:
        """Over the last axis: the configured norm, or a `layernorm` or `rmsnorm`."""
        c, scope = self.config, self._claim(name).push(name)
        require_choice("The norm's kind", kind := kind or c.norm, ["layernorm", "rmsnorm"])
        scale = self._declare(scope, "scale", x.shape[-1:], "norm") if c.norm_scale else None
        bias = self._declare(scope, "bias", x.shape[-1:], "bias") if kind == "layernorm" and c.norm_bias else None
        return self.execution.forms.normalize(x, scale, bias, kind == "layernorm", c.norm_eps)

    @nn.nowrap
    def _claim(self, name: str) -> Scope:
        assert self.scope
        require(isinstance(name, str) and name and "." not in name, f"The name {name!r} must be text without a dot.")
        require(not self.scope.name_reserved(name), f"The name {name!r} is used twice. Give each use its own name.")
        return self.scope

    @nn.nowrap
    def _declare(self, scope: Scope, name: str, shape: Any, role: Role, axes: Any = None, std: Any = None) -> Any:
        dotted, shape = ".".join((*scope.path, name)), tuple(shape)
        if not self.is_initializing():
            w = scope.get_variable("params", name)
            same = isinstance(w, int8.Int8) or getattr(w, "shape", None) == shape
            require(same, f"Layer 0 declared no weight {dotted} of shape {shape}. Declare it so in every layer.")
            return w
        spec = _checked(dotted, WeightSpec(shape, (None,) * len(shape) if axes is None else tuple(axes), role))
        std = _usual_std(self.config, spec) if std is None else std

        def draw(key: jax.Array) -> Declared:
            w = std * jax.random.normal(key, shape, jnp.float32) if std else jnp.zeros(shape, jnp.float32)
            return Declared(w + 1 if role == "norm" else w, spec.axes, role)

        return scope.param(name, draw).value


def _usual_std(c: ModelConfig, spec: WeightSpec) -> float:
    if spec.role != "matrix":
        return 0 if spec.role in ("bias", "norm", "ngram") or (spec.role == "head" and c.zero_init) else c.init_std
    std = c.init_std * c.width_ratio**-0.5
    if spec.axes[-1] == "embed":  # It writes to the residual stream. GPT-2's rule keeps that independent of depth.
        std *= 0 if c.zero_init else (2 * c.num_layers) ** -0.5
    return std


def _checked(name: str, spec: WeightSpec) -> WeightSpec:
    shape, axes, role = spec.shape, spec.axes, spec.role
    require_choice(f"The weight {name}: role", role, typing.get_args(Role))
    for axis in axes:
        require(axis in WEIGHT_AXES, f"The weight {name} has the unknown axis {axis!r}. Choose from {WEIGHT_AXES}.")
    require(len(axes) == len(shape), f"The weight {name} has the shape {shape} but the axes {axes}. Name each axis.")
    fits = len(shape) == 2 if role in ("embedding", "ngram", "head") else role != "matrix" or len(shape) >= 2
    require(fits and spec.size > 0, f"The weight {name} cannot be a {role} of shape {shape}.")
    return spec


def map_declared(function: Callable[[Declared], Any], declared: Params) -> Params:
    return jax.tree.map(function, declared, is_leaf=lambda node: isinstance(node, Declared))


def specs_of(declared: Params) -> Params:
    return map_declared(lambda w: WeightSpec(w.value.shape, w.axes, w.role), declared)


def by_name(tree: Params) -> dict[str, Any]:
    """Each weight by its dotted name, in the order of the names."""
    return dict(sorted(flatten_dict(tree, sep=".").items(), key=lambda item: item[0].split(".")))


def nested(named: dict[str, Any]) -> Params:
    return unflatten_dict(named, sep=".")


def head_spec(specs: Params) -> WeightSpec:
    """The output projection's, which is the token embedding's if the two are tied."""
    return specs["head" if "head" in specs else "token_embedding"]


def count_parameters(specs: Params) -> int:
    return sum(spec.size for spec in jax.tree.leaves(specs))

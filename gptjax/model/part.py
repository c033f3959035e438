"""What any part of a block can do beside having weights: log, add a loss, drop out, and carry state along a text."""

import dataclasses
import itertools
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import linen as nn

from gptjax.model.weights import WEIGHT_AXES, Weighted
from gptjax.ops import sequence
from gptjax.ops.mask import Mask
from gptjax.ops.sharding import constrain
from gptjax.system.errors import require

FIGURES, LOSSES = "figures", "losses"  # The Flax collections in which they leave the model.
STATES, FIRST_STATES = "states", "first_states"  # What decoding keeps for a block, and for a part before the blocks.
LOOPS_NAMES = "step loss learning_rate grad_norm any_scored val_loss val_bpb tokens_per_second mfu".split()  # noqa: SIM905
LOOPS_NAMES += ["val_loss_by_source"]


@dataclasses.dataclass(frozen=True, eq=False)
class Place:
    """Where a block is at work. All its parts share one."""

    tokens_BT: jax.Array
    positions_BT: jax.Array
    mask: Mask
    keys_B: jax.Array | None = None  # Only in training.
    index: Any = 0  # None, before the blocks.
    states: dict[str, Any] | None = None  # Only in decoding: what each part kept of the text so far, by its name.
    names: set[tuple[str, str]] = dataclasses.field(default_factory=set, init=False)
    draws: Iterator[int] = dataclasses.field(default_factory=itertools.count, init=False)


class Part(Weighted, kw_only=True):
    """Runs `function(self, ...)`. Axis letters are in gpt.py."""

    function: Callable[..., Any]
    place: Place

    @nn.compact
    def __call__(self, *inputs: Any) -> Any:
        return self.function(self, *inputs)

    @property
    def index(self) -> Any:
        """The block's number, from 0. Under scan it is traced, so Python cannot branch on it."""
        return np.int32(self.place.index) if isinstance(self.place.index, int) else self.place.index

    @property
    def tokens_BT(self) -> jax.Array:
        return self.place.tokens_BT

    def log(self, name: str, scalar: Any) -> None:
        """Adds `name` to the metrics: a list with each layer's mean over the microbatches."""
        self._emit(FIGURES, name, scalar)

    def add_loss(self, name: str, scalar: Any) -> None:
        """Adds the layers' sum, averaged over the microbatches, to what is differentiated, and logs it as `name`."""
        self._emit(LOSSES, name, scalar)

    def shard(self, x: jax.Array, *axes: str | None) -> jax.Array:
        """Says how an activation is split over the devices: by `batch`, a weight's axis or None, for each axis."""
        known = len(axes) == x.ndim and {*axes} <= {"batch", *WEIGHT_AXES}
        require(known, f"The shape {x.shape} cannot have the axes {axes}. Give each 'batch' or one of {WEIGHT_AXES}.")
        return constrain(x, *axes)

    def recompute(self, function: Callable[..., jax.Array], *arrays: jax.Array) -> jax.Array:
        """`function(*arrays)`, for a cheap step that uses nothing else: the backward pass keeps only its inputs."""
        return self.execution.forms.recomputed(function)(*arrays)

    def random_keys(self) -> jax.Array | None:
        """A new key for each row, so that no draw depends on how the batch is split. Outside training, None."""
        return fold_in(self.place.keys_B, next(self.place.draws))

    def dropout(self, x: jax.Array) -> jax.Array:
        return dropout(x, self.config.dropout, self.random_keys())

    def history(self, name: str, x_BT: jax.Array, count: int) -> jax.Array:
        """`[B, T, count, ...]`: `x` at the `count` tokens up to each one, itself last, and 0 before its document."""
        self._require_tokens(name, x_BT)
        require(isinstance(count, int) and count > 0, f"The history {name!r} needs a count of 1 or more, not {count}.")
        before = self._kept(name, jnp.zeros((len(x_BT), count - 1, *x_BT.shape[2:]), x_BT.dtype))
        recent_BTN, after = sequence.history(before, x_BT, *self._progress())
        self._keep(name, after)
        return recent_BTN

    def scan(self, name: str, step: Callable[[Any, Any], tuple], initial_B: Any, xs_BT: Any) -> Any:
        """A recurrence: `step(state_B, x_B)` gives the next state and `y_B`. Each document starts from `initial_B`."""
        self._require_tokens(name, xs_BT)
        shapes = [jnp.shape(x) for x in jax.tree.leaves(initial_B)]
        rows = all(shape[:1] == self.tokens_BT.shape[:1] for shape in shapes)
        require(rows, f"The state {name!r} needs the batch's rows as its first axis, but has the shapes {shapes}.")
        ys_BT, after = sequence.recur(step, initial_B, self._kept(name, initial_B), xs_BT, *self._progress())
        self._keep(name, after)
        return ys_BT

    @nn.nowrap
    def _require_tokens(self, name: str, xs_BT: Any) -> None:
        for shape in map(jnp.shape, jax.tree.leaves(xs_BT)):
            require(shape[:2] == self.tokens_BT.shape, f"{name!r} needs batch x positions x ..., not {shape}.")

    @nn.nowrap
    def _progress(self) -> tuple[jax.Array, jax.Array]:
        """How many tokens of its document precede each token, and whether it is text rather than padding."""
        mask, shape = self.place.mask, self.tokens_BT.shape
        depths_BT = mask.depths(shape[1]) if self.place.states is None else self.place.positions_BT
        text_BT = True if mask.segments_BT is None else mask.segments_BT >= 0
        return jnp.broadcast_to(depths_BT, shape), jnp.broadcast_to(text_BT, shape)

    @nn.nowrap
    def _kept(self, name: str | None, otherwise: Any) -> Any:
        """What decoding kept under this name, or as the part's own."""
        self._name_once("state", key := self._dotted(name))
        return otherwise if self.place.states is None else self.place.states[key]

    @nn.nowrap
    def _keep(self, name: str | None, state: Any) -> None:
        if self.place.states is not None:
            self.place.states[self._dotted(name)] = state
        elif self.is_initializing():  # So that the model knows what decoding will keep.
            self._send(FIRST_STATES if self.place.index is None else STATES, self._dotted(name), state)

    @nn.nowrap
    def _emit(self, collection: str, name: str, scalar: Any) -> None:
        require(isinstance(name, str) and name, f"A figure's name must be text, not {name!r}.")
        require(name not in LOOPS_NAMES, f"The loop logs {name!r} already. Choose another name.")
        self._name_once("figure", name)
        scalar = jnp.asarray(scalar, jnp.float32)
        require(
            scalar.ndim == 0,
            f"{name!r} must be a scalar, not {scalar.shape}. Take its mean, or name each entry.",
        )
        self._send(collection, name, scalar)

    @nn.nowrap
    def _send(self, collection: str, name: str, value: Any) -> None:
        """To the model's caller, if that has asked for the collection."""
        if self.scope and self.is_mutable_collection(collection):
            self.scope.root.put_variable(collection, name, value)

    @nn.nowrap
    def _name_once(self, use: str, name: str) -> None:
        require((use, name) not in self.place.names, f"The {use} {name!r} is used twice. Give each its own name.")
        self.place.names.add((use, name))

    @nn.nowrap
    def _dotted(self, name: str | None) -> str:
        return ".".join(self.path if name is None else (*self.path, name))


def fold_in(keys_B: jax.Array | None, number: int | jax.Array) -> jax.Array | None:
    return None if keys_B is None else jax.vmap(jax.random.fold_in, (0, None))(keys_B, number)


def dropout(x_BTD: jax.Array, rate: float, keys_B: jax.Array | None) -> jax.Array:
    if keys_B is None or rate == 0:
        return x_BTD
    keep_BTD = jax.vmap(lambda key: jax.random.bernoulli(key, 1 - rate, x_BTD.shape[1:]))(keys_B)
    return jnp.where(keep_BTD, x_BTD / (1 - rate), 0)

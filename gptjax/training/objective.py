"""What a model is trained to do: predict each next token, unless an extension says otherwise."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from gptjax.config import Config, extensions
from gptjax.data import Batch
from gptjax.model import Layer, Model, Params
from gptjax.model.part import Place, fold_in
from gptjax.ops.cross_entropy import CHUNK_LOGITS, VOCAB_MULTIPLE, Head, chunked_cross_entropy
from gptjax.ops.mask import Mask
from gptjax.system.errors import require

OWN = "objective"  # The key of an objective's own weights, beside the model's.


@extensions.register("objective", "next_token")
@dataclasses.dataclass(frozen=True)
class Objective:
    """An extension overrides `examples`, `loss` or both. Validation takes its examples, with this class's loss."""

    config: Config
    platform: str = "cpu"

    def examples(self, batch: Batch, keys_B: jax.Array) -> Batch:
        """What the model reads and predicts, from a batch whose targets are the next tokens. Each row has a key."""
        return batch

    def loss(self, x_BTD: jax.Array, head: Head, batch: Batch) -> jax.Array:
        """Summed over the targets, each times its weight. `head.logits(x_BTD)` gives the logits."""
        require(isinstance(head, Head), "The loss takes a gptjax.Head, such as gptjax.Head(table_VD).")
        wanted: dict = {"the head's table": (head.table_VD.shape, (self.config.model.vocabulary, x_BTD.shape[-1]))}
        wanted |= {name: (getattr(batch, name).shape, x_BTD.shape[:2]) for name in ("targets_BT", "weights_BT")}
        for name, (shape, needed) in wanted.items():
            require(shape == needed, f"For activations of shape {x_BTD.shape}, {name} must be {needed}, not {shape}.")
        tuning = CHUNK_LOGITS[self.platform], VOCAB_MULTIPLE[self.platform]
        return chunked_cross_entropy(x_BTD, head, batch.targets_BT, batch.weights_BT, self.config.train.z_loss, *tuning)

    @functools.cached_property
    def layer(self) -> Layer:
        """In `loss`: a layer after the last, for weights and figures that are the objective's own."""
        return _lent(self)[0]

    def frozen(self, model: str, batch: Batch) -> tuple[jax.Array, Head]:
        """In `loss`: the final activations and the head of a second model, named as for `gptjax.load`."""
        return _lent(self)[1](model, batch)


def _lent(objective: Objective) -> tuple:
    require(hasattr(objective, "_gptjax_lent"), "Only `loss` can use self.layer and self.frozen, and only in training.")
    return vars(objective)["_gptjax_lent"]


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Frozen:
    """A model that an objective runs. It is part of the step's state, so its weights are sharded arguments."""

    model: Model = dataclasses.field(metadata={"static": True})
    params: Params

    def run(self, batch: Batch) -> tuple[jax.Array, Head]:
        return self.model.forward(self.params, batch.inputs_BT, segments_BT=batch.segments_BT)[:2]


def build_objective(config: Config, model: Model) -> Objective:
    objective = extensions.find("objective", config.train)(config, model.execution.platform)
    require(isinstance(objective, Objective), "It must be a subclass of gptjax.Objective.")
    return objective


def examples(config: Config, model: Model, batch: Batch, keys_B: jax.Array) -> Batch:
    with extensions.using("objective", config.train):
        made = build_objective(config, model).examples(batch, keys_B)
        require(isinstance(made, Batch), f"`examples` must return a gptjax.Batch, not {type(made).__name__}.")
    return made


def loss_layer(
    config: Config, model: Model, frozen: Callable[[str, Batch], Any], batch: Batch, keys_B: jax.Array
) -> Layer:
    """The objective's loss on this batch, as a layer that takes the final activations and the head."""

    def loss(layer: Layer, x_BTD: jax.Array, head: Head) -> jax.Array:
        with extensions.using("objective", config.train):
            objective = build_objective(config, model)
            vars(objective)["_gptjax_lent"] = layer, frozen  # Under a name that no subclass has.
            total = objective.loss(x_BTD, head, batch)
            shape = None if total is None else jnp.shape(total)
            require(
                shape == (),
                f"`loss` must return a sum over the targets, not {f'the shape {shape}' if shape else None}.",
            )
        return jnp.asarray(total, jnp.float32)

    L, positions_BT = config.model.num_layers, model.execution.positions(batch.inputs_BT.shape[1], batch.segments_BT)
    place = Place(batch.inputs_BT, positions_BT, Mask(batch.segments_BT), fold_in(keys_B, L + 1), L)
    return Layer(config.model, model.execution, function=loss, place=place)

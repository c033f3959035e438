"""What every model has: a config, a way of being computed, and its weights as a plain tree."""

import contextlib
import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
from flax import linen as nn

from gptjax.config import ModelConfig
from gptjax.model.weights import Params, specs_of


@dataclasses.dataclass(frozen=True)
class Execution:
    """How the model is computed. None of this changes its weights' names or shapes."""

    dtype: str = "float32"
    precision: str = "full"
    attention: str = "blocked"
    remat: str = "none"
    scan: bool = False
    attention_block: int | None = None
    platform: str = "cpu"  # Of the devices that it is compiled for.

    def precision_scope(self) -> contextlib.AbstractContextManager:
        """Trace under this. Left alone, TPUs and GPUs round the inputs of float32 products."""
        exact = self.dtype == "float32" and self.precision == "full"
        return jax.default_matmul_precision("highest" if exact else "default")


class Model(nn.Module):
    """A subclass has `GPT.__call__`'s arguments and results, and keeps its layers' weights under `blocks`."""

    config: ModelConfig
    execution: Execution = Execution()

    @nn.nowrap
    def forward(self, params: Params, tokens_BT: jax.Array, **options: Any) -> Any:
        """`__call__` as a pure function of the weights."""
        return self.apply({"params": params}, tokens_BT, **options)

    @nn.nowrap
    def initial_params(self, key: jax.Array) -> Params:
        return nn.meta.unbox(self._declare(key))

    @nn.nowrap
    def specs(self) -> Params:
        """A `WeightSpec` in the place of each weight. Nothing is allocated."""
        return specs_of(jax.eval_shape(lambda: self._declare(jax.random.key(0))))

    @nn.nowrap
    def declare_blocks(self, block: nn.Module, *inputs: Any) -> None:
        """While initializing: `num_layers` sets of the block's weights, stacked on a first axis L."""
        initial = jax.vmap(lambda key: block.init(key, *inputs)["params"])
        L = self.config.num_layers
        self.param("blocks", lambda key: nn.meta.add_axis(initial(jax.random.split(key, L)), 0, {"name": "layers"}))

    @nn.nowrap
    def layers(self) -> list[Params]:
        """One tree of weights a layer. Inference hands them over as such a list already."""
        blocks = nn.meta.unbox(self.get_variable("params", "blocks"))
        if isinstance(blocks, list):
            return blocks
        # Indexing would do too, but its gradient pads each layer's to the whole stack.
        leaves, structure = jax.tree.flatten(blocks)
        return [jax.tree.unflatten(structure, layer) for layer in zip(*map(jnp.unstack, leaves), strict=True)]

    @nn.nowrap
    def _declare(self, key: jax.Array) -> Params:
        return dict(self.init(key, jnp.zeros((1, 1), jnp.int32))["params"])

"""What every model has: its weights as a plain tree, and a stack of blocks that is scanned or unrolled."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from flax import linen as nn

from gptjax.config import extensions
from gptjax.config.model import layer_windows, window_period
from gptjax.model.execution import Execution
from gptjax.model.part import FIRST_STATES, STATES, Part, Place, fold_in
from gptjax.model.weights import Params, Weighted, map_declared, specs_of
from gptjax.ops.accelerators import is_attention_result
from gptjax.ops.cache import Cache
from gptjax.ops.cross_entropy import Head

# For each layer, its states by their names; or just the `Cache`, if its attention has the only one. One more entry
# follows if a part before the blocks has states.
Caches = list[Any]

_SAVED_BY_REMAT = {
    "matmuls": jax.checkpoint_policies.save_from_both_policies(
        jax.checkpoint_policies.dots_with_no_batch_dims_saveable, is_attention_result
    ),
    "full": jax.checkpoint_policies.nothing_saveable,
}


class Model(Weighted):
    """A subclass has `GPT.__call__`'s arguments and results, and runs its layers through `blocks`."""

    @nn.nowrap
    def forward(self, params: Params, tokens_BT: jax.Array, **options: Any) -> Any:
        """`__call__` as a pure function of the weights. `mutable` names the collections to return beside it."""
        return self.apply({"params": params}, tokens_BT, **options)

    @nn.nowrap
    def head_of(self, params: Params) -> Head:
        table_VD = params["head" if "head" in params else "token_embedding"]
        return Head(table_VD, params.get("head_bias"), self.config.logit_cap)

    @nn.nowrap
    def initial_params(self, key: jax.Array) -> Params:
        return map_declared(lambda w: w.value, self.init(key, jnp.zeros((1, 1), jnp.int32))["params"])

    @nn.nowrap
    def specs(self) -> Params:
        """A `WeightSpec` in the place of each weight. Nothing is allocated."""
        return specs_of(self._declarations()["params"])

    @nn.nowrap
    def attentions(self) -> int:
        """How many a block has."""
        return sum(isinstance(state, Cache) for state in self._declarations().get(STATES, {}).values())

    @nn.nowrap
    def empty_caches(self, rows: int, slots: int) -> Caches:
        """What decoding starts from, for texts of up to `slots` tokens."""

        def empty(state: Any, cache: Cache) -> Any:
            zeros = functools.partial(jax.tree.map, lambda x_L1: jnp.zeros((rows, *x_L1.shape[2:]), x_L1.dtype))
            return jax.tree.map(jnp.zeros_like, cache) if isinstance(state, Cache) else zeros(state)

        states, caches = self._declarations().get(STATES, {}), Cache.empty(self.config, rows, slots, self.execution)
        first = self._declarations().get(FIRST_STATES, {})
        first = jax.tree.map(lambda x_1: jnp.zeros((rows, *x_1.shape[1:]), x_1.dtype), first)
        layers = [{name: empty(state, cache) for name, state in states.items()} for cache in caches]
        return [*layers, first] if first else layers

    @nn.nowrap
    def _declarations(self) -> dict[str, Any]:
        parts = tuple(extensions.find(kind, self.config) for kind in ("block", "attention", "mlp"))
        return _declarations(self.clone(execution=Execution(self.execution.dtype)), parts)

    def before_blocks(self, name: str, function: Callable[[Part], Any], place: Place, caches: Caches | None) -> tuple:
        """The result of a part that the model has once, and the caches with its states."""
        caches = caches and [*caches[:-1], dict(caches[-1])]
        here = dataclasses.replace(place, index=None, states=caches[-1] if caches else None)
        return Part(self.config, self.execution, function=function, place=here, name=name)(), caches

    def declare_blocks(self, block: nn.Module, *inputs: Any) -> tuple:
        """While initializing: draws the block's weights for each layer. Returns its result and its collections."""
        keys = jax.random.split(self.make_rng("params"), self.config.num_layers)
        # Some operations, such as a ragged product, take a layer's axis only if all their operands have one.
        inputs_L = jax.tree.map(lambda x: jnp.broadcast_to(x, (len(keys), *x.shape)), inputs)
        found: Any = jax.vmap(block.init_with_output)(keys, *inputs_L)
        stacked = map_declared(lambda w: w.replace(axes=("layers", *w.axes)), found[1].pop("params", {}))
        self.put_variable("params", "blocks", stacked)
        return jax.tree.map(lambda y_L: y_L[0], found[0]), found[1]

    def layers(self) -> list[Params]:
        return unstack(self.get_variable("params", "blocks", {}), self.config.num_layers)

    def blocks(self, block: Callable[..., Part], x_BTD: jax.Array, place: Place, caches: Caches | None) -> tuple:
        """Runs `block(config, execution, place=...)` for each layer, with weights that are stored stacked.

        What a block puts in a Flax collection joins the model's, with the layers as a first axis.
        """
        assert self.scope
        c, mutable = self.config, self.scope.mutable or ()
        scan = self.execution.scan and caches is None and c.num_layers > len(window_period(c))
        execution = Execution(self.execution.dtype, attention="plain") if self.is_initializing() else self.execution

        def part(index: Any, window: int | None, states: dict | None = None) -> Part:
            mask, keys_B = dataclasses.replace(place.mask, window=window), fold_in(place.keys_B, index + 1)
            here = dataclasses.replace(place, mask=mask, keys_B=keys_B, index=index, states=states)
            return block(c, execution, place=here, parent=None)

        def run(x_BTD: jax.Array, params: Params, index: Any, window: int | None, states: dict | None = None) -> Any:
            def apply(x_BTD: jax.Array, params: Params) -> Any:
                return part(index, window, states).apply({"params": params}, x_BTD, mutable=mutable)

            if self.execution.remat != "none" and states is None:
                apply = jax.checkpoint(apply, policy=_SAVED_BY_REMAT[self.execution.remat], prevent_cse=not scan)
            return apply(x_BTD, params)

        outputs: Any
        if self.is_initializing():
            x_BTD, outputs = self.declare_blocks(part(0, None), x_BTD)
        elif scan:
            x_BTD, outputs = _scanned(run, x_BTD, self.get_variable("params", "blocks", {}), c)
        else:
            layers, each = self.layers(), []
            states = caches and [{"attention": s} if isinstance(s, Cache) else dict(s) for s in caches]
            for index, window in enumerate(layer_windows(c)):
                x_BTD, output = run(x_BTD, layers[index], index, window, states[index] if states else None)
                each.append(output)
            outputs = _stack(each, c)
            if caches and states:
                caches = [s["attention"] for s in states] if isinstance(caches[0], Cache) else states
        for collection in outputs.keys() - {"params"}:
            for name, values_L in outputs[collection].items():
                self.put_variable(collection, name, values_L)
        return x_BTD, caches


def unstack(blocks: Any, count: int) -> list[Params]:
    """One tree of weights a layer. Inference hands them over as such a list already."""
    if isinstance(blocks, list):
        return blocks
    # Indexing would do too, but its gradient pads each layer's to the whole stack.
    leaves, structure = jax.tree.flatten(blocks)
    pieces = [jnp.unstack(leaf) for leaf in leaves]
    return [jax.tree.unflatten(structure, [piece[index] for piece in pieces]) for index in range(count)]


def _scanned(run: Callable[..., tuple], x_BTD: jax.Array, blocks: Params, config: Any) -> tuple:
    """Scans over whole periods of the windows, since a kernel must know its own. The layers left over follow."""
    period = window_period(config)
    P, whole = len(period), config.num_layers // len(period) * len(period)

    def run_period(x_BTD: jax.Array, layers_P: Any, count: int = P) -> tuple:
        each = []
        for (params, index), window in zip(unstack(layers_P, count), period, strict=False):
            x_BTD, output = run(x_BTD, params, index, window)
            each.append(output)
        return x_BTD, _stack(each, config)

    layers_L = blocks, jnp.arange(config.num_layers)
    if P == 1:
        return jax.lax.scan(lambda x_BTD, layer: run(x_BTD, *layer, period[0]), x_BTD, layers_L)
    periods = jax.tree.map(lambda w: w[:whole].reshape(-1, P, *w.shape[1:]), layers_L)
    outputs: Any
    x_BTD, outputs = jax.lax.scan(run_period, x_BTD, periods)
    outputs = jax.tree.map(lambda y: y.reshape(whole, *y.shape[2:]), outputs)
    if whole < config.num_layers:
        x_BTD, rest = run_period(x_BTD, jax.tree.map(lambda w: w[whole:], layers_L), config.num_layers - whole)
        outputs = jax.tree.map(lambda *ys: jnp.concatenate(ys), outputs, rest)
    return x_BTD, outputs


def _stack(each: list[Any], config: Any) -> Any:
    if len(set(map(jax.tree.structure, each))) > 1:
        names = " or ".join(f"model.{kind}={name}" for kind, name in extensions.chosen("model", config).items())
        raise extensions.Blamed(f"The extension {names} logs in some layers only. Use the same names in every layer.")
    return jax.tree.map(lambda *ys: jnp.stack(ys), *each)


@functools.lru_cache(64)
def _declarations(model: Model, parts: tuple) -> dict[str, Any]:
    """The shapes of all that the model declares. `parts` tells apart the definitions that a name has had."""
    return jax.eval_shape(lambda: model.init(jax.random.key(0), jnp.zeros((1, 1), jnp.int32)))

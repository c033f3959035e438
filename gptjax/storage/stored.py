"""A model whose weights are read one at a time, wherever they are kept."""

import dataclasses
import functools
import gc
import operator
from collections.abc import Callable
from typing import Any, NamedTuple, Self

import jax
import numpy as np

from gptjax.config import Config, ModelConfig
from gptjax.config.measure import Measure
from gptjax.data import Tokenizer
from gptjax.model import Params, WeightSpec, build_model
from gptjax.model.weights import by_name, nested
from gptjax.ops import int8
from gptjax.ops.int8 import Int8
from gptjax.system import console
from gptjax.system.errors import require, require_choice

Weight = np.ndarray | Int8
# A weight is found by its dotted name, such as "mlp.up.kernel", and its layer: None outside the blocks.
Reader = Callable[[str, int | None], Weight]

QUANTIZERS = {"matrix": int8.quantize_matrix} | dict.fromkeys(("embedding", "ngram", "head"), int8.quantize_table)


def part_specs(config: ModelConfig, block: bool) -> dict[str, WeightSpec]:
    """The weights of one block, or of everything outside the blocks, by dotted name."""
    specs = build_model(config).specs()
    stacked = by_name(specs.pop("blocks"))
    return (
        {name: WeightSpec(s.shape[1:], s.axes[1:], s.role) for name, s in stacked.items()} if block else by_name(specs)
    )


class Lora(NamedTuple):
    """Of a run that trained with LoRA. Each part is read when it is asked for."""

    config: Config
    trained: Callable[[], Params]
    base: Callable[[], tuple[str | None, "StoredModel"]]  # With its name in transformers, if it has one.


@dataclasses.dataclass(frozen=True)
class AsFloat32:
    """A `Reader` over one that gives a file's own float type. What wants no float32 copy asks `raw` itself."""

    raw: Callable[[str, int | None], np.ndarray]

    def __call__(self, name: str, layer: int | None) -> np.ndarray:
        return self.raw(name, layer).astype(np.float32, copy=False)


@dataclasses.dataclass(frozen=True)
class StoredModel:
    config: ModelConfig
    tokenizer: Tokenizer
    read: Reader
    quantization: str | None = None
    start_id: int | None = None  # A token that the model expects before every text.
    restore: Callable[[Any], Params] | None = None  # A source's own way to `read_params`, if it has one.
    measure: Measure | None = None  # How the run that trained it validated.
    lora: Lora | None = None

    @property
    def parts(self) -> list[int | None]:
        return [None, *range(self.config.num_layers)]

    def specs(self, layer: int | None) -> dict[str, WeightSpec]:
        return self._specs[layer is not None]

    @functools.cached_property
    def _specs(self) -> list[dict[str, WeightSpec]]:
        return [part_specs(self.config, block) for block in (False, True)]

    def read_params(self, shardings: Any = None) -> Params:
        """The stacked float32 weights, on one device, or placed by `shardings` a piece at a time."""
        if self.restore:
            return self.restore(shardings)
        if self.quantization:
            console.warn("these weights were rounded to int8. The float32 original is a better start.")
        specs = build_model(self.config).specs()
        shardings = on_one_device(specs) if shardings is None else shardings

        def place(name: str, spec: WeightSpec, sharding: Any) -> jax.Array:
            def piece(index: Any) -> np.ndarray:
                if spec.axes[0] != "layers":
                    weight = self._read_float(name, None)
                    return weight[index].astype(np.float32, copy=weight[index].size < weight.size)
                stack = np.empty(sharding.shard_shape(spec.shape), np.float32)
                for at, layer in enumerate(range(spec.shape[0])[index[0]]):
                    stack[at] = self._read_float(name.removeprefix("blocks."), layer)[index[1:]]
                return stack

            return _settled(jax.make_array_from_callback(spec.shape, sharding, piece))

        # A weight is held twice on its way to the device, so the largest go while there is the most room.
        named, at = by_name(specs), by_name(shardings)
        placed = {name: place(name, named[name], at[name]) for name in sorted(named, key=lambda n: -named[n].size)}
        return jax.tree.map_with_path(
            lambda path, _: placed[jax.tree_util.keystr(path, simple=True, separator=".")], specs
        )

    def read_layers(self, dtype: str = "float32") -> Params:
        """The form for inference: on one device, with `blocks` as a list, and in `dtype` unless they are int8."""

        def placed(name: str, layer: int | None) -> Any:
            weight = self._read_raw(name, layer)
            if not isinstance(weight, Int8):
                weight = weight.astype(dtype, copy=False)
            elif jax.default_backend() == "cpu":
                weight = weight.in_slabs()
            return jax.device_put(weight)

        def part(layer: int | None) -> Params:
            return nested({name: _settled(placed(name, layer)) for name in self.specs(layer)})

        return {**part(None), "blocks": [part(layer) for layer in range(self.config.num_layers)]}

    def quantized(self, quantization: str | None) -> Self:
        """The same model, with each matrix rounded as it is read."""
        if quantization in (None, self.quantization):
            return self
        require_choice("quantize", str(quantization), ["int8"])

        def read(name: str, layer: int | None) -> Weight:
            weight, quantize = self._read_float(name, layer), QUANTIZERS.get(self.specs(layer)[name].role)
            if quantize is not int8.quantize_table or weight.dtype != "bfloat16":  # That widens a block at a time.
                weight = weight.astype(np.float32, copy=False)
            require(np.isfinite(weight).all(), f"{name} holds NaN or infinity. Use an earlier checkpoint.")
            return quantize(weight) if quantize else weight

        return dataclasses.replace(self, read=read, quantization=quantization, restore=None)

    def _read_raw(self, name: str, layer: int | None) -> Weight:
        return (self.read.raw if isinstance(self.read, AsFloat32) else self.read)(name, layer)

    def _read_float(self, name: str, layer: int | None) -> np.ndarray:
        weight = self._read_raw(name, layer)
        if not isinstance(weight, Int8):
            return weight
        spec = self.specs(layer)[name]
        return np.asarray(int8.matrices(weight, spec.shape) if spec.role == "matrix" else int8.rows(weight))


def _settled(weight: Any) -> Any:
    """Once it is on its device, and the host's copy is gone."""
    jax.block_until_ready(weight)
    gc.collect(0)  # JAX lets go of what it has copied only at a collection, or at its next call.
    return weight


def on_one_device(specs: Params | WeightSpec) -> Any:
    """Shardings for this host's first device. JAX's own constructor for them changes its name between versions."""
    sharding = jax.device_put(np.float32(0), jax.local_devices()[0]).sharding
    return jax.tree.map(lambda _: sharding, specs)


def read_from(params: Params, name: str, layer: int | None) -> Weight:
    """A `Reader` of weights in memory, whose blocks are stacked or in a list."""
    root: Any = params if layer is None else params["blocks"]
    if isinstance(root, list) and layer is not None:
        root, layer = root[layer], None
    weight = jax.tree.map(np.asarray, functools.reduce(operator.getitem, name.split("."), root))
    if isinstance(weight, Int8):
        return weight.whole()
    return weight if layer is None else weight[layer]  # A CPU device takes a view over without a copy.

"""A config's model and train step, laid out on a mesh of devices and compiled."""

import dataclasses
import functools
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import NamedSharding

from gptjax.config import Config, ModelConfig, build, resolve
from gptjax.data import Batch
from gptjax.model import Execution, Model, Params, build_model
from gptjax.model.weights import map_declared
from gptjax.ops import sharding
from gptjax.ops.attention import choose_kernel
from gptjax.run.blueprint import Blueprint
from gptjax.run.choosing import open_keys
from gptjax.run.layout import Devices, Layouts
from gptjax.run.mesh import make_mesh
from gptjax.run.schedule import Schedule
from gptjax.system import xla_options
from gptjax.system.errors import require
from gptjax.training.objective import OWN, Frozen
from gptjax.training.optimizers import build_optimizer
from gptjax.training.spikes import nothing_recent
from gptjax.training.step import State, evaluation_sums, seed_key, train_step
from gptjax.training.trainable import LORA, initial_factors, trained

UNROLLED_LAYERS = 24  # Beyond this, compiling every block takes longer than scanning costs.


class Trainer:
    """The compiled parts of a run, with no work directory and no loop.

    `config.model.vocab_size` must be set. `devices` may be ones that JAX can only compile for, and
    `segmented` says that batches will carry document boundaries, and `whole` that they hold whole examples.
    """

    def __init__(
        self, config: Any, devices: Sequence[Any] | None = None, segmented: bool = False, whole: bool = False
    ) -> None:
        self.config = config = resolve(build(Config, config))
        keys = ", ".join(open_keys(config))
        require(not keys, f"A Trainer has no data from which to choose {keys}. Give numbers, and no train.epochs.")
        self.devices = devices = list(devices or jax.devices())
        train, platform = config.train, devices[0].platform
        self._segmented, self._whole = segmented, whole
        self._compiling: Future[jax.stages.Compiled] | None = None

        self.blueprint = blueprint = Blueprint(config, segmented)
        self.specs, self.parameters = blueprint.specs, blueprint.parameters
        self.flops_per_token = blueprint.flops_per_token
        self.layouts = Layouts(blueprint, Devices.of(devices))
        self.mesh = make_mesh(self.layouts.chosen.mesh, devices)
        shards = self.mesh.shape["data"] * self.mesh.shape["fsdp"]
        self.microbatch_size = self.layouts.chosen.microbatch_size
        self.pass_size = self.microbatch_size * shards
        self.passes = train.batch_size // self.pass_size

        self.model, self.kernel_obstacle = self._build(config.model, train.remat)
        self.optimizer = build_optimizer(config, blueprint.trained)
        self.schedule = Schedule(config.optimizer, train.steps)

        self._replicated = self._sharding((), ())
        self._by_row = self._sharding(("batch",), (shards,))
        self.abstract_state = self._describe_state()
        self.shardings: State = jax.tree.map(lambda array: array.sharding, self.abstract_state)
        self._jit = functools.partial(jax.jit, compiler_options=xla_options.for_training(platform, train.deterministic))
        self._score = self._jit(functools.partial(evaluation_sums, config, self.model), out_shardings=self._replicated)

    def initial_state(self, params: Params | None = None) -> State:
        """Step 0, from the seed or from `params`, which it consumes. Each device makes only its own part."""
        start = jax.jit(self._start, out_shardings=self.shardings._replace(frozen=None), donate_argnums=1)
        with jax.set_mesh(self.mesh):
            state = start(np.uint32(self.config.seed), params)
        return self.with_frozen(state)

    def with_frozen(self, state: State) -> State:
        """Reads the models that the objective runs, each device its own part."""
        if not self.shardings.frozen:
            return state
        sources, places = self.blueprint.frozen, self.shardings.frozen.items()
        return state._replace(
            frozen={name: Frozen(at.model, sources[name].read_params(at.params)) for name, at in places}
        )

    def follow(self, schedule: Schedule) -> None:
        """Before the first use of `step`."""
        self.schedule, self._compiling = schedule, None

    @functools.cached_property
    def step(self) -> jax.stages.Compiled:
        """`step(state, put(batch)) -> (state, metrics)`. It consumes the state that it is given."""
        return self._compiling.result() if self._compiling else self.lower().compile()

    def compile_ahead(self) -> None:
        """Compiles `step` in the background. Hosts may have to compile in the same order, so only a lone one does."""
        if jax.process_count() == 1:
            pool = ThreadPoolExecutor(1)
            self._compiling = pool.submit(self.lower().compile)
            pool.shutdown(wait=False)

    def lower(self) -> jax.stages.Lowered:
        pure = functools.partial(
            train_step, self.config, self.model, self.optimizer, self.passes, schedule=self.schedule
        )
        return self._lower(self._jit(pure, out_shardings=(self.shardings, self._replicated), donate_argnums=0))

    def lower_beside(self, function: Callable[[State, Batch], Any]) -> jax.stages.Lowered:
        """A function of the step's arguments that leaves them as they are. Every host gets its whole result."""
        return self._lower(self._jit(function, out_shardings=self._replicated))

    def local_rows(self, batch_size: int) -> np.ndarray:
        """The rows of a batch that this host's devices hold."""
        parts = self._by_row.addressable_devices_indices_map((batch_size,)).values()
        return np.unique(np.concatenate([np.arange(batch_size)[part] for part in parts if part]))

    def put(self, batch: Batch, batch_size: int | None = None) -> Batch:
        """Moves this host's `local_rows` of a batch to its devices."""
        rows = batch_size or self.config.train.batch_size
        return jax.tree.map(
            lambda x: jax.make_array_from_process_local_data(self._by_row, x, (rows, *x.shape[1:])), batch
        )

    def evaluate(self, params: Params, batches: Iterable[Batch], token_bytes: np.ndarray) -> tuple[float, float]:
        """The loss in nats a token and in bits a byte, over this host's rows of batches of `pass_size`."""
        nats, tokens, text_bytes = self.evaluation_sums(params, batches, token_bytes).tolist()
        return float(nats / max(tokens, 1)), float(nats / np.log(2) / max(text_bytes, 1))

    def evaluation_sums(self, params: Params, batches: Iterable[Batch], token_bytes: np.ndarray) -> np.ndarray:
        """The nats, the tokens and the bytes that `evaluate` divides."""
        with jax.set_mesh(self.mesh):
            sums = [
                self._score(params, self.put(batch, self.pass_size), index * self.pass_size, token_bytes)
                for index, batch in enumerate(batches)
            ]
        return np.array(jax.device_get(sums), np.float64).sum(axis=0)

    def _lower(self, jitted: Any) -> jax.stages.Lowered:
        shape = (self.config.train.batch_size, self.config.sequence_length)
        ids, weights = (jax.ShapeDtypeStruct(shape, t, sharding=self._by_row) for t in (jnp.int32, jnp.float32))
        batch: Any = (ids, ids, weights, ids if self._segmented else None)
        with jax.set_mesh(self.mesh):
            return jitted.lower(self.abstract_state, Batch(*batch))

    def _build(self, model: ModelConfig, remat: str) -> tuple[Model, str | None]:
        """The model as these devices should compute it, and why its attention is not their own, if it isn't."""
        train, platform = self.config.train, self.devices[0].platform
        shape = self.config.sequence_length, model.head_width, self._segmented
        kernel, obstacle = choose_kernel(train.attention_kernel, self.devices[0], train.dtype, *shape)
        scan = train.scan_layers
        if scan is None:
            large = model.num_layers > UNROLLED_LAYERS or (platform == "tpu" and self.mesh.shape["fsdp"] > 1)
            scan = large or remat != "none"
        execution = Execution(train.dtype, train.precision, kernel, remat, scan, train.attention_block, platform)
        return build_model(model, dataclasses.replace(execution, whole=self._whole)), obstacle

    def _start(self, seed: Any, params: Params | None) -> State:
        key = seed_key(seed, 0)
        params = params or self.model.initial_params(key)
        if OWN in self.specs and OWN not in params:
            declared = self.blueprint.declare_objective(jax.random.fold_in(key, 1))
            params = params | {OWN: map_declared(lambda w: w.value, declared)}
        if LORA in self.specs and LORA not in params:
            params = params | {LORA: initial_factors(self.specs, jax.random.fold_in(key, 2))}
        step, moments = jnp.zeros((), jnp.int32), self.optimizer.init(trained(self.config, params))
        return State(step, seed, params, moments, recent=nothing_recent(self.config.train))

    def _abstract(self, specs: Params) -> Params:
        return jax.tree.map(
            lambda s: jax.ShapeDtypeStruct(s.shape, jnp.float32, sharding=self._sharding(s.axes, s.shape)), specs
        )

    def _sharding(self, axes: sharding.Axes, shape: tuple[int, ...]) -> NamedSharding:
        return NamedSharding(self.mesh, sharding.partition(axes, shape, self.mesh))

    def _describe_state(self) -> State:
        """Shapes, types and shardings. Whatever the optimizer keeps for a weight is split as the weight is."""
        params = self._abstract(self.specs)
        weights = dict(jax.tree.leaves_with_path(params))

        def placed(path: tuple, array: Any) -> Any:
            like = next((weights[path[i:]] for i in range(len(path)) if path[i:] in weights), None)
            at = like.sharding if like is not None and like.shape == array.shape else self._replicated
            return jax.ShapeDtypeStruct(array.shape, array.dtype, sharding=at)

        step: Any = jax.ShapeDtypeStruct((), jnp.int32)
        seed: Any = jax.ShapeDtypeStruct((), jnp.uint32)
        moments = jax.eval_shape(self.optimizer.init, trained(self.config, params))
        others = {name: self._build(stored.config, "none")[0] for name, stored in self.blueprint.frozen.items()}
        frozen = {name: Frozen(model, self._abstract(model.specs())) for name, model in others.items()}
        state = State(step, seed, params, moments, recent=jax.eval_shape(lambda: nothing_recent(self.config.train)))
        return jax.tree.map_with_path(placed, state)._replace(frozen=frozen or None)

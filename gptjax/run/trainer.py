"""A config's model and train step, laid out on a mesh of devices and compiled."""

import functools
from collections.abc import Iterable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import NamedSharding

from gptjax.config import Config, build, resolve
from gptjax.data import Batch
from gptjax.model import Execution, Params, build_model, count_parameters
from gptjax.model.flops import flops_per_token
from gptjax.ops import sharding
from gptjax.ops.attention import choose_kernel
from gptjax.run.layout import Devices, Layouts
from gptjax.run.mesh import make_mesh
from gptjax.system import gpu_compiler
from gptjax.training.optimizers import build_optimizer
from gptjax.training.step import State, evaluation_sums, seed_key, train_step

UNROLLED_LAYERS = 24  # Beyond this, compiling every block takes longer than scanning costs.


class Trainer:
    """The compiled parts of a run, with no files and no loop.

    `config.model.vocab_size` must be set. `devices` may be ones that JAX can only compile for, and
    `segmented` says that batches will carry document boundaries.
    """

    def __init__(self, config: Any, devices: Sequence[Any] | None = None, segmented: bool = False) -> None:
        self.config = config = resolve(build(Config, config))
        self.devices = devices = list(devices or jax.devices())
        train, platform = config.train, devices[0].platform
        self._segmented = segmented
        self._compiling: Future[jax.stages.Compiled] | None = None

        self.specs = build_model(config.model).specs()
        self.parameters = count_parameters(self.specs)
        self.flops_per_token = flops_per_token(config.model, self.specs, config.sequence_length)
        self.layouts = Layouts(config, self.specs, Devices.of(devices))
        self.mesh = make_mesh(self.layouts.chosen.mesh, devices)
        shards = self.mesh.shape["data"] * self.mesh.shape["fsdp"]
        self.microbatch_size = self.layouts.chosen.microbatch_size
        self.pass_size = self.microbatch_size * shards
        self.passes = train.batch_size // self.pass_size

        kernel, self.kernel_obstacle = choose_kernel(
            train.attention_kernel,
            devices[0],
            train.dtype,
            config.sequence_length,
            config.model.head_width,
            segmented,
        )
        scan = train.scan_layers
        if scan is None:
            large = config.model.num_layers > UNROLLED_LAYERS or (platform == "tpu" and self.mesh.shape["fsdp"] > 1)
            scan = large or train.remat != "none"
        execution = Execution(train.dtype, train.precision, kernel, train.remat, scan, train.attention_block, platform)
        self.model = build_model(config.model, execution)
        self.optimizer = build_optimizer(config, self.specs)

        self._replicated = self._sharding((), ())
        self._by_row = self._sharding(("batch",), (shards,))
        self.abstract_state = self._describe_state()
        self.shardings: State = jax.tree.map(lambda array: array.sharding, self.abstract_state)
        self._jit = functools.partial(jax.jit, compiler_options=_compiler_options(platform, train.deterministic))
        self._score = self._jit(functools.partial(evaluation_sums, config, self.model), out_shardings=self._replicated)

    def initial_state(self, params: Params | None = None) -> State:
        """Step 0, from the seed or from `params`, which it consumes. Each device makes only its own part."""
        start = jax.jit(self._start, out_shardings=self.shardings, donate_argnums=1)
        with jax.set_mesh(self.mesh):
            return start(np.uint32(self.config.seed), params)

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
        shape = (self.config.train.batch_size, self.config.sequence_length)
        ids, weights = (jax.ShapeDtypeStruct(shape, t, sharding=self._by_row) for t in (jnp.int32, jnp.float32))
        batch: Any = (ids, ids, weights, ids if self._segmented else None)
        pure = functools.partial(train_step, self.config, self.model, self.optimizer, self.passes)
        jitted = self._jit(pure, out_shardings=(self.shardings, self._replicated), donate_argnums=0)
        with jax.set_mesh(self.mesh):
            return jitted.lower(self.abstract_state, Batch(*batch))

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
        with jax.set_mesh(self.mesh):
            sums = [
                self._score(params, self.put(batch, self.pass_size), index * self.pass_size, token_bytes)
                for index, batch in enumerate(batches)
            ]
        nats, tokens, text_bytes = np.array(jax.device_get(sums), np.float64).sum(axis=0).tolist()
        return float(nats / max(tokens, 1)), float(nats / np.log(2) / max(text_bytes, 1))

    def _start(self, seed: Any, params: Params | None) -> State:
        params = params or self.model.initial_params(seed_key(seed, 0))
        return State(jnp.zeros((), jnp.int32), seed, params, self.optimizer.init(params))

    def _sharding(self, axes: sharding.Axes, shape: tuple[int, ...]) -> NamedSharding:
        return NamedSharding(self.mesh, sharding.partition(axes, shape, self.mesh))

    def _describe_state(self) -> State:
        """Shapes, types and shardings. Whatever the optimizer keeps for a weight is split as the weight is."""
        params = jax.tree.map(
            lambda s: jax.ShapeDtypeStruct(s.shape, jnp.float32, sharding=self._sharding(s.axes, s.shape)),
            self.specs,
        )

        weights = dict(jax.tree.leaves_with_path(params))

        def placed(path: tuple, array: Any) -> Any:
            like = next((weights[path[i:]] for i in range(len(path)) if path[i:] in weights), None)
            at = like.sharding if like is not None and like.shape == array.shape else self._replicated
            return jax.ShapeDtypeStruct(array.shape, array.dtype, sharding=at)

        step: Any = jax.ShapeDtypeStruct((), jnp.int32)
        seed: Any = jax.ShapeDtypeStruct((), jnp.uint32)
        return jax.tree.map_with_path(placed, State(step, seed, params, jax.eval_shape(self.optimizer.init, params)))


def _compiler_options(platform: str, deterministic: bool) -> dict[str, Any]:
    if platform == "cpu":  # The default order keeps more arrays alive at once, and is a tenth slower.
        return {"xla_cpu_scheduler_type": "CPU_SCHEDULER_TYPE_MEMORY_OPTIMIZED"}
    if platform != "gpu":
        return {}
    return gpu_compiler.missing_flags() | ({"xla_gpu_deterministic_ops": True} if deterministic else {})

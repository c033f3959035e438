"""Checks that the fast paths, sharding and resuming are right on this hardware, and finds its fastest settings."""

import dataclasses
import functools
import json
import tempfile
import time
import uuid
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from etils import epath

from gptjax.config import Config, DataConfig, MeshConfig, ModelConfig, TrainConfig, build, load_config, resolve
from gptjax.data import Batch
from gptjax.model import Execution
from gptjax.ops.attention import KERNELS, choose_kernel, plain_attention
from gptjax.ops.cross_entropy import Head, chunked_cross_entropy, plain_cross_entropy
from gptjax.ops.mask import Mask
from gptjax.research.check.tuning import random_batch, tune
from gptjax.run.choosing import with_numbers
from gptjax.run.preflight import require_layout
from gptjax.run.source import with_source_model
from gptjax.run.start import run
from gptjax.run.trainer import Trainer
from gptjax.storage.run.workdir import Workdir
from gptjax.system import console, hosts
from gptjax.system.errors import Error
from gptjax.system.files import PathLike, as_path

# The largest error, as a share of the largest value. Bfloat16 keeps 8 bits, and errors add up over a few steps.
TOLERANCES = {"float32": 1e-4, "bfloat16": 3e-2}
_SMALL = ModelConfig(num_layers=2, d_model=128, num_heads=2, context_length=128, vocab_size=256, dropout=0.1)


@dataclasses.dataclass(frozen=True)
class Check:
    name: str
    ok: bool
    detail: str
    seconds: float


def check(workdir: PathLike | None = None, config: Any = None) -> Iterator[Check]:
    """Yields each check as it ends. Every host of a pod must call it, with a `workdir` that all can see.

    `config` is the one to time: by default `gpt2` on an accelerator, and a small model on a CPU.
    """
    hosts.connect()
    timed = _default_config() if config is None else _sized(build(Config, config))
    if workdir is None and jax.process_count() > 1:
        raise Error("Many hosts need a folder that they all can see. Give --workdir, such as a gs:// path.")
    checks: dict[str, Callable[[], tuple[bool, str]]] = {
        "true float32": _true_float32,
        **{f"attention, {dtype}": functools.partial(_attention, dtype) for dtype in TOLERANCES},
        **{f"cross-entropy, {dtype}": functools.partial(_cross_entropy, dtype) for dtype in TOLERANCES},
        "sharded step": _sharded_step,
        "save and resume": lambda: _resume(as_path(workdir or tempfile.gettempdir())),
        "speed": lambda: (True, tune(timed)),
    }
    for name, function in checks.items():
        start = time.monotonic()
        try:
            ok, detail = function()
        except (Error, OSError, jax.errors.JaxRuntimeError) as error:
            ok, detail = False, str(error).split("\n")[0]
        yield Check(name, hosts.highest(not ok) == [0], detail, round(time.monotonic() - start, 1))


def _sized(config: Config) -> Config:
    """In the shape that it would train in. What `train` would refuse is refused before the first check."""
    config = with_numbers(*with_source_model(config), jax.device_count())
    vocab_size = config.model.vocab_size or config.data.vocab_size
    require_layout(resolve(replace(config, train=replace(config.train, microbatch_size=None))), vocab_size)
    return replace(config, model=replace(config.model, vocab_size=vocab_size))


def _default_config() -> Config:
    if jax.default_backend() != "cpu":
        return build(Config, load_config("gpt2"))
    model = replace(_SMALL, context_length=512, dropout=0.0)
    return Config(model=model, train=TrainConfig(batch_size=2 * jax.device_count()))


def _error(found: Any, expected: Any) -> float:
    """The worst error in any array, as a share of that array's largest value. NaN if there is one."""
    pairs = zip(*(jax.tree.leaves(jax.device_get(tree)) for tree in (found, expected)), strict=True)
    return float(np.max([np.abs(np.float64(a) - np.float64(b)).max() / np.abs(np.float64(b)).max() for a, b in pairs]))


def _normal(seed: int, shape: tuple[int, ...], dtype: str) -> jax.Array:
    return jnp.asarray(np.random.default_rng(seed).standard_normal(shape, np.float32), dtype)


def _against_twin(fast: Callable, plain: Callable, inputs: tuple, dtype: str) -> float:
    """Compares values and gradients with those of the plain form in true float32."""

    def run_form(form: Callable, dtype: str, inputs: tuple) -> tuple:
        with Execution(dtype).precision_scope():
            value, pull_back = jax.vjp(form, *inputs)
            return value, pull_back(_normal(9, value.shape, "bfloat16").astype(value.dtype))

    exact = jax.tree.map(lambda x: x.astype(jnp.float32), inputs)
    run_jitted = jax.jit(run_form, static_argnums=(0, 1))
    return _error(run_jitted(fast, dtype, inputs), run_jitted(plain, "float32", exact))


def _true_float32() -> tuple[bool, str]:
    a, b = (_normal(seed, (512, 512), "float32") for seed in (0, 1))
    with Execution().precision_scope():
        error = _error(a @ b, np.asarray(a, np.float64) @ np.asarray(b, np.float64))
    return error < 1e-5, f"a product is within {error:.1e} of float64"


def _attention(dtype: str) -> tuple[bool, str]:
    T, E = 512 if jax.default_backend() == "cpu" else 1024, 64
    kernels, errors = set(), []
    documents = Mask(jnp.tile(jnp.arange(T) // 200, (2, 1)))
    for kv_heads, mask in ((4, Mask()), (2, documents), (4, Mask(window=150))):
        kernel, _ = choose_kernel("auto", jax.local_devices()[0], dtype, T, E, mask.segments_BT is not None)
        inputs = tuple(_normal(seed, (2, T, heads, E), dtype) for seed, heads in enumerate((4, kv_heads, kv_heads)))
        fast, plain = (functools.partial(form, mask=mask) for form in (KERNELS[kernel], plain_attention))
        kernels.add(kernel)
        errors.append(_against_twin(fast, plain, inputs, dtype))
    error = float(np.max(errors))
    return error < TOLERANCES[dtype], f"{' and '.join(sorted(kernels))} is within {error:.1e} of the plain form"


def _cross_entropy(dtype: str) -> tuple[bool, str]:
    V, batch = 1000, random_batch(2, 256, 1000)
    inputs = (
        _normal(0, (2, 256, 64), dtype),
        Head(_normal(1, (V, 64), "float32") / 8, _normal(2, (V,), "float32"), 15.0),
    )
    targets: dict[str, Any] = {"targets_BT": batch.targets_BT, "weights_BT": batch.weights_BT, "z_loss": 0.01}
    fast = functools.partial(chunked_cross_entropy, **targets, chunk_logits=200 * V, vocab_multiple=128)
    error = _against_twin(fast, functools.partial(plain_cross_entropy, **targets), inputs, dtype)
    return error < TOLERANCES[dtype], f"chunked is within {error:.1e} of the plain form"


def _sharded_step() -> tuple[bool, str]:
    """Every axis that the devices allow, with microbatches and a scan, against one device and none of those."""
    devices = jax.device_count()
    tensor = 2 if devices % 2 == 0 else 1
    fsdp = 2 if devices % 4 == 0 else 1
    whole = Config(model=_SMALL, train=TrainConfig(batch_size=2 * devices // tensor, scan_layers=False))
    train = replace(whole.train, microbatch_size=1, scan_layers=True, remat="full")
    split = Trainer(replace(whole, train=train, mesh=MeshConfig(fsdp=fsdp, tensor=tensor)))
    batch = random_batch(whole.train.batch_size, _SMALL.context_length, _SMALL.vocabulary)

    def history(trainer: Trainer, rows: Any) -> list[Any]:
        state, steps = trainer.initial_state(), []
        local: Batch = jax.tree.map(lambda x: x[rows], batch)
        for _ in range(3):
            state, metrics = trainer.step(state, trainer.put(local))
            steps.append([float(metrics["loss"]), float(metrics["grad_norm"])])
        return steps

    alone = history(Trainer(whole, jax.local_devices()[:1]), slice(None))
    error = _error(history(split, split.local_rows(whole.train.batch_size)), alone)
    mesh = "x".join(map(str, split.mesh.shape.values()))
    return error < TOLERANCES["float32"], f"a {mesh} mesh with microbatches is within {error:.1e} of one device"


def _resume(parent: epath.Path) -> tuple[bool, str]:
    folder = parent / hosts.on_first(lambda: f"gptjax-check-{uuid.uuid4().hex[:8]}")
    train = TrainConfig(steps=4, batch_size=jax.device_count(), log_every=1, eval_tokens=1024, final_eval_tokens=1024)
    # An accelerator gets its own attention kernel, and rows long enough for that to add up several blocks.
    length, dtype = (_SMALL.context_length, "float32") if jax.default_backend() == "cpu" else (1024, "bfloat16")
    config = Config(
        model=replace(_SMALL, context_length=length),
        data=DataConfig(source="python_stdlib", tokenizer="byte", max_tokens=200_000, val_fraction=0.2),
        train=replace(train, deterministic=True, dtype=dtype),
    )
    unbroken, resumed = Workdir(folder / "unbroken"), Workdir(folder / "resumed")

    def losses(workdir: Workdir) -> list[float]:
        return [json.loads(line)["loss"] for line in workdir.metrics_path.read_text().splitlines()]

    try:
        with console.muted():
            run(config, unbroken)
            run(replace(config, train=replace(config.train, stop_after=2)), resumed)
            run(config, Workdir(resumed.path))
        same = hosts.on_first(lambda: losses(unbroken) == losses(resumed))
    finally:
        hosts.on_first(lambda: folder.rmtree() if folder.exists() else None)
    return same, f"a run resumed in {parent} {'equals' if same else 'differs from'} an unbroken one, bit for bit"

"""Compiles GPT-2's prefill and decoding loop for an H100 that is not there, as a part of check_cuda.py.

A GPU's host reads the predicate of each conditional, and of each trip of a loop whose length the compiler does not
know. The programs must have neither, and must leave the weights and the cache where they lie.
"""

import math

import jax
import jax.numpy as jnp

import gptjax
from gptjax.config import ModelConfig, build
from gptjax.inference.decoding import CACHED_TOKENS, LONGEST_BURST, Decoder
from gptjax.inference.sampling import Sampler
from gptjax.model import Execution, build_model
from gptjax.ops.int8 import Int8
from gptjax.research.plan import counts, hlo

LAYERS = 2  # Each of GPT-2's 12 compiles to the same kernels.
MOST_BYTES = 1.15  # That a token moves, over those of the weights and the cache.
CASES = {  # The type, whether the matrices are int8, the rows, and the sampler.
    "float32, top-k and top-p": ("float32", False, 1, Sampler.create(0.8, 40, 0.9, 0)),
    "bfloat16, 8 rows": ("bfloat16", False, 8, Sampler.create(1, None, None, 0)),
    "int8, greedy": ("bfloat16", True, 1, Sampler.create(0, None, None, 0)),
}


def weight_shapes(model, int8, device):
    """As `gptjax.load` lays the weights out."""

    def array(shape, dtype="float32"):
        return jax.ShapeDtypeStruct(shape, jnp.dtype(dtype), sharding=jax.sharding.SingleDeviceSharding(device))

    def weight(spec, shape):
        if int8 and spec.role == "matrix":
            return Int8(array(shape[::-1], "int8"), array(shape[1:]))
        if int8 and spec.role in ("embedding", "head"):
            return Int8(array(shape, "int8"), array(shape[:1]), array(shape[1:]), array(shape[1:]))
        return array(shape, "float32" if int8 else model.execution.dtype)

    specs = model.specs()
    layer = jax.tree.map(lambda spec: weight(spec, spec.shape[1:]), specs.pop("blocks"))
    return jax.tree.map(lambda spec: weight(spec, spec.shape), specs) | {"blocks": [layer] * model.config.num_layers}


def instructions(computation):
    for instruction in computation.instructions:
        yield instruction
        for called in instruction.called:
            yield from instructions(called)


def host_waits(compiled):
    """The instructions at which the host waits for the device."""
    return [
        instruction
        for instruction in instructions(hlo.parse(compiled.as_text()))
        if instruction.opcode in ("conditional", "infeed", "outfeed", "send", "recv")
        or (instruction.opcode == "while" and "known_trip_count" not in instruction.attributes)
    ]


def decoding_checks(devices) -> dict[str, bool]:
    shape = gptjax.load_config("gpt2", {"model.num_layers": LAYERS, "model.vocab_size": 50_257}).model
    config, conditions = build(ModelConfig, shape), {}
    for name, (dtype, int8, rows, sampler) in CASES.items():
        model = build_model(config, Execution(dtype, platform="gpu"))
        params = weight_shapes(model, int8, devices[0])
        prefill, burst = Decoder(model, params, [[0]] * rows, 100).trace(sampler)
        if rows > 1:
            conditions[f"{name}: a prefill never waits for the host"] = not host_waits(prefill.lower().compile())
        compiled = burst.lower().compile()
        on_device, memory = not host_waits(compiled), compiled.memory_analysis()
        moved = sum(kernel.bytes for kernel in counts.kernels(compiled.as_text())) if on_device else math.inf
        slots = min(config.context_length, CACHED_TOKENS // rows)
        cache = 2 * LAYERS * rows * slots * config.d_model * jnp.dtype(dtype).itemsize
        weights = sum(weight.size * weight.dtype.itemsize for weight in jax.tree.leaves(params))
        conditions |= {
            f"{name}: a burst never waits for the host": on_device,
            f"{name}: the cache is updated in place": memory.alias_size_in_bytes == cache,
            f"{name}: a token reads the weights and the cache about once": (
                0.9 < moved / LONGEST_BURST / (weights + cache) < MOST_BYTES
            ),
        }
    return conditions

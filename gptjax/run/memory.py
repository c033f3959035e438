"""The memory that a train step takes on each device: an estimate from the shapes alone, and the compiler's account."""

import collections
import functools
import math
from types import SimpleNamespace
from typing import Any

import jax

from gptjax.config import Config, ModelConfig, extensions
from gptjax.config.model import layer_windows
from gptjax.data import Batch
from gptjax.model import WeightSpec
from gptjax.model.weights import head_spec
from gptjax.ops import sharding
from gptjax.ops.accelerators import splash_block
from gptjax.ops.attention import blocked_scores
from gptjax.ops.cross_entropy import CHUNK_LOGITS, chunk_length
from gptjax.run.blueprint import Blueprint
from gptjax.training.trainable import saved

ERROR = 0.15  # experiments/check_tpu.py and check_cuda.py hold the estimate to the compilers' figures by this share.
_TPU_LANES = 128  # A TPU pads an array's last axis to a multiple of this.
_BATCHES_ALIVE = 5  # The step's, the next, and those that the loader has ready or is making.
# These three are fitted to the compilers' figures.
_GAPS = 1.15  # Between the arrays that are kept. A step with cuDNN's attention has next to none.
_ACCUMULATING = {"cpu": 2.5, "tpu": 2.5, "gpu": 2}  # The microbatches' sum, one's gradient, and copies in transit.
_GATHERED_LAYERS = 3  # With fsdp: the layer at work, the next one, and a gradient before it is scattered.


def estimate_memory(
    blueprint: Blueprint, platform: str, kernel: str, mesh: tuple[int, int, int], microbatch: int, remat: str
) -> dict[str, int]:
    """Bytes on one device, by their use."""
    config, specs, attentions = blueprint.config, blueprint.specs, blueprint.model.attentions()
    model, (data, fsdp, tensor) = config.model, mesh
    width = 2 if config.train.dtype == "bfloat16" else 4
    accumulates = microbatch * data * fsdp < config.train.batch_size
    blocks, head = specs["blocks"], head_spec(specs)
    weights, trained, frozen = (
        4 * _elements(s, fsdp, tensor) for s in (specs, blueprint.trained, blueprint.frozen_specs)
    )

    copies = _GATHERED_LAYERS * width * _elements(blocks, 1, tensor) // model.num_layers * (fsdp > 1)
    if width == 2 or platform == "cpu":  # In bfloat16; or taken out of their stacks, since a CPU does not scan.
        copies += width * (weights + frozen * (width == 2)) // 4

    kept, whole = _values_a_token(config, attentions, platform, kernel, tensor, remat)
    each_value = width * microbatch * config.sequence_length
    stored = (
        each_value * model.num_layers * kept * blueprint.goes_back_through_blocks * (1 if kernel == "cudnn" else _GAPS)
    )
    at_work = each_value * whole * (1 if remat == "none" else 2)  # A layer's gradients, and any recomputed values.
    rows = microbatch * chunk_length(microbatch, config.sequence_length, model.vocabulary, CHUNK_LOGITS[platform])
    logits = 4 * rows * _elements(head, 1, tensor) // head.shape[1] + 4 * _elements(head, 1, tensor)
    if platform == "gpu":  # There it takes the logits' place.
        at_work = max(0, at_work - logits)
    matrices = 4 * _elements(
        [spec for spec in jax.tree.leaves(blueprint.trained) if spec.role == "matrix"], fsdp, tensor
    )
    moments = 2 * trained - matrices * (config.optimizer.name == "muon")
    return {
        "weights": weights,
        "frozen_models": frozen,
        "optimizer": moments,
        "gradients": int(trained * (_ACCUMULATING[platform] if accumulates else 1)),
        "weight_copies": copies,
        "activations": int(
            stored + at_work + each_value * bool(attentions) * _kernel_values_a_token(config, kernel, tensor)
        ),
        "logits": logits,
        # A CPU's arrays are saved in place, so training must go on in new ones.
        "checkpoint_copy": (4 * _elements(saved(config, specs), fsdp, tensor) + moments) * (platform == "cpu"),
    }


def batch_memory(config: Config, mesh: tuple[int, int, int]) -> int:
    """Bytes of a device's rows. They matter only in a batch of absurd size."""
    return _BATCHES_ALIVE * len(Batch._fields) * 4 * config.tokens_per_step // (mesh[0] * mesh[1])


@functools.lru_cache(16)  # A search for a layout asks many times, and a long sequence has many blocks.
def scored_keys(model: ModelConfig, length: int, block: int | None) -> float:
    """How many keys the blocked kernel scores for a query, over all the layers."""
    windows = collections.Counter(layer_windows(model))
    return sum(layers * blocked_scores(length, window, block) for window, layers in windows.items())


def compiled_memory(step: jax.stages.Compiled) -> int:
    """Bytes on one device. The state is donated, so the outputs share its memory with the arguments."""
    used: Any = step.memory_analysis()
    return used.argument_size_in_bytes + used.output_size_in_bytes - used.alias_size_in_bytes + used.temp_size_in_bytes


def _elements(specs: Any, fsdp: int, tensor: int) -> int:
    """How many of these weights a device holds."""
    mesh = SimpleNamespace(shape={"data": 1, "fsdp": fsdp, "tensor": tensor}, manual_axes=())

    def share(spec: WeightSpec) -> int:
        splits = [sharding.parts(axis, size, mesh) for axis, size in zip(spec.axes, spec.shape, strict=True)]
        return spec.size // math.prod(splits)

    return sum(map(share, jax.tree.leaves(specs)))


def _values_a_token(
    config: Config, attentions: int, platform: str, kernel: str, tensor: int, remat: str
) -> tuple[int, int]:
    """What each layer keeps for the backward pass, and what it would keep without remat."""
    c, T = config.model, config.sequence_length
    D, F, H, K, E = c.d_model, c.mlp_width // tensor, c.num_heads // tensor, c.kv_heads // tensor, c.head_width
    padded = E + -E % _TPU_LANES if platform == "tpu" else E
    kernel = kernel if c.attention == "causal" else "plain"
    blocked = scored_keys(c, T, config.train.attention_block) / c.num_layers
    attention_weights = {"plain": H * T, "blocked": int(H * blocked)}.get(kernel, 0)
    gated = c.mlp == "swiglu"
    joined = H * E * (kernel != "cudnn")  # The other kernels take the heads' axis first.
    # A norm's input and output; queries, keys, values and their result, by head and joined.
    attention = 2 * D + 2 * (H + K) * padded + joined + (H + K) * E * c.qk_norm + attention_weights
    everything = attentions * attention + 2 * D + (2 + 2 * gated) * F
    everything += D * bool(extensions.setting(c, "convolution"))
    matmuls = attentions * (D + 2 * (H + K) * E) + D + (1 + gated) * F
    kept = {"none": everything, "matmuls": matmuls, "full": D}[remat]
    return kept, everything


def _kernel_values_a_token(config: Config, kernel: str, tensor: int) -> int:
    """What grows with the sequence's length even in a fused kernel. The layers share it."""
    model, T = config.model, config.sequence_length
    if model.attention != "causal":
        return 0
    if kernel == "splash":  # Each block of keys gives the queries a gradient of its own.
        return (T // splash_block(T, config.train.attention_block) - 1) * model.num_heads // tensor * model.head_width
    if kernel == "cudnn" and config.data.document_masks:  # A T by T mask, and under an older JAX its gradient.
        return T * (1 + (jax.__version_info__ < (0, 11, 1)))
    return 0

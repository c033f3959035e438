"""The vendors' attention kernels: splash on TPUs and cuDNN on GPUs, and what each cannot take."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from gptjax.ops.mask import CAUSAL, Mask
from gptjax.ops.sharding import is_split, partition

SPLASH_BLOCK = 1024
RESULT_NAME = "attention"  # Marks what a kernel's backward pass needs of its forward one, for `is_attention_result`.
_SPLASH_TILE = 512  # The keys of a block that are scored at once. It bounds the fast memory that a block takes.
_LANES = 128


def splash_obstacle(device: Any, length: int) -> str | None:
    if device.platform != "tpu":
        return "splash attention needs a TPU"
    if length % _LANES:
        return f"splash attention needs a sequence length that is a multiple of {_LANES}"
    return None


def splash_block(length: int, most: int | None) -> int:
    """The largest that divides the length."""
    return max(n for n in range(_LANES, max(most or SPLASH_BLOCK, _LANES) + 1, _LANES) if length % n == 0)


def splash_attention(
    q: jax.Array,
    k: jax.Array,
    v: jax.Array,
    mask: Mask = CAUSAL,
    block: int | None = None,
    interpret: bool = False,
) -> jax.Array:
    """With `interpret`, the kernel's own code runs on any device, slowly."""
    from jax.experimental.pallas.ops.tpu import splash_attention as splash

    def on_device(q: jax.Array, k: jax.Array, v: jax.Array, mask: Mask) -> jax.Array:
        _, T, H, E = q.shape
        size = splash_block(T, block)
        tile = splash_block(size, _SPLASH_TILE)
        sizes = splash.BlockSizes(size, size, tile, size, size, tile, use_fused_bwd_kernel=True)
        band = splash.LocalMask((T, T), (mask.window - 1, 0), 0) if mask.window else splash.CausalMask((T, T))
        kernel = splash.make_splash_mha_single_device(
            splash.MultiHeadMask([band] * H),
            block_sizes=sizes,
            residual_checkpoint_name=RESULT_NAME,
            interpret=interpret,
        )
        segments = None if mask.segments_BT is None else splash.SegmentIds(mask.segments_BT, mask.segments_BT)
        q, k, v = (x.swapaxes(1, 2) for x in (q * E**-0.5, k, v))
        return jax.vmap(kernel)(q, k, v, segments).swapaxes(1, 2)

    return _per_device(on_device, q, k, v, mask)


def cudnn_obstacle(device: Any, dtype: str, length: int, head_dim: int, segmented: bool) -> str | None:
    capability = str(getattr(device, "compute_capability", ""))  # "9.0" from Nvidia, "gfx942" from AMD
    if device.platform != "gpu" or not capability.replace(".", "").isdigit() or float(capability) < 8:
        return "cuDNN attention needs an Nvidia GPU of the Ampere generation or later"
    if dtype != "bfloat16":
        return "cuDNN attention needs train.dtype=bfloat16"
    if head_dim > 128 or head_dim % 8:
        return "cuDNN attention needs a head width that is a multiple of 8, up to 128"
    if segmented and length % 2:
        return "cuDNN attention needs an even sequence length to mask documents"
    return None


def cudnn_attention(
    q: jax.Array, k: jax.Array, v: jax.Array, mask: Mask = CAUSAL, block: int | None = None
) -> jax.Array:
    def on_device(q: jax.Array, k: jax.Array, v: jax.Array, mask: Mask) -> jax.Array:
        attend = functools.partial(jax.nn.dot_product_attention, q, k, v, is_causal=True, implementation="cudnn")
        if mask.segments_BT is None:
            return attend(local_window_size=(mask.window - 1, 0) if mask.window else None)
        # cuDNN takes a window or an array, and some of its versions refuse both at once.
        whole = slice(0, q.shape[1])
        return attend(mask=jnp.expand_dims(mask.between(whole, whole) if mask.window else mask.together(), 1))

    return _per_device(on_device, q, k, v, mask)


def is_attention_result(primitive: Any, *_: Any, **parameters: Any) -> bool:
    """A remat policy under which no attention kernel runs its forward pass again."""
    if primitive.name == "name":
        return parameters["name"] == RESULT_NAME
    return primitive.name == "dot_product_attention_fwd_wrapper"  # JAX's cuDNN call gives its results no name.


def _per_device(kernel: Callable[..., jax.Array], q: jax.Array, k: jax.Array, v: jax.Array, mask: Mask) -> jax.Array:
    """The partitioner cannot see inside a kernel, so each device is handed its own rows and heads."""
    mesh = jax.sharding.get_abstract_mesh()
    if not is_split(mesh):
        return kernel(q, k, v, mask)
    heads = partition(("batch", None, "heads", None), k.shape, mesh)
    rows = partition(("batch", None), k.shape[:2], mesh)
    axes = set(mesh.axis_names) - set(mesh.manual_axes)
    split = jax.shard_map(kernel, in_specs=(*[heads] * 3, rows), out_specs=heads, axis_names=axes, check_vma=False)
    return split(q, k, v, mask)

"""The product of two int8 matrices, by the VNNI instructions of a CPU that has them.

Those multiply unsigned bytes by signed ones. XLA has that product, but JAX widens operands of two types to int32
before XLA sees them. So it is a primitive of our own.
"""

from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend.core import Primitive
from jax.extend.mlir import ir
from jax.extend.mlir.dialects import stablehlo
from jax.interpreters import mlir

_CPU = Path("/proc/cpuinfo")
# Without the instructions, XLA multiplies mixed bytes one at a time. JAX 0.10.0 fails to compile their product.
HAS_VNNI = jax.__version_info__ >= (0, 10, 2) and _CPU.exists() and "avx512_vnni" in _CPU.read_text()


def plain_product(x_NI: jax.Array, w_OI: Any) -> jax.Array:
    return jnp.einsum("ni,oi->no", x_NI, w_OI, preferred_element_type=jnp.int32)


@jax.custom_batching.sequential_vmap
def vnni_product(x_NI: jax.Array, w_OI: Any) -> jax.Array:
    """The very same numbers. `x` is raised by 128, and a row of zeros, raised too, tells what that added."""
    raised_NI = jax.lax.bitcast_convert_type(jnp.pad(x_NI, ((0, 1), (0, 0))), jnp.uint8) ^ 128
    y_NO = _MIXED.bind(raised_NI, w_OI)
    return y_NO[:-1] - y_NO[-1]


def _lower(context: Any, x_NI: Any, w_OI: Any) -> list:
    result = ir.RankedTensorType.get(context.avals_out[0].shape, ir.IntegerType.get_signless(32))
    return [stablehlo.dot_general(result, x_NI, w_OI, stablehlo.DotDimensionNumbers.get([], [], [1], [1]))]


_MIXED = Primitive("unsigned_times_signed")
_MIXED.def_impl(plain_product)
_MIXED.def_abstract_eval(lambda x_NI, w_OI: x_NI.update(shape=(x_NI.shape[0], w_OI.shape[0]), dtype=jnp.dtype("int32")))
mlir.register_lowering(_MIXED, _lower)

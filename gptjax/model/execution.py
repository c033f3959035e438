"""How a model is computed. None of this changes its weights' names or shapes."""

import contextlib
import dataclasses

import jax

from gptjax.ops import forms
from gptjax.ops.mask import Mask


@dataclasses.dataclass(frozen=True)
class Execution:
    dtype: str = "float32"
    precision: str = "full"
    attention: str = "blocked"
    remat: str = "none"
    scan: bool = False
    attention_block: int | None = None
    platform: str = "cpu"  # Of the devices that it is compiled for.
    plain: bool = False  # Without the gradients that are written by hand, which `jax.jvp` cannot take.
    whole: bool = False  # Rows hold whole examples. Under masks, each one's positions count from its own start.

    @property
    def forms(self) -> forms.Forms:
        return forms.PLAIN if self.plain else forms.FAST

    def positions(self, length: int, segments_BT: jax.Array | None) -> jax.Array:
        """`[B or 1, T]`, for rows that come without their own."""
        return Mask(segments_BT if self.whole else None).depths(length)

    def precision_scope(self) -> contextlib.AbstractContextManager:
        """Trace under this. Left alone, TPUs and GPUs round the inputs of float32 products."""
        exact = self.dtype == "float32" and self.precision == "full"
        return jax.default_matmul_precision("highest" if exact else "default")

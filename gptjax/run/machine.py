"""How fast the devices are: these by measurement, and others by their makers' figures."""

import contextlib
import time
from dataclasses import dataclass, field

import jax
import jax.numpy as jnp
import numpy as np

from gptjax.model import Execution
from gptjax.system import hosts
from gptjax.system.errors import Error, require
from gptjax.system.files import cache_dir, read_json, write_json
from gptjax.system.hardware import CHIPS, Chip, chip_of, parse_hardware

ASSUMED_MFU = 0.4
_SAME_RATE = 1.3  # Two measurements that lie within this factor differ by noise.


@dataclass(frozen=True)
class Machine:
    """This one, or the `hardware` that `plan` is told of, at the share `mfu` of its peak."""

    hardware: str | None = None
    mfu: float | None = None
    _measured: dict[str, float] = field(default_factory=dict, init=False, repr=False, compare=False)

    def __post_init__(self) -> None:
        valid = self.mfu is None or 1e-6 <= self.mfu <= 1
        require(valid, f"--mfu={self.mfu} should be a share from 1e-6 to 1, such as 0.4.")

    @property
    def chip(self) -> Chip | None:
        """None, if its maker's figures are unknown."""
        return CHIPS[parse_hardware(self.hardware)[0]] if self.hardware else chip_of(jax.devices()[0])

    @property
    def devices(self) -> int:
        return parse_hardware(self.hardware)[1] if self.hardware else jax.device_count()

    @property
    def platform(self) -> str:
        return self.chip.platform if self.chip else jax.default_backend()

    def peak(self, dtype: str, precision: str) -> float:
        """The FLOP/s of all its devices."""
        if self.chip:
            return self.chip.peak(dtype, precision) * self.devices
        if (name := f"{self.platform}-{dtype}-{precision}") not in self._measured:
            rate = matmul_rate(dtype, precision)
            self._measured[name] = hosts.on_first(lambda: _steady(rate, name))
        sharing = self.platform == "cpu"  # A host's CPU devices share its cores.
        return self._measured[name] * (1 if sharing else self.devices)


def matmul_rate(dtype: str = "float32", precision: str = "full") -> float:
    """One device's FLOP/s on a large product: the best of a few tries, which other work disturbs least."""
    n = 1024 if jax.default_backend() == "cpu" else 8192
    x, product, seconds = jax.device_put(np.ones((n, n), jnp.dtype(dtype))), jax.jit(jnp.dot), []
    with Execution(dtype, precision).precision_scope():
        for _ in range(40):
            start = time.perf_counter()
            product(x, x).block_until_ready()
            seconds.append(time.perf_counter() - start)
    return 2 * n**3 / min(seconds)


def _steady(rate: float, name: str) -> float:
    """The earlier rate, while the machine is about as fast, so that noise does not make `plan` and `train` disagree."""
    path = cache_dir() / "rates" / f"{name}.json"
    with contextlib.suppress(Error, OSError, KeyError, TypeError):
        if 1 / _SAME_RATE < (earlier := read_json(path)["flops"]) / rate < _SAME_RATE:
            return earlier
    with contextlib.suppress(OSError):
        write_json(path, {"flops": rate})
    return rate

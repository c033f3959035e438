"""What accelerators can do and hold, and TPU devices to compile for on a machine that has none."""

import dataclasses
import importlib.util
import itertools
import math
import os
import re
from typing import Any

from gptjax.system.errors import Error, did_you_mean, require
from gptjax.system.runtime import has_tpu, stop_storing_programs

GIB = 2**30
_GPU_SHARE = 0.75  # Of a GPU's memory, JAX takes this much unless XLA_PYTHON_CLIENT_MEM_FRACTION says more.


@dataclasses.dataclass(frozen=True)
class Chip:
    platform: str
    device_kind: str  # A pattern for JAX's name of it.
    memory: int  # The bytes that a program can use.
    bfloat16: float  # Peak FLOP/s of dense products,
    fast: float  # of float32 products whose inputs are rounded,
    float32: float  # and of true float32 ones.

    def peak(self, dtype: str, precision: str) -> float:
        return self.bfloat16 if dtype == "bfloat16" else self.fast if precision == "fast" else self.float32


def _tpu(device_kind: str, gibibytes: float, bfloat16: float) -> Chip:
    # A TPU makes a true float32 product of six bfloat16 passes (the docs of jax.lax.Precision).
    return Chip("tpu", device_kind, int(gibibytes * GIB), bfloat16, bfloat16, bfloat16 / 6)


CHIPS = {
    # FLOP/s: JAX's table in jax/_src/pallas/mosaic/tpu_info.py. Memory: the limit that the TPU compiler names
    # when a program is too large, which is a little under the chip's 32, 16, 96 and 32 GiB.
    "v4": _tpu("TPU v4$", 30.75, 275e12),
    "v5e": _tpu("TPU v5( lite|e)", 15.75, 197e12),
    "v5p": _tpu("TPU v5p?$", 95.74, 459e12),
    "v6e": _tpu("TPU v6( lite|e)", 31.24, 920e12),
    # The SXM parts, from Nvidia's datasheets as tabulated at glennklockwood.com/garden/processors/A100 and /h100.
    # Nvidia's "GB" is taken as 10^9 bytes, which errs on the safe side.
    "a100": Chip("gpu", "NVIDIA A100-SXM4-80GB", int(80e9 * _GPU_SHARE), 312e12, 156e12, 19.5e12),
    "a100-40gb": Chip("gpu", "NVIDIA A100-SXM4-40GB", int(40e9 * _GPU_SHARE), 312e12, 156e12, 19.5e12),
    "h100": Chip("gpu", "NVIDIA H100 80GB HBM3", int(80e9 * _GPU_SHARE), 989.4e12, 494.7e12, 66.9e12),
    "h200": Chip("gpu", "NVIDIA H200$", int(141e9 * _GPU_SHARE), 989.4e12, 494.7e12, 66.9e12),
}
_TWO_CORES = ("v4", "v5p")  # Google's names for these slices count cores, two to a chip.
_LARGEST_SLICE = {"v4": 4096, "v5e": 256, "v5p": 8960, "v6e": 256}


def chip_of(device: Any) -> Chip | None:
    return next((chip for chip in CHIPS.values() if re.match(chip.device_kind, device.device_kind)), None)


def parse_hardware(name: str) -> tuple[str, int]:
    """The chip's name and count: `v5e-8` is ("v5e", 8), `v4-8` is ("v4", 4), and `h100` is ("h100", 1)."""
    text = name.strip().lower().replace("v5litepod", "v5e")
    match = re.fullmatch(rf"({'|'.join(CHIPS)})(?:[-x]([1-9]\d{{0,5}}))?", text)
    if not match:
        raise Error(
            f"--hardware={name} is unknown.{did_you_mean(text.partition('-')[0], CHIPS)} Give a chip and a count, "
            f"such as v5e-8, v5p-128 or h100-8. The chips are: {', '.join(CHIPS)}."
        )
    chip, count = match[1], int(match[2] or (8 if match[1] in _TWO_CORES else 1))
    if chip not in _LARGEST_SLICE:
        return chip, count
    cores = 2 if chip in _TWO_CORES else 1
    if count % cores or not _topology(chip, count // cores):
        sizes = [n * cores for n in range(1, _LARGEST_SLICE[chip] + 1) if (n <= 64 or n % 64 == 0)]
        near = sorted((n for n in sizes if _topology(chip, n // cores)), key=lambda n: abs(math.log(n / count)))
        raise Error(f"There is no {name} slice. The nearest are {chip}-{near[0]} and {chip}-{near[1]}.")
    return chip, count // cores


def _topology(chip: str, chips: int) -> tuple[int, ...] | None:
    """The slice's shape, as near to a square or a cube as the chip allows, or None if it has none of this size."""
    if chips > _LARGEST_SLICE[chip]:
        return None
    if chip not in _TWO_CORES:
        side = 2 ** (chips.bit_length() - 1 >> 1)
        return (side, chips // side) if chips.bit_count() == 1 and chips != 2 else None
    if chips % 64:
        return {4: (2, 2, 1), 8: (2, 2, 2), 16: (2, 2, 4), 32: (2, 4, 4)}.get(chips)
    sides = itertools.combinations_with_replacement(range(4, 32, 4), 2)
    return min((tuple(sorted((a, b, chips // (a * b)))) for a, b in sides if chips % (4 * a * b) == 0), key=max)


def tpu_devices(name: str) -> list[Any]:
    """The devices of a slice such as `v5e-8`, for `Trainer` to compile for. They can run nothing.

    It sets JAX up for the rest of the process: no more programs are cached, and without a TPU, libtpu's environment
    variables are set.
    """
    chip, chips = parse_hardware(name)
    require(chip in _LARGEST_SLICE, f"{name} is no TPU. For a GPU, use gptjax.gpu_devices.")
    require(
        importlib.util.find_spec("libtpu"),
        'This needs the TPU compiler, which the tpu extra installs, as does: pip install "jax[tpu]<0.13". '
        "Without --compile, plan gives an estimate.",
    )
    if not has_tpu():  # Left alone, libtpu asks the cloud's metadata server where it is.
        os.environ.update(TPU_SKIP_MDS_QUERY="1", ENABLE_RUNTIME_UPTIME_TELEMETRY="0", ALLOW_MULTIPLE_LIBTPU_LOAD="1")
        os.environ.update(TPU_ACCELERATOR_TYPE="v5litepod-8", TPU_WORKER_HOSTNAMES="localhost", TPU_LOG_DIR="disabled")
    from jax.experimental import topologies

    stop_storing_programs()
    options: dict[str, Any] = {"chip_config_name": "megacore"} if chip in _TWO_CORES else {}
    if chips == 1:
        options["chips_per_host_bounds"] = (1, 1, 1)
    topology = f"{chip}:{'x'.join(map(str, _topology(chip, chips) or ()))}"
    return list(topologies.get_topology_desc(topology, "tpu", **options).devices)

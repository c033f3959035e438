"""Nvidia GPUs to compile for, on a machine that has neither them nor their driver."""

import importlib
import importlib.util
import os
from importlib import metadata
from typing import Any, NamedTuple

from gptjax.system import xla_flags
from gptjax.system.errors import require
from gptjax.system.hardware import CHIPS, parse_hardware
from gptjax.system.runtime import has_nvidia_gpu, stay_on_cpu, stop_storing_programs

JAX_VERSION = "0.11.2"  # The extra's. Later ones build cuDNN's graphs while they compile, which takes a driver.
GPUS_A_HOST = 8


class _Generation(NamedTuple):
    capability: str
    cores: int
    fpus_a_core: int
    clock_ghz: float
    shared_memory: int
    l2_cache: int


# From XLA's descriptions of these cards, in xla/backends/gpu/target_config/specs.
_AMPERE = _Generation("major: 8", 108, 64, 1.41, 167_936, 41_943_040)
_HOPPER = _Generation("major: 9 feature_extension: ACCELERATED_FEATURES", 132, 128, 1.98, 233_472, 52_428_800)
_CARDS = {  # Each with its bytes of memory, and those that it moves in a second.
    "a100": (_AMPERE, 85_100_068_864, 2_039_040_000_000),
    "a100-40gb": (_AMPERE, 42_298_834_944, 1_555_200_000_000),
    "h100": (_HOPPER, 84_942_979_072, 3_352_320_000_000),
    "h200": (_HOPPER, 151_397_597_184, 4_800_000_000_000),
}


def gpu_devices(name: str) -> list[Any]:
    """The devices of a machine or cluster such as `h100-8`, for `Trainer` to compile for. They can run nothing.

    It sets JAX up for the rest of the process: no more programs are cached, and without a GPU, JAX stays on the CPU.
    """
    chip, count = parse_hardware(name)
    require(chip in _CARDS, f"{name} is no GPU. For a TPU, use gptjax.tpu_devices.")
    require(
        importlib.util.find_spec("jax_cuda12_plugin") and metadata.version("jax") == JAX_VERSION,
        f"This needs the GPU compiler of JAX {JAX_VERSION}, and no driver. With Python 3.12 or later, and best in an "
        'environment of its own, run in the checkout: pip install ".[cuda-compile]" (5 GB). '
        "Without --compile, plan gives an estimate.",
    )
    from jax.experimental import topologies

    stop_storing_programs()
    cudnn = metadata.version("nvidia-cudnn-cu12").split(".")[:3]
    if not has_nvidia_gpu():
        _do_without_a_driver(*map(int, cudnn))
    hosts, each = -(-count // GPUS_A_HOST), min(count, GPUS_A_HOST)
    cluster = topologies.get_topology_desc("", "cuda", target_config=_target(chip, cudnn), topology=f"1x{hosts}x{each}")
    return list(cluster.devices)[:count]


def missing_flags() -> dict[str, Any]:
    """Those that `configure` would set if this machine had a GPU. They change a program's order, and so its memory."""
    own = os.environ.get("XLA_FLAGS", "")
    return {} if has_nvidia_gpu() else {name: value for name, value in xla_flags.GPU.items() if name not in own}


def _do_without_a_driver(major: int, minor: int, patch: int) -> None:
    """JAX asks the driver before it registers the plugin, and asks a running cuDNN for its version."""
    from jax._src import xla_bridge
    from jax._src.cudnn import fused_attention_stablehlo

    stay_on_cpu()
    xla_bridge.backends()
    if "cuda" not in xla_bridge._topology_factories:  # JAX had started already, and given the plugin up.
        importlib.import_module("jax_plugins.xla_cuda12").initialize()
    fused_attention_stablehlo.check_cudnn_version = lambda: 10_000 * major + 100 * minor + patch


def _target(chip: str, cudnn: list[str]) -> str:
    """A `GpuTargetConfigProto`."""
    (generation, memory, bandwidth), name = _CARDS[chip], CHIPS[chip].device_kind.rstrip("$")
    return f"""
        gpu_device_info {{
            name: "{name}" cuda_compute_capability {{ {generation.capability} }}
            core_count: {generation.cores} fpus_per_core: {generation.fpus_a_core}
            clock_rate_ghz: {generation.clock_ghz} l2_cache_size: {generation.l2_cache}
            device_memory_size: {memory} memory_bandwidth: {bandwidth}
            shared_memory_per_core: {generation.shared_memory} shared_memory_per_block: 49152
            shared_memory_per_block_optin: {generation.shared_memory - 1024}
            registers_per_core_limit: 65536 registers_per_block_limit: 65536
            threads_per_warp: 32 threads_per_block_limit: 1024 threads_per_core_limit: 2048
            block_dim_limit_x: 2147483647 block_dim_limit_y: 65535 block_dim_limit_z: 65535
            thread_dim_limit_x: 1024 thread_dim_limit_y: 1024 thread_dim_limit_z: 64
            driver_version: "13.0.0" runtime_version: "12.9.0" compile_time_toolkit_version: "12.9.0"
            dnn_version: "{".".join(cudnn)}"
        }}
        platform_name: "CUDA" device_description_str: "{name}"
        dnn_version_info {{ major: {cudnn[0]} minor: {cudnn[1]} }} runtime_version {{ major: 12 minor: 9 }}
    """

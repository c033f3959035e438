"""The XLA flags that suit each accelerator, and which of them the installed libraries accept."""

import importlib.util
import mmap
import os
import re
from collections.abc import Mapping
from pathlib import Path

Flags = Mapping[str, bool | int]

# Runs collectives beside the computation, as MaxText's GPU configs do. It also suits `compiler_options`.
# The combine thresholds are left alone: XLA's own are 30 MiB, and larger ones delay the first exchange.
GPU: Flags = {"xla_gpu_enable_latency_hiding_scheduler": True}

# From MaxText's configs/tpu and benchmarks/xla_flags_library.py, and XLA's docs/flags_guidance.md, without
# those that the last gives as defaults. v5p has none: libtpu refuses fused collectives there.
_ASYNC_GATHER = {"xla_enable_async_all_gather": True}
_FUSED_GATHER = _ASYNC_GATHER | {
    "xla_tpu_enable_async_collective_fusion_multiple_steps": True,
    "xla_tpu_overlap_compute_collective_tc": True,
}
_FUSED_REDUCE = {"xla_enable_async_all_reduce": True, "xla_tpu_enable_async_collective_fusion_fuse_all_reduce": True}
TPU: Mapping[str, Flags] = {
    "v4": _ASYNC_GATHER,
    "v5e": _FUSED_GATHER | _FUSED_REDUCE,
    "v6e": {**_FUSED_GATHER, "xla_tpu_scoped_vmem_limit_kib": 98304},
}


def set_for_gpu() -> None:
    jaxlib, plugins = _installed("jaxlib", "libjax_common.so"), _installed("jax_plugins", "*/xla_*_plugin.so")
    if jaxlib and plugins:  # Each library holds an XLA of its own, which reads the variable.
        _add("XLA_FLAGS", GPU, jaxlib + plugins + _libtpu())


def set_for_tpu(generation: str) -> None:
    if libtpu := _libtpu():
        _add("LIBTPU_INIT_ARGS", TPU.get(generation, {}), libtpu)


def defines(library: Path, flag: str) -> bool:
    """Whether the flag's name is among the library's C strings. Asking the library would end the process if not.

    A flag that XLA has dropped lingers only inside the descriptor of its options, where no zero bytes enclose it.
    """
    try:
        with library.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as content:
            return content.find(b"\0%b\0" % flag.encode()) >= 0
    except (OSError, ValueError):
        return False


def _add(variable: str, flags: Flags, readers: list[Path]) -> None:
    """Adds the flags that all `readers` define and the user has not set. Of two settings, the later one counts."""
    own = os.environ.get(variable, "").strip()
    if own and not own.startswith("-"):  # XLA takes it for the name of a file of flags.
        return
    named = re.findall(r"-(?:no)?(xla\w+)", own)
    added = [
        f"--{name}={str(value).lower()}"
        for name, value in flags.items()
        if name not in named and all(defines(library, name) for library in readers)
    ]
    if added:
        os.environ[variable] = " ".join([*added, own]).strip()


def _libtpu() -> list[Path]:
    chosen = Path(os.environ.get("TPU_LIBRARY_PATH", ""))
    return [chosen] if chosen.is_file() else _installed("libtpu", "libtpu.so")


def _installed(package: str, pattern: str) -> list[Path]:
    """Files of a package, found without importing it."""
    spec = importlib.util.find_spec(package)
    folders = (spec and spec.submodule_search_locations) or []
    return [path for folder in folders for path in Path(folder).glob(pattern)]

"""Process-wide settings that make JAX faster, and a check for an accelerator that JAX cannot see."""

import contextlib
import ctypes
import importlib
import logging
import math
import os
import platform
import sys
from collections.abc import Iterator
from pathlib import Path
from types import ModuleType

from gptjax.system import compile_cache, xla_flags
from gptjax.system.files import cache_dir

# From glibc's malloc.h.
_M_TRIM_THRESHOLD, _M_TOP_PAD, _M_MMAP_MAX, _M_ARENA_MAX = -1, -2, -4, -8
_GOOGLE_PCI_VENDOR = "0x1ae0"
_PCI_DEVICES = Path("/sys/bus/pci/devices")
_TPU_GENERATIONS = {  # By PCI device, as in jax/_src/hardware_utils.py.
    "0x0027": "v3",
    "0x0056": "plc",
    "0x005e": "v4",
    "0x0062": "v5p",
    "0x0063": "v5e",
    "0x006f": "v6e",
    "0x0076": "7x",
    "0x007c": "8t",
    "0x0083": "8i",
}
_configured = False


def configure(allocator: bool = True) -> None:
    """Tunes this process as the command line does. Call it first, before JAX computes anything.

    Compiled programs are cached in `GPTJAX_CACHE`, and damaged ones replaced. A GPU or TPU gets the XLA flags that
    suit it, except those that the environment sets already. With `allocator`, on a Linux machine without an
    accelerator, freed memory is kept for reuse: otherwise glibc hands XLA's large buffers back to the kernel after
    each step, and a third of the next step goes to page faults.
    """
    global _configured
    if not _configured:
        compile_cache.mend_on_warnings()
    _configured = True
    if tpus := _tpus():
        xla_flags.set_for_tpu(tpus[0])
    elif has_nvidia_gpu():
        xla_flags.set_for_gpu()
    elif allocator and platform.libc_ver()[0] == "glibc":
        mallopt = ctypes.CDLL(None).mallopt
        for option, value in (
            (_M_TRIM_THRESHOLD, -1),
            (_M_TOP_PAD, 2**28),
            (_M_MMAP_MAX, 0),
            (_M_ARENA_MAX, 1),
        ):
            mallopt(option, value)

    for name, setting in _cache_settings().items():
        os.environ[name.upper()] = str(setting)
        if "jax" in sys.modules:
            sys.modules["jax"].config.update(name, setting)
    # After a failed save or restore, which is reported, it logs each of Orbax's other transfers as they are collected.
    logging.getLogger("asyncio").setLevel(logging.CRITICAL)


@contextlib.contextmanager
def storing_programs() -> Iterator[None]:
    """Caches compiled programs as `configure` does, for a while, unless the process has a cache of its own."""
    import jax
    from jax.experimental.compilation_cache import compilation_cache

    with contextlib.ExitStack() as undo:
        if not jax.config.values["jax_compilation_cache_dir"]:
            undo.callback(compilation_cache.reset_cache)  # JAX reads the settings only once.
            for name, setting in _cache_settings().items():
                undo.callback(jax.config.update, name, jax.config.values[name])
                jax.config.update(name, setting)
            compilation_cache.reset_cache()
        yield


def _cache_settings() -> dict[str, str | float]:
    settings: dict[str, str | float] = {
        "jax_compilation_cache_dir": str(cache_dir() / "compiled"),
        "jax_persistent_cache_min_compile_time_secs": 0.2,
    }
    return {name: settings[name] for name in settings if name.upper() not in os.environ}  # The user's choice stands.


def import_without(name: str, unneeded: list[str]) -> ModuleType:
    """Imports a library. In a process that `configure` has been given, its `unneeded` imports seem to be missing."""
    hidden = [other for other in unneeded if _configured and other not in sys.modules]
    sys.modules.update(dict.fromkeys(hidden))  # type: ignore[arg-type]
    try:
        return importlib.import_module(name)
    finally:
        for other in hidden:
            del sys.modules[other]


def release_memory() -> None:
    """Hands freed memory back. A save or restore leaves gaps in it that the step's one large buffer cannot reuse."""
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).malloc_trim(0)


def stay_on_cpu() -> None:
    """Leaves the accelerators to other processes, its own children among them."""
    import jax

    jax.config.update("jax_platforms", "cpu")


def stop_storing_programs() -> None:
    """For a process that compiles for absent devices. JAX cannot read those programs back, and none was autotuned."""
    import jax

    jax.config.update("jax_persistent_cache_min_compile_time_secs", math.inf)


@contextlib.contextmanager
def not_storing_programs() -> Iterator[None]:
    import jax

    before = jax.config.values["jax_persistent_cache_min_compile_time_secs"]
    stop_storing_programs()
    try:
        yield
    finally:
        jax.config.update("jax_persistent_cache_min_compile_time_secs", before)


def has_tpu() -> bool:
    return tpu_chips() > 0


def tpu_chips() -> int:
    return len(_tpus())


def _tpus() -> list[str]:
    """Each chip's generation."""
    vendors = [path for path in _PCI_DEVICES.glob("*/vendor") if path.read_text().strip() == _GOOGLE_PCI_VENDOR]
    devices = [vendor.with_name("device").read_text().strip() for vendor in vendors]
    return [_TPU_GENERATIONS[device] for device in devices if device in _TPU_GENERATIONS]


def has_nvidia_gpu() -> bool:
    return any(Path("/dev").glob("nvidia[0-9]*")) or Path("/usr/lib/wsl/lib/libcuda.so.1").exists()


def unseen_accelerator(jax_platform: str) -> str | None:
    """A warning, if JAX runs on the CPU of a machine that has something better."""
    for present, kind, extra in ((has_tpu, "a TPU", "tpu"), (has_nvidia_gpu, "an Nvidia GPU", "cuda12")):
        if jax_platform == "cpu" and present():
            hidden = " and unset JAX_PLATFORMS" if os.environ.get("JAX_PLATFORMS") == "cpu" else ""
            return (
                f"this machine has {kind}, but JAX sees only the CPU. "
                f'To use it, run {sys.executable} -m pip install "jax[{extra}]<0.13"{hidden}.'
            )
    return None

"""Lays a run out on devices: its mesh, its microbatch, and the cheapest change that makes it fit."""

import dataclasses
import itertools
import os
from pathlib import Path
from typing import Any, Self

import jax

from gptjax.config.model import divisors
from gptjax.config.training import REMATS
from gptjax.ops import sharding
from gptjax.ops.attention import choose_kernel
from gptjax.run.blueprint import Blueprint
from gptjax.run.memory import ERROR, batch_memory, estimate_memory
from gptjax.run.mesh import mesh_shape, usable_meshes
from gptjax.system import console, hosts
from gptjax.system.errors import Error
from gptjax.system.hardware import chip_of
from gptjax.training.trainable import lora_rank

# Beyond this many tokens a pass, a larger microbatch takes memory and gains little speed.
_ENOUGH_TOKENS = {"cpu": 4096, "gpu": 32_768, "tpu": 32_768}
_ENOUGH_FOR_LORA = _ENOUGH_TOKENS | {"cpu": 1024}  # Its gradient is so small that more passes cost next to nothing.


@dataclasses.dataclass(frozen=True)
class Devices:
    """`example` is one of them, or has its `platform`. `memory` is each one's, in bytes, where it is known."""

    example: Any
    count: int
    memory: int | None

    @classmethod
    def of(cls, devices: list[Any]) -> Self:
        """With all that a device has, not what is free now: a resumed run must choose the same microbatch."""
        device = next((d for d in devices if d.process_index == jax.process_index()), devices[0])
        if device.platform == "cpu":
            memory = _host_memory() // jax.local_device_count()
        else:
            try:
                memory = device.memory_stats()["bytes_limit"]
            except (jax.errors.JaxRuntimeError, KeyError, TypeError):  # One that JAX can only compile for.
                memory = chip.memory if (chip := chip_of(device)) else 0
        if len(devices) == jax.device_count():  # Every host must come to the same layout.
            memory = -hosts.highest(-(memory >> 20))[0] << 20
        return cls(device, len(devices), memory or None)


@dataclasses.dataclass(frozen=True)
class Layout:
    mesh: tuple[int, int, int]
    microbatch_size: int
    remat: str
    memory: dict[str, int]

    @property
    def total(self) -> int:
        return sum(self.memory.values())


class Layouts:
    """The ways in which a resolved config can run on some devices."""

    def __init__(self, blueprint: Blueprint, devices: Devices) -> None:
        self.blueprint, self.devices = blueprint, devices
        config = self.config = blueprint.config
        train, shape = config.train, (config.sequence_length, config.model.head_width, config.data.document_masks)
        self.limit = int(train.device_memory_gb * 1e9) if train.device_memory_gb else devices.memory
        self.kernel, _ = choose_kernel(train.attention_kernel, devices.example, train.dtype, *shape)
        mesh = mesh_shape(config, devices.count, blueprint.state_bytes)
        self.chosen = self._largest(mesh, train.remat, train.microbatch_size, lowered=not train.microbatch_size)

    def fits(self, layout: Layout) -> bool:
        """Even if the estimate is as low as it can be."""
        return self.limit is None or layout.total <= (1 - ERROR) * self.limit

    def cheapest_fit(self) -> Layout | None:
        """A smaller microbatch costs least, then more fsdp, then remat, then tensor parallelism."""
        chosen, batch_size = self.chosen, self.config.train.batch_size
        meshes = [
            mesh
            for mesh in usable_meshes(self.config, self.devices.count)
            if batch_size % (mesh[0] * mesh[1]) == 0 and mesh[2] >= chosen.mesh[2] and mesh[0] <= chosen.mesh[0]
        ]
        options = itertools.product(meshes, REMATS[REMATS.index(chosen.remat) :])
        ranked = sorted(options, key=lambda option: (option[0][2], REMATS.index(option[1]), option[0][1]))
        layouts = (self._largest(*option, self.config.train.microbatch_size, lowered=True) for option in ranked)
        return next(filter(self.fits, layouts), None)

    def changes(self, layout: Layout) -> dict[str, Any]:
        """The overrides that turn the chosen layout into this one."""
        changes: dict[str, Any] = {}
        if layout.mesh != self.chosen.mesh:
            changes |= {f"mesh.{name}": size for name, size in zip(sharding.MESH_AXES, layout.mesh, strict=True)}
        if layout.remat != self.chosen.remat:
            changes["train.remat"] = layout.remat
        if layout.microbatch_size != self.chosen.microbatch_size:
            changes["train.microbatch_size"] = layout.microbatch_size
        return changes

    def advice(self) -> str:
        """What to do about a layout that does not fit."""
        if layout := self.cheapest_fit():
            flags = " ".join(f"--config.{key}={value}" for key, value in self.changes(layout).items())
            return f"It fits, in {console.size(layout.total)}, with {flags}"
        return (
            "No microbatch, remat or mesh makes it fit. Weights, gradients and optimizer state alone take "
            f"{console.size(self.blueprint.state_bytes)} over all devices. "
            "Use a smaller model, or try more with gptjax plan --hardware."
        )

    def require_room(self) -> None:
        """Refuses what cannot fit even if the estimate is as high as it can be, and warns of what may not."""
        self.require_room_for_batches()
        if self.limit is None or self.fits(self.chosen):
            return
        needs = f"needs about {console.size(self.chosen.total)} on each device, which has {console.size(self.limit)}"
        if self.chosen.total > (1 + ERROR) * self.limit:
            raise Error(f"This run {needs} (if not, set train.device_memory_gb). {self.advice()}")
        console.warn(f"this run {needs}, so it may run out of memory. {self.advice()}")

    def require_room_for_batches(self) -> None:
        """No layout helps with these, so the estimate leaves them out."""
        batches = batch_memory(self.config, self.chosen.mesh)
        if self.limit is not None and batches > self.limit > self.chosen.total / (1 + ERROR):
            raise Error(
                f"Batches of {self.config.tokens_per_step:,} tokens need about {console.size(batches)} for each "
                f"device, which has {console.size(self.limit)}. Lower train.batch_size."
            )

    def _largest(self, mesh: tuple[int, int, int], remat: str, most: int | None, lowered: bool) -> Layout:
        """The largest microbatch that divides a device's share; if it may be `lowered`, the largest that fits."""
        config, platform = self.config, self.devices.example.platform
        share = config.train.batch_size // (mesh[0] * mesh[1])
        enough = _ENOUGH_FOR_LORA if lora_rank(config) else _ENOUGH_TOKENS
        most = most or max(1, enough.get(platform, 1) // config.sequence_length)
        for size in reversed(divisors(share, most)):
            memory = estimate_memory(self.blueprint, platform, self.kernel, mesh, size, remat)
            layout = Layout(mesh, size, remat, {use: amount for use, amount in memory.items() if amount})
            if not lowered or self.fits(layout):
                break
        return layout


def _host_memory() -> int:
    """Or 0, where the system does not say."""
    if not hasattr(os, "sysconf"):
        return 0
    limits = [os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")]
    import resource

    if (cap := resource.getrlimit(resource.RLIMIT_AS)[0]) != resource.RLIM_INFINITY:  # That of `ulimit -v`.
        limits.append(cap)
    for path in map(Path, ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes")):
        if path.exists() and (limit := path.read_text().strip()).isdecimal():  # A container's.
            limits.append(int(limit))
    return min(limits)

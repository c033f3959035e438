"""Chooses the device mesh for a run."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from jax.sharding import AxisType, Mesh

from gptjax.config import Config, MeshConfig
from gptjax.config.model import divisors
from gptjax.ops.sharding import MESH_AXES
from gptjax.system.errors import Error

# By default, weights are split until they, their gradients and Adam's moments take this much of a device.
COMFORTABLE_STATE_BYTES = 4 * 2**30


def mesh_shape(config: Config, devices: int, state_bytes: int) -> tuple[int, int, int]:
    """Sizes of `(data, fsdp, tensor)`: the config's where it gives them, checked, and defaults elsewhere."""
    batch_size, usable = config.train.batch_size, usable_meshes(config, devices)
    matching = [s for s in usable if _matches(config.mesh, s)]
    if not matching:
        raise _no_mesh(config, devices, usable)

    matching = [s for s in matching if s[2] == matching[0][2]]  # The least tensor parallelism.
    roomy = [s for s in matching if state_bytes / (s[1] * s[2]) <= COMFORTABLE_STATE_BYTES]
    data, fsdp, tensor = roomy[0] if roomy else matching[-1]
    if batch_size % (shards := data * fsdp):
        lower = batch_size // shards * shards
        raise Error(
            f"train.batch_size={batch_size} does not divide over the {shards} devices that split the batch. "
            f"Use a multiple of {shards}, such as {f'{lower} or ' if lower else ''}{lower + shards}."
        )
    return data, fsdp, tensor


def usable_meshes(config: Config, devices: int) -> list[tuple[int, int, int]]:
    """Those over which the model divides."""
    return [s for s in _all_meshes(devices) if config.model.kv_heads % s[2] == 0 and config.model.d_model % s[1] == 0]


def make_mesh(shape: tuple[int, int, int], devices: Sequence[Any]) -> Mesh:
    if devices[0].platform == "tpu":
        from jax.experimental import mesh_utils

        slices = len({getattr(device, "slice_index", 0) for device in devices})
        if slices == 1:
            grid = mesh_utils.create_device_mesh(shape, devices, allow_split_physical_axes=True)
        elif shape[0] % slices == 0:  # Only plain data parallelism crosses the slow links between slices.
            inner, outer = (shape[0] // slices, *shape[1:]), (slices, 1, 1)
            grid = mesh_utils.create_hybrid_device_mesh(inner, outer, devices, allow_split_physical_axes=True)
        else:
            raise Error(f"mesh.data={shape[0]} must be a multiple of the number of TPU slices, {slices}.")
    else:  # Neighbours on the last axes, which talk most, share a host.
        grid = np.array(sorted(devices, key=lambda device: (device.process_index, device.id))).reshape(shape)
    return Mesh(grid, MESH_AXES, axis_types=(AxisType.Auto,) * len(MESH_AXES))


def _all_meshes(devices: int) -> list[tuple[int, int, int]]:
    return [(devices // (f * t), f, t) for t in divisors(devices) for f in divisors(devices // t)]


def _matches(wanted: MeshConfig, shape: tuple[int, int, int]) -> bool:
    return all(getattr(wanted, name) in (None, size) for name, size in zip(MESH_AXES, shape, strict=True))


def _no_mesh(config: Config, devices: int, usable: list[Any]) -> Error:
    asked = " ".join(f"mesh.{name}={size}" for name, size in vars(config.mesh).items() if size is not None)
    if any(_matches(config.mesh, shape) for shape in _all_meshes(devices)):
        cause = (
            f"mesh.tensor must divide the {config.model.kv_heads} key-value heads, "
            f"and mesh.fsdp the width, {config.model.d_model}"
        )
    else:
        cause = f"data x fsdp x tensor must equal the number of devices, {devices}"
    options = ", ".join("x".join(map(str, shape)) for shape in usable[:12])
    return Error(f"{asked} cannot work: {cause}. These (data x fsdp x tensor) would: {options}.")

"""The one table from named array axes to mesh axes, and how the code being traced is split by it."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax.sharding import PartitionSpec

MESH_AXES = ("data", "fsdp", "tensor")
RULES: dict[str | None, tuple[str, ...]] = {
    "batch": ("data", "fsdp"),
    "embed": ("fsdp",),
    "heads": ("tensor",),
    "mlp": ("tensor",),
    "vocab": ("tensor",),
    "layers": (),
    None: (),
}

Axes = tuple[str | None, ...]


def partition(axes: Axes, shape: Sequence[int], mesh: Any) -> PartitionSpec:
    """How an array with these named axes is split. One that does not divide, or finds its mesh axes taken, is not."""
    splits: list[tuple[str, ...] | None] = []
    for axis, size in zip(axes, shape, strict=True):
        names = mesh_axes(axis, mesh)
        splits.append(names if parts(axis, size, mesh) > 1 and not any({*names} & {*s} for s in splits if s) else None)
    return PartitionSpec(*splits)


def mesh_axes(axis: str | None, mesh: Any) -> tuple[str, ...]:
    """Those that split this axis here. A misspelled axis fails, where Flax's own rules would replicate it."""
    return tuple(name for name in RULES[axis] if name not in mesh.manual_axes)


def parts(axis: str | None, size: int, mesh: Any) -> int:
    count = math.prod(mesh.shape[name] for name in mesh_axes(axis, mesh))
    return 1 if size % count else count


def constrain(x: jax.Array, *axes: str | None) -> jax.Array:
    """Tells the partitioner how an activation is split. Outside a mesh it does nothing."""
    mesh = jax.sharding.get_abstract_mesh()
    return jax.lax.with_sharding_constraint(x, partition(axes, x.shape, mesh)) if is_split(mesh) else x


def is_split(mesh: Any) -> bool:
    """Whether the code being traced works on arrays that span several devices."""
    return any(size > 1 for name, size in mesh.shape.items() if name not in mesh.manual_axes)


def batch_shards() -> int:
    """Into how many parts the current mesh splits a batch."""
    mesh = jax.sharding.get_abstract_mesh()
    return 1 if mesh.empty else math.prod(mesh.shape[name] for name in mesh_axes("batch", mesh))


def sum_over_replicas(work: Callable[[Any, Any], Any], shared: Any, rows: Any) -> Any:
    """`work(shared, rows)`, where `work` sums over rows, with one exchange along the `data` axis.

    Each replica works through its own rows alone, still split over its `fsdp` or `tensor` devices. Where it is
    split over both, the exchanges are left to XLA, whose partitioner aborts on a look-up inside such a replica.
    Before JAX 0.10.2 that goes for either, since a TPU's kernels do not lower inside two `shard_map`s.
    """
    mesh = jax.sharding.get_abstract_mesh()
    others = {name for name, size in mesh.shape.items() if name != "data" and size > 1}
    if mesh.shape.get("data", 1) == 1 or len(others) > (1 if jax.__version_info__ >= (0, 10, 2) else 0):
        return work(shared, rows)
    return jax.shard_map(
        lambda shared, rows: jax.lax.psum(work(shared, rows), "data"),
        in_specs=(PartitionSpec(), PartitionSpec("data")),
        out_specs=PartitionSpec(),
        axis_names=set(mesh.axis_names) - others,
        check_vma=False,
    )(shared, rows)

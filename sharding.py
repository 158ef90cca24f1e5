"""The device mesh, and the one table from logical axes to mesh axes."""

import dataclasses
import math
from collections.abc import Mapping, Sequence
from typing import Any

import jax
from jax.experimental import mesh_utils
from jax.sharding import AxisType, Mesh, NamedSharding, PartitionSpec

from .errors import UserError

MESH_AXES = ("data", "fsdp", "tensor")  # from the slowest links to the fastest

RULES: dict[str, tuple[str, ...]] = {
    "batch": ("data", "fsdp"),  # rows of a microbatch
    "embed": ("fsdp",),  # the model's width in a weight; activations keep theirs whole
    "heads": ("tensor",),
    "kv_heads": ("tensor",),
    "mlp": ("tensor",),
    "vocab": ("tensor",),
}

Axes = tuple[str | None, ...]  # a logical name for each dimension of an array; None is never split


@dataclasses.dataclass(frozen=True)
class Layout:
    """Places arrays on a mesh by their logical axes."""

    mesh: Mesh

    @property
    def platform(self) -> str:
        """What the program is compiled for, which in a plan is not what this process runs on."""
        return self.mesh.devices.flat[0].platform

    def shards(self, axis: str) -> int:
        return math.prod(self.mesh.shape[name] for name in RULES[axis])

    def sharding(self, shape: Sequence[int] = (), axes: Axes = ()) -> NamedSharding:
        """A dimension that its shards do not divide, such as a vocabulary of 50,257, stays whole."""
        split = [
            RULES[axis] if axis and self.shards(axis) > 1 and size % self.shards(axis) == 0 else None
            for size, axis in zip(shape, axes, strict=False)
        ]
        return NamedSharding(self.mesh, PartitionSpec(*split))

    def constrain(self, x: jax.Array, *axes: str | None) -> jax.Array:
        return x if self.mesh.size == 1 else jax.lax.with_sharding_constraint(x, self.sharding(x.shape, axes))


def bytes_per_device(tree: Any) -> int:
    return sum(math.prod(x.sharding.shard_shape(x.shape)) * x.dtype.itemsize for x in jax.tree.leaves(tree))


def make_layout(sizes: Mapping[str, int], devices: Sequence[jax.Device]) -> Layout:
    shape = [sizes[name] for name in MESH_AXES]
    given = " × ".join(f"mesh.{name}={size}" for name, size in zip(MESH_AXES, shape, strict=True))
    if shape.count(-1) > 1 or any(size < 1 and size != -1 for size in shape):
        raise UserError(f"{given}: sizes must be positive, and only one may be -1.")
    fixed = math.prod(size for size in shape if size != -1)
    shape = [len(devices) // fixed if size == -1 else size for size in shape]
    if math.prod(shape) != len(devices):
        raise UserError(
            f"{given} cannot be laid over {len(devices)} device(s). The sizes must multiply to {len(devices)};"
            " one may be -1 to take what is left."
        )
    grid = mesh_utils.create_device_mesh(shape, devices, allow_split_physical_axes=True)
    return Layout(Mesh(grid, MESH_AXES, axis_types=(AxisType.Auto,) * len(MESH_AXES)))

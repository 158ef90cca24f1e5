"""The device mesh, and the one table from logical axes to mesh axes.

As in MaxText, the layers give each dimension of an array a logical name, such as "embed" or "heads", and `RULES` says
which axes of the mesh split it. No other code needs to know how the mesh is laid out.
"""

import dataclasses
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
from jax.experimental import mesh_utils
from jax.sharding import AbstractMesh, AxisType, Mesh, NamedSharding, PartitionSpec

from .errors import UserError, check_choice

MESH_AXES = ("data", "stage", "fsdp", "expert", "context", "tensor")  # from the slowest links to the fastest

# The key `mesh.rules` overrides entries. Within one array, a mesh axis goes to the first dimension that asks for it.
# The first dimension of an activation has the name "batch", which is split as "rows" and "length" together.
RULES: dict[str, tuple[str, ...]] = {
    "rows": ("data", "fsdp", "expert"),  # the rows of a microbatch
    "length": ("context",),  # the pieces into which context parallelism cuts each row
    "layers": ("stage",),
    "experts": ("expert",),
    "embed": ("fsdp", "expert", "context"),  # the model's width in a weight; in activations it is not split
    "heads": ("tensor",),
    "kv_heads": ("tensor",),
    "mlp": ("tensor",),  # the MLP's hidden units
    "vocab": ("stage", "tensor"),
}

Axes = tuple[str | None, ...]  # a logical name for each dimension of an array; None is never split
_AUTO_AXIS_TYPES = (AxisType.Auto,) * len(MESH_AXES)


@dataclasses.dataclass(frozen=True)
class Layout:
    """Places arrays on a mesh by their logical axes."""

    mesh: Any  # a Mesh, or an AbstractMesh where sizes are only estimated
    platform: str  # what the program is compiled for, which in a plan is not what this process runs on
    rules: tuple[tuple[str, tuple[str, ...]], ...] = tuple(RULES.items())
    architecture: str = ""  # of a GPU, such as sm_90 or gfx942
    emulated: bool = False  # CPU devices stand in for the platform's, and its kernels run in their interpreters

    @property
    def on_cpu(self) -> bool:
        """Whether CPUs do the arithmetic, either as the platform or as stand-ins for an accelerator."""
        return self.platform == "cpu" or self.emulated

    def mesh_axes(self, axis: str) -> tuple[str, ...]:
        """Returns the mesh axes that split the logical `axis`, without those of size 1."""
        if axis == "batch":
            return self.mesh_axes("rows") + self.mesh_axes("length")
        return tuple(name for name in dict(self.rules)[axis] if self.mesh.shape[name] > 1)

    def shards(self, axis: str) -> int:
        """Returns the number of parts into which the mesh splits the logical `axis`."""
        return math.prod(self.mesh.shape[name] for name in self.mesh_axes(axis))

    def describe(self, axis: str) -> str:
        """Returns the config keys that split the logical `axis`, such as "mesh.tensor=4", for an error message."""
        return " × ".join(f"mesh.{name}={self.mesh.shape[name]}" for name in self.mesh_axes(axis))

    def spec(self, shape: Sequence[int], axes: Axes) -> PartitionSpec:
        """Returns the partition spec of an array with this shape and these logical axes.

        A mesh axis that does not divide a dimension, such as a vocabulary of 50,257, does not split it.
        """
        entries = []
        used: set[str] = set()
        for size, axis in zip(shape, axes, strict=False):
            names = []
            for name in self.mesh_axes(axis) if axis else ():
                if name not in used and size % self.mesh.shape[name] == 0:
                    names.append(name)
                    size //= self.mesh.shape[name]
            used.update(names)
            entries.append(tuple(names) or None)
        return PartitionSpec(*entries)

    def sharding(self, shape: Sequence[int] = (), axes: Axes = ()) -> NamedSharding:
        """Returns `spec` as a sharding on the mesh. Without arguments, it is replicated."""
        return NamedSharding(self.mesh, self.spec(shape, axes))

    def constrain(self, x: jax.Array, *axes: str | None) -> jax.Array:
        """Returns x with a sharding constraint by its logical axes. Dimensions past the last of them are not split."""
        return x if self.mesh.size == 1 else jax.lax.with_sharding_constraint(x, self.sharding(x.shape, axes))

    def per_device(self, function: Callable[..., Any], in_specs: Any, out_specs: Any) -> Callable[..., Any]:
        """Returns `function` under `jax.shard_map`, so that it runs on each device's shards.

        Kernels and sorts need this, because the partitioner cannot split them by itself.
        """
        if self.mesh.size == 1:
            return function
        return jax.shard_map(function, mesh=self.mesh, in_specs=in_specs, out_specs=out_specs, check_vma=False)


def bytes_per_device(tree: Any) -> int:
    """Returns the bytes that one device holds of a pytree of arrays, which may be abstract."""
    return sum(math.prod(x.sharding.shard_shape(x.shape)) * x.dtype.itemsize for x in jax.tree.leaves(tree))


def make_layout(sizes: Mapping[str, Any], devices: Sequence[jax.Device]) -> Layout:
    """Returns the layout of `devices` for `sizes`, which is the config's `mesh` section as a dictionary.

    The mesh follows the physical links between the devices. Only its `data` axis goes across TPU slices.
    """
    platform = devices[0].platform
    slices = len({getattr(device, "slice_index", 0) for device in devices}) if platform == "tpu" else 1
    shape = _mesh_shape(sizes, len(devices), slices)
    if slices > 1:
        data, *others = shape
        within_slice = [data // slices, *others]
        across_slices = [slices] + [1] * len(others)
        grid = mesh_utils.create_hybrid_device_mesh(
            within_slice, across_slices, devices, allow_split_physical_axes=True
        )
    else:
        grid = mesh_utils.create_device_mesh(shape, devices, allow_split_physical_axes=True)
    mesh = Mesh(grid, MESH_AXES, axis_types=_AUTO_AXIS_TYPES)
    layout = Layout(mesh, platform, rules=_read_rules(sizes), architecture=_gpu_architecture(devices[0]))
    _check_rules(layout)
    return layout


def abstract_layout(
    sizes: Mapping[str, Any], device_count: int, platform: str, architecture: str = "", slices: int = 1
) -> Layout:
    """Returns a layout without devices. It gives the sizes of shards, but nothing can run on it."""
    mesh = AbstractMesh(tuple(_mesh_shape(sizes, device_count, slices)), MESH_AXES, axis_types=_AUTO_AXIS_TYPES)
    layout = Layout(mesh, platform, rules=_read_rules(sizes), architecture=architecture)
    _check_rules(layout)
    return layout


def divisors(number: int) -> str:
    """Returns the divisors of `number` in words, such as "1, 2 or 4", for a message that says which sizes work."""
    *smaller, last = (str(size) for size in range(1, number + 1) if number % size == 0)
    return f"{', '.join(smaller)} or {last}" if smaller else last


def _gpu_architecture(device: jax.Device) -> str:
    """Returns a name such as sm_90 or gfx942, or "" for a device that is not a GPU."""
    if device.platform != "gpu":
        return ""
    # NVIDIA's devices report a version such as 9.0, and AMD's a name such as gfx942:sramecc+.
    name = str(device.compute_capability).partition(":")[0]
    return f"sm_{name.replace('.', '')}" if name[:1].isdigit() else name


def _mesh_shape(sizes: Mapping[str, Any], devices: int, slices: int) -> list[int]:
    """Returns the size of each of MESH_AXES. A -1 takes the remaining devices, by default those of one TPU slice."""
    shape = {name: sizes.get(name, 1) for name in MESH_AXES}
    if slices > 1 and shape["data"] == 1 and -1 in shape.values():
        shape["data"] = slices
    shape = _fit_to_devices(shape, devices)
    if shape["data"] % slices:
        raise UserError(
            f"mesh.data={shape['data']} cannot be laid over {slices} slices, and no other axis goes across slices."
            f" Use {slices} or a multiple of it."
        )
    return list(shape.values())


def _fit_to_devices(shape: dict[str, int], devices: int) -> dict[str, int]:
    """Returns the shape with its -1 filled in. If it does not fit, the error says which single change would."""
    given = " × ".join(f"mesh.{name}={size}" for name, size in shape.items() if size != 1) or "A mesh of ones"
    wildcards = list(shape.values()).count(-1)
    if wildcards > 1 or any(size < 1 and size != -1 for size in shape.values()):
        raise UserError(f"{given}: sizes must be positive, and only one may be -1. By default, mesh.fsdp is -1.")
    product = math.prod(size for size in shape.values() if size != -1)
    if product == devices or (wildcards and devices % product == 0):
        return {name: devices // product if size == -1 else size for name, size in shape.items()}

    suggestions = []
    for name, size in shape.items():
        if size > 1 and devices * size % product == 0:
            largest = devices * size // product  # given the other axes' sizes
            suggestions.append(f"mesh.{name}={divisors(largest) if wildcards else largest}")
    raise UserError(
        f"{given} cannot be laid over {devices} device(s). The sizes must multiply to {devices}; one may be -1 to take"
        " what is left." + (f" This would do: {'; or '.join(suggestions)}." if suggestions else "")
    )


def _read_rules(sizes: Mapping[str, Any]) -> tuple[tuple[str, tuple[str, ...]], ...]:
    """Returns the items of RULES with the changes in `mesh.rules`, whose values are sequences or like "data+fsdp"."""
    rules = dict(RULES)
    for axis, value in dict(sizes.get("rules", {})).items():
        check_choice("A key of mesh.rules", axis, RULES)
        names = value.split("+") if isinstance(value, str) else value
        rules[axis] = tuple(dict.fromkeys(name for name in names if name))
        for name in rules[axis]:
            check_choice(f"An axis in mesh.rules.{axis}", name, MESH_AXES)
    return tuple(rules.items())


def _check_rules(layout: Layout) -> None:
    """Refuses rules that the layers' `shard_map`s and collectives cannot follow."""
    # The logical axes in each group are split at the same time, so they cannot share a mesh axis.
    for group in (("rows", "length", "layers", "heads"), ("rows", "length", "layers", "mlp")):
        names = [name for axis in group for name in layout.mesh_axes(axis)]
        for name in names:
            if names.count(name) > 1:
                raise UserError(f"mesh.rules gives {name} to more than one of {', '.join(group)}. Give it to only one.")
    if missing := set(layout.mesh_axes("experts")) - set(layout.mesh_axes("batch")):
        raise UserError(
            f"mesh.rules splits experts over {min(missing)}, which must then split rows or length too."
            " Add it to mesh.rules.rows, or take it out of mesh.rules.experts."
        )

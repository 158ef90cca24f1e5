"""The device mesh, and the one table from logical axes to mesh axes."""

import dataclasses
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
from jax.experimental import mesh_utils
from jax.sharding import AbstractMesh, AxisType, Mesh, NamedSharding, PartitionSpec

from .errors import UserError, check_choice

MESH_AXES = ("data", "stage", "fsdp", "expert", "context", "tensor")  # from the slowest links to the fastest

# `mesh.rules` overrides entries. Within one array a mesh axis goes to the first dimension that asks for it.
RULES: dict[str, tuple[str, ...]] = {
    "rows": ("data", "fsdp", "expert"),  # of a microbatch
    "length": ("context",),  # a row's tokens, in pieces; an activation's first axis, "batch", is rows × pieces
    "layers": ("stage",),
    "experts": ("expert",),
    "embed": ("fsdp", "expert", "context"),  # the model's width in a weight; activations keep theirs whole
    "heads": ("tensor",),
    "kv_heads": ("tensor",),
    "mlp": ("tensor",),
    "vocab": ("stage", "tensor"),
}

Axes = tuple[str | None, ...]  # a logical name for each dimension of an array; None is never split
_AUTO = (AxisType.Auto,) * len(MESH_AXES)


@dataclasses.dataclass(frozen=True)
class Layout:
    """Places arrays on a mesh by their logical axes."""

    mesh: Any  # a Mesh; in an estimate, an AbstractMesh
    platform: str  # what the program is compiled for, which in a plan is not what this process runs on
    rules: tuple[tuple[str, tuple[str, ...]], ...] = tuple(RULES.items())
    architecture: str = ""  # of GPUs, such as sm_90 or gfx942
    emulated: bool = False  # CPU devices stand in for the platform's, and its kernels run in their interpreters

    @property
    def on_cpu(self) -> bool:
        """Whether CPUs do the arithmetic, for their own sake or in an accelerator's place."""
        return self.platform == "cpu" or self.emulated

    def mesh_axes(self, axis: str) -> tuple[str, ...]:
        """Those that split the logical `axis`."""
        if axis == "batch":
            return self.mesh_axes("rows") + self.mesh_axes("length")
        return tuple(name for name in dict(self.rules)[axis] if self.mesh.shape[name] > 1)

    def shards(self, axis: str) -> int:
        return math.prod(self.mesh.shape[name] for name in self.mesh_axes(axis))

    def describe(self, axis: str) -> str:
        return " × ".join(f"mesh.{name}={self.mesh.shape[name]}" for name in self.mesh_axes(axis))

    def spec(self, shape: Sequence[int], axes: Axes) -> PartitionSpec:
        """A mesh axis that does not divide a dimension, such as a vocabulary of 50,257, does not split it."""
        split: list[tuple[str, ...]] = []
        for size, axis in zip(shape, axes, strict=False):
            taken: tuple[str, ...] = ()
            for name in self.mesh_axes(axis) if axis else ():
                if size % self.mesh.shape[name] == 0 and not any(name in earlier for earlier in split):
                    taken, size = (*taken, name), size // self.mesh.shape[name]
            split.append(taken)
        return PartitionSpec(*(names or None for names in split))

    def sharding(self, shape: Sequence[int] = (), axes: Axes = ()) -> NamedSharding:
        return NamedSharding(self.mesh, self.spec(shape, axes))

    def constrain(self, x: jax.Array, *axes: str | None) -> jax.Array:
        return x if self.mesh.size == 1 else jax.lax.with_sharding_constraint(x, self.sharding(x.shape, axes))

    def per_device(self, function: Callable[..., Any], in_specs: Any, out_specs: Any) -> Callable[..., Any]:
        """Runs `function` on each device's shards. The partitioner cannot split a kernel or a sort by itself."""
        if self.mesh.size == 1:
            return function
        return jax.shard_map(function, mesh=self.mesh, in_specs=in_specs, out_specs=out_specs, check_vma=False)


def bytes_per_device(tree: Any) -> int:
    return sum(math.prod(x.sharding.shard_shape(x.shape)) * x.dtype.itemsize for x in jax.tree.leaves(tree))


def make_layout(sizes: Mapping[str, Any], devices: Sequence[jax.Device]) -> Layout:
    """`sizes` is the config's `mesh` section. The mesh follows the links between devices, with `data` across slices."""
    slices = len({getattr(device, "slice_index", 0) for device in devices}) if devices[0].platform == "tpu" else 1
    data, *rest = _shape_over_slices(sizes, len(devices), slices)
    if slices > 1:
        within, across = [data // slices, *rest], [slices, *[1] * len(rest)]
        grid = mesh_utils.create_hybrid_device_mesh(within, across, devices, allow_split_physical_axes=True)
    else:
        grid = mesh_utils.create_device_mesh([data, *rest], devices, allow_split_physical_axes=True)
    return _layout(Mesh(grid, MESH_AXES, axis_types=_AUTO), devices[0].platform, sizes, _architecture(devices[0]))


def _architecture(device: jax.Device) -> str:
    """NVIDIA's devices report a version such as 9.0, and AMD's a name such as gfx942:sramecc+."""
    name = str(device.compute_capability).partition(":")[0] if device.platform == "gpu" else ""
    return f"sm_{name.replace('.', '')}" if name[:1].isdigit() else name


def abstract_layout(
    sizes: Mapping[str, Any], device_count: int, platform: str, architecture: str = "", slices: int = 1
) -> Layout:
    """A layout without devices. It gives the sizes of shards, and nothing can run on it."""
    mesh = AbstractMesh(tuple(_shape_over_slices(sizes, device_count, slices)), MESH_AXES, axis_types=_AUTO)
    return _layout(mesh, platform, sizes, architecture)


def divisors(number: int) -> str:
    """For a message that says which sizes would do."""
    *most, last = (str(size) for size in range(1, number + 1) if number % size == 0)
    return f"{', '.join(most)} or {last}" if most else last


def _shape_over_slices(sizes: Mapping[str, Any], devices: int, slices: int) -> list[int]:
    """Returns the mesh's shape. Only `data` goes across TPU slices, and a -1 fills one of them."""
    if slices > 1 and sizes.get("data", 1) == 1 and -1 in [sizes.get(name) for name in MESH_AXES]:
        sizes = {**sizes, "data": slices}
    data, *rest = _shape(sizes, devices)
    if data % slices:
        raise UserError(f"mesh.data={data} cannot be laid over {slices} slices. Use {slices} or a multiple of it.")
    return [data, *rest]


def _shape(sizes: Mapping[str, Any], devices: int) -> list[int]:
    shape = {name: sizes.get(name, 1) for name in MESH_AXES}
    given = " × ".join(f"mesh.{name}={size}" for name, size in shape.items() if size != 1) or "A mesh of ones"
    if list(shape.values()).count(-1) > 1 or any(size < 1 and size != -1 for size in shape.values()):
        raise UserError(f"{given}: sizes must be positive, and only one may be -1. By default mesh.fsdp is.")
    fixed = math.prod(size for size in shape.values() if size != -1)
    if fixed == devices or (-1 in shape.values() and devices % fixed == 0):
        return [devices // fixed if size == -1 else size for size in shape.values()]
    fixes = [
        f"mesh.{name}={divisors(devices * size // fixed) if -1 in shape.values() else devices * size // fixed}"
        for name, size in shape.items()
        if size > 1 and devices * size % fixed == 0
    ]
    raise UserError(
        f"{given} cannot be laid over {devices} device(s). The sizes must multiply to {devices}; one may be -1 to take"
        " what is left." + (f" This would do: {'; or '.join(fixes)}." if fixes else "")
    )


def _layout(mesh: Any, platform: str, sizes: Mapping[str, Any], architecture: str) -> Layout:
    rules = dict(RULES)
    for axis, names in dict(sizes.get("rules", {})).items():
        check_choice("A key of mesh.rules", axis, RULES)
        rules[axis] = tuple(dict.fromkeys(filter(None, names.split("+") if isinstance(names, str) else names)))
        for name in rules[axis]:
            check_choice(f"An axis in mesh.rules.{axis}", name, MESH_AXES)
    layout = Layout(mesh, platform, tuple(rules.items()), architecture)

    # These are split at the same time, by code that names its collectives.
    for group in (("rows", "length", "layers", "heads"), ("rows", "length", "layers", "mlp")):
        names = [name for axis in group for name in layout.mesh_axes(axis)]
        if twice := [name for name in names if names.count(name) > 1]:
            raise UserError(f"mesh.rules gives {twice[0]} to more than one of {', '.join(group)}. Give it to one.")
    if stray := set(layout.mesh_axes("experts")) - set(layout.mesh_axes("batch")):
        raise UserError(f"mesh.rules splits experts over {min(stray)}, which must then split rows or length too.")
    return layout

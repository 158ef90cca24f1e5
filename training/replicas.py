"""Data-parallel replicas that each keep a gradient of their own until the step's end.

Left to itself, the partitioner sums a weight's gradient over `mesh.data` wherever it is computed: at every layer of
every microbatch, over the slowest links. So the model is mapped over an axis of replicas, and the gradient gets that
axis too. It is split over the replicas' devices, so a device still holds one shard of one gradient.
"""

import dataclasses
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax.sharding import NamedSharding

from ..layers.parameters import Params
from ..sharding import Layout


@dataclasses.dataclass(frozen=True)
class Replicas:
    """The groups of devices that hold the same weights and take other rows. With one group, nothing changes shape."""

    layout: Layout

    @property
    def axes(self) -> tuple[str, ...]:
        """The mesh axes that split the rows and nothing else. Under the default rules that is `data`."""
        others = {name for axis, names in self.layout.rules if axis != "rows" for name in names}
        return tuple(name for name in self.layout.mesh_axes("rows") if name not in others)

    @property
    def count(self) -> int:
        return math.prod(self.layout.mesh.shape[name] for name in self.axes)

    @property
    def inner_layout(self) -> Layout:
        """The layout within one replica."""
        rules = dict(self.layout.rules)
        rules["rows"] = tuple(name for name in rules["rows"] if name not in self.axes)
        return dataclasses.replace(self.layout, rules=tuple(rules.items()))

    def gradient_like(self, params: Params) -> Params:
        """Returns the shape, dtype and sharding of all replicas' gradients of `params`."""
        if not self.axes:
            return params

        def like(axis: int, weight: jax.ShapeDtypeStruct) -> jax.ShapeDtypeStruct:
            shape, spec = list(weight.shape), list(weight.sharding.spec)
            shape.insert(axis, self.count)
            spec.insert(axis, self.axes)
            return jax.ShapeDtypeStruct(shape, weight.dtype, sharding=NamedSharding(self.layout.mesh, jax.P(*spec)))

        return {name: like(_replica_axis(name), weight) for name, weight in params.items()}

    def broadcast(self, params: Params) -> Params:
        """Returns `params` with an axis of replicas. A device's shard stays the same, so nothing is sent."""
        if not self.axes:
            return params

        def copies(axis: int, weight: jax.Array) -> jax.Array:
            shape = (*weight.shape[:axis], self.count, *weight.shape[axis:])
            return jnp.broadcast_to(jnp.expand_dims(weight, axis), shape)

        return {name: copies(_replica_axis(name), weight) for name, weight in params.items()}

    def sum(self, gradient: Params) -> Params:
        """Returns the sum of the replicas' gradients, which is one all-reduce of each device's shard."""
        return {name: each.sum(_replica_axis(name)) for name, each in gradient.items()} if self.axes else gradient

    def map(self, function: Callable[[Params, Any], Any], copies: Params, rows: Any) -> Any:
        """Returns `function(copies, rows)`, of which each replica computes its own rows' part with its own copies.

        `copies` comes from `broadcast`. The arrays of `rows` and of the result begin with the batch's axis. `function`
        must place its arrays by `inner_layout`.
        """
        if not self.axes:
            return function(copies, rows)
        # The batch is viewed as one axis for each mesh axis that splits it, so that no row leaves its device.
        names = self.layout.mesh_axes("batch")
        sizes = [self.layout.mesh.shape[name] for name in names]
        outer, front = [names.index(name) for name in self.axes], range(len(self.axes))
        reordered = [sizes[index] for index in outer] + [size for index, size in enumerate(sizes) if index not in outer]

        def split(array: jax.Array) -> jax.Array:
            by_axis = jnp.moveaxis(array.reshape(*sizes, -1, *array.shape[1:]), outer, front)
            return by_axis.reshape(self.count, -1, *array.shape[1:])

        def join(array: jax.Array) -> jax.Array:
            by_axis = jnp.moveaxis(array.reshape(*reordered, -1, *array.shape[2:]), front, outer)
            return self.layout.constrain(by_axis.reshape(-1, *array.shape[2:]), "batch")

        in_axes = {name: _replica_axis(name) for name in copies}, 0
        mapped = jax.vmap(function, in_axes, spmd_axis_name=self.axes)
        return jax.tree.map(join, mapped(copies, jax.tree.map(split, rows)))


def _replica_axis(name: str) -> int:
    """Returns where a gradient has its replicas: after any layers, since only there can a scan add to it in place."""
    return 1 if name.startswith("blocks.") else 0

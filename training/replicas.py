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
    """The groups of devices that hold the same weights but different rows. With one group, no axis is added."""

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

    def abstract_gradient(self, abstract_params: Params) -> Params:
        """Returns the shapes, dtypes and shardings of the gradient, which has an axis of replicas."""
        if not self.axes:
            return abstract_params

        def with_axis(axis: int, weight: jax.ShapeDtypeStruct) -> jax.ShapeDtypeStruct:
            shape, spec = list(weight.shape), list(weight.sharding.spec)
            shape.insert(axis, self.count)
            spec.insert(axis, self.axes)
            return jax.ShapeDtypeStruct(shape, weight.dtype, sharding=NamedSharding(self.layout.mesh, jax.P(*spec)))

        return {name: with_axis(_replica_axis(name), weight) for name, weight in abstract_params.items()}

    def broadcast(self, params: Params) -> Params:
        """Returns `params` with an axis of replicas. A device's shard stays the same, so nothing is sent."""
        if not self.axes:
            return params

        def with_axis(axis: int, weight: jax.Array) -> jax.Array:
            shape = (*weight.shape[:axis], self.count, *weight.shape[axis:])
            return jnp.broadcast_to(jnp.expand_dims(weight, axis), shape)

        return {name: with_axis(_replica_axis(name), weight) for name, weight in params.items()}

    def sum(self, gradient: Params) -> Params:
        """Returns the sum of the replicas' gradients, which is one all-reduce of each device's shard."""
        if not self.axes:
            return gradient
        return {name: array.sum(_replica_axis(name)) for name, array in gradient.items()}

    def map(self, function: Callable[[Params, Any], Any], replica_params: Params, rows: Any) -> Any:
        """Calls `function(params, rows)` on each replica, with its own weights and rows, and joins the results.

        `replica_params` comes from `broadcast`. The arrays of `rows` and of the result begin with the batch's axis.
        `function` must place its arrays by `inner_layout`.
        """
        if not self.axes:
            return function(replica_params, rows)
        # The batch's axis is viewed as one axis for each mesh axis that splits it, and the replicas' axes are moved to
        # the front. That way no row leaves its device.
        batch_axes = self.layout.mesh_axes("batch")
        sizes = [self.layout.mesh.shape[name] for name in batch_axes]
        replica_dims = [batch_axes.index(name) for name in self.axes]
        other_dims = [dim for dim in range(len(sizes)) if dim not in replica_dims]
        moved_sizes = [sizes[dim] for dim in replica_dims + other_dims]
        front = range(len(self.axes))

        def split(array: jax.Array) -> jax.Array:
            """Reshapes [rows, ...] to [replicas, rows of one replica, ...]."""
            by_axis = jnp.moveaxis(array.reshape(*sizes, -1, *array.shape[1:]), replica_dims, front)
            return by_axis.reshape(self.count, -1, *array.shape[1:])

        def join(array: jax.Array) -> jax.Array:
            """Undoes `split`."""
            by_axis = jnp.moveaxis(array.reshape(*moved_sizes, -1, *array.shape[2:]), front, replica_dims)
            return self.layout.constrain(by_axis.reshape(-1, *array.shape[2:]), "batch")

        param_axes = {name: _replica_axis(name) for name in replica_params}
        mapped = jax.vmap(function, in_axes=(param_axes, 0), spmd_axis_name=self.axes)
        return jax.tree.map(join, mapped(replica_params, jax.tree.map(split, rows)))


def _replica_axis(name: str) -> int:
    """Returns the position of the replicas' axis. It follows the layers' axis, so that a scan can add in place."""
    return 1 if name.startswith("blocks.") else 0

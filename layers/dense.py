"""The dense layer and the embedding table."""

import jax
from flax import nnx
from jax.ad_checkpoint import checkpoint_name
from jax.sharding import NamedSharding

from .matmul import cast, matmul
from .parameters import parameter
from .weight import MatmulOptions


class Dense(nnx.Module):
    """A linear layer, y = x Wᵀ + b. The weight is stored as [out, in], as in most checkpoints.

    `axes` names the logical axes of the input and the output, in that order. `std` is that of a random initialization.
    """

    def __init__(
        self, in_features: int, out_features: int, axes: tuple[str | None, str | None], std: float, bias: bool = False
    ):
        in_axis, out_axis = axes
        self.axes = (out_axis, in_axis)  # of the weight
        self.weight = parameter((out_features, in_features), self.axes, std=std, is_matrix=True)
        self.bias = parameter((out_features,), (out_axis,)) if bias else None

    def __call__(self, x: jax.Array, options: MatmulOptions) -> jax.Array:
        """Maps x [..., in] to [..., out], in `options.dtype`."""
        y = matmul(x, self.weight.get_value(), options._replace(axes=self.axes))
        y = checkpoint_name(y, "dense")  # a remat policy may save it by this name
        return y if self.bias is None else y + self.bias.get_value().astype(y.dtype)


class Embedding(nnx.Module):
    """A table [entries, width] of learned vectors. `axis` is the logical axis of its entries."""

    def __init__(self, entries: int, width: int, axis: str | None, std: float):
        self.axes = (axis, "embed")
        self.weight = parameter((entries, width), self.axes, std=std, is_matrix=True)

    def __call__(self, ids: jax.Array, options: MatmulOptions) -> jax.Array:
        """Looks up ids [batch, tokens], and returns [batch, tokens, width] in `options.dtype`."""
        table, layout = self.weight.get_value(), options.layout
        if layout is None or layout.mesh.size == 1:
            return cast(table[ids], options.dtype)

        # Devices that share the table's width each look up their columns for all their ids, and then exchange them.
        # That sends far less than the table, and involves no other device. The partitioner does not find it by itself.
        entry_axes, width_axes = map(_mesh_axes, layout.spec(table.shape, self.axes))
        batch_axes = _mesh_axes(layout.spec(ids.shape, ("batch",))[0])
        batch_axes = tuple(name for name in batch_axes if name not in entry_axes + width_axes)

        def shard(array: jax.Array, spec: jax.P) -> jax.Array:
            return jax.lax.with_sharding_constraint(array, NamedSharding(layout.mesh, spec))

        ids = shard(ids, jax.P(batch_axes))
        columns = shard(cast(table[ids], options.dtype), jax.P(batch_axes, None, width_axes))
        return layout.constrain(columns, "batch", None, None)


def _mesh_axes(entry: str | tuple[str, ...] | None) -> tuple[str, ...]:
    """Returns the mesh axes in one entry of a `PartitionSpec`."""
    return (entry,) if isinstance(entry, str) else entry or ()

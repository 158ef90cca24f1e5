"""The dense layer and the embedding table."""

import dataclasses
import functools
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from jax.ad_checkpoint import checkpoint_name
from jax.sharding import NamedSharding
from jax.typing import DTypeLike

from ..kernels.grouped import grouped_matmul
from ..sharding import Axes
from .parameters import parameter
from .weight import MatmulOptions, Weight


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class LeftOperand(Weight):
    """A weight that is the left operand of its products.

    A CPU repacks the right operand for each product, which for a few tokens costs more than the arithmetic.
    """

    array: jax.Array

    @property
    def shape(self) -> tuple[int, ...]:
        return self.array.shape

    @property
    def dtype(self) -> Any:
        return self.array.dtype

    def materialize(self) -> jax.Array:
        return self.array

    def matmul(self, x: jax.Array, use: MatmulOptions) -> jax.Array:
        apart = jax.lax.optimization_barrier  # or the compiler folds the transposes back in
        columns = apart(x.reshape(-1, x.shape[-1]).T)
        y = jnp.matmul(cast(self.array, x.dtype), columns, precision=_precision(x), preferred_element_type=use.dtype)
        return apart(y).T.reshape(*x.shape[:-1], -1)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Redirected(Weight):
    """A weight whose gradient goes to another array, `sink`, which has its shape and whose values are never read.

    Under `vmap`, a mapped sink gives each member of the batch its own gradient of a weight that they share.
    """

    array: jax.Array
    sink: jax.Array

    @property
    def shape(self) -> tuple[int, ...]:
        return self.array.shape

    @property
    def dtype(self) -> Any:
        return self.array.dtype

    def materialize(self) -> jax.Array:
        return _redirect(self.array, self.sink)

    def matmul(self, x: jax.Array, use: MatmulOptions) -> jax.Array:
        if use.sizes is not None:
            return matmul(x, self.materialize(), use)
        return _dense_matmul(x, self.array, self.sink.astype(x.dtype), use)

    def for_experts(self, axes: Axes) -> tuple[Any, list[Axes]]:
        return self, [axes, axes]


@jax.custom_jvp
def _redirect(array: jax.Array, sink: jax.Array) -> jax.Array:
    return jax.lax.select(False, sink, array)  # `array`, but mapped wherever `sink` is; the compiler folds it


_redirect.defjvp(lambda primals, tangents: (_redirect(*primals), tangents[1]))


def matmul(x: jax.Array, weight: jax.Array | Weight, use: MatmulOptions) -> jax.Array:
    """x [..., in] times weight [out, in], in x's dtype. Every dense product of the model goes through here."""
    if isinstance(weight, Weight):
        return weight.matmul(x, use)
    if use.sizes is not None:
        return grouped_matmul(x, weight, use.sizes, use.platform)
    return _dense_matmul(x, weight, None, use)


def _dense_matmul(x: jax.Array, weight: jax.Array, sink: jax.Array | None, use: MatmulOptions) -> jax.Array:
    home = use.layout.sharding(weight.shape, use.axes) if use.layout and use.layout.shards("embed") > 1 else None
    return _matmul(x, cast(weight, x.dtype), sink, use.dtype, home, use.platform == "cpu")


def cast(weight: jax.Array, dtype: DTypeLike) -> jax.Array:
    """Returns `weight` in `dtype`, with a rounding to bfloat16 that the compiler keeps.

    XLA may skip the rounding of a plain cast, and float32 weights would then give other results than their bfloat16
    copy in a reference model. The TPU compiler would also cast all layers' weights before the scan.
    """
    if weight.dtype == jnp.float32 and dtype == jnp.bfloat16:
        weight = jax.lax.reduce_precision(weight, exponent_bits=8, mantissa_bits=7)
    return weight.astype(dtype)


def _precision(x: jax.Array) -> str | None:
    return "highest" if x.dtype == jnp.float32 else None  # accelerators would otherwise round the operands


@functools.partial(jax.custom_vjp, nondiff_argnums=(3, 4, 5))
def _matmul(
    x: jax.Array, weight: jax.Array, sink: jax.Array | None, dtype: DTypeLike, home: Any, on_cpu: bool
) -> jax.Array:
    """Returns x times the weight, whose gradient goes to `sink` if there is one.

    `home` is the weight's sharding, where that gradient should be summed over the devices without delay.
    """
    return jnp.einsum("...i,oi->...o", x, weight, precision=_precision(x), preferred_element_type=dtype)


def _matmul_forward(x: jax.Array, weight: jax.Array, sink: jax.Array | None, *static: Any) -> tuple[jax.Array, tuple]:
    redirected = None if sink is None else ()  # an empty pytree, since a bool would be saved as an array
    return _matmul(x, weight, None, *static), (x, weight, redirected)


def _matmul_backward(_: DTypeLike, home: Any, on_cpu: bool, saved: tuple, dy: jax.Array) -> tuple:
    """The weight's gradient has to transpose its left operand, which is slow on a CPU. So the narrower goes left."""
    x, weight, redirected = saved
    dy, tokens = dy.astype(x.dtype), tuple(range(x.ndim - 1))
    outer = functools.partial(jnp.tensordot, axes=(tokens, tokens), precision=_precision(x))
    if on_cpu and x.shape[-1] < dy.shape[-1]:
        apart = jax.lax.optimization_barrier  # or the compiler folds the transposes back in
        d_weight = apart(jnp.tensordot(apart(jnp.moveaxis(x, -1, 0)), dy, len(tokens))).T
    else:
        d_weight = outer(x, dy).T if x.shape[-1] < dy.shape[-1] else outer(dy, x)
    dx = jnp.matmul(dy, weight, precision=_precision(x))
    if home is not None:
        # Left alone, the TPU compiler keeps every matrix's whole gradient until the end of the layer.
        dx, d_weight = jax.lax.optimization_barrier((dx, jax.lax.with_sharding_constraint(d_weight, home)))
    return (dx, d_weight, None) if redirected is None else (dx, None, d_weight)


_matmul.defvjp(_matmul_forward, _matmul_backward)


class Dense(nnx.Module):
    """Weights are stored [out, in], as in most checkpoints."""

    def __init__(self, inputs: int, outputs: int, axes: tuple[str | None, str | None], std: float, bias: bool = False):
        self.axes = axes[::-1]
        self.weight = parameter((outputs, inputs), self.axes, std)
        self.bias = parameter((outputs,), axes[1:]) if bias else None

    def __call__(self, x: jax.Array, use: MatmulOptions) -> jax.Array:
        y = checkpoint_name(matmul(x, self.weight.get_value(), use._replace(axes=self.axes)), "dense")
        return y if self.bias is None else y + self.bias.get_value().astype(y.dtype)


class Embedding(nnx.Module):
    def __init__(self, entries: int, width: int, axis: str | None, std: float):
        self.axes = (axis, "embed")
        self.weight = parameter((entries, width), self.axes, std)

    def __call__(self, ids: jax.Array, use: MatmulOptions) -> jax.Array:
        """Returns the rows of ids [batch, tokens], as [batch, tokens, width] in `use.dtype`.

        Devices that share the table's width each look up their columns for all their ids, and then exchange them. That
        sends far less than the table, and involves no other device. The partitioner does not find this way by itself.
        """
        table, layout = self.weight.get_value(), use.layout
        if layout is None or layout.mesh.size == 1:
            return cast(table[ids], use.dtype)
        entries, width = map(_names, layout.spec(table.shape, self.axes))
        batch = tuple(name for name in _names(layout.spec(ids.shape, ("batch",))[0]) if name not in entries + width)

        def place(array: jax.Array, *spec: tuple[str, ...] | None) -> jax.Array:
            return jax.lax.with_sharding_constraint(array, NamedSharding(layout.mesh, jax.P(*spec)))

        columns = place(cast(table[place(ids, batch)], use.dtype), batch, None, width)
        return layout.constrain(columns, "batch", None, None)


def _names(entry: str | tuple[str, ...] | None) -> tuple[str, ...]:
    """Returns the mesh axes in one entry of a `PartitionSpec`."""
    return (entry,) if isinstance(entry, str) else entry or ()

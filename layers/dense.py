"""The dense layer and the embedding table."""

import dataclasses
import functools
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from jax.ad_checkpoint import checkpoint_name
from jax.typing import DTypeLike

from ..kernels.grouped import grouped_matmul
from .parameters import parameter
from .weight import Use, Weight


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Leading(Weight):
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

    def matmul(self, x: jax.Array, use: Use) -> jax.Array:
        apart = jax.lax.optimization_barrier  # or the compiler folds the transposes back in
        columns = apart(x.reshape(-1, x.shape[-1]).T)
        y = jnp.matmul(cast(self.array, x.dtype), columns, precision=_precision(x), preferred_element_type=use.dtype)
        return apart(y).T.reshape(*x.shape[:-1], -1)


def matmul(x: jax.Array, weight: jax.Array | Weight, use: Use) -> jax.Array:
    """x [..., in] times weight [out, in], in x's dtype. Every dense product of the model goes through here."""
    if isinstance(weight, Weight):
        return weight.matmul(x, use)
    if use.sizes is not None:
        return grouped_matmul(x, weight, use.sizes, use.platform)
    sharded = use.platform == "tpu" and use.layout is not None and use.layout.shards("embed") > 1
    home = use.layout.sharding(weight.shape, use.axes) if use.layout and sharded else None
    return _matmul(x, cast(weight, x.dtype), use.dtype, home, use.platform == "cpu")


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


@functools.partial(jax.custom_vjp, nondiff_argnums=(2, 3, 4))
def _matmul(x: jax.Array, weight: jax.Array, dtype: DTypeLike, home: Any, on_cpu: bool) -> jax.Array:
    """`home` is the weight's sharding, where its gradient should be summed over the devices without delay."""
    return jnp.einsum("...i,oi->...o", x, weight, precision=_precision(x), preferred_element_type=dtype)


def _matmul_backward(_: DTypeLike, home: Any, on_cpu: bool, saved: tuple[jax.Array, jax.Array], dy: jax.Array) -> tuple:
    """The weight's gradient has to transpose its left operand, which is slow on a CPU. So the narrower goes left."""
    x, weight = saved
    dy, tokens = dy.astype(x.dtype), tuple(range(x.ndim - 1))
    outer = functools.partial(jnp.tensordot, axes=(tokens, tokens), precision=_precision(x))
    if on_cpu and x.shape[-1] < dy.shape[-1]:
        apart = jax.lax.optimization_barrier  # or the compiler folds the transposes back in
        d_weight = apart(jnp.tensordot(apart(jnp.moveaxis(x, -1, 0)), dy, len(tokens))).T
    else:
        d_weight = outer(x, dy).T if x.shape[-1] < dy.shape[-1] else outer(dy, x)
    dx = jnp.matmul(dy, weight, precision=_precision(x))
    if home is None:
        return dx, d_weight
    # Left alone, the TPU compiler keeps every matrix's whole gradient until the end of the layer.
    return jax.lax.optimization_barrier((dx, jax.lax.with_sharding_constraint(d_weight, home)))


_matmul.defvjp(lambda x, weight, *static: (_matmul(x, weight, *static), (x, weight)), _matmul_backward)


class Dense(nnx.Module):
    """Weights are stored [out, in], as in most checkpoints."""

    def __init__(self, inputs: int, outputs: int, axes: tuple[str | None, str | None], std: float, bias: bool = False):
        self.axes = axes[::-1]
        self.weight = parameter((outputs, inputs), self.axes, std)
        self.bias = parameter((outputs,), axes[1:]) if bias else None

    def __call__(self, x: jax.Array, use: Use) -> jax.Array:
        y = checkpoint_name(matmul(x, self.weight.get_value(), use._replace(axes=self.axes)), "dense")
        return y if self.bias is None else y + self.bias.get_value().astype(y.dtype)


class Embedding(nnx.Module):
    def __init__(self, entries: int, width: int, axis: str | None, std: float):
        self.axes = (axis, "embed")
        self.weight = parameter((entries, width), self.axes, std)

    def __call__(self, ids: jax.Array, use: Use) -> jax.Array:
        """Returns the rows of ids [batch, tokens], as [batch, tokens, width] in `use.dtype`."""
        return cast(self.weight.get_value()[ids], use.dtype)

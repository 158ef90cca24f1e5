"""The dense layer and the embedding table."""

import dataclasses
import functools

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax.ad_checkpoint import checkpoint_name
from jax.typing import DTypeLike

from .parameters import parameter


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Transposed:
    """A weight [out, in] that is held as [in, out], the order in which a CPU multiplies it faster by a few tokens."""

    array: jax.Array

    def matmul(self, x: jax.Array, dtype: DTypeLike) -> jax.Array:
        return jnp.matmul(x, cast(self.array, x.dtype), precision=_precision(x), preferred_element_type=dtype)

    def __getitem__(self, rows: jax.Array) -> jax.Array:
        return jnp.moveaxis(self.array[:, rows], 0, -1)


def matmul(x: jax.Array, weight: jax.Array | Transposed, out_dtype: DTypeLike | None = None) -> jax.Array:
    """x [..., in] times weight [out, in], in x's dtype. Every dense product of the model goes through here."""
    if not isinstance(weight, jax.Array | np.ndarray):  # any other kind of weight multiplies itself
        return weight.matmul(x, out_dtype or x.dtype)
    return _matmul(x, cast(weight, x.dtype), out_dtype or x.dtype)


def cast(weight: jax.Array, dtype: DTypeLike) -> jax.Array:
    """Rounding apart changes no value, but keeps the TPU compiler from casting all layers' weights before the scan."""
    if weight.dtype == jnp.float32 and dtype == jnp.bfloat16:
        weight = jax.lax.reduce_precision(weight, exponent_bits=8, mantissa_bits=7)
    return weight.astype(dtype)


def _precision(x: jax.Array) -> str | None:
    return "highest" if x.dtype == jnp.float32 else None  # accelerators would otherwise round the operands


@functools.partial(jax.custom_vjp, nondiff_argnums=(2,))
def _matmul(x: jax.Array, weight: jax.Array, dtype: DTypeLike) -> jax.Array:
    return jnp.einsum("...i,oi->...o", x, weight, precision=_precision(x), preferred_element_type=dtype)


def _matmul_backward(_: DTypeLike, saved: tuple[jax.Array, jax.Array], dy: jax.Array) -> tuple[jax.Array, jax.Array]:
    """The weight's gradient has to transpose its left operand, which is slow on a CPU. So the narrower goes left."""
    x, weight = saved
    dy, tokens = dy.astype(x.dtype), tuple(range(x.ndim - 1))
    outer = functools.partial(jnp.tensordot, axes=(tokens, tokens), precision=_precision(x))
    d_weight = outer(x, dy).T if x.shape[-1] < dy.shape[-1] else outer(dy, x)
    return jnp.matmul(dy, weight, precision=_precision(x)), d_weight


_matmul.defvjp(lambda x, weight, dtype: (_matmul(x, weight, dtype), (x, weight)), _matmul_backward)


class Dense(nnx.Module):
    """Weights are stored [out, in], as in most checkpoints."""

    def __init__(self, inputs: int, outputs: int, axes: tuple[str | None, str | None], std: float, bias: bool = False):
        self.weight = parameter((outputs, inputs), axes[::-1], std)
        self.bias = parameter((outputs,), axes[1:]) if bias else None

    def __call__(self, x: jax.Array) -> jax.Array:
        y = checkpoint_name(matmul(x, self.weight.get_value()), "dense")
        return y if self.bias is None else y + self.bias.get_value().astype(y.dtype)


class Embedding(nnx.Module):
    def __init__(self, entries: int, width: int, axis: str | None, std: float):
        self.weight = parameter((entries, width), (axis, "embed"), std)

    def __call__(self, ids: jax.Array) -> jax.Array:
        return self.weight.get_value()[ids]

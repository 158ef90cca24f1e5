"""The dense layer and the embedding table."""

import jax
import jax.numpy as jnp
from flax import nnx
from jax.ad_checkpoint import checkpoint_name
from jax.typing import DTypeLike

from .parameters import parameter


def matmul(x: jax.Array, weight: jax.Array, out_dtype: DTypeLike | None = None) -> jax.Array:
    """x [..., in] times weight [out, in], in x's dtype. Every dense product of the model goes through here."""
    # Accelerators would otherwise round float32 operands.
    precision = "highest" if x.dtype == jnp.float32 else None
    return jnp.einsum(
        "...i,oi->...o", x, weight.astype(x.dtype), precision=precision, preferred_element_type=out_dtype or x.dtype
    )


class Dense(nnx.Module):
    """Weights are stored [out, in], as in most checkpoints; that is also the fast order for decoding on a CPU."""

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

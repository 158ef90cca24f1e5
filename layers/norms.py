"""RMSNorm (arXiv 1910.07467) and LayerNorm (arXiv 1607.06450), computed in float32."""

import jax
import jax.numpy as jnp
from flax import nnx

from .architecture import Architecture
from .parameters import parameter


class Norm(nnx.Module):
    def __init__(self, arch: Architecture, *shape: int):
        self.arch = arch
        shape = shape or (arch.hidden_size,)
        self.weight = parameter(shape, (None,) * len(shape), fill=1.0 - arch.norm_offset)
        self.bias = parameter(shape, (None,) * len(shape)) if arch.norm_bias else None

    def __call__(self, x: jax.Array) -> jax.Array:
        y = x.astype(jnp.float32)
        if self.arch.norm == "layer":
            y -= y.mean(-1, keepdims=True)
        y *= jax.lax.rsqrt(jnp.mean(y * y, -1, keepdims=True) + self.arch.norm_eps)
        y *= self.weight.get_value().astype(jnp.float32) + self.arch.norm_offset
        return (y if self.bias is None else y + self.bias.get_value()).astype(x.dtype)

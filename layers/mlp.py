"""The feed-forward layer, gated (arXiv 2002.05202) or plain."""

import functools
from collections.abc import Callable

import jax
from flax import nnx

from .architecture import Architecture
from .context import Context
from .dense import Dense

ACTIVATIONS: dict[str, Callable[[jax.Array], jax.Array]] = {
    "silu": jax.nn.silu,
    "gelu": functools.partial(jax.nn.gelu, approximate=False),
    "gelu_tanh": functools.partial(jax.nn.gelu, approximate=True),
    "relu": jax.nn.relu,
}


class MLP(nnx.Module):
    def __init__(self, arch: Architecture, size: int):
        self.arch = arch
        dense = functools.partial(Dense, std=arch.init_std, bias=arch.mlp_bias)
        self.gate = dense(arch.hidden_size, size, ("embed", "mlp")) if arch.gated else None
        self.up = dense(arch.hidden_size, size, ("embed", "mlp"))
        self.down = dense(size, arch.hidden_size, ("mlp", "embed"))

    def __call__(self, x: jax.Array, context: Context) -> jax.Array:
        activation = ACTIVATIONS[self.arch.activation]
        up = context.layout.constrain(self.up(x), "batch", None, "mlp")
        return self.down(activation(up) if self.gate is None else activation(self.gate(x)) * up)

"""The feed-forward layer, gated (arXiv 2002.05202) or plain."""

import functools
from collections.abc import Callable
from typing import Any

import jax
from flax import nnx

from ..kernels.mask import pad_to_blocks
from .architecture import Architecture
from .context import Context
from .dense import Dense
from .weight import MatmulOptions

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

    def __call__(self, x: jax.Array, context: Context, use: MatmulOptions) -> jax.Array:
        activation = ACTIVATIONS[self.arch.activation]
        up = context.layout.constrain(self.up(x, use), "batch", None, "mlp")
        return self.down(activation(up) if self.gate is None else activation(self.gate(x, use)) * up, use)


def in_chunks(layer: Callable[[Any], Any], inputs: Any, size: int) -> Any:
    """`layer(inputs)` for `size` tokens at a time, each chunk recomputed in the backward pass (arXiv 2305.19370)."""
    batch, length = jax.tree.leaves(inputs)[0].shape[:2]
    if not size or length <= size:
        return layer(inputs)

    def split(x: jax.Array) -> jax.Array:
        return pad_to_blocks(x, 1, size).reshape(batch, -1, size, *x.shape[2:]).swapaxes(0, 1)

    results = jax.lax.map(jax.checkpoint(layer, prevent_cse=False), jax.tree.map(split, inputs))
    return jax.tree.map(lambda y: y.swapaxes(0, 1).reshape(batch, -1, y.shape[-1])[:, :length], results)

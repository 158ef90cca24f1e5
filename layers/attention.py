"""Multi-head attention with grouped queries (arXiv 2305.13245).

The layer does the projections and RoPE. The softmax itself is the caller's `Attend` function: training passes
`attend_in_rows`, and serving passes one that reads and writes its paged KV cache.
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from flax import nnx

from ..kernels.attention import attention
from . import noise
from .architecture import Architecture
from .context import Context
from .dense import Dense
from .norms import Norm
from .positions import apply_rope
from .weight import MatmulOptions

NO_WINDOW = 2**30  # the window of a layer with full attention, in a model whose other layers have sliding windows


class LayerData(NamedTuple):
    """The inputs that differ between the layers of one scan, apart from their weights."""

    number: jax.Array  # int32 []: the layer's index in the model
    window: jax.Array | None  # int32 []: the size of the sliding window; None if no layer of the model has one
    cos_sin: jax.Array | None  # float32 [batch, 2, tokens, 1, rope_dim / 2]; None if the model has no RoPE
    matmul_options: MatmulOptions  # for the layer's products and its dropout


# attend(q, k, v, layer, cache) returns (output, cache).
# q and the output are [batch, tokens, heads, head_dim]; k and v are [batch, tokens, kv_heads, head_dim].
Attend = Callable[[jax.Array, jax.Array, jax.Array, LayerData, Any], tuple[jax.Array, Any]]


class Attention(nnx.Module):
    def __init__(self, arch: Architecture):
        self.arch = arch
        q_size, kv_size = arch.num_heads * arch.head_dim, arch.num_kv_heads * arch.head_dim
        dense = functools.partial(Dense, std=arch.init_std)
        self.q = dense(arch.hidden_size, q_size, axes=("embed", "heads"), bias=arch.qkv_bias)
        self.k = dense(arch.hidden_size, kv_size, axes=("embed", "kv_heads"), bias=arch.qkv_bias)
        self.v = dense(arch.hidden_size, kv_size, axes=("embed", "kv_heads"), bias=arch.qkv_bias)
        self.out = dense(q_size, arch.hidden_size, axes=("heads", "embed"), bias=arch.out_bias)
        self.q_norm = _qk_norm(arch, arch.num_heads)
        self.k_norm = _qk_norm(arch, arch.num_kv_heads)

    def __call__(
        self, x: jax.Array, layer: LayerData, attend: Attend, cache: Any, context: Context
    ) -> tuple[jax.Array, Any]:
        """Maps x [batch, tokens, hidden] to the same shape. Also returns the cache as `attend` has updated it."""
        arch, layout = self.arch, context.layout
        batch, tokens, _ = x.shape

        def project(dense: Dense, norm: Norm | None, head_axis: str) -> jax.Array:
            y = dense(x, layer.matmul_options)
            if arch.clip_qkv is not None:
                y = jnp.clip(y, -arch.clip_qkv, arch.clip_qkv)
            y = layout.constrain(y.reshape(batch, tokens, -1, arch.head_dim), "batch", None, head_axis, None)
            return y if norm is None else norm(y)

        q = project(self.q, self.q_norm, "heads")  # [batch, tokens, heads, head_dim]
        k = project(self.k, self.k_norm, "kv_heads")  # [batch, tokens, kv_heads, head_dim]
        if layer.cos_sin is not None:
            q = apply_rope(q, layer.cos_sin, arch)
            k = apply_rope(k, layer.cos_sin, arch)
        v = project(self.v, None, "kv_heads")  # [batch, tokens, kv_heads, head_dim]

        repeats = context.kv_heads(arch) // arch.num_kv_heads
        if repeats > 1:  # so that every tensor-parallel shard has whole KV heads
            k = layout.constrain(jnp.repeat(k, repeats, axis=2), "batch", None, "heads")
            v = layout.constrain(jnp.repeat(v, repeats, axis=2), "batch", None, "heads")

        output, cache = attend(q, k, v, layer, cache)  # [batch, tokens, heads, head_dim]
        return self.out(output.reshape(batch, tokens, -1), layer.matmul_options), cache


def _qk_norm(arch: Architecture, heads: int) -> Norm | None:
    """Returns the norm of the queries or the keys. It normalizes each head by itself, whatever its weight's shape."""
    if arch.qk_norm == "none":
        return None
    return Norm(arch, shape=(heads, arch.head_dim) if arch.qk_norm == "per_head" else (arch.head_dim,))


def attend_in_rows(
    position: jax.Array, reach: jax.Array, arch: Architecture, context: Context, index_in_row: jax.Array | None = None
) -> Attend:
    """Returns the `Attend` function for packed rows, in which query i sees key j if j <= i < reach[j]. It has no cache.

    The three arrays are int32 [batch, tokens]. `position` is a token's index in its sequence. `index_in_row` is its
    index in the row, i or j above, and is needed only if context parallelism has cut the rows into pieces.

    The function is also a pytree of those arrays, so that a pipeline can hand each stage the part for its own rows.
    """
    layout = context.layout
    slopes = jnp.array(arch.alibi_slopes) if arch.alibi_slopes else None

    def on_device(q: Any, k: Any, v: Any, row_arrays: Any, window: Any, slopes: Any, seeds: Any) -> jax.Array:
        position, reach, index_in_row = row_arrays
        return attention(
            q,
            k,
            v,
            position,
            reach,
            context.attention,
            window=window,
            slopes=slopes,
            index_in_row=index_in_row,
            seeds=seeds,
        )

    def attend(row_arrays: Any, q: jax.Array, k: jax.Array, v: jax.Array, layer: LayerData, cache: Any) -> Any:
        seeds = None
        if context.dropout.attention and layer.matmul_options.noise_seeds is not None:
            seeds = noise.attention_seeds(layer.matmul_options, heads=q.shape[2])
        qkv_spec = layout.spec(q.shape, ("batch", None, "heads"))
        batch_axes, _, head_axes = qkv_spec
        in_specs = (
            qkv_spec,
            qkv_spec,
            qkv_spec,
            jax.P(batch_axes),  # row_arrays
            jax.P(),  # window
            jax.P(head_axes),  # slopes
            jax.P(batch_axes, None, head_axes),  # seeds
        )
        kernel = layout.per_device(on_device, in_specs=in_specs, out_specs=qkv_spec)
        return kernel(q, k, v, row_arrays, layer.window, slopes, seeds), cache

    return jax.tree_util.Partial(attend, (position, reach, index_in_row))

"""The attention layer. What the queries attend to, a packed row or a cache, is the caller's `Attend` function."""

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
from .positions import rotate
from .weight import MatmulOptions

NO_WINDOW = 2**30


class LayerData(NamedTuple):
    """What differs between the layers of one scan, apart from their weights."""

    number: jax.Array
    window: jax.Array | None  # None where no layer of the model has one
    cos_sin: jax.Array | None
    use: MatmulOptions  # for its dense layers


# (q, k, v, layer, cache) -> (output, cache). q is [batch, tokens, heads, head_dim]; k and v have the KV heads.
Attend = Callable[[jax.Array, jax.Array, jax.Array, LayerData, Any], tuple[jax.Array, Any]]


class Attention(nnx.Module):
    def __init__(self, arch: Architecture):
        self.arch = arch
        dense = functools.partial(Dense, std=arch.init_std, bias=arch.qkv_bias)
        self.q = dense(arch.hidden_size, arch.num_heads * arch.head_dim, ("embed", "heads"))
        self.k = dense(arch.hidden_size, arch.num_kv_heads * arch.head_dim, ("embed", "kv_heads"))
        self.v = dense(arch.hidden_size, arch.num_kv_heads * arch.head_dim, ("embed", "kv_heads"))
        self.out = dense(arch.num_heads * arch.head_dim, arch.hidden_size, ("heads", "embed"), bias=arch.out_bias)

        def norm(heads: int) -> Norm | None:
            shape = (heads, arch.head_dim) if arch.qk_norm == "per_head" else (arch.head_dim,)
            return None if arch.qk_norm == "none" else Norm(arch, *shape)

        self.q_norm, self.k_norm = norm(arch.num_heads), norm(arch.num_kv_heads)

    def __call__(
        self, x: jax.Array, layer: LayerData, attend: Attend, cache: Any, context: Context
    ) -> tuple[jax.Array, Any]:
        arch = self.arch

        def project(dense: Dense, norm: Norm | None, axis: str) -> jax.Array:
            y = dense(x, layer.use)
            y = y if arch.clip_qkv is None else jnp.clip(y, -arch.clip_qkv, arch.clip_qkv)
            y = context.layout.constrain(y.reshape(*x.shape[:2], -1, arch.head_dim), "batch", None, axis, None)
            return y if norm is None else norm(y)

        q, k = project(self.q, self.q_norm, "heads"), project(self.k, self.k_norm, "kv_heads")
        if layer.cos_sin is not None:
            q, k = rotate(q, layer.cos_sin, arch), rotate(k, layer.cos_sin, arch)
        v = project(self.v, None, "kv_heads")
        if (repeats := context.kv_heads(arch) // arch.num_kv_heads) > 1:
            k, v = (context.layout.constrain(jnp.repeat(each, repeats, 2), "batch", None, "heads") for each in (k, v))
        output, cache = attend(q, k, v, layer, cache)
        return self.out(output.reshape(*x.shape[:2], -1), layer.use), cache


def attend_in_rows(
    position: jax.Array, reach: jax.Array, arch: Architecture, context: Context, place: jax.Array | None = None
) -> Attend:
    """Attention within packed rows: query i sees key j where j <= i < reach[j].

    The result is a pytree of the rows' arrays, so that a pipeline can hand each stage its own rows' part.
    """
    layout = context.layout
    slopes = jnp.array(arch.alibi_slopes) if arch.alibi_slopes else None

    def local(q: Any, k: Any, v: Any, tokens: Any, window: Any, slopes: Any, seeds: Any) -> jax.Array:
        position, reach, place = tokens
        return attention(
            q, k, v, position, reach, context.attention, window=window, slopes=slopes, place=place, seeds=seeds
        )

    def attend(tokens: Any, q: jax.Array, k: jax.Array, v: jax.Array, layer: LayerData, cache: Any) -> Any:
        heads = layout.spec(q.shape, ("batch", None, "heads"))
        drops = context.dropout.attention and layer.use.tag is not None
        seeds = noise.attention_seeds(layer.use, q.shape[2]) if drops else None
        specs = (heads, heads, heads, jax.P(heads[0]), jax.P(), jax.P(heads[2]), jax.P(heads[0], None, heads[2]))
        return layout.per_device(local, specs, heads)(q, k, v, tokens, layer.window, slopes, seeds), cache

    return jax.tree_util.Partial(attend, (position, reach, place))

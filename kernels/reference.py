"""Attention written out plainly, with the whole score matrix: what the other kernels are tested against."""

import jax
import jax.numpy as jnp

from .options import AttentionOptions


def attention(
    q: jax.Array,  # [B, T, H, D]
    k: jax.Array,  # [B, T, KV, D]
    v: jax.Array,  # [B, T, KV, D]
    position: jax.Array,  # [B, T]
    reach: jax.Array,  # [B, T]
    options: AttentionOptions,
    window: jax.Array | None = None,  # []
    slopes: jax.Array | None = None,  # [H]
) -> jax.Array:  # [B, T, H, D]
    """softmax(logits) v over the visible keys (arXiv 1706.03762); zeros for a query that sees none."""
    batch, length, heads, head_dim = q.shape
    kv_heads = k.shape[2]
    grouped = q.reshape(batch, length, kv_heads, heads // kv_heads, head_dim)

    i, j = jnp.arange(length)[:, None], jnp.arange(length)[None, :]
    distance = position[:, None, None, :, None] - position[:, None, None, None, :]  # [B, 1, 1, T, T]
    visible = (j <= i) & (i < reach[:, None, None, None, :])
    if window is not None:
        visible &= distance < window

    logits = options.scale * jnp.einsum("bihgd,bjhd->bhgij", grouped, k, preferred_element_type=jnp.float32)
    if options.soft_cap is not None:
        logits = options.soft_cap * jnp.tanh(logits / options.soft_cap)
    if slopes is not None:
        logits -= jax.lax.stop_gradient(slopes).reshape(kv_heads, -1, 1, 1) * distance
    weights = jax.nn.softmax(jnp.where(visible, logits, jnp.finfo(jnp.float32).min), axis=-1) * visible
    out = jnp.einsum("bhgij,bjhd->bihgd", weights.astype(v.dtype), v, preferred_element_type=jnp.float32)
    return out.reshape(q.shape).astype(q.dtype)

"""Attention over a forest of prefix trees, by any of the kernels."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax.ad_checkpoint import checkpoint_name

from . import blockwise, cudnn, flash_tpu, reference
from .dropout import WITH_DROPOUT
from .mask import Mask, forest_mask
from .options import AttentionOptions
from .ring import Ring

__all__ = ["AttentionOptions", "attention"]


def attention(
    q: jax.Array,  # [B, T, H, D]
    k: jax.Array,  # [B, T, KV, D]
    v: jax.Array,  # [B, T, KV, D]
    position: jax.Array,  # [B, T]
    reach: jax.Array,  # [B, T]
    options: AttentionOptions,
    *,
    window: jax.Array | None = None,  # []
    slopes: jax.Array | None = None,  # [H]
    place: jax.Array | None = None,  # [B, T]: the indices i and j, where this is a piece of a row
    seeds: jax.Array | None = None,  # uint32 [B, T, H]
) -> jax.Array:  # [B, T, H, D]
    """Softmax attention on one device's shard, in q's dtype. Query head h uses key head h // (H / KV).

        query i sees key j   iff   j <= i < reach[j]   and   position[i] - position[j] < window
        logit = cap * tanh(scale * q·k / cap) + slopes[h] * (position[j] - position[i])

    The cap is Gemma 2's (arXiv 2408.00118). The slopes are ALiBi's (arXiv 2108.12409) and get no gradient. A query that
    sees no key gives zeros. A remat policy that saves the name "attention" spares the tiled kernels a second forward.

    With `seeds`, a share `options.dropout` of the weights is dropped after the softmax. The draw is a function of the
    query's seed and the key's position, so it does not depend on the layout of the row.
    """
    if q.shape[2] % k.shape[2]:
        raise ValueError(f"{q.shape[2]} query heads cannot be shared out among {k.shape[2]} key heads")
    if seeds is not None and options.kernel not in WITH_DROPOUT:
        raise ValueError(f"the {options.kernel} kernel cannot drop attention weights")
    k, v = k.astype(q.dtype), v.astype(q.dtype)
    slopes = None if slopes is None else jnp.asarray(slopes, jnp.float32)
    kernel = {"reference": reference.attention, "cudnn": cudnn.attention}.get(options.kernel, _tiled)
    return kernel(q, k, v, forest_mask(position, reach, window, place)._replace(seeds=seeds), slopes, options)


def _kernel(options: AttentionOptions) -> Any:
    """It has forward(q, k, v, mask, slopes, options) -> (out, lse) and backward(…, out, lse, d_out) -> (dq, dk, dv)."""
    kernel: Any
    if options.kernel == "triton":
        from . import flash_triton as kernel  # Triton is optional
    else:
        kernel = {"blockwise": blockwise, "flash": flash_tpu}[options.kernel]
    return Ring(kernel) if options.ring else kernel


@functools.partial(jax.custom_vjp, nondiff_argnums=(5,))
def _tiled(
    q: jax.Array, k: jax.Array, v: jax.Array, mask: Mask, slopes: jax.Array | None, options: AttentionOptions
) -> jax.Array:
    return _kernel(options).forward(q, k, v, mask, slopes, options)[0]


def _tiled_forward(
    q: jax.Array, k: jax.Array, v: jax.Array, mask: Mask, slopes: jax.Array | None, options: AttentionOptions
) -> tuple[jax.Array, tuple]:
    out, lse = _kernel(options).forward(q, k, v, mask, slopes, options)
    out, lse = checkpoint_name(out, "attention"), checkpoint_name(lse, "attention")
    return out, (q, k, v, mask, slopes, out, lse)


def _tiled_backward(options: AttentionOptions, saved: tuple, d_out: jax.Array) -> tuple:
    q, k, v, mask, slopes, out, lse = saved
    return *_kernel(options).backward(q, k, v, mask, slopes, options, out, lse, d_out), None, None


_tiled.defvjp(_tiled_forward, _tiled_backward)

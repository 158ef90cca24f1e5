"""The arithmetic on one tile of scores, shared by the kernels that work block by block.

The online softmax and its backward pass follow FlashAttention-2 (arXiv 2307.08691). All of it is in float32.
"""

import jax
import jax.numpy as jnp

from .options import AttentionOptions

# Where a running maximum starts. It is finite so that a masked logit gives exp(-inf - LOWEST) = 0 and not NaN.
LOWEST = -1e30


def logits(dots: jax.Array, options: AttentionOptions, bias: jax.Array | None, seen: jax.Array | None) -> jax.Array:
    """cap * tanh(scale * dots / cap) + bias, and -inf where not `seen`."""
    cap = options.soft_cap
    x = dots * options.scale if cap is None else cap * jnp.tanh(dots * (options.scale / cap))
    if bias is not None:
        x += bias
    return x if seen is None else jnp.where(seen, x, -jnp.inf)


def advance(
    logits: jax.Array, peak: jax.Array, total: jax.Array, axis: int
) -> tuple[jax.Array, jax.Array, jax.Array, jax.Array]:
    """Takes a tile of logits, with keys along `axis`, into each query's running maximum and sum of exponentials.

    Returns the tile's unnormalised weights, the factor by which earlier weights shrink, and the new peak and total.
    """
    new_peak = jnp.maximum(peak, logits.max(axis, keepdims=True))
    weights = jnp.exp(logits - new_peak)
    shrink = jnp.exp(peak - new_peak)
    return weights, shrink, new_peak, shrink * total + weights.sum(axis, keepdims=True)


def finish(weighted: jax.Array, peak: jax.Array, total: jax.Array) -> tuple[jax.Array, jax.Array]:
    """The output and the log-sum-exp: zeros and -inf for a query that saw no key."""
    return weighted * (1 / jnp.where(total == 0, 1, total)), peak + jnp.log(total)


def backward_statistics(out: jax.Array, lse: jax.Array, d_out: jax.Array) -> tuple[jax.Array, jax.Array]:
    """What the backward pass needs per query, as [B, H, T]: a finite log-sum-exp, and delta = out · d_out."""
    delta = (out.astype(jnp.float32) * d_out.astype(jnp.float32)).sum(-1)
    return jnp.maximum(lse, LOWEST), delta.swapaxes(1, 2)


def dots_gradient(
    dots: jax.Array, weights: jax.Array, d_weights: jax.Array, delta: jax.Array, options: AttentionOptions
) -> jax.Array:
    """The cotangent of q·k: weights * (d_weights - delta) * d logit / d dots."""
    d_dots = weights * (d_weights - delta) * options.scale
    if options.soft_cap is not None:
        d_dots *= 1 - jnp.tanh(dots * (options.scale / options.soft_cap)) ** 2
    return d_dots

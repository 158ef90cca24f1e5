"""Random numbers that are a function of a token's tag, and so do not depend on where the token lies in a batch."""

import zlib

import jax
import jax.numpy as jnp

from ..kernels import dropout as hashed
from .weight import MatmulOptions


def seeds(use: MatmulOptions, purpose: str) -> jax.Array:
    """Returns a seed for each token, in this layer."""
    assert use.tag is not None
    layer = jnp.asarray(use.layer, jnp.uint32) + jnp.uint32(zlib.crc32(purpose.encode()))
    return hashed.mix(use.tag ^ hashed.mix(layer))


def uniform(seeds: jax.Array, columns: int, first: jax.Array | int = 0) -> jax.Array:
    """Returns [..., columns] in [0, 1)."""
    return hashed.uniform(seeds[..., None], jnp.arange(columns, dtype=jnp.uint32) + jnp.asarray(first, jnp.uint32))


def dropout(x: jax.Array, rate: float, use: MatmulOptions, purpose: str) -> jax.Array:
    """Zeroes a share `rate` of x [batch, tokens, width] and scales up the rest. Without tags it returns x."""
    if not rate or use.tag is None:
        return x
    return (x * hashed.dropout_scale(seeds(use, purpose)[..., None], jnp.arange(x.shape[-1]), rate)).astype(x.dtype)


def jitter(x: jax.Array, width: float, use: MatmulOptions) -> jax.Array:
    """Multiplies x by uniform noise within 1 ± `width` (arXiv 2101.03961). Without tags it returns x."""
    if not width or use.tag is None:
        return x
    return (x * (1 + width * (2 * uniform(seeds(use, "jitter"), x.shape[-1]) - 1))).astype(x.dtype)


def attention_seeds(use: MatmulOptions, heads: int) -> jax.Array:
    """Returns [batch, tokens, heads]: the seeds with which a kernel drops each query's attention weights."""
    return hashed.random_bits(seeds(use, "attention")[..., None], jnp.arange(heads))

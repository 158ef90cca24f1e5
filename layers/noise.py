"""Dropout and the other noise of training.

There is no PRNG key. Each token comes with a seed, `MatmulOptions.noise_seeds`, and its noise is a hash of that seed,
the layer and a name. So the noise does not depend on packing or on the mesh. Without seeds there is no noise.
"""

import zlib

import jax
import jax.numpy as jnp

from ..kernels import dropout as hashed
from .weight import MatmulOptions


def seeds(options: MatmulOptions, name: str) -> jax.Array:
    """Returns a uint32 seed for each token, for the noise called `name` in the layer `options.layer`."""
    assert options.noise_seeds is not None
    salt = jnp.asarray(options.layer, jnp.uint32) + jnp.uint32(zlib.crc32(name.encode()))
    return hashed.mix(options.noise_seeds ^ hashed.mix(salt))


def uniform(seeds: jax.Array, columns: int, first_column: jax.Array | int = 0) -> jax.Array:
    """Maps seeds [...] to float32 [..., columns] in [0, 1): each seed's random numbers, from `first_column` on."""
    seeds = seeds[..., None]
    return hashed.uniform(seeds, jnp.arange(columns, dtype=jnp.uint32) + jnp.asarray(first_column, jnp.uint32))


def dropout(x: jax.Array, rate: float, options: MatmulOptions, name: str) -> jax.Array:
    """Zeroes a share `rate` of x [batch, tokens, width], and scales up the rest. Equal names give equal masks."""
    if not rate or options.noise_seeds is None:
        return x
    scale = hashed.dropout_scale(seeds(options, name)[..., None], jnp.arange(x.shape[-1]), rate)
    return (x * scale).astype(x.dtype)


def jitter(x: jax.Array, width: float, options: MatmulOptions) -> jax.Array:
    """Multiplies x [batch, tokens, hidden] by uniform noise within 1 ± `width` (arXiv 2101.03961)."""
    if not width or options.noise_seeds is None:
        return x
    draws = uniform(seeds(options, "jitter"), x.shape[-1])
    return (x * (1 + width * (2 * draws - 1))).astype(x.dtype)


def attention_seeds(options: MatmulOptions, heads: int) -> jax.Array:
    """Returns uint32 [batch, tokens, heads]: the seeds with which a kernel drops each query's attention weights."""
    return hashed.random_bits(seeds(options, "attention")[..., None], jnp.arange(heads))

"""Draws random numbers from a hash, so that any tile of any kernel can draw its part, forward and backward alike."""

import jax
import jax.numpy as jnp

KERNELS_WITH_DROPOUT = ("reference", "blockwise")  # the kernels that can drop attention weights


def mix(x: jax.Array) -> jax.Array:
    """Scrambles uint32 values with MurmurHash3's finaliser."""
    x = (x ^ (x >> 16)) * jnp.uint32(0x85EBCA6B)
    x = (x ^ (x >> 13)) * jnp.uint32(0xC2B2AE35)
    return x ^ (x >> 16)


def random_bits(seeds: jax.Array, index: jax.Array) -> jax.Array:
    """Returns the uint32 at `index` in each seed's stream. The two arrays broadcast against each other."""
    return mix(seeds + index.astype(jnp.uint32) * jnp.uint32(0x9E3779B9))


def uniform(seeds: jax.Array, index: jax.Array) -> jax.Array:
    """Returns `random_bits` as float32 in [0, 1)."""
    return (random_bits(seeds, index) >> 8).astype(jnp.float32) * 2.0**-24


def dropout_scale(seeds: jax.Array, index: jax.Array, rate: float) -> jax.Array:
    """Returns dropout's factors in float32: 0 with the probability `rate`, and otherwise 1 / (1 − rate)."""
    return jnp.where(uniform(seeds, index) < rate, jnp.float32(0), jnp.float32(1 / (1 - rate)))

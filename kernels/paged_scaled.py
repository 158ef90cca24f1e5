"""Keys and values in 8 bits, each vector with a scale of its own: x ≈ scale * code, with scale ≥ max|x| / largest code.

A TPU pads a row to 128 bytes and a page to 8 rows, so scales stored next to the codes would add half to the cache of
one key head. Instead, the lowest bits of a vector's first few codes spell its scale, as the highest bits of a float32
after the sign. Those elements take the nearest code that ends in the right bit, so they are half as precise. For
vectors of 128 that adds about 16% to int8's error and 13% to fp8's, and a token is still one row, of exactly a byte an
element.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike


class _CacheFormat(NamedTuple):
    """The constants of one 8-bit dtype of the cache."""

    largest: float  # the largest value that a code stands for
    last_code: int  # the byte that stands for `largest`
    scale_bits: int  # 8 of exponent, and the rest of mantissa


# A float is as precise at any scale, so for fp8 a power of two will do.
FORMATS = {
    jnp.dtype(jnp.int8): _CacheFormat(largest=127, last_code=127, scale_bits=12),
    jnp.dtype(jnp.float8_e4m3fn): _CacheFormat(largest=448, last_code=126, scale_bits=8),
}
_INFINITY = 0x7F800000  # the bits of float32's infinity
_bitcast = jax.lax.bitcast_convert_type


def encode(x: jax.Array, dtype: DTypeLike) -> jax.Array:
    """Returns the int8 bytes of vectors [..., width]. A vector that holds NaN or infinity decodes as not finite."""
    largest, last_code, bits = FORMATS[jnp.dtype(dtype)]
    magnitude = jnp.abs(x.astype(jnp.float32))
    dropped_bits = 31 - bits
    # Compared as integers, because XLA's CPU back end may lose a NaN in a maximum of floats.
    absmax = _bitcast(_bitcast(magnitude, jnp.uint32).max(-1, keepdims=True), jnp.float32)
    exact_scale = _bitcast(absmax * (1 / largest), jnp.uint32)
    # The scale is rounded upwards to `bits` bits, so that nothing clips.
    scale_word = (jnp.minimum(exact_scale, _INFINITY).astype(jnp.int32) + 2**dropped_bits - 1) >> dropped_bits
    magnitude /= jnp.where(scale_word == 0, 1, _bitcast(scale_word << dropped_bits, jnp.float32))

    is_float = jnp.issubdtype(dtype, jnp.floating)
    if is_float:
        # The code before rounding. From 2^-6 up, e4m3 is float32 with a bias less by 120 and 20 fewer mantissa bits.
        magnitude = jnp.where(
            magnitude < 2**-6, magnitude * 2**9, (_bitcast(magnitude, jnp.int32) - (120 << 23)) / 2**20
        )
    magnitude = jnp.minimum(magnitude, last_code - 0.25)  # so that a tie does not round past the last code

    column = jnp.broadcast_to(jnp.arange(x.shape[-1]), x.shape)
    bit = (scale_word >> jnp.minimum(column, bits)) & 1  # the bit of the scale that this column's code must end in
    step = jnp.where(column < bits, 2, 1)
    code = jnp.round((magnitude - bit) / step).astype(jnp.int32) * step + bit
    return jnp.where(x < 0, code - 128 if is_float else -code, code).astype(jnp.int8)


def decode(x: jax.Array, dtype: DTypeLike, start: int = 0) -> jax.Array:
    """Returns bytes [n, columns] as float32, at the scale of the vector that begins at column `start`.

    It also runs inside a Pallas kernel.
    """
    bits = FORMATS[jnp.dtype(dtype)].scale_bits
    column = jax.lax.broadcasted_iota(jnp.int32, (1, x.shape[1]), 1) - start
    bit_value = jnp.where((column >= 0) & (column < bits), 1 << jnp.clip(column, 0, bits), 0)
    scale_word = ((x.astype(jnp.int32) & 1) * bit_value).sum(1, keepdims=True)
    codes = x if x.dtype == dtype else _bitcast(x, dtype)
    return codes.astype(jnp.float32) * _bitcast(scale_word << (31 - bits), jnp.float32)

"""x times a quantized matrix whose parts are arranged with the outputs first: the form in which a CPU serves.

The weights are then the left operand, which a CPU does not repack, and a core multiplies what it has expanded.
"""

import functools
import itertools
import math
import operator
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from .quant_formats import Format, Parts, block_scales, unpack

_TILE = 700_000  # weights expanded for one product: they fit the cache, and are enough for XLA to use its threads
_TERMS = 16  # of one unrolled sum. With many more, XLA cuts the fusion apart and compiles slowly.
_LANES = 8

_apart = lax.optimization_barrier  # or the compiler moves transposes and reshapes into the loops and products
_sum = functools.partial(functools.reduce, operator.add)


@functools.partial(jax.jit, static_argnames="format")
def arrange(parts: Parts, format: Format) -> Parts:
    """Parts as [..., out, n], and an output's codes plane by plane: interleaved, they unpack slowly under AVX-512."""
    parts = {name: part.swapaxes(-1, -2) for name, part in parts.items()}
    return parts | {"codes": _regroup(parts["codes"], (-1, format.planes, format.block // format.runs))}


@functools.partial(jax.jit, static_argnames="format")
def restore(parts: Parts, format: Format) -> Parts:
    """The inverse of `arrange`."""
    parts = parts | {"codes": _regroup(parts["codes"], (format.planes, -1, format.block // format.runs))}
    return {name: part.swapaxes(-1, -2) for name, part in parts.items()}


def _regroup(codes: jax.Array, axes: tuple[int, int, int]) -> jax.Array:
    """Reads the last axis as three, and swaps the first two of them."""
    return codes.reshape(*codes.shape[:-1], *axes).swapaxes(-3, -2).reshape(codes.shape)


@functools.partial(jax.jit, static_argnames="format")  # traced once for all layers of a shape
def product(x: jax.Array, parts: Parts, format: Format) -> jax.Array:
    """float32 [rows, blocks · block] -> [rows, out], with arranged parts."""
    scales = block_scales(parts)
    x = x.reshape(len(x), scales.shape[1], format.runs, format.block // format.runs)
    return (_one_row if len(x) == 1 else _in_tiles)(x, parts["codes"], scales, format)


def _one_row(x: jax.Array, codes: jax.Array, scales: jax.Array, format: Format) -> jax.Array:
    """Codes are unpacked in registers, inside a sum that is written out: XLA vectorizes no fused reduction.

    Its terms are the runs of a `group` of blocks, cut into `pieces` if they are few. What is left is a loop over
    neighbouring bytes. It has to be the result's last axis: merged with another, it stays scalar under AVX-512.
    """
    (out, blocks), width = scales.shape, x.shape[-1]
    lanes, most = math.gcd(width, _LANES), _TERMS // format.runs
    group = _largest_divisor(blocks, most)
    pieces = _largest_divisor(width // lanes, most // group)
    codes = codes.reshape(out, format.planes, -1, group, pieces, width // pieces)
    scales = scales.reshape(out, -1, group, 1)
    # Only a product keeps what makes x out of the loop, which would repeat it for each output. A barrier does not.
    x = (x.reshape(-1, lanes) @ jnp.eye(lanes)).reshape(-1, group, format.runs, pieces, width // pieces)

    def term(block: int, run: int, piece: int) -> jax.Array:
        planes = [codes[:, plane, :, block, piece] for plane in range(format.planes)]
        return x[:, block, run, piece] * unpack(planes, run, format, exact=False)

    places = list(itertools.product(range(format.runs), range(pieces)))
    sums = _sum(scales[:, :, block] * _sum(term(block, *place) for place in places) for block in range(group))
    sums = _apart(sums.reshape(-1, width // pieces))
    return (sums @ jnp.ones(width // pieces)).reshape(1, out, -1).sum(-1)  # a sum() first would take the fusion over


def _largest_divisor(number: int, most: int) -> int:
    return max(divisor for divisor in range(1, most + 1) if number % divisor == 0)


def _in_tiles(x: jax.Array, codes: jax.Array, scales: jax.Array, format: Format) -> jax.Array:
    """Expands a few outputs at a time, and multiplies them while they are in the cache. Each run has its product."""
    (out, blocks), (rows, _, runs, width) = scales.shape, x.shape
    columns = _apart([x[:, :, run].reshape(rows, -1).T for run in range(runs)])
    # With one tile there is no loop, and XLA does not vectorize the unpacking.
    count = max(math.ceil(out / max(_TILE // (blocks * format.block), 4 * rows)), 2)
    size = math.ceil(out / count)
    cut = functools.partial(lax.dynamic_slice, allow_negative_indices=False)

    def tile(index: Any, y: jax.Array) -> jax.Array:
        first = jnp.minimum(index * size, out - size)  # the last tile may overlap the one before
        whole = codes.reshape(out, format.planes, blocks, width)  # outside the loop, this can copy all the codes
        planes = [cut(whole, (first, plane, 0, 0), (size, 1, blocks, width))[:, 0] for plane in range(format.planes)]
        scale = cut(scales, (first, 0), (size, blocks))[..., None]
        values = (_apart(unpack(planes, run, format, exact=False) * scale).reshape(size, -1) for run in range(runs))
        return lax.dynamic_update_slice(y, _sum(map(jnp.matmul, values, columns)), (first, 0))

    return _apart(lax.fori_loop(0, count, tile, jnp.zeros((out, rows), jnp.float32))).T

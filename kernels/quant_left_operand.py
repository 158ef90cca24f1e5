"""Multiplies by a quantized matrix whose parts are arranged with the outputs first. A CPU serves in this layout.

The weights are then the left operand of the matmul, which a CPU does not repack, and each core multiplies the weights
that it has expanded itself.
"""

import functools
import math
import operator
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from .quant_formats import Parts, QuantFormat, block_scales, unpack

# The weights that are expanded for one product. They fit the cache, and are enough for XLA to use its threads.
_TILE_WEIGHTS = 700_000
_TERMS = 16  # terms in one unrolled sum. With many more, XLA cuts the fusion apart and compiles slowly.
_LANES = 8

_barrier = lax.optimization_barrier  # keeps XLA from moving transposes and reshapes into the loops and products
_sum = functools.partial(functools.reduce, operator.add)


@functools.partial(jax.jit, static_argnames="format")
def arrange(parts: Parts, format: QuantFormat) -> Parts:
    """Returns the parts as [..., out, n], with each output's codes ordered plane by plane.

    Interleaved planes would unpack slowly under AVX-512.
    """
    parts = {name: part.swapaxes(-1, -2) for name, part in parts.items()}
    return parts | {"codes": _regroup(parts["codes"], (-1, format.planes, format.block // format.runs))}


@functools.partial(jax.jit, static_argnames="format")
def restore(parts: Parts, format: QuantFormat) -> Parts:
    """Reverses `arrange`, and returns the parts as `quant_formats.py` describes them."""
    parts = parts | {"codes": _regroup(parts["codes"], (format.planes, -1, format.block // format.runs))}
    return {name: part.swapaxes(-1, -2) for name, part in parts.items()}


def _regroup(codes: jax.Array, axes: tuple[int, int, int]) -> jax.Array:
    """Reads the last axis as three, and swaps the first two of them."""
    return codes.reshape(*codes.shape[:-1], *axes).swapaxes(-3, -2).reshape(codes.shape)


@functools.partial(jax.jit, static_argnames="format")  # traced once for all layers of a shape
def product(x: jax.Array, parts: Parts, format: QuantFormat) -> jax.Array:
    """Returns float32 x [rows, blocks · block] times the matrix, as [rows, out]. The parts come from `arrange`."""
    scales = block_scales(parts)
    x = x.reshape(len(x), scales.shape[1], format.runs, format.block // format.runs)
    kernel = _one_row_product if len(x) == 1 else _tiled_product
    return kernel(x, parts["codes"], scales, format)


def _one_row_product(x: jax.Array, codes: jax.Array, scales: jax.Array, format: QuantFormat) -> jax.Array:
    """Returns the product for a single row of x [1, blocks, runs, width], as [1, out].

    Codes are unpacked in registers, inside a sum that is unrolled because XLA vectorizes no fused reduction. Its terms
    are the runs of a `group` of blocks, cut into `pieces` if they are few. What is left is a loop over neighbouring
    bytes. That loop has to be the result's last axis: merged with another, it stays scalar under AVX-512.
    """
    out, blocks = scales.shape
    width = x.shape[-1]
    lanes = math.gcd(width, _LANES)
    max_terms = _TERMS // format.runs
    group = _largest_divisor(blocks, max_terms)
    pieces = _largest_divisor(width // lanes, max_terms // group)
    codes = codes.reshape(out, format.planes, -1, group, pieces, width // pieces)
    scales = scales.reshape(out, -1, group, 1)
    # XLA would fuse the computation of x into the loop, and repeat it for each output. A product with the identity
    # prevents that, and a barrier does not.
    x = (x.reshape(-1, lanes) @ jnp.eye(lanes)).reshape(-1, group, format.runs, pieces, width // pieces)

    def term(block: int, run: int, piece: int) -> jax.Array:
        planes = [codes[:, plane, :, block, piece] for plane in range(format.planes)]
        return x[:, block, run, piece] * unpack(planes, run, format, exact=False)

    def block_sum(block: int) -> jax.Array:
        return _sum(term(block, run, piece) for run in range(format.runs) for piece in range(pieces))

    sums = _sum(scales[:, :, block] * block_sum(block) for block in range(group))
    sums = _barrier(sums.reshape(-1, width // pieces))
    # With sum() in place of the product with ones, XLA would fuse all of the above into a reduction.
    return (sums @ jnp.ones(width // pieces)).reshape(1, out, -1).sum(-1)


def _largest_divisor(number: int, limit: int) -> int:
    return max(divisor for divisor in range(1, limit + 1) if number % divisor == 0)


def _tiled_product(x: jax.Array, codes: jax.Array, scales: jax.Array, format: QuantFormat) -> jax.Array:
    """Returns the product for x [rows, blocks, runs, width], as [rows, out].

    It expands a few outputs at a time, and multiplies them while they are in the cache. Each run has its own product.
    """
    out, blocks = scales.shape
    rows, _, runs, width = x.shape
    columns = _barrier([x[:, :, run].reshape(rows, -1).T for run in range(runs)])
    # With one tile there is no loop, and XLA does not vectorize the unpacking.
    count = max(math.ceil(out / max(_TILE_WEIGHTS // (blocks * format.block), 4 * rows)), 2)
    size = math.ceil(out / count)
    cut = functools.partial(lax.dynamic_slice, allow_negative_indices=False)

    def tile(index: Any, y: jax.Array) -> jax.Array:
        first = jnp.minimum(index * size, out - size)  # the last tile may overlap the one before
        by_plane = codes.reshape(out, format.planes, blocks, width)  # outside the loop, this can copy all the codes
        planes = [cut(by_plane, (first, plane, 0, 0), (size, 1, blocks, width))[:, 0] for plane in range(format.planes)]
        scale = cut(scales, (first, 0), (size, blocks))[..., None]
        values = (_barrier(unpack(planes, run, format, exact=False) * scale).reshape(size, -1) for run in range(runs))
        return lax.dynamic_update_slice(y, _sum(map(jnp.matmul, values, columns)), (first, 0))

    return _barrier(lax.fori_loop(0, count, tile, jnp.zeros((out, rows), jnp.float32))).T

"""The grouped matmul of `grouped.py` for GPUs. The grid has room for any sizes; programs find their own group."""

import dataclasses

import jax
import jax.numpy as jnp
import triton
import triton.language as tl

from .gpu import Gpu, power_of_two
from .triton_call import Launch, call

_BAND = tl.constexpr(
    8
)  # tiles of rows that go through the columns together, so that both operands stay in the L2 cache


@dataclasses.dataclass(frozen=True)
class _Constants:
    n: int
    k: int
    block_m: int
    block_n: int
    block_k: int
    groups: int = 0
    slots: int = 0  # a power of two, above `groups`
    row_tiles: int = 0
    transpose: bool = False


def product(x: jax.Array, weight: jax.Array, sizes: jax.Array, transpose: bool, gpu: Gpu) -> jax.Array:
    """Each group's rows times its matrix, or its matrix transposed."""
    (rows, k), n, groups, tile = x.shape, weight.shape[1 if transpose else 2], len(sizes), gpu.tile("grouped")
    block_m = min(tile.m, power_of_two(2 * rows // groups + 1))  # in decoding a group has a few rows
    block_n, block_k = min(tile.n, power_of_two(n), 4 * block_m), min(tile.k, power_of_two(k))
    slots, row_tiles = power_of_two(groups + 1), rows // block_m + min(groups + 1, rows)
    sizes = jnp.pad(jnp.append(sizes, rows - sizes.sum()), (0, slots - groups - 1))  # the last group gets zeros
    constants = _Constants(n, k, block_m, block_n, block_k, groups, slots, row_tiles, transpose)
    out = jax.ShapeDtypeStruct((rows, n), x.dtype)
    return call(
        gpu, Launch(_product, (row_tiles * triton.cdiv(n, block_n),), tile, constants, (out,)), x, weight, sizes
    )[0]


def outer(a: jax.Array, b: jax.Array, sizes: jax.Array, gpu: Gpu) -> jax.Array:
    """aᵀ b over each group's rows."""
    n, k, tile = a.shape[1], b.shape[1], gpu.tile("grouped_outer")
    constants = _Constants(n, k, tile.k, min(tile.m, power_of_two(n)), min(tile.n, power_of_two(k)))
    grid = triton.cdiv(k, constants.block_k), triton.cdiv(n, constants.block_n), len(sizes)
    out = jax.ShapeDtypeStruct((len(sizes), n, k), a.dtype)
    return call(gpu, Launch(_outer, grid, tile, constants, (out,)), a, b, jnp.pad(jnp.cumsum(sizes), (1, 0)))[0]


@triton.jit
def _product(x: tl.tensor, weight: tl.tensor, sizes: tl.tensor, out: tl.tensor, C: tl.constexpr) -> None:
    per_band = _BAND * tl.cdiv(C.n, C.block_n)
    band, within = tl.program_id(0) // per_band * _BAND, tl.program_id(0) % per_band
    height = tl.minimum(C.row_tiles - band, _BAND)
    tile, n = band + within % height, within // height * C.block_n + tl.arange(0, C.block_n)

    slot = tl.arange(0, C.slots)
    size = tl.load(sizes + slot)
    tiles = tl.cdiv(size, C.block_m)
    group = tl.sum((tl.cumsum(tiles, 0) <= tile).to(tl.int32), 0)
    if group > C.groups:
        return
    first = tl.sum(tl.where(slot < group, size - tiles * C.block_m, 0), 0) + tile * C.block_m
    rows = (first + tl.arange(0, C.block_m))[:, None]
    own = rows < tl.sum(tl.where(slot <= group, size, 0), 0)

    x, matrix = x + rows.to(tl.int64) * C.k, weight + group.to(tl.int64) * C.n * C.k
    total = tl.full((C.block_m, C.block_n), 0, tl.float32)
    for step in range(tl.where(group < C.groups, (C.k + C.block_k - 1) // C.block_k, 0)):
        k = step * C.block_k + tl.arange(0, C.block_k)
        at = k[:, None] + n[None, :] * C.k if C.transpose else k[:, None] * C.n + n[None, :]
        right = tl.load(matrix + at, (k[:, None] < C.k) & (n[None, :] < C.n), 0.0)
        total = tl.dot(tl.load(x + k[None, :], own & (k[None, :] < C.k), 0.0), right, total)
    tl.store(out + rows.to(tl.int64) * C.n + n[None, :], total.to(out.dtype.element_ty), own & (n[None, :] < C.n))


@triton.jit
def _outer(a: tl.tensor, b: tl.tensor, edges: tl.tensor, out: tl.tensor, C: tl.constexpr) -> None:
    k = (tl.program_id(0) * C.block_k + tl.arange(0, C.block_k))[None, :]
    n = (tl.program_id(1) * C.block_n + tl.arange(0, C.block_n))[:, None]
    group = tl.program_id(2)
    end, total = tl.load(edges + group + 1), tl.full((C.block_n, C.block_k), 0, tl.float32)
    for first in range(tl.load(edges + group), end, C.block_m):
        rows = first + tl.arange(0, C.block_m)
        left = tl.load(a + rows.to(tl.int64)[None, :] * C.n + n, (rows[None, :] < end) & (n < C.n), 0.0)
        right = tl.load(b + rows.to(tl.int64)[:, None] * C.k + k, (rows[:, None] < end) & (k < C.k), 0.0)
        total = tl.dot(left, right, total)
    tl.store(
        out + group.to(tl.int64) * C.n * C.k + (n * C.k + k), total.to(out.dtype.element_ty), (n < C.n) & (k < C.k)
    )

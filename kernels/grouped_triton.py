"""The grouped matmul of `grouped.py` for GPUs. The grid has room for any sizes, and each program finds its group."""

import dataclasses

import jax
import jax.numpy as jnp
import triton
import triton.language as tl

from .gpu import Gpu, power_of_two
from .triton_call import call_triton
from .triton_launch import KernelLaunch

# This many tiles of rows go through the columns together, so that both operands stay in the L2 cache.
_BAND = tl.constexpr(8)


@dataclasses.dataclass(frozen=True)
class _GroupedConstants:
    """The compile-time constants `C` of both kernels. Rows lie along m, and a group's matrix has the axes n and k."""

    n: int
    k: int
    block_m: int
    block_n: int
    block_k: int
    # The rest are for `product` only.
    groups: int = 0
    slots: int = 0  # the length of the padded array of sizes: a power of two above `groups`
    row_tiles: int = 0  # the most tiles of rows that any sizes need
    transpose: bool = False


def product(x: jax.Array, weight: jax.Array, sizes: jax.Array, transpose: bool, gpu: Gpu) -> jax.Array:
    """Returns [M, N]: each group's rows of x [M, K] times its matrix, which is [N, K] if `transpose`, else [K, N]."""
    rows, k = x.shape
    n = weight.shape[1 if transpose else 2]
    groups = len(sizes)
    tile = gpu.tile("grouped")
    block_m = min(tile.m, power_of_two(2 * rows // groups + 1))  # in decoding, a group has only a few rows
    constants = _GroupedConstants(
        n=n,
        k=k,
        block_m=block_m,
        block_n=min(tile.n, power_of_two(n), 4 * block_m),
        block_k=min(tile.k, power_of_two(k)),
        groups=groups,
        slots=power_of_two(groups + 1),
        row_tiles=rows // block_m + min(groups + 1, rows),
        transpose=transpose,
    )
    # The unused rows form one more group, for which the kernel writes zeros.
    sizes = jnp.pad(jnp.append(sizes, rows - sizes.sum()), (0, constants.slots - groups - 1))
    launch = KernelLaunch(
        kernel=_grouped_product_kernel,
        grid=(constants.row_tiles * triton.cdiv(n, constants.block_n),),
        tile=tile,
        constants=constants,
        outputs=(jax.ShapeDtypeStruct((rows, n), x.dtype),),
    )
    return call_triton(gpu, launch, x, weight, sizes)[0]


def outer(a: jax.Array, b: jax.Array, sizes: jax.Array, gpu: Gpu) -> jax.Array:
    """Returns aᵀ b over each group's rows, as [E, N, K] for a [M, N] and b [M, K]."""
    n, k = a.shape[1], b.shape[1]
    tile = gpu.tile("grouped_outer")
    # This product sums over the rows, so they take the tile's k.
    constants = _GroupedConstants(
        n=n, k=k, block_m=tile.k, block_n=min(tile.m, power_of_two(n)), block_k=min(tile.n, power_of_two(k))
    )
    launch = KernelLaunch(
        kernel=_grouped_outer_kernel,
        grid=(triton.cdiv(k, constants.block_k), triton.cdiv(n, constants.block_n), len(sizes)),
        tile=tile,
        constants=constants,
        outputs=(jax.ShapeDtypeStruct((len(sizes), n, k), a.dtype),),
    )
    edges = jnp.pad(jnp.cumsum(sizes), (1, 0))
    return call_triton(gpu, launch, a, b, edges)[0]


@triton.jit
def _grouped_product_kernel(x: tl.tensor, weight: tl.tensor, sizes: tl.tensor, out: tl.tensor, C: tl.constexpr) -> None:
    """Computes one tile of the result. A tile's rows all belong to one group."""
    per_band = _BAND * tl.cdiv(C.n, C.block_n)
    band = tl.program_id(0) // per_band * _BAND
    within = tl.program_id(0) % per_band
    height = tl.minimum(C.row_tiles - band, _BAND)
    tile = band + within % height
    n = within // height * C.block_n + tl.arange(0, C.block_n)

    slot = tl.arange(0, C.slots)
    size = tl.load(sizes + slot)
    tiles = tl.cdiv(size, C.block_m)
    group = tl.sum((tl.cumsum(tiles, 0) <= tile).to(tl.int32), 0)
    if group > C.groups:  # these sizes need fewer tiles than the grid has
        return
    first = tl.sum(tl.where(slot < group, size - tiles * C.block_m, 0), 0) + tile * C.block_m
    rows = (first + tl.arange(0, C.block_m))[:, None]
    in_group = rows < tl.sum(tl.where(slot <= group, size, 0), 0)

    x += rows.to(tl.int64) * C.k
    matrix = weight + group.to(tl.int64) * C.n * C.k
    accumulator = tl.full((C.block_m, C.block_n), 0, tl.float32)
    for step in range(tl.where(group < C.groups, (C.k + C.block_k - 1) // C.block_k, 0)):
        k = step * C.block_k + tl.arange(0, C.block_k)
        offsets = k[:, None] + n[None, :] * C.k if C.transpose else k[:, None] * C.n + n[None, :]
        right = tl.load(matrix + offsets, (k[:, None] < C.k) & (n[None, :] < C.n), 0.0)
        accumulator = tl.dot(tl.load(x + k[None, :], in_group & (k[None, :] < C.k), 0.0), right, accumulator)
    pointers = out + rows.to(tl.int64) * C.n + n[None, :]
    tl.store(pointers, accumulator.to(out.dtype.element_ty), in_group & (n[None, :] < C.n))


@triton.jit
def _grouped_outer_kernel(a: tl.tensor, b: tl.tensor, edges: tl.tensor, out: tl.tensor, C: tl.constexpr) -> None:
    """Computes one tile of one group's aᵀ b. Group e has the rows from edges[e] to edges[e + 1]."""
    k = (tl.program_id(0) * C.block_k + tl.arange(0, C.block_k))[None, :]
    n = (tl.program_id(1) * C.block_n + tl.arange(0, C.block_n))[:, None]
    group = tl.program_id(2)
    end = tl.load(edges + group + 1)
    accumulator = tl.full((C.block_n, C.block_k), 0, tl.float32)
    for first in range(tl.load(edges + group), end, C.block_m):
        rows = first + tl.arange(0, C.block_m)
        left = tl.load(a + rows.to(tl.int64)[None, :] * C.n + n, (rows[None, :] < end) & (n < C.n), 0.0)
        right = tl.load(b + rows.to(tl.int64)[:, None] * C.k + k, (rows[:, None] < end) & (k < C.k), 0.0)
        accumulator = tl.dot(left, right, accumulator)
    pointers = out + group.to(tl.int64) * C.n * C.k + (n * C.k + k)
    tl.store(pointers, accumulator.to(out.dtype.element_ty), (n < C.n) & (k < C.k))

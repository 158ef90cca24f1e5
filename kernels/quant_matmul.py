"""Multiplies by a quantized matrix: the choice of a kernel, the gradient, and the plain-JAX kernels for a CPU."""

import functools
import operator
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import DTypeLike

from . import quant_tpu
from .gpu import Gpu
from .quant_formats import (
    Parts,
    QuantFormat,
    block_scales,
    decode,
    encode_activations,
    fusion_barrier,
    in_planes,
    unpack,
)

_TILE_WEIGHTS = 2**19  # weights that a CPU expands for one product: they fit its cache, and can be shared by threads
# With more rows than this a GPU is bound by arithmetic, so the matrix is expanded once for an ordinary matmul.
MAX_GPU_ROWS = 256


@functools.partial(jax.jit, static_argnames=("dtype", "format", "platform"))  # traced once for all layers of a shape
def quantized_matmul(
    x: jax.Array, parts: Parts, dtype: DTypeLike, format: QuantFormat, platform: str | Gpu
) -> jax.Array:
    """Returns x [..., blocks · block] times the matrix, as [..., out] in `dtype`.

    `platform` is the one being compiled for; a `Gpu` asks for Triton's kernel. The backward pass keeps only the parts,
    and expands them again. Rounded activations pass their gradient straight through.
    """
    shape = (*x.shape[:-1], parts["codes"].shape[-1])
    if x.size == 0:
        return jnp.zeros(shape, dtype)
    rows = x.reshape(-1, x.shape[-1])
    return _product(rows, lax.stop_gradient(parts), format, platform, x.dtype, jnp.dtype(dtype)).reshape(shape)


@functools.partial(jax.custom_vjp, nondiff_argnums=(2, 3, 4, 5))
def _product(
    x: jax.Array, parts: Parts, format: QuantFormat, platform: str | Gpu, x_dtype: Any, dtype: Any
) -> jax.Array:
    if platform == "tpu" and quant_tpu.supports(format, x_dtype):
        kernel = quant_tpu.integer_product if format.int8_activations else quant_tpu.product
        return kernel(x, parts, format, dtype)
    if format.int8_activations:
        return _integer_product(x, parts, format).astype(dtype)
    if isinstance(platform, Gpu) and platform.supports(x_dtype) and len(x) <= MAX_GPU_ROWS:
        from . import quant_triton  # Triton is optional

        return quant_triton.product(x, parts, format, dtype, platform)
    if platform == "cpu":
        return _tiled_product(x.astype(jnp.float32), parts, format).astype(dtype)
    return _dot(x, decode(parts, format), "ri,io->ro", dtype)


def _forward(
    x: jax.Array, parts: Parts, format: QuantFormat, platform: str | Gpu, x_dtype: Any, dtype: Any
) -> tuple[jax.Array, Parts]:
    return _product(x, parts, format, platform, x_dtype, dtype), parts


def _backward(format: QuantFormat, platform: str | Gpu, x_dtype: Any, _: Any, parts: Parts, dy: jax.Array) -> tuple:
    if platform == "tpu" and quant_tpu.supports(format, x_dtype):
        return quant_tpu.product(dy.astype(x_dtype), parts, format, x_dtype, backward=True), None
    parts, dy = lax.optimization_barrier((parts, dy))  # or the compiler keeps the forward pass's expanded matrix
    dy = dy.astype(jnp.float32 if platform == "cpu" else x_dtype)
    return _dot(dy, decode(parts, format), "ro,io->ri", x_dtype), None


_product.defvjp(_forward, _backward)


def _dot(x: jax.Array, matrix: jax.Array, formula: str, dtype: DTypeLike) -> jax.Array:
    precision = "highest" if x.dtype == jnp.float32 else None  # accelerators would otherwise round the operands
    y = jnp.einsum(formula, x, matrix.astype(x.dtype), precision=precision, preferred_element_type=jnp.float32)
    return y.astype(dtype)


def _tiled_product(x: jax.Array, parts: Parts, format: QuantFormat) -> jax.Array:
    """Expands a few blocks at a time and multiplies them while they are in the cache."""
    scales = block_scales(parts)
    by_run = format.planes > 1
    blocks, out = scales.shape
    width = format.block // format.runs if by_run else format.block

    def tile(first: Any, count: int) -> jax.Array:
        """Returns the product with `count` blocks of inputs, beginning at block `first`."""
        inputs = _slice(x, first, count, unit=format.block, axis=1)
        scale = _slice(scales, first, count)
        if not by_run:
            codes = _slice(parts["codes"], first, count, unit=format.block_bytes)
            return inputs @ decode({"codes": codes, "scales": scale}, format)
        # XLA does not vectorize `decode` on a tile of several planes. So each plane is sliced by itself, and each
        # run has its own product.
        cut = functools.partial(lax.dynamic_slice, slice_sizes=(count, 1, width, out), allow_negative_indices=False)
        planes = [cut(in_planes(parts["codes"], format), (first, plane, 0, 0))[:, 0] for plane in range(format.planes)]
        inputs = inputs.reshape(len(x), count, format.runs, width)

        def run_product(run: int) -> jax.Array:
            run_inputs = inputs[:, :, run].reshape(len(x), -1)
            return run_inputs @ fusion_barrier(unpack(planes, run, format) * scale[:, None]).reshape(-1, out)

        return functools.reduce(operator.add, map(run_product, range(format.runs)))

    # Each tile also adds into the whole result, so many rows call for larger tiles.
    max_blocks = min(max(_TILE_WEIGHTS // out, 4 * len(x), width) // width, blocks)
    size = min(range(max_blocks, max_blocks // 2, -1), key=lambda size: blocks % size > 0)  # a divisor, if there is one
    return _sum_tiles(tile, blocks=blocks, size=size, shape=(len(x), out))


def _integer_product(x: jax.Array, parts: Parts, format: QuantFormat) -> jax.Array:
    """Returns Σ over blocks of x's scale · the weight's scale · (int8 · int8).

    It loops over the blocks, because XLA's batched integer products are slow.
    """
    x, x_scales = encode_activations(x, format.block)
    scales = block_scales(parts)

    def tile(first: Any, _: int) -> jax.Array:
        codes = _slice(parts["codes"], first, count=1, unit=format.block)
        return jnp.matmul(x[first], codes, preferred_element_type=jnp.int32) * x_scales[first] * scales[first]

    return _sum_tiles(tile, blocks=len(scales), size=1, shape=(x.shape[1], scales.shape[1]))


def _sum_tiles(tile: Callable[[Any, int], jax.Array], blocks: int, size: int, shape: tuple[int, int]) -> jax.Array:
    """Returns the sum of `tile(first block, count)` over all `blocks`, taken `size` at a time."""
    if size == blocks:
        return tile(0, size)
    count, rest = divmod(blocks, size)
    start = tile(blocks - rest, rest) if rest else jnp.zeros(shape, jnp.float32)
    return lax.fori_loop(0, count, lambda index, total: total + tile(index * size, size), start)


def _slice(array: jax.Array, first: Any, count: int, unit: int = 1, axis: int = 0) -> jax.Array:
    """Returns `count` pieces of `unit` elements each along `axis`, beginning at piece number `first`."""
    return lax.dynamic_slice_in_dim(array, first * unit, count * unit, axis, allow_negative_indices=False)

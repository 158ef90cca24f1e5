"""Pallas kernels for quantized matrices. Only packed tiles leave HBM, and they are expanded in VMEM."""

import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu

from .quant_formats import Parts, QuantFormat, block_scales, encode_activations, unpack
from .tpu import LANES, Ref, call_pallas, round_up

_BYTE_ROWS = 32  # the rows of a vector register that holds bytes
_TILE_WEIGHTS = 2**19  # with 512 rows of x, the buffers of this many weights fit the 16 MiB of VMEM that a kernel gets


class _QuantTile(NamedTuple):
    """The sizes that one grid step works on."""

    rows: int
    blocks: int  # of inputs
    outputs: int


def supports(format: QuantFormat, dtype: Any) -> bool:
    """Returns whether the kernels take this format with x in `dtype`. Mosaic has no float16; fp8 is left to XLA."""
    return format.kind != "fp8" and dtype in (jnp.bfloat16, jnp.float32)


def product(x: jax.Array, parts: Parts, format: QuantFormat, dtype: Any, backward: bool = False) -> jax.Array:
    """Returns x [rows, in] times the matrix, as [rows, out]. If `backward`, it maps [rows, out] to [rows, in]."""
    blocks, out = parts["scales"].shape
    tile = _choose_tile(x, out, format)
    # The widths of a tile along the axis that the product sums over, and along the result's columns.
    summed_width, result_width = tile.blocks * format.block, tile.outputs
    if backward:
        summed_width, result_width = result_width, summed_width
    precision = lax.Precision.HIGHEST if x.dtype == jnp.float32 else lax.Precision.DEFAULT

    def step(x_ref: Ref, codes_ref: Ref, scales_ref: Ref) -> jax.Array:
        codes = codes_ref[...].astype(jnp.int32)
        width = format.block // format.runs
        runs = []
        for block in range(tile.blocks):
            starts = range(block * format.block_bytes, (block + 1) * format.block_bytes, width)
            planes = [codes[start : start + width] for start in starts]
            runs += [unpack(planes, run, format) * scales_ref[block : block + 1] for run in range(format.runs)]
        matrix = jnp.concatenate(runs).astype(x.dtype)
        contract = (((1,), (int(backward),)), ((), ()))
        return lax.dot_general(x_ref[...], matrix, contract, precision, jnp.float32)

    operand = _pad(x, tile.rows, summed_width), pl.BlockSpec((tile.rows, summed_width), lambda r, n, k: (r, k))
    shape = (len(x), blocks * format.block if backward else out)
    operands = [operand, *_weight_operands(parts, format, tile, backward)]
    return _accumulate(
        step,
        operands,
        shape=shape,
        tile=(tile.rows, result_width),
        steps=pl.cdiv(x.shape[1], summed_width),
        dtype=dtype,
    )


def integer_product(x: jax.Array, parts: Parts, format: QuantFormat, dtype: Any) -> jax.Array:
    """Computes `product` with x rounded to int8.

    Each block is one matmul, so a block that is narrower than the matrix unit (MXU) leaves part of that unit idle.
    """
    blocks, out = parts["scales"].shape
    tile = _choose_tile(x, out, format)
    codes, scales = encode_activations(_pad(x, tile.rows, tile.blocks * format.block), format.block)
    scales = scales.reshape(-1, tile.blocks, codes.shape[1]).swapaxes(1, 2)

    def step(x_ref: Ref, x_scales_ref: Ref, codes_ref: Ref, scales_ref: Ref) -> jax.Array:
        def block_product(block: int) -> jax.Array:
            matrix = codes_ref[block * format.block : (block + 1) * format.block]
            sums = lax.dot(x_ref[block], matrix, precision=lax.Precision.DEFAULT, preferred_element_type=jnp.int32)
            return sums.astype(jnp.float32) * x_scales_ref[:, block : block + 1] * scales_ref[block : block + 1]

        return functools.reduce(jnp.add, map(block_product, range(tile.blocks)))

    operands = [
        (codes, pl.BlockSpec((tile.blocks, tile.rows, format.block), lambda r, n, k: (k, r, 0))),
        (scales, pl.BlockSpec((None, tile.rows, tile.blocks), lambda r, n, k: (k, r, 0))),
        *_weight_operands(parts, format, tile, backward=False),
    ]
    return _accumulate(
        step,
        operands,
        shape=(len(x), out),
        tile=(tile.rows, tile.outputs),
        steps=pl.cdiv(blocks, tile.blocks),
        dtype=dtype,
    )


def _choose_tile(x: jax.Array, out: int, format: QuantFormat) -> _QuantTile:
    """Returns a tile of about 512 inputs that fits VMEM, and whose inputs and bytes both fill whole registers."""
    aligned = math.lcm(LANES // math.gcd(LANES, format.block), _BYTE_ROWS // math.gcd(_BYTE_ROWS, format.block_bytes))
    blocks = round_up(pl.cdiv(512, format.block), aligned)
    shrink = x.dtype.itemsize // 2 * pl.cdiv(blocks * format.block, 1024)
    outputs = min(round_up(_TILE_WEIGHTS // shrink // 512, LANES), round_up(out, LANES))
    tiles = pl.cdiv(len(x), max(512 // shrink, _BYTE_ROWS))
    rows = round_up(pl.cdiv(len(x), tiles), _BYTE_ROWS if format.int8_activations else 16)
    return _QuantTile(rows=rows, blocks=blocks, outputs=outputs)


def _weight_operands(
    parts: Parts, format: QuantFormat, tile: _QuantTile, backward: bool
) -> list[tuple[jax.Array, pl.BlockSpec]]:
    """Returns the codes and the scales, each with its BlockSpec.

    The codes are not padded, which would copy them. What a tile reads past their end has a scale of zero.
    """
    scales = _pad(block_scales(parts), tile.blocks, tile.outputs)
    scales = scales.reshape(-1, tile.blocks, scales.shape[1])

    def codes_at(_: Any, n: Any, k: Any) -> tuple[Any, Any]:
        return (n, k) if backward else (k, n)

    def scales_at(*step: Any) -> tuple[Any, int, Any]:
        inputs, outputs = codes_at(*step)
        return inputs, 0, outputs

    return [
        (parts["codes"], pl.BlockSpec((tile.blocks * format.block_bytes, tile.outputs), codes_at)),
        (scales, pl.BlockSpec((None, tile.blocks, tile.outputs), scales_at)),
    ]


def _accumulate(
    step: Callable[..., jax.Array],
    operands: list[tuple[jax.Array, pl.BlockSpec]],
    shape: tuple[int, int],
    tile: tuple[int, int],
    steps: int,
    dtype: Any,
) -> jax.Array:
    """Returns an array of `shape` in which each `tile` is the float32 sum of `step` along the grid's last axis.

    The grid's indices are (r, n, k): the tile of rows, the tile of columns, and the step of the sum.
    """

    def kernel(*refs: Ref) -> None:
        *inputs, out_ref, total_ref = refs

        @pl.when(pl.program_id(2) == 0)
        def _() -> None:
            total_ref[...] = jnp.zeros_like(total_ref)

        total_ref[...] += step(*inputs)

        @pl.when(pl.program_id(2) == steps - 1)
        def _() -> None:
            out_ref[...] = total_ref[...].astype(dtype)

    arrays, specs = zip(*operands, strict=True)

    def call(*arrays: jax.Array, interpret: bool) -> jax.Array:
        return pl.pallas_call(
            kernel,
            jax.ShapeDtypeStruct(shape, dtype),
            grid=(*map(pl.cdiv, shape, tile), steps),
            in_specs=specs,
            out_specs=pl.BlockSpec(tile, lambda r, n, k: (r, n)),
            scratch_shapes=[pltpu.VMEM(tile, jnp.float32)],
            compiler_params=pltpu.CompilerParams(dimension_semantics=("parallel", "parallel", "arbitrary")),
            interpret=interpret,
            name="quantized_matmul",
        )(*arrays)

    return call_pallas(call, *arrays)


def _pad(array: jax.Array, *multiples: int) -> jax.Array:
    return jnp.pad(array, [(0, -size % multiple) for size, multiple in zip(array.shape, multiples, strict=True)])

"""Multiplies by a quantized matrix on a GPU. Codes are expanded in registers; `quant_formats.py` has their layout.

The kernel is for a few rows, where reading the weights is all the work. The inputs are split among several programs,
because the outputs alone are too few to fill the GPU.
"""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
import triton
import triton.language as tl
from jax.typing import DTypeLike

from .gpu import Gpu, power_of_two
from .quant_formats import Parts, QuantFormat, block_scales, fitted_nf4
from .triton_call import call_triton
from .triton_launch import KernelLaunch

_ENOUGH_PROGRAMS = 512  # to fill a GPU
_MAX_SPLITS = 8  # of the inputs among programs


@dataclasses.dataclass(frozen=True)
class _QuantConstants:
    """The kernel's compile-time constants `C`."""

    rows: int
    inputs: int
    outputs: int
    bits: int
    nf4: bool
    fp8: bool
    block: int
    runs: int
    planes: int
    run_length: int  # inputs in one run of a block
    block_m: int
    block_n: int
    step: int  # inputs of each run that one iteration takes
    share: int  # inputs of each run that one program takes


def product(x: jax.Array, parts: Parts, format: QuantFormat, dtype: DTypeLike, gpu: Gpu) -> jax.Array:
    """Returns x [rows, in] times the matrix, as [rows, out] in `dtype`."""
    rows, inputs = x.shape
    outputs = parts["codes"].shape[1]
    tile = gpu.tile("quantized")
    block_m = min(tile.m, power_of_two(rows))
    block_n = min(tile.n, power_of_two(outputs))
    row_tiles = triton.cdiv(rows, block_m)
    output_tiles = triton.cdiv(outputs, block_n)

    step = max(tile.k // format.runs, 16)
    steps = triton.cdiv(inputs // format.runs, step)
    wanted_splits = min(triton.cdiv(_ENOUGH_PROGRAMS, row_tiles * output_tiles), _MAX_SPLITS)
    steps_per_split = triton.cdiv(steps, wanted_splits)
    splits = triton.cdiv(steps, steps_per_split)

    constants = _QuantConstants(
        rows=rows,
        inputs=inputs,
        outputs=outputs,
        bits=format.bits,
        nf4=format.kind == "nf4",
        fp8=format.kind == "fp8",
        block=format.block,
        runs=format.runs,
        planes=format.planes,
        run_length=format.block // format.runs,
        block_m=block_m,
        block_n=block_n,
        step=step,
        share=steps_per_split * step,
    )
    launch = KernelLaunch(
        kernel=_quantized_matmul_kernel,
        grid=(row_tiles, output_tiles, splits),
        tile=tile,
        constants=constants,
        outputs=(jax.ShapeDtypeStruct((splits, rows, outputs), jnp.float32),),
    )
    (partial_sums,) = call_triton(gpu, launch, x, parts["codes"], block_scales(parts))
    return partial_sums.sum(0).astype(dtype)


@triton.jit
def widen_fp8(codes: tl.tensor) -> Any:
    """Returns bytes of e4m3 as float32. Not every GPU has e4m3, so they go through float16, whose bias is 8 more."""
    return ((codes.to(tl.int16) << 7) & ~0x4000).to(tl.int16).to(tl.float16, bitcast=True).to(tl.float32) * 256


_fitted_nf4 = triton.jit(fitted_nf4)


@triton.jit
def _unpack(pointers: tl.tensor, in_bounds: tl.tensor, RUN: tl.constexpr, C: tl.constexpr) -> Any:
    """Returns the unscaled values of run number RUN, as `quant_formats.unpack` does.

    The pointers are into the first plane. Several runs load the same byte, and the compiler merges those loads.
    """
    plane: tl.constexpr = C.run_length * C.outputs
    if C.bits == 8:
        codes = tl.load(pointers, in_bounds, 0)
        values = widen_fp8(codes) if C.fp8 else codes.to(tl.float32)
    elif C.bits == 4:
        codes = (tl.load(pointers, in_bounds, 0).to(tl.int32) >> 4 * RUN) & 15
        if C.nf4:
            values = _fitted_nf4((codes - 7).to(tl.float32) * tl.where(codes < 7, 1 / 7, 1 / 8))
        else:
            values = (codes - 8).to(tl.float32)
    else:
        low = (tl.load(pointers + RUN % 2 * plane, in_bounds, 0).to(tl.int32) >> RUN // 2 * 4) & 15
        top = (tl.load(pointers + 2 * plane, in_bounds, 0).to(tl.int32) >> 2 * RUN) & 3
        values = ((low | top << 4) - 32).to(tl.float32)
    return values


@triton.jit
def _quantized_matmul_kernel(
    x: tl.tensor, codes: tl.tensor, scales: tl.tensor, sums: tl.tensor, C: tl.constexpr
) -> None:
    """Computes one tile of the result over one split of the inputs, and writes it to `sums` [splits, rows, out]."""
    m = (tl.program_id(0) * C.block_m + tl.arange(0, C.block_m))[:, None]
    n = (tl.program_id(1) * C.block_n + tl.arange(0, C.block_n))[None, :]
    length: tl.constexpr = C.inputs // C.runs
    accumulator = tl.full((C.block_m, C.block_n), 0, tl.float32)
    for step in range(C.share // C.step):
        first = tl.program_id(2) * C.share + step * C.step
        index = first + tl.arange(0, C.step)  # counts along the first runs of all blocks
        block = index // C.run_length
        within = index % C.run_length
        in_bounds = (index[:, None] < length) & (n < C.outputs)
        if C.run_length % C.step == 0:  # the whole step lies in one block, so it has one scale
            scale_pointers = scales + first // C.run_length * C.outputs + n
            scale = tl.load(scale_pointers, (first + 0 * n < length) & (n < C.outputs), 0.0)
        else:
            scale = tl.load(scales + block[:, None] * C.outputs + n, in_bounds, 0.0)
        pointers = codes + (block * (C.planes * C.run_length) + within)[:, None] * C.outputs + n
        for run in tl.static_range(tl.constexpr(C.runs)):
            column = (block * C.block + run * C.run_length + within)[None, :]
            left = tl.load(x + m * C.inputs + column, (m < C.rows) & (index[None, :] < length), 0.0)
            accumulator = tl.dot(left, (_unpack(pointers, in_bounds, run, C) * scale).to(left.dtype), accumulator)
    tl.store(sums + (tl.program_id(2) * C.rows + m) * C.outputs + n, accumulator, (m < C.rows) & (n < C.outputs))

"""x times a quantized matrix on a GPU. Codes are expanded in registers; `quant_formats.py` describes their layout.

It serves a few rows, where reading the weights is all the work. The inputs are then split among several programs,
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
from .quant_formats import Format, Parts, block_scales, fitted_nf4
from .triton_call import Launch, call

_ENOUGH_PROGRAMS = 512
_MOST_PARTS = 8


@dataclasses.dataclass(frozen=True)
class _Constants:
    rows: int
    inputs: int
    outputs: int
    bits: int
    nf4: bool
    fp8: bool
    block: int
    runs: int
    planes: int
    run: int  # inputs in one run of a block
    block_m: int
    block_n: int
    step: int  # inputs of each run that are taken at a time
    share: int  # and by one program


def product(x: jax.Array, parts: Parts, format: Format, dtype: DTypeLike, gpu: Gpu) -> jax.Array:
    (rows, inputs), outputs, tile = x.shape, parts["codes"].shape[1], gpu.tile("quantized")
    block_m, block_n = min(tile.m, power_of_two(rows)), min(tile.n, power_of_two(outputs))
    grid, step = (triton.cdiv(rows, block_m), triton.cdiv(outputs, block_n)), max(tile.k // format.runs, 16)
    steps = triton.cdiv(inputs // format.runs, step)
    each = triton.cdiv(steps, min(triton.cdiv(_ENOUGH_PROGRAMS, grid[0] * grid[1]), _MOST_PARTS))
    constants = _Constants(
        *(rows, inputs, outputs, format.bits, format.kind == "nf4", format.kind == "fp8"),
        *(format.block, format.runs, format.planes, format.block // format.runs, block_m, block_n, step, each * step),
    )
    sums = jax.ShapeDtypeStruct((triton.cdiv(steps, each), rows, outputs), jnp.float32)
    launch = Launch(_product, (*grid, sums.shape[0]), tile, constants, (sums,))
    return call(gpu, launch, x, parts["codes"], block_scales(parts))[0].sum(0).astype(dtype)


@triton.jit
def widen_fp8(codes: tl.tensor) -> Any:
    """Bytes of e4m3 as float32, by way of float16, whose bias is 8 more. Not every GPU has that format."""
    return ((codes.to(tl.int16) << 7) & ~0x4000).to(tl.int16).to(tl.float16, bitcast=True).to(tl.float32) * 256


_fitted_nf4 = triton.jit(fitted_nf4)


@triton.jit
def _values(pointers: tl.tensor, inside: tl.tensor, RUN: tl.constexpr, C: tl.constexpr) -> Any:
    """As `quant_formats.unpack`. The pointers are into the first plane; all runs' loads of a byte become one."""
    plane: tl.constexpr = C.run * C.outputs
    if C.bits == 8:
        codes = tl.load(pointers, inside, 0)
        values = widen_fp8(codes) if C.fp8 else codes.to(tl.float32)
    elif C.bits == 4:
        codes = (tl.load(pointers, inside, 0).to(tl.int32) >> 4 * RUN) & 15
        if C.nf4:
            values = _fitted_nf4((codes - 7).to(tl.float32) * tl.where(codes < 7, 1 / 7, 1 / 8))
        else:
            values = (codes - 8).to(tl.float32)
    else:
        low = (tl.load(pointers + RUN % 2 * plane, inside, 0).to(tl.int32) >> RUN // 2 * 4) & 15
        top = (tl.load(pointers + 2 * plane, inside, 0).to(tl.int32) >> 2 * RUN) & 3
        values = ((low | top << 4) - 32).to(tl.float32)
    return values


@triton.jit
def _product(x: tl.tensor, codes: tl.tensor, scales: tl.tensor, sums: tl.tensor, C: tl.constexpr) -> None:
    m = (tl.program_id(0) * C.block_m + tl.arange(0, C.block_m))[:, None]
    n = (tl.program_id(1) * C.block_n + tl.arange(0, C.block_n))[None, :]
    length: tl.constexpr = C.inputs // C.runs
    total = tl.full((C.block_m, C.block_n), 0, tl.float32)
    for step in range(C.share // C.step):
        first = tl.program_id(2) * C.share + step * C.step
        at = first + tl.arange(0, C.step)  # along all blocks' first runs
        block, within = at // C.run, at % C.run
        inside = (at[:, None] < length) & (n < C.outputs)
        if C.run % C.step == 0:
            scale = tl.load(scales + first // C.run * C.outputs + n, (first + 0 * n < length) & (n < C.outputs), 0.0)
        else:
            scale = tl.load(scales + block[:, None] * C.outputs + n, inside, 0.0)
        pointers = codes + (block * (C.planes * C.run) + within)[:, None] * C.outputs + n
        for run in tl.static_range(tl.constexpr(C.runs)):
            column = (block * C.block + run * C.run + within)[None, :]
            left = tl.load(x + m * C.inputs + column, (m < C.rows) & (at[None, :] < length), 0.0)
            total = tl.dot(left, (_values(pointers, inside, run, C) * scale).to(left.dtype), total)
    tl.store(sums + (tl.program_id(2) * C.rows + m) * C.outputs + n, total, (m < C.rows) & (n < C.outputs))

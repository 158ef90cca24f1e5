"""The formats of quantized weights: how a matrix [out, in] becomes packed codes and scales, and back.

Every `block` consecutive inputs of one output share a scale, and weight = scale · value(code) (Dettmers et al., arXiv
2110.02861). The parts have the outputs last, so that vector lanes hold outputs and all unpack in the same way:

    codes   int8    [..., blocks · block · bits / 8, out]
    scales  float32 [..., blocks, out]; if nested, uint8, and scale = peak · (scales / 255)²
    peaks   float32 [..., 1, out], only if nested

Within a block, byte j of 4-bit codes holds inputs j (low) and j + block/2 (high). 6-bit codes keep their low four bits
that way; then byte block/2 + j holds the top two bits of inputs j, j + block/4, j + block/2 and j + 3·block/4.
"""

import dataclasses
import itertools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from ..errors import UserError, check_choice

Parts = dict[str, Any]  # "codes", "scales" and perhaps "peaks", as described above

BITS = {"int8": 8, "int6": 6, "int4": 4, "nf4": 4, "fp8": 8}
_LARGEST = {"int8": 127, "int6": 31, "int4": 7, "nf4": 1, "fp8": 448}  # the value that a block's absmax becomes

# Quantiles of a normal distribution, with an exact zero (QLoRA, arXiv 2305.14314, appendix E).
NF4 = (
    -1.0, -0.6961928009986877, -0.5250730514526367, -0.39491748809814453, -0.28444138169288635,
    -0.18477343022823334, -0.09105003625154495, 0.0, 0.07958029955625534, 0.16093020141124725,
    0.24611230194568634, 0.33791524171829224, 0.44070982933044434, 0.5626170039176941, 0.7229568362236023, 1.0,
)  # fmt: skip


@dataclasses.dataclass(frozen=True)
class QuantFormat:
    """How a matrix is quantized."""

    kind: str  # a key of BITS
    block: int = 64  # inputs that share a scale
    nested: bool = False  # the scales take 8 bits too: QLoRA's double quantization, with one group for each output
    int8_activations: bool = False  # round x too, block by block, and multiply integers

    def __post_init__(self) -> None:
        check_choice("quant.weights", self.kind, BITS)
        if not isinstance(self.block, int) or self.block <= 0 or self.block % 8:
            raise UserError(f"quant.block={self.block} must be a positive multiple of 8, such as 32, 64 or 128.")
        if self.int8_activations and self.kind != "int8":
            raise UserError(f"quant.int8_activations needs quant.weights=int8, not {self.kind}.")

    @property
    def bits(self) -> int:
        return BITS[self.kind]

    @property
    def block_bytes(self) -> int:
        return self.block * self.bits // 8

    @property
    def runs(self) -> int:
        """Returns the number of runs: the equal pieces of a block whose codes are packed into the same bytes."""
        return {8: 1, 6: 4, 4: 2}[self.bits]

    @property
    def planes(self) -> int:
        """Returns the number of planes: the pieces of a block's bytes that are each as long as one run."""
        return self.runs * self.bits // 8

    def blocks(self, inputs: int) -> int:
        """Returns the number of blocks that hold `inputs` inputs."""
        return -(-inputs // self.block)


def encode(matrix: Any, format: QuantFormat) -> Parts:
    """Returns the parts of `matrix` [..., out, in]. A NumPy array gives NumPy arrays, and a JAX array JAX arrays."""
    xp = _array_module(matrix)
    blocks = in_blocks(matrix.astype(np.float32), format.block)
    scales = xp.abs(blocks).max(-1) * np.float32(1 / _LARGEST[format.kind])
    parts = {"scales": scales}
    if format.nested:
        # The square root keeps small scales precise despite an outlier. Rounding up keeps every weight in range.
        peaks = scales.max(-1, keepdims=True)
        parts = {"scales": xp.ceil(255 * xp.sqrt(scales / _safe_divisor(peaks))).astype(np.uint8), "peaks": peaks}
    codes = _pack(_round(blocks / _safe_divisor(block_scales(parts))[..., None], format), format.bits)
    parts["codes"] = codes.reshape(*matrix.shape[:-1], -1).astype(np.int8)  # a TPU multiplies signed bytes
    return {name: part.swapaxes(-1, -2) for name, part in parts.items()}


def decode(parts: Parts, format: QuantFormat) -> Any:
    """Returns the matrix transposed and with its padding, as float32 [..., blocks · block, out]."""
    codes = in_planes(parts["codes"], format)
    scales = block_scales(parts)
    codes = fusion_barrier(codes) if format.planes > 1 else codes
    planes = [codes[..., plane : plane + 1, :, :] for plane in range(format.planes)]
    # The runs are broadcast. Concatenated, they would keep a CPU from vectorizing the loop.
    shape = (format.runs, 1, 1)
    run = lax.broadcasted_iota(np.int32, shape, 0) if isinstance(codes, jax.Array) else np.indices(shape, np.int32)[0]
    values = unpack(planes, run, format) * scales[..., None, None, :]
    *stack, blocks, out = scales.shape
    return fusion_barrier(values).reshape(*stack, blocks * format.block, out)


def fusion_barrier(array: Any) -> Any:
    """Returns `array`, and ends a fusion there on a CPU.

    A slice or a reshape that is fused into the unpacking loop makes that loop scalar and five times slower.
    """
    if isinstance(array, np.ndarray):
        return array
    return lax.platform_dependent(array, cpu=lax.optimization_barrier, default=lambda same: same)


def encode_activations(x: jax.Array, block: int) -> tuple[jax.Array, jax.Array]:
    """Returns x [rows, in] as int8 [blocks, rows, block], with its scales [blocks, rows, 1].

    Each block has its own scale, so an outlier coarsens only its block.
    """
    blocks = in_blocks(x.astype(jnp.float32), block).swapaxes(0, 1)
    scales = jnp.abs(blocks).max(-1, keepdims=True) / 127
    return jnp.round(blocks / _safe_divisor(scales)).astype(jnp.int8), scales


def block_scales(parts: Parts) -> Any:
    """Returns each block's scale as float32 [..., blocks, out], decoding nested scales."""
    if "peaks" not in parts:
        return parts["scales"]
    root = parts["scales"].astype(np.float32) * np.float32(1 / 255)
    return root * root * parts["peaks"]


def in_blocks(x: Any, block: int) -> Any:
    """Reshapes [..., in] to [..., blocks, block], and pads the last block with zeros."""
    padding = -x.shape[-1] % block
    if padding:
        x = _array_module(x).pad(x, [(0, 0)] * (x.ndim - 1) + [(0, padding)])
    return x.reshape(*x.shape[:-1], x.shape[-1] // block, block)


def _array_module(array: Any) -> Any:
    return jnp if isinstance(array, jax.Array) else np


def _safe_divisor(scales: Any) -> Any:
    """Returns the scales with 1 in place of 0, to divide by. A block of zeros has a scale of zero."""
    return scales + (scales == 0)


def in_planes(codes: Any, format: QuantFormat) -> Any:
    """Reshapes the codes to [..., blocks, planes, block / runs, out]."""
    *stack, size, out = codes.shape
    return codes.reshape(*stack, size // format.block_bytes, format.planes, format.block // format.runs, out)


def unpack(planes: list[Any], run: Any, format: QuantFormat, exact: bool = True) -> Any:
    """Returns the unscaled float32 values of run number `run`, from the bytes at the same index in each plane.

    Unless `exact`, NF4's values come from `fitted_nf4`.
    """
    if format.kind == "int8":
        return planes[0].astype(np.float32)
    if format.kind == "fp8":  # moved into a float16, which a CPU widens in one instruction; the biases differ by 8
        bits = (planes[0].astype(np.int16) << 7) & ~0x4000
        return bits.view(np.float16).astype(np.float32) * 256
    planes = [plane.astype(np.int32) for plane in planes]
    if format.bits == 4:
        code = (planes[0] >> 4 * run) & 15
    else:
        even, odd, top = planes
        xp = _array_module(top)
        low = (even, odd)[run & 1] if isinstance(run, int) else xp.where(run & 1 == 1, odd, even)
        code = (low >> 2 * (run & 2)) & 15 | ((top >> 2 * run) & 3) << 4
    if format.kind == "nf4" and not exact:
        steps = (code - 7).astype(jnp.float32)
        return fitted_nf4(steps * jnp.where(steps < 0, 1 / 7, 1 / 8))
    if format.kind == "nf4":
        return _look_up(code, NF4)
    return (code - 2 ** (format.bits - 1)).astype(np.float32)


def _look_up(index: Any, table: tuple[float, ...]) -> Any:
    """Returns table[index]. In JAX it is a tree of selects, which stays in vector registers, unlike a gather."""
    if isinstance(index, np.ndarray):
        return np.asarray(table, np.float32)[index]
    level: list[Any] = [np.float32(value) for value in table]
    for bit in range(len(table).bit_length() - 1):
        odd = index & (1 << bit) != 0
        level = [jnp.where(odd, high, low) for low, high in zip(level[::2], level[1::2], strict=True)]
    return level[0]


def fitted_nf4(u: "Any") -> Any:
    """Returns NF4[code] within 2e-6, twice as fast on a CPU as `_look_up`.

    Both halves of the code book are one odd function at u = -7/7 … 0 … 8/8. This is a least-squares fit of the form
    u · P(u²) / Q(u²). Triton compiles this function too, which is why the annotation of `u` is a string.
    """
    z = u * u
    return u * (((0.024582919 * z + 0.33374104) * z - 1.7051405) * z + 1.5865765) / ((z - 3.2613463) * z + 2.501106)


def _round(values: Any, format: QuantFormat) -> Any:
    """Returns the uint8 code of the nearest value that the format has."""
    if format.kind == "nf4":
        return sum((values > np.float32((low + high) / 2)).astype(np.uint8) for low, high in itertools.pairwise(NF4))
    values = values.clip(-_LARGEST[format.kind], _LARGEST[format.kind])  # a subnormal scale is rounded coarsely
    if format.kind == "fp8":
        return values.astype(jnp.float8_e4m3fn).view(np.uint8)
    codes = values.round().astype(np.int8)
    return (codes if format.bits == 8 else codes + 2 ** (format.bits - 1)).view(np.uint8)


def _pack(codes: Any, bits: int) -> Any:
    """Packs codes [..., block] into bytes [..., block_bytes]."""
    if bits == 8:
        return codes
    xp = _array_module(codes)
    low, high = xp.split(codes & 15, 2, -1)
    if bits == 4:
        return low | high << 4
    a, b, c, d = xp.split(codes >> 4, 4, -1)
    return xp.concatenate([low | high << 4, a | b << 2 | c << 4 | d << 6], -1)

"""The formats of quantized weights: how a matrix [out, in] becomes packed codes and scales, and back.

Each run of `block` inputs of one output shares a scale, and weight = scale · value(code) (Dettmers et al., arXiv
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

Parts = dict[str, Any]

BITS = {"int8": 8, "int6": 6, "int4": 4, "nf4": 4, "fp8": 8}
_LARGEST = {"int8": 127, "int6": 31, "int4": 7, "nf4": 1, "fp8": 448}  # the value that a block's absmax becomes

# Quantiles of a normal distribution, with an exact zero (QLoRA, arXiv 2305.14314, appendix E).
NF4 = (
    *(-1.0, -0.6961928009986877, -0.5250730514526367, -0.39491748809814453, -0.28444138169288635),
    *(-0.18477343022823334, -0.09105003625154495, 0.0, 0.07958029955625534, 0.16093020141124725),
    *(0.24611230194568634, 0.33791524171829224, 0.44070982933044434, 0.5626170039176941, 0.7229568362236023, 1.0),
)


@dataclasses.dataclass(frozen=True)
class Format:
    kind: str
    block: int = 64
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
        """A block is this many runs of inputs, laid over each other in `planes` runs of bytes."""
        return {8: 1, 6: 4, 4: 2}[self.bits]

    @property
    def planes(self) -> int:
        return self.runs * self.bits // 8

    def blocks(self, inputs: int) -> int:
        return -(-inputs // self.block)


def encode(matrix: Any, format: Format) -> Parts:
    """The parts of matrix [..., out, in]. NumPy arrays give NumPy arrays, and JAX arrays JAX arrays."""
    xp = jnp if isinstance(matrix, jax.Array) else np
    blocks = in_blocks(matrix.astype(np.float32), format.block)
    scales = xp.abs(blocks).max(-1) * np.float32(1 / _LARGEST[format.kind])
    parts = {"scales": scales}
    if format.nested:
        # The root keeps small scales precise beside an outlier. Rounding up keeps every weight in range.
        peaks = scales.max(-1, keepdims=True)
        parts = {"scales": xp.ceil(255 * xp.sqrt(scales / nonzero(peaks))).astype(np.uint8), "peaks": peaks}
    codes = _pack(_round(blocks / nonzero(block_scales(parts))[..., None], format), format.bits)
    parts["codes"] = codes.reshape(*matrix.shape[:-1], -1).astype(np.int8)  # a TPU multiplies signed bytes
    return {name: part.swapaxes(-1, -2) for name, part in parts.items()}


def decode(parts: Parts, format: Format) -> Any:
    """float32 [..., blocks · block, out]: the matrix transposed, with its padding."""
    codes, scales = in_planes(parts["codes"], format), block_scales(parts)
    codes = apart(codes) if format.planes > 1 else codes
    planes = [codes[..., plane : plane + 1, :, :] for plane in range(format.planes)]
    # The runs are broadcast. Concatenated, they would keep a CPU from vectorizing the loop.
    shape = (format.runs, 1, 1)
    run = lax.broadcasted_iota(np.int32, shape, 0) if isinstance(codes, jax.Array) else np.indices(shape, np.int32)[0]
    values = unpack(planes, run, format) * scales[..., None, None, :]
    *stack, blocks, out = scales.shape
    return apart(values).reshape(*stack, blocks * format.block, out)


def apart(array: Any) -> Any:
    """Ends a fusion on a CPU, where a slice or reshape inside the unpacking loop makes it scalar and 5× slower."""
    if isinstance(array, np.ndarray):
        return array
    return lax.platform_dependent(array, cpu=lax.optimization_barrier, default=lambda same: same)


def encode_activations(x: jax.Array, block: int) -> tuple[jax.Array, jax.Array]:
    """x [rows, in] as int8 [blocks, rows, block] and scales [blocks, rows, 1]. An outlier coarsens only its block."""
    blocks = in_blocks(x.astype(jnp.float32), block).swapaxes(0, 1)
    scales = jnp.abs(blocks).max(-1, keepdims=True) / 127
    return jnp.round(blocks / nonzero(scales)).astype(jnp.int8), scales


def block_scales(parts: Parts) -> Any:
    if "peaks" not in parts:
        return parts["scales"]
    root = parts["scales"].astype(np.float32) * np.float32(1 / 255)
    return root * root * parts["peaks"]


def in_blocks(x: Any, block: int) -> Any:
    """[..., in] as [..., blocks, block], filled up with zeros."""
    if extra := -x.shape[-1] % block:
        x = (jnp if isinstance(x, jax.Array) else np).pad(x, [*[(0, 0)] * (x.ndim - 1), (0, extra)])
    return x.reshape(*x.shape[:-1], x.shape[-1] // block, block)


def nonzero(scales: Any) -> Any:
    """A divisor: a block of zeros has a scale of zero."""
    return scales + (scales == 0)


def in_planes(codes: Any, format: Format) -> Any:
    """The codes as [..., blocks, planes, block / runs, out]."""
    *stack, size, out = codes.shape
    return codes.reshape(*stack, size // format.block_bytes, format.planes, format.block // format.runs, out)


def unpack(planes: list[Any], run: Any, format: Format, exact: bool = True) -> Any:
    """The unscaled float32 values of one run of inputs, from the bytes at the same place in each plane."""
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
        xp = jnp if isinstance(top, jax.Array) else np
        low = (even, odd)[run & 1] if isinstance(run, int) else xp.where(run & 1 == 1, odd, even)
        code = (low >> 2 * (run & 2)) & 15 | ((top >> 2 * run) & 3) << 4
    if format.kind == "nf4" and not exact:
        steps = (code - 7).astype(jnp.float32)
        return fitted_nf4(steps * jnp.where(steps < 0, 1 / 7, 1 / 8))
    if format.kind == "nf4":
        return _look_up(code, NF4)
    return (code - 2 ** (format.bits - 1)).astype(np.float32)


def _look_up(index: Any, table: tuple[float, ...]) -> Any:
    """table[index] as a tree of selects, which stays in vector registers where a gather would not."""
    if isinstance(index, np.ndarray):
        return np.asarray(table, np.float32)[index]
    level: list[Any] = [np.float32(value) for value in table]
    for bit in range(len(table).bit_length() - 1):
        odd = index & (1 << bit) != 0
        level = [jnp.where(odd, high, low) for low, high in zip(level[::2], level[1::2], strict=True)]
    return level[0]


def fitted_nf4(u: "Any") -> Any:
    """NF4[code] within 2e-6, twice as fast on a CPU as `_look_up`. Triton compiles it too, hence the quotes.

    Both halves of the code book are one odd function at u = -7/7 … 0 … 8/8. This is a least-squares u · P(u²) / Q(u²).
    """
    z = u * u
    return u * (((0.024582919 * z + 0.33374104) * z - 1.7051405) * z + 1.5865765) / ((z - 3.2613463) * z + 2.501106)


def _round(values: Any, format: Format) -> Any:
    """The uint8 code of the nearest value."""
    if format.kind == "nf4":
        return sum((values > np.float32((low + high) / 2)).astype(np.uint8) for low, high in itertools.pairwise(NF4))
    values = values.clip(-_LARGEST[format.kind], _LARGEST[format.kind])  # a subnormal scale is rounded coarsely
    if format.kind == "fp8":
        return values.astype(jnp.float8_e4m3fn).view(np.uint8)
    codes = values.round().astype(np.int8)
    return (codes if format.bits == 8 else codes + 2 ** (format.bits - 1)).view(np.uint8)


def _pack(codes: Any, bits: int) -> Any:
    """[..., block] as [..., block_bytes]."""
    if bits == 8:
        return codes
    xp = jnp if isinstance(codes, jax.Array) else np
    low, high = xp.split(codes & 15, 2, -1)
    if bits == 4:
        return low | high << 4
    a, b, c, d = xp.split(codes >> 4, 4, -1)
    return xp.concatenate([low | high << 4, a | b << 2 | c << 4 | d << 6], -1)

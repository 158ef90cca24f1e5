"""Training in few bits, on float master weights: quantization-aware training, and matmuls in integers or fp8."""

import dataclasses
import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

from ..kernels.grouped import grouped_matmul
from ..kernels.quant_formats import QuantFormat
from ..sharding import Axes
from . import noise
from .matmul import cast, matmul
from .quantized import quantize
from .weight import MatmulOptions, Weight

LARGEST_CODE = {"int8": 127, "int6": 31, "int4": 7, "fp8": 448}  # for each kind of arithmetic


@dataclasses.dataclass(frozen=True)
class _MasterWeight(Weight):
    """A float array that the optimizer updates, and that is rounded anew for each product."""

    master: jax.Array  # [..., out, in]

    @property
    def shape(self) -> tuple[int, ...]:
        return self.master.shape

    @property
    def dtype(self) -> Any:
        return self.master.dtype

    def rows(self, start: jax.Array, count: int) -> Weight:
        return dataclasses.replace(self, master=jax.lax.dynamic_slice_in_dim(self.master, start, count))


@functools.partial(jax.tree_util.register_dataclass, data_fields=["master"], meta_fields=["format"])
@dataclasses.dataclass(frozen=True)
class StraightThrough(_MasterWeight):
    """A weight for quantization-aware training, with the straight-through estimator (arXiv 1308.3432).

    It multiplies as it will once it is stored in `format`, and its gradient is taken as if nothing were rounded.
    """

    format: QuantFormat

    def materialize(self) -> jax.Array:
        constant = jax.lax.stop_gradient(self.master)
        return quantize(constant, self.format).materialize() + (self.master - constant)

    def matmul(self, x: jax.Array, options: MatmulOptions) -> jax.Array:
        return matmul(x, self.materialize(), options)


@functools.partial(jax.tree_util.register_dataclass, data_fields=["master"], meta_fields=["kind", "name"])
@dataclasses.dataclass(frozen=True)
class LowBitWeight(_MasterWeight):
    """A weight whose forward product and two backward products all round both of their operands to `kind`.

    There is one scale for each vector that a product sums over. The incoming gradient is rounded stochastically, so
    that its small entries count on average (arXiv 1502.02551).
    """

    kind: str  # a key of LARGEST_CODE
    name: str  # seeds the stochastic rounding

    def materialize(self) -> jax.Array:
        return self.master

    def matmul(self, x: jax.Array, options: MatmulOptions) -> jax.Array:
        seeds = None if options.noise_seeds is None else noise.seeds(options, self.name)
        y = _low_bit_matmul(self.kind, options.platform, x, cast(self.master, x.dtype), options.group_sizes, seeds)
        return y.astype(options.dtype)

    def for_experts(self, axes: Axes) -> tuple[Any, list[Axes]]:
        return self, [axes]


class ScaledCodes(NamedTuple):
    """An array in few bits, which stands for codes · scale."""

    codes: jax.Array  # int8 or float8_e4m3fn
    scale: jax.Array  # float32, with size 1 along the axes that share a scale

    def dequantize(self, dtype: DTypeLike) -> jax.Array:
        return (self.codes.astype(jnp.float32) * self.scale).astype(dtype)


def round_to(x: jax.Array, kind: str, axis: Any, dither: jax.Array | None = None) -> ScaledCodes:
    """Rounds x to `kind`, with one scale for each vector along `axis`.

    It rounds to the nearest code, or stochastically and without bias if `dither` has uniform draws from [0, 1).
    """
    largest = LARGEST_CODE[kind]
    absmax = jnp.abs(x).max(axis, keepdims=True).astype(jnp.float32)
    scale = jnp.where(absmax > 0, absmax / largest, 1)
    x = x / scale
    # The distance between neighbouring codes. e4m3 has three bits below its leading one, down to 2⁻⁶.
    spacing = jnp.ldexp(1.0, jnp.maximum(jnp.frexp(x)[1] - 4, -9)) if kind == "fp8" else 1
    x = spacing * (jnp.round(x / spacing) if dither is None else jnp.floor(x / spacing + dither))
    codes = jnp.clip(x, -largest, largest).astype(jnp.float8_e4m3fn if kind == "fp8" else jnp.int8)
    return ScaledCodes(codes=codes, scale=scale)


def _einsum_of_codes(formula: str, a: ScaledCodes, b: ScaledCodes) -> jax.Array:
    """Multiplies the codes, without their scales, and returns float32."""
    accumulator = jnp.int32 if a.codes.dtype == jnp.int8 else jnp.float32
    return jnp.einsum(formula, a.codes, b.codes, preferred_element_type=accumulator).astype(jnp.float32)


@functools.partial(jax.custom_vjp, nondiff_argnums=(0, 1))
def _low_bit_matmul(
    kind: str, platform: Any, x: jax.Array, weight: jax.Array, group_sizes: Any, seeds: Any
) -> jax.Array:
    """Maps x [..., in] to float32 [..., out]. Only the backward pass reads `seeds`, which has one for each token."""
    x_q = round_to(x, kind, axis=-1)
    weight_q = round_to(weight, kind, axis=-1)
    if group_sizes is not None:  # the grouped kernels take floats only
        y = grouped_matmul(x_q.dequantize(x.dtype), weight_q.dequantize(x.dtype), group_sizes, platform)
        return y.astype(jnp.float32)
    return _einsum_of_codes("...i,oi->...o", x_q, weight_q) * x_q.scale * weight_q.scale[:, 0]


def _low_bit_forward(kind: str, platform: Any, *operands: Any) -> tuple[jax.Array, tuple]:
    return _low_bit_matmul(kind, platform, *operands), operands


def _low_bit_backward(kind: str, platform: Any, residuals: tuple, dy: jax.Array) -> tuple:
    x, weight, group_sizes, seeds = residuals
    token_axes = tuple(range(x.ndim - 1))
    dither = None if seeds is None else noise.uniform(seeds, dy.shape[-1])
    # dx = dy W sums over the outputs, and d_weight = dyᵀ x sums over the tokens.
    dy_for_dx = round_to(dy, kind, axis=-1, dither=dither)
    weight_q = round_to(weight, kind, axis=-2)
    dy_for_dw = round_to(dy, kind, axis=token_axes, dither=dither)
    x_q = round_to(x, kind, axis=token_axes)

    if group_sizes is not None:

        def product(x: jax.Array, weight: jax.Array) -> jax.Array:
            return grouped_matmul(x, weight, group_sizes, platform)

        _, backward = jax.vjp(product, x_q.dequantize(x.dtype), weight_q.dequantize(x.dtype))
        dx, _ = backward(dy_for_dx.dequantize(x.dtype))
        _, d_weight = backward(dy_for_dw.dequantize(x.dtype))
        return dx, d_weight, None, None

    dx = _einsum_of_codes("...o,oi->...i", dy_for_dx, weight_q) * dy_for_dx.scale * weight_q.scale[0]
    d_weight = _einsum_of_codes("...o,...i->oi", dy_for_dw, x_q) * dy_for_dw.scale.reshape(-1, 1) * x_q.scale.ravel()
    return dx.astype(x.dtype), d_weight.astype(weight.dtype), None, None


_low_bit_matmul.defvjp(_low_bit_forward, _low_bit_backward)

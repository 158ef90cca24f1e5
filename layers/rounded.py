"""Training in few bits, on float master weights."""

import dataclasses
import functools
from typing import Any

import jax
import jax.numpy as jnp

from ..kernels.grouped import grouped_matmul
from ..kernels.quant_formats import Format
from ..sharding import Axes
from . import noise
from .dense import cast, matmul
from .quantized import quantize
from .weight import MatmulOptions, Weight

LARGEST = {"int8": 127, "int6": 31, "int4": 7, "fp8": 448}  # code of each kind of arithmetic


@dataclasses.dataclass(frozen=True)
class _OnMaster(Weight):
    master: jax.Array

    @property
    def shape(self) -> tuple[int, ...]:
        return self.master.shape

    @property
    def dtype(self) -> Any:
        return self.master.dtype


@functools.partial(jax.tree_util.register_dataclass, data_fields=["master"], meta_fields=["format"])
@dataclasses.dataclass(frozen=True)
class StraightThrough(_OnMaster):
    """Multiplies as it will once it is stored in `format`, and takes the gradient as if it were exact (1308.3432)."""

    format: Format

    def materialize(self) -> jax.Array:
        fixed = jax.lax.stop_gradient(self.master)
        return quantize(fixed, self.format).materialize() + (self.master - fixed)

    def matmul(self, x: jax.Array, use: MatmulOptions) -> jax.Array:
        return matmul(x, self.materialize(), use)

    def rows(self, start: jax.Array, count: int) -> "StraightThrough":
        return dataclasses.replace(self, master=jax.lax.dynamic_slice_in_dim(self.master, start, count))


@functools.partial(jax.tree_util.register_dataclass, data_fields=["master"], meta_fields=["kind", "name"])
@dataclasses.dataclass(frozen=True)
class Rounded(_OnMaster):
    """All three of its products round both operands, with one scale for each vector that is summed over.

    The gradient that comes in is rounded stochastically, so that its small entries count on average (arXiv 1502.02551).
    """

    kind: str
    name: str  # seeds the rounding

    def materialize(self) -> jax.Array:
        return self.master

    def matmul(self, x: jax.Array, use: MatmulOptions) -> jax.Array:
        seeds = None if use.tag is None else noise.seeds(use, self.name)
        y = _product(self.kind, use.platform, x, cast(self.master, x.dtype), use.sizes, seeds)
        return y.astype(use.dtype)

    def rows(self, start: jax.Array, count: int) -> "Rounded":
        return dataclasses.replace(self, master=jax.lax.dynamic_slice_in_dim(self.master, start, count))

    def for_experts(self, axes: Axes) -> tuple[Any, Any]:
        return self, [axes]


def round_to(x: jax.Array, kind: str, axis: Any, dither: jax.Array | None = None) -> tuple[jax.Array, jax.Array]:
    """Codes, and the scales along `axis` that give x again. A `dither` in [0, 1) makes the rounding unbiased."""
    peak = jnp.abs(x).max(axis, keepdims=True).astype(jnp.float32)
    scale = jnp.where(peak > 0, peak / LARGEST[kind], 1)
    x = x / scale
    # e4m3 has three bits below its leading one, down to 2⁻⁶.
    gap = jnp.ldexp(1.0, jnp.maximum(jnp.frexp(x)[1] - 4, -9)) if kind == "fp8" else 1
    x = gap * (jnp.round(x / gap) if dither is None else jnp.floor(x / gap + dither))
    return jnp.clip(x, -LARGEST[kind], LARGEST[kind]).astype(jnp.float8_e4m3fn if kind == "fp8" else jnp.int8), scale


def _dot(formula: str, a: jax.Array, b: jax.Array) -> jax.Array:
    wide = jnp.int32 if a.dtype == jnp.int8 else jnp.float32
    return jnp.einsum(formula, a, b, preferred_element_type=wide).astype(jnp.float32)


def _value(rounded: tuple[jax.Array, jax.Array], like: jax.Array) -> jax.Array:
    return (rounded[0].astype(jnp.float32) * rounded[1]).astype(like.dtype)


@functools.partial(jax.custom_vjp, nondiff_argnums=(0, 1))
def _product(kind: str, platform: Any, x: jax.Array, weight: jax.Array, sizes: Any, seeds: Any) -> jax.Array:
    rows, columns = round_to(x, kind, -1), round_to(weight, kind, -1)
    if sizes is not None:  # the grouped kernels take floats only
        return grouped_matmul(_value(rows, x), _value(columns, x), sizes, platform).astype(jnp.float32)
    return _dot("...i,oi->...o", rows[0], columns[0]) * rows[1] * columns[1][:, 0]


def _forward(kind: str, platform: Any, *operands: Any) -> tuple[jax.Array, tuple]:
    return _product(kind, platform, *operands), operands


def _backward(kind: str, platform: Any, saved: tuple, dy: jax.Array) -> tuple:
    x, weight, sizes, seeds = saved
    tokens, dither = tuple(range(x.ndim - 1)), None if seeds is None else noise.uniform(seeds, dy.shape[-1])
    by_token, columns = round_to(dy, kind, -1, dither), round_to(weight, kind, -2)
    by_output, rows = round_to(dy, kind, tokens, dither), round_to(x, kind, tokens)
    if sizes is not None:
        _, pull = jax.vjp(lambda x, w: grouped_matmul(x, w, sizes, platform), _value(rows, x), _value(columns, x))
        return pull(_value(by_token, x))[0], pull(_value(by_output, x))[1], None, None
    dx = _dot("...o,oi->...i", by_token[0], columns[0]) * by_token[1] * columns[1][0]
    d_weight = _dot("...o,...i->oi", by_output[0], rows[0]) * by_output[1].reshape(-1, 1) * rows[1].ravel()
    return dx.astype(x.dtype), d_weight.astype(weight.dtype), None, None


_product.defvjp(_forward, _backward)

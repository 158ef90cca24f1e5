"""Weights in 8, 6 or 4 bits: how they are made, sharded, loaded and multiplied."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import NamedSharding, PartitionSpec
from jax.typing import DTypeLike

from ..kernels import quant_leading
from ..kernels.quant_formats import Format, Parts, decode, encode, in_blocks
from ..kernels.quant_matmul import quantized_matmul
from ..sharding import Axes, Layout
from .weight import MatmulOptions, Weight

_HOST_CHUNK = 2**17  # weights rounded at a time, so that NumPy's many passes stay in the cache


@functools.partial(jax.tree_util.register_dataclass, data_fields=["parts"], meta_fields=["format", "inputs", "plain"])
@dataclasses.dataclass(frozen=True)
class Quantized(Weight):
    parts: Parts  # as kernels/quant_formats.py describes them
    format: Format
    inputs: int  # without the padding of the last block
    plain: np.dtype  # of `materialize()`

    @property
    def shape(self) -> tuple[int, ...]:
        *stack, _, out = self.parts["codes"].shape
        return (*stack, out, self.inputs)

    @property
    def dtype(self) -> np.dtype:
        return self.plain

    def materialize(self) -> jax.Array:
        return decode(self.parts, self.format)[..., : self.inputs, :].swapaxes(-1, -2).astype(self.dtype)

    def matmul(self, x: jax.Array, use: MatmulOptions) -> jax.Array:
        """The gradient reaches x only. On a mesh the weight is gathered in its packed form."""
        layout, out, blocks = use.layout, self.shape[0], self.format.blocks(self.inputs)
        x = in_blocks(x, self.format.block).reshape(*x.shape[:-1], blocks * self.format.block)
        product = functools.partial(quantized_matmul, format=self.format, platform=use.platform)
        if layout is None or layout.mesh.size == 1:
            return product(x, self.parts, use.dtype)

        axes = tuple(None if axis == "embed" else axis for axis in use.axes)
        tokens = ("batch", *[None] * (x.ndim - 2)) if x.ndim > 2 else (None,) * (x.ndim - 1)
        *rows, outputs, inputs = layout.spec((*x.shape[:-1], out, blocks), (*tokens, *axes))

        def local(x: jax.Array, parts: Parts) -> jax.Array:
            y = product(x, parts, use.dtype)
            return jax.lax.psum(y, inputs) if inputs else y

        specs = jax.P(*rows, inputs), {name: _spec(name, jax.P(outputs, inputs)) for name in self.parts}
        return layout.per_device(local, specs, jax.P(*rows, outputs))(x, self.parts)

    def __getitem__(self, ids: jax.Array) -> jax.Array:
        """Rows of a single matrix. A stack is sliced with `jax.tree.map`."""
        rows = jax.tree.map(lambda part: part[:, jnp.ravel(ids)], self).materialize()
        return rows.reshape(*jnp.shape(ids), self.inputs)

    def rows(self, start: jax.Array, count: int) -> "Quantized":
        return jax.tree.map(lambda part: jax.lax.dynamic_slice_in_dim(part, start, count, part.ndim - 1), self)


@functools.partial(jax.tree_util.register_dataclass, data_fields=["parts"], meta_fields=["format", "inputs", "plain"])
@dataclasses.dataclass(frozen=True)
class QuantizedLeftOperand(Weight):
    """A quantized weight with its outputs first, as one CPU device serves it. It has no gradient."""

    parts: Parts  # as kernels/quant_leading.py arranges them
    format: Format
    inputs: int
    plain: np.dtype

    @classmethod
    def of(cls, weight: Quantized) -> "QuantizedLeftOperand":
        return cls(quant_leading.arrange(weight.parts, weight.format), weight.format, weight.inputs, weight.plain)

    @property
    def shape(self) -> tuple[int, ...]:
        return (*self.parts["codes"].shape[:-1], self.inputs)

    @property
    def dtype(self) -> np.dtype:
        return self.plain

    def materialize(self) -> jax.Array:
        return self._restored().materialize()

    def matmul(self, x: jax.Array, use: MatmulOptions) -> jax.Array:
        if use.platform != "cpu":  # model.matmul=triton, in its interpreter
            return self._restored().matmul(x, use)
        rows = in_blocks(x.reshape(-1, x.shape[-1]).astype(jnp.float32), self.format.block)
        y = quant_leading.product(rows.reshape(len(rows), -1), self.parts, self.format)
        return y.astype(use.dtype).reshape(*x.shape[:-1], -1)

    def __getitem__(self, ids: jax.Array) -> jax.Array:
        rows = jax.tree.map(lambda part: part[jnp.ravel(ids)], self).materialize()
        return rows.reshape(*jnp.shape(ids), -1)

    def _restored(self) -> Quantized:
        return Quantized(quant_leading.restore(self.parts, self.format), self.format, self.inputs, self.plain)


def quantize(array: jax.Array | np.ndarray, format: Format, dtype: DTypeLike | None = None) -> Quantized:
    """array [..., out, in], rounded to the nearest. It materializes in `dtype`, by default its own."""
    array = jnp.asarray(array)
    return Quantized(_encode(array, format), format, array.shape[-1], np.dtype(dtype or array.dtype))


_encode = jax.jit(encode, static_argnums=1)


def quantize_on_host(matrix: np.ndarray, format: Format) -> dict[str, np.ndarray]:
    """The parts of one matrix [out, in]."""
    step = max(_HOST_CHUNK // matrix.shape[1], 1)
    chunks = [encode(matrix[first : first + step], format) for first in range(0, len(matrix), step)]
    return {name: np.ascontiguousarray(np.concatenate([chunk[name] for chunk in chunks], -1)) for name in chunks[0]}


def dequantize_on_host(parts: dict[str, np.ndarray], format: Format, inputs: int) -> np.ndarray:
    """The float32 matrix [..., out, inputs] that `parts` stand for."""
    return np.ascontiguousarray(decode(parts, format)[..., :inputs, :].swapaxes(-1, -2))


def quantized_like(shape: tuple[int, ...], axes: Axes, layout: Layout, format: Format, dtype: DTypeLike) -> Quantized:
    """The shapes and shardings of a weight's parts. A mesh axis that would cut a block does not split the inputs."""
    *stack, out, inputs = shape
    axes = (*axes, *[None] * (len(shape) - len(axes)))
    split = layout.spec((*stack, out, format.blocks(inputs)), axes)
    parts = jax.eval_shape(lambda array: _encode(array, format), jax.ShapeDtypeStruct(shape, jnp.float32))
    like = {
        name: jax.ShapeDtypeStruct(part.shape, part.dtype, sharding=NamedSharding(layout.mesh, _spec(name, split)))
        for name, part in parts.items()
    }
    return Quantized(like, format, inputs, np.dtype(dtype))


def _spec(name: str, split: PartitionSpec) -> PartitionSpec:
    """A part's, given that of [..., out, blocks]."""
    *stack, out, blocks = split
    return PartitionSpec(*stack, None if name == "peaks" else blocks, out)


def load_quantized(like: Quantized, read: Callable[[tuple[slice, ...]], np.ndarray]) -> Quantized:
    """Quantizes this process's shards, a matrix at a time. `read` gives slices of the plain weight, with all its axes.

    Nested scales depend on every input of an output, so for them a shard's rows are read whole.
    """
    format, scales = like.format, like.parts["scales"]
    devices: dict[tuple[range, ...], list[Any]] = {}  # by the shard that they hold
    for device, index in scales.sharding.addressable_devices_indices_map(scales.shape).items():
        devices.setdefault(tuple(range(size)[run] for size, run in zip(scales.shape, index, strict=True)), []).append(
            device
        )

    shards: dict[str, list[jax.Array]] = {name: [] for name in like.parts}
    for (*stack, blocks, out), holders in devices.items():
        host = {name: np.empty(part.sharding.shard_shape(part.shape), part.dtype) for name, part in like.parts.items()}
        first, last = (0, scales.shape[-2]) if format.nested else (blocks.start, blocks.stop)
        within = slice(out.start, out.stop), slice(first * format.block, min(last * format.block, like.inputs))
        for place in np.ndindex(*map(len, stack)):
            matrix = read((*(slice(run[i], run[i] + 1) for run, i in zip(stack, place, strict=True)), *within))
            for name, part in quantize_on_host(matrix.reshape(matrix.shape[-2:]), format).items():
                skip = (blocks.start - first) * {"codes": format.block_bytes, "scales": 1, "peaks": 0}[name]
                host[name][place] = part[skip : skip + host[name].shape[-2]]
        for name, part in host.items():
            shards[name] += jax.block_until_ready([jax.device_put(part, device) for device in holders])

    join = jax.make_array_from_single_device_arrays
    parts = {name: join(part.shape, part.sharding, shards[name]) for name, part in like.parts.items()}
    return dataclasses.replace(like, parts=parts)

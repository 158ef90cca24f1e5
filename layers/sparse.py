"""Magnitude pruning (arXiv 1710.01878), and weights that hold only what it leaves."""

import dataclasses
import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from .weight import MatmulOptions, Weight

FORMATS = ("bcoo", "bcsr", "coo", "csr")  # the last two are the first two without stacked axes, as one layer's are


def prune(weight: jax.Array, share: jax.Array | float, pattern: tuple[int, int] | None = None) -> jax.Array:
    """Sets the smallest `share` of each matrix [out, in] to zero.

    With the pattern (N, M), the N largest of every M neighbouring inputs are spared, so a share of 1 − N/M gives N:M.
    """
    if weight.ndim > 2:
        return jax.lax.map(lambda each: prune(each, share, pattern), weight)
    # Magnitudes sort as their bits do.
    size = jax.lax.bitcast_convert_type(jnp.abs(weight).astype(jnp.float32), jnp.int32)
    count = jnp.round(jnp.float32(share) * weight.size).astype(jnp.int32)
    if pattern:
        kept, run = pattern
        runs, place = size.reshape(len(size), -1, run), jnp.arange(run)
        ours, theirs = runs[..., :, None], runs[..., None, :]
        larger = jnp.sum((theirs > ours) | ((theirs == ours) & (place > place[:, None])), -1)
        spared = (larger < kept).reshape(size.shape)
        size = jnp.where(spared, 2**31 - 1, size)
        count = jnp.where(jnp.float32(share) >= jnp.float32(1 - kept / run), jnp.sum(~spared), count)

    # A bisection for the threshold needs only sums, where a sort would have to gather a sharded matrix.
    def halve(bit: jax.Array, low: jax.Array) -> jax.Array:
        tried = low | (1 << (30 - bit))
        return jnp.where(jnp.sum(size < tried) < count, tried, low)

    threshold = jax.lax.fori_loop(0, 31, halve, jnp.int32(0))
    tied = size == threshold  # many are, in weights that were stored in 16 bits
    rank = jnp.cumsum(tied, 1) + (jnp.cumsum(tied.sum(1)) - tied.sum(1))[:, None]
    return jnp.where((size < threshold) | (tied & (rank <= count - jnp.sum(size < threshold))), 0, weight)


@functools.partial(jax.tree_util.register_dataclass, data_fields=["arrays"], meta_fields=["matrix"])
@dataclasses.dataclass(frozen=True)
class Sparse(Weight):
    arrays: tuple[jax.Array, ...]  # values and indices; in compressed rows, also where each row starts
    matrix: tuple[int, int]

    @classmethod
    def of(cls, weight: np.ndarray, format: str) -> "Sparse":
        """Every matrix of a stack gets room for as many entries as the fullest has."""
        *stack, out, inputs = weight.shape
        most = max(int(np.count_nonzero(weight, (-2, -1)).max()), 1)
        values, indices = np.zeros((*stack, most), weight.dtype), np.zeros((*stack, most, 2), np.int32)
        starts = np.zeros((*stack, out + 1), np.int32)
        for at in np.ndindex(*stack):
            found = np.argwhere(weight[at])
            values[at][: len(found)], indices[at][: len(found)] = weight[at][tuple(found.T)], found
            starts[at] = np.searchsorted(found[:, 0], np.arange(out + 1))
        arrays: Any = (values, indices) if format.endswith("coo") else (values, indices[..., 1], starts)
        return cls(arrays, (out, inputs))

    @property
    def shape(self) -> tuple[int, ...]:
        return (*self.arrays[0].shape[:-1], *self.matrix)

    @property
    def dtype(self) -> Any:
        return self.arrays[0].dtype

    def materialize(self) -> jax.Array:
        return self._array(self.dtype).todense()

    def matmul(self, x: jax.Array, use: MatmulOptions) -> jax.Array:
        y = self._array(jnp.float32) @ x.reshape(-1, x.shape[-1]).T.astype(jnp.float32)
        return y.T.reshape(*x.shape[:-1], -1).astype(use.dtype)

    def _array(self, dtype: Any) -> Any:
        from jax.experimental import sparse  # which loads SciPy, a fifth of a second

        values, *indices = self.arrays
        return (sparse.BCOO if len(indices) == 1 else sparse.BCSR)((values.astype(dtype), *indices), shape=self.shape)  # type: ignore[arg-type]

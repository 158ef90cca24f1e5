"""Magnitude pruning (arXiv 1710.01878), and sparse weights that store only the entries that it leaves."""

import dataclasses
import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from .weight import MatmulOptions, Weight

# The formats of `jax.experimental.sparse`. "coo" and "csr" are the first two without stacked axes. A layer's weight has
# none when it is multiplied, so they are treated alike here.
FORMATS = ("bcoo", "bcsr", "coo", "csr")


def prune(weight: jax.Array, share: jax.Array | float, pattern: tuple[int, int] | None = None) -> jax.Array:
    """Returns weight [..., out, in] with the `share` of each matrix's entries that are smallest in magnitude set to 0.

    With the pattern (N, M), the N largest of every M neighbouring inputs are spared, so a share of 1 − N/M gives N:M.
    """
    if weight.ndim > 2:
        return jax.lax.map(lambda matrix: prune(matrix, share, pattern), weight)
    # Non-negative floats are in the same order as their bits, read as integers.
    magnitude = jax.lax.bitcast_convert_type(jnp.abs(weight).astype(jnp.float32), jnp.int32)
    count = jnp.round(jnp.float32(share) * weight.size).astype(jnp.int32)
    if pattern:
        kept, group_size = pattern
        spared = _largest_in_groups(magnitude, kept=kept, group_size=group_size)
        magnitude = jnp.where(spared, 2**31 - 1, magnitude)
        count = jnp.where(jnp.float32(share) >= jnp.float32(1 - kept / group_size), jnp.sum(~spared), count)

    # A bisection for the threshold needs only sums, where a sort would have to gather a sharded matrix.
    def try_bit(bit: jax.Array, threshold: jax.Array) -> jax.Array:
        candidate = threshold | (1 << (30 - bit))
        return jnp.where(jnp.sum(magnitude < candidate) < count, candidate, threshold)

    threshold = jax.lax.fori_loop(0, 31, try_bit, jnp.int32(0))
    # Weights that were stored in 16 bits have many ties. Of those at the threshold, the first in row-major order go.
    tied = magnitude == threshold
    tie_rank = jnp.cumsum(tied, axis=1) + (jnp.cumsum(tied.sum(axis=1)) - tied.sum(axis=1))[:, None]
    is_pruned = (magnitude < threshold) | (tied & (tie_rank <= count - jnp.sum(magnitude < threshold)))
    return jnp.where(is_pruned, 0, weight)


def _largest_in_groups(magnitude: jax.Array, kept: int, group_size: int) -> jax.Array:
    """Returns a mask [out, in] of the `kept` largest in each group of neighbouring inputs. Of ties, the later wins."""
    groups = magnitude.reshape(len(magnitude), -1, group_size)
    index = jnp.arange(group_size)
    entry, other = groups[..., :, None], groups[..., None, :]
    larger_entries = jnp.sum((other > entry) | ((other == entry) & (index > index[:, None])), axis=-1)
    return (larger_entries < kept).reshape(magnitude.shape)


@functools.partial(jax.tree_util.register_dataclass, data_fields=["arrays"], meta_fields=["matrix_shape"])
@dataclasses.dataclass(frozen=True)
class Sparse(Weight):
    """A matrix [..., out, in] that is held as its nonzero entries, for serving."""

    # In COO, the values [..., entries] and their indices [..., entries, 2].
    # In CSR, the values, their columns [..., entries], and where each row starts, [..., out + 1].
    arrays: tuple[jax.Array, ...]
    matrix_shape: tuple[int, int]  # out, in

    @classmethod
    def from_dense(cls, weight: np.ndarray, format: str) -> "Sparse":
        """Converts weight [..., out, in] to one of FORMATS. Each matrix is padded to the entries of the fullest."""
        *stack, out_features, in_features = weight.shape
        entries = max(int(np.count_nonzero(weight, axis=(-2, -1)).max()), 1)
        values = np.zeros((*stack, entries), weight.dtype)
        indices = np.zeros((*stack, entries, 2), np.int32)
        row_starts = np.zeros((*stack, out_features + 1), np.int32)
        for matrix in np.ndindex(*stack):
            nonzero = np.argwhere(weight[matrix])
            values[matrix][: len(nonzero)] = weight[matrix][tuple(nonzero.T)]
            indices[matrix][: len(nonzero)] = nonzero
            row_starts[matrix] = np.searchsorted(nonzero[:, 0], np.arange(out_features + 1))
        arrays: Any = (values, indices) if format.endswith("coo") else (values, indices[..., 1], row_starts)
        return cls(arrays, (out_features, in_features))

    @property
    def shape(self) -> tuple[int, ...]:
        return (*self.arrays[0].shape[:-1], *self.matrix_shape)

    @property
    def dtype(self) -> Any:
        return self.arrays[0].dtype

    def materialize(self) -> jax.Array:
        return self._as_jax_sparse(self.dtype).todense()

    def matmul(self, x: jax.Array, options: MatmulOptions) -> jax.Array:
        y = self._as_jax_sparse(jnp.float32) @ x.reshape(-1, x.shape[-1]).T.astype(jnp.float32)  # [out, tokens]
        return y.T.reshape(*x.shape[:-1], -1).astype(options.dtype)

    def _as_jax_sparse(self, dtype: Any) -> Any:
        from jax.experimental import sparse  # imported late because it loads SciPy, which takes a fifth of a second

        values, *indices = self.arrays
        sparse_class: Any = sparse.BCOO if len(indices) == 1 else sparse.BCSR
        return sparse_class((values.astype(dtype), *indices), shape=self.shape)

"""A frozen embedding or head in which the rows of a few tokens train, as with PEFT's `trainable_token_indices`."""

import dataclasses
import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from .matmul import matmul
from .parameters import Params
from .weight import MatmulOptions, Weight, materialize


@functools.partial(
    jax.tree_util.register_dataclass, data_fields=["base", "values", "adapter_ids"], meta_fields=["ids", "owners"]
)
@dataclasses.dataclass(frozen=True)
class TokenRows(Weight):
    """The matrix `base`, with `values` in place of its rows `ids`. Only `values` has a gradient and optimizer state."""

    base: Any  # an array or another `Weight`, [vocabulary, hidden]
    values: jax.Array  # [len(ids), hidden]
    ids: tuple[int, ...]
    # Serving concatenates the rows of several adapters. `owners` then has the adapter id of each row, and a position
    # uses only the rows that match its entry in `adapter_ids`, which `with_adapter_ids` sets.
    owners: tuple[int, ...] | None = None
    adapter_ids: jax.Array | None = None

    @property
    def shape(self) -> tuple[int, ...]:
        return self.base.shape

    @property
    def dtype(self) -> Any:
        return self.base.dtype

    def materialize(self) -> jax.Array:
        assert self.owners is None, "several adapters cannot be merged into one matrix"
        return materialize(self.base).at[np.array(self.ids)].set(self.values.astype(self.dtype))

    def __getitem__(self, ids: jax.Array) -> jax.Array:
        return self.replace_in(self.base[ids], ids)

    def replace_in(self, base_rows: jax.Array, ids: jax.Array) -> jax.Array:
        """Takes the base's rows [..., hidden] for `ids` [...], and returns them with the trained rows put in."""
        matches = (ids[..., None] == np.array(self.ids)) & self._row_applies
        return jnp.where(matches.any(axis=-1, keepdims=True), self.values[matches.argmax(axis=-1)], base_rows)

    def matmul(self, x: jax.Array, options: MatmulOptions) -> jax.Array:
        ids = np.array(self.ids)
        y = matmul(x, self.base, options)
        trained = matmul(x, self.values, options._replace(axes=(None, options.axes[1])))  # [..., len(ids)]
        # It adds a difference instead of setting a value, because several adapters may have the same ids.
        return y.at[..., ids].add(jnp.where(self._row_applies, trained - y[..., ids], 0))

    @property
    def _row_applies(self) -> Any:
        """A mask [..., len(ids)] of the rows that belong to each position's adapter, or True for a single adapter."""
        if self.owners is None:
            return True
        assert self.adapter_ids is not None
        return self.adapter_ids[..., None] == np.array(self.owners, self.adapter_ids.dtype)


def with_adapter_ids(params: Params, adapter_ids: jax.Array) -> Params:
    """Returns `params`, in which each `TokenRows` knows the adapter of each position of the next lookup or product."""
    return params | {
        name: dataclasses.replace(weight, adapter_ids=adapter_ids)
        for name, weight in params.items()
        if isinstance(weight, TokenRows)
    }

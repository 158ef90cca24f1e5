"""A frozen embedding or head in which the rows of a few tokens train, as with PEFT's `trainable_token_indices`."""

import dataclasses
import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from .dense import matmul
from .parameters import Params
from .weight import MatmulOptions, Weight, materialize


@functools.partial(
    jax.tree_util.register_dataclass, data_fields=["base", "values", "tag"], meta_fields=["ids", "owners"]
)
@dataclasses.dataclass(frozen=True)
class TokenRows(Weight):
    """`base`, with `values` in place of its rows `ids`. Gradients and optimizer state are the size of `values`."""

    base: Any  # [vocabulary, hidden]
    values: jax.Array  # [len(ids), hidden]
    ids: tuple[int, ...]
    # The rows of several adapters may lie one under the other. A position then takes those whose owner is its tag.
    owners: tuple[int, ...] | None = None
    tag: jax.Array | None = None  # see `with_tag`

    @property
    def shape(self) -> tuple[int, ...]:
        return self.base.shape

    @property
    def dtype(self) -> Any:
        return self.base.dtype

    def materialize(self) -> jax.Array:
        assert self.owners is None, "a bank of adapters is no one matrix"
        return materialize(self.base).at[np.array(self.ids)].set(self.values.astype(self.dtype))

    def __getitem__(self, ids: jax.Array) -> jax.Array:
        return self.replace_in(self.base[ids], ids)

    def replace_in(self, rows: jax.Array, ids: jax.Array) -> jax.Array:
        """Takes the base's rows [..., hidden] of `ids` [...], and returns this weight's."""
        matches = (ids[..., None] == np.array(self.ids)) & self._owned
        return jnp.where(matches.any(-1, keepdims=True), self.values[matches.argmax(-1)], rows)

    def matmul(self, x: jax.Array, use: MatmulOptions) -> jax.Array:
        y, ids = matmul(x, self.base, use), np.array(self.ids)
        own = matmul(x, self.values, use._replace(axes=(None, use.axes[1])))
        return y.at[..., ids].add(jnp.where(self._owned, own - y[..., ids], 0))  # adapters may have the same ids

    @property
    def _owned(self) -> Any:
        if self.owners is None:
            return True
        assert self.tag is not None
        return self.tag[..., None] == np.array(self.owners, self.tag.dtype)


def with_tag(params: Params, tag: jax.Array) -> Params:
    """Tells any `TokenRows` among `params` which adapter each position of the next lookup or product belongs to."""
    return params | {
        name: dataclasses.replace(each, tag=tag) for name, each in params.items() if isinstance(each, TokenRows)
    }

"""Which keys a query sees, token by token and block by block.

A row is a forest of prefix trees laid out depth-first, and `reach[j]` is the index just past token j's subtree:

    query i sees key j   iff   j <= i < reach[j]   and   position[i] - position[j] < window

One bound per key column is the idea of FlashMask (arXiv 2410.01359). Queries and keys carry their own indices, so a
kernel can be given any slice of the one against any slice of the other.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp


class Queries(NamedTuple):
    """int32 arrays of one shape. `place` is the index in the whole row."""

    place: jax.Array
    position: jax.Array


class Keys(NamedTuple):
    """int32 arrays of one shape. `place` and `reach` are indices in the whole row."""

    place: jax.Array
    position: jax.Array
    reach: jax.Array


class Mask(NamedTuple):
    queries: Queries  # [B, Tq]
    keys: Keys  # [B, Tk]
    window: jax.Array | None  # []
    seeds: jax.Array | None = None  # uint32 [B, Tq, H], where attention weights are dropped


def forest_mask(
    position: jax.Array, reach: jax.Array, window: jax.Array | int | None = None, place: jax.Array | None = None
) -> Mask:
    """The mask of tokens against themselves, from arrays [B, T]. Without `place` they are whole rows."""
    place = jax.lax.broadcasted_iota(jnp.int32, position.shape, 1) if place is None else place
    window = None if window is None else jnp.asarray(window, jnp.int32)
    return Mask(Queries(place, position), Keys(place, position, reach), window)


def visible(queries: Queries, keys: Keys, window: jax.Array | None) -> jax.Array:
    """Whether the query sees the key, for arrays that broadcast against each other."""
    seen = (keys.place <= queries.place) & (queries.place < keys.reach)
    return seen if window is None else seen & (queries.position - keys.position < window)


def pad_to_blocks(x: jax.Array, axis: int, block: int, mode: str = "constant") -> jax.Array:
    """`x` with `axis` extended to a multiple of `block`."""
    widths = [(0, 0)] * x.ndim
    widths[axis] = (0, -x.shape[axis] % block)
    return jnp.pad(x, widths, mode)


def split_into_blocks(mask: Mask, block_q: int, block_k: int) -> tuple[Queries, Keys]:
    """The mask's arrays as [B, blocks, block].

    Filling repeats the last token, which leaves the last block's bounds tight. A filling key has reach 0, so no query
    sees it. A filling query does see keys: its output must be dropped and its cotangent be zero.
    """

    def split(x: jax.Array, block: int, mode: str = "edge") -> jax.Array:
        return pad_to_blocks(x, 1, block, mode).reshape(x.shape[0], -1, block)

    queries, keys = mask.queries, mask.keys
    return (
        Queries(split(queries.place, block_q), split(queries.position, block_q)),
        Keys(split(keys.place, block_k), split(keys.position, block_k), split(keys.reach, block_k, "constant")),
    )


class QueryBounds(NamedTuple):
    """The least and greatest of each field over a block of queries."""

    low: Queries
    high: Queries


class KeyBounds(NamedTuple):
    """The least and greatest of each field over a block of keys."""

    low: Keys
    high: Keys


def block_bounds(queries: Queries, keys: Keys) -> tuple[QueryBounds, KeyBounds]:
    """Bounds of shape [B, blocks], from arrays of shape [B, blocks, block]."""
    return (
        QueryBounds(Queries(*(x.min(-1) for x in queries)), Queries(*(x.max(-1) for x in queries))),
        KeyBounds(Keys(*(x.min(-1) for x in keys)), Keys(*(x.max(-1) for x in keys))),
    )


def any_visible(queries: QueryBounds, keys: KeyBounds, window: jax.Array | None) -> jax.Array:
    """False only if no query of the one block sees any key of the other."""
    seen = (keys.low.place <= queries.high.place) & (queries.low.place < keys.high.reach)
    return seen if window is None else seen & (queries.low.position - keys.high.position < window)


def all_visible(queries: QueryBounds, keys: KeyBounds, window: jax.Array | None) -> jax.Array:
    """Whether every query of the one block sees every key of the other."""
    seen = (keys.high.place <= queries.low.place) & (queries.high.place < keys.low.reach)
    return seen if window is None else seen & (queries.high.position - keys.low.position < window)


def block_table(queries: QueryBounds, keys: KeyBounds, window: jax.Array | None) -> jax.Array:
    """`any_visible` for every pair of blocks: [B, query blocks, key blocks]."""
    return any_visible(
        jax.tree.map(lambda x: x[:, :, None], queries), jax.tree.map(lambda x: x[:, None, :], keys), window
    )


# A path from a root to a leaf is one run of blocks per level of its tree, so this many jumps serve trees four deep.
JUMPS = 4


class Walk(NamedTuple):
    """A route along each line of a block table that jumps over blocks with nothing visible.

    Listing the visible blocks would take space quadratic in length, more than a TPU's scalar memory holds. A walk
    keeps the gap before the first visible block and the widest gaps after it; the blocks of any narrower gaps are
    visited, and `any_visible` tells them apart. Every field has the shape of the table without its last axis.
    """

    steps: jax.Array  # how many blocks are visited
    jump_steps: tuple[jax.Array, ...]  # the step that each jump comes before
    jump_sizes: tuple[jax.Array, ...]  # the blocks that it passes over

    def block(self, step: jax.Array) -> jax.Array:
        """The block visited at `step`."""
        jumps = zip(self.jump_steps, self.jump_sizes, strict=True)
        return step + sum(jnp.where(step >= at, size, 0) for at, size in jumps)


def plan_walk(table: jax.Array) -> Walk:
    """The walk along the last axis of a boolean table."""
    blocks = table.shape[-1]
    block = jnp.arange(blocks, dtype=jnp.int32)
    end = jax.lax.cummax(jnp.where(table, block + 1, 0), axis=table.ndim - 1)  # past the latest visible block
    end_before = jnp.concatenate([jnp.zeros_like(end[..., :1]), end[..., :-1]], axis=-1)
    gap = jnp.where(table, block - end_before, 0)
    is_first = table & (end_before == 0)
    _, landings = jax.lax.top_k(jnp.where(is_first, blocks, gap), min(JUMPS, blocks))  # [..., jumps]
    sizes = jnp.take_along_axis(gap, landings, axis=-1)
    passed = jnp.where(landings[..., None, :] <= landings[..., None], sizes[..., None, :], 0).sum(-1)
    return Walk(end[..., -1] - sizes.sum(-1), jnp.unstack(landings - passed, axis=-1), jnp.unstack(sizes, axis=-1))

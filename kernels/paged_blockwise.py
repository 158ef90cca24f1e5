"""Paged attention in plain JAX, with loops whose lengths follow the tokens in use. It runs on any device.

A tile is a run of one sequence's queries. Tiles come in a few sizes, so that neither a decoded token nor a prompt is
padded much. Those of one size are sorted by position and taken a batch at a time: the tiles of a batch then need about
equally many keys, and share the fixed cost of each operation. In shapes, B is the batch, bq and bk count a tile's
queries and a block's keys, and G = H / KV.
"""

import functools
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp

from . import softmax
from .options import AttentionOptions

Read = Callable[[jax.Array], jax.Array]  # pages [..., n] -> keys and values [..., KV, n * page_size, 2 * D]

_einsum = functools.partial(jnp.einsum, preferred_element_type=jnp.float32)


class _Size(NamedTuple):
    least: int  # a sequence takes the last size for which it has this many queries
    queries: int
    batch: int
    keys: int


_SIZES = (_Size(1, 1, 4, 64), _Size(5, 32, 1, 128))
_JOINED_ROWS = 16  # the most queries of one key head for which keys and values are left joined
_LONE_KEYS = 128  # the block of a step with one token


class Tiles(NamedTuple):
    """The tiles of one size."""

    batches: jax.Array  # [], how many are in use
    sequence: jax.Array  # [batches, B]
    token: jax.Array  # [batches, B, bq], T where there is no query
    position: jax.Array  # [batches, B, bq], -1 where there is no query


class Reads(NamedTuple):
    table: jax.Array  # [S, max_pages]
    tiles: tuple[Tiles, ...]  # in the order of _SIZES


def plan(starts: jax.Array, table: jax.Array, sequence: jax.Array, position: jax.Array) -> Reads:
    """Cuts a step into tiles, given each token's sequence and position."""
    tokens = len(position)
    begin, end = starts[sequence], starts[sequence + 1]
    kind = sum(end - begin >= size.least for size in _SIZES) - 1

    def cut(index: int, size: _Size) -> Tiles:
        queries, batch = min(size.queries, tokens), min(size.batch, tokens)
        leads = (position >= 0) & (kind == index) & ((jnp.arange(tokens) - begin) % queries == 0)
        count = leads.sum()
        first = jnp.pad(jnp.argsort(jnp.where(leads, -position, 1)), (0, -tokens % batch))
        token = first[:, None] + jnp.arange(queries)
        real = (jnp.arange(len(first)) < count)[:, None] & (token < end[first, None])
        fields = sequence[first], jnp.where(real, token, tokens), jnp.where(real, position[token], -1)
        return Tiles(-(-count // batch), *(x.reshape(-1, batch, *x.shape[1:]) for x in fields))

    return Reads(table, tuple(cut(index, size) for index, size in enumerate(_SIZES) if size.least <= tokens))


def attend(
    q: jax.Array,  # [T, H, D]
    read: Read,
    page_size: int,
    kv_heads: int,
    reads: Reads,
    options: AttentionOptions,
    window: jax.Array | None,  # []
    slopes: jax.Array | None,  # [H]
) -> jax.Array:  # [T, H, D]
    def attend_batch(q: jax.Array, sequence: jax.Array, position: jax.Array, keys: int) -> jax.Array:
        """[B, bq, H, D] -> the same, by an online softmax over blocks of about `keys` keys."""
        batch, queries, _, head_dim = q.shape
        pages = min(max((options.block_k or keys) // page_size, 1), reads.table.shape[1])
        stacked = q.swapaxes(1, 2).reshape(batch, kv_heads, -1, head_dim)  # [B, KV, G * bq, D]
        # For a few queries, copying keys and values apart costs more than multiplying by both: the query is zero under
        # the value, and the output under the key is dropped.
        joined = stacked.shape[2] <= _JOINED_ROWS
        if joined:
            stacked = jnp.concatenate([stacked, jnp.zeros_like(stacked)], axis=3)
        last = position.max(1, keepdims=True)
        first_page = 0 if window is None else jnp.maximum(position[:, :1] - window + 1, 0) // page_size

        def key_block(step: jax.Array, state: tuple[jax.Array, ...]) -> tuple[jax.Array, ...]:
            weighted, peak, total = state
            page = first_page + step * pages
            # A tile that has run out of keys reads its last page again, which is still in the processor's cache.
            kv = read(reads.table[sequence[:, None], jnp.minimum(page + jnp.arange(pages), last // page_size)])
            key = jnp.atleast_2d(page * page_size + jnp.arange(pages * page_size))  # [B or 1, bk]
            kv = jnp.where((key <= last)[:, None, :, None], kv, 0)  # a zero weight does not cancel a stale NaN
            k, v = (kv, kv) if joined else jnp.split(kv, 2, axis=3)
            distance = (position[:, :, None] - key[:, None, :])[:, None]  # [B, 1, bq, bk]
            seen = (distance >= 0) if window is None else (distance >= 0) & (distance < window)
            bias = None if slopes is None else -slopes[:, None, None] * distance
            dots = _einsum("bhqd,bhkd->bhqk", stacked, k)
            logits = softmax.logits(dots.reshape(batch, -1, *distance.shape[2:]), options, bias, seen)
            weights, shrink, peak, total = softmax.advance(logits.reshape(dots.shape), peak, total, axis=3)
            return shrink * weighted + _einsum("bhqk,bhkd->bhqd", weights.astype(v.dtype), v), peak, total

        steps = (last // page_size - first_page).max() // pages + 1
        zeros = jnp.zeros((*stacked.shape[:3], 1), jnp.float32)
        start = jnp.zeros(stacked.shape, jnp.float32), zeros + softmax.LOWEST, zeros
        out, _ = softmax.finish(*jax.lax.fori_loop(0, steps, key_block, start))
        return out[..., -head_dim:].astype(q.dtype).reshape(batch, -1, queries, head_dim).swapaxes(1, 2)

    if len(q) == 1:
        (tiles,) = reads.tiles
        return attend_batch(q[None], tiles.sequence[0], tiles.position[0], _LONE_KEYS)[0]

    def add_batch(tiles: Tiles, keys: int, i: jax.Array, out: jax.Array) -> jax.Array:
        token = tiles.token[i]
        return out.at[token].set(attend_batch(q[token], tiles.sequence[i], tiles.position[i], keys), mode="drop")

    out = jnp.zeros_like(q)
    for size, tiles in zip(_SIZES, reads.tiles, strict=False):
        out = jax.lax.fori_loop(0, tiles.batches, functools.partial(add_batch, tiles, size.keys), out)
    return out

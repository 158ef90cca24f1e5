"""Paged attention in plain JAX, with loops whose lengths follow the tokens in use. It runs on any device.

A tile is a run of one sequence's queries. Tiles come in a few sizes, so that neither a decoded token nor a prompt is
padded much. Those of one size are sorted by position and taken a batch at a time: the tiles of a batch then need about
equally many keys, and share the fixed cost of each operation. In shapes, B is the batch, bq and bk count a tile's
queries and a block's keys, and G = H / KV.
"""

import functools
import operator
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp

from . import softmax
from .options import AttentionOptions

Read = Callable[[jax.Array, jax.Array], jax.Array]  # pages and slots [B, n] -> keys and values [B, n, KV, 2 * D]

_einsum = functools.partial(jnp.einsum, preferred_element_type=jnp.float32)
_sum = functools.partial(functools.reduce, operator.add)


class _Size(NamedTuple):
    least: int  # a sequence takes the last size for which it has this many queries
    queries: int
    batch: int
    keys: int


_SIZES = (_Size(1, 1, 4, 64), _Size(5, 32, 1, 128))
_FEW_ROWS = 8  # queries of one key head. Up to here, laying keys out for a matmul costs a CPU more than the arithmetic.
_FEW_KEYS = 32  # the block for a batch of such tiles, which then stays in a core's cache
_RUN = 32  # XLA unrolls a shorter innermost loop, and then does not vectorize it
_TERMS = 8  # keys in a partial sum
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
        stacked = q.swapaxes(1, 2).reshape(batch, kv_heads, -1, head_dim)  # [B, KV, G * bq, D]
        few = options.platform == "cpu" and stacked.shape[2] <= _FEW_ROWS
        keys = options.block_k or (_FEW_KEYS if few and batch > 1 else keys)
        pages = min(max(keys // page_size, 1), reads.table.shape[1])
        written_out = few and pages * page_size in range(_TERMS, _LONE_KEYS + 1, _TERMS)  # others make long programs
        dot, mix = (_written_dot, _written_mix) if written_out else (_dot, _mix)
        last = position.max(1, keepdims=True)
        first_page = 0 if window is None else jnp.maximum(position[:, :1] - window + 1, 0) // page_size

        def key_block(step: jax.Array, state: tuple[jax.Array, ...]) -> tuple[jax.Array, ...]:
            weighted, peak, total = state
            key = jnp.atleast_2d(
                (first_page + step * pages) * page_size + jnp.arange(pages * page_size)
            )  # [B or 1, bk]
            # Past its end a tile reads its last key again, because a zero weight would not cancel a stale NaN.
            place = jnp.minimum(key, jnp.maximum(last, 0))
            kv = read(reads.table[sequence[:, None], place // page_size], place % page_size)
            distance = (position[:, :, None] - key[:, None, :])[:, None]  # [B, 1, bq, bk]
            seen = (distance >= 0) if window is None else (distance >= 0) & (distance < window)
            bias = None if slopes is None else -slopes[:, None, None] * distance
            dots = dot(stacked, kv)
            logits = softmax.logits(dots.reshape(batch, -1, *distance.shape[2:]), options, bias, seen)
            weights, shrink, peak, total = softmax.advance(logits.reshape(dots.shape), peak, total, axis=3)
            return shrink * weighted + mix(weights, kv), peak, total

        steps = (last // page_size - first_page).max() // pages + 1
        zeros = jnp.zeros((*stacked.shape[:3], 1), jnp.float32)
        start = jnp.zeros(stacked.shape, jnp.float32), zeros + softmax.LOWEST, zeros
        out, _ = softmax.finish(*jax.lax.fori_loop(0, steps, key_block, start))
        return out.astype(q.dtype).reshape(batch, -1, queries, head_dim).swapaxes(1, 2)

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


def _dot(q: jax.Array, kv: jax.Array) -> jax.Array:
    """Queries [B, KV, rows, D] times the keys of [B, bk, KV, 2 * D], as [B, KV, rows, bk]."""
    return _einsum("bhqd,bkhd->bhqk", q, kv[..., : q.shape[-1]])


def _mix(weights: jax.Array, kv: jax.Array) -> jax.Array:
    """Weights [B, KV, rows, bk] times the values of [B, bk, KV, 2 * D], as [B, KV, rows, D]."""
    return _einsum("bhqk,bkhd->bhqd", weights.astype(kv.dtype), kv[..., kv.shape[-1] // 2 :])


def _written_dot(q: jax.Array, kv: jax.Array) -> jax.Array:
    """`_dot` on the keys as they lie. The sum is written out, because XLA vectorizes no fused reduction."""
    q, kv, dim = q.astype(jnp.float32), kv.astype(jnp.float32), q.shape[-1]
    run = min(size for size in range(min(dim, _RUN), dim + 1) if dim % size == 0)
    sums = _sum(q[:, None, ..., i : i + run] * kv[:, :, :, None, i : i + run] for i in range(0, dim, run))
    dots = sums.reshape(-1, run) @ jnp.ones(run)  # a sum() would take the fusion over
    return jnp.moveaxis(dots.reshape(sums.shape[:-1]), 1, 3)


def _written_mix(weights: jax.Array, kv: jax.Array) -> jax.Array:
    """`_mix` in the same way."""
    keys, dim = weights.shape[-1], kv.shape[-1] // 2
    apart, run = jax.lax.optimization_barrier, keys // _TERMS
    weights = apart(jnp.moveaxis(weights, 3, 1)[..., None])
    sums = apart(_sum(weights[:, i : i + run] * kv[:, i : i + run, :, None, dim:] for i in range(0, keys, run)))
    return _sum(sums[:, i] for i in range(run))

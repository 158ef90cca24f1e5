"""Flash attention for GPUs (FlashAttention-2, arXiv 2307.08691), with the mask of `mask.py`.

Each program has a route: the blocks that it sees whole, then those that it sees in part. It skips all others, and masks
only the second kind. The backward pass is one kernel for the queries and one for keys and values, so that it needs no
atomic sums and gives the same bits every time.
"""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
import triton
import triton.language as tl

from . import mask as masks
from . import softmax
from .gpu import power_of_two
from .mask import Mask
from .options import AttentionOptions
from .softmax_triton import LOG2_E, advance, finish, scaled, squashed, start
from .triton_call import Launch, call


@dataclasses.dataclass(frozen=True)
class _Constants:
    queries: int  # in a row
    keys: int
    heads: int
    kv_heads: int
    group: int
    dim: int
    width: int  # `dim`, padded to a power of two
    block_q: int
    block_k: int
    q_blocks: int
    k_blocks: int
    scale: float
    cap: float  # 0 for none
    windowed: bool
    alibi: bool
    aligned: bool  # no block overhangs its array


def forward(
    q: jax.Array,  # [B, Tq, H, D]
    k: jax.Array,  # [B, Tk, KV, D]
    v: jax.Array,  # [B, Tk, KV, D]
    mask: Mask,
    slopes: jax.Array | None,  # [H]
    options: AttentionOptions,
) -> tuple[jax.Array, jax.Array]:
    """The output [B, Tq, H, D] and each query's log-sum-exp [B, H, Tq]."""
    lse = jax.ShapeDtypeStruct((len(q), q.shape[2], q.shape[1]), jnp.float32)
    return _launch("flash", _forward, (q, lse), mask, slopes, options, q, k, v)


def backward(
    q: jax.Array,
    k: jax.Array,
    v: jax.Array,
    mask: Mask,
    slopes: jax.Array | None,
    options: AttentionOptions,
    out: jax.Array,
    lse: jax.Array,
    d_out: jax.Array,
) -> tuple[jax.Array, ...]:
    """The cotangents of q, k and v."""
    inputs = (mask, slopes, options, q, k, v, d_out, *softmax.backward_statistics(out, lse, d_out))
    return *_launch("flash_dq", _backward_queries, (q,), *inputs), *_launch(
        "flash_dkv", _backward_keys, (k, v), *inputs
    )


def _launch(
    name: str, kernel: Any, outputs: tuple, mask: Mask, slopes: Any, options: AttentionOptions, *arrays: jax.Array
) -> Any:
    assert options.gpu is not None
    (batch, q_length, heads, dim), (_, k_length, kv_heads, _) = arrays[0].shape, arrays[1].shape
    tile, by_keys = options.gpu.tile(name, dim), kernel is _backward_keys
    block_q = min(options.block_q or tile.m, power_of_two(q_length))
    block_k = min(options.block_k or tile.n, power_of_two(k_length))
    queries, keys = masks.split_into_blocks(mask, block_q, block_k)
    q_bounds, k_bounds = masks.block_bounds(queries, keys)
    pairs = (
        jax.tree.map(lambda x: x[:, :, None], q_bounds),
        jax.tree.map(lambda x: x[:, None, :], k_bounds),
        mask.window,
    )
    kind = jnp.where(masks.all_visible(*pairs), 0, jnp.where(masks.any_visible(*pairs), 1, 2))
    kind = kind.mT if by_keys else kind
    edges = [jnp.sum(kind < each, -1, keepdims=True) for each in range(3)]
    routes = jnp.concatenate([*edges, jnp.argsort(kind)], -1, jnp.int32)

    q_blocks, k_blocks = queries.place.shape[1], keys.place.shape[1]
    constants = _Constants(
        *(q_length, k_length, heads, kv_heads, heads // kv_heads, dim, power_of_two(dim)),
        *(block_q, block_k, q_blocks, k_blocks),
        *(float(options.scale), float(options.soft_cap or 0), mask.window is not None, slopes is not None),
        aligned=not (q_length % block_q or k_length % block_k) and dim == power_of_two(dim),
    )
    grid = (k_blocks, kv_heads, batch) if by_keys else (q_blocks, heads, batch)
    shapes = tuple(jax.ShapeDtypeStruct(each.shape, each.dtype) for each in outputs)
    window = jnp.zeros(1, jnp.int32) if mask.window is None else mask.window[None]
    described = routes, jnp.stack(queries, 1), jnp.stack(keys, 1), window, jnp.zeros(1) if slopes is None else slopes
    return call(options.gpu, Launch(kernel, grid, tile, constants, shapes), *arrays, *described)


@triton.jit
def _block(
    array: tl.tensor, head: tl.tensor, rows: tl.tensor, LENGTH: tl.constexpr, HEADS: tl.constexpr, C: tl.constexpr
) -> Any:
    """Pointers to [rows, width] of this program's [LENGTH, HEADS, dim], and which of them lie inside it."""
    columns = tl.arange(0, C.width)[None, :]
    first = array + (tl.program_id(2).to(tl.int64) * LENGTH * HEADS + head) * C.dim
    return first + (rows[:, None] * (HEADS * C.dim) + columns), (rows[:, None] < LENGTH) & (columns < C.dim)


@triton.jit
def _load(
    array: tl.tensor, head: tl.tensor, rows: tl.tensor, LENGTH: tl.constexpr, HEADS: tl.constexpr, C: tl.constexpr
) -> Any:
    pointers, inside = _block(array, head, rows, LENGTH, HEADS, C)
    if C.aligned:
        return tl.load(pointers)
    else:
        return tl.load(pointers, inside, 0.0)


@triton.jit
def _store(
    array: tl.tensor,
    head: tl.tensor,
    rows: tl.tensor,
    block: tl.tensor,
    LENGTH: tl.constexpr,
    HEADS: tl.constexpr,
    C: tl.constexpr,
) -> Any:
    pointers, inside = _block(array, head, rows, LENGTH, HEADS, C)
    tl.store(pointers, block.to(array.dtype.element_ty), inside)


@triton.jit
def _statistic(array: tl.tensor, head: tl.tensor, i: tl.tensor, C: tl.constexpr) -> Any:
    return array + (tl.program_id(2).to(tl.int64) * C.heads + head) * C.queries + i


@triton.jit
def _logits(
    dots: tl.tensor,
    i: tl.tensor,
    j: tl.tensor,
    head: tl.tensor,
    described: tl.tuple,
    MASKED: tl.constexpr,
    C: tl.constexpr,
) -> Any:
    """The indices of the queries, i, and of the keys, j, broadcast to the shape of `dots`."""
    queries, keys, window, slopes = described
    q_size: tl.constexpr = C.q_blocks * C.block_q
    k_size: tl.constexpr = C.k_blocks * C.block_k
    query, key = queries + tl.program_id(2) * 2 * q_size + i, keys + tl.program_id(2) * 3 * k_size + j
    logits = scaled(dots, C)
    if C.alibi or (MASKED and C.windowed):
        distance = tl.load(query + q_size) - tl.load(key + k_size)
    if C.alibi:
        logits -= tl.load(slopes + head) * LOG2_E * distance
    if MASKED:
        place = tl.load(query)
        seen = (tl.load(key) <= place) & (place < tl.load(key + 2 * k_size))
        if C.windowed:
            seen &= distance < tl.load(window)
        logits = tl.where(seen, logits, -float("inf"))
    return logits


@triton.jit
def _dots_gradient(dots: tl.tensor, weights: tl.tensor, d_weights: tl.tensor, delta: tl.tensor, C: tl.constexpr) -> Any:
    """Without the scale, which is applied once at the end."""
    d_dots = weights * (d_weights - delta)
    if C.cap > 0:
        tanh = squashed(dots, C)
        d_dots *= 1 - tanh * tanh
    return d_dots


@triton.jit
def _forward(
    q: tl.tensor,
    k: tl.tensor,
    v: tl.tensor,
    routes: tl.tensor,
    queries: tl.tensor,
    keys: tl.tensor,
    window: tl.tensor,
    slopes: tl.tensor,
    out: tl.tensor,
    lse: tl.tensor,
    C: tl.constexpr,
) -> None:
    block, head = C.q_blocks - 1 - tl.program_id(0), tl.program_id(1)  # the longest routes start first
    route = routes + (tl.program_id(2) * C.q_blocks + block) * (3 + C.k_blocks)
    i = block * C.block_q + tl.arange(0, C.block_q)
    q_block = _load(q, head, i, C.queries, C.heads, C)
    weighted, peak, total = start(C.block_q, C.width)
    for masked in tl.static_range(2):
        for step in range(tl.load(route + masked), tl.load(route + masked + 1)):
            j = tl.load(route + 3 + step) * C.block_k + tl.arange(0, C.block_k)
            dots = tl.dot(q_block, tl.trans(_load(k, head // C.group, j, C.keys, C.kv_heads, C)))
            logits = _logits(dots, i[:, None], j[None, :], head, (queries, keys, window, slopes), masked, C)
            v_block = _load(v, head // C.group, j, C.keys, C.kv_heads, C)
            weighted, peak, total = advance(logits, v_block, weighted, peak, total)
    result, normalizer = finish(weighted, peak, total)
    _store(out, head, i, result, C.queries, C.heads, C)
    tl.store(_statistic(lse, head, i, C), normalizer, i < C.queries)


@triton.jit
def _backward_queries(
    q: tl.tensor,
    k: tl.tensor,
    v: tl.tensor,
    d_out: tl.tensor,
    lse: tl.tensor,
    delta: tl.tensor,
    routes: tl.tensor,
    queries: tl.tensor,
    keys: tl.tensor,
    window: tl.tensor,
    slopes: tl.tensor,
    dq: tl.tensor,
    C: tl.constexpr,
) -> None:
    block, head = C.q_blocks - 1 - tl.program_id(0), tl.program_id(1)
    route = routes + (tl.program_id(2) * C.q_blocks + block) * (3 + C.k_blocks)
    i = block * C.block_q + tl.arange(0, C.block_q)
    q_block, d_out_block = _load(q, head, i, C.queries, C.heads, C), _load(d_out, head, i, C.queries, C.heads, C)
    normalizer = tl.load(_statistic(lse, head, i, C), i < C.queries, float("inf"))[:, None] * LOG2_E
    mean = tl.load(_statistic(delta, head, i, C), i < C.queries, 0.0)[:, None]
    total = tl.full((C.block_q, C.width), 0, tl.float32)
    for masked in tl.static_range(2):
        for step in range(tl.load(route + masked), tl.load(route + masked + 1)):
            j = tl.load(route + 3 + step) * C.block_k + tl.arange(0, C.block_k)
            k_block = _load(k, head // C.group, j, C.keys, C.kv_heads, C)
            dots = tl.dot(q_block, tl.trans(k_block))
            logits = _logits(dots, i[:, None], j[None, :], head, (queries, keys, window, slopes), masked, C)
            d_weights = tl.dot(d_out_block, tl.trans(_load(v, head // C.group, j, C.keys, C.kv_heads, C)))
            d_dots = _dots_gradient(dots, tl.exp2(logits - normalizer), d_weights, mean, C)
            total = tl.dot(d_dots.to(k_block.dtype), k_block, total)
    _store(dq, head, i, total * C.scale, C.queries, C.heads, C)


@triton.jit
def _backward_keys(
    q: tl.tensor,
    k: tl.tensor,
    v: tl.tensor,
    d_out: tl.tensor,
    lse: tl.tensor,
    delta: tl.tensor,
    routes: tl.tensor,
    queries: tl.tensor,
    keys: tl.tensor,
    window: tl.tensor,
    slopes: tl.tensor,
    dk: tl.tensor,
    dv: tl.tensor,
    C: tl.constexpr,
) -> None:
    """Its tiles are [keys, queries]. It visits each block once for every query head that shares its key head."""
    block, kv_head = tl.program_id(0), tl.program_id(1)
    route = routes + (tl.program_id(2) * C.k_blocks + block) * (3 + C.q_blocks)
    j = block * C.block_k + tl.arange(0, C.block_k)
    k_block, v_block = _load(k, kv_head, j, C.keys, C.kv_heads, C), _load(v, kv_head, j, C.keys, C.kv_heads, C)
    k_total, v_total = tl.full((C.block_k, C.width), 0, tl.float32), tl.full((C.block_k, C.width), 0, tl.float32)
    for masked in tl.static_range(2):
        for step in range(tl.load(route + masked) * C.group, tl.load(route + masked + 1) * C.group):
            head = kv_head * C.group + step % C.group
            i = tl.load(route + 3 + step // C.group) * C.block_q + tl.arange(0, C.block_q)
            q_block, d_out_block = (
                _load(q, head, i, C.queries, C.heads, C),
                _load(d_out, head, i, C.queries, C.heads, C),
            )
            normalizer = tl.load(_statistic(lse, head, i, C), i < C.queries, float("inf"))[None, :] * LOG2_E
            mean = tl.load(_statistic(delta, head, i, C), i < C.queries, 0.0)[None, :]
            dots = tl.dot(k_block, tl.trans(q_block))
            logits = _logits(dots, i[None, :], j[:, None], head, (queries, keys, window, slopes), masked, C)
            weights = tl.exp2(logits - normalizer)
            v_total = tl.dot(weights.to(q_block.dtype), d_out_block, v_total)
            d_dots = _dots_gradient(dots, weights, tl.dot(v_block, tl.trans(d_out_block)), mean, C)
            k_total = tl.dot(d_dots.to(q_block.dtype), q_block, k_total)
    _store(dk, kv_head, j, k_total * C.scale, C.keys, C.kv_heads, C)
    _store(dv, kv_head, j, v_total, C.keys, C.kv_heads, C)

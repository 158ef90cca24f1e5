"""Flash attention for GPUs (FlashAttention-2, arXiv 2307.08691), with the mask of `mask.py`.

Each program has a schedule: the blocks that are fully visible to it, then those that are partly visible. It skips all
others, and masks only the second kind. The backward pass is one kernel for the queries and one for keys and values, so
that it needs no atomic sums and gives the same bits every time.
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
from .softmax_triton import LOG2_E, cap_tanh, finalize, initial_state, online_update, scaled_logits
from .triton_call import call_triton
from .triton_launch import KernelLaunch


@dataclasses.dataclass(frozen=True)
class _FlashConstants:
    """The compile-time constants `C` of the three kernels."""

    q_length: int
    k_length: int
    heads: int
    kv_heads: int
    group: int  # query heads for each key head
    head_dim: int
    padded_dim: int  # `head_dim`, padded to a power of two
    block_q: int
    block_k: int
    q_blocks: int
    k_blocks: int
    scale: float
    soft_cap: float  # 0 for none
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
    """Returns the output [B, Tq, H, D] and each query's log-sum-exp [B, H, Tq]."""
    lse = jax.ShapeDtypeStruct((len(q), q.shape[2], q.shape[1]), jnp.float32)
    return _launch("flash", _flash_forward_kernel, mask, slopes, options, inputs=(q, k, v), outputs=(q, lse))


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
    """Returns the cotangents of q, k and v. `out` and `lse` may cover more keys than `k` holds."""
    lse, delta = softmax.backward_statistics(out, lse, d_out)
    inputs = (q, k, v, d_out, lse, delta)
    (dq,) = _launch("flash_dq", _flash_dq_kernel, mask, slopes, options, inputs=inputs, outputs=(q,))
    dk, dv = _launch("flash_dkv", _flash_dkv_kernel, mask, slopes, options, inputs=inputs, outputs=(k, v))
    return dq, dk, dv


def _launch(
    name: str, kernel: Any, mask: Mask, slopes: Any, options: AttentionOptions, *, inputs: tuple, outputs: tuple
) -> Any:
    """Runs `kernel` with the tile sizes for `name`. `inputs` begin with q and k; `outputs` give shapes and dtypes."""
    assert options.gpu is not None
    batch, q_length, heads, head_dim = inputs[0].shape
    _, k_length, kv_heads, _ = inputs[1].shape
    tile = options.gpu.tile(name, head_dim)
    block_q = min(options.block_q or tile.m, power_of_two(q_length))
    block_k = min(options.block_k or tile.n, power_of_two(k_length))
    queries, keys = masks.split_into_blocks(mask, block_q, block_k)
    keys_outer = kernel is _flash_dkv_kernel  # its programs each own a block of keys, and the others a block of queries
    schedules = _schedules(queries, keys, mask.window, keys_outer)

    constants = _FlashConstants(
        q_length=q_length,
        k_length=k_length,
        heads=heads,
        kv_heads=kv_heads,
        group=heads // kv_heads,
        head_dim=head_dim,
        padded_dim=power_of_two(head_dim),
        block_q=block_q,
        block_k=block_k,
        q_blocks=queries.index_in_row.shape[1],
        k_blocks=keys.index_in_row.shape[1],
        scale=float(options.scale),
        soft_cap=float(options.soft_cap or 0),
        windowed=mask.window is not None,
        alibi=slopes is not None,
        aligned=q_length % block_q == 0 and k_length % block_k == 0 and head_dim == power_of_two(head_dim),
    )
    launch = KernelLaunch(
        kernel=kernel,
        grid=(constants.k_blocks, kv_heads, batch) if keys_outer else (constants.q_blocks, heads, batch),
        tile=tile,
        constants=constants,
        outputs=tuple(jax.ShapeDtypeStruct(output.shape, output.dtype) for output in outputs),
    )
    # A kernel always takes a window and slopes, and reads them only if its constants say so.
    window = jnp.zeros(1, jnp.int32) if mask.window is None else mask.window[None]
    query_fields, key_fields = jnp.stack(queries, 1), jnp.stack(keys, 1)
    slopes = jnp.zeros(1) if slopes is None else slopes
    return call_triton(options.gpu, launch, *inputs, schedules, query_fields, key_fields, window, slopes)


def _schedules(queries: masks.Queries, keys: masks.Keys, window: jax.Array | None, keys_outer: bool) -> jax.Array:
    """Returns each program's schedule, as int32 [B, outer blocks, 3 + inner blocks].

    A schedule is three offsets and then a list of the inner blocks. The fully visible blocks lie between the first two
    offsets in that list, and the partly visible ones between the last two.
    """
    query_bounds, key_bounds = masks.block_bounds(queries, keys)
    query_bounds = jax.tree.map(lambda x: x[:, :, None], query_bounds)
    key_bounds = jax.tree.map(lambda x: x[:, None, :], key_bounds)
    fully_visible = masks.all_visible(query_bounds, key_bounds, window)
    partly_visible = masks.any_visible(query_bounds, key_bounds, window)
    rank = jnp.where(fully_visible, 0, jnp.where(partly_visible, 1, 2))
    if keys_outer:
        rank = rank.mT
    offsets = [jnp.sum(rank < limit, -1, keepdims=True) for limit in range(3)]
    return jnp.concatenate([*offsets, jnp.argsort(rank)], -1, jnp.int32)


@triton.jit
def _block_pointers(
    array: tl.tensor, head: tl.tensor, rows: tl.tensor, LENGTH: tl.constexpr, HEADS: tl.constexpr, C: tl.constexpr
) -> Any:
    """Returns pointers to `rows` of one head of `array` [B, LENGTH, HEADS, head_dim], and which are in bounds.

    Both are [rows, padded_dim]. The program's third index chooses the row of the batch.
    """
    columns = tl.arange(0, C.padded_dim)[None, :]
    first = array + (tl.program_id(2).to(tl.int64) * LENGTH * HEADS + head) * C.head_dim
    return first + (rows[:, None] * (HEADS * C.head_dim) + columns), (rows[:, None] < LENGTH) & (columns < C.head_dim)


@triton.jit
def _load(
    array: tl.tensor, head: tl.tensor, rows: tl.tensor, LENGTH: tl.constexpr, HEADS: tl.constexpr, C: tl.constexpr
) -> Any:
    pointers, in_bounds = _block_pointers(array, head, rows, LENGTH, HEADS, C)
    if C.aligned:
        return tl.load(pointers)
    else:
        return tl.load(pointers, in_bounds, 0.0)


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
    pointers, in_bounds = _block_pointers(array, head, rows, LENGTH, HEADS, C)
    tl.store(pointers, block.to(array.dtype.element_ty), in_bounds)


@triton.jit
def _query_pointers(array: tl.tensor, head: tl.tensor, i: tl.tensor, C: tl.constexpr) -> Any:
    """Returns pointers to the entries of queries `i` in a per-query array [B, H, Tq], such as the log-sum-exp."""
    return array + (tl.program_id(2).to(tl.int64) * C.heads + head) * C.q_length + i


@triton.jit
def _logits(
    dots: tl.tensor,
    i: tl.tensor,
    j: tl.tensor,
    head: tl.tensor,
    mask_arrays: tl.tuple,
    MASKED: tl.constexpr,
    C: tl.constexpr,
) -> Any:
    """Returns a tile's base-2 logits, which are -inf for invisible keys if MASKED.

    `i` and `j` are the indices of the queries and the keys, and broadcast to the shape of `dots`.
    """
    queries, keys, window, slopes = mask_arrays
    q_size: tl.constexpr = C.q_blocks * C.block_q
    k_size: tl.constexpr = C.k_blocks * C.block_k
    # These point to each token's `index_in_row`.
    # Its `position`, and then a key's `reach`, each lie one padded row further on.
    query = queries + tl.program_id(2) * 2 * q_size + i
    key = keys + tl.program_id(2) * 3 * k_size + j
    logits = scaled_logits(dots, C)
    if C.alibi or (MASKED and C.windowed):
        distance = tl.load(query + q_size) - tl.load(key + k_size)
    if C.alibi:
        logits -= tl.load(slopes + head) * LOG2_E * distance
    if MASKED:
        index_in_row = tl.load(query)
        is_visible = (tl.load(key) <= index_in_row) & (index_in_row < tl.load(key + 2 * k_size))
        if C.windowed:
            is_visible &= distance < tl.load(window)
        logits = tl.where(is_visible, logits, -float("inf"))
    return logits


@triton.jit
def _dots_gradient(dots: tl.tensor, weights: tl.tensor, d_weights: tl.tensor, delta: tl.tensor, C: tl.constexpr) -> Any:
    """Returns the cotangent of q·k without the factor `C.scale`, which the kernels apply once at the end."""
    d_dots = weights * (d_weights - delta)
    if C.soft_cap > 0:
        tanh = cap_tanh(dots, C)
        d_dots *= 1 - tanh * tanh
    return d_dots


@triton.jit
def _flash_forward_kernel(
    q: tl.tensor,
    k: tl.tensor,
    v: tl.tensor,
    schedules: tl.tensor,
    queries: tl.tensor,
    keys: tl.tensor,
    window: tl.tensor,
    slopes: tl.tensor,
    out: tl.tensor,
    lse: tl.tensor,
    C: tl.constexpr,
) -> None:
    """Computes the output and the log-sum-exp of one block of queries, for one head."""
    block = C.q_blocks - 1 - tl.program_id(0)  # the longest schedules start first
    head = tl.program_id(1)
    schedule = schedules + (tl.program_id(2) * C.q_blocks + block) * (3 + C.k_blocks)
    i = block * C.block_q + tl.arange(0, C.block_q)
    q_block = _load(q, head, i, C.q_length, C.heads, C)
    accumulator, row_max, row_sum = initial_state(C.block_q, C.padded_dim)
    for masked in tl.static_range(2):
        for step in range(tl.load(schedule + masked), tl.load(schedule + masked + 1)):
            j = tl.load(schedule + 3 + step) * C.block_k + tl.arange(0, C.block_k)
            dots = tl.dot(q_block, tl.trans(_load(k, head // C.group, j, C.k_length, C.kv_heads, C)))
            logits = _logits(dots, i[:, None], j[None, :], head, (queries, keys, window, slopes), masked, C)
            v_block = _load(v, head // C.group, j, C.k_length, C.kv_heads, C)
            accumulator, row_max, row_sum = online_update(logits, v_block, accumulator, row_max, row_sum)
    out_block, lse_block = finalize(accumulator, row_max, row_sum)
    _store(out, head, i, out_block, C.q_length, C.heads, C)
    tl.store(_query_pointers(lse, head, i, C), lse_block, i < C.q_length)


@triton.jit
def _flash_dq_kernel(
    q: tl.tensor,
    k: tl.tensor,
    v: tl.tensor,
    d_out: tl.tensor,
    lse: tl.tensor,
    delta: tl.tensor,
    schedules: tl.tensor,
    queries: tl.tensor,
    keys: tl.tensor,
    window: tl.tensor,
    slopes: tl.tensor,
    dq: tl.tensor,
    C: tl.constexpr,
) -> None:
    """Computes the cotangent of one block of queries, for one head."""
    block = C.q_blocks - 1 - tl.program_id(0)
    head = tl.program_id(1)
    schedule = schedules + (tl.program_id(2) * C.q_blocks + block) * (3 + C.k_blocks)
    i = block * C.block_q + tl.arange(0, C.block_q)
    q_block = _load(q, head, i, C.q_length, C.heads, C)
    d_out_block = _load(d_out, head, i, C.q_length, C.heads, C)
    lse_block = tl.load(_query_pointers(lse, head, i, C), i < C.q_length, float("inf"))[:, None] * LOG2_E
    delta_block = tl.load(_query_pointers(delta, head, i, C), i < C.q_length, 0.0)[:, None]
    dq_sum = tl.full((C.block_q, C.padded_dim), 0, tl.float32)
    for masked in tl.static_range(2):
        for step in range(tl.load(schedule + masked), tl.load(schedule + masked + 1)):
            j = tl.load(schedule + 3 + step) * C.block_k + tl.arange(0, C.block_k)
            k_block = _load(k, head // C.group, j, C.k_length, C.kv_heads, C)
            dots = tl.dot(q_block, tl.trans(k_block))
            logits = _logits(dots, i[:, None], j[None, :], head, (queries, keys, window, slopes), masked, C)
            d_weights = tl.dot(d_out_block, tl.trans(_load(v, head // C.group, j, C.k_length, C.kv_heads, C)))
            d_dots = _dots_gradient(dots, tl.exp2(logits - lse_block), d_weights, delta_block, C)
            dq_sum = tl.dot(d_dots.to(k_block.dtype), k_block, dq_sum)
    _store(dq, head, i, dq_sum * C.scale, C.q_length, C.heads, C)


@triton.jit
def _flash_dkv_kernel(
    q: tl.tensor,
    k: tl.tensor,
    v: tl.tensor,
    d_out: tl.tensor,
    lse: tl.tensor,
    delta: tl.tensor,
    schedules: tl.tensor,
    queries: tl.tensor,
    keys: tl.tensor,
    window: tl.tensor,
    slopes: tl.tensor,
    dk: tl.tensor,
    dv: tl.tensor,
    C: tl.constexpr,
) -> None:
    """Computes the cotangents of one block of keys and values, for one key head.

    Its tiles are [keys, queries]. It visits each block of queries once for every query head that shares its key head.
    """
    block, kv_head = tl.program_id(0), tl.program_id(1)
    schedule = schedules + (tl.program_id(2) * C.k_blocks + block) * (3 + C.q_blocks)
    j = block * C.block_k + tl.arange(0, C.block_k)
    k_block = _load(k, kv_head, j, C.k_length, C.kv_heads, C)
    v_block = _load(v, kv_head, j, C.k_length, C.kv_heads, C)
    dk_sum = tl.full((C.block_k, C.padded_dim), 0, tl.float32)
    dv_sum = tl.full((C.block_k, C.padded_dim), 0, tl.float32)
    for masked in tl.static_range(2):
        for step in range(tl.load(schedule + masked) * C.group, tl.load(schedule + masked + 1) * C.group):
            head = kv_head * C.group + step % C.group
            i = tl.load(schedule + 3 + step // C.group) * C.block_q + tl.arange(0, C.block_q)
            q_block = _load(q, head, i, C.q_length, C.heads, C)
            d_out_block = _load(d_out, head, i, C.q_length, C.heads, C)
            lse_block = tl.load(_query_pointers(lse, head, i, C), i < C.q_length, float("inf"))[None, :] * LOG2_E
            delta_block = tl.load(_query_pointers(delta, head, i, C), i < C.q_length, 0.0)[None, :]
            dots = tl.dot(k_block, tl.trans(q_block))
            logits = _logits(dots, i[None, :], j[:, None], head, (queries, keys, window, slopes), masked, C)
            weights = tl.exp2(logits - lse_block)
            dv_sum = tl.dot(weights.to(q_block.dtype), d_out_block, dv_sum)
            d_dots = _dots_gradient(dots, weights, tl.dot(v_block, tl.trans(d_out_block)), delta_block, C)
            dk_sum = tl.dot(d_dots.to(q_block.dtype), q_block, dk_sum)
    _store(dk, kv_head, j, dk_sum * C.scale, C.k_length, C.kv_heads, C)
    _store(dv, kv_head, j, dv_sum, C.k_length, C.kv_heads, C)

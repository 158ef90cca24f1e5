"""Causal attention over a paged cache of keys and values (arXiv 2309.06180), for a ragged batch of sequences.

The cache is one array, [layers, pages, page_size, KV * 2 * width]. A token is one row, which holds each key head's key
and then its value, both padded from D to `width`. Writing a token is therefore one contiguous update, a page is
contiguous too, and a TPU tiles the last two axes without waste however few key heads a shard has. An int8 or fp8 cache
has the same shape, because each key and value carries its scale within it (see `paged_scaled`).
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

from . import paged_blockwise, paged_scaled, paged_tpu, softmax
from .options import AttentionOptions

HEAD_AXIS = 3  # may be split in whole key heads


class Plan(NamedTuple):
    """What all layers of one step share."""

    page: jax.Array  # [T], where each token is written
    slot: jax.Array  # [T]
    reads: Any  # the kernel's own


def cache_like(
    layers: int, pages: int, page_size: int, kv_heads: int, head_dim: int, dtype: DTypeLike, platform: str
) -> jax.ShapeDtypeStruct:
    """The shape and storage type of the cache, which starts as zeros."""
    dtype = jnp.dtype(dtype)
    width = paged_tpu.stored_width(head_dim) if platform == "tpu" else head_dim
    if dtype in paged_scaled.FORMATS:
        dtype, width = jnp.dtype(jnp.int8), max(width, paged_scaled.FORMATS[dtype].scale_bits)
    elif dtype.itemsize == 1 or not jnp.issubdtype(dtype, jnp.floating):
        raise ValueError(f"a cache holds int8, float8_e4m3fn or a wider float, not {dtype}")
    elif platform == "cpu" and dtype.itemsize < 4:
        # XLA's CPU back end updates an array of narrow floats by converting all of it to float32 and back.
        dtype = jnp.dtype(f"uint{8 * dtype.itemsize}")
    return jax.ShapeDtypeStruct((layers, pages, page_size, kv_heads * 2 * width), dtype)


def plan(
    starts: jax.Array,  # [S + 1]
    lengths: jax.Array,  # [S]
    table: jax.Array,  # [S, max_pages]
    tokens: int,
    page_size: int,
    kernel: str,
    heads: tuple[int, int, AttentionOptions] | None = None,  # for Triton: query heads a key head, their size, options
) -> Plan:
    """Works out once, for all layers, where a step's tokens go and what each reads.

    Sequence s has the queries starts[s]:starts[s + 1], which are its last positions and end at lengths[s] - 1. Unused
    sequences come last, with no queries. Tokens from starts[-1] on are padding and are written to page 0, which no
    sequence may own.
    """
    starts, lengths, table = jnp.asarray(starts), jnp.asarray(lengths), jnp.asarray(table)
    token = jnp.arange(tokens)
    real = token < starts[-1]
    sequence = (token[:, None] >= starts[1:-1]).sum(1)
    position = jnp.where(real, (lengths - starts[1:])[sequence] + token, -1)  # at -1 a query sees no key
    page = jnp.where(real, table[sequence, position // page_size], 0)
    reads: Any
    if kernel == "reference":
        reads = table[sequence], position
    elif kernel == "blockwise":
        reads = paged_blockwise.plan(starts, table, sequence, position)
    elif kernel == "flash":
        reads = paged_tpu.plan(starts, lengths, table)
    elif kernel == "triton" and heads:
        from . import paged_triton  # Triton is optional

        reads = paged_triton.plan(starts, lengths, table, sequence, *heads)
    else:
        raise ValueError(f"there is no paged attention kernel called {kernel!r}")
    return Plan(page, position % page_size, reads)


def attend(
    q: jax.Array,  # [T, H, D]
    k: jax.Array,  # [T, KV, D]
    v: jax.Array,  # [T, KV, D]
    cache: jax.Array,
    layer: jax.Array | int,  # []
    plan: Plan,
    options: AttentionOptions,
    *,
    cache_dtype: DTypeLike,
    window: jax.Array | None = None,  # []
    slopes: jax.Array | None = None,  # [H]
) -> tuple[jax.Array, jax.Array]:
    """Writes k and v into one device's shard of the cache, then attends. Returns [T, H, D] in q's dtype, and the cache.

        the query at position i sees the key at position j   iff   0 <= i - j < window
        logit = cap * tanh(scale * q·k / cap) + slopes[h] * (j - i)

    All writes precede all reads, so a sequence may share a page that another is filling in the same step. Whatever
    lies beyond a sequence's length has no effect, even NaN. Padding gives zeros.
    """
    _, kv_heads, head_dim = k.shape
    if q.shape[1] % kv_heads:
        raise ValueError(f"{q.shape[1]} query heads cannot be shared out among {kv_heads} key heads")
    width = cache.shape[HEAD_AXIS] // (2 * kv_heads)
    slopes = None if slopes is None else jnp.asarray(slopes, jnp.float32)

    scaled = jnp.dtype(cache_dtype) in paged_scaled.FORMATS
    rows = jnp.pad(jnp.stack([k, v], 2), [(0, 0)] * 3 + [(0, width - head_dim)])
    rows = paged_scaled.encode(rows, cache_dtype) if scaled else rows.astype(cache_dtype)
    rows = jax.lax.bitcast_convert_type(rows, cache.dtype).reshape(len(k), -1)
    cache = cache.at[layer, plan.page, plan.slot].set(rows, mode="promise_in_bounds", wrap_negative_indices=False)

    def read(page: jax.Array, slot: jax.Array) -> jax.Array:
        """Each key followed by its value, [..., KV, 2 * D], at places [...]"""
        x = cache.at[layer, page, slot].get(mode="promise_in_bounds", wrap_negative_indices=False).reshape(-1, width)
        x = paged_scaled.decode(x, cache_dtype) if scaled else jax.lax.bitcast_convert_type(x, cache_dtype)
        return x.astype(q.dtype)[:, :head_dim].reshape(*page.shape, kv_heads, 2 * head_dim)

    if options.kernel == "reference":
        pages, position = plan.reads
        return _reference(q, read, cache.shape[2], pages, position, options, window, slopes), cache
    if options.kernel in ("flash", "triton"):
        kernel: Any = paged_tpu
        if options.kernel == "triton":
            from . import paged_triton as kernel
        return kernel.attend(q, cache, cache_dtype, layer, kv_heads, plan.reads, options, window, slopes), cache
    return paged_blockwise.attend(q, read, cache.shape[2], kv_heads, plan.reads, options, window, slopes), cache


def _reference(
    q: jax.Array,  # [T, H, D]
    read: paged_blockwise.Read,
    page_size: int,
    pages: jax.Array,  # [T, max_pages]
    position: jax.Array,  # [T]
    options: AttentionOptions,
    window: jax.Array | None,
    slopes: jax.Array | None,
) -> jax.Array:
    """One query at a time against its whole row of the page table."""

    def one(inputs: tuple[jax.Array, ...]) -> jax.Array:
        query, pages, position = inputs
        key = jnp.arange(len(pages) * page_size)
        k, v = jnp.split(read(pages[key // page_size], key % page_size).astype(jnp.float32).swapaxes(0, 1), 2, axis=-1)
        distance = position - key
        seen = (distance >= 0) if window is None else (distance >= 0) & (distance < window)
        bias = None if slopes is None else -slopes.reshape(len(k), -1, 1) * distance
        dots = jnp.einsum("hgd,hkd->hgk", query.reshape(len(k), -1, query.shape[1]), k)
        weights = jax.nn.softmax(softmax.logits(dots, options, bias, seen), where=seen)
        return jnp.einsum("hgk,hkd->hgd", weights, jnp.where(seen[:, None], v, 0)).reshape(query.shape)

    return jax.lax.map(one, (q, pages, position)).astype(q.dtype)

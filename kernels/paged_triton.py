"""Paged attention for GPUs. `paged.py` describes the cache.

For one key head, a sequence's step is a matrix with a row for each query and each of the G heads that share the key
head. A tile is a run of those rows. A sequence that decodes has one short tile, whose context is split among several
programs so that a few long sequences still fill the GPU (Flash-Decoding, Dao et al. 2023). The others have tall tiles.
"""

import dataclasses
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import triton
import triton.language as tl
from jax.typing import DTypeLike

from . import paged_scaled
from .gpu import power_of_two
from .options import AttentionOptions
from .quant_triton import widen_fp8
from .softmax import LOWEST
from .softmax_triton import LOG2_E, finalize, initial_state, online_update, scaled_logits
from .triton_call import call_triton
from .triton_launch import KernelLaunch

_KERNELS = ("paged_decode", "paged_prefill")  # the names of the short and the tall tiles in `model.tiles`
_ENOUGH_PROGRAMS = 2048  # to fill a GPU several times over


class TritonTiles(NamedTuple):
    """The tiles of one height."""

    # [tiles, 5]. The columns are the tile's sequence, the sequence's first token, that token's position, the sequence's
    # number of rows (0 for an unused tile), and the tile's first row among those.
    descriptors: jax.Array
    row: jax.Array  # [T, G]: the index of each query among the rows of all tiles, or -1 if it is in none


class TritonReads(NamedTuple):
    """This kernel's plan of a step: the page table and the tiles."""

    table: jax.Array  # [S, max_pages]
    tiles: tuple[TritonTiles, ...]  # in the order of _KERNELS


@dataclasses.dataclass(frozen=True)
class _PagedConstants:
    """The kernel's compile-time constants `C`."""

    heads: int
    kv_heads: int
    group: int  # query heads for each key head
    head_dim: int
    padded_dim: int  # `head_dim`, padded to a power of two
    stored_dim: int  # elements of a key in the cache
    pages: int  # in one layer of the cache
    page_size: int
    table_width: int
    rows: int  # in a tile
    block_k: int
    scale_bits: int  # 0 for a cache of plain floats
    fp8: bool
    scale: float
    soft_cap: float  # 0 for none
    windowed: bool
    alibi: bool


def _heights(options: AttentionOptions, group: int, head_dim: int) -> list[int]:
    """Returns the rows of a short tile, which holds at least one token, and of a tall one."""
    assert options.gpu is not None
    decode, prefill = (options.gpu.tile(name, head_dim).m for name in _KERNELS)
    return [max(decode, power_of_two(group)), prefill]


def plan(
    starts: jax.Array,  # [S + 1]
    lengths: jax.Array,  # [S]
    table: jax.Array,  # [S, max_pages]
    sequence: jax.Array,  # [T]
    group: int,
    head_dim: int,
    options: AttentionOptions,
) -> TritonReads:
    """Cuts a step into short and tall tiles, given each token's sequence."""
    tokens = len(sequence)
    short, tall = _heights(options, group, head_dim)
    counts = jnp.diff(starts)
    token = jnp.arange(tokens)
    rows = counts * group

    def cut(selected: jax.Array, height: int, max_tiles: int) -> TritonTiles:
        """Cuts the sequences for which `selected` [S] is true into tiles of `height` rows."""
        tile_counts = jnp.where(selected, -(-rows // height), 0)
        ends = jnp.cumsum(tile_counts)
        tile = jnp.arange(max_tiles)
        owner = (tile[:, None] >= ends[:-1]).sum(1)
        first_row = (tile - (ends - tile_counts)[owner]) * height
        first_token = starts[owner]
        first_position = (lengths - counts)[owner]
        row_count = jnp.where(tile < ends[-1], rows[owner], 0)
        token_row = (ends - tile_counts)[sequence] * height + (token - starts[sequence]) * group
        row = token_row[:, None] + jnp.arange(group)
        return TritonTiles(
            descriptors=jnp.stack([owner, first_token, first_position, row_count, first_row], 1),
            row=jnp.where((selected[sequence] & (token < starts[-1]))[:, None], row, -1),
        )

    tiles = [cut(rows <= short, height=short, max_tiles=len(lengths))]
    max_tall_sequences = min(len(lengths), tokens * group // (short + 1))
    if max_tall_sequences:
        tiles.append(cut(rows > short, height=tall, max_tiles=tokens * group // tall + max_tall_sequences))
    return TritonReads(table, tuple(tiles))


def attend(
    q: jax.Array,  # [T, H, D]
    cache: jax.Array,  # [layers, pages, page_size, KV * 2 * width]
    cache_dtype: DTypeLike,
    layer: jax.Array | int,
    kv_heads: int,
    reads: TritonReads,
    options: AttentionOptions,
    window: jax.Array | None,  # []
    slopes: jax.Array | None,  # [H]
) -> jax.Array:  # [T, H, D]
    """Returns the attention output of every token, from a cache that already holds the step's keys and values."""
    assert options.gpu is not None
    tokens, heads, head_dim = q.shape
    _, pages, page_size, row_size = cache.shape
    group = heads // kv_heads
    cache_format = paged_scaled.FORMATS.get(jnp.dtype(cache_dtype))
    if cache_format is None:
        cache = jax.lax.bitcast_convert_type(cache, cache_dtype)
    scalars = jnp.array([layer, 0 if window is None else window], jnp.int32)

    out = jnp.zeros((kv_heads, tokens, group, head_dim), q.dtype)
    for name, height, tiles in zip(_KERNELS, _heights(options, group, head_dim), reads.tiles, strict=False):
        tile = options.gpu.tile(name, head_dim)
        count = len(tiles.descriptors)
        splits = min(tile.k, max(_ENOUGH_PROGRAMS // (count * kv_heads), 4))  # programs that share a tile's context
        constants = _PagedConstants(
            heads=heads,
            kv_heads=kv_heads,
            group=group,
            head_dim=head_dim,
            padded_dim=power_of_two(head_dim),
            stored_dim=row_size // (2 * kv_heads),
            pages=pages,
            page_size=page_size,
            table_width=reads.table.shape[1],
            rows=height,
            block_k=options.block_k or tile.n,
            scale_bits=cache_format.scale_bits if cache_format else 0,
            fp8=bool(jnp.dtype(cache_dtype) == jnp.float8_e4m3fn),
            scale=float(options.scale),
            soft_cap=float(options.soft_cap or 0),
            windowed=window is not None,
            alibi=slopes is not None,
        )
        shape = (splits, kv_heads, count * height)
        launch = KernelLaunch(
            kernel=_paged_attention_kernel,
            grid=(count, kv_heads, splits),
            tile=tile,
            constants=constants,
            outputs=(jax.ShapeDtypeStruct((*shape, head_dim), jnp.float32), jax.ShapeDtypeStruct(shape, jnp.float32)),
        )
        kernel_slopes = jnp.zeros(1) if slopes is None else slopes
        outputs = call_triton(options.gpu, launch, q, cache, reads.table, tiles.descriptors, scalars, kernel_slopes)
        split_out, split_lse = (output[:, :, tiles.row] for output in outputs)
        merged = jnp.sum(jax.nn.softmax(jnp.maximum(split_lse, LOWEST), 0)[..., None] * split_out, 0)
        out = jnp.where(tiles.row[..., None] >= 0, merged.astype(q.dtype), out)
    return out.swapaxes(0, 1).reshape(q.shape)


@triton.jit
def _load_vectors(pointers: tl.tensor, present: tl.tensor, dtype: tl.constexpr, C: tl.constexpr) -> Any:
    """Loads keys or values as [block_k, padded_dim]. Those of 8 bits are decoded as in `paged_scaled.decode`."""
    columns = tl.arange(0, C.padded_dim)[None, :]
    x = tl.load(pointers[:, None] + columns, present[:, None] & (columns < C.stored_dim), 0)
    if C.scale_bits > 0:
        bits = tl.where(columns < C.scale_bits, (x.to(tl.int32) & 1) << (columns % 32), 0)
        scale = (tl.sum(bits, 1) << (31 - C.scale_bits)).to(tl.float32, bitcast=True)
        x = (widen_fp8(x) if C.fp8 else x.to(tl.float32)) * scale[:, None]
    return x.to(dtype)


@triton.jit
def _paged_attention_kernel(
    q: tl.tensor,
    cache: tl.tensor,
    table: tl.tensor,
    tiles: tl.tensor,
    scalars: tl.tensor,
    slopes: tl.tensor,
    out: tl.tensor,
    lse: tl.tensor,
    C: tl.constexpr,
) -> None:
    """Computes the output and the log-sum-exp of one tile, for one key head and one split of the context."""
    tile = tiles + 5 * tl.program_id(0)  # points to the tile's row of `TritonTiles.descriptors`
    kv_head = tl.program_id(1)
    split = tl.program_id(2)
    row_count = tl.load(tile + 3)
    if row_count == 0:
        return
    first_position = tl.load(tile + 2)
    first_row = tl.load(tile + 4)
    row = tl.minimum(first_row + tl.arange(0, C.rows), row_count - 1)  # spare rows repeat the last
    position = first_position + row // C.group
    head = kv_head * C.group + row % C.group
    columns = tl.arange(0, C.padded_dim)[None, :]
    query = ((tl.load(tile + 1) + row // C.group) * C.heads + head) * C.head_dim
    q_block = tl.load(q + query[:, None] + columns, columns < C.head_dim, 0.0)

    # The tile sees the keys low:high, of which this program takes its share.
    low = first_position * 0
    high = first_position + (tl.minimum(first_row + C.rows, row_count) - 1) // C.group + 1
    if C.windowed:
        window = tl.load(scalars + 1)
        low = tl.maximum(first_position + first_row // C.group - window + 1, 0)
    share = tl.cdiv(tl.cdiv(high - low, C.block_k), tl.num_programs(2)) * C.block_k
    low += split * share
    high = tl.minimum(high, low + share)
    pages = table + tl.load(tile) * C.table_width
    first_page = tl.load(scalars).to(tl.int64) * C.pages  # of this layer

    accumulator, row_max, row_sum = initial_state(C.rows, C.padded_dim)
    for first_key in range(low, high, C.block_k):
        j = first_key + tl.arange(0, C.block_k)
        slot = (first_page + tl.load(pages + j // C.page_size, j < high, 0)) * C.page_size + j % C.page_size
        key = cache + (slot * C.kv_heads + kv_head) * (2 * C.stored_dim)
        logits = scaled_logits(tl.dot(q_block, tl.trans(_load_vectors(key, j < high, q_block.dtype, C))), C)
        distance = position[:, None] - j[None, :]
        is_visible = (distance >= 0) & (j < high)[None, :]
        if C.windowed:
            is_visible &= distance < window
        if C.alibi:
            logits -= tl.load(slopes + head)[:, None] * LOG2_E * distance
        values = _load_vectors(key + C.stored_dim, j < high, q_block.dtype, C)
        logits = tl.where(is_visible, logits, -float("inf"))
        accumulator, row_max, row_sum = online_update(logits, values, accumulator, row_max, row_sum)
    out_block, lse_block = finalize(accumulator, row_max, row_sum)
    out_row = ((split * C.kv_heads + kv_head) * tl.num_programs(0) + tl.program_id(0)) * C.rows + tl.arange(0, C.rows)
    tl.store(out + out_row[:, None] * C.head_dim + columns, out_block, columns < C.head_dim)
    tl.store(lse + out_row, lse_block)

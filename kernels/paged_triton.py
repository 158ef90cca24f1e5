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
from .softmax_triton import LOG2_E, advance, finish, scaled, start
from .triton_call import Launch, call

_KERNELS = ("paged_decode", "paged_prefill")
_ENOUGH_PROGRAMS = 2048  # to fill a GPU several times over


class Tiles(NamedTuple):
    """Those of one height."""

    described: jax.Array  # [tiles, 5]: the sequence; its first token, that token's position and its rows; the first row
    row: jax.Array  # [T, G]: where among the tiles' rows each query is; -1 if it is in none


class Reads(NamedTuple):
    table: jax.Array  # [S, max_pages]
    tiles: tuple[Tiles, ...]  # in the order of _KERNELS


@dataclasses.dataclass(frozen=True)
class _Constants:
    heads: int
    kv_heads: int
    group: int
    dim: int
    width: int  # `dim`, padded to a power of two
    stored: int  # elements of a key in the cache
    pages: int
    page_size: int
    table_width: int
    rows: int
    block_k: int
    scale_bits: int  # 0 for a cache of plain floats
    fp8: bool
    scale: float
    cap: float  # 0 for none
    windowed: bool
    alibi: bool


def _heights(options: AttentionOptions, group: int, head_dim: int) -> list[int]:
    assert options.gpu is not None
    decode, prefill = (options.gpu.tile(name, head_dim).m for name in _KERNELS)
    return [max(decode, power_of_two(group)), prefill]


def plan(
    starts: jax.Array,  # [S + 1]
    lengths: jax.Array,  # [S]
    table: jax.Array,
    sequence: jax.Array,  # [T]
    group: int,
    head_dim: int,
    options: AttentionOptions,
) -> Reads:
    tokens, (short, tall) = len(sequence), _heights(options, group, head_dim)
    counts, token = jnp.diff(starts), jnp.arange(tokens)
    rows = counts * group

    def cut(own: jax.Array, height: int, most: int) -> Tiles:
        each = jnp.where(own, -(-rows // height), 0)
        ends, tile = jnp.cumsum(each), jnp.arange(most)
        owner = (tile[:, None] >= ends[:-1]).sum(1)
        first_row = (tile - (ends - each)[owner]) * height
        fields = owner, starts[owner], (lengths - counts)[owner], jnp.where(tile < ends[-1], rows[owner], 0), first_row
        row = ((ends - each)[sequence] * height + (token - starts[sequence]) * group)[:, None] + jnp.arange(group)
        return Tiles(jnp.stack(fields, 1), jnp.where((own[sequence] & (token < starts[-1]))[:, None], row, -1))

    tiles = [cut(rows <= short, short, len(lengths))]
    if long := min(len(lengths), tokens * group // (short + 1)):  # the most sequences that need tall tiles
        tiles.append(cut(rows > short, tall, tokens * group // tall + long))
    return Reads(table, tuple(tiles))


def attend(
    q: jax.Array,  # [T, H, D]
    cache: jax.Array,
    cache_dtype: DTypeLike,
    layer: jax.Array | int,
    kv_heads: int,
    reads: Reads,
    options: AttentionOptions,
    window: jax.Array | None,  # []
    slopes: jax.Array | None,  # [H]
) -> jax.Array:  # [T, H, D]
    assert options.gpu is not None
    (tokens, heads, dim), (_, pages, page_size, row_size) = q.shape, cache.shape
    group, format = heads // kv_heads, paged_scaled.FORMATS.get(jnp.dtype(cache_dtype))
    cache = cache if format else jax.lax.bitcast_convert_type(cache, cache_dtype)
    scalars = jnp.array([layer, 0 if window is None else window], jnp.int32)
    out = jnp.zeros((kv_heads, tokens, group, dim), q.dtype)
    for name, height, tiles in zip(_KERNELS, _heights(options, group, dim), reads.tiles, strict=False):
        tile, count = options.gpu.tile(name, dim), len(tiles.described)
        parts = min(tile.k, max(_ENOUGH_PROGRAMS // (count * kv_heads), 4))
        constants = _Constants(
            *(heads, kv_heads, group, dim, power_of_two(dim), row_size // (2 * kv_heads)),
            *(pages, page_size, reads.table.shape[1], height, options.block_k or tile.n),
            format.scale_bits if format else 0,
            bool(jnp.dtype(cache_dtype) == jnp.float8_e4m3fn),
            *(float(options.scale), float(options.soft_cap or 0), window is not None, slopes is not None),
        )
        shape = (parts, kv_heads, count * height)
        outputs = jax.ShapeDtypeStruct((*shape, dim), jnp.float32), jax.ShapeDtypeStruct(shape, jnp.float32)
        launch = Launch(_attend, (count, kv_heads, parts), tile, constants, outputs)
        inputs = q, cache, reads.table, tiles.described, scalars, jnp.zeros(1) if slopes is None else slopes
        results, lse = (each[:, :, tiles.row] for each in call(options.gpu, launch, *inputs))
        joined = jnp.sum(jax.nn.softmax(jnp.maximum(lse, LOWEST), 0)[..., None] * results, 0)
        out = jnp.where(tiles.row[..., None] >= 0, joined.astype(q.dtype), out)
    return out.swapaxes(0, 1).reshape(q.shape)


@triton.jit
def _vectors(pointers: tl.tensor, present: tl.tensor, dtype: tl.constexpr, C: tl.constexpr) -> Any:
    """Keys or values, [block_k, width], as `paged_scaled.decode` reads them if they have 8 bits."""
    columns = tl.arange(0, C.width)[None, :]
    x = tl.load(pointers[:, None] + columns, present[:, None] & (columns < C.stored), 0)
    if C.scale_bits > 0:
        bits = tl.where(columns < C.scale_bits, (x.to(tl.int32) & 1) << (columns % 32), 0)
        scale = (tl.sum(bits, 1) << (31 - C.scale_bits)).to(tl.float32, bitcast=True)
        x = (widen_fp8(x) if C.fp8 else x.to(tl.float32)) * scale[:, None]
    return x.to(dtype)


@triton.jit
def _attend(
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
    tile, kv_head, part = tiles + 5 * tl.program_id(0), tl.program_id(1), tl.program_id(2)
    count = tl.load(tile + 3)
    if count == 0:
        return
    first_position, first_row = tl.load(tile + 2), tl.load(tile + 4)
    row = tl.minimum(first_row + tl.arange(0, C.rows), count - 1)  # spare rows repeat the last
    position, head = first_position + row // C.group, kv_head * C.group + row % C.group
    columns = tl.arange(0, C.width)[None, :]
    query = ((tl.load(tile + 1) + row // C.group) * C.heads + head) * C.dim
    q_block = tl.load(q + query[:, None] + columns, columns < C.dim, 0.0)

    low, high = first_position * 0, first_position + (tl.minimum(first_row + C.rows, count) - 1) // C.group + 1
    if C.windowed:
        window = tl.load(scalars + 1)
        low = tl.maximum(first_position + first_row // C.group - window + 1, 0)
    share = tl.cdiv(tl.cdiv(high - low, C.block_k), tl.num_programs(2)) * C.block_k
    low += part * share
    high = tl.minimum(high, low + share)
    pages, first_page = table + tl.load(tile) * C.table_width, tl.load(scalars).to(tl.int64) * C.pages

    weighted, peak, total = start(C.rows, C.width)
    for first_key in range(low, high, C.block_k):
        j = first_key + tl.arange(0, C.block_k)
        slot = (first_page + tl.load(pages + j // C.page_size, j < high, 0)) * C.page_size + j % C.page_size
        key = cache + (slot * C.kv_heads + kv_head) * (2 * C.stored)
        logits = scaled(tl.dot(q_block, tl.trans(_vectors(key, j < high, q_block.dtype, C))), C)
        distance = position[:, None] - j[None, :]
        seen = (distance >= 0) & (j < high)[None, :]
        if C.windowed:
            seen &= distance < window
        if C.alibi:
            logits -= tl.load(slopes + head)[:, None] * LOG2_E * distance
        values = _vectors(key + C.stored, j < high, q_block.dtype, C)
        weighted, peak, total = advance(tl.where(seen, logits, -float("inf")), values, weighted, peak, total)
    result, normalizer = finish(weighted, peak, total)
    place = ((part * C.kv_heads + kv_head) * tl.num_programs(0) + tl.program_id(0)) * C.rows + tl.arange(0, C.rows)
    tl.store(out + place[:, None] * C.dim + columns, result, columns < C.dim)
    tl.store(lse + place, normalizer)

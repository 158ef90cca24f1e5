"""Paged attention for TPUs, in Pallas. `paged.py` describes the cache.

A grid step holds a block of the step's tokens, with all their heads, and walks over the sequences that have a query in
it. It copies each sequence's pages from HBM a block at a time. Before it computes on one block it starts the next copy,
which may be for the next sequence. The page table stays in HBM too, because for long contexts it outgrows scalar
memory. Its rows are fetched one sequence in advance.

Tiles are [rows, keys]. A key head's rows are its G = H / KV query heads, token after token, so the rows of a decoded
token are adjacent and a short tile covers them.
"""

import dataclasses
import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu
from jax.typing import DTypeLike

from ..errors import UserError
from . import paged_scaled, softmax
from .flash_tpu import check_dtype, check_head_dim
from .mask import pad_to_blocks
from .options import AttentionOptions
from .tpu import LANES, MIB, Ref, dot

_SUBLANES = 8
_ROW_ALIGNMENT = 16  # a slice of bfloat16 rows starts at a multiple of this
_VMEM = 48 * MIB


class TpuReads(NamedTuple):
    """This kernel's plan of a step. The kernel finds each block's sequences and pages by itself."""

    starts: jax.Array  # [S + 1]
    lengths: jax.Array  # [S]
    table: jax.Array  # [S, 1, max_pages], in whole lanes so that a row can be copied alone


def stored_width(head_dim: int) -> int:
    """Returns the width to which a key or value is padded, so that either each fills whole lanes or the pair does."""
    return LANES // 2 if head_dim <= LANES // 2 else pl.cdiv(head_dim, LANES) * LANES


def plan(starts: jax.Array, lengths: jax.Array, table: jax.Array) -> TpuReads:
    return TpuReads(starts=starts, lengths=lengths, table=pad_to_blocks(table, axis=1, block=LANES)[:, None])


def attend(
    q: jax.Array,  # [T, H, D]
    cache: jax.Array,  # [layers, pages, page_size, KV * 2 * width]
    cache_dtype: DTypeLike,
    layer: jax.Array | int,
    kv_heads: int,
    reads: TpuReads,
    options: AttentionOptions,
    window: jax.Array | None,  # []
    slopes: jax.Array | None,  # [H]
) -> jax.Array:  # [T, H, D]
    """Returns the attention output of every token, from a cache that already holds the step's keys and values."""
    tokens, heads, head_dim = q.shape
    _, _, page_size, columns = cache.shape
    _check(q, page_size, options)
    group = heads // kv_heads
    width = columns // (2 * kv_heads)
    # A narrow key is not sliced from its value. The query is zero under the value, and the output is cut out below.
    span = 2 * width if width < LANES else width

    # By default a block of queries takes 1 MiB in float32, a tile has at most 512 rows, and a block of pages is 2 MiB.
    block_q = options.block_q or min(MIB // (4 * heads * span), 512 // group)
    block_q = max(min(block_q, tokens + _ROW_ALIGNMENT - 1) // _ROW_ALIGNMENT, 1) * _ROW_ALIGNMENT
    block_k = options.block_k or min(max(2 * MIB // (columns * cache.dtype.itemsize) // LANES, 1), 4) * LANES
    pages = max(block_k // page_size, 1)
    rows = block_q * group
    blocks = pl.cdiv(tokens, block_q)

    stacked = jnp.pad(q, [(0, blocks * block_q - tokens), (0, 0), (0, span - head_dim)])
    stacked = stacked.reshape(-1, kv_heads, group, span).swapaxes(0, 1).reshape(kv_heads, -1, span)
    edges = jnp.arange(blocks)[:, None] * block_q
    scalars = _PagedScalars(
        starts=reads.starts,
        lengths=reads.lengths,
        first=(reads.starts[1:] <= edges).sum(1),
        stop=(reads.starts[:-1] < jnp.minimum(edges + block_q, reads.starts[-1])).sum(1),
        layer=jnp.full(1, layer, jnp.int32),
        window=None if window is None else jnp.full(1, window, jnp.int32),
    )
    row_info = _RowInfo(
        token=jnp.arange(rows)[:, None] // group,
        slope=None if slopes is None else jnp.tile(slopes.reshape(kv_heads, group, 1), (1, block_q, 1)),
    )
    scratch = _PagedScratch(
        table_rows=pltpu.SMEM((2, *reads.table.shape[1:]), jnp.int32),
        table_arrived=pltpu.SemaphoreType.DMA((2,)),
        pages=pltpu.VMEM((2, pages * page_size, columns), cache.dtype),
        pages_arrived=pltpu.SemaphoreType.DMA((2,)),
        accumulator=pltpu.VMEM((kv_heads, rows, span), jnp.float32),
        row_max=pltpu.VMEM((kv_heads, rows, 1), jnp.float32),
        row_sum=pltpu.VMEM((kv_heads, rows, 1), jnp.float32),
    )
    block = pl.BlockSpec((kv_heads, rows, span), lambda i, _: (0, i, 0))
    in_hbm = pl.BlockSpec(memory_space=pl.ANY)
    row_info_specs = jax.tree.map(lambda x: pl.BlockSpec(x.shape, lambda *_: (0,) * x.ndim), row_info)

    def kernel(
        scalars: _PagedScalars, q: Ref, row_info: _RowInfo, table: Ref, cache: Ref, out: Ref, *scratch: Ref
    ) -> None:
        step = _PagedGridStep(
            options=options,
            cache_dtype=cache_dtype,
            block_q=block_q,
            scalars=scalars,
            q=q,
            row_info=row_info,
            table=table,
            cache=cache,
            scratch=_PagedScratch._make(scratch),
        )
        step.run(out)

    out = pl.pallas_call(
        kernel,
        out_shape=jax.ShapeDtypeStruct(stacked.shape, q.dtype),
        grid_spec=pltpu.PrefetchScalarGridSpec(
            num_scalar_prefetch=1,
            grid=(blocks,),
            in_specs=[block, row_info_specs, in_hbm, in_hbm],
            out_specs=block,
            scratch_shapes=list(scratch),
        ),
        compiler_params=pltpu.CompilerParams(dimension_semantics=("parallel",), vmem_limit_bytes=_VMEM),
        interpret=options.interpret,
        name="paged_attention",
    )(scalars, stacked, row_info, reads.table, cache)
    out = out[..., span - width :][..., :head_dim].reshape(kv_heads, -1, group, head_dim)
    return out.swapaxes(0, 1)[:tokens].reshape(q.shape)


def _check(q: jax.Array, page_size: int, options: AttentionOptions) -> None:
    check_head_dim(q.shape[2])
    check_dtype(q.dtype)
    if page_size % _SUBLANES and not options.interpret:
        raise UserError(
            f"The flash kernel needs a page size that is a multiple of {_SUBLANES}, not {page_size}; change "
            "serve.page_size or set model.attention=blockwise."
        )


class _PagedScalars(NamedTuple):
    """The arrays that are prefetched into SMEM."""

    starts: Ref  # [S + 1]
    lengths: Ref  # [S]
    first: Ref  # [blocks]: the sequences first:stop have queries in the block
    stop: Ref  # [blocks]
    layer: Ref  # [1]
    window: Ref | None  # [1]


class _RowInfo(NamedTuple):
    """The token and the ALiBi slope of each row of a block. They are the same in every block."""

    token: Ref  # [rows, 1], counted from the start of the block
    slope: Ref | None  # [KV, rows, 1]


class _PagedScratch(NamedTuple):
    """The double buffers with the semaphores of their copies, and the state of the online softmax."""

    table_rows: Ref  # [2, 1, max_pages]
    table_arrived: Ref
    pages: Ref  # [2, bk, KV * 2 * width]
    pages_arrived: Ref
    accumulator: Ref  # [KV, rows, span]
    row_max: Ref  # [KV, rows, 1]
    row_sum: Ref  # [KV, rows, 1]


class _Segment(NamedTuple):
    """The part of one sequence that a block of queries holds."""

    begin: jax.Array  # its tokens, counted from the start of the block
    end: jax.Array
    offset: jax.Array  # position - token
    first_page: jax.Array  # the entries of the page table that it can see
    stop_page: jax.Array


@dataclasses.dataclass
class _PagedGridStep:
    """One step of the grid, which computes the output of one block of queries."""

    options: AttentionOptions
    cache_dtype: DTypeLike
    block_q: int
    scalars: _PagedScalars
    q: Ref  # [KV, rows, span]
    row_info: _RowInfo
    table: Ref
    cache: Ref
    scratch: _PagedScratch

    def __post_init__(self) -> None:
        block = pl.program_id(0)
        self.origin = block * self.block_q  # the block's first token
        self.first = self.scalars.first[block]
        self.stop = self.scalars.stop[block]
        self.page_size = self.cache.shape[2]
        self.block_pages = self.scratch.pages.shape[1] // self.page_size

    def run(self, out: Ref) -> None:
        """Attends to each of the block's sequences in turn, and writes the result to `out`."""
        *_, accumulator, row_max, row_sum = self.scratch
        accumulator[...] = jnp.zeros_like(accumulator)
        row_max[...] = jnp.full_like(row_max, softmax.LOWEST)
        row_sum[...] = jnp.zeros_like(row_sum)

        @pl.when(self.first < self.stop)
        def _walk() -> None:
            self.table_copy(self.first).start()
            self.prefetch_sequence(self.first, 0)
            jax.lax.fori_loop(self.first, self.stop, self.add_sequence, jnp.int32(0))

        out[...] = softmax.finalize(accumulator[...], row_max[...], row_sum[...])[0].astype(out.dtype)

    def segment(self, sequence: jax.Array) -> _Segment:
        """Returns the part of `sequence` that lies in this block."""
        starts, window = self.scalars.starts, self.scalars.window
        begin = starts[sequence] - self.origin
        end = starts[sequence + 1] - self.origin
        offset = self.scalars.lengths[sequence] - end
        begin = jnp.maximum(begin, 0)
        end = jnp.minimum(end, self.block_q)
        first_key = jnp.int32(0) if window is None else jnp.maximum(begin + offset - window[0] + 1, 0)
        return _Segment(
            begin=begin,
            end=end,
            offset=offset,
            first_page=first_key // self.page_size,
            stop_page=pl.cdiv(end + offset, self.page_size),
        )

    def table_copy(self, sequence: jax.Array) -> Any:
        """Returns the copy of a sequence's row of the page table into SMEM, which is then started or waited for."""
        rows, arrived = self.scratch.table_rows, self.scratch.table_arrived
        return pltpu.make_async_copy(self.table.at[sequence], rows.at[sequence % 2], arrived.at[sequence % 2])

    def prefetch_sequence(self, sequence: jax.Array, buffer: jax.Array | int) -> None:
        """Starts to copy a sequence's first block of pages, and the next sequence's row of the table."""
        self.table_copy(sequence).wait()
        pl.when(sequence + 1 < self.stop)(lambda: self.table_copy(sequence + 1).start())
        segment = self.segment(sequence)
        self.copy_pages(sequence, segment.first_page, segment.stop_page, buffer)

    def copy_pages(
        self, sequence: jax.Array, first: jax.Array, stop: jax.Array, buffer: jax.Array | int, wait: bool = False
    ) -> None:
        """Starts, or waits for, the copies of the block that begins at entry `first` of the sequence's table."""

        @pl.loop(0, jnp.minimum(stop - first, self.block_pages))
        def _(i: jax.Array) -> None:
            # A wait needs only the size of its copy, and by then the table's row may have been replaced.
            page = 0 if wait else self.scratch.table_rows[sequence % 2, 0, first + i]
            slots = pl.ds(pl.multiple_of(i * self.page_size, self.page_size), self.page_size)
            copy = pltpu.make_async_copy(
                self.cache.at[self.scalars.layer[0], page],
                self.scratch.pages.at[buffer, slots],
                self.scratch.pages_arrived.at[buffer],
            )
            if wait:
                copy.wait()
            else:
                copy.start()

    def add_sequence(self, sequence: jax.Array, buffer: jax.Array) -> jax.Array:
        """Attends to a sequence whose first block is being copied to `buffer`. Returns the next sequence's buffer."""
        segment = self.segment(sequence)
        blocks = jnp.maximum(pl.cdiv(segment.stop_page - segment.first_page, self.block_pages), 1)
        rows = self.q.shape[1]
        group = rows // self.block_q
        # A short tile holds one token's rows wherever they start. It is used if the whole segment fits into it.
        short_rows = min((pl.cdiv(group, _ROW_ALIGNMENT) + 1) * _ROW_ALIGNMENT, rows)
        aligned_row = segment.begin * group // _ROW_ALIGNMENT * _ROW_ALIGNMENT
        top_row = pl.multiple_of(jnp.minimum(aligned_row, rows - short_rows), _ROW_ALIGNMENT)

        def add_block(block: jax.Array, buffer: jax.Array) -> jax.Array:
            page = segment.first_page + block * self.block_pages
            is_last = block == blocks - 1
            pl.when(~is_last)(lambda: self.copy_pages(sequence, page + self.block_pages, segment.stop_page, 1 - buffer))
            pl.when(is_last & (sequence + 1 < self.stop))(lambda: self.prefetch_sequence(sequence + 1, 1 - buffer))
            self.copy_pages(sequence, page, segment.stop_page, buffer, wait=True)
            add = functools.partial(self.add_tile, segment, page * self.page_size, buffer)
            if short_rows == rows:
                add(pl.ds(0, rows))
            else:
                fits = segment.end * group <= top_row + short_rows
                jax.lax.cond(fits, lambda: add(pl.ds(top_row, short_rows)), lambda: add(pl.ds(0, rows)))
            return 1 - buffer

        return jax.lax.fori_loop(0, blocks, add_block, buffer)

    def add_tile(self, segment: _Segment, first_key: jax.Array, buffer: jax.Array, rows: Any) -> None:
        """Adds the keys in `buffer` to the online softmax of `rows`, for all heads."""
        pages = self.scratch.pages
        *_, accumulator, row_max, row_sum = self.scratch
        kv_heads, _, span = self.q.shape
        _, keys, columns = pages.shape
        pair = columns // kv_heads  # the columns of one key with its value

        token = self.row_info.token[rows]
        in_segment = (segment.begin <= token) & (token < segment.end)
        distance = jnp.where(in_segment, token + segment.offset, -1) - first_key - _iota((1, keys), 1)
        is_visible = distance >= 0
        if self.scalars.window is not None:
            is_visible &= distance < self.scalars.window[0]
        is_written = first_key + _iota((keys, span), 0) < segment.end + segment.offset

        def load(column: jax.Array, start: int) -> jax.Array:
            """Returns the `span` columns from `column`, among which the wanted key or value begins at `start`."""
            x = pages[buffer, :, pl.ds(pl.multiple_of(column, span), span)]
            if jnp.dtype(self.cache_dtype) in paged_scaled.FORMATS:
                return paged_scaled.decode(x, self.cache_dtype, start)
            return x if x.dtype == self.cache_dtype else jax.lax.bitcast_convert_type(x, self.cache_dtype)

        @pl.loop(0, kv_heads)
        def _add(h: jax.Array) -> None:
            q = self.q[h, rows]
            k = load(column=h * pair, start=0)
            v = load(column=(h + 1) * pair - span, start=span - pair // 2)
            # A zero weight does not cancel a NaN. So stale values are zeroed here, and below this sequence's product is
            # kept out of other sequences' rows.
            v = jnp.where(is_written, v.astype(jnp.float32), 0).astype(q.dtype)
            slope = self.row_info.slope
            bias = None if slope is None else -slope[h, rows] * distance.astype(jnp.float32)
            logits = softmax.logits(dot(q, k.astype(q.dtype), b_axis=1), self.options, bias, is_visible)
            weights, rescale, new_max, new_sum = softmax.online_update(
                logits, row_max[h, rows], row_sum[h, rows], axis=1
            )
            row_max[h, rows] = new_max
            row_sum[h, rows] = new_sum
            rescaled = rescale * accumulator[h, rows]
            accumulator[h, rows] = rescaled + jnp.where(in_segment, dot(weights.astype(q.dtype), v), 0)


_iota = functools.partial(jax.lax.broadcasted_iota, jnp.int32)

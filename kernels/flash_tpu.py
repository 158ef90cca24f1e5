"""Flash attention for TPUs, in Pallas (FlashAttention-2, arXiv 2307.08691).

Three kernels compute the output, dq, and dk with dv. Each keeps one outer block in memory (of queries in the first two,
of keys in the third) and walks over the blocks of the other side that are visible from it. The walk is prefetched into
scalar memory (SMEM) and drives the index maps, so a block that it jumps over costs neither a copy nor arithmetic.

Tiles are [keys, queries], or [bk, bq]. With queries along the lanes, a per-query statistic is one row, in VMEM and in
HBM alike, and the softmax reduces over sublanes. Query-side arrays are therefore laid out [B, H, D, T], which also
spares head sizes such as 80 any padding. A grid step serves several query heads of one key head from one copy of K and
V.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu

from ..errors import UserError
from . import mask as masks
from . import softmax
from .mask import BlockWalk, KeyBounds, Keys, Mask, Queries, QueryBounds
from .options import AttentionOptions
from .tpu import LANES, MIB, Ref, dot

MAX_HEAD_DIM = 256
_DEFAULT_BLOCK = 512
_DEFAULT_VMEM = 16 * MIB  # what every chip gives a kernel by default
_MAX_VMEM = 60 * MIB  # what v5e and later can all give
_QUERY_BLOCK_BYTES = MIB // 2  # the most that the query heads of one step may take, unless there is just one

# The grid is (row, key head, outer block, part of the key head's group of query heads, step of the walk).
_ROW, _KV_HEAD, _OUTER, _PART, _STEP = range(5)


def check_head_dim(head_dim: int) -> None:
    """Raises UserError unless the TPU's attention kernels take heads of this size."""
    if head_dim % 8 or head_dim > MAX_HEAD_DIM:
        raise UserError(
            f"The flash kernel takes head sizes that are multiples of 8 up to {MAX_HEAD_DIM}, and this model's is "
            f"{head_dim}; set model.attention=blockwise."
        )


def check_dtype(dtype: jnp.dtype) -> None:
    """Raises UserError unless the TPU's attention kernels can compute in `dtype`."""
    if dtype not in (jnp.bfloat16, jnp.float32):
        raise UserError(
            f"The flash kernel computes in bfloat16 or float32, not {dtype}; change model.dtype or set "
            "model.attention=blockwise."
        )


def block_sizes(options: AttentionOptions, q_length: int, k_length: int) -> tuple[int, int]:
    """Returns the query and key block sizes, which are multiples of the lanes."""

    def choose(key: str, size: int, length: int) -> int:
        if size < 0 or size % LANES:
            raise UserError(
                f"model.{key} is {size}; the flash kernel needs a positive multiple of {LANES}, or 0 for the default."
            )
        # By default the blocks are equal and as few as possible: 640 tokens are two blocks of 384, not of 512.
        size = size or pl.cdiv(length, pl.cdiv(length, _DEFAULT_BLOCK))
        return pl.cdiv(min(size, length), LANES) * LANES

    return choose("block_q", options.block_q, q_length), choose("block_k", options.block_k, k_length)


def forward(
    q: jax.Array,  # [B, Tq, H, D]
    k: jax.Array,  # [B, Tk, KV, D]
    v: jax.Array,  # [B, Tk, KV, D]
    mask: Mask,
    slopes: jax.Array | None,  # [H]
    options: AttentionOptions,
) -> tuple[jax.Array, jax.Array]:
    """Returns the output [B, Tq, H, D] and each query's log-sum-exp [B, H, Tq]."""
    grid = _FlashGrid(q, k, mask, slopes, options)
    q = grid.to_query_layout(q)
    k, v = grid.to_key_layout(k), grid.to_key_layout(v)
    lse = jax.ShapeDtypeStruct((*q.shape[:2], 1, q.shape[3]), jnp.float32)
    out, lse_rows = grid.run(
        _forward_kernel, "flash_forward", query_side=[q], key_side=[k, v], outputs=[q, lse], accumulators=[q, lse, lse]
    )
    return grid.from_query_layout(out), lse_rows[:, :, 0, : grid.q_length]


def backward(
    q: jax.Array,
    k: jax.Array,
    v: jax.Array,
    mask: Mask,
    slopes: jax.Array | None,
    options: AttentionOptions,
    out: jax.Array,  # [B, Tq, H, D]
    lse: jax.Array,  # [B, H, Tq]
    d_out: jax.Array,  # [B, Tq, H, D]
) -> tuple[jax.Array, jax.Array, jax.Array]:
    """Returns the cotangents of q, k and v. `out` and `lse` may cover more keys than `k` holds."""
    grid = _FlashGrid(q, k, mask, slopes, options)
    lse, delta = softmax.backward_statistics(out, lse, d_out)
    q = grid.to_query_layout(q)
    k, v = grid.to_key_layout(k), grid.to_key_layout(v)
    lse, delta = (masks.pad_to_blocks(x[:, :, None], axis=3, block=grid.block_q) for x in (lse, delta))
    run = functools.partial(grid.run, query_side=[q, grid.to_query_layout(d_out), lse, delta], key_side=[k, v])
    (dq,) = run(_dq_kernel, "flash_dq", outputs=[q], accumulators=[q])
    dk, dv = run(_dkv_kernel, "flash_dkv", outputs=[k, v], accumulators=[k, v], keys_outer=True)
    return grid.from_query_layout(dq), grid.from_key_layout(dk), grid.from_key_layout(dv)


class _FlashScalars(NamedTuple):
    """The tables that are prefetched into SMEM. They are flat, [B * blocks], because SMEM pads a last axis."""

    walk: BlockWalk
    idle_steps: jax.Array  # the grid steps that pass before the walk begins
    query_bounds: QueryBounds
    key_bounds: KeyBounds
    window: jax.Array | None  # [1]
    slopes: jax.Array | None  # [H]


class _TileIndex(NamedTuple):
    """The tile of the score matrix that a grid step works on."""

    q_block: jax.Array
    k_block: jax.Array
    head_block: jax.Array
    is_active: jax.Array  # false during the idle steps


class _FlashGrid:
    """Cuts the arrays of one call into blocks, and runs a kernel over them."""

    def __init__(self, q: jax.Array, k: jax.Array, mask: Mask, slopes: jax.Array | None, options: AttentionOptions):
        self.batch, self.q_length, heads, head_dim = q.shape
        _, self.k_length, self.kv_heads, _ = k.shape
        check_head_dim(head_dim)
        check_dtype(q.dtype)
        self.block_q, self.block_k = block_sizes(options, self.q_length, self.k_length)
        self.q_blocks = pl.cdiv(self.q_length, self.block_q)
        self.k_blocks = pl.cdiv(self.k_length, self.block_k)
        self.window = mask.window
        self.slopes = slopes
        self.options = options
        self.queries, self.keys = masks.split_into_blocks(mask, self.block_q, self.block_k)

        # The query heads that share a key head are divided into equal parts, and a grid step computes one part.
        group = heads // self.kv_heads
        head_bytes = head_dim * self.block_q * q.dtype.itemsize
        max_heads = max(1, _QUERY_BLOCK_BYTES // head_bytes)
        self.step_heads = max(n for n in range(1, max_heads + 1) if group % n == 0)
        self.parts = group // self.step_heads

        # An upper estimate: the float32 tiles alive in the backward pass, then the buffers of both sides.
        key_bytes = max(head_dim, LANES) * self.block_k * 4
        self.vmem_bytes = 8 * 4 * self.block_q * self.block_k + 10 * (self.step_heads * head_bytes + key_bytes)
        if self.vmem_bytes > _MAX_VMEM:
            raise UserError(
                f"Blocks of {self.block_q} queries and {self.block_k} keys need about {self.vmem_bytes // MIB} MiB "
                f"of vector memory, and {_MAX_VMEM // MIB} are available; lower model.block_q or model.block_k."
            )

    def to_query_layout(self, x: jax.Array) -> jax.Array:
        """Rearranges [B, Tq, H, D] into [B, H, D, padded Tq]."""
        return masks.pad_to_blocks(x, 1, self.block_q).transpose(0, 2, 3, 1)

    def from_query_layout(self, x: jax.Array) -> jax.Array:
        return x.transpose(0, 3, 1, 2)[:, : self.q_length]

    def to_key_layout(self, x: jax.Array) -> jax.Array:
        """Rearranges [B, Tk, KV, D] into [B, KV, padded Tk, D]."""
        return masks.pad_to_blocks(x, 1, self.block_k).swapaxes(1, 2)

    def from_key_layout(self, x: jax.Array) -> jax.Array:
        return x.swapaxes(1, 2)[:, : self.k_length]

    def plan(self, keys_outer: bool) -> tuple[_FlashScalars, jax.Array]:
        """Returns a kernel's prefetched tables, and the longest walk's length, which is the grid's last axis."""
        query_bounds, key_bounds = masks.block_bounds(self.queries, self.keys)
        table = masks.block_table(query_bounds, key_bounds, self.window)
        walk = masks.plan_walk(table.swapaxes(1, 2) if keys_outer else table)
        steps = jnp.maximum(walk.steps.max(), 1)
        # A shorter walk idles first, on its first block. Its last step then does real work, which hides the copies
        # that the pipeline starts there for the next outer block.
        scalars = _FlashScalars(
            walk=walk,
            idle_steps=steps - walk.steps,
            query_bounds=query_bounds,
            key_bounds=key_bounds,
            window=self.window,
            slopes=self.slopes,
        )
        return jax.tree.map(jnp.ravel, scalars), steps

    def locate(self, ids: Sequence[jax.Array], scalars: _FlashScalars, keys_outer: bool) -> _TileIndex:
        """Returns the tile that the grid step with the indices `ids` works on."""
        outer = ids[_OUTER]
        line = ids[_ROW] * (self.k_blocks if keys_outer else self.q_blocks) + outer
        step = ids[_STEP] - scalars.idle_steps[line]
        inner = _read(scalars.walk, line).block(jnp.maximum(step, 0))
        q_block, k_block = (inner, outer) if keys_outer else (outer, inner)
        return _TileIndex(
            q_block=q_block, k_block=k_block, head_block=ids[_KV_HEAD] * self.parts + ids[_PART], is_active=step >= 0
        )

    def run(
        self,
        kernel: Callable[..., None],
        name: str,
        query_side: Sequence[jax.Array],  # [B, H, D or 1, Tq]
        key_side: Sequence[jax.Array],  # [B, KV, Tk, D]
        outputs: Sequence[Any],
        accumulators: Sequence[Any],
        keys_outer: bool = False,
    ) -> Sequence[jax.Array]:
        """Calls `kernel(step, *query_side, *key_side, *outputs, *accumulators)` with references to blocks.

        The outer block is one of keys if `keys_outer`, and otherwise one of queries. `outputs` and `accumulators` give
        the shapes of arrays on that side. An accumulator is float32 scratch memory of the size of one block.
        """

        def spec(shape: tuple[int | None, ...], index: Callable[[Any, _TileIndex], tuple[Any, ...]]) -> pl.BlockSpec:
            def index_map(*ids: Any) -> tuple[Any, ...]:
                tile = self.locate(ids, scalars=ids[-1], keys_outer=keys_outer)
                return ids[_ROW], *index(ids, tile)

            return pl.BlockSpec(shape, index_map)

        def query_spec(x: Any) -> pl.BlockSpec:
            shape = (None, self.step_heads, x.shape[2], self.block_q)
            return spec(shape, lambda _, tile: (tile.head_block, 0, tile.q_block))

        def key_spec(x: Any) -> pl.BlockSpec:
            shape = (None, None, self.block_k, x.shape[3])
            return spec(shape, lambda ids, tile: (ids[_KV_HEAD], tile.k_block, 0))

        def scratch(x: Any) -> Any:
            shape = (self.block_k, x.shape[3]) if keys_outer else (self.step_heads, x.shape[2], self.block_q)
            return pltpu.VMEM(shape, jnp.float32)

        def body(scalars: _FlashScalars, query_fields: Ref, key_fields: Ref, *refs: Ref) -> None:
            kernel(_FlashGridStep(self, keys_outer, scalars, query_fields=query_fields, key_fields=key_fields), *refs)

        scalars, steps = self.plan(keys_outer)
        fields = [jnp.stack(side, 1).reshape(self.batch, len(side), -1) for side in (self.queries, self.keys)]
        field_specs = [
            spec((None, len(self.queries), self.block_q), lambda _, tile: (0, tile.q_block)),
            spec((None, len(self.keys), self.block_k), lambda _, tile: (0, tile.k_block)),
        ]
        return pl.pallas_call(
            body,
            out_shape=[jax.ShapeDtypeStruct(x.shape, x.dtype) for x in outputs],
            grid_spec=pltpu.PrefetchScalarGridSpec(
                num_scalar_prefetch=1,
                grid=(self.batch, self.kv_heads, self.k_blocks if keys_outer else self.q_blocks, self.parts, steps),
                in_specs=[*field_specs, *map(query_spec, query_side), *map(key_spec, key_side)],
                out_specs=[*map(key_spec if keys_outer else query_spec, outputs)],
                scratch_shapes=[*map(scratch, accumulators)],
            ),
            compiler_params=pltpu.CompilerParams(
                dimension_semantics=("parallel", "parallel", "parallel", "arbitrary", "arbitrary"),
                vmem_limit_bytes=max(self.vmem_bytes, _DEFAULT_VMEM),
            ),
            interpret=self.options.interpret,
            name=name,
        )(scalars, *fields, *query_side, *key_side)


def _read(tables: Any, index: jax.Array | int) -> Any:
    """Returns the entry at `index` of each table in a pytree of SMEM tables."""
    return jax.tree.map(lambda table: table[index], tables)


_ToLogits = Callable[[jax.Array], jax.Array]  # q·k -> masked logits, both [bk, bq]


class _FlashGridStep:
    """Gives a kernel the mask of its grid step, and says whether the step is the first or last of its outer block."""

    def __init__(self, grid: _FlashGrid, keys_outer: bool, scalars: _FlashScalars, query_fields: Ref, key_fields: Ref):
        self.grid = grid
        self.options = grid.options
        self.scalars = scalars
        self.query_fields = query_fields  # [2, bq]: the fields of `Queries`
        self.key_fields = key_fields  # [3, bk]: the fields of `Keys`
        ids = [pl.program_id(axis) for axis in range(_STEP + 1)]
        self.row = ids[_ROW]
        self.tile = grid.locate(ids, scalars, keys_outer)
        # The first and last steps that add to the outer block's sums. A key's sums run over its whole group of heads.
        self.is_first = ids[_STEP] == 0
        self.is_last = ids[_STEP] == pl.num_programs(_STEP) - 1
        if keys_outer:
            self.is_first &= ids[_PART] == 0
            self.is_last &= ids[_PART] == grid.parts - 1

    def for_each_head(self, body: Callable[[jax.Array, _ToLogits], None]) -> None:
        """Calls `body(head, to_logits)` for the step's query heads, unless the tile has nothing visible."""
        grid, scalars = self.grid, self.scalars
        window = _read(scalars.window, 0)
        query_bounds = _read(scalars.query_bounds, self.row * grid.q_blocks + self.tile.q_block)
        key_bounds = _read(scalars.key_bounds, self.row * grid.k_blocks + self.tile.k_block)
        needed = self.tile.is_active & masks.any_visible(query_bounds, key_bounds, window)
        fully_visible = masks.all_visible(query_bounds, key_bounds, window)

        def compute_tile(masked: bool) -> None:
            rows, columns = self.query_fields[...], self.key_fields[...].T
            queries = Queries._make(jnp.split(rows, len(rows), axis=0))  # [1, bq]
            keys = Keys._make(jnp.split(columns, columns.shape[1], axis=1))  # [bk, 1]
            is_visible = masks.visible(queries, keys, window) if masked else None

            @pl.loop(0, grid.step_heads)
            def _(head: jax.Array) -> None:
                bias = None
                if scalars.slopes is not None:
                    slope = scalars.slopes[self.tile.head_block * grid.step_heads + head]
                    bias = slope * (keys.position - queries.position).astype(jnp.float32)
                body(head, lambda dots: softmax.logits(dots, self.options, bias, is_visible))

        pl.when(needed & fully_visible)(functools.partial(compute_tile, masked=False))
        pl.when(needed & ~fully_visible)(functools.partial(compute_tile, masked=True))


def _forward_kernel(
    step: _FlashGridStep, q: Ref, k: Ref, v: Ref, out: Ref, lse: Ref, accumulator: Ref, row_max: Ref, row_sum: Ref
) -> None:
    """Computes the output and the log-sum-exp of a block of queries, by an online softmax over its walk."""

    @pl.when(step.is_first)
    def _start() -> None:
        accumulator[...] = jnp.zeros_like(accumulator)
        row_max[...] = jnp.full_like(row_max, softmax.LOWEST)
        row_sum[...] = jnp.zeros_like(row_sum)

    @step.for_each_head
    def _add(head: jax.Array, to_logits: _ToLogits) -> None:
        logits = to_logits(dot(k[...], q[head]))
        weights, rescale, row_max[head], row_sum[head] = softmax.online_update(
            logits, row_max[head], row_sum[head], axis=0
        )
        accumulator[head] = rescale * accumulator[head] + dot(v[...], weights.astype(v.dtype), a_axis=0)

    @pl.when(step.is_last)
    def _finish() -> None:
        normalised, lse[...] = softmax.finalize(accumulator[...], row_max[...], row_sum[...])
        out[...] = normalised.astype(out.dtype)


def _tile_gradient(
    step: _FlashGridStep, head: jax.Array, to_logits: _ToLogits, inputs: Sequence[Ref]
) -> tuple[jax.Array, jax.Array]:
    """Returns a tile's softmax weights and the cotangent of its dot products, both [bk, bq] in the inputs' dtype."""
    q, d_out, lse, delta, k, v = inputs
    dots = dot(k[...], q[head])
    weights = jnp.exp(to_logits(dots) - lse[head])
    d_dots = softmax.dots_gradient(dots, weights, dot(v[...], d_out[head]), delta[head], step.options)
    return weights.astype(q.dtype), d_dots.astype(q.dtype)


def _dq_kernel(step: _FlashGridStep, *refs: Ref) -> None:
    """Computes the cotangent of a block of queries. `refs` are q, d_out, lse, delta, k, v, dq and its accumulator."""
    *inputs, dq, dq_sum = refs
    *_, k, _v = inputs

    @pl.when(step.is_first)
    def _start() -> None:
        dq_sum[...] = jnp.zeros_like(dq_sum)

    @step.for_each_head
    def _add(head: jax.Array, to_logits: _ToLogits) -> None:
        _, d_dots = _tile_gradient(step, head, to_logits, inputs)
        dq_sum[head] += dot(k[...], d_dots, a_axis=0)

    @pl.when(step.is_last)
    def _finish() -> None:
        dq[...] = dq_sum[...].astype(dq.dtype)


def _dkv_kernel(step: _FlashGridStep, *refs: Ref) -> None:
    """Computes the cotangents of a block of keys and values. Its inputs are those of `_dq_kernel`."""
    *inputs, dk, dv, dk_sum, dv_sum = refs
    q, d_out, *_ = inputs

    @pl.when(step.is_first)
    def _start() -> None:
        dk_sum[...] = jnp.zeros_like(dk_sum)
        dv_sum[...] = jnp.zeros_like(dv_sum)

    @step.for_each_head
    def _add(head: jax.Array, to_logits: _ToLogits) -> None:
        weights, d_dots = _tile_gradient(step, head, to_logits, inputs)
        dk_sum[...] += dot(d_dots, q[head], b_axis=1)
        dv_sum[...] += dot(weights, d_out[head], b_axis=1)

    @pl.when(step.is_last)
    def _finish() -> None:
        dk[...] = dk_sum[...].astype(dk.dtype)
        dv[...] = dv_sum[...].astype(dv.dtype)

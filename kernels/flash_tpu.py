"""Flash attention for TPUs, in Pallas (FlashAttention-2, arXiv 2307.08691).

Three kernels compute the output, dq, and dk with dv. Each holds one block (of queries in the first two, of keys in the
third) and walks over the blocks of the other side that it may see. The walk is prefetched into scalar memory and
drives the index maps, so a block that it jumps over costs neither a copy nor arithmetic.

Tiles are [keys, queries]. With queries along the lanes, a per-query statistic is one row, in VMEM and in HBM alike,
and the softmax reduces over sublanes. Query-side arrays are therefore laid out [B, H, D, T], which also spares head
sizes such as 80 any padding. A grid step serves several query heads of one key head from one copy of K and V.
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
from .mask import KeyBounds, Keys, Mask, Queries, QueryBounds, Walk
from .options import AttentionOptions

Ref = Any  # a Pallas reference to VMEM or SMEM

LANES = 128
MAX_HEAD_DIM = 256
_DEFAULT_BLOCK = 512
_MIB = 2**20
_DEFAULT_VMEM = 16 * _MIB  # what every chip gives a kernel unasked
_MAX_VMEM = 60 * _MIB  # what v5e and later can all give
_QUERY_BLOCK_BYTES = _MIB // 2  # the most that the query heads of one step may take, unless there is just one

# The grid is (row, key head, held block, part of the key head's group of query heads, step of the walk).
_ROW, _KV_HEAD, _HELD, _PART, _STEP = range(5)


def check_head_dim(head_dim: int) -> None:
    if head_dim % 8 or head_dim > MAX_HEAD_DIM:
        raise UserError(
            f"The flash kernel takes head sizes that are multiples of 8 up to {MAX_HEAD_DIM}, and this model's is "
            f"{head_dim}; set model.attention=blockwise."
        )


def block_sizes(options: AttentionOptions, q_length: int, k_length: int) -> tuple[int, int]:
    """The query and key block sizes."""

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
    """The output [B, Tq, H, D] and each query's log-sum-exp [B, H, Tq]."""
    grid = _Grid(q, k, mask, slopes, options)
    q, k, v = grid.to_query_layout(q), grid.to_key_layout(k), grid.to_key_layout(v)
    lse = jax.ShapeDtypeStruct((*q.shape[:2], 1, q.shape[3]), jnp.float32)
    out, lse_rows = grid.run(_forward_kernel, "flash_forward", [q], [k, v], [q, lse], sums=[q, lse, lse])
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
    """The cotangents of q, k and v. `out` and `lse` may cover more keys than `k` holds."""
    grid = _Grid(q, k, mask, slopes, options)
    lse, delta = softmax.backward_statistics(out, lse, d_out)
    q, k, v = grid.to_query_layout(q), grid.to_key_layout(k), grid.to_key_layout(v)
    rows = [masks.pad_to_blocks(x[:, :, None], 3, grid.block_q) for x in (lse, delta)]
    query_side = [q, grid.to_query_layout(d_out), *rows]
    (dq,) = grid.run(_dq_kernel, "flash_dq", query_side, [k, v], [q], sums=[q])
    dk, dv = grid.run(_dkv_kernel, "flash_dkv", query_side, [k, v], [k, v], sums=[k, v], hold_keys=True)
    return grid.from_query_layout(dq), grid.from_key_layout(dk), grid.from_key_layout(dv)


class _Scalars(NamedTuple):
    """What is prefetched into SMEM. The tables are flat, [B * blocks], because SMEM pads an array's last axis."""

    walk: Walk
    idle_steps: jax.Array
    query_bounds: QueryBounds
    key_bounds: KeyBounds
    window: jax.Array | None  # [1]
    slopes: jax.Array | None  # [H]


class _Place(NamedTuple):
    """Where a grid step is in the score matrix."""

    q_block: jax.Array
    k_block: jax.Array
    head_block: jax.Array
    walking: jax.Array  # false during the idle steps


class _Grid:
    """How one call is cut into blocks, and how a kernel is run over them."""

    def __init__(self, q: jax.Array, k: jax.Array, mask: Mask, slopes: jax.Array | None, options: AttentionOptions):
        self.batch, self.q_length, heads, head_dim = q.shape
        _, self.k_length, self.kv_heads, _ = k.shape
        check_head_dim(head_dim)
        if q.dtype not in (jnp.bfloat16, jnp.float32):
            raise UserError(
                f"The flash kernel computes in bfloat16 or float32, not {q.dtype}; change model.dtype or set "
                "model.attention=blockwise."
            )
        self.block_q, self.block_k = block_sizes(options, self.q_length, self.k_length)
        self.q_blocks, self.k_blocks = pl.cdiv(self.q_length, self.block_q), pl.cdiv(self.k_length, self.block_k)
        self.window, self.slopes, self.options = mask.window, slopes, options
        self.queries, self.keys = masks.split_into_blocks(mask, self.block_q, self.block_k)

        group = heads // self.kv_heads
        head_bytes = head_dim * self.block_q * q.dtype.itemsize
        most = max(1, _QUERY_BLOCK_BYTES // head_bytes)
        self.step_heads = max(n for n in range(1, most + 1) if group % n == 0)
        self.parts = group // self.step_heads

        # An upper estimate: the float32 tiles alive in the backward pass, then the buffers of both sides.
        key_bytes = max(head_dim, LANES) * self.block_k * 4
        self.vmem_bytes = 8 * 4 * self.block_q * self.block_k + 10 * (self.step_heads * head_bytes + key_bytes)
        if self.vmem_bytes > _MAX_VMEM:
            raise UserError(
                f"Blocks of {self.block_q} queries and {self.block_k} keys need about {self.vmem_bytes // _MIB} MiB "
                f"of vector memory, and {_MAX_VMEM // _MIB} are available; lower model.block_q or model.block_k."
            )

    def to_query_layout(self, x: jax.Array) -> jax.Array:
        """[B, Tq, H, D] -> [B, H, D, padded Tq]"""
        return masks.pad_to_blocks(x, 1, self.block_q).transpose(0, 2, 3, 1)

    def from_query_layout(self, x: jax.Array) -> jax.Array:
        return x.transpose(0, 3, 1, 2)[:, : self.q_length]

    def to_key_layout(self, x: jax.Array) -> jax.Array:
        """[B, Tk, KV, D] -> [B, KV, padded Tk, D]"""
        return masks.pad_to_blocks(x, 1, self.block_k).swapaxes(1, 2)

    def from_key_layout(self, x: jax.Array) -> jax.Array:
        return x.swapaxes(1, 2)[:, : self.k_length]

    def plan(self, hold_keys: bool) -> tuple[_Scalars, jax.Array]:
        """The scalars of a kernel, and the length of the longest walk, which is the size of the grid's last axis."""
        bounds = masks.block_bounds(self.queries, self.keys)
        table = masks.block_table(*bounds, self.window)
        walk = masks.plan_walk(table.swapaxes(1, 2) if hold_keys else table)
        steps = jnp.maximum(walk.steps.max(), 1)
        # A shorter walk idles first, on its first block. Its last step then does real work, which hides the copies
        # that the pipeline starts there for the next held block.
        scalars = _Scalars(walk, steps - walk.steps, *bounds, self.window, self.slopes)
        return jax.tree.map(jnp.ravel, scalars), steps

    def locate(self, ids: Sequence[jax.Array], scalars: _Scalars, hold_keys: bool) -> _Place:
        held = ids[_HELD]
        line = ids[_ROW] * (self.k_blocks if hold_keys else self.q_blocks) + held
        step = ids[_STEP] - scalars.idle_steps[line]
        visited = _read(scalars.walk, line).block(jnp.maximum(step, 0))
        q_block, k_block = (visited, held) if hold_keys else (held, visited)
        return _Place(q_block, k_block, ids[_KV_HEAD] * self.parts + ids[_PART], step >= 0)

    def run(
        self,
        kernel: Callable[..., None],
        name: str,
        query_side: Sequence[jax.Array],  # [B, H, D or 1, Tq]
        key_side: Sequence[jax.Array],  # [B, KV, Tk, D]
        outputs: Sequence[Any],
        sums: Sequence[Any],
        hold_keys: bool = False,
    ) -> Sequence[jax.Array]:
        """Calls `kernel(step, *query_side, *key_side, *outputs, *sums)` with references to blocks.

        `outputs` and `sums` are examples of arrays on the held side; a sum is float32 scratch the size of one block.
        """

        def spec(shape: tuple[int | None, ...], index: Callable[[Any, _Place], tuple[Any, ...]]) -> pl.BlockSpec:
            return pl.BlockSpec(shape, lambda *ids: (ids[_ROW], *index(ids, self.locate(ids, ids[-1], hold_keys))))

        def query_spec(x: Any) -> pl.BlockSpec:
            return spec((None, self.step_heads, x.shape[2], self.block_q), lambda _, at: (at.head_block, 0, at.q_block))

        def key_spec(x: Any) -> pl.BlockSpec:
            return spec((None, None, self.block_k, x.shape[3]), lambda ids, at: (ids[_KV_HEAD], at.k_block, 0))

        def scratch(x: Any) -> Any:
            shape = (self.block_k, x.shape[3]) if hold_keys else (self.step_heads, x.shape[2], self.block_q)
            return pltpu.VMEM(shape, jnp.float32)

        def body(scalars: _Scalars, query_fields: Ref, key_fields: Ref, *refs: Ref) -> None:
            kernel(_Step(self, hold_keys, scalars, query_fields, key_fields), *refs)

        scalars, steps = self.plan(hold_keys)
        fields = [jnp.stack(side, 1).reshape(self.batch, len(side), -1) for side in (self.queries, self.keys)]
        field_specs = [
            spec((None, len(self.queries), self.block_q), lambda _, at: (0, at.q_block)),
            spec((None, len(self.keys), self.block_k), lambda _, at: (0, at.k_block)),
        ]
        return pl.pallas_call(
            body,
            out_shape=[jax.ShapeDtypeStruct(x.shape, x.dtype) for x in outputs],
            grid_spec=pltpu.PrefetchScalarGridSpec(
                num_scalar_prefetch=1,
                grid=(self.batch, self.kv_heads, self.k_blocks if hold_keys else self.q_blocks, self.parts, steps),
                in_specs=[*field_specs, *map(query_spec, query_side), *map(key_spec, key_side)],
                out_specs=[*map(key_spec if hold_keys else query_spec, outputs)],
                scratch_shapes=[*map(scratch, sums)],
            ),
            compiler_params=pltpu.CompilerParams(
                dimension_semantics=("parallel", "parallel", "parallel", "arbitrary", "arbitrary"),
                vmem_limit_bytes=max(self.vmem_bytes, _DEFAULT_VMEM),
            ),
            interpret=self.options.interpret,
            name=name,
        )(scalars, *fields, *query_side, *key_side)


def _read(tables: Any, index: jax.Array | int) -> Any:
    """One entry from each of a pytree of SMEM tables."""
    return jax.tree.map(lambda table: table[index], tables)


_ToLogits = Callable[[jax.Array], jax.Array]  # q·k -> masked logits, both [bk, bq]


class _Step:
    """One grid step, as a kernel sees it."""

    def __init__(self, grid: _Grid, hold_keys: bool, scalars: _Scalars, query_fields: Ref, key_fields: Ref):
        self.grid, self.options, self.scalars = grid, grid.options, scalars
        self.query_fields, self.key_fields = query_fields, key_fields  # [2, bq], [3, bk]
        ids = [pl.program_id(axis) for axis in range(_STEP + 1)]
        self.row, self.at = ids[_ROW], grid.locate(ids, scalars, hold_keys)
        # The first and last steps that add to the held block's sums. A key's sums run over its whole group of heads.
        self.is_first, self.is_last = ids[_STEP] == 0, ids[_STEP] == pl.num_programs(_STEP) - 1
        if hold_keys:
            self.is_first &= ids[_PART] == 0
            self.is_last &= ids[_PART] == grid.parts - 1

    def for_each_head(self, body: Callable[[jax.Array, _ToLogits], None]) -> None:
        """Calls `body(head, to_logits)` for the step's query heads, unless the tile has nothing visible."""
        grid, scalars = self.grid, self.scalars
        window = _read(scalars.window, 0)
        query_bounds = _read(scalars.query_bounds, self.row * grid.q_blocks + self.at.q_block)
        key_bounds = _read(scalars.key_bounds, self.row * grid.k_blocks + self.at.k_block)
        needed = self.at.walking & masks.any_visible(query_bounds, key_bounds, window)
        whole = masks.all_visible(query_bounds, key_bounds, window)

        def tile(masked: bool) -> None:
            rows, columns = self.query_fields[...], self.key_fields[...].T
            queries = Queries(*jnp.split(rows, len(rows), axis=0))  # [1, bq]
            keys = Keys(*jnp.split(columns, columns.shape[1], axis=1))  # [bk, 1]
            seen = masks.visible(queries, keys, window) if masked else None

            @pl.loop(0, grid.step_heads)
            def _(head: jax.Array) -> None:
                bias = None
                if scalars.slopes is not None:
                    slope = scalars.slopes[self.at.head_block * grid.step_heads + head]
                    bias = slope * (keys.position - queries.position).astype(jnp.float32)
                body(head, lambda dots: softmax.logits(dots, self.options, bias, seen))

        pl.when(needed & whole)(functools.partial(tile, masked=False))
        pl.when(needed & ~whole)(functools.partial(tile, masked=True))


def _dot(a: jax.Array, b: jax.Array, a_axis: int = 1, b_axis: int = 0) -> jax.Array:
    """The float32 product of two matrices along the given axes, with `a` and `b` of one dtype."""
    # A user's default precision holds for float32 only: Mosaic refuses a higher one for bfloat16.
    precision = None if a.dtype == jnp.float32 else jax.lax.Precision.DEFAULT
    return jax.lax.dot_general(a, b, (((a_axis,), (b_axis,)), ((), ())), precision, preferred_element_type=jnp.float32)


def _forward_kernel(step: _Step, q: Ref, k: Ref, v: Ref, out: Ref, lse: Ref, *sums: Ref) -> None:
    weighted, peak, total = sums

    @pl.when(step.is_first)
    def _start() -> None:
        weighted[...] = jnp.zeros_like(weighted)
        peak[...] = jnp.full_like(peak, softmax.LOWEST)
        total[...] = jnp.zeros_like(total)

    @step.for_each_head
    def _add(h: jax.Array, to_logits: _ToLogits) -> None:
        logits = to_logits(_dot(k[...], q[h]))
        weights, shrink, peak[h], total[h] = softmax.advance(logits, peak[h], total[h], axis=0)
        weighted[h] = shrink * weighted[h] + _dot(v[...], weights.astype(v.dtype), a_axis=0)

    @pl.when(step.is_last)
    def _finish() -> None:
        normalised, lse[...] = softmax.finish(weighted[...], peak[...], total[...])
        out[...] = normalised.astype(out.dtype)


def _tile_gradient(
    step: _Step, h: jax.Array, to_logits: _ToLogits, inputs: Sequence[Ref]
) -> tuple[jax.Array, jax.Array]:
    """A tile's softmax weights and the cotangent of its dot products, both [bk, bq] and in the inputs' dtype."""
    q, d_out, lse, delta, k, v = inputs
    dots = _dot(k[...], q[h])
    weights = jnp.exp(to_logits(dots) - lse[h])
    d_dots = softmax.dots_gradient(dots, weights, _dot(v[...], d_out[h]), delta[h], step.options)
    return weights.astype(q.dtype), d_dots.astype(q.dtype)


def _dq_kernel(step: _Step, *refs: Ref) -> None:
    *inputs, dq, dq_sum = refs
    *_, k, _v = inputs

    @pl.when(step.is_first)
    def _start() -> None:
        dq_sum[...] = jnp.zeros_like(dq_sum)

    @step.for_each_head
    def _add(h: jax.Array, to_logits: _ToLogits) -> None:
        _, d_dots = _tile_gradient(step, h, to_logits, inputs)
        dq_sum[h] += _dot(k[...], d_dots, a_axis=0)

    @pl.when(step.is_last)
    def _finish() -> None:
        dq[...] = dq_sum[...].astype(dq.dtype)


def _dkv_kernel(step: _Step, *refs: Ref) -> None:
    *inputs, dk, dv, dk_sum, dv_sum = refs
    q, d_out, *_ = inputs

    @pl.when(step.is_first)
    def _start() -> None:
        dk_sum[...] = jnp.zeros_like(dk_sum)
        dv_sum[...] = jnp.zeros_like(dv_sum)

    @step.for_each_head
    def _add(h: jax.Array, to_logits: _ToLogits) -> None:
        weights, d_dots = _tile_gradient(step, h, to_logits, inputs)
        dk_sum[...] += _dot(d_dots, q[h], b_axis=1)
        dv_sum[...] += _dot(weights, d_out[h], b_axis=1)

    @pl.when(step.is_last)
    def _finish() -> None:
        dk[...] = dk_sum[...].astype(dk.dtype)
        dv[...] = dv_sum[...].astype(dv.dtype)

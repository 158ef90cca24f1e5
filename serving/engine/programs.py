"""The compiled side of the engine. It needs no weights, so it can be compiled for a slice that is not there.

A step is `begin`, `layers` for each group of layers, and then `pick` and `draw` for the positions that predict.
"""

import functools
import itertools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from ...kernels import paged
from ...layers.attention import LayerData
from ...layers.context import Context
from ...layers.decoder import Block, Decoder, PerToken, run_layers
from ...layers.head import Head
from ...layers.parameters import Params, bind
from ...layers.token_rows import with_tag
from ...runtime import compiler_options
from .sampler import Drawn, Slots, sample
from .scheduler import Limits

# Off a TPU a scan copies each layer's weights out of their stack, which costs more than decoding with them. There the
# layers are held apart, and one program of a few layers runs again and again, so that it compiles quickly.
_GROUP = {"cpu": 6, "gpu": 16}
# XLA shares out even a small loop among a CPU's cores. Moving the result between their caches can double its time.
_WHOLE_LOOPS = {"xla_disable_hlo_passes": "cpu-parallel-task-assigner"}
_MOST_ROWS = 64  # of one `draw`: the sampler holds about eight arrays as large as their logits


class Step(NamedTuple):
    """What `layers` needs beside the hidden states."""

    plan: Any
    beside: PerToken


class Programs:
    def __init__(self, model: Decoder, context: Context, limits: Limits, cache_dtype: Any, real_tokens: int):
        self.model, self.context, self.limits = model, context, limits
        self._real_tokens = real_tokens
        attend = functools.partial(paged.attend, options=context.attention, cache_dtype=cache_dtype)
        self._attend = jax.jit(attend)  # traced once for all layers
        layout, arch = context.layout, model.arch
        on_cpu, whole = layout.platform == "cpu", layout.sharding()

        # Each group is one call of `layers`, and each range in it is one stack of weights.
        self.groups: list[list[range]] = [[run] for run in arch.runs]
        self.apart = layout.platform in _GROUP  # without even a leading axis of one, to drop which XLA copies codes
        if most := _GROUP.get(layout.platform):
            sizes = [max(size for size in range(1, most + 1) if len(run) % size == 0) for run in arch.runs]
            self.groups = [
                [range(layer, layer + 1) for layer in range(first, first + size)]
                for run, size in zip(arch.runs, sizes, strict=True)
                for first in run[::size]
            ]
        self.token_buckets = _buckets(1 if on_cpu else 16, limits.step_tokens)
        self.row_buckets = _buckets(1 if on_cpu else 16, min(max(limits.sequences, 32), _MOST_ROWS, limits.step_tokens))
        self.cache_like = cache_like(model, context, limits.pages, limits.page_size, cache_dtype)

        jit = functools.partial(jax.jit, compiler_options=compiler_options(layout))
        self.begin = jit(self._begin, static_argnums=3, out_shardings=whole)
        layers = functools.partial(
            jit, self._layers, static_argnums=5, donate_argnums=0, out_shardings=(self.cache_like.sharding, whole)
        )
        self.layers, self._whole_loops = layers(), None
        if on_cpu and context.dtype == jnp.float32:
            self._whole_loops = layers(compiler_options=compiler_options(layout) | _WHOLE_LOOPS)
        self.pick = jit(lambda x, rows: (x[0, rows[0]], rows), out_shardings=whole)
        self.draw = jit(self._draw, donate_argnums=0, out_shardings=whole)
        self.code_logits = jit(self._code_logits, out_shardings=whole)
        self.admit = jit(_admit, donate_argnums=0, out_shardings=whole)

    def layers_for(self, tokens: int, quantized: bool) -> Any:
        """In a step of the default size, all loops are small, unless they expand weights. Matmuls keep threads."""
        return self._whole_loops if self._whole_loops and 1 < tokens <= 256 and not quantized else self.layers

    def sequences(self, tokens: int) -> int:
        return min(tokens, self.limits.sequences)

    def split(self, packed: Any, tokens: int) -> list[Any]:
        """A step's inputs travel as one array. These are views of its parts.

        Per token: the token (-1 for one in the history), its position, RoPE length, slot and adapter. Per sequence: its
        first token's index (and one past the last), its length, and its pages.
        """
        sequences = self.sequences(tokens)
        edges = np.cumsum([0, 5 * tokens, sequences + 1, sequences])
        per_token, starts, lengths = (packed[start:end] for start, end in itertools.pairwise(edges))
        return [per_token.reshape(5, tokens), starts, lengths, packed[edges[-1] :].reshape(sequences, -1)]

    def packed_size(self, tokens: int, max_length: int) -> int:
        return 5 * tokens + 1 + self.sequences(tokens) * (2 + -(-max_length // self.limits.page_size))

    def _ends(self, params: Params) -> Decoder:
        """The model with all but its blocks' weights."""
        return bind(self.model, _OrNone(params))

    def _begin(self, params: Params, history: jax.Array, packed: jax.Array, count: int) -> tuple[jax.Array, Step]:
        (tokens, position, rope_length, slot, adapter), starts, lengths, table = self.split(packed, count)
        tokens = jnp.where(tokens < 0, history[slot, position], tokens)
        tag = adapter[None].astype(jnp.uint32)
        x, beside = self._ends(with_tag(params, tag)).begin(
            tokens[None], position[None], rope_length[None], self.context, tag
        )
        arch, options = self.model.arch, self.context.attention
        heads = arch.num_heads // self.context.kv_heads(arch), arch.head_dim, options
        plan = paged.plan(starts, lengths, table, count, self.limits.page_size, options.kernel, heads)
        return x, Step(plan, beside)

    def _layers(
        self, cache: jax.Array, stacks: list[Params], first: jax.Array, x: jax.Array, step: Step, dense: bool
    ) -> tuple[jax.Array, jax.Array]:
        arch, context, layout = self.model.arch, self.context, self.context.layout
        slopes = jnp.array(arch.alibi_slopes) if arch.alibi_slopes else None

        def local(q: Any, k: Any, v: Any, cache: Any, number: Any, plan: Any, window: Any, slopes: Any) -> Any:
            return self._attend(q, k, v, cache, number, plan, window=window, slopes=slopes)

        def attend(q: jax.Array, k: jax.Array, v: jax.Array, layer: LayerData, cache: Any) -> tuple[jax.Array, Any]:
            heads, pages = layout.spec(q.shape[1:], (None, "heads")), self.cache_like.sharding.spec
            specs = (heads, heads, heads, pages, jax.P(), jax.P(), jax.P(), jax.P(heads[1]))
            kernel = layout.per_device(local, specs, (heads, pages))
            out, cache = kernel(q[0], k[0], v[0], cache, layer.number, step.plan, layer.window, slopes)
            return out[None], cache

        for params in stacks:
            count = 1 if self.apart else len(jax.tree.leaves(params)[0])
            blocks = bind(Block(arch, None if dense else arch.experts), params)
            numbers = first if self.apart else first + jnp.arange(count)
            x, cache, _ = run_layers(blocks, numbers, x, step.beside, attend, cache, context)
            first += count
        return cache, x

    def _draw(self, slots: Slots, params: Params, x: jax.Array, rows: jax.Array) -> tuple[Slots, Drawn]:
        _, slot, position, given, adapter = rows
        model = self._ends(with_tag(params, adapter))
        logits = self._logits(model.output_head(), model.norm(x))
        return sample(logits, slots, slot, position, given, self._real_tokens)

    def _code_logits(self, params: Params, x: jax.Array, rows: jax.Array) -> jax.Array:
        model = self._ends(params)
        return self._logits(model.vision_head(), model.norm(x[0, rows]))

    def _logits(self, head: Head, hidden: jax.Array) -> jax.Array:
        # Split first and whole after: asked only for whole logits, the partitioner gathers the head's weight.
        logits = self.context.layout.constrain(head.logits(hidden, self.context), None, "vocab")
        return self.context.layout.constrain(logits, None, None)


class _OrNone(dict):
    def __missing__(self, name: str) -> None:
        return None


def cache_like(model: Decoder, context: Context, pages: int, page_size: int, dtype: Any) -> Any:
    arch, layout = model.arch, context.layout
    heads = context.kv_heads(arch)
    like = paged.cache_like(arch.num_layers, pages, page_size, heads, arch.head_dim, dtype, layout.platform)
    axes = (*[None] * (paged.HEAD_AXIS % like.ndim), "heads")
    return jax.ShapeDtypeStruct(like.shape, like.dtype, sharding=layout.sharding(like.shape, axes))


def _admit(slots: Slots, slot: jax.Array, values: Slots) -> Slots:
    return jax.tree.map(lambda all_slots, one: all_slots.at[slot].set(one), slots, values)


def _buckets(least: int, most: int) -> list[int]:
    """Powers of two, then `most`. Two tokens cost as much as four, since reading the weights is all the work."""
    return [*(2**power for power in range(most.bit_length()) if least <= 2**power < most and power != 1), most]

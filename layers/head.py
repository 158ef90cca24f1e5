"""From hidden states to log-probabilities, without the logits ever existing whole."""

import dataclasses
import math
from collections.abc import Callable, Collection, Sequence
from typing import Any

import jax
import jax.numpy as jnp

from .architecture import Architecture
from .context import Context
from .dense import matmul
from .token_rows import TokenRows
from .weight import MatmulOptions, Weight, is_weight, materialize


@dataclasses.dataclass(frozen=True)
class Chunk:
    """A part of the vocabulary: the same `size` rows of each of its shards, which have `entries` rows each."""

    first: jax.Array  # the first row that no earlier chunk had
    size: int
    entries: int
    shards: int

    @property
    def start(self) -> jax.Array:
        """The first row. The last chunk overlaps the one before, because padding would copy the weight."""
        return jnp.minimum(self.first, self.entries - self.size)

    @property
    def ids(self) -> jax.Array:
        """The token of each of the chunk's logits."""
        return (self.entries * jnp.arange(self.shards)[:, None] + self.start + jnp.arange(self.size)).ravel()

    @property
    def new(self) -> jax.Array | None:
        """A mask of the chunk's logits that is false for those of an earlier chunk, or None if no chunks overlap."""
        if self.entries % self.size == 0:
            return None
        return jnp.tile(self.start + jnp.arange(self.size) >= self.first, self.shards)

    def pick(self, logits: jax.Array, slot: jax.Array, token: jax.Array) -> jax.Array:
        """Returns each target's logit as [batch, targets, shards], with zeros where another chunk or shard has it."""
        shard, row = jnp.divmod(token, self.entries)
        column = jnp.clip(row - self.start, 0, self.size - 1)
        by_shard = logits.reshape(*logits.shape[:2], self.shards, self.size)
        picked = jax.vmap(lambda each, slot, column: each[slot, :, column])(by_shard, slot, column)
        here = (self.first <= row) & (row < self.first + self.size)
        return jnp.where(here[..., None] & (shard[..., None] == jnp.arange(self.shards)), picked, 0)


@dataclasses.dataclass(frozen=True)
class Head:
    weight: jax.Array | Weight  # [vocabulary, hidden]
    bias: jax.Array | None  # [vocabulary]
    arch: Architecture
    temperature: float = 1.0

    def logits(self, hidden: jax.Array, context: Context | None = None) -> jax.Array:
        """All logits in float32, for a few positions at a time."""
        return self._product(hidden, self.weight, self.bias, context)

    def log_probs(self, hidden: jax.Array, slot: jax.Array, token: jax.Array, context: Context) -> jax.Array:
        """log p(token[b, n] | hidden[b, slot[b, n]]), as [batch, targets]. Several targets may share a slot."""
        return self.scores(hidden, slot, token, context)["log_prob"]

    def scores(
        self, hidden: jax.Array, slot: jax.Array, token: jax.Array, context: Context, more: Collection[str] = ()
    ) -> dict[str, jax.Array]:
        """For each target, "log_prob" and those of `more`.

        z               the squared logarithm of the normalizer
        mean_log_prob   over the whole vocabulary
        correct         1 if no token is likelier
        """
        with_sum = "mean_log_prob" in more

        # The target's logit is read from the logits that are normalized. A second product of its row would round
        # differently, and a confident model's log-probability and gradient are the small differences of the two.
        def reduce(logits: list[jax.Array], chunk: Chunk) -> tuple[Any, ...]:
            total = logits[0].sum(-1, where=chunk.new) if with_sum else None
            return chunk.pick(logits[0], slot, token), *normalizer_and_top(logits[0], chunk.new), total

        def at_targets(per_slot: jax.Array) -> jax.Array:
            return jnp.take_along_axis(per_slot, slot, 1, mode="promise_in_bounds")

        picked, normalizers, tops, totals = over_vocabulary([(self, hidden)], context, reduce)
        logit, normalizer, top = (
            picked.sum((0, -1)),
            at_targets(jax.nn.logsumexp(normalizers, 0)),
            at_targets(tops.max(0)),
        )
        scores = {
            "log_prob": logit - normalizer,
            "z": normalizer**2,
            "mean_log_prob": at_targets(totals.sum(0)) / self.arch.vocab_size - normalizer if with_sum else None,
            # The compiler may repeat the scaling and capping for each use, with other float32 instructions.
            "correct": (logit >= top - 1e-5 * (1 + jnp.abs(top))).astype(jnp.float32),
        }
        return {name: scores[name] for name in ("log_prob", *more)}

    def _product(self, hidden: jax.Array, weight: Any, bias: jax.Array | None, context: Context | None) -> jax.Array:
        use = context.use(dtype=jnp.float32, axes=("vocab", "embed")) if context else MatmulOptions(jnp.float32)
        product = matmul(hidden, weight, use)
        logits = (product if bias is None else product + bias) * self.arch.logit_scale
        cap = self.arch.logit_cap
        logits = logits if cap is None else cap * jnp.tanh(logits / cap)
        return logits if self.temperature == 1 else logits / self.temperature


def over_vocabulary(
    heads: Sequence[tuple[Head, jax.Array]], context: Context, reduce: Callable[[list[jax.Array], Chunk], Any]
) -> Any:
    """Stacks `reduce(logits, chunk)` over chunks of the ids that all the heads, each with its hidden states, have.

    `logits` has [batch, slots, chunk] for each head.

    The chunks divide the vocabulary, not the tokens. Each row of the weight is then gathered once per pass, and its
    gradient is written once, where chunks of tokens would each add into a whole unsharded gradient.
    """
    layout, vocabulary = context.layout, min(head.arch.vocab_size for head, _ in heads)
    shards = vocabulary // layout.sharding((vocabulary,), ("vocab",)).shard_shape((vocabulary,))[0]
    # An adapter's rows are put into each chunk, so that the matrix under them is neither copied nor gathered.
    wholes = [(head.weight.base if isinstance(head.weight, TokenRows) else head.weight, head.bias) for head, _ in heads]
    if any(is_weight(weight) or weight.shape[0] != vocabulary for weight, _ in wholes):
        shards = 1  # only whole arrays can be viewed by shard
    entries = vocabulary // shards
    count, size = _chunking(entries, context.head_chunk, layout.platform)
    # A chunk takes its rows from every shard. Without shards the weight's gradient is added in place.
    wholes = jax.tree.map(lambda each: each.reshape(shards, -1, *each.shape[1:]), wholes) if shards > 1 else wholes

    def reduce_chunk(first: jax.Array) -> Any:
        chunk = Chunk(first=first, size=size, entries=entries, shards=shards)
        start = chunk.start

        def rows(array: Any) -> Any:
            if is_weight(array):
                return array.rows(start, size)
            part = jax.lax.dynamic_slice_in_dim(array, start, size, int(shards > 1), allow_negative_indices=False)
            return part.reshape(-1, *part.shape[2:]) if shards > 1 else part

        logits = []
        for (head, hidden), (weight, bias) in zip(heads, jax.tree.map(rows, wholes, is_leaf=is_weight), strict=True):
            if isinstance(head.weight, TokenRows):
                weight = head.weight.replace_in(materialize(weight), chunk.ids)
            logits.append(layout.constrain(head._product(hidden, weight, bias, context), "batch", None, "vocab"))
        return reduce(logits, chunk)

    return jax.lax.map(jax.checkpoint(reduce_chunk, prevent_cse=False), size * jnp.arange(count))


def normalizer_and_top(logits: jax.Array, new: jax.Array | None) -> tuple[jax.Array, jax.Array]:
    """The log-sum-exp and the largest of a chunk's logits."""
    fresh = logits if new is None else logits + jnp.where(new, 0, -jnp.inf)  # a sum costs nothing backwards
    top = jax.lax.stop_gradient(fresh).max(-1)
    return top + jnp.log(jnp.exp(fresh - top[..., None]).sum(-1)), top


def _chunking(entries: int, most: int, platform: str) -> tuple[int, int]:
    """The count and size of chunks.

    Sizes are multiples of 128 if they can be: TPUs compile others very slowly. A CPU gets an odd multiple of 16, since
    rows that are a power of two apart share a few cache sets, and a chunk's gradient then transposes 4 times slower.
    """
    if entries <= most or most < 128:
        return math.ceil(entries / most), min(entries, most)
    unit, offset = (32, 16) if platform == "cpu" else (128, 0)
    count = math.ceil(entries / ((most - offset) // unit * unit + offset))
    size = unit * math.ceil((entries / count - offset) / unit) + offset
    return math.ceil(entries / size), size

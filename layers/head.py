"""From hidden states to log-probabilities, without the logits ever existing whole."""

import dataclasses
import math

import jax
import jax.numpy as jnp

from .architecture import Architecture
from .context import Context
from .dense import matmul


@dataclasses.dataclass(frozen=True)
class Head:
    weight: jax.Array  # [vocabulary, hidden]
    bias: jax.Array | None  # [vocabulary]
    arch: Architecture

    def logits(self, hidden: jax.Array) -> jax.Array:
        """All logits in float32, for a few positions at a time."""
        return self._finish(matmul(hidden, self.weight, jnp.float32), self.bias)

    def log_probs(self, hidden: jax.Array, slot: jax.Array, token: jax.Array, context: Context) -> jax.Array:
        """log p(token[b, n] | hidden[b, slot[b, n]]), as [batch, targets]. Several targets may share a slot."""
        rows = context.layout.constrain(self.weight[token].astype(hidden.dtype), "batch", None, None)
        picked = jnp.take_along_axis(hidden, slot[..., None], 1, mode="promise_in_bounds")
        product = jnp.sum(picked.astype(jnp.float32) * rows.astype(jnp.float32), -1)
        logit = self._finish(product, None if self.bias is None else self.bias[token])
        return logit - jnp.take_along_axis(self.log_normalizer(hidden, context), slot, 1, mode="promise_in_bounds")

    def log_normalizer(self, hidden: jax.Array, context: Context) -> jax.Array:
        """log Σ exp(logits), as [batch, slots].

        The chunks divide the vocabulary, not the tokens. Each row of the weight is then gathered once per pass, and
        its gradient is written once, where chunks of tokens would each add into a whole unsharded gradient.
        """
        layout, vocabulary = context.layout, self.arch.vocab_size
        shards = layout.shards("vocab") if vocabulary % layout.shards("vocab") == 0 else 1
        count, size = _chunking(vocabulary // shards, context.head_chunk)
        padding = count * size - vocabulary // shards

        def split(array: jax.Array) -> jax.Array:
            """[vocabulary, ...] -> [count, shards × size, ...]: a chunk takes its rows from every shard."""
            rest = array.shape[1:]
            array = jnp.pad(array.reshape(shards, -1, *rest), [(0, 0), (0, padding)] + [(0, 0)] * len(rest))
            return array.reshape(shards, count, size, *rest).swapaxes(0, 1).reshape(count, shards * size, *rest)

        def chunk(inputs: tuple[jax.Array, jax.Array | None, jax.Array | None]) -> jax.Array:
            weight, bias, real = inputs
            logits = self._finish(matmul(hidden, weight, jnp.float32), bias)
            logits = layout.constrain(logits, "batch", None, "vocab")
            return jax.nn.logsumexp(logits, -1, where=real)

        weight = layout.constrain(split(self.weight), None, "vocab", "embed")
        bias = None if self.bias is None else split(self.bias)
        real = split(jnp.ones(vocabulary, bool)) if padding else None
        return jax.nn.logsumexp(jax.lax.map(jax.checkpoint(chunk, prevent_cse=False), (weight, bias, real)), 0)

    def _finish(self, product: jax.Array, bias: jax.Array | None) -> jax.Array:
        logits = (product if bias is None else product + bias) * self.arch.logit_scale
        cap = self.arch.logit_cap
        return logits if cap is None else cap * jnp.tanh(logits / cap)


def _chunking(entries: int, most: int) -> tuple[int, int]:
    """The count and size of chunks.

    Sizes are multiples of 128 where they can be: the TPU compiler takes many minutes over others. Among those, an exact
    division is preferred, because padding copies the weight.
    """
    if entries <= most or most < 128:
        size = min(entries, most)
    else:
        sizes = range(most // 128 * 128, most // 4, -128)
        size = next((size for size in sizes if entries % size == 0), sizes[0])
    return math.ceil(entries / size), size

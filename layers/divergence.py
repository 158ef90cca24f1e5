"""Divergences between two models' next-token distributions, for distillation. Neither model's logits are held whole.

Both distributions are taken over the ids that both heads have, since the other ids only pad a vocabulary.
"""

import jax
import jax.numpy as jnp

from .context import Context
from .head import Head, VocabChunk, logsumexp_and_max, map_vocab_chunks

Distribution = tuple[Head, jax.Array]  # a head, and its hidden states [batch, slots, hidden]


def kl(p: Distribution, q: Distribution, context: Context) -> jax.Array:
    """Returns KL(p ‖ q) = Σ p log(p/q), as [batch, slots].

    With logits a and b, it is E_p[a − b] − log Z_p + log Z_q, which needs only one pass over the vocabulary.
    """

    def reduce(logits: list[jax.Array], chunk: VocabChunk) -> tuple[jax.Array, ...]:
        a, b = logits
        mask = chunk.mask
        log_z_p, _ = logsumexp_and_max(a, mask)
        log_z_q, _ = logsumexp_and_max(b, mask)
        log_p_in_chunk = a - log_z_p[..., None]
        if mask is not None:
            log_p_in_chunk = jnp.where(mask, log_p_in_chunk, -jnp.inf)
        return log_z_p, log_z_q, jnp.sum(jnp.exp(log_p_in_chunk) * (a - b), axis=-1)

    log_z_p, log_z_q, mean_gaps = map_vocab_chunks([p, q], context, reduce)  # each [chunks, batch, slots]
    mean_gap = jnp.sum(jax.nn.softmax(log_z_p, axis=0) * mean_gaps, axis=0)  # each chunk counts by its share of p
    return mean_gap - jax.nn.logsumexp(log_z_p, axis=0) + jax.nn.logsumexp(log_z_q, axis=0)


def jensen_shannon(p: Distribution, q: Distribution, context: Context) -> jax.Array:
    """Returns ½ KL(p ‖ m) + ½ KL(q ‖ m) with m = (p + q)/2, as [batch, slots].

    It makes two passes over the vocabulary, because the mixture needs both normalizers first.
    """

    def chunk_normalizers(logits: list[jax.Array], chunk: VocabChunk) -> list[jax.Array]:
        return [logsumexp_and_max(head_logits, chunk.mask)[0] for head_logits in logits]

    by_chunk = map_vocab_chunks([p, q], context, chunk_normalizers)
    log_z_p, log_z_q = (jax.nn.logsumexp(log_z, axis=0)[..., None] for log_z in by_chunk)

    def chunk_divergence(logits: list[jax.Array], chunk: VocabChunk) -> jax.Array:
        log_p = logits[0] - log_z_p
        log_q = logits[1] - log_z_q
        log_m = jnp.logaddexp(log_p, log_q) - jnp.log(2.0)
        terms = jnp.exp(log_p) * (log_p - log_m) + jnp.exp(log_q) * (log_q - log_m)
        return jnp.sum(terms, axis=-1, where=chunk.mask) / 2

    return map_vocab_chunks([p, q], context, chunk_divergence).sum(axis=0)

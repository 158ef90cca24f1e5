"""How far two models' predictions are apart, without either's logits existing whole.

Both distributions are taken over the ids that both heads have, since the rest only pad a vocabulary.
"""

import jax
import jax.numpy as jnp

from .context import Context
from .head import Chunk, Head, normalizer_and_top, over_vocabulary

Side = tuple[Head, jax.Array]  # with its hidden states [batch, slots, hidden]


def kl(p: Side, q: Side, context: Context) -> jax.Array:
    """Σ p log(p/q), as [batch, slots]. With logits a and b it is E_p[a − b] − log Z_p + log Z_q, so one pass does."""

    def reduce(logits: list[jax.Array], chunk: Chunk) -> tuple[jax.Array, ...]:
        (a, b), new = logits, chunk.new
        z_p, z_q = (normalizer_and_top(each, new)[0] for each in logits)
        within = jnp.exp(a - z_p[..., None] if new is None else jnp.where(new, a - z_p[..., None], -jnp.inf))
        return z_p, z_q, jnp.sum(within * (a - b), -1)

    z_p, z_q, gap = over_vocabulary([p, q], context, reduce)
    return jnp.sum(jax.nn.softmax(z_p, 0) * gap, 0) - jax.nn.logsumexp(z_p, 0) + jax.nn.logsumexp(z_q, 0)


def jensen_shannon(p: Side, q: Side, context: Context) -> jax.Array:
    """½ KL(p, m) + ½ KL(q, m) with m = (p + q)/2, as [batch, slots]. The mixture needs the normalizers first."""

    def normalize(logits: list[jax.Array], chunk: Chunk) -> list[jax.Array]:
        return [normalizer_and_top(each, chunk.new)[0] for each in logits]

    chunks = over_vocabulary([p, q], context, normalize)
    normalizers = [jax.nn.logsumexp(each, 0)[..., None] for each in chunks]

    def reduce(logits: list[jax.Array], chunk: Chunk) -> jax.Array:
        log_p, log_q = map(jnp.subtract, logits, normalizers)
        log_m = jnp.logaddexp(log_p, log_q) - jnp.log(2.0)
        return jnp.sum(jnp.exp(log_p) * (log_p - log_m) + jnp.exp(log_q) * (log_q - log_m), -1, where=chunk.new) / 2

    return over_vocabulary([p, q], context, reduce).sum(0)

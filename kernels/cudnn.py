"""cuDNN's attention, through JAX. It is a baseline for the Triton kernel, and skips only what a causal mask hides.

If every row holds one sequence, cuDNN's causal kernel is enough. Otherwise the whole mask, [B, T, T], is added as a
bias.
"""

import functools

import jax
import jax.numpy as jnp

from .mask import Mask, visible
from .options import AttentionOptions


def attention(
    q: jax.Array, k: jax.Array, v: jax.Array, mask: Mask, slopes: jax.Array | None, options: AttentionOptions
) -> jax.Array:
    """Returns the attention output [B, T, H, D], with zeros for padding."""
    assert slopes is None and options.soft_cap is None and not options.ring, "`choose_attention` refuses these"
    queries, keys, window = mask.queries, mask.keys, mask.window
    attend = functools.partial(
        jax.nn.dot_product_attention,
        scale=options.scale,
        is_causal=True,
        implementation="xla" if options.interpret else "cudnn",
    )

    def attend_with_mask(q: jax.Array, k: jax.Array, v: jax.Array) -> jax.Array:
        query_column = jax.tree.map(lambda x: x[:, :, None], queries)
        key_row = jax.tree.map(lambda x: x[:, None], keys)
        # Every token sees itself, because a query that sees no key would give NaN.
        is_visible = visible(query_column, key_row, window) | jnp.eye(q.shape[1], dtype=bool)
        return attend(q, k, v, mask=is_visible[:, None])

    length = keys.reach.max(1, keepdims=True)  # without padding
    is_one_sequence = jnp.all((keys.reach == length) | (keys.index_in_row >= length))
    is_causal = is_one_sequence & (window is None or window >= length.max())
    is_real = (queries.index_in_row < keys.reach)[..., None, None]
    return jnp.where(is_real, jax.lax.cond(is_causal, attend, attend_with_mask, q, k, v), 0)

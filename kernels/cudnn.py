"""cuDNN's attention, through JAX. It is a yardstick for the Triton kernel, and skips only what a causal mask hides.

Rows of one sequence each take its causal kernel. Any others add the whole mask, [B, T, T], as a bias.
"""

import functools

import jax
import jax.numpy as jnp

from .mask import Mask, visible
from .options import AttentionOptions


def attention(
    q: jax.Array, k: jax.Array, v: jax.Array, mask: Mask, slopes: jax.Array | None, options: AttentionOptions
) -> jax.Array:
    assert slopes is None and options.soft_cap is None and not options.ring, "`choose_attention` refuses these"
    queries, keys, window = mask.queries, mask.keys, mask.window
    attend = functools.partial(
        jax.nn.dot_product_attention,
        scale=options.scale,
        is_causal=True,
        implementation="xla" if options.interpret else "cudnn",
    )

    def masked(*arrays: jax.Array) -> jax.Array:
        seen = visible(jax.tree.map(lambda x: x[:, :, None], queries), jax.tree.map(lambda x: x[:, None], keys), window)
        return attend(*arrays, mask=(seen | jnp.eye(q.shape[1], dtype=bool))[:, None])  # an empty row would give NaN

    length = keys.reach.max(1, keepdims=True)
    plain = jnp.all((keys.reach == length) | (keys.place >= length)) & (window is None or window >= length.max())
    return jnp.where((queries.place < keys.reach)[..., None, None], jax.lax.cond(plain, attend, masked, q, k, v), 0)

"""Attention over a forest of prefix trees, and the choice of the kernel that computes it."""

import jax

from ..errors import UserError, suggest
from . import reference
from .options import AttentionOptions

__all__ = ["AttentionOptions", "attention", "choose_kernel"]

KERNELS = ("reference", "blockwise", "flash")


def choose_kernel(requested: str, platform: str, head_dim: int) -> str:
    """The kernel that `model.attention` stands for on the platform being compiled for."""
    if requested == "auto":
        requested = "flash" if platform == "tpu" else "blockwise"
    if requested not in KERNELS:
        choices = ("auto", *KERNELS)
        raise UserError(f"model.attention is {requested!r}; use {', '.join(choices)}.{suggest(requested, choices)}")
    if requested == "flash" and platform not in ("tpu", "cpu"):
        raise UserError(f"model.attention=flash is a TPU kernel and cannot run on {platform}; use blockwise.")
    return requested


def attention(
    q: jax.Array,  # [B, T, H, D]
    k: jax.Array,  # [B, T, KV, D]
    v: jax.Array,  # [B, T, KV, D]
    position: jax.Array,  # [B, T]
    reach: jax.Array,  # [B, T]
    options: AttentionOptions,
    *,
    window: jax.Array | None = None,  # []
    slopes: jax.Array | None = None,  # [H]
) -> jax.Array:  # [B, T, H, D]
    """Query i attends key j iff j <= i < reach[j] and position[i] - position[j] < window."""
    return reference.attention(q, k, v, position, reach, options, window, slopes)

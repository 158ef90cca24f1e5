"""A second vocabulary, of frame codes, beside the text's (Large World Model, arXiv 2402.08268)."""

import dataclasses

import jax
import jax.numpy as jnp
from flax import nnx

from .architecture import Architecture
from .dense import Dense, Embedding
from .head import Head
from .weight import MatmulOptions


class Vision(nnx.Module):
    """In a sequence, a code has the id `vocab_size` + code."""

    def __init__(self, arch: Architecture):
        self.arch = arch
        self.embed = Embedding(arch.vision_codes, arch.hidden_size, "vocab", arch.init_std)
        self.head = Dense(arch.hidden_size, arch.vision_codes, ("embed", "vocab"), arch.init_std)

    def __call__(self, tokens: jax.Array, text: Embedding, use: MatmulOptions) -> jax.Array:
        code = tokens - self.arch.vocab_size
        words, codes = text(jnp.where(code < 0, tokens, 0), use), self.embed(jnp.maximum(code, 0), use)
        return jnp.where(code[..., None] < 0, words, codes)

    def output_head(self) -> Head:
        return Head(
            self.head.weight.get_value(), None, dataclasses.replace(self.arch, vocab_size=self.arch.vision_codes)
        )

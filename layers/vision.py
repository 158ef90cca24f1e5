"""A second vocabulary, of frame codes, beside the text's (Large World Model, arXiv 2402.08268)."""

import dataclasses

import jax
import jax.numpy as jnp
from flax import nnx

from .architecture import Architecture
from .dense import Dense, Embedding
from .head import Head


class Vision(nnx.Module):
    """In a sequence, a code has the id `vocab_size` + code."""

    def __init__(self, arch: Architecture):
        self.arch = arch
        self.embed = Embedding(arch.vision_codes, arch.hidden_size, "vocab", arch.init_std)
        self.head = Dense(arch.hidden_size, arch.vision_codes, ("embed", "vocab"), arch.init_std)

    def __call__(self, tokens: jax.Array, text: Embedding) -> jax.Array:
        code = tokens - self.arch.vocab_size
        return jnp.where(code[..., None] < 0, text(jnp.where(code < 0, tokens, 0)), self.embed(jnp.maximum(code, 0)))

    def output_head(self) -> Head:
        return Head(
            self.head.weight.get_value(), None, dataclasses.replace(self.arch, vocab_size=self.arch.vision_codes)
        )

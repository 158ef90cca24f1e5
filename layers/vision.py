"""A video model's second vocabulary, which holds the codes of frames (Large World Model, arXiv 2402.08268)."""

import dataclasses

import jax
import jax.numpy as jnp
from flax import nnx

from .architecture import Architecture
from .dense import Dense, Embedding
from .head import Head
from .weight import MatmulOptions


class Vision(nnx.Module):
    """The embedding and the head of the frame codes. In a sequence, a code has the token id `vocab_size` + code."""

    def __init__(self, arch: Architecture):
        self.arch = arch
        self.embed = Embedding(arch.vision_codes, arch.hidden_size, axis="vocab", std=arch.init_std)
        self.head = Dense(arch.hidden_size, arch.vision_codes, ("embed", "vocab"), arch.init_std)

    def __call__(self, tokens: jax.Array, text_embed: Embedding, options: MatmulOptions) -> jax.Array:
        """Embeds tokens [batch, tokens], which may be text or frame codes, as [batch, tokens, hidden]."""
        code = tokens - self.arch.vocab_size  # negative for text
        as_text = text_embed(jnp.where(code < 0, tokens, 0), options)
        as_code = self.embed(jnp.maximum(code, 0), options)
        return jnp.where(code[..., None] < 0, as_text, as_code)

    def output_head(self) -> Head:
        """Returns the head whose vocabulary is the frame codes, counted from 0."""
        arch = dataclasses.replace(self.arch, vocab_size=self.arch.vision_codes)
        return Head(weight=self.head.weight.get_value(), bias=None, arch=arch)

"""Qwen3: Qwen2 without its biases, and with a norm on each head's query and key."""

from ...layers.architecture import Architecture
from ..family import Family, Fields
from . import llama, qwen2

TENSORS = llama.TENSORS | {
    "model.layers.{layer}.self_attn.q_norm": "attention.q_norm",
    "model.layers.{layer}.self_attn.k_norm": "attention.k_norm",
}


def architecture(config: Fields) -> Architecture:
    return qwen2.like_qwen(config.with_defaults(head_dim=128), qk_norm="shared")


FAMILY = Family("qwen3", "Qwen3ForCausalLM", architecture, TENSORS)

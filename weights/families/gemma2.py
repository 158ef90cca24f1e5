"""Gemma 2: four norms a layer that store their scale less one, soft caps, and a window in every other layer."""

from typing import Any

from ...layers.architecture import Architecture
from ..family import Family, Fields
from . import llama

TENSORS = llama.TENSORS | {
    "model.layers.{layer}.post_attention_layernorm": "attention_post_norm",
    "model.layers.{layer}.pre_feedforward_layernorm": "mlp_norm",
    "model.layers.{layer}.post_feedforward_layernorm": "mlp_post_norm",
}


def like_gemma(config: Fields, period: int, **differences: Any) -> Architecture:
    """Returns Gemma's architecture, in which every `period`-th layer has full attention and the others a window."""
    config.choice("use_bidirectional_attention", [False], False)
    config = config.with_defaults(head_dim=256, num_key_value_heads=4, sliding_window=4096, tie_word_embeddings=True)
    return llama.architecture(
        config,
        post_norms=True,
        norm_offset=1.0,
        activation=config.activation("hidden_activation", "gelu_pytorch_tanh"),
        attention_scale=config.get("query_pre_attn_scalar", 256) ** -0.5,
        attention_cap=config.get("attn_logit_softcapping", None),
        windows=config.windows(config.get("sliding_window", None), lambda layer: (layer + 1) % period),
        embed_scale=config.size("hidden_size") ** 0.5,
        logit_cap=config.get("final_logit_softcapping", None),
        **differences,
    )


def architecture(config: Fields) -> Architecture:
    defaults = dict(attn_logit_softcapping=50.0, final_logit_softcapping=30.0, max_position_embeddings=8192)
    return like_gemma(config.with_defaults(**defaults), period=2)


FAMILY = Family("gemma2", "Gemma2ForCausalLM", architecture, TENSORS)

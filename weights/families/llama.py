"""Llama 2 and 3, and the models that use their class, such as SmolLM2."""

import dataclasses
from typing import Any

from ...layers.architecture import Architecture, Dropout
from ..family import Family, Fields

TENSORS = {
    "model.embed_tokens": "embed",
    "model.layers.{layer}.input_layernorm": "attention_norm",
    "model.layers.{layer}.self_attn.q_proj": "attention.q",
    "model.layers.{layer}.self_attn.k_proj": "attention.k",
    "model.layers.{layer}.self_attn.v_proj": "attention.v",
    "model.layers.{layer}.self_attn.o_proj": "attention.out",
    "model.layers.{layer}.post_attention_layernorm": "mlp_norm",
    "model.layers.{layer}.mlp.gate_proj": "mlp.gate",
    "model.layers.{layer}.mlp.up_proj": "mlp.up",
    "model.layers.{layer}.mlp.down_proj": "mlp.down",
    "model.norm": "norm",
    "lm_head": "head",
}


def architecture(config: Fields, rope_base: float = 10000.0, **differences: Any) -> Architecture:
    """Returns Llama's architecture. Families that descend from it give their `differences`, as its fields."""
    hidden, heads = config.size("hidden_size"), config.size("num_attention_heads")
    positions = config.size("max_position_embeddings", 2048)
    arch = Architecture(
        vocab_size=config.size("vocab_size"),
        hidden_size=hidden,
        mlp_size=config.size("intermediate_size"),
        num_layers=config.size("num_hidden_layers"),
        num_heads=heads,
        num_kv_heads=config.size("num_key_value_heads", heads),
        head_dim=config.size("head_dim", hidden // heads),
        max_positions=positions,
        init_std=config.get("initializer_range", 0.02),
        dropout=Dropout(attention=config.rate("attention_dropout")),
        norm_eps=config.get("rms_norm_eps", 1e-6),
        activation=config.activation("hidden_act", "silu"),
        mlp_bias=config.get("mlp_bias", False),
        qkv_bias=config.get("attention_bias", False),
        out_bias=config.get("attention_bias", False),
        ropes=(config.rope(positions, rope_base),),
        tied=config.get("tie_word_embeddings", False),
    )
    return dataclasses.replace(arch, **differences)


FAMILY = Family("llama", "LlamaForCausalLM", architecture, TENSORS)

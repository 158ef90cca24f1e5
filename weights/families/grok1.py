"""Grok-1, as `model.py` in xai-org/grok-1 defines it, in the tensor layout of hpcai-tech/grok-1 that vLLM reads."""

from ...layers.architecture import Architecture, Experts
from ..family import Family, Fields, Stored, Table
from . import llama

TENSORS: Table = {
    "model.embed_tokens": "embed",
    "model.layers.{layer}.pre_attn_norm": Stored(("attention_norm",), suffix=".scale"),
    "model.layers.{layer}.attn.q_proj": "attention.q",
    "model.layers.{layer}.attn.k_proj": "attention.k",
    "model.layers.{layer}.attn.v_proj": "attention.v",
    "model.layers.{layer}.attn.o_proj": "attention.out",
    "model.layers.{layer}.post_attn_norm": Stored(("attention_post_norm",), suffix=".scale"),
    "model.layers.{layer}.pre_moe_norm": Stored(("mlp_norm",), suffix=".scale"),
    "model.layers.{layer}.moe_block.gate": "mlp.router",
    "model.layers.{layer}.moe_block.experts.{expert}.linear": "mlp.experts.gate",
    "model.layers.{layer}.moe_block.experts.{expert}.linear_v": "mlp.experts.up",
    "model.layers.{layer}.moe_block.experts.{expert}.linear_1": "mlp.experts.down",
    "model.layers.{layer}.post_moe_norm": Stored(("mlp_post_norm",), suffix=".scale"),
    "model.norm": Stored(("norm",), suffix=".scale"),
    "lm_head": "head",
}


def architecture(config: Fields) -> Architecture:
    count, active = config.size("num_experts", 8), config.size("num_experts_per_tok", 2)
    return llama.architecture(
        config.with_defaults(max_position_embeddings=8192, rms_norm_eps=1e-5, tie_word_embeddings=True),
        post_norms=True,
        activation="gelu_tanh",
        experts=Experts(count=count, active=active, size=config.size("intermediate_size"), normalize=None),
        attention_scale=config.get("attn_output_multiplier", None),
        attention_cap=config.get("max_attn_value", 30.0),
        embed_scale=config.get("embedding_multiplier_scale", 78.38367176906169),
        logit_scale=config.get("output_multiplier_scale", 0.5773502691896257),
    )


FAMILY = Family("grok-1", "Grok1ModelForCausalLM", architecture, TENSORS, classifier="")

"""Mixtral: Mistral with experts."""

from ...layers.architecture import Architecture, Dropout, Experts
from ..family import Family, Fields
from . import llama

TENSORS = llama.TENSORS | {
    "model.layers.{layer}.block_sparse_moe.gate": "mlp.router",
    "model.layers.{layer}.block_sparse_moe.experts.{expert}.w1": "mlp.experts.gate",
    "model.layers.{layer}.block_sparse_moe.experts.{expert}.w3": "mlp.experts.up",
    "model.layers.{layer}.block_sparse_moe.experts.{expert}.w2": "mlp.experts.down",
}


def architecture(config: Fields) -> Architecture:
    config = config.with_defaults(num_key_value_heads=8, max_position_embeddings=131072, rms_norm_eps=1e-5)
    count, active = config.size("num_local_experts", 8), config.size("num_experts_per_tok", 2)
    experts = Experts(count=count, active=active, size=config.size("intermediate_size"))
    dropout = Dropout(attention=config.rate("attention_dropout"), router_jitter=config.rate("router_jitter_noise"))
    windows = (config.get("sliding_window", None),)
    return llama.architecture(config, rope_base=1e6, windows=windows, experts=experts, dropout=dropout)


FAMILY = Family("mixtral", "MixtralForCausalLM", architecture, TENSORS)

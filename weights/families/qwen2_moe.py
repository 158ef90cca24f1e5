"""Qwen1.5-MoE and Qwen2-MoE: routed experts, and a gated shared one. Some layers may be dense."""

from ...layers.architecture import Architecture, Experts
from ..family import Family, Fields
from . import llama, qwen2

TENSORS = llama.TENSORS | {
    "model.layers.{layer}.mlp.gate": "mlp.router",
    "model.layers.{layer}.mlp.experts.{expert}.gate_proj": "mlp.experts.gate",
    "model.layers.{layer}.mlp.experts.{expert}.up_proj": "mlp.experts.up",
    "model.layers.{layer}.mlp.experts.{expert}.down_proj": "mlp.experts.down",
    "model.layers.{layer}.mlp.shared_expert.gate_proj": "mlp.shared.gate",
    "model.layers.{layer}.mlp.shared_expert.up_proj": "mlp.shared.up",
    "model.layers.{layer}.mlp.shared_expert.down_proj": "mlp.shared.down",
    "model.layers.{layer}.mlp.shared_expert_gate": "mlp.shared_gate",
}


def experts(config: Fields, shared_size: int = 0) -> Experts:
    mlp_only_layers = config.get("mlp_only_layers", [])
    sparse_step = config.size("decoder_sparse_step", 1)
    layers = range(config.size("num_hidden_layers"))
    return Experts(
        count=config.size("num_local_experts" if config.get("num_local_experts", None) else "num_experts"),
        active=config.size("num_experts_per_tok"),
        size=config.size("moe_intermediate_size"),
        normalize=1.0 if config.get("norm_topk_prob", False) else None,
        shared_size=shared_size,
        dense_layers=tuple(layer for layer in layers if layer in mlp_only_layers or (layer + 1) % sparse_step),
    )


def architecture(config: Fields) -> Architecture:
    max_window_layers = config.get("max_window_layers", 28)
    return qwen2.like_qwen(
        config,
        qkv_bias=config.get("qkv_bias", True),
        out_bias=False,
        windows=config.windows(qwen2.window(config), lambda layer: layer % 2 == 0 and layer < max_window_layers),
        experts=experts(config, config.size("shared_expert_intermediate_size")),
    )


FAMILY = Family("qwen2_moe", "Qwen2MoeForCausalLM", architecture, TENSORS)
